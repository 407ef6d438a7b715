//! The token budgets. Tokens are reserved on admission, and settled against real usage however the reply ends.

use std::{borrow::Cow, num::NonZeroUsize, sync::Arc};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    call::{
        Attempts, Call, Handler,
        error::{Code, Error, Fault},
        reply::{End, Outcome, Reply},
        tenant::{Account, BucketLevel, Owner, RequestShape, Tenant, TokenEstimate, ratelimit_headers},
        timeline::Purpose,
    },
    layers::Middleware,
    protocol::route,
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
    pub background: Arc<BackgroundReservations>,
}

/// The reservations of responses that are generated in the background, by owner and id. Each is kept until a lookup of its
/// response shows the usage. One that is evicted, or never looked up, is charged in full.
pub struct BackgroundReservations(Mutex<LruCache<([u8; 32], String), Reservation>>);

impl Default for BackgroundReservations {
    fn default() -> Self {
        const CAPACITY: NonZeroUsize = NonZeroUsize::new(10_000).unwrap();
        Self(Mutex::new(LruCache::sparse(CAPACITY)))
    }
}

impl BackgroundReservations {
    fn keep(&self, owner: Owner, outcome: &Outcome, mut reservation: Reservation) {
        reservation.spent = Some(reservation.estimate.reserved());
        if let Some(id) = &outcome.progress.summary.id {
            let _evicted = self.0.lock().push((owner.0, id.clone()), reservation);
        }
    }

    fn settle(&self, owner: Owner, id: &str, tokens: u64) {
        let reservation = self.0.lock().pop(&(owner.0, id.to_owned()));
        if let Some(mut reservation) = reservation {
            reservation.spent = Some(tokens as f64);
        }
    }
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
        let (shape, levels) = (RequestShape::of(call.route, &call.scan), reservation.levels);
        let (owner, is_background) = (call.caller.owner, call.scan.is_background);
        let looked_up = route::response_id(call.uri.path()).map(Cow::into_owned);
        let mut result = next.handle(call).await;
        if let Some((id, tokens)) =
            looked_up.zip(result.as_ref().ok().and_then(|reply| reply.body().progress().stored_tokens))
        {
            self.background.settle(owner, &id, tokens);
        }
        match &mut result {
            Ok(reply) if is_background => {
                let background = self.background.clone();
                reply.body_mut().on_end(move |outcome| match outcome.progress.summary.usage.output {
                    Some(_) if !outcome.progress.summary.is_response_pending => reservation.settle(outcome, shape),
                    _ => background.keep(owner, outcome, reservation),
                });
            }
            Ok(reply) => reply.body_mut().on_end(move |outcome| reservation.settle(outcome, shape)),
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
        self.spent = Some(self.estimate.spent(outcome).total());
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
