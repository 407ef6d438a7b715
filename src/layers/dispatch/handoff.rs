//! Prefill/decode disaggregation: serves an attempt that has its slot on a decoder, with the help of a prefill engine.
//!
//! The decoder is chosen first, because what it has cached decides whether a handoff pays, and because a prefill engine
//! keeps a KV cache for only a short time. All of this is one attempt to the layers above.
//!
//! ```text
//! NIXL     weigh ──▶ prefill leg ──▶ decode leg
//!            └────────────┴───────────────┴──▶ a plain request to the same decoder, if any of them says no or fails
//!
//! SGLang   prefill leg ─┬─▶ the decoder's reply
//!          decode leg  ─┘   Either is cancelled if the other fails. Its decoders serve no plain request.
//! ```

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::{Either, select};
use serde_json::value::RawValue;
use tokio::time::{Instant, timeout};

use super::{
    attempt,
    prefill_leg::{self, PrefillLeg, Prefilled},
};
use crate::{
    balance::{BackendReport, BreakerVerdict, Lease, LeaseOutcome, Pool},
    call::{
        Attempt, Call, Handler, RemotePrefill,
        backend::Backend,
        error::{Code, Error, Fault},
        offload,
        reply::{End, Reply},
        timeline::{HandoffResult, HandoffTimeline},
    },
    policy::{HandoffProtocol, PrefillConfig},
    protocol::{
        handoff::{self, Bootstrap},
        server_info::DisaggregationMode,
        stream_options::UsageRequest,
    },
};

const TRANSFERRED: LeaseOutcome = LeaseOutcome { verdict: BreakerVerdict::Success, ..LeaseOutcome::ABANDONED };

/// An error, by the leg that it came from. One of the prefill leg says nothing of the decoder.
pub enum LegError {
    Prefill(Error),
    Decode(Error),
}

pub struct Handoff<'a, H> {
    config: &'a PrefillConfig,
    engines: &'a Arc<Pool>,
    /// As it would be sent to the decoder without a handoff.
    plain: Attempt,
    timeline: HandoffTimeline,
    next: &'a H,
}

impl<'a, H: Handler<Attempt>> Handoff<'a, H> {
    pub fn new(config: &'a PrefillConfig, engines: &'a Arc<Pool>, plain: Attempt, next: &'a H) -> Self {
        Self { config, engines, timeline: HandoffTimeline::new(&plain.call.timeline), plain, next }
    }

    pub async fn serve(mut self, decoder: &mut Lease) -> Result<Reply, LegError> {
        match self.protocol().await {
            Some(HandoffProtocol::Sglang) => self.serve_concurrently(decoder).await,
            Some(_) => self.serve_sequentially(decoder).await.map_err(LegError::Decode),
            None => self.serve_plainly(decoder, HandoffResult::Unsupported).await.map_err(LegError::Decode),
        }
    }

    /// `None` if the decoder takes no handoff, or a trusted caller is arranging its own.
    async fn protocol(&self) -> Option<HandoffProtocol> {
        let decoder = &self.plain.backend;
        self.until_detected(decoder).await;
        let mode = decoder.server_info.lock().and_then(|info| info.disaggregation_mode);
        let configured = Some(self.config.protocol).filter(|protocol| *protocol != HandoffProtocol::Auto);
        let is_possible = mode != Some(DisaggregationMode::Unified) && self.plain.call.scan.engine_control.is_none();
        configured.or(decoder.profile().handoff).filter(|_| is_possible)
    }

    /// A backend is used before it has been detected, but a handoff depends on what that finds.
    async fn until_detected(&self, backend: &Backend) {
        let (call, detected) = (&self.plain.call, &backend.activity.detected);
        let limit = call.target.pool.health.timeout.0.min((call.deadline.at - Instant::now()) / 2);
        // If detection keeps failing, later requests go on without it.
        if !detected.initialized() && timeout(limit, detected.wait()).await.is_err() {
            _ = detected.set(());
        }
    }

    async fn serve_plainly(&mut self, decoder: &Lease, why: HandoffResult) -> Result<Reply, Error> {
        self.conclude(why);
        attempt::record_sent(&self.plain, Instant::now());
        attempt::send(self.plain.clone(), decoder, self.next).await
    }

    async fn serve_sequentially(&mut self, decoder: &mut Lease) -> Result<Reply, Error> {
        let (prefilled, params) = match self.prefill_first(decoder).await {
            Ok(prefilled) => prefilled,
            Err(why) => return self.serve_plainly(decoder, why).await,
        };
        let Some(body) = self.derive(move |body| handoff::nixl_decode(body, &params)).await else {
            return self.serve_plainly(decoder, HandoffResult::Unsupported).await;
        };
        let leg = self.decode_leg(body, prefilled.usage.cached);
        match attempt::send(leg, decoder, self.next).await {
            // The decoder does not say whether the transfer is what failed. Its own prefill shows that.
            Err(error) if may_be_failed_transfer(&error) => {
                let reply = self.serve_plainly(decoder, HandoffResult::Failed).await?;
                let blame =
                    Error::new(Code::BackendFailed, "the decoder could not fetch the prefill engine's KV cache");
                self.timeline.legs.attempt(|leg| leg.failure = Some((&blame).into()));
                prefilled.lease.release(LeaseOutcome::failed(blame.fault));
                Ok(reply)
            }
            result => {
                self.conclude(HandoffResult::HandedOff);
                result.inspect(|_| prefilled.lease.release(TRANSFERRED))
            }
        }
    }

    /// Has a NIXL prefill engine do its part, if that pays. Returns its reply, and the transfer parameters in that.
    async fn prefill_first(&self, decoder: &mut Lease) -> Result<(Prefilled, Box<RawValue>), HandoffResult> {
        let (route, scan) = (self.plain.call.route, &self.plain.call.scan);
        // One transfer serves one sequence, and only the decoder has the stored responses.
        if scan.choices > 1 || scan.is_follow_up() || scan.is_background {
            return Err(HandoffResult::Unsupported);
        }
        let call = prefill_leg::call_for(&self.plain.call, self.engines, &self.timeline.legs);
        let weigh =
            self.engines.weigh_handoff(&prefill_leg::pick_request(&call), &decoder.grant, self.config.min_tokens);
        let (mut wait_until, wait) = weigh.map(|until| (until, until - Instant::now()))?;
        let body = self.derive(move |body| handoff::nixl_prefill(route, body)).await;
        let body = self.reserve(body.ok_or(HandoffResult::Unsupported)?);
        decoder.record_handoff();
        loop {
            let leg =
                PrefillLeg::acquire(&call, self.engines, wait_until).await.map_err(|error| why_refused(&error))?;
            attempt::record_sent(&self.plain, Instant::now());
            // Half of the request's time is kept for the decoder to do it all.
            let now = Instant::now();
            let until = now + call.target.pool.timeouts.first_token.0.min((call.deadline.at - now) / 2);
            let error = match leg.send(body.clone(), (until, false), self.next.clone()).await {
                Ok(prefilled) => match handoff::transfer_params(&prefilled.reply) {
                    Some(params) => return Ok((prefilled, params)),
                    None => prefill_leg::fail(&call, prefilled.lease, no_connector()),
                },
                Err(error) => error,
            };
            if !prefill_leg::may_try_another(&call, &error) {
                return Err(HandoffResult::Failed);
            }
            wait_until = Instant::now() + wait.min((call.deadline.at - Instant::now()) / 2);
        }
    }

    async fn serve_concurrently(&mut self, decoder: &mut Lease) -> Result<Reply, LegError> {
        let call = prefill_leg::call_for(&self.plain.call, self.engines, &self.timeline.legs);
        decoder.record_handoff();
        let mut refused_rank = None;
        loop {
            let leg = PrefillLeg::acquire(&call, self.engines, call.deadline.at).await;
            let mut leg = leg.inspect_err(|error| self.conclude(why_refused(error))).map_err(LegError::Prefill)?;
            leg.attempt.rank.take_if(|_| refused_rank.is_some());
            let (engine, rank) = (leg.attempt.backend.clone(), leg.attempt.rank);
            match self.race(leg, decoder).await {
                Err(LegError::Prefill(error))
                    if rank.is_some_and(|rank| attempt::is_rank_refusal(&error, &engine, rank)) =>
                {
                    refused_rank = rank.map(|rank| (engine.id, rank));
                }
                Err(LegError::Prefill(error)) if prefill_leg::may_try_another(&call, &error) => {}
                Err(LegError::Prefill(error)) => {
                    self.conclude(HandoffResult::Failed);
                    return Err(LegError::Prefill(error));
                }
                result => {
                    self.conclude(HandoffResult::HandedOff);
                    if let Some((engine, rank)) = refused_rank.filter(|_| result.is_ok()) {
                        self.engines.report(engine, BackendReport::NoSuchRank(rank));
                    }
                    return result;
                }
            }
        }
    }

    /// Sends both of SGLang's legs. Each would wait minutes for the other, so one that fails cancels the other.
    async fn race(&self, leg: PrefillLeg, decoder: &Lease) -> Result<Reply, LegError> {
        let (call, route) = (&self.plain.call, self.plain.call.route);
        let bootstrap = self.bootstrap(&leg.attempt).await;
        let bodies = self.derive(move |body| handoff::sglang_legs(route, body, &bootstrap)).await;
        let unreadable =
            || Error::new(Code::InvalidRequest, "the request body has a member whose name is not valid Unicode");
        let (prefill_body, decode_body) = bodies.ok_or_else(unreadable).map_err(LegError::Prefill)?;
        let until = (Instant::now() + call.target.pool.timeouts.first_token.0).min(call.deadline.at);
        attempt::record_sent(&self.plain, Instant::now());
        let prefill = leg.send(self.reserve(prefill_body), (until, true), self.next.clone());
        let prefill = Box::pin(async { prefill.await.map(|prefilled| prefilled.lease.release(TRANSFERRED)) });
        let decode = Box::pin(attempt::send(self.decode_leg(decode_body, None), decoder, self.next));
        match select(prefill, decode).await {
            Either::Left((Ok(()), decode)) => decode.await.map_err(LegError::Decode),
            Either::Left((Err(error), _)) => Err(LegError::Prefill(error)),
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
        }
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

    /// Makes the body of a leg from the one that the decoder would be sent.
    async fn derive<T: Send + 'static>(&self, make: impl FnOnce(&[u8]) -> Option<T> + Send + 'static) -> Option<T> {
        let (call, body) = (&self.plain.call, self.plain.call.outgoing_body(UsageRequest::AsSent));
        offload::if_large(call.body.len(), move || make(&body.into_vec())).await.ok().flatten()
    }

    /// Makes a leg's copy of the body count against `server.max_buffered`.
    fn reserve(&self, body: Vec<u8>) -> Bytes {
        let mut reservation = self.plain.call.buffers.reservation();
        reservation.grow(body.len());
        reservation.attach(body.into())
    }

    fn decode_leg(&self, body: Vec<u8>, cached_tokens: Option<u64>) -> Attempt {
        let call = &self.plain.call;
        let call = Call { target: Arc::new(call.target.with_body(call, self.reserve(body))), ..call.clone() };
        Attempt { call, remote_prefill: Some(RemotePrefill { cached_tokens }), ..self.plain.clone() }
    }

    fn conclude(&mut self, result: HandoffResult) {
        self.timeline.result = Some(result);
        self.engines.count_handoff(result);
    }
}

/// Whether a decoder itself reported the error. It does so when the prefill engine has died or dropped the KV cache.
fn may_be_failed_transfer(error: &Error) -> bool {
    matches!(error.code, Code::BackendFailed | Code::EngineRefused)
        && matches!(error.fault, Fault::Backend | Fault::Caller)
        && !error.is_disconnect
}

fn why_refused(error: &Error) -> HandoffResult {
    if matches!(error.code, Code::Overloaded | Code::QueueTimeout) {
        HandoffResult::Slower
    } else {
        HandoffResult::Unavailable
    }
}

fn no_connector() -> Error {
    Error::new(
        Code::BackendFailed,
        "the prefill engine sent no `kv_transfer_params`; start it with `--kv-transfer-config`",
    )
}
