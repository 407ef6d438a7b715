//! The limits on request rate and on concurrent requests, for a tenant and for all callers together.
//!
//! They refuse before the body is read, so a refusal costs next to nothing.

use std::sync::Arc;

use tokio::time::Instant;

use crate::{
    call::{
        Authenticated, Handler,
        error::{Code, Error},
        reply::Reply,
        tenant::{Account, Amounts, ratelimit_headers},
    },
    layers::Middleware,
    protocol::route::Route,
    store::{Debit, SharedStore},
};

#[derive(Clone)]
pub struct RateLimit {
    /// The account of all callers together.
    pub overall: Arc<Account>,
    /// `None` unless budgets are shared with other gateways.
    pub store: Option<Arc<SharedStore>>,
}

impl Middleware<Authenticated> for RateLimit {
    async fn call(&self, request: Authenticated, next: &impl Handler<Authenticated>) -> Result<Reply, Error> {
        // A batch may have used up its tenant's budget, and must still be stoppable.
        if request.inbound.route == Route::Jobs && request.inbound.head.uri.path().ends_with("/cancel") {
            return next.handle(request).await;
        }
        let (own, is_job) = (&request.caller.tenant.account, request.caller.job.is_some());
        let finish = |refusal, own: &Account| {
            if is_job {
                deferred(refusal)
            } else {
                ratelimit_headers::with_levels(refusal, [own, &self.overall], Instant::now())
            }
        };
        let mut permits =
            self.acquire(own, request.caller.is_batch_line()).await.map_err(|refusal| finish(refusal, own))?;

        let levels = permits.each_ref().map(|permit| permit.levels.requests);
        let mut result = match next.handle(request).await {
            Ok(mut reply) => {
                reply.body_mut().on_end(move |_| drop(permits));
                Ok(reply)
            }
            // A request that another budget refuses does not count against the request rate. Nor does one that a job will send again.
            Err(refusal) if refusal.code.is_limit() || is_job && refusal.is_own_refusal() => {
                let own = permits[0].account.clone();
                for permit in &mut permits {
                    permit.spent = Amounts::default();
                }
                drop(permits);
                return Err(finish(refusal, &own));
            }
            Err(error) => Err(error),
        };
        ratelimit_headers::REQUESTS.write(levels.into_iter().flatten(), ratelimit_headers::headers_of(&mut result));
        result
    }
}

/// A job sends its request again after a refusal, so that is not reported as a failure.
fn deferred(mut refusal: Error) -> Error {
    if refusal.code != Code::Deferred && refusal.retry_after.is_none() {
        refusal = refusal.retry_soon();
    }
    refusal.code = Code::Deferred;
    refusal
}

impl RateLimit {
    /// The tenant's budgets come first, so that a flood which they refuse never touches everyone's.
    async fn acquire(&self, own: &Arc<Account>, is_batch_line: bool) -> Result<[Debit; 2], Error> {
        let own = Debit::take(own, Amounts::REQUEST, self.store.as_ref()).await?;
        let mut permits = [own, Debit::take(&self.overall, Amounts::REQUEST, self.store.as_ref()).await?];
        if is_batch_line {
            permits.iter().try_for_each(Debit::leave_headroom)?;
        }
        for permit in &mut permits {
            permit.spent = Amounts::REQUEST;
        }
        Ok(permits)
    }
}
