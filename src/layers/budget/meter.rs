//! The limits on cost and those of a model or a pool, and the counting of usage. A request passes here once for each pool
//! that it tries.

use std::sync::Arc;

use super::{
    BackgroundReservations,
    reservation::{Reservation, Spent},
};
use crate::{
    call::{
        Call, Handler,
        error::{Code, Error},
        reply::Reply,
        tenant::{Account, Amounts},
        timeline::Purpose,
        usage::{UsageLedger, UsageMeter},
    },
    layers::Middleware,
    policy::{LimitsConfig, Money, Settings},
    protocol::{headers, route::Dialect},
    store::SharedStore,
};

#[derive(Clone)]
pub struct Meter {
    pub policy: Arc<Settings>,
    /// The account of all callers together.
    pub overall: Arc<Account>,
    /// `None` unless budgets are shared with other gateways.
    pub store: Option<Arc<SharedStore>>,
    pub background: Arc<BackgroundReservations>,
    /// `None` unless usage is counted.
    pub ledger: Option<Arc<UsageLedger>>,
}

impl Middleware for Meter {
    async fn call(&self, call: Call, next: &impl Handler) -> Result<Reply, Error> {
        if call.purpose == Purpose::Audit && call.target.pool.provider.is_some() {
            return Err(Error::new(
                Code::InvalidRequest,
                "an audit is charged to nobody, so it is not sent to a provider",
            ));
        }
        let is_needed =
            self.ledger.is_some() || self.policy.limits.has_scopes() || call.caller.settings.limits.has_scopes();
        // Looking up a stored response, or counting tokens, uses no model.
        let uses_model = || call.route.is_charged() || Dialect::of(call.uri.path()) == Dialect::OpenAi;
        let reservation = if is_needed && call.purpose != Purpose::Audit && uses_model() {
            Some(Box::pin(self.reserve(&call)).await?)
        } else {
            None
        };
        let mut result = next.handle(call).await;
        if let Some(mut reservation) = reservation {
            // A gateway behind this one says so if it gave the request to another model.
            let answered_by = result.as_ref().ok().and_then(|reply| headers::text(reply.headers(), &headers::MODEL));
            if let Some(((meter, _), model)) = reservation.meter.as_deref_mut().zip(answered_by) {
                (meter.model, meter.price) = (model.into(), self.policy.price_of(model).or(meter.price));
            }
            reservation.settle_with(&mut result, &self.background);
        }
        result
    }
}

impl Meter {
    /// The tenant's budgets come first, so that a flood which they refuse never touches everyone's.
    async fn reserve(&self, call: &Call) -> Result<Box<Reservation>, Error> {
        let mut reservation = Box::new(Reservation::new(call));
        reservation.meter = self
            .ledger
            .as_ref()
            .map(|ledger| Box::new((UsageMeter::new(ledger, &self.policy, call), call.timeline.clone())));
        for account in [&call.caller.tenant.account, &self.overall] {
            let Some(limits) = account.limits() else { continue };
            let scopes =
                limits.has_scopes().then(|| account.scopes_for(&call.target.pool_name, &call.target.billed_model()));
            if let cost @ Some(_) = reserved_cost(&mut reservation, &limits)? {
                reservation.take(account, limits, Amounts { cost, ..Amounts::default() }, self.store.as_ref()).await?;
            }
            for scope in scopes.into_iter().flatten() {
                let Some(limits) = scope.limits() else { continue };
                let tokens = (!limits.tokens.is_empty()).then(|| reservation.reserved(&limits).weighted(&limits));
                let amounts = Amounts { request: true, tokens, cost: reserved_cost(&mut reservation, &limits)? };
                reservation.take(&scope, limits, amounts, self.store.as_ref()).await?;
            }
        }
        Ok(reservation)
    }
}

/// `None` if the section does not limit cost. It is zero only for a free model, which is never refused, but is charged if
/// another answers for it.
fn reserved_cost(reservation: &mut Reservation, limits: &LimitsConfig) -> Result<Option<Money>, Error> {
    let Some((meter, _)) = reservation.meter.as_deref().filter(|_| !limits.cost.is_empty()) else { return Ok(None) };
    let Some(price) = meter.price else {
        let what = if meter.model.is_empty() {
            "a request with no `model`".to_owned()
        } else {
            format!("the model `{}`", meter.model)
        };
        reservation.spent = Spent::Refused;
        return Err(Error::new(
            Code::ModelNotAllowed,
            format!("{what} has no price in `prices`, which `{}.cost` needs", limits.path),
        ));
    };
    let cost = reservation.estimate.reserved_for_cost(limits.reserve.unwrap_or_default()).cost(price);
    Ok(Some(if price.is_free() { Money::ZERO } else { cost.max(Money::EPSILON) }))
}
