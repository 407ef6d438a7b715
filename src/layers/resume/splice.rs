//! What a resumed stream remembers of the attempts that broke, so that its events and token counts read as one answer.

use bytes::Bytes;

use crate::{
    call::{
        buffers::BufferReservation,
        reply::{BrokenStream, Progress, TokenTimes, with_reservation},
    },
    protocol::{
        reply::{PartialAnswer, ReplySummary, Usage},
        resumed_stream::{ResumePoint, TextBlockState},
        route::Route,
    },
};

/// What the caller has of the answer, from all attempts.
pub enum SentSoFar {
    /// Plain text, as the inside of a JSON string, and its length in tokens.
    Text(String, u64),
    /// The whole answer, but not the closing events.
    Everything,
    /// Something that no engine could continue from, such as a tool call.
    Unresumable,
}

pub struct Splice {
    route: Route,
    /// The combined progress of the attempts that broke.
    earlier: Option<Progress>,
    partial_answer: PartialAnswer,
    /// For the partial answer's memory.
    reservation: BufferReservation,
    block: TextBlockState,
    has_shown_usage: bool,
}

impl Splice {
    pub fn new(route: Route, reservation: BufferReservation) -> Self {
        Self {
            route,
            earlier: None,
            partial_answer: PartialAnswer::default(),
            reservation,
            block: TextBlockState::Continued,
            has_shown_usage: false,
        }
    }

    /// Takes in an attempt that broke, and says what the caller now has.
    pub fn add_broken(&mut self, progress: Progress, broken: BrokenStream) -> SentSoFar {
        self.reservation.grow(broken.reservation.bytes());
        let latest =
            broken.partial_answer.unwrap_or(PartialAnswer { is_unresumable: true, ..PartialAnswer::default() });
        let so_far = self.whole(progress);
        self.partial_answer.text += &latest.text;
        self.partial_answer.is_unresumable |= latest.is_unresumable;
        self.partial_answer.is_block_opened |= latest.is_block_opened;
        (self.partial_answer.is_block_closed, self.has_shown_usage) = (latest.is_block_closed, broken.has_shown_usage);
        let sent = match () {
            () if so_far.summary.finished_choices > 0
                && (self.route != Route::Messages || self.partial_answer.is_block_closed) =>
            {
                SentSoFar::Everything
            }
            () if self.partial_answer.is_unresumable || self.partial_answer.is_block_closed => SentSoFar::Unresumable,
            () => SentSoFar::Text(self.partial_answer.text.clone(), so_far.output_tokens().unwrap_or(0)),
        };
        self.earlier = Some(so_far);
        self.block = if self.partial_answer.is_block_opened { TextBlockState::Open } else { TextBlockState::Continued };
        sent
    }

    /// Rewrites a later attempt's events to carry the first one's id, and usage for the whole answer.
    pub fn rewrite_events(&mut self, events: Bytes) -> Bytes {
        let (Some(resume_point), mut block) = (self.resume_point(), self.block) else { return events };
        let stitched = resume_point.rewrite_events(&events, &mut block);
        self.block = block;
        with_reservation(stitched, &self.reservation)
    }

    /// The closing events of an answer that needs no further attempt. `input` is an estimate of the prompt's tokens.
    pub fn closing_events(&mut self, input: u64, shows_usage: bool) -> Bytes {
        let Some(earlier) = &mut self.earlier else { return Bytes::new() };
        let usage = earlier.summary.usage;
        let usage = Usage { input: usage.input.or(Some(input)), output: earlier.output_tokens(), ..usage };
        earlier.summary.usage = usage;
        let shown = (shows_usage && !self.has_shown_usage).then_some(usage);
        self.resume_point().map(|resume_point| resume_point.closing_events(shown)).unwrap_or_default()
    }

    /// The progress of the whole reply, given that of its last attempt.
    pub fn whole(&self, last: Progress) -> Progress {
        let Some(earlier) = &self.earlier else { return last };
        let (before, first) = (earlier.output_tokens().unwrap_or(0), &earlier.summary);
        let input = first.usage.input.or(last.summary.usage.input.map(|input| input.saturating_sub(before)));
        let usage = Usage {
            input,
            output: Some(before.saturating_add(last.output_tokens().unwrap_or(0))),
            cached: first.usage.cached.or(last.summary.usage.cached.min(input)),
        };
        let tokens = match (earlier.tokens, last.tokens) {
            (Some(a), Some(b)) => Some(TokenTimes {
                first: a.first,
                last: b.last,
                events: a.events + b.events,
                longest_gap: a.longest_gap.max(b.longest_gap).max(b.first - a.last),
            }),
            (a, b) => a.or(b),
        };
        let ended = if first.finished_choices > 0 { first.clone() } else { last.summary };
        let summary =
            ReplySummary { id: first.id.clone(), model: first.model.clone(), created: first.created, usage, ..ended };
        Progress { tokens, summary, ..Progress::default() }
    }

    fn resume_point(&self) -> Option<ResumePoint<'_>> {
        let earlier = self.earlier.as_ref()?;
        Some(ResumePoint {
            route: self.route,
            summary: &earlier.summary,
            partial_answer: &self.partial_answer,
            tokens: earlier.output_tokens().unwrap_or(0),
        })
    }
}
