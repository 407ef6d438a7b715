//! Unshared counters and histograms that buffer for a shared Prometheus family.
//!
//! Each resolves its labels to a series once, at first use, so a series that is never used is never exported.

use std::time::Duration;

use prometheus::{HistogramVec, IntCounter, IntCounterVec, local::LocalHistogram};

/// The counters of one family that differ only in their last `N` labels. They are few, so a linear search is fastest.
#[derive(Default)]
pub struct LocalCounters<const N: usize>(Vec<LocalCounter<N>>);

struct LocalCounter<const N: usize> {
    last_labels: [&'static str; N],
    unflushed: u64,
    shared: IntCounter,
}

impl<const N: usize> LocalCounters<N> {
    /// `family` and `first_labels` must be the same in every call.
    pub fn add(&mut self, family: &IntCounterVec, first_labels: &[&str], last_labels: [&'static str; N], count: u64) {
        if let Some(counter) = self.0.iter_mut().find(|counter| counter.last_labels == last_labels) {
            // An engine may report any number of tokens. The shared counter wraps too.
            counter.unflushed = counter.unflushed.wrapping_add(count);
        } else {
            let shared = family.with_label_values(&[first_labels, &last_labels[..]].concat());
            self.0.push(LocalCounter { last_labels, unflushed: count, shared });
        }
    }

    pub fn flush(&mut self) {
        for counter in self.0.iter_mut().filter(|counter| counter.unflushed > 0) {
            counter.shared.inc_by(std::mem::take(&mut counter.unflushed));
        }
    }
}

/// One histogram of a family, in seconds.
#[derive(Default)]
pub struct LazyHistogram(Option<LocalHistogram>);

impl LazyHistogram {
    /// Does nothing if there is no `duration`. `family` and `labels` must be the same in every call.
    pub fn observe(&mut self, family: &HistogramVec, labels: &[&str], duration: Option<Duration>) {
        if let Some(duration) = duration {
            self.0.get_or_insert_with(|| family.with_label_values(labels).local()).observe(duration.as_secs_f64());
        }
    }

    pub fn flush(&self) {
        self.0.iter().for_each(LocalHistogram::flush);
    }
}
