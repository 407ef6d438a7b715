//! The `routes` section: which model and pool serve a request, by what it asks for and who sends it.

use std::{str::FromStr, sync::Arc};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Pattern, PoolConfig, Priority, Settings, TenantConfig,
    decode::present,
    text_value::{Shorthand, invalid, text_value},
    units::{CountOrZero, parse_amount},
    values::HeaderKey,
};

/// Sends the requests for a model elsewhere. The first route that matches decides.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Route")]
pub struct RouteConfig {
    /// The models that are asked for, after aliases. They need not be any pool's.
    pub model: Vec<Pattern>,
    #[serde(default)]
    pub when: RouteConditions,
    /// A model, or several arms that share the conversations by weight.
    pub to: Vec<Shorthand<ModelName, RouteArm>>,
}

/// What a request must be like. All that are given must hold.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "When")]
pub struct RouteConditions {
    /// Its prompt is estimated at this many tokens or more.
    pub min_input_tokens: Option<CountOrZero>,
    /// Its prompt is estimated at this many tokens or fewer.
    pub max_input_tokens: Option<CountOrZero>,
    /// Whether it offers the model tools.
    pub tools: Option<bool>,
    /// It is from one of these tenants.
    #[serde(deserialize_with = "present")]
    pub tenants: Option<Vec<Pattern>>,
    /// It is in one of these classes.
    #[serde(deserialize_with = "present")]
    pub priorities: Option<Vec<Priority>>,
    /// It has each of these headers, with one of the values.
    #[schemars(with = "IndexMap<String, Vec<Pattern>>")]
    pub headers: IndexMap<HeaderKey, Vec<Pattern>>,
}

impl RouteConditions {
    pub fn is_empty(&self) -> bool {
        matches!(self, Self { min_input_tokens: None, max_input_tokens: None, tools: None, tenants: None, priorities: None, headers } if headers.is_empty())
    }
}

/// One destination of a route.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Arm")]
pub struct RouteArm {
    /// The model to request. The request's own by default.
    pub model: Option<ModelName>,
    /// The pool. By default the one that serves the model.
    pub pool: Option<Arc<str>>,
    /// Its share of the conversations, relative to the other arms. 0 gives it none.
    #[serde(default)]
    pub weight: ArmWeight,
}

impl From<ModelName> for RouteArm {
    fn from(model: ModelName) -> Self {
        Self { model: Some(model), pool: None, weight: ArmWeight::default() }
    }
}

/// A pool with its name.
pub type NamedPool<'a> = (&'a Arc<str>, &'a Arc<PoolConfig>);

impl Settings {
    /// The routes that may apply to `model`, in order.
    pub fn routes_for<'a>(&'a self, model: &'a str) -> impl Iterator<Item = &'a RouteConfig> {
        self.routes.iter().filter(move |route| route.model.iter().any(|pattern| pattern.matches(model)))
    }

    /// Where an arm sends `tenant`'s request for `model`. `None` if no pool serves that.
    pub fn destination<'a>(
        &'a self,
        arm: &'a RouteArm,
        model: &'a str,
        tenant: &TenantConfig,
    ) -> Option<(NamedPool<'a>, &'a str)> {
        let model = arm.model.as_ref().map_or(model, |name| self.resolve_exact(&name.0));
        let pool = match &arm.pool {
            Some(name) => self.pools.get_key_value(name),
            None => self.pool_for(model, tenant),
        };
        Some((pool?, model))
    }
}

/// The exact name of a model.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ModelName(pub String);
text_value!(ModelName, "a model's name, without `*`", "llama-8b", ["string", "number"]);

impl FromStr for ModelName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse::<Pattern>()?.is_exact().then(|| Self(text.to_owned())).ok_or_else(|| invalid::<Self>(text))
    }
}

#[derive(Debug, Clone, Copy)]
pub struct ArmWeight(pub f64);
text_value!(ArmWeight, "a number from 0 up", "1", ["number", "string"]);

impl Default for ArmWeight {
    fn default() -> Self {
        Self(1.0)
    }
}

impl FromStr for ArmWeight {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let weight = parse_amount(text.trim_end_matches('%')).filter(|weight| (0.0..=1e9).contains(weight));
        weight.map(Self).ok_or_else(|| invalid::<Self>(text))
    }
}
