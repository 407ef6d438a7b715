//! How long one engine keeps a prefix, learned from the `cached_tokens` that it reports.
//!
//! Its cache is an LRU, so age is measured in the bytes that it has been sent since, and not in time.

use std::collections::VecDeque;

use crate::protocol::route::Route;

/// The reading of a backend's clock when it was sent something.
pub type Stamp = u64;

/// A shortfall is put down to blocks, templates and tokenizers up to this share of a match, or this many tokens.
const SLACK: (f64, f64) = (0.25, 300.0);

const DOUBTS: usize = 64;

#[derive(Debug, Default)]
pub struct Memory {
    clock: Stamp,
    /// All up to this is gone.
    floor: Stamp,
    /// The age at which a prefix is evicted. `None` until one has been.
    horizon: Option<u64>,
    /// The latest request that has ended. A later one may not have been prefilled.
    settled: Stamp,
    /// The last few requests that ended before they had been prefilled, as far as is known.
    doubtful: VecDeque<Stamp>,
    /// The last miss, until something as old has hit. One alone may be a template's doing, or an image's.
    missed: Option<Stamp>,
    /// The routes on which the engine has reported cached tokens.
    reports: Vec<Route>,
}

/// A match, to be checked against what the engine then reports.
#[derive(Debug, Clone, Copy)]
pub struct Test {
    /// Of the prompt.
    share: f64,
    stamp: Stamp,
    age: u64,
}

impl Memory {
    pub fn start_afresh(&mut self) {
        *self = Self { clock: self.clock, floor: self.clock, ..Self::default() };
    }

    pub fn advance(&mut self, bytes: usize) -> Stamp {
        self.clock += 1 + bytes as u64;
        self.clock
    }

    pub fn may_hold(&self, stamp: Stamp) -> bool {
        stamp > self.floor
    }

    pub fn holds(&self, stamp: Stamp) -> bool {
        self.horizon.is_none_or(|horizon| self.clock - stamp <= horizon)
    }

    /// For a prompt of which `share` was sent at `stamp`.
    pub fn test(&self, share: f64, stamp: Stamp) -> Option<Test> {
        (share > 0.0 && stamp <= self.settled && !self.doubtful.contains(&stamp)).then(|| Test {
            share,
            stamp,
            age: self.clock - stamp,
        })
    }

    pub fn settle(&mut self, stamp: Stamp) {
        self.settled = self.settled.max(stamp);
    }

    pub fn doubt(&mut self, stamp: Stamp) {
        self.doubtful.truncate(DOUBTS - 1);
        self.doubtful.push_front(stamp);
    }

    /// Some engines leave out a count of zero.
    pub fn cached(&mut self, route: Route, reported: Option<u64>) -> Option<u64> {
        let reports = self.reports.contains(&route);
        if reported.is_some() && !reports {
            self.reports.push(route);
        }
        reported.or(reports.then_some(0))
    }

    pub fn learn(&mut self, test: Test, input: f64, cached: f64) {
        let expected = test.share * input;
        let slack = (SLACK.0 * expected).max(SLACK.1);
        if expected <= slack {
            return;
        }
        if cached >= expected - slack {
            self.horizon = self.horizon.map(|horizon| horizon.max(test.age + test.age / 4));
            self.missed = self.missed.filter(|missed| test.stamp > *missed);
            return;
        }
        let Some(missed) = self.missed.replace(test.stamp) else { return };
        let sooner = test.age - test.age / 4;
        self.horizon = Some(self.horizon.map_or(sooner, |horizon| horizon.min(sooner.max(horizon / 2))));
        // With none of it left, nothing older is left either. The engine may have restarted.
        if cached == 0.0 {
            self.floor = self.floor.max(test.stamp.min(missed));
        }
    }
}
