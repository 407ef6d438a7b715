//! Quantities as people type them: `1m30s`, `32Mi`, `200k/min`, `20%`.

use std::{fmt, str::FromStr, time::Duration};

use super::text_value::{invalid, text_value};

/// Splits `1_500.5 kB` into its number and its unit, in lower case.
fn split_unit(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && !"._".contains(c)).unwrap_or(text.len()));
    Some((number.replace('_', "").parse().ok()?, unit.trim().to_lowercase()))
}

/// Parses a number with an optional suffix: `k`, `M`, or `B` or `G` for a billion.
pub fn parse_amount(text: &str) -> Option<f64> {
    let (number, unit) = split_unit(text)?;
    let scale = match unit.as_str() {
        "" => 1.0,
        "k" => 1e3,
        "m" => 1e6,
        "b" | "g" => 1e9,
        _ => return None,
    };
    Some(number * scale)
}

/// Rounds to the nearest integer, saturating at 0 and `u64::MAX`.
#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the cast saturates")]
pub fn round_to_u64(number: f64) -> u64 {
    number.round() as u64
}

/// A duration that may be zero.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TimeOrZero(pub Duration);
text_value!(TimeOrZero as "Wait", "a duration", "1m30s", "string");

impl FromStr for TimeOrZero {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if split_unit(text).is_some_and(|(_, unit)| unit.is_empty()) {
            return Err(format!("`{text}` needs a unit, such as `{text}s` or `{text}ms`"));
        }
        // In lower case, `5M` is minutes and not months.
        match humantime::parse_duration(&text.to_lowercase()) {
            Ok(duration) if duration > Duration::from_hours(365 * 24) => Err(format!("`{text}` is longer than a year")),
            Ok(duration) => Ok(Self(duration)),
            Err(_) => Err(invalid::<Self>(text)),
        }
    }
}

/// A duration of at least 1 ms.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Time(pub Duration);
text_value!(Time, "a duration", "1m30s", "string");

impl Time {
    pub const fn secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl FromStr for Time {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse()? {
            TimeOrZero(duration) if duration < Duration::from_millis(1) => {
                Err(format!("`{text}` is too short; the minimum is `1ms`"))
            }
            TimeOrZero(duration) => Ok(Self(duration)),
        }
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// A number of bytes above zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ByteSize(pub usize);
text_value!(ByteSize as "Size", "a size", "32MiB", ["string", "integer"]);

impl FromStr for ByteSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = split_unit(text).and_then(|(number, unit)| {
            let unit = unit.strip_suffix("bytes").or(unit.strip_suffix('b')).unwrap_or(&unit);
            let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000f64), |prefix| (prefix, 1024.0));
            let (power, _) = (0..).zip(["", "k", "m", "g", "t"]).find(|(_, known)| *known == prefix)?;
            usize::try_from(round_to_u64(number * base.powi(power))).ok()
        });
        let bytes = bytes.filter(|bytes| (1..usize::MAX / 2).contains(bytes)).ok_or_else(|| invalid::<Self>(text))?;
        if bytes < 1024 && text.trim().parse::<f64>().is_ok() {
            return Err(format!(
                "`{bytes}` would be only {bytes} bytes; give it a unit, such as `{bytes}MiB` or `{bytes}B`"
            ));
        }
        Ok(Self(bytes))
    }
}

/// A whole number, at least `MIN`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct AtLeast<const MIN: u32>(pub u32);
pub type Count = AtLeast<1>;
pub type CountOrZero = AtLeast<0>;
text_value!(Count, "a whole number above 0", "8", ["integer", "string"]);
text_value!(CountOrZero, "a whole number", "8", ["integer", "string"]);

impl<const MIN: u32> FromStr for AtLeast<MIN> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = parse_amount(text).filter(|number| (number - number.round()).abs() < 1e-6);
        let count = number.and_then(|number| u32::try_from(round_to_u64(number)).ok());
        count
            .filter(|count| *count >= MIN)
            .map(Self)
            .ok_or_else(|| format!("`{}` is not a whole number from {MIN} to {}", text.escape_debug(), u32::MAX))
    }
}

/// A fraction from 0 to 1.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Fraction(pub f64);
text_value!(Fraction as "Share", "a share from 0 to 1 or a percentage", "20%", ["number", "string"]);

impl FromStr for Fraction {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (number, scale) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
        let share = number.trim().parse::<f64>().ok().map(|number| number / scale);
        share.filter(|share| (0.0..=1.0).contains(share)).map(Self).ok_or_else(|| invalid::<Self>(text))
    }
}

/// A relative weight.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Weight(pub f64);
text_value!(Weight, "a weight from 0.001 to 1,000,000", "2", ["number", "string"]);

impl Default for Weight {
    fn default() -> Self {
        Self(1.0)
    }
}

impl FromStr for Weight {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse_amount(text).filter(|weight| (1e-3..=1e6).contains(weight)).map(Self).ok_or_else(|| invalid::<Self>(text))
    }
}

/// An amount per period.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Rate {
    pub amount: f64,
    pub period: Duration,
}
text_value!(Rate, "a rate", "100/s", "string");

impl Rate {
    pub fn per_second(self) -> f64 {
        self.amount / self.period.as_secs_f64()
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match [(1, "s"), (60, "min"), (3600, "h"), (86_400, "day")]
            .iter()
            .find(|(seconds, _)| self.period == Duration::from_secs(*seconds))
        {
            Some((_, unit)) => write!(f, "{}/{unit}", self.amount),
            None => write!(f, "{}/{}", self.amount, Time(self.period)),
        }
    }
}

impl FromStr for Rate {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let rate = text.to_lowercase().replace(" per ", "/").split_once('/').and_then(|(count, period)| {
            let period = period.trim();
            let implied = if period.starts_with(|c: char| c.is_ascii_digit()) { "" } else { "1" };
            let Time(period) = format!("{implied}{period}").parse().ok()?;
            Some(Self { amount: parse_amount(count)?, period })
        });
        rate.filter(|rate| (1e-8..=1e9).contains(&rate.per_second())).ok_or_else(|| invalid::<Self>(text))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn durations() {
        for (text, millis) in
            [("1m30s", 90_000), ("500ms", 500), ("1.5s", 1500), ("2 minutes", 120_000), ("5M", 300_000), ("0s", 0)]
        {
            assert_eq!(text.parse(), Ok(TimeOrZero(Duration::from_millis(millis))), "{text}");
        }
        assert!("30".parse::<TimeOrZero>().unwrap_err().contains("needs a unit"));
        assert!("0s".parse::<Time>().is_err() && "-1s".parse::<TimeOrZero>().is_err());
    }

    #[test]
    fn sizes() {
        for (text, bytes) in [
            ("32MiB", 32 << 20),
            ("32Mi", 32 << 20),
            ("32MB", 32_000_000),
            ("1.5 kib", 1536),
            ("100B", 100),
            ("4096", 4096),
        ] {
            assert_eq!(text.parse(), Ok(ByteSize(bytes)), "{text}");
        }
        assert!("1,5MB".parse::<ByteSize>().is_err());
        assert!("48".parse::<ByteSize>().unwrap_err().contains("`48MiB`"));
    }

    #[test]
    fn rates() {
        for (text, amount, seconds) in [
            ("100/s", 100.0, 1),
            ("200k/min", 2e5, 60),
            ("10/h", 10.0, 3600),
            ("1M/day", 1e6, 86_400),
            ("5 per Second", 5.0, 1),
            ("5 / 10s", 5.0, 10),
        ] {
            assert_eq!(text.parse(), Ok(Rate { amount, period: Duration::from_secs(seconds) }), "{text}");
        }
        assert!("100".parse::<Rate>().is_err() && "0/s".parse::<Rate>().is_err());
    }

    #[test]
    fn shares_and_counts() {
        assert_eq!("20%".parse(), Ok(Fraction(0.2)));
        assert!("20".parse::<Fraction>().is_err() && "NaN".parse::<Fraction>().is_err());
        assert_eq!("1.5k".parse::<Count>(), Ok(AtLeast(1500)));
        assert!("0".parse::<Count>().is_err() && "1.5".parse::<Count>().is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded(2000))]

        #[test]
        fn whatever_is_accepted_is_in_range(text in "[0-9._]{0,24} ?(ms|s|y|Mi|k|T|%|é)?(/[0-9.]{0,3}(s|day))?") {
            prop_assert!(text.parse::<Time>().ok().is_none_or(|time| !time.0.is_zero()));
            prop_assert!(text.parse::<ByteSize>().ok().is_none_or(|size| size.0 > 0));
            prop_assert!(text.parse::<Rate>().ok().is_none_or(|rate| rate.per_second().is_normal()));
            prop_assert!(text.parse::<Fraction>().ok().is_none_or(|share| share.0 <= 1.0));
        }
    }
}
