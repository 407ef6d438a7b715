//! A policy, and each of its lines as a value: what is accepted is in range, and what prints reads back.

use std::{
    fmt::{Debug, Display},
    str::FromStr,
};

use crate::{
    policy,
    policy::{
        ApiKey, Collector, Endpoint, Listen, Pattern, Settings,
        units::{ByteSize, Count, Fraction, Rate, Time, TimeOrZero, Weight},
        validate::validate,
        yaml,
    },
};

pub fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    text.lines().take(16).for_each(value);

    // Expanding `${…}` and loading certificates are left out, since they open whichever files the text names.
    let read = yaml::parse(text).and_then(|root| validate(&policy::decode::<Settings>(&root)?, &root));
    assert!(read.err().is_none_or(|mistake| !mistake.to_string().is_empty()));
}

fn value(text: &str) {
    if let Ok(time) = text.parse::<Time>() {
        assert_eq!(text.parse(), Ok(TimeOrZero(time.0)));
        reads_back(&time, time);
    }
    if let Ok(size) = text.parse::<ByteSize>() {
        reads_back(&size, size.0);
    }
    if let Ok(count) = text.parse::<Count>() {
        reads_back(&count, count.0);
    }
    if let Ok(share) = text.parse::<Fraction>() {
        reads_back(&share, share.0);
    }
    if let Ok(weight) = text.parse::<Weight>() {
        reads_back(&weight, weight.0);
    }
    if let Ok(rate) = text.parse::<Rate>() {
        assert!(rate.per_second().is_normal());
        reads_back(&rate, format!("{}/{}", rate.amount, Time(rate.period)));
    }
    // Flags reach the policy as they print.
    if let Ok(listen) = text.parse::<Listen>() {
        reads_back(&listen, listen.0);
    }
    // A base that itself ends in a route would lose that too.
    if let Ok(endpoint) = text.parse::<Endpoint>()
        && !["/v1", "/v1/embeddings", "/completions"].iter().any(|route| endpoint.base().ends_with(route))
    {
        reads_back(&endpoint, &endpoint);
    }
    if let Ok(collector) = text.parse::<Collector>() {
        reads_back(&collector, &collector.0);
    }
    assert!(text.parse::<Pattern>().ok().is_none_or(|pattern| pattern.matches(text)));
    drop(text.parse::<ApiKey>());
}

#[track_caller]
fn reads_back<T: FromStr<Err = String> + PartialEq + Debug>(value: &T, printed: impl Display) {
    assert_eq!(printed.to_string().parse().as_ref(), Ok(value), "{printed}");
}
