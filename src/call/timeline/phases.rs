//! Splits a request's time into phases. Each starts where the last one ended, so they add up to the whole.

use std::time::Duration;

use tokio::time::Instant;

use super::{AttemptRecord, RequestRecord, UploadState};
use crate::call::reply::Progress;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PhaseKind {
    Receive,
    Admit,
    Cache,
    Queue,
    Backoff,
    /// The parent of the kinds below.
    Attempt,
    PrefillQueue,
    RemotePrefill,
    Connect,
    EngineQueue,
    Prefill,
    Decode,
    Generate,
}

impl PhaseKind {
    pub const ALL: [Self; 13] = [
        Self::Receive,
        Self::Admit,
        Self::Cache,
        Self::Queue,
        Self::Backoff,
        Self::Attempt,
        Self::PrefillQueue,
        Self::RemotePrefill,
        Self::Connect,
        Self::EngineQueue,
        Self::Prefill,
        Self::Decode,
        Self::Generate,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Receive => "receive",
            Self::Admit => "admit",
            Self::Cache => "cache",
            Self::Queue => "queue",
            Self::Backoff => "backoff",
            Self::Attempt => "attempt",
            Self::PrefillQueue => "prefill_queue",
            Self::RemotePrefill => "remote_prefill",
            Self::Connect => "connect",
            Self::EngineQueue => "engine_queue",
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Generate => "generate",
        }
    }

    pub fn is_within_attempt(self) -> bool {
        self as u8 > Self::Attempt as u8
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Phase {
    pub kind: PhaseKind,
    pub start: Instant,
    pub end: Instant,
    /// The index of the attempt that it belongs to.
    pub attempt: usize,
    /// For a phase of a handoff, the index of its prefill leg in that attempt.
    pub leg: usize,
}

/// The time spent in each kind of phase, over all attempts.
pub struct PhaseTotals([Option<Duration>; PhaseKind::ALL.len()]);

impl PhaseTotals {
    pub fn get(&self, kind: PhaseKind) -> Option<Duration> {
        self.0[kind as usize]
    }

    /// The phases that took place, without `Attempt`, whose time is in its children.
    pub fn iter(&self) -> impl Iterator<Item = (PhaseKind, Duration)> {
        PhaseKind::ALL
            .into_iter()
            .filter(|kind| *kind != PhaseKind::Attempt)
            .filter_map(|kind| Some((kind, self.get(kind)?)))
    }
}

/// Walks along a request's time, and emits each phase as its end is found.
struct PhaseSplitter<F> {
    visit: F,
    at: Instant,
    attempt: usize,
    leg: usize,
}

impl<F: FnMut(Phase)> PhaseSplitter<F> {
    /// Emits a phase from the end of the last one to `end`.
    fn emit(&mut self, kind: PhaseKind, end: Instant) {
        let (start, end) = (self.at, end.max(self.at));
        (self.visit)(Phase { kind, start, end, attempt: self.attempt, leg: self.leg });
        if kind != PhaseKind::Attempt {
            self.at = end;
        }
    }

    /// Emits the time up to a first token. If the engine `reported` its prefill time, the rest was spent in its queue.
    fn prefill(&mut self, first_token: Instant, reported: Option<Duration>) {
        if let Some(reported) = reported {
            self.emit(PhaseKind::EngineQueue, self.before(first_token, reported));
        }
        self.emit(PhaseKind::Prefill, first_token);
    }

    fn before(&self, end: Instant, length: Duration) -> Instant {
        end - length.min(end - self.at)
    }
}

impl RequestRecord {
    /// Visits the phases up to `end`, in order. `progress` is that of the last attempt.
    pub fn phases(&self, progress: &Progress, end: Instant, visit: impl FnMut(Phase)) {
        let mut splitter = PhaseSplitter { visit, at: self.started, attempt: 0, leg: 0 };
        match self.upload {
            UploadState::Skipped => {}
            UploadState::Reading => return splitter.emit(PhaseKind::Receive, end),
            UploadState::Done(at) => splitter.emit(PhaseKind::Receive, at),
        }
        let start_of = |index: usize| self.attempts.get(index).map_or(end, |attempt| attempt.queued);
        splitter.emit(PhaseKind::Admit, self.cache_lookup.unwrap_or(start_of(0)));
        if self.cache_lookup.is_some() {
            splitter.emit(PhaseKind::Cache, start_of(0));
        }
        for (index, attempt) in self.attempts.iter().enumerate() {
            splitter.attempt = index;
            let next = start_of(index + 1);
            splitter.emit(PhaseKind::Queue, attempt.dispatch.as_ref().map_or(next, |dispatch| dispatch.at));
            if attempt.dispatch.is_some() {
                let progress = (index + 1 == self.attempts.len()).then_some(progress);
                self.split_attempt(&mut splitter, attempt, progress, attempt.backoff.unwrap_or(next));
            }
            if attempt.backoff.is_some() {
                splitter.emit(PhaseKind::Backoff, next);
            }
        }
    }

    pub fn totals(&self, progress: &Progress, end: Instant) -> PhaseTotals {
        let mut totals = [None; PhaseKind::ALL.len()];
        self.phases(progress, end, |phase| {
            *totals[phase.kind as usize].get_or_insert_default() += phase.end - phase.start;
        });
        PhaseTotals(totals)
    }

    fn split_attempt(
        &self,
        splitter: &mut PhaseSplitter<impl FnMut(Phase)>,
        attempt: &AttemptRecord,
        progress: Option<&Progress>,
        end: Instant,
    ) {
        splitter.emit(PhaseKind::Attempt, end);
        for (index, leg) in attempt.prefill_legs().iter().enumerate() {
            let ended = leg.ended.map_or(end, |ended| ended.min(end));
            splitter.leg = index;
            splitter
                .emit(PhaseKind::PrefillQueue, leg.dispatch.as_ref().map_or(ended, |dispatch| dispatch.at.min(end)));
            if leg.dispatch.is_some() {
                splitter.emit(PhaseKind::RemotePrefill, ended);
            }
        }
        if attempt.dialed {
            splitter.emit(PhaseKind::Connect, attempt.connected.unwrap_or(end));
            if attempt.connected.is_none() {
                return;
            }
        }
        let first_token = progress.and_then(|progress| {
            let timings = progress.summary.timings;
            let reported = || Some(splitter.before(progress.arrived?, timings.prefill.and(timings.decode)?));
            Some((progress.tokens.map(|tokens| tokens.first).or_else(reported)?, timings.prefill))
        });
        match attempt.first_token.map(|at| (at, None)).or(first_token) {
            Some((first_token, prefill)) => {
                splitter.prefill(first_token, prefill);
                splitter.emit(PhaseKind::Decode, end);
            }
            None if self.is_stream() => {
                splitter.emit(PhaseKind::Prefill, end);
            }
            None => splitter.emit(PhaseKind::Generate, end),
        }
    }
}
