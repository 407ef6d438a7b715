//! What a resumed stream remembers of the attempts that broke, so that its events and token counts read as one answer.

use bytes::Bytes;

use crate::{
    call::{
        buffers::BufferReservation,
        error::{Code, Error},
        reply::{BrokenStream, Progress, TokenTimes, with_reservation},
    },
    protocol::{
        reply::{PartialAnswer, ReplySummary, Usage},
        resumed_stream::{ResumePoint, RewriteState, TextBlockState},
        route::Route,
    },
};

/// What the caller has of the answer, from all attempts.
pub enum SentSoFar {
    Text(SentText),
    /// The whole answer, but not the closing events.
    Everything,
    /// Something that no engine could continue from, such as a tool call.
    Unresumable,
}

/// The plain text that the caller has been sent, which may be none.
pub struct SentText {
    /// Its `tokens` are set if every attempt had a running count.
    pub answer: PartialAnswer,
    /// The tokens of the earlier attempts, and one for each event of the last.
    pub events: u64,
    /// The size of the original prompt, if the engine has said.
    input: Option<u64>,
}

impl SentText {
    /// Checks the start of a continuation. Its prompt must be the original one and then exactly this text's tokens. It is
    /// not if a template closed the turn or trimmed the text, or if the engine had generated tokens that it did not send.
    pub fn is_continued_by(&self, continuation: &ReplySummary) -> bool {
        self.answer.text.is_empty() || !continuation.has_reasoning && fits(self.expected_input(), continuation)
    }

    fn expected_input(&self) -> Option<u64> {
        self.input.zip(self.answer.tokens).map(|(input, tokens)| input.saturating_add(tokens))
    }
}

fn fits(expected_input: Option<u64>, continuation: &ReplySummary) -> bool {
    expected_input.zip(continuation.usage.input).is_none_or(|(expected, input)| expected == input)
}

pub fn mismatch_error() -> Error {
    Error::new(Code::BackendFailed, "the engine did not continue from exactly the text that was sent")
}

pub struct Splice {
    route: Route,
    /// The combined progress of the attempts that broke.
    earlier: Option<Progress>,
    partial_answer: PartialAnswer,
    /// For the partial answer's memory.
    reservation: BufferReservation,
    state: RewriteState,
    /// The size that the prompt of the current attempt must have.
    expected_input: Option<u64>,
    has_shown_usage: bool,
}

impl Splice {
    pub fn new(route: Route, reservation: BufferReservation) -> Self {
        Self {
            route,
            earlier: None,
            partial_answer: PartialAnswer::default(),
            reservation,
            state: RewriteState { block: TextBlockState::Continued, sequence: 0 },
            has_shown_usage: false,
            expected_input: None,
        }
    }

    /// Takes in an attempt that broke, and says what the caller now has.
    pub fn add_broken(&mut self, progress: Progress, broken: BrokenStream) -> SentSoFar {
        self.reservation.grow(broken.reservation.bytes());
        let latest =
            broken.partial_answer.unwrap_or(PartialAnswer { is_unresumable: true, ..PartialAnswer::default() });
        let before = self.earlier.as_ref().map(|earlier| earlier.output_tokens().unwrap_or(0));
        let events = before.unwrap_or(0) + progress.tokens.map_or(0, |tokens| tokens.events);
        let so_far = self.whole(progress);
        if before.is_none() {
            (self.partial_answer.item_id, self.state.sequence) =
                (latest.item_id, latest.sequence.map_or(0, |last| last.saturating_add(1)));
        }
        self.partial_answer.tokens = match latest.tokens {
            Some(tokens) if self.partial_answer.text.is_empty() || self.partial_answer.tokens.is_some() => {
                Some(tokens.saturating_add(before.unwrap_or(0)))
            }
            _ => self.partial_answer.tokens.filter(|_| latest.text.is_empty()),
        };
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
            () => SentSoFar::Text(SentText {
                answer: self.partial_answer.clone(),
                events,
                input: so_far.summary.usage.input,
            }),
        };
        if let SentSoFar::Text(text) = &sent {
            self.expected_input = text.expected_input();
        }
        self.earlier = Some(so_far);
        self.state.block =
            if self.partial_answer.is_block_opened { TextBlockState::Open } else { TextBlockState::Continued };
        sent
    }

    /// Whether a continuation still passes [`SentText::is_continued_by`]. An engine may give its prompt's size only at the end.
    pub fn still_fits(&self, continuation: &ReplySummary) -> bool {
        fits(self.expected_input, continuation)
    }

    /// Sets how many tokens the text so far has. An engine may have generated more, which the caller was never sent.
    pub fn set_tokens(&mut self, tokens: u64) {
        if let Some(earlier) = &mut self.earlier {
            earlier.summary.usage.output = Some(tokens);
            earlier.tokens.iter_mut().for_each(|times| times.events = times.events.min(tokens));
        }
    }

    /// Rewrites a later attempt's events to carry the first one's id, and usage for the whole answer.
    pub fn rewrite_events(&mut self, events: Bytes) -> Bytes {
        let (Some(resume_point), mut state) = (self.resume_point(), self.state) else { return events };
        let stitched = resume_point.rewrite_events(&events, &mut state);
        self.state = state;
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
