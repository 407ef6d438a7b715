//! Turns a finished request into back-dated spans, with OpenTelemetry's GenAI attributes.

use std::{borrow::Cow, time::SystemTime};

use opentelemetry::{
    Array, InstrumentationScope, KeyValue, SpanId, TraceFlags, Value,
    trace::{SpanContext, SpanKind, Status, TraceState},
};
use opentelemetry_sdk::trace::{SpanData, SpanEvents, SpanLinks};
use tokio::time::Instant;

use super::finished::{Finished, RequestEnd};
use crate::{
    call::timeline::{AttemptRecord, CacheResult, DispatchRecord, FailureRecord, Phase, PhaseKind, new_span_id},
    policy::Engine,
    protocol::engine::EngineProfile,
    stats::millis,
};

/// Builds spans. It reads the monotonic and wall clocks once, to convert instants to wall-clock times.
pub struct SpanBuilder {
    scope: InstrumentationScope,
    now: (Instant, SystemTime),
}

impl SpanBuilder {
    pub fn new() -> Self {
        let scope = InstrumentationScope::builder("sluicegate").with_version(env!("CARGO_PKG_VERSION")).build();
        Self { scope, now: (Instant::now(), SystemTime::now()) }
    }

    /// Appends the request's server span and its children to `spans`.
    pub fn build(&self, finished: &Finished<'_>, spans: &mut Vec<SpanData>) {
        let record = &finished.record;
        let (root, operation) = (new_span_id(), record.route.operation());
        let name = match record.request.as_ref().and_then(|request| request.model.as_ref()) {
            Some(model) => format!("{operation} {model}").into(),
            None => operation.into(),
        };
        let mut server = self.blank_span(
            finished,
            name,
            root,
            record.trace.parent.unwrap_or(SpanId::INVALID),
            (record.started, finished.at),
        );
        server.span_kind = SpanKind::Server;
        server.parent_span_is_remote = record.trace.parent.is_some();
        server.attributes = request_attributes(finished).0;
        if let Some(failure) = finished.failure() {
            // A 4xx is the caller's error, so the server span's status stays unset.
            record_failure(&mut server, failure, !failure.status.is_client_error());
        }
        spans.push(server);
        record.phases(&finished.progress, finished.at, |phase| {
            let attempt = record.attempts.get(phase.attempt);
            let mut span = self.phase_span(finished, phase, attempt, root);
            if let Some(leg) = attempt.and_then(|attempt| attempt.prefill_legs().get(phase.leg)) {
                describe_prefill_leg(&mut span, finished, phase.kind, leg);
            }
            spans.push(span);
        });
        if let Some(hedge) = record.lost_hedge.as_deref() {
            let phase = Phase { kind: PhaseKind::Attempt, start: hedge.queued, end: finished.at, attempt: 1, leg: 0 };
            spans.push(self.phase_span(finished, phase, Some(hedge), root));
        }
    }

    fn phase_span(
        &self,
        finished: &Finished<'_>,
        mut phase: Phase,
        attempt: Option<&AttemptRecord>,
        root: SpanId,
    ) -> SpanData {
        let cancelled = attempt.and_then(|attempt| attempt.cancelled).filter(|_| phase.kind == PhaseKind::Attempt);
        phase.end = cancelled.unwrap_or(phase.end);
        let dispatch = attempt.and_then(|attempt| attempt.dispatch.as_ref());
        let (id, parent) = match dispatch {
            Some(dispatch) if phase.kind == PhaseKind::Attempt => (dispatch.span, root),
            Some(dispatch) if phase.kind.is_within_attempt() => (new_span_id(), dispatch.span),
            _ => (new_span_id(), root),
        };
        let mut span = self.blank_span(finished, phase.kind.name().into(), id, parent, (phase.start, phase.end));
        let mut attributes = SpanAttributes::default();
        match (phase.kind, dispatch, finished.progress.tokens) {
            (PhaseKind::Queue, Some(dispatch), _) => attributes.set_routing(dispatch),
            (PhaseKind::Attempt, Some(dispatch), _) => {
                span.span_kind = SpanKind::Client;
                attributes.set_if_some("sluicegate.purpose", attempt.map(|attempt| attempt.purpose.name()));
                attributes.set_if_some("sluicegate.cancelled", cancelled.map(|_| true));
                attributes.set_call(finished, dispatch);
                attributes.set_if_some(
                    "sluicegate.handoff",
                    attempt.and_then(AttemptRecord::handoff_result).map(<&str>::from),
                );
                attributes
                    .set_count("http.request.resend_count", Some(phase.attempt as u64).filter(|count| *count > 0));
            }
            (PhaseKind::Decode, _, tokens) if phase.attempt + 1 == finished.record.attempts.len() => {
                attributes.set_count("sluicegate.decode.tokens", finished.progress.output_tokens());
                attributes.set_if_some("sluicegate.decode.mean_gap_ms", finished.progress.time_per_token().map(millis));
                attributes
                    .set_if_some("sluicegate.decode.longest_gap_ms", tokens.map(|tokens| millis(tokens.longest_gap)));
            }
            _ => {}
        }
        if phase.kind == PhaseKind::Queue && attempt.is_some_and(|attempt| attempt.was_held) {
            attributes.set("sluicegate.session.held", true);
        }
        span.attributes = attributes.0;
        // A failure belongs to the attempt, or to the queue if there was no attempt.
        if phase.kind == if dispatch.is_some() { PhaseKind::Attempt } else { PhaseKind::Queue }
            && let Some(failure) = attempt
                .and_then(|attempt| attempt.failure.as_ref())
                .or(finished.failure().filter(|_| cancelled.is_none()))
        {
            record_failure(&mut span, failure, true);
        }
        span
    }

    fn blank_span(
        &self,
        finished: &Finished<'_>,
        name: Cow<'static, str>,
        id: SpanId,
        parent: SpanId,
        (start, end): (Instant, Instant),
    ) -> SpanData {
        let time = |instant: Instant| self.now.1 - (self.now.0 - instant);
        SpanData {
            span_context: span_context(finished, id),
            parent_span_id: parent,
            parent_span_is_remote: false,
            span_kind: SpanKind::Internal,
            name,
            start_time: time(start),
            end_time: time(end),
            attributes: Vec::new(),
            dropped_attributes_count: 0,
            events: SpanEvents::default(),
            links: SpanLinks::default(),
            status: Status::Unset,
            instrumentation_scope: self.scope.clone(),
        }
    }
}

/// Completes the span of a phase of `leg`: its wait in the prefill engines' queue, or its call to one of them.
fn describe_prefill_leg(span: &mut SpanData, finished: &Finished<'_>, kind: PhaseKind, leg: &AttemptRecord) {
    let mut attributes = SpanAttributes::default();
    let failure = match (kind, &leg.dispatch) {
        (PhaseKind::PrefillQueue, None) => leg.failure.as_ref(),
        (PhaseKind::PrefillQueue, Some(dispatch)) => {
            attributes.set_routing(dispatch);
            None
        }
        (PhaseKind::RemotePrefill, Some(dispatch)) => {
            attributes.set_call(finished, dispatch);
            (span.span_kind, span.span_context) = (SpanKind::Client, span_context(finished, dispatch.span));
            leg.failure.as_ref()
        }
        _ => return,
    };
    span.attributes = attributes.0;
    if let Some(failure) = failure {
        record_failure(span, failure, true);
    }
}

fn span_context(finished: &Finished<'_>, id: SpanId) -> SpanContext {
    SpanContext::new(finished.record.trace.id, id, TraceFlags::SAMPLED, false, TraceState::NONE)
}

/// Sets `error.type` and, if `is_error`, the span's error status.
fn record_failure(span: &mut SpanData, failure: &FailureRecord, is_error: bool) {
    span.attributes.push(KeyValue::new("error.type", failure.code.name()));
    if is_error {
        span.status = Status::error(failure.message.clone());
    }
}

fn request_attributes(finished: &Finished<'_>) -> SpanAttributes {
    let Finished { head, record, progress, .. } = finished;
    let mut attributes = SpanAttributes(Vec::with_capacity(24));
    attributes.set("http.request.method", head.method.to_string());
    attributes.set("url.scheme", head.scheme);
    attributes.set("url.path", head.path.clone());
    attributes.set_if_some("http.response.status_code", finished.status.map(|status| i64::from(status.as_u16())));
    attributes.set("sluicegate.request_id", head.id.clone());
    attributes.set("sluicegate.outcome", finished.outcome());
    if matches!(finished.ending, RequestEnd::ClientGone) {
        attributes.set("error.type", finished.outcome());
    }
    attributes.set_if_some("sluicegate.tenant", record.tenant.as_ref().map(|name| name.actual.clone()));
    attributes.set("sluicegate.priority", record.priority.name());
    attributes.set_if_some("sluicegate.job", record.job_id.clone());
    attributes.set_if_some("sluicegate.cache", record.cache_result.map(CacheResult::name));
    attributes.set("gen_ai.operation.name", record.route.operation());
    if let Some(request) = &record.request {
        attributes.set("sluicegate.pool", request.pool.clone());
        attributes.set_if_some("gen_ai.request.model", request.model.clone());
        attributes.set_if_some("gen_ai.request.max_tokens", request.max_tokens.map(i64::from));
        attributes.set_if_some("gen_ai.request.temperature", request.temperature);
        attributes.set("gen_ai.request.stream", request.stream);
    }
    // It is required, even of a request that reached no engine.
    let engine = record.dispatches().next_back().map_or(Engine::Auto, |dispatch| dispatch.backend.engine());
    attributes.set("gen_ai.provider.name", EngineProfile::of(engine).provider_name);

    let summary = &progress.summary;
    let reasons = Some(&summary.finish_reasons).filter(|reasons| !reasons.is_empty());
    let reasons = reasons.map(|reasons| Value::Array(Array::String(reasons.iter().cloned().map(Into::into).collect())));
    attributes.set_if_some("gen_ai.response.id", summary.id.clone());
    attributes.set_if_some("gen_ai.response.model", summary.model.clone());
    attributes.set_if_some("gen_ai.response.finish_reasons", reasons);
    attributes.set_if_some(
        "gen_ai.response.time_to_first_chunk",
        finished.time_to_first_token().map(|time| time.as_secs_f64()),
    );
    attributes.set_count("gen_ai.usage.input_tokens", summary.usage.input);
    attributes.set_count("gen_ai.usage.output_tokens", progress.output_tokens());
    attributes.set_count("gen_ai.usage.cache_read.input_tokens", summary.usage.cached);
    attributes
}

#[derive(Default)]
struct SpanAttributes(Vec<KeyValue>);

impl SpanAttributes {
    /// Where a queue sent a request, and why.
    fn set_routing(&mut self, dispatch: &DispatchRecord) {
        self.set("sluicegate.backend", dispatch.backend.url.clone());
        self.set_count("sluicegate.rank", dispatch.rank.map(u64::from));
        self.set("sluicegate.reason", dispatch.reason);
        self.set_count("sluicegate.predicted_cached_tokens", Some(dispatch.predicted_tokens));
        if let Some(session) = dispatch.session {
            self.set("sluicegate.session.resident", session.was_resident);
            self.set_count("sluicegate.resident_sessions", Some(session.resident_sessions));
            self.set_count("sluicegate.held_sessions", Some(session.held_sessions));
            self.set_count("sluicegate.working_set_tokens", Some(session.working_set_tokens));
        }
    }

    /// The HTTP request to an engine.
    fn set_call(&mut self, finished: &Finished<'_>, dispatch: &DispatchRecord) {
        self.set("http.request.method", finished.head.method.to_string());
        self.set("url.full", format!("{}{}", dispatch.backend.url, finished.head.path));
        self.set("server.address", dispatch.backend.endpoint.host().to_owned());
        self.set("server.port", i64::from(dispatch.backend.endpoint.port()));
    }

    fn set(&mut self, key: &'static str, value: impl Into<Value>) {
        self.0.push(KeyValue::new(key, value));
    }

    fn set_if_some(&mut self, key: &'static str, value: Option<impl Into<Value>>) {
        self.0.extend(value.map(|value| KeyValue::new(key, value)));
    }

    fn set_count(&mut self, key: &'static str, count: Option<u64>) {
        self.set_if_some(key, count.and_then(|count| i64::try_from(count).ok()));
    }
}
