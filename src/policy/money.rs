//! Exact amounts of money, and the `prices` of models.

use std::{
    fmt,
    ops::{Add, AddAssign, Sub, SubAssign},
    str::FromStr,
};

use rust_decimal::Decimal;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer, ser::Error};
use serde_json::value::RawValue;

use super::{
    Settings,
    text_value::{invalid, text_value},
};

const DECIMAL_PLACES: u32 = 12;
const PICOS_PER_UNIT: i128 = 10i128.pow(DECIMAL_PLACES);
/// A price is for this many tokens.
const TOKENS_PER_PRICE: i128 = 1_000_000;
/// The store's scripts hold whole units in a double, which is exact up to 2^53.
const MAX_UNITS: i128 = 10i128.pow(15);

/// An amount in the operator's one currency, as a fixed-point number with twelve decimal places.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Money(i128);

text_value!(Money, "a plain number, which has no currency sign", "2.5", ["number", "string"]);

impl Money {
    pub const ZERO: Self = Self(0);
    /// The least amount above zero.
    pub const EPSILON: Self = Self(1);

    pub fn from_parts([units, picos]: [i64; 2]) -> Self {
        Self(i128::from(units) * PICOS_PER_UNIT + i128::from(picos))
    }

    /// The whole units, and the rest in trillionths. Each fits in a double without rounding.
    pub fn parts(self) -> [i64; 2] {
        let units = self.0.div_euclid(PICOS_PER_UNIT).clamp(-MAX_UNITS, MAX_UNITS);
        [units, self.0.rem_euclid(PICOS_PER_UNIT)].map(|part| i64::try_from(part).unwrap_or_default())
    }

    /// The nearest double, for Prometheus, which has no other kind of number.
    pub fn approximate(self) -> f64 {
        self.0 as f64 / PICOS_PER_UNIT as f64
    }
}

impl FromStr for Money {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().to_lowercase().replace('_', "");
        let (number, scale) = match number.split_at_checked(number.len().saturating_sub(1)) {
            Some((number, "k")) => (number, 3),
            Some((number, "m")) => (number, 6),
            _ => (&*number, 0),
        };
        // Helm writes 1000000 as `1e+06`.
        let decimal =
            if number.contains('e') { Decimal::from_scientific(number) } else { Decimal::from_str_exact(number) };
        if text.contains(',') {
            return Err(format!("`{text}` has a comma; write it like `1000.50`"));
        }
        let decimal = decimal.ok().filter(Decimal::is_sign_positive).ok_or_else(|| invalid::<Self>(text))?.normalize();
        let shift = (DECIMAL_PLACES + scale).checked_sub(decimal.scale());
        let shift = shift.ok_or_else(|| format!("`{text}` has more than {DECIMAL_PLACES} decimal places"))?;
        let picos =
            decimal.mantissa().checked_mul(10i128.pow(shift)).filter(|picos| picos / PICOS_PER_UNIT <= MAX_UNITS);
        picos.map(Self).ok_or_else(|| format!("`{text}` is too large"))
    }
}

impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Decimal::from_i128_with_scale(Self::from_parts(self.parts()).0, DECIMAL_PLACES).normalize().fmt(f)
    }
}

/// A JSON number with every digit, which never passes through a double.
impl Serialize for Money {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        RawValue::from_string(self.to_string()).map_err(S::Error::custom)?.serialize(serializer)
    }
}

impl Add for Money {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Money {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl AddAssign for Money {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl SubAssign for Money {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

/// What one token costs. It is written for a million.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TokenPrice(Money);

text_value!(TokenPrice, "the price of a million tokens, with no currency sign", "0.6", ["number", "string"]);

impl TokenPrice {
    fn times(self, tokens: u64) -> Money {
        Money(self.0.0.saturating_mul(tokens.into()))
    }
}

impl FromStr for TokenPrice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Money(picos) = text.parse()?;
        if picos % TOKENS_PER_PRICE != 0 {
            return Err(format!("`{text}` has more than 6 decimal places; a price is for a million tokens"));
        }
        Ok(Self(Money(picos / TOKENS_PER_PRICE)))
    }
}

/// What a million of a model's tokens cost.
#[derive(Debug, Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Price {
    /// Prompt tokens.
    input: TokenPrice,
    /// Prompt tokens that were in the engine's prefix cache. The same as `input` by default.
    cached_input: Option<TokenPrice>,
    /// Generated tokens. 0 by default, as for an embedding model.
    #[serde(default)]
    output: TokenPrice,
}

impl Price {
    /// `cached` is the part of `input` that was cached.
    pub fn cost(self, input: u64, cached: u64, output: u64) -> Money {
        self.input.times(input.saturating_sub(cached)) + self.cached_input().times(cached) + self.output.times(output)
    }

    /// How much less `cached` prompt tokens cost for having been cached.
    pub fn discount(self, cached: u64) -> Money {
        (self.input.times(cached) - self.cached_input().times(cached)).max(Money::ZERO)
    }

    pub fn has_dearer_cache(self) -> bool {
        self.cached_input().0 > self.input.0
    }

    pub fn is_free(self) -> bool {
        self.cost(2, 1, 1) == Money::ZERO
    }

    fn cached_input(self) -> TokenPrice {
        self.cached_input.unwrap_or(self.input)
    }
}

impl Settings {
    /// The price whose pattern is the most specific for `model` or, if that is `base:adapter`, for its base.
    pub fn price_of(&self, model: &str) -> Option<Price> {
        let matching = self.prices.iter().flatten().filter(|(pattern, _)| pattern.matches_or_base(model));
        matching.rev().max_by_key(|(pattern, _)| pattern.specificity()).map(|(_, price)| *price)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_read_and_written_exactly() {
        for (text, exact) in [
            ("0.1", "0.1"),
            ("1e+06", "1000000"),
            ("1e-05", "0.00001"),
            ("2.5k", "2500"),
            ("1_000.50", "1000.5"),
            ("0", "0"),
        ] {
            assert_eq!(serde_json::to_string(&text.parse::<Money>().unwrap()).unwrap(), exact);
        }
        for text in ["$5", "-1", "1,000", "0,6", "", "k", "NaN", "0.0000000000001", "1e27", "5€"] {
            assert!(text.parse::<Money>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_million_small_charges_add_up_to_the_price() {
        let price: Price =
            serde_json::from_str(r#"{"input": "0.1", "cached_input": "0.000001", "output": "0.2"}"#).unwrap();
        let total = (0..1_000_000).fold(Money::ZERO, |total, _| total + price.cost(2, 1, 1));
        assert_eq!(total.to_string(), "0.300001");
        assert_eq!(Money::from_parts(total.parts()), total);
    }
}
