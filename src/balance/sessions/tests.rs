use std::time::Duration;

use super::*;
use crate::protocol::prefix::PrefixChunk;

fn prompt(topic: u64, chunks: usize) -> PromptPrefix {
    let chunks = (1..=chunks).map(|number| PrefixChunk { hash: number as u64, end: 256 * number }).collect();
    PromptPrefix { chunks, first_user_message: None }.chained(topic)
}

#[test]
fn a_conversation_is_a_prompt_that_grows_and_not_one_that_repeats() {
    let mut table = SessionTable::default();
    assert!(!table.record(&prompt(0, 20), KnownSession::default()));
    let is_known = |topic, chunks| table.recognise(&prompt(topic, chunks)).is_some();
    assert_eq!([is_known(0, 20), is_known(0, 21), is_known(1, 21), is_known(0, 100)], [false, true, false, false]);
}

#[test]
fn the_table_is_bounded() {
    let mut table = SessionTable::default();
    for topic in 0..12_000 {
        table.record(&prompt(topic, 10), KnownSession::default());
    }
    assert!(table.is_within_bound() && table.recognise(&prompt(0, 11)).is_none());
    assert!(table.recognise(&prompt(11_999, 11)).is_some());
}

/// The capacity after many reuses at distances of up to 3,000 tokens.
fn learned(reported: Option<f64>, is_hit: impl Fn(f64, &mut fastrand::Rng) -> bool) -> Option<f64> {
    let (mut capacity, mut random) = (KvCapacity::default(), fastrand::Rng::with_seed(1));
    capacity.set_reported(reported);
    for _ in 0..300 {
        let distance = 3000.0 * random.f64();
        capacity.record_reuse(100.0, distance, is_hit(distance, &mut random));
    }
    capacity.tokens()
}

#[test]
fn the_capacity_is_inferred_and_a_report_stands_unless_it_is_far_off() {
    for reported in [None, Some(400.0), Some(3500.0)] {
        let tokens = learned(reported, |distance, _| distance < 1000.0).unwrap();
        assert!((850.0..1150.0).contains(&tokens), "{reported:?}: {tokens}");
    }
    assert_eq!(learned(Some(1200.0), |distance, _| distance < 1000.0), Some(1200.0));
    assert_eq!(learned(None, |_, _| true), None);
}

#[test]
fn a_cache_that_misses_however_little_it_is_sent_has_no_capacity() {
    for hit_rate in [0.0, 0.3, 0.5] {
        let (mut capacity, mut random) = (KvCapacity::default(), fastrand::Rng::with_seed(1));
        capacity.set_reported(Some(1000.0));
        let trusted = (0..1000).filter(|_| {
            // Admission keeps the distances within the capacity, but none is less than the prompt itself.
            let distance = (capacity.tokens().unwrap_or(3000.0) * random.f64()).max(100.0);
            capacity.record_turn(false);
            capacity.record_reuse(100.0, distance, random.f64() < hit_rate);
            capacity.tokens().is_some()
        });
        let trusted = trusted.count();
        assert!(trusted < 200, "{hit_rate}: {trusted}");
    }
}

#[test]
fn the_fill_time_goes_by_the_fastest_misses() {
    let mut capacity = KvCapacity::default();
    capacity.set_reported(Some(10_000.0));
    assert_eq!(capacity.fill_time(), None);
    for seconds in [9, 1, 5, 30] {
        capacity.record_prefill(1000.0, Duration::from_secs(seconds));
    }
    assert_eq!(capacity.fill_time(), Some(Duration::from_secs(10)));
}
