//! Estimates a request's tokens without a tokenizer, and learns from what the engines then count.
//!
//! Each tenant has its own, so that one's language or long answers do not inflate another's estimates.

use crate::{
    call::reply::Progress,
    protocol::{prompt::MEDIA_TOKENS, request::ScannedRequest, route::Route},
    stats::LinearRegression,
};

/// Assumed until an answer has been seen.
const FIRST_LENGTH: f64 = 256.0;
/// Padding that an engine ignores must not teach that prompts are free.
const LEAST_SHARE: f64 = 0.5;
/// No engine gives more, and a larger `max_tokens` would only shut others out of a shared budget.
const MOST_OUTPUT: f64 = 262_144.0;
/// How far one answer moves the typical length.
const PULL: f64 = 0.125;

#[derive(Debug, Default)]
pub struct TokenEstimator {
    /// Counted tokens against the guess from a prompt's size.
    prompts: LinearRegression,
    length: Option<f64>,
}

/// A request's tokens, before it has run.
#[derive(Debug, Clone, Copy, Default)]
pub struct Estimate {
    pub input: f64,
    /// What the answers are likely to take.
    pub output: f64,
    /// What is set aside for them: all that `max_tokens` allows, if it is given.
    reserved_output: f64,
}

/// A request's tokens, after it has run.
#[derive(Debug, Clone, Copy, Default)]
pub struct Spent {
    pub input: f64,
    pub output: f64,
}

impl Spent {
    pub fn total(self) -> f64 {
        self.input + self.output
    }
}

impl Estimate {
    pub fn reserved(self) -> f64 {
        self.input + self.reserved_output
    }

    /// By the engine's count where it gave one, and otherwise by the estimate and what was seen.
    pub fn spent(self, progress: &Progress) -> Spent {
        // A whole answer with no count was certainly made, but shows no tokens one by one.
        let unseen = match progress.arrived {
            Some(_) => self.output,
            None if progress.is_unread => self.output.max(self.reserved_output),
            None => 0.0,
        };
        Spent {
            input: progress.summary.usage.input.map_or(self.input, |count| count as f64),
            output: progress.output_tokens().map_or(unseen, |count| count as f64),
        }
    }
}

impl TokenEstimator {
    pub fn estimate(&self, route: Route, scan: &ScannedRequest) -> Estimate {
        if !route.is_parsed() {
            return Estimate::default();
        }
        let guess = scan.size.estimated_tokens();
        let text =
            self.prompts.fit(1.0).filter(|_| guess > 0.0).map_or(guess, |line| line.at(guess).max(LEAST_SHARE * guess));
        let choices = if route == Route::Embeddings { 0.0 } else { f64::from(scan.choices.max(1)) };
        let (typical, most) = (self.length.unwrap_or(FIRST_LENGTH), scan.max_tokens.map(f64::from));
        Estimate {
            input: (text + f64::from(scan.size.token_ids) + f64::from(MEDIA_TOKENS) * f64::from(scan.size.media))
                .round(),
            output: choices * most.map_or(typical, |most| most.min(typical)),
            reserved_output: (choices * most.unwrap_or(typical)).min(MOST_OUTPUT).round(),
        }
    }

    /// Takes in an answer that was completed.
    pub fn learn(&mut self, lesson: Lesson, progress: &Progress) {
        if let (Some(guess), Some(counted)) = (lesson.guess, progress.summary.usage.input) {
            self.prompts.add(guess, counted as f64);
        }
        let Some(output) = progress.output_tokens().filter(|_| lesson.generates) else { return };
        let length = output as f64 / f64::from(lesson.choices.max(1));
        // An answer that was cut off shows only that it would have been longer.
        let was_cut = lesson.max_tokens.is_some_and(|most| length >= f64::from(most));
        if !was_cut || length > self.length.unwrap_or(FIRST_LENGTH) {
            self.length = Some(self.length.map_or(length, |typical| typical + PULL * (length - typical)));
        }
    }
}

/// What must be remembered of a request to learn from its answer.
#[derive(Debug, Clone, Copy)]
pub struct Lesson {
    /// `None` if the engine's count will include more than the text that was sent.
    guess: Option<f64>,
    generates: bool,
    choices: u32,
    max_tokens: Option<u32>,
}

impl Lesson {
    pub fn of(route: Route, scan: &ScannedRequest) -> Self {
        let is_all_text = scan.size.media == 0 && scan.size.token_ids == 0 && !scan.is_follow_up();
        Self {
            guess: Some(scan.size.estimated_tokens()).filter(|guess| is_all_text && *guess > 0.0),
            generates: route != Route::Embeddings,
            choices: scan.choices,
            max_tokens: scan.max_tokens,
        }
    }
}
