//! The work on one backend that a newcomer would wait for: ours, and that of other gateways.

use std::{collections::VecDeque, time::Duration};

use tokio::time::Instant;

use super::limit::Flight;
use crate::{call::backend::BackendLoad, stats::Ewma};

/// What was heard of others' requests fades over this time.
const FADE: Duration = Duration::from_secs(10);
/// While a request waits for its first token on a shared engine, others queue about this much work behind it.
const TRAILING: f64 = 0.4;

#[derive(Debug)]
pub struct Burden {
    /// Our requests that may not have been prefilled, oldest first.
    prefills: VecDeque<Prefill>,
    /// When the oldest began.
    since: Instant,
    /// The seconds for which a request keeps its seat after its prefill.
    pub decoding: Ewma,
    others: BackendLoad,
    heard: Instant,
    /// Until when others' requests that came while ours was there are likely to be prefilling.
    trailing: Instant,
    /// When others were last seen to use it.
    shared: Option<Instant>,
    /// What waiters ahead in the queue mean to add.
    pub pencilled: BackendLoad,
}

#[derive(Debug)]
struct Prefill {
    serial: u64,
    tokens: f64,
    /// Only a stream shows when its prefill is over.
    is_stream: bool,
}

impl Burden {
    pub fn new(now: Instant) -> Self {
        let nothing = BackendLoad::default();
        Self {
            prefills: VecDeque::new(),
            since: now,
            decoding: Ewma::default(),
            others: nothing,
            heard: now,
            trailing: now,
            shared: None,
            pencilled: nothing,
        }
    }

    /// Our tokens that are still to be prefilled, at `rate` a second.
    pub fn prefill(&self, rate: f64, now: Instant) -> f64 {
        let Some(oldest) = self.prefills.front() else { return 0.0 };
        let (all, done) =
            (self.prefills.iter().map(|it| it.tokens).sum::<f64>(), rate * (now - self.since).as_secs_f64());
        if oldest.is_stream {
            // One that is overdue is likely to take as long again.
            all - oldest.tokens + (oldest.tokens - done).abs().max(0.1 * oldest.tokens)
        } else {
            (all - done).max(0.0)
        }
    }

    pub fn others(&self, rate: f64, now: Instant) -> BackendLoad {
        let age = now - self.heard;
        BackendLoad {
            requests: self.others.requests / (1.0 + age.div_duration_f64(FADE).powi(2)),
            prefill: (self.others.prefill - rate * age.as_secs_f64())
                .max(TRAILING * rate * (self.trailing - now).as_secs_f64()),
        }
    }

    pub fn is_shared(&self, now: Instant) -> bool {
        self.shared.is_some_and(|seen| now - seen < 3 * FADE)
    }

    pub fn hear(&mut self, others: BackendLoad, now: Instant) {
        (self.others, self.heard) = (others, now);
        self.shared = (others.requests >= 1.0).then_some(now).or(self.shared);
    }

    pub fn send(&mut self, serial: u64, tokens: f64, is_stream: bool, rate: f64, now: Instant) {
        while let Some(oldest) = self.prefills.front().filter(|oldest| !oldest.is_stream)
            && let Ok(takes) = Duration::try_from_secs_f64(oldest.tokens / rate)
            && takes <= now - self.since
        {
            self.since += takes;
            self.prefills.pop_front();
        }
        if self.prefills.is_empty() {
            self.since = now;
        }
        self.prefills.push_back(Prefill { serial, tokens, is_stream });
    }

    /// Engines prefill in order, so a first token shows that all before it are done too.
    pub fn first_token(&mut self, Flight { serial, sent, .. }: Flight, now: Instant) {
        if self.is_shared(now) {
            self.trailing = now + (now - sent);
        }
        while self.prefills.pop_front_if(|oldest| oldest.serial <= serial).is_some() {
            self.since = now;
        }
    }

    pub fn land(&mut self, serial: u64, now: Instant) {
        if let Ok(at) = self.prefills.binary_search_by_key(&serial, |prefill| prefill.serial) {
            self.prefills.remove(at);
            self.since = if at == 0 { now } else { self.since };
        }
    }
}

/// Tokens a second: a line through the origin, so that long prompts decide it and the overhead of short ones does not.
#[derive(Debug)]
pub struct PrefillRate {
    value: f64,
    squares: Ewma,
    products: Ewma,
}

impl PrefillRate {
    /// It leans to this rate, as if there had been prompts of that many tokens.
    const USUAL: (f64, f64) = (10_000.0, 100.0);

    pub fn get(&self) -> f64 {
        self.value
    }

    pub fn add(&mut self, tokens: f64, seconds: f64, now: Instant) {
        let (rate, size) = Self::USUAL;
        self.squares.add(tokens * tokens + size * size, now);
        self.products.add(tokens * seconds + size * size / rate, now);
        self.value = self.squares.get().zip(self.products.get()).map_or(rate, |(squares, products)| squares / products);
    }
}

impl Default for PrefillRate {
    fn default() -> Self {
        Self { value: Self::USUAL.0, squares: Ewma::default(), products: Ewma::default() }
    }
}
