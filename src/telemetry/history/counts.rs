//! Exact counts of requests, by what happened to them.

use std::time::Duration;

use http::StatusCode;

use crate::{
    call::{error::Code, timeline::Purpose},
    telemetry::finished::{Finished, RequestEnd, SloResult},
};

/// A request that times out, or is abandoned before any answer, has stalled if it made no progress for this long.
const MIN_STALL: Duration = Duration::from_millis(500);
/// The same for a caller that leaves in the middle of a stream. It is longer, since callers also cancel healthy streams.
const MIN_STALL_MID_STREAM: Duration = Duration::from_secs(2);

#[derive(Clone, Default)]
pub struct TrafficCounts {
    pub requests: u64,
    /// By error code.
    pub failures: Vec<(&'static str, u64)>,
    pub output_tokens: u64,
    /// The requests from which the samples are drawn.
    pub sampled: u64,
    /// For each target, in the order of [`Finished::latencies`].
    pub slo_met: [u64; 3],
    pub slo_missed: [u64; 3],
    /// See [`is_server_failure`].
    pub server_failures: u64,
    /// See [`has_stalled`].
    pub stalled: u64,
    pub retried: u64,
    pub resumed: u64,
    /// The requests that waited for an engine to start.
    pub cold_starts: u64,
    /// Those among them that failed without ever getting a backend.
    pub failed_cold_starts: u64,
    /// The requests that were refused while they were held for room in KV memory.
    pub held_refusals: u64,
}

/// The code under which a request counts as a failure, if it does.
pub fn failure_code(finished: &Finished<'_>) -> Option<&'static str> {
    let has_failed = finished.failure().is_some_and(|failure| failure.code != Code::Deferred);
    (has_failed || finished.is_abandoned() || has_stalled(finished)).then(|| finished.outcome())
}

/// Whether a request's time says where time goes: it was answered, or its caller waited too long.
pub fn is_sampled(finished: &Finished<'_>) -> bool {
    finished.has_latency() || finished.is_abandoned() || finished.slo_misses().contains(&true)
}

/// Whether a failure before the first token led to another attempt, in the same pool or in a fallback.
pub fn was_retried(finished: &Finished<'_>) -> bool {
    finished.record.calls().any(|purpose| matches!(purpose, Purpose::Retry | Purpose::Fallback))
}

/// Whether a request timed out, or its caller left, while it made no progress.
pub fn has_stalled(finished: &Finished<'_>) -> bool {
    let enough = match &finished.ending {
        RequestEnd::Failed(failure) if failure.status == StatusCode::GATEWAY_TIMEOUT => MIN_STALL,
        RequestEnd::ClientGone if finished.is_abandoned() => MIN_STALL,
        RequestEnd::ClientGone if finished.record.last_token.is_some() => MIN_STALL_MID_STREAM,
        _ => return false,
    };
    finished.silence().is_some_and(|time| time >= enough)
}

/// Whether a request failed with a status of 500 or more, or with an engine's own error.
pub fn is_server_failure(finished: &Finished<'_>) -> bool {
    let is_engine_error =
        || finished.record.attempts.last().is_some_and(|it| it.dispatch.is_some() && it.failure.is_some());
    finished.failure().is_some_and(|failure| failure.status.is_server_error() || is_engine_error())
}

pub fn was_resumed(finished: &Finished<'_>) -> bool {
    finished.record.calls().any(|purpose| purpose == Purpose::Resume)
}

impl TrafficCounts {
    pub fn count(&mut self, finished: &Finished<'_>) {
        let record = &*finished.record;
        let is_cold = record.attempts.iter().any(|attempt| attempt.is_cold);
        self.requests += 1;
        self.cold_starts += u64::from(is_cold);
        self.output_tokens = self.output_tokens.saturating_add(finished.progress.output_tokens().unwrap_or(0));
        self.sampled += u64::from(is_sampled(finished));
        self.retried += u64::from(was_retried(finished));
        self.resumed += u64::from(was_resumed(finished));
        for (at, (_, result)) in finished.slo_results().into_iter().enumerate() {
            self.slo_met[at] += u64::from(result == Some(SloResult::Met));
            self.slo_missed[at] += u64::from(result == Some(SloResult::Missed));
        }
        if let Some(code) = failure_code(finished) {
            self.failed_cold_starts += u64::from(is_cold && record.dispatches().next().is_none());
            let last = record.attempts.last().filter(|_| finished.failure().is_some());
            self.held_refusals += u64::from(last.is_some_and(|attempt| attempt.was_held && attempt.dispatch.is_none()));
            self.server_failures += u64::from(is_server_failure(finished));
            self.stalled += u64::from(has_stalled(finished));
            self.add_failures(code, 1);
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
        self.sampled += other.sampled;
        for at in 0..self.slo_met.len() {
            self.slo_met[at] += other.slo_met[at];
            self.slo_missed[at] += other.slo_missed[at];
        }
        self.server_failures += other.server_failures;
        self.stalled += other.stalled;
        self.retried += other.retried;
        self.resumed += other.resumed;
        self.cold_starts += other.cold_starts;
        self.failed_cold_starts += other.failed_cold_starts;
        self.held_refusals += other.held_refusals;
        for (code, count) in &other.failures {
            self.add_failures(code, *count);
        }
    }

    /// Sets every count to zero, and keeps the list of error codes.
    pub fn reset(&mut self) {
        let mut failures = std::mem::take(&mut self.failures);
        for (_, count) in &mut failures {
            *count = 0;
        }
        *self = Self { failures, ..Self::default() };
    }

    fn add_failures(&mut self, code: &'static str, count: u64) {
        match self.failures.iter_mut().find(|(known, _)| *known == code) {
            Some((_, total)) => *total += count,
            None => self.failures.push((code, count)),
        }
    }

    pub fn has_code(&self, code: &str) -> bool {
        self.failures.iter().any(|(known, _)| *known == code)
    }

    fn failed_with(&self, codes: &[&str]) -> u64 {
        self.failures.iter().filter(|(code, _)| codes.contains(code)).map(|(_, count)| count).sum()
    }

    /// The requests that were refused because the pool was full.
    pub fn overload_refusals(&self) -> u64 {
        self.failed_with(&[Code::Overloaded, Code::QueueTimeout].map(Code::name))
    }

    /// The requests whose callers left before any of the answer, or while it was stalled.
    pub fn abandoned(&self) -> u64 {
        self.failed_with(&["client_gone"])
    }
}
