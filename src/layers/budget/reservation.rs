//! What one layer has set aside for a request, and how that is settled.

use std::sync::Arc;

use tokio::time::Instant;

use super::BackgroundReservations;
use crate::{
    call::{
        Attempts, Call,
        error::{Code, Error, Fault},
        reply::{End, Outcome, Reply},
        tenant::{Account, Amounts, BucketLevel, Owner, RequestShape, SpentTokens, Tenant, TokenEstimate},
        timeline::Timeline,
        usage::UsageMeter,
    },
    policy::LimitsConfig,
    store::{Debit, SharedStore},
};

/// Amounts that are set aside until this is dropped, when the accounts are charged what was `spent`.
pub struct Reservation {
    debits: Vec<(Debit, Arc<LimitsConfig>)>,
    /// Set if its usage is counted.
    pub meter: Option<Box<(UsageMeter, Timeline)>>,
    /// The tenant whose estimator is to learn from the reply.
    pub learner: Option<(Arc<Tenant>, RequestShape)>,
    pub estimate: TokenEstimate,
    pub spent: Spent,
    attempts: Attempts,
    /// When the request was last sent to an engine before this was made, which was in another pool.
    last_sent_before: Option<Instant>,
    /// Set for a response that is generated in the background.
    background_owner: Option<Owner>,
    is_job: bool,
    is_batch_line: bool,
}

#[derive(Clone, Copy)]
pub enum Spent {
    /// There has been no reply. If the caller leaves now, it pays for its prompt if an engine was sent that.
    Unknown,
    /// A budget refused the request, or a job will send it again. It does not even count as one.
    Refused,
    Nothing,
    Tokens(SpentTokens),
}

impl Reservation {
    pub fn new(call: &Call) -> Self {
        Self {
            debits: Vec::new(),
            meter: None,
            learner: None,
            estimate: call.estimate,
            spent: Spent::Unknown,
            is_job: call.caller.job.is_some(),
            is_batch_line: call.caller.is_batch_line(),
            attempts: call.attempts.clone(),
            last_sent_before: call.attempts.last_sent().map(|sent| sent.at),
            background_owner: call.scan.is_background.then_some(call.caller.owner),
        }
    }

    /// The tokens to set aside from a section's budgets.
    pub fn reserved(&self, limits: &LimitsConfig) -> SpentTokens {
        self.estimate.reserved(limits.reserve.unwrap_or_default())
    }

    pub async fn take(
        &mut self,
        account: &Arc<Account>,
        limits: Arc<LimitsConfig>,
        amounts: Amounts,
        store: Option<&Arc<SharedStore>>,
    ) -> Result<(), Error> {
        let debit = Debit::take(account, amounts, store).await;
        let debit =
            debit.and_then(|debit| if self.is_batch_line { debit.leave_headroom().map(|()| debit) } else { Ok(debit) });
        let debit = debit.inspect_err(|_| self.spent = Spent::Refused)?;
        self.debits.push((debit, limits));
        Ok(())
    }

    pub fn lowest_token_level(&self) -> Option<BucketLevel> {
        BucketLevel::lowest(self.debits.iter().filter_map(|(debit, _)| debit.levels.tokens))
    }

    /// Settles it when the reply ends, or now if there is none.
    pub fn settle_with(mut self, result: &mut Result<Reply, Error>, background: &Arc<BackgroundReservations>) {
        match (result, self.background_owner) {
            (Ok(reply), None) => reply.body_mut().on_end(move |outcome| self.settle(outcome)),
            (Ok(reply), Some(owner)) => {
                let background = background.clone();
                reply.body_mut().on_end(move |outcome| match outcome.progress.summary.usage.output {
                    Some(_) if !outcome.progress.summary.is_response_pending => self.settle(outcome),
                    _ => {
                        // It is no longer in flight here, so it gives up its concurrency permit.
                        self.debits.iter_mut().for_each(|(debit, _)| debit.end_request());
                        background.keep(owner, outcome.progress.summary.id.clone(), self);
                    }
                });
            }
            // A caller whose own timeout expires is charged as one that disconnects is.
            (Err(error), _) if error.code == Code::BackendTimeout && error.fault == Fault::Caller => {}
            (Err(error), _) if self.is_job && error.is_own_refusal() => self.spent = Spent::Refused,
            (Err(_), _) => self.spent = Spent::Nothing,
        }
    }

    fn settle(mut self, outcome: &Outcome) {
        self.spent = Spent::Tokens(self.estimate.spent(outcome));
        if let Some((tenant, shape)) = self.learner.as_ref().filter(|_| matches!(outcome.end, End::Complete)) {
            tenant.estimator.lock().learn(*shape, &outcome.progress);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let tokens = match self.spent {
            Spent::Refused => return,
            Spent::Tokens(tokens) => Some(tokens),
            Spent::Unknown if self.attempts.last_sent().map(|sent| sent.at) != self.last_sent_before => {
                Some(SpentTokens::uncached(self.estimate.input, 0.0))
            }
            Spent::Unknown | Spent::Nothing => None,
        };
        let cost = tokens.zip(self.meter.take()).and_then(|(tokens, meter)| {
            let (meter, timeline) = *meter;
            let charge = meter.charge(tokens);
            let cost = charge.cost;
            timeline.charged(charge);
            cost
        });
        for (debit, limits) in &mut self.debits {
            debit.spent =
                Amounts { request: debit.taken.request, tokens: tokens.map(|tokens| tokens.weighted(limits)), cost };
        }
    }
}
