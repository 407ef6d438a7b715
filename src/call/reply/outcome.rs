//! How far a reply got, and how it ended.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use crate::{
    call::{Served, error::Error},
    protocol::reply::{ReplySummary, Usage},
};

/// What has been observed of a reply.
#[derive(Debug, Default, Clone)]
pub struct Progress {
    /// When its tokens arrived. Only a stream shows that.
    pub tokens: Option<TokenTimes>,
    /// When a reply that is not streamed had wholly arrived.
    pub arrived: Option<Instant>,
    /// It is a complete answer that was too large to parse.
    pub is_unread: bool,
    pub summary: ReplySummary,
    /// The usage chunk, if it was removed because the caller did not ask for it.
    pub hidden_usage: Option<Bytes>,
    /// If it is a stored response that has ended, the tokens that generating it took.
    pub stored_usage: Option<Usage>,
}

/// The times of the events that carried some of the answer. One event may hold several tokens.
#[derive(Debug, Clone, Copy)]
pub struct TokenTimes {
    pub first: Instant,
    pub last: Instant,
    pub events: u64,
    pub longest_gap: Duration,
}

impl Progress {
    pub(super) fn token(&mut self, now: Instant) {
        let tokens =
            self.tokens.get_or_insert(TokenTimes { first: now, last: now, events: 0, longest_gap: Duration::ZERO });
        tokens.longest_gap = tokens.longest_gap.max(now - tokens.last);
        tokens.last = now;
        tokens.events += 1;
    }

    /// The engine's count, or else one for each event. Before the answer has finished it is the larger of the two,
    /// since an engine's running count may lag.
    pub fn output_tokens(&self) -> Option<u64> {
        let reported = self.summary.usage.output;
        if self.summary.finished_choices > 0 && reported.is_some() {
            return reported;
        }
        reported.max(self.tokens.map(|tokens| tokens.events))
    }

    pub fn total_tokens(&self) -> u64 {
        self.summary.usage.input.unwrap_or(0).saturating_add(self.output_tokens().unwrap_or(0))
    }

    /// The mean time from one token to the next.
    pub fn time_per_token(&self) -> Option<Duration> {
        let decoding = self.tokens.map(|tokens| tokens.last - tokens.first).or(self.summary.timings.decode)?;
        decoding.checked_div(u32::try_from(self.output_tokens()?.checked_sub(1)?).ok()?)
    }
}

/// How a request ended.
#[derive(Debug, Clone)]
pub enum End {
    Complete,
    Failed(Error),
    /// The caller hung up, or stopped reading.
    ClientGone,
}

/// What the end hooks are given: how the request ended, who served it, and what it used.
#[derive(Debug)]
pub struct Outcome {
    pub end: End,
    pub at: Instant,
    pub progress: Progress,
    /// `None` if no backend answered.
    pub served: Option<Served>,
}
