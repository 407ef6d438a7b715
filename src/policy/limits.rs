//! A `limits` section: the budgets of all callers, of a tenant, or of either for one model or pool.

use std::{fmt, str::FromStr, sync::Arc};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    CalendarUnit, Money, Pattern,
    decode::or_default,
    text_value::{Shorthand, invalid, text_value},
    units::{Count, Fraction, Rate},
};

/// Budgets. A request that one of them refuses spends none of the others.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Limits")]
pub struct LimitsConfig {
    /// Rate limits on requests. All must hold.
    #[serde(deserialize_with = "or_default")]
    pub requests: Vec<Shorthand<Rate, BucketConfig>>,
    /// Rate limits on tokens, input and output together. All must hold.
    #[serde(deserialize_with = "or_default")]
    pub tokens: Vec<Shorthand<Rate, BucketConfig>>,
    /// The most requests in flight at once, queued ones included.
    pub concurrent: Option<Count>,
    /// Limits on spending, at the policy's `prices`, over calendar periods in UTC. All must hold.
    #[serde(deserialize_with = "or_default")]
    pub cost: Vec<CostLimit>,
    /// What a request sets aside until it ends: all that it may use, or what it is expected to.
    pub reserve: Option<Reserve>,
    /// What a cached prompt token counts against `tokens`.
    pub cached_weight: Option<Fraction>,
    /// Further limits for the models that match each pattern, together.
    #[schemars(with = "IndexMap<String, LimitsConfig>")]
    pub models: IndexMap<Pattern, Arc<LimitsConfig>>,
    /// Further limits for each pool.
    pub pools: IndexMap<String, Arc<LimitsConfig>>,
    /// Where this section is in the policy, for refusals.
    #[serde(skip)]
    pub path: String,
}

impl LimitsConfig {
    /// Whether it limits anything itself, apart from its `models` and `pools`.
    pub fn has_own_limits(&self) -> bool {
        !(self.requests.is_empty() && self.tokens.is_empty() && self.cost.is_empty() && self.concurrent.is_none())
    }

    pub fn has_scopes(&self) -> bool {
        !(self.models.is_empty() && self.pools.is_empty())
    }

    /// The sections under `models` and `pools`, each with that key and its name.
    pub fn scopes(&self) -> impl Iterator<Item = (&'static str, &str, &Arc<Self>)> {
        let models = self.models.iter().map(|(pattern, limits)| ("models", pattern.as_str(), limits));
        models.chain(self.pools.iter().map(|(name, limits)| ("pools", name.as_str(), limits)))
    }

    /// Gives this section and those inside it their paths, and the `reserve` and `cached_weight` that they inherit.
    pub(super) fn resolve(&mut self, path: String, outer: &Self) {
        (self.reserve, self.cached_weight) =
            (self.reserve.or(outer.reserve), self.cached_weight.or(outer.cached_weight));
        let inherited = Self { reserve: self.reserve, cached_weight: self.cached_weight, ..Self::default() };
        for (pattern, limits) in &mut self.models {
            Arc::make_mut(limits).resolve(format!("{path}.models.{}", pattern.as_str()), &inherited);
        }
        for (name, limits) in &mut self.pools {
            Arc::make_mut(limits).resolve(format!("{path}.pools.{name}"), &inherited);
        }
        self.path = path;
    }
}

/// What is set aside for a request's tokens while it runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Reserve {
    #[default]
    MaxTokens,
    Expected,
}

/// A token bucket.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Bucket")]
pub struct BucketConfig {
    /// The refill rate.
    pub rate: Rate,
    /// The bucket's capacity. One period's allowance by default.
    pub burst: Option<Count>,
}

impl BucketConfig {
    pub fn capacity(self) -> f64 {
        self.burst.map_or(self.rate.amount.round().max(1.0), |burst| burst.0.into())
    }
}

impl From<Rate> for BucketConfig {
    fn from(rate: Rate) -> Self {
        Self { rate, burst: None }
    }
}

/// The most that may be spent in each calendar period.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CostLimit {
    pub amount: Money,
    pub per: CalendarUnit,
}

text_value!(CostLimit, "an amount for an hour, day, week, month or year", "500/month", "string");

impl FromStr for CostLimit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let written = text.to_lowercase().replace(" per ", "/");
        let (amount, per) = written.split_once('/').ok_or_else(|| invalid::<Self>(text))?;
        Ok(Self { amount: amount.parse()?, per: CalendarUnit::named(per.trim()).ok_or_else(|| invalid::<Self>(text))? })
    }
}

impl fmt::Display for CostLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.amount, self.per.name())
    }
}
