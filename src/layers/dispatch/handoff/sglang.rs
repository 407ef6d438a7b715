//! A handoff between SGLang engines, whose legs are concurrent, and whose decoders serve no plain request.
//!
//! Each leg would wait minutes for the other, so one that fails cancels the other.

use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::time::{Instant, timeout};

use super::{Handoff, LegError, failed_transfer, may_be_failed_transfer, result_of};
use crate::{
    balance::{BackendReport, Lease, TransferOutcome},
    call::{
        Attempt, Handler,
        error::{Code, Error},
        reply::{End, Reply},
        timeline::HandoffResult,
    },
    layers::dispatch::{
        attempt,
        prefill_leg::{self, PrefillLeg},
    },
    policy::HandoffProtocol,
    protocol::handoff::{self, Bootstrap},
};

/// A decoder may report that the prefill engine has died before that engine's own connection breaks.
const PREFILL_FAILURE_GRACE: Duration = Duration::from_millis(100);

/// How one pair of legs ended.
enum PairEnd {
    Settled(Result<Reply, LegError>),
    /// The decoder failed while the prefill engine was still at work. Either may be at fault.
    Unexplained(Error),
}

impl<H: Handler<Attempt>> Handoff<'_, H> {
    pub(super) async fn serve_by_sglang(&mut self, decoder: &mut Lease) -> Result<Reply, LegError> {
        let call = prefill_leg::call_for(&self.plain.call, self.engines, &self.timeline.legs);
        decoder.record_handoff();
        // What the last failure pointed to. It is believed only if the next pair, which does without that, works.
        let (mut refused_rank, mut suspect) = (None, None);
        let result = loop {
            let mut leg = match PrefillLeg::acquire(&call, self.engines, call.deadline.at).await {
                Ok(leg) => leg,
                Err(error) => break Err(LegError::Prefill(error)),
            };
            leg.attempt.rank.take_if(|_| refused_rank.is_some());
            let (engine, rank) = (leg.attempt.backend.clone(), leg.attempt.rank);
            match self.send_pair(leg, decoder).await {
                PairEnd::Settled(Err(LegError::Prefill(error)))
                    if rank.is_some_and(|rank| attempt::is_rank_refusal(&error, &engine, rank)) =>
                {
                    refused_rank = rank.map(|rank| (engine.id, rank));
                }
                PairEnd::Settled(Err(LegError::Prefill(error))) if prefill_leg::may_try_another(&call, &error) => {}
                PairEnd::Settled(result) => break result,
                PairEnd::Unexplained(error) => {
                    prefill_leg::record_end(&call, Some(&failed_transfer()));
                    call.attempts.record_suspect(engine.id, Instant::now());
                    let (hints, tried) = (prefill_leg::pick_request(&call).hints, call.attempts.failed());
                    if call.attempts.remaining() == 0 || !self.engines.has_alternative(&hints, engine.id, &tried) {
                        break Err(LegError::Decode(error));
                    }
                    suspect = Some(engine.id);
                }
            }
        };
        self.conclude(match &result {
            Err(LegError::Prefill(error)) => result_of(error),
            Err(LegError::Decode(error)) if may_be_failed_transfer(error) => HandoffResult::Failed,
            Err(LegError::Decode(error)) if error.code == Code::EngineRefused => HandoffResult::Unsupported,
            _ => HandoffResult::HandedOff,
        });
        let reply = result?;
        if let Some((engine, rank)) = refused_rank {
            self.engines.report(engine, BackendReport::NoSuchRank(rank));
        }
        if let Some(engine) = suspect {
            self.record_failed_transfer(engine, decoder);
        }
        Ok(reply)
    }

    async fn send_pair(&self, leg: PrefillLeg, decoder: &Lease) -> PairEnd {
        let (call, route, engines) = (&self.plain.call, self.plain.call.route, self.engines.clone());
        let bootstrap = self.bootstrap(&leg.attempt).await;
        let Some((prefill_body, decode_body)) =
            self.derive(move |body| handoff::sglang_legs(route, body, &bootstrap)).await
        else {
            let error =
                Error::new(Code::InvalidRequest, "the request body has a member whose name is not valid Unicode");
            return PairEnd::Settled(Err(LegError::Prefill(error)));
        };
        attempt::record_sent(call, &leg.attempt.backend, Instant::now());
        let until = (Instant::now() + call.target.pool.timeouts.first_token.0).min(call.deadline.at);
        let prefill = leg.send(HandoffProtocol::Sglang, self.reserve(prefill_body), until, self.next.clone());
        // It answers only once the decoder has the KV cache.
        let prefill = Box::pin(async move {
            prefill.await.map(|done| engines.record_transfer(done.engine, TransferOutcome::Succeeded(done.request)))
        });
        PairEnd::Settled(match select(prefill, Box::pin(self.send_decode_leg(decode_body, None, decoder))).await {
            Either::Left((Ok(()), decode)) => {
                attempt::record_sent(call, &self.plain.backend, Instant::now());
                decode.await.map_err(LegError::Decode)
            }
            Either::Left((Err(error), _)) => Err(LegError::Prefill(error)),
            Either::Right((Err(error), prefill)) if may_be_failed_transfer(&error) && error.engine_body.is_some() => {
                match timeout(PREFILL_FAILURE_GRACE, prefill).await {
                    Ok(Err(cause)) => Err(LegError::Prefill(cause)),
                    Ok(Ok(())) => Err(LegError::Decode(error)),
                    Err(_) => return PairEnd::Unexplained(error),
                }
            }
            Either::Right((Err(error), _)) => Err(LegError::Decode(error)),
            Either::Right((Ok(mut reply), prefill)) => {
                // The prefill engine is still finishing the transfer, which it must be left to do unless the reply is cut off.
                let prefill = tokio::spawn(prefill).abort_handle();
                reply.body_mut().on_end(move |outcome| {
                    if !matches!(outcome.end, End::Complete) {
                        prefill.abort();
                    }
                });
                Ok(reply)
            }
        })
    }

    async fn bootstrap(&self, Attempt { backend, rank, .. }: &Attempt) -> Bootstrap {
        self.until_detected(backend).await;
        let reported = backend.server_info.lock().and_then(|info| info.disaggregation_bootstrap_port);
        let port = self.config.bootstrap_port.map(|port| port.0.get()).or(reported);
        Bootstrap {
            host: backend.endpoint.host().to_owned(),
            port: port.unwrap_or(handoff::DEFAULT_BOOTSTRAP_PORT),
            rank: *rank,
            room: fastrand::u64(1..1 << 63),
        }
    }
}
