//! Fuzzes the policy parser, and the unit parsers on each line: accepted values are in range, and round-trip through text.

use std::{
    fmt::{Debug, Display},
    str::FromStr,
};

use crate::{
    policy,
    policy::{
        ApiKey, Collector, CostLimit, Endpoint, Expiry, Listen, Pattern,
        units::{ByteSize, Count, Fraction, Rate, Time, TimeOrZero, Weight},
    },
};

pub fn check(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    text.lines().take(16).for_each(check_value);

    // Expanding `${…}` and loading certificates are left out, since they open whichever files the text names.
    assert!(policy::mistakes_in(text).iter().all(|mistake| !mistake.is_empty()));
}

fn check_value(text: &str) {
    if let Ok(time) = text.parse::<Time>() {
        assert_eq!(text.parse(), Ok(TimeOrZero(time.0)));
        assert_round_trip(&time, time);
    }
    if let Ok(size) = text.parse::<ByteSize>() {
        assert_round_trip(&size, format!("{}B", size.0));
    }
    if let Ok(count) = text.parse::<Count>() {
        assert_round_trip(&count, count.0);
    }
    if let Ok(share) = text.parse::<Fraction>() {
        assert_round_trip(&share, share.0);
    }
    if let Ok(weight) = text.parse::<Weight>() {
        assert_round_trip(&weight, weight.0);
    }
    if let Ok(rate) = text.parse::<Rate>() {
        assert!(rate.per_second().is_normal());
        assert_round_trip(&rate, format!("{}/{}", rate.amount, Time(rate.period)));
    }
    if let Ok(limit) = text.parse::<CostLimit>() {
        assert_round_trip(&limit, limit);
    }
    drop(text.parse::<Expiry>());
    // Flags are passed to the policy as text, so addresses must round-trip too.
    if let Ok(listen) = text.parse::<Listen>() {
        assert_round_trip(&listen, listen.0);
    }
    // Parsing strips a trailing route, so a base that itself ends in one cannot round-trip.
    if let Ok(endpoint) = text.parse::<Endpoint>()
        && !["/v1", "/v1/embeddings", "/completions"].iter().any(|route| endpoint.base().ends_with(route))
    {
        assert_round_trip(&endpoint, &endpoint);
    }
    if let Ok(collector) = text.parse::<Collector>() {
        assert_round_trip(&collector, &collector.0);
    }
    assert!(text.parse::<Pattern>().ok().is_none_or(|pattern| pattern.matches(text)));
    drop(text.parse::<ApiKey>());
}

#[track_caller]
fn assert_round_trip<T: FromStr<Err = String> + PartialEq + Debug>(value: &T, printed: impl Display) {
    assert_eq!(printed.to_string().parse().as_ref(), Ok(value), "{printed}");
}
