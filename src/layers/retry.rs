//! Repeats a failed attempt, on another backend where there is one, within the request's deadline and the pool's
//! retry budget. `balance::retry_policy` decides whether and when.

use std::sync::Arc;

use tokio::time::Instant;

use crate::{
    balance::{retry_budget::RetryBudgets, retry_policy},
    call::{Call, Handler, error::Error, reply::Reply, timeline::Purpose},
    layers::Middleware,
};

#[derive(Clone)]
pub struct Retry {
    pub budgets: Arc<RetryBudgets>,
}

impl Middleware for Retry {
    async fn call(&self, call: Call, next: &impl Handler) -> Result<Reply, Error> {
        self.budgets.deposit(&call.target.pool_name, call.target.pool.retry.budget, Instant::now());
        match next.handle(call.clone()).await {
            Ok(reply) => Ok(reply),
            Err(error) => Box::pin(self.retry(Call { purpose: Purpose::Retry, ..call }, error, next)).await,
        }
    }
}

impl Retry {
    async fn retry(&self, call: Call, mut error: Error, next: &impl Handler) -> Result<Reply, Error> {
        while retry_policy::back_off(&self.budgets, &call, &mut error).await {
            match next.handle(call.clone()).await {
                Ok(reply) => return Ok(reply),
                Err(next_error) if next_error.served.is_some() => error = next_error,
                // That no backend would take the retry tells the caller less than why one was needed.
                Err(_) => {
                    error.retries_spent = true;
                    break;
                }
            }
        }
        Err(error)
    }
}
