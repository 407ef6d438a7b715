//! Formats a finished request as one JSON line of the access log.

use std::{fmt::Display, ops::Not, time::SystemTime};

use humantime::Rfc3339Timestamp;
use opentelemetry::TraceId;
use serde::{Serialize, Serializer};

use super::finished::Finished;
use crate::{
    call::{
        tenant::CredentialName,
        timeline::{AttemptRecord, CacheResult, HandoffResult, PhaseTotals},
    },
    policy::Money,
    stats::millis,
};

#[derive(Serialize)]
#[expect(clippy::struct_excessive_bools, reason = "they are fields of the log")]
struct AccessLogLine<'a> {
    #[serde(serialize_with = "display")]
    time: Rfc3339Timestamp,
    request_id: &'a str,
    #[serde(serialize_with = "display")]
    trace_id: TraceId,
    method: &'a str,
    path: &'a str,
    status: Option<u16>,
    outcome: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a str>,
    tenant: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    subject: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<&'a str>,
    priority: &'static str,
    model: Option<&'a str>,
    stream: bool,
    pool: Option<&'a str>,
    backend: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rank: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    handoff: Option<HandoffResult>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prefill_backend: Option<&'a str>,
    attempts: usize,
    replayed: bool,
    #[serde(skip_serializing_if = "Not::not")]
    held: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache: Option<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    failures: Vec<LoggedFailure<'a>>,
    #[serde(skip_serializing_if = "Not::not")]
    unread: bool,
    input_tokens: Option<u64>,
    cached_tokens: Option<u64>,
    output_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cost: Option<Money>,
    ttft_ms: Option<f64>,
    total_ms: f64,
    #[serde(serialize_with = "phases")]
    phases_ms: &'a PhaseTotals,
}

/// An attempt that failed.
#[derive(Serialize)]
struct LoggedFailure<'a> {
    backend: Option<&'a str>,
    purpose: &'static str,
    error: &'a str,
}

/// Replaces the contents of `buffer` with the line, including its newline.
pub fn write_line(buffer: &mut Vec<u8>, finished: &Finished<'_>, totals: &PhaseTotals) {
    let Finished { head, record, progress, .. } = finished;
    let (request, last) = (record.request.as_ref(), record.attempts.last());
    let line = AccessLogLine {
        time: humantime::format_rfc3339_millis(SystemTime::now()),
        request_id: &head.id,
        trace_id: record.trace.id,
        method: head.method.as_str(),
        path: &head.path,
        status: finished.status.map(|status| status.as_u16()),
        outcome: finished.outcome(),
        error: finished.failure().map(|failure| &*failure.message),
        tenant: record.tenant.as_ref().map(|name| &*name.actual),
        key: if let Some(CredentialName::Key(name)) = &record.credential { Some(name) } else { None },
        subject: if let Some(CredentialName::Subject(name)) = &record.credential { Some(name) } else { None },
        job: record.job_id.as_deref(),
        priority: record.priority.name(),
        model: request.and_then(|request| request.model.as_deref()),
        stream: request.is_some_and(|request| request.stream),
        pool: request.map(|request| &*request.pool),
        backend: record.dispatches().next_back().map(|dispatch| &*dispatch.backend.url),
        rank: record.dispatches().next_back().and_then(|dispatch| dispatch.rank),
        handoff: last.and_then(AttemptRecord::handoff_result),
        prefill_backend: last
            .and_then(|attempt| attempt.prefill_legs().last()?.dispatch.as_ref())
            .map(|dispatch| &*dispatch.backend.url),
        attempts: record.calls().count(),
        replayed: record.is_replay,
        held: record.attempts.iter().any(|attempt| attempt.was_held),
        cache: record.cache_result.map(CacheResult::name),
        failures: record
            .attempts
            .iter()
            .flat_map(|attempt| attempt.prefill_legs().iter().chain((record.attempts.len() > 1).then_some(attempt)))
            .filter_map(|attempt| {
                Some(LoggedFailure {
                    backend: attempt.dispatch.as_ref().map(|dispatch| &*dispatch.backend.url),
                    purpose: attempt.purpose.name(),
                    error: &attempt.failure.as_ref()?.message,
                })
            })
            .collect(),
        unread: progress.is_unread,
        input_tokens: progress.summary.usage.input,
        cached_tokens: progress.summary.usage.cached,
        output_tokens: progress.output_tokens(),
        cost: record.charge.as_ref().and_then(|charge| charge.cost),
        ttft_ms: finished.time_to_first_token().map(millis),
        total_ms: millis(finished.total()),
        phases_ms: totals,
    };
    buffer.clear();
    // Serialising these fields into a vector cannot fail.
    drop(serde_json::to_writer(&mut *buffer, &line));
    buffer.push(b'\n');
}

fn display<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

fn phases<S: Serializer>(totals: &PhaseTotals, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_map(totals.iter().map(|(kind, duration)| (kind.name(), millis(duration))))
}
