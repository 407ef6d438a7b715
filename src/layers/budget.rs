//! The budgets that depend on what a request uses. An estimate is reserved on admission, and settled against real usage
//! however the reply ends.
//!
//! They are two layers, on either side of the fallback. [`ReserveTokens`] has the limits that are the same wherever the
//! request goes, and [`Meter`] those that go by the pool and the model.

mod background;
mod meter;
mod reservation;

use std::{borrow::Cow, sync::Arc};

use self::reservation::Reservation;
pub use self::{background::BackgroundReservations, meter::Meter};
use crate::{
    call::{
        Call, Handler,
        error::Error,
        reply::Reply,
        tenant::{Account, Amounts, RequestShape, SpentTokens, ratelimit_headers},
        timeline::Purpose,
    },
    layers::Middleware,
    protocol::route,
    store::SharedStore,
};

/// The `tokens` limits of the tenant and of all callers together.
#[derive(Clone)]
pub struct ReserveTokens {
    /// The account of all callers together.
    pub overall: Arc<Account>,
    /// `None` unless budgets are shared with other gateways.
    pub store: Option<Arc<SharedStore>>,
    pub background: Arc<BackgroundReservations>,
}

impl Middleware for ReserveTokens {
    async fn call(&self, mut call: Call, next: &impl Handler) -> Result<Reply, Error> {
        let estimate = call.caller.tenant.estimator.lock().estimate(call.route, &call.scan);
        call.estimate = estimate;
        // The gateway's own check of a cached answer is charged to nobody.
        if call.purpose == Purpose::Audit {
            return next.handle(call).await;
        }
        let mut reservation = Reservation::new(&call);
        reservation.learner = Some((call.caller.tenant.clone(), RequestShape::of(call.route, &call.scan)));
        for account in [&call.caller.tenant.account, &self.overall] {
            if let Some(limits) = account.limits().filter(|limits| !limits.tokens.is_empty()) {
                let tokens = Some(reservation.reserved(&limits).weighted(&limits));
                reservation
                    .take(account, limits, Amounts { tokens, ..Amounts::default() }, self.store.as_ref())
                    .await?;
            }
        }
        let (level, owner) = (reservation.lowest_token_level(), call.caller.owner);
        let looked_up = route::response_id(call.uri.path()).map(Cow::into_owned);
        let mut result = next.handle(call).await;
        if let Some((id, usage)) =
            looked_up.zip(result.as_ref().ok().and_then(|reply| reply.body().progress().stored_usage))
        {
            self.background.settle(owner, id, SpentTokens::counted(usage));
        }
        reservation.settle_with(&mut result, &self.background);
        ratelimit_headers::TOKENS.write(level, ratelimit_headers::headers_of(&mut result));
        result
    }
}
