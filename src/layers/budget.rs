//! The token budgets. Tokens are reserved on admission, and settled against real usage however the reply ends.

use std::sync::Arc;

use tokio::time::Instant;

use crate::{
    call::{
        Attempts, Call, Handler,
        error::{Code, Error, Fault},
        reply::{End, Outcome, Reply},
        tenant::{Account, BucketLevel, RequestShape, Tenant, TokenEstimate, ratelimit_headers},
        timeline::Purpose,
    },
    layers::Middleware,
    store::{
        SharedStore,
        prepaid::{Prepaid, SharedBudgets},
    },
};

#[derive(Clone)]
pub struct ReserveTokens {
    /// The account of all callers together.
    pub overall: Arc<Account>,
    /// `None` unless budgets are shared with other gateways.
    pub store: Option<Arc<SharedStore>>,
}

impl Middleware for ReserveTokens {
    async fn call(&self, mut call: Call, next: &impl Handler) -> Result<Reply, Error> {
        let estimate = call.caller.tenant.estimator.lock().estimate(call.route, &call.scan);
        call.estimate = estimate;
        // The gateway's own check of a cached answer is charged to nobody.
        if call.purpose == Purpose::Audit {
            return next.handle(call).await;
        }
        let paid = match &self.store {
            Some(store) => {
                let payer = SharedBudgets {
                    store: store.clone(),
                    tenant: call.caller.tenant.clone(),
                    overall: self.overall.clone(),
                };
                Box::pin(payer.reserve_tokens(estimate.reserved())).await?
            }
            None => Prepaid::default(),
        };
        let reservation = Reservation::make(&call, &self.overall, paid, Instant::now())?;
        let (lesson, levels) = (RequestShape::of(call.route, &call.scan), reservation.levels);
        let mut result = next.handle(call).await;
        match &mut result {
            Ok(reply) => reply.body_mut().on_end(move |outcome| reservation.settle(outcome, lesson)),
            // A caller whose own timeout expires is charged as one that disconnects is.
            Err(error) if error.code == Code::BackendTimeout && error.fault == Fault::Caller => {}
            Err(_) => reservation.refund(),
        }
        ratelimit_headers::TOKENS.write(levels, ratelimit_headers::headers_of(&mut result));
        result
    }
}

/// Tokens that are set aside until this is dropped.
struct Reservation {
    tenant: Arc<Tenant>,
    overall: Arc<Account>,
    /// The levels of the tenant's bucket and of the overall one, where tokens were taken from them.
    levels: [Option<BucketLevel>; 2],
    /// What was taken from the shared store.
    paid: Prepaid,
    estimate: TokenEstimate,
    attempts: Attempts,
    /// `None` if the caller left before there was a reply.
    spent: Option<f64>,
}

impl Reservation {
    fn make(call: &Call, overall: &Arc<Account>, paid: Prepaid, now: Instant) -> Result<Self, Error> {
        let (tenant, estimate, attempts) = (&call.caller.tenant, call.estimate, call.attempts.clone());
        let mut reservation = Self {
            tenant: tenant.clone(),
            overall: overall.clone(),
            levels: paid.levels(),
            paid,
            estimate,
            attempts,
            spent: None,
        };
        // A refusal drops the reservation, which refunds what was taken before it.
        for (level, (account, whose)) in
            reservation.levels.iter_mut().zip([(&tenant.account, Some(&**tenant)), (overall, None)])
        {
            if level.is_none() {
                *level = account
                    .reserve_tokens(estimate.reserved(), now)
                    .map_err(|exceeded| ratelimit_headers::refusal(exceeded, whose))?;
            }
        }
        Ok(reservation)
    }

    fn refund(mut self) {
        self.spent = Some(0.0);
    }

    fn settle(mut self, outcome: &Outcome, shape: RequestShape) {
        self.spent = Some(self.estimate.spent(&outcome.progress).total());
        if matches!(outcome.end, End::Complete) {
            self.tenant.estimator.lock().learn(shape, &outcome.progress);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let reached_an_engine = || self.attempts.last_sent().is_some();
        let spent = self.spent.unwrap_or_else(|| if reached_an_engine() { self.estimate.input } else { 0.0 });
        for (account, _) in
            [&self.tenant.account, &self.overall].into_iter().zip(self.levels).filter(|(_, level)| level.is_some())
        {
            account.settle_tokens(self.estimate.reserved(), spent, Instant::now());
        }
        self.paid.spend(spent);
    }
}
