//! Prefill/decode disaggregation: serves an attempt that has its slot on a decoder, with the help of a prefill engine.
//!
//! The decoder is chosen first, because what it has cached decides whether a handoff pays, and because a prefill engine
//! keeps a KV cache for only a short time. All of this is one attempt to the layers above.
//!
//! The protocols differ enough to have a module each: [`nixl`] and [`sglang`].

mod nixl;
mod sglang;

use std::sync::Arc;

use bytes::Bytes;
use tokio::time::{Instant, timeout};

use super::{attempt, prefill_leg};
use crate::{
    balance::{Lease, Pool, TransferOutcome},
    call::{
        Attempt, Call, Handler, RemotePrefill,
        backend::{Backend, BackendId},
        error::{Code, Error, Fault},
        offload,
        reply::Reply,
        timeline::{HandoffResult, HandoffTimeline},
    },
    policy::{HandoffProtocol, PrefillConfig},
    protocol::stream_options::UsageRequest,
};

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
        self.until_detected(&self.plain.backend).await;
        // A trusted caller that sends transfer parameters is arranging its own handoff.
        let protocol =
            self.plain.backend.handoff_protocol(self.config).filter(|_| self.plain.call.scan.engine_control.is_none());
        match protocol {
            Some(HandoffProtocol::Sglang) => self.serve_by_sglang(decoder).await,
            Some(_) => self.serve_by_nixl(decoder).await.map_err(LegError::Decode),
            None => self.serve_plainly(decoder, HandoffResult::Unsupported).await.map_err(LegError::Decode),
        }
    }

    /// A backend is used before it has been detected, but a handoff depends on what that finds.
    async fn until_detected(&self, backend: &Backend) {
        let (call, detected) = (&self.plain.call, &backend.activity.detected);
        let (limit, affordable) = (call.target.pool.health.timeout.0, (call.deadline.at - Instant::now()) / 2);
        // If detection keeps failing, later requests go on without it.
        if !detected.initialized()
            && timeout(limit.min(affordable), detected.wait()).await.is_err()
            && limit <= affordable
        {
            _ = detected.set(());
        }
    }

    /// Has the decoder do it all.
    async fn serve_plainly(&mut self, decoder: &mut Lease, why: HandoffResult) -> Result<Reply, Error> {
        self.conclude(why);
        decoder.cancel_handoff(self.plain.call.scan.stream);
        attempt::record_sent(&self.plain.call, &self.plain.backend, Instant::now());
        attempt::send(self.plain.clone(), decoder, self.next).await
    }

    async fn send_decode_leg(
        &self,
        body: Vec<u8>,
        cached_tokens: Option<u64>,
        decoder: &Lease,
    ) -> Result<Reply, Error> {
        let call = &self.plain.call;
        let call = Call { target: Arc::new(call.target.with_body(call, self.reserve(body))), ..call.clone() };
        let leg = Attempt { call, remote_prefill: Some(RemotePrefill { cached_tokens }), ..self.plain.clone() };
        attempt::send(leg, decoder, self.next)
            .await
            .map_err(|error| prefill_leg::explain_sidecar(error, &self.plain.backend))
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

    /// Call this once the decoder has served the request without `engine`, which shows that the transfer was at fault.
    fn record_failed_transfer(&self, engine: BackendId, decoder: &Lease) {
        let (hints, id) = (&self.plain.call.target.hints, self.plain.backend.id);
        let is_only_decoder = !decoder.pool().has_alternative(hints, id, &[]);
        self.engines.record_transfer(engine, TransferOutcome::Failed { decoder: id, is_only_decoder });
    }

    fn conclude(&mut self, result: HandoffResult) {
        self.timeline.result = Some(result);
        self.engines.count_handoff(result);
    }
}

/// Whether a decoder itself reported a failure. It does so when the prefill engine has died or dropped the KV cache, and
/// does not say that this was the cause.
fn may_be_failed_transfer(error: &Error) -> bool {
    error.code == Code::BackendFailed && error.fault == Fault::Backend && !error.is_disconnect
}

fn failed_transfer() -> Error {
    Error::new(Code::BackendFailed, "the decoder failed before it had the prefill engine's KV cache")
}

/// The result of a handoff whose prefill leg ended in `error`, in the queue or at an engine.
fn result_of(error: &Error) -> HandoffResult {
    match error.code {
        Code::EngineRefused => HandoffResult::Unsupported,
        _ if error.served.is_some() => HandoffResult::Failed,
        Code::Overloaded | Code::QueueTimeout => HandoffResult::Slower,
        _ => HandoffResult::Unavailable,
    }
}
