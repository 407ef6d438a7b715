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
    call::timeline::{Attempt, Cached, Failure, Kind, Phase, new_span_id},
    protocol::engine::EngineProfile,
    stats::millis,
};

/// Makes spans, with one reading of both clocks to turn instants into times of day.
pub struct SpanMaker {
    scope: InstrumentationScope,
    now: (Instant, SystemTime),
}

impl SpanMaker {
    pub fn new() -> Self {
        let scope = InstrumentationScope::builder("sluicegate").with_version(env!("CARGO_PKG_VERSION")).build();
        Self { scope, now: (Instant::now(), SystemTime::now()) }
    }

    pub fn make(&self, finished: &Finished<'_>, spans: &mut Vec<SpanData>) {
        let record = &finished.record;
        let (root, operation) = (new_span_id(), record.route.operation());
        let name = match record.asked.as_ref().and_then(|asked| asked.model.as_ref()) {
            Some(model) => format!("{operation} {model}").into(),
            None => operation.into(),
        };
        let mut server = self.span(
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
            // A caller's mistake is not the server's error.
            mark(&mut server, failure, !failure.status.is_client_error());
        }
        spans.push(server);
        record.phases(&finished.progress, finished.at, |phase| {
            spans.push(self.phase(finished, phase, record.attempts.get(phase.attempt), root));
        });
        if let Some(hedge) = record.lost_hedge.as_deref() {
            let phase = Phase { kind: Kind::Attempt, start: hedge.queued, end: finished.at, attempt: 1 };
            spans.push(self.phase(finished, phase, Some(hedge), root));
        }
    }

    fn phase(&self, finished: &Finished<'_>, mut phase: Phase, attempt: Option<&Attempt>, root: SpanId) -> SpanData {
        let cancelled = attempt.and_then(|attempt| attempt.cancelled).filter(|_| phase.kind == Kind::Attempt);
        phase.end = cancelled.unwrap_or(phase.end);
        let grant = attempt.and_then(|attempt| attempt.grant.as_ref());
        let (id, parent) = match grant {
            Some(grant) if phase.kind == Kind::Attempt => (grant.span, root),
            Some(grant) if phase.kind.is_within_attempt() => (new_span_id(), grant.span),
            _ => (new_span_id(), root),
        };
        let mut span = self.span(finished, phase.kind.name().into(), id, parent, (phase.start, phase.end));
        let mut attributes = Attributes::default();
        match (phase.kind, grant, finished.progress.tokens) {
            (Kind::Queue, Some(grant), _) => {
                attributes.put("sluicegate.backend", grant.backend.url.clone());
                attributes.put("sluicegate.reason", grant.reason);
                attributes.count("sluicegate.predicted_cached_tokens", Some(grant.predicted_tokens));
            }
            (Kind::Attempt, Some(grant), _) => {
                span.span_kind = SpanKind::Client;
                attributes.maybe("sluicegate.purpose", attempt.map(|attempt| attempt.purpose.name()));
                attributes.maybe("sluicegate.cancelled", cancelled.map(|_| true));
                attributes.put("server.address", grant.backend.endpoint.host().to_owned());
                attributes.put("server.port", i64::from(grant.backend.endpoint.port()));
                attributes.count("http.request.resend_count", Some(phase.attempt as u64).filter(|count| *count > 0));
            }
            (Kind::Decode, _, tokens) if phase.attempt + 1 == finished.record.attempts.len() => {
                attributes.count("sluicegate.decode.tokens", finished.progress.output_tokens());
                attributes.maybe("sluicegate.decode.mean_gap_ms", finished.progress.time_per_token().map(millis));
                attributes.maybe("sluicegate.decode.longest_gap_ms", tokens.map(|tokens| millis(tokens.longest_gap)));
            }
            _ => {}
        }
        span.attributes = attributes.0;
        // A failure belongs to the attempt, or to the queue if there was no attempt.
        if phase.kind == if grant.is_some() { Kind::Attempt } else { Kind::Queue }
            && let Some(failure) = attempt
                .and_then(|attempt| attempt.failure.as_ref())
                .or(finished.failure().filter(|_| cancelled.is_none()))
        {
            mark(&mut span, failure, true);
        }
        span
    }

    fn span(
        &self,
        finished: &Finished<'_>,
        name: Cow<'static, str>,
        id: SpanId,
        parent: SpanId,
        (start, end): (Instant, Instant),
    ) -> SpanData {
        let time = |instant: Instant| self.now.1 - (self.now.0 - instant);
        SpanData {
            span_context: SpanContext::new(finished.record.trace.id, id, TraceFlags::SAMPLED, false, TraceState::NONE),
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

fn mark(span: &mut SpanData, failure: &Failure, is_error: bool) {
    span.attributes.push(KeyValue::new("error.type", failure.code.name()));
    if is_error {
        span.status = Status::error(failure.message.clone());
    }
}

fn request_attributes(finished: &Finished<'_>) -> Attributes {
    let Finished { head, record, progress, .. } = finished;
    let mut attributes = Attributes(Vec::with_capacity(24));
    attributes.put("http.request.method", head.method.to_string());
    attributes.put("url.path", head.path.clone());
    attributes.maybe("http.response.status_code", finished.status.map(|status| i64::from(status.as_u16())));
    attributes.put("sluicegate.request_id", head.id.clone());
    attributes.put("sluicegate.outcome", finished.outcome());
    if matches!(finished.ending, RequestEnd::ClientGone) {
        attributes.put("error.type", finished.outcome());
    }
    attributes.maybe("sluicegate.tenant", record.tenant.as_ref().map(|name| name.actual.clone()));
    attributes.put("sluicegate.priority", record.priority.name());
    attributes.maybe("sluicegate.cache", record.cached.map(Cached::name));
    attributes.put("gen_ai.operation.name", record.route.operation());
    if let Some(asked) = &record.asked {
        attributes.put("sluicegate.pool", asked.pool.clone());
        attributes.maybe("gen_ai.request.model", asked.model.clone());
        attributes.maybe("gen_ai.request.max_tokens", asked.max_tokens.map(i64::from));
        attributes.maybe("gen_ai.request.temperature", asked.temperature);
        attributes.put("gen_ai.request.stream", asked.stream);
    }
    attributes.maybe(
        "gen_ai.provider.name",
        record.grants().next_back().map(|grant| EngineProfile::of(grant.backend.engine()).provider_name),
    );

    let summary = &progress.summary;
    let reasons = Some(&summary.finish_reasons).filter(|reasons| !reasons.is_empty());
    let reasons = reasons.map(|reasons| Value::Array(Array::String(reasons.iter().cloned().map(Into::into).collect())));
    attributes.maybe("gen_ai.response.id", summary.id.clone());
    attributes.maybe("gen_ai.response.model", summary.model.clone());
    attributes.maybe("gen_ai.response.finish_reasons", reasons);
    attributes
        .maybe("gen_ai.response.time_to_first_chunk", finished.time_to_first_token().map(|time| time.as_secs_f64()));
    attributes.count("gen_ai.usage.input_tokens", summary.usage.input);
    attributes.count("gen_ai.usage.output_tokens", progress.output_tokens());
    attributes.count("gen_ai.usage.cache_read.input_tokens", summary.usage.cached);
    attributes
}

#[derive(Default)]
struct Attributes(Vec<KeyValue>);

impl Attributes {
    fn put(&mut self, key: &'static str, value: impl Into<Value>) {
        self.0.push(KeyValue::new(key, value));
    }

    fn maybe(&mut self, key: &'static str, value: Option<impl Into<Value>>) {
        self.0.extend(value.map(|value| KeyValue::new(key, value)));
    }

    fn count(&mut self, key: &'static str, count: Option<u64>) {
        self.maybe(key, count.and_then(|count| i64::try_from(count).ok()));
    }
}
