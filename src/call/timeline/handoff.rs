//! The record of an attempt in a pool that has prefill engines.

use serde::Serialize;
use tokio::time::Instant;

use super::{AttemptRecord, Timeline};

/// Whether an attempt's prompt was prefilled on another engine, and if not, why not.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
pub enum HandoffResult {
    HandedOff,
    /// The decoder lacked too little of the prompt.
    Short,
    /// The prefill engines would have taken too long, for their queues or for lacking what the decoder had cached.
    Slower,
    /// No prefill engine was usable.
    Unavailable,
    /// The prefill engines that were tried failed, or the transfer did.
    Failed,
    /// The decoder cannot take a handoff, or not for a request of this kind.
    Unsupported,
}

impl HandoffResult {
    pub const ALL: [Self; 6] =
        [Self::HandedOff, Self::Short, Self::Slower, Self::Unavailable, Self::Failed, Self::Unsupported];
}

impl From<HandoffResult> for &'static str {
    fn from(result: HandoffResult) -> Self {
        match result {
            HandoffResult::HandedOff => "handed_off",
            HandoffResult::Short => "short",
            HandoffResult::Slower => "slower",
            HandoffResult::Unavailable => "unavailable",
            HandoffResult::Failed => "failed",
            HandoffResult::Unsupported => "unsupported",
        }
    }
}

#[derive(Debug, Clone)]
pub struct HandoffRecord {
    /// `None` if the caller left before it was known.
    pub result: Option<HandoffResult>,
    /// Each pass through the prefill engines' queue, and the call to one of them.
    pub legs: Vec<AttemptRecord>,
}

/// The timeline of an attempt's prefill legs, which joins the attempt's record when this is dropped.
pub struct HandoffTimeline {
    request: Timeline,
    attempt: usize,
    pub legs: Timeline,
    pub result: Option<HandoffResult>,
}

impl HandoffTimeline {
    /// For the attempt that is under way.
    pub fn new(request: &Timeline) -> Self {
        let attempt = request.0.lock().attempts.len().saturating_sub(1);
        Self { request: request.clone(), attempt, legs: request.fork(), result: None }
    }
}

impl Drop for HandoffTimeline {
    fn drop(&mut self) {
        let (legs, now) = (std::mem::take(&mut self.legs.0.lock().attempts), Instant::now());
        let legs = legs.into_iter().map(|leg| AttemptRecord { ended: leg.ended.or(Some(now)), ..leg }).collect();
        if let Some(attempt) = self.request.0.lock().attempts.get_mut(self.attempt) {
            attempt.handoff = Some(Box::new(HandoffRecord { result: self.result, legs }));
        }
    }
}

impl AttemptRecord {
    pub fn prefill_legs(&self) -> &[Self] {
        self.handoff.as_ref().map_or(&[], |handoff| &handoff.legs)
    }

    pub fn handoff_result(&self) -> Option<HandoffResult> {
        self.handoff.as_ref()?.result
    }
}
