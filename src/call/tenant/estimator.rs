//! Estimates a request's tokens without a tokenizer, and calibrates itself on the usage that engines report.
//!
//! Each tenant has its own estimator, so that one tenant's language or long responses do not skew another's estimates.

use crate::{
    call::reply::{Outcome, Progress},
    policy::{LimitsConfig, Money, Price, Reserve, units::round_to_u64},
    protocol::{reply::Usage, request::ScannedRequest, route::Route},
    stats::LinearRegression,
};

/// The output length that is assumed until a response has been seen.
const INITIAL_OUTPUT_TOKENS: f64 = 256.0;
/// An input estimate is at least this share of the guess from the prompt's size. Otherwise, padding that an engine
/// ignores could teach the estimator that prompts are free.
const MIN_INPUT_RATIO: f64 = 0.5;
/// No engine generates more, and reserving a larger `max_tokens` would only shut others out of a shared budget.
const MAX_RESERVED_OUTPUT_TOKENS: f64 = 262_144.0;
/// What an answer with no `max_tokens` is taken to need at most, where being wrong costs money.
const LONG_ANSWER_TOKENS: f64 = 4096.0;
/// The weight of one response in each EWMA.
const EWMA_WEIGHT: f64 = 0.125;

#[derive(Debug, Default)]
pub struct TokenEstimator {
    /// A linear regression of the engine's input token count on the guess from the prompt's size.
    input_fit: LinearRegression,
    /// An EWMA of the output tokens of one choice.
    typical_output: Option<f64>,
    /// An EWMA of the share of a prompt that the engine had cached.
    cached_share: f64,
}

/// The tokens that a request is expected to use.
#[derive(Debug, Clone, Copy, Default)]
pub struct TokenEstimate {
    pub input: f64,
    /// The part of `input` that is likely to be cached.
    cached: f64,
    /// The likely output, over all choices.
    pub output: f64,
    /// The output to reserve from budgets: all that `max_tokens` allows, if it is given.
    reserved_output: f64,
    choices: f64,
    has_max_tokens: bool,
}

/// The tokens that a finished request is charged for.
#[derive(Debug, Clone, Copy, Default)]
pub struct SpentTokens {
    pub input: f64,
    /// The part of `input` that was cached.
    pub cached: f64,
    pub output: f64,
}

impl SpentTokens {
    pub fn uncached(input: f64, output: f64) -> Self {
        Self { input, cached: 0.0, output }
    }

    /// An engine's own counts.
    pub fn counted(usage: Usage) -> Self {
        let [input, cached, output] =
            [usage.input, usage.cached.min(usage.input), usage.output].map(|count| count.unwrap_or(0) as f64);
        Self { input, cached, output }
    }

    pub fn total(self) -> f64 {
        self.input + self.output
    }

    /// What they count against the `tokens` of `limits`.
    pub fn weighted(self, limits: &LimitsConfig) -> f64 {
        self.total() - self.cached * (1.0 - limits.cached_weight.map_or(1.0, |weight| weight.0))
    }

    /// The input, cached and output tokens as whole numbers. An engine may report any number, so each is capped.
    pub fn counts(self) -> [u64; 3] {
        [self.input, self.cached, self.output].map(|tokens| round_to_u64(tokens).min(u32::MAX.into()))
    }

    pub fn cost(self, price: Price) -> Money {
        let [input, cached, output] = self.counts();
        price.cost(input, cached, output)
    }
}

impl TokenEstimate {
    /// The tokens to set aside.
    pub fn reserved(self, reserve: Reserve) -> SpentTokens {
        match reserve {
            Reserve::MaxTokens => SpentTokens::uncached(self.input, self.reserved_output),
            Reserve::Expected => SpentTokens {
                input: self.input,
                cached: self.cached,
                output: self.output.round().min(self.reserved_output),
            },
        }
    }

    /// Like [`reserved`](Self::reserved), for a limit on cost. A bucket makes up for an overrun later, and such a limit cannot.
    pub fn reserved_for_cost(self, reserve: Reserve) -> SpentTokens {
        let tokens = self.reserved(reserve);
        if self.has_max_tokens || reserve == Reserve::Expected {
            return tokens;
        }
        SpentTokens { output: tokens.output.max(self.choices * LONG_ANSWER_TOKENS), ..tokens }
    }

    /// The tokens to charge: the engine's counts where it gave them, and otherwise the streamed tokens or this estimate.
    pub fn spent(self, Outcome { progress, served, .. }: &Outcome) -> SpentTokens {
        // A non-streamed response without usage did generate output, though no tokens could be counted.
        let uncounted = match progress.arrived {
            Some(_) => self.output,
            None if progress.is_unread => self.output.max(self.reserved_output),
            None => 0.0,
        };
        let counts_one_choice = self.choices > 1.0
            && served.as_ref().is_some_and(|served| served.backend.profile().usage.counts_one_choice);
        let output = match (progress.output_tokens(), progress.tokens) {
            (None, _) => uncounted,
            (Some(count), None) if counts_one_choice => count as f64 * self.choices,
            (Some(count), Some(streamed)) if counts_one_choice => count.max(streamed.events) as f64,
            (Some(count), _) => count as f64,
        };
        let usage = progress.summary.usage;
        let input = usage.input.map_or(self.input, |count| count as f64);
        SpentTokens { input, cached: usage.cached.map_or(0.0, |count| input.min(count as f64)), output }
    }
}

impl TokenEstimator {
    pub fn estimate(&self, route: Route, scan: &ScannedRequest) -> TokenEstimate {
        if !route.is_charged() {
            return TokenEstimate::default();
        }
        let guess = scan.size.estimated_tokens();
        let text = self
            .input_fit
            .fit(1.0)
            .filter(|_| guess > 0.0)
            .map_or(guess, |line| line.at(guess).max(MIN_INPUT_RATIO * guess));
        let choices = if route.generates() { f64::from(scan.choices.max(1)) } else { 0.0 };
        let (typical, max_tokens) =
            (self.typical_output.unwrap_or(INITIAL_OUTPUT_TOKENS), scan.max_tokens.map(f64::from));
        let input = scan.input_tokens(text);
        TokenEstimate {
            input,
            cached: (self.cached_share * input).floor(),
            output: choices * max_tokens.map_or(typical, |max| max.min(typical)),
            reserved_output: (choices * max_tokens.unwrap_or(typical)).min(MAX_RESERVED_OUTPUT_TOKENS).round(),
            choices,
            has_max_tokens: max_tokens.is_some(),
        }
    }

    /// Updates the estimator from a response that completed.
    pub fn learn(&mut self, shape: RequestShape, progress: &Progress) {
        if let (Some(guess), Some(counted)) = (shape.guess, progress.summary.usage.input) {
            self.input_fit.add(guess, counted as f64);
        }
        let SpentTokens { input, cached, .. } = SpentTokens::counted(progress.summary.usage);
        if input > 0.0 {
            self.cached_share += EWMA_WEIGHT * (cached / input - self.cached_share);
        }
        let Some(output) = progress.output_tokens().filter(|_| shape.has_output) else { return };
        let length = output as f64 / f64::from(shape.choices.max(1));
        // A response that reached `max_tokens` is only a lower bound, so it may raise the average but not lower it.
        let was_truncated = shape.max_tokens.is_some_and(|max| length >= f64::from(max));
        if !was_truncated || length > self.typical_output.unwrap_or(INITIAL_OUTPUT_TOKENS) {
            self.typical_output =
                Some(self.typical_output.map_or(length, |typical| typical + EWMA_WEIGHT * (length - typical)));
        }
    }
}

/// The facts about a request that [`TokenEstimator::learn`] needs once its body is gone.
#[derive(Debug, Clone, Copy)]
pub struct RequestShape {
    /// The input tokens guessed from the prompt's size. `None` if the engine will count more than the text that was
    /// sent: media, token ids, a stored conversation, or a query once for each document.
    guess: Option<f64>,
    has_output: bool,
    choices: u32,
    max_tokens: Option<u32>,
}

impl RequestShape {
    pub fn of(route: Route, scan: &ScannedRequest) -> Self {
        let is_all_text =
            scan.size.media == 0 && scan.size.token_ids == 0 && !scan.is_follow_up() && route != Route::Scoring;
        Self {
            guess: Some(scan.size.estimated_tokens()).filter(|guess| is_all_text && *guess > 0.0),
            has_output: route.generates(),
            choices: scan.choices,
            max_tokens: scan.max_tokens,
        }
    }
}
