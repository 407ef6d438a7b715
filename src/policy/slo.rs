//! The `slo` section, which the policy, a pool and a tenant may each have.

use schemars::JsonSchema;
use serde::Deserialize;

use super::units::Time;

/// Service-level objectives for latency.
#[derive(Debug, Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Slo {
    /// The time to first token. Under overload, a request that would miss it is refused at once.
    pub ttft: Option<Time>,
    /// The inter-token latency: a reply's mean time from one token to the next.
    pub itl: Option<Time>,
    /// The duration of a whole request.
    pub total: Option<Time>,
}

impl Slo {
    /// These objectives, with `outer`'s in place of those that are not set.
    pub fn or(self, outer: Self) -> Self {
        Self { ttft: self.ttft.or(outer.ttft), itl: self.itl.or(outer.itl), total: self.total.or(outer.total) }
    }

    /// Each objective's name, and its target in milliseconds.
    pub fn targets(self) -> [(&'static str, Option<f64>); 3] {
        [("ttft", self.ttft), ("itl", self.itl), ("total", self.total)]
            .map(|(name, time)| (name, time.map(|time| 1e3 * time.0.as_secs_f64())))
    }
}
