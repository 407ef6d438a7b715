//! A pool's `prefill` section: prefill/decode disaggregation.

use std::{num::NonZeroU16, str::FromStr};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    BackendConfig, ClientTls, Concurrency, DiscoveryConfig, Endpoint, PoolConfig, Ranks, Routing, SessionAdmission,
    WarmupConfig,
    text_value::{Shorthand, invalid, text_value},
    units::{AtLeast, CountOrZero},
};

/// Engines that only prefill, and hand each prompt's KV cache to one of the pool's backends, which decodes.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Prefill")]
pub struct PrefillConfig {
    /// The prefill engines' addresses.
    pub backends: Vec<Shorthand<Endpoint, BackendConfig>>,
    pub discover: Option<DiscoveryConfig>,
    /// How the engines hand over. `auto` goes by the kind of engine.
    pub protocol: HandoffProtocol,
    /// The uncached prompt tokens from which a request is handed off. SGLang's decoders need every request to be.
    pub min_tokens: MinTokens,
    /// The port on which SGLang's prefill engines meet the decoders. By default each is asked for its own.
    pub bootstrap_port: Option<Port>,
    /// The load-balancing strategy that chooses a prefill engine.
    pub routing: Routing,
    /// The most requests in flight on each prefill engine.
    pub concurrency: Concurrency,
    /// The data-parallel ranks of each prefill engine.
    pub ranks: Ranks,
    /// The pool's, with the name that this section's `discover` implies.
    #[serde(skip)]
    pub tls: Option<ClientTls>,
}

impl Default for PrefillConfig {
    fn default() -> Self {
        Self {
            backends: Vec::new(),
            discover: None,
            protocol: HandoffProtocol::Auto,
            min_tokens: MinTokens::Auto,
            bootstrap_port: None,
            routing: Routing::PrefixAffinity,
            concurrency: Concurrency::Auto,
            ranks: Ranks::Auto,
            tls: None,
        }
    }
}

impl PrefillConfig {
    /// What the prefill engines of `pool` are called in metrics and messages.
    pub fn pool_name(pool: &str) -> String {
        format!("{pool}/prefill")
    }
}

impl PoolConfig {
    /// The settings of its prefill engines, as a pool of their own. What `prefill` has no key for is this pool's.
    pub fn prefill_pool(&self) -> Option<Self> {
        let PrefillConfig { backends, discover, routing, concurrency, ranks, tls, .. } = self.prefill.clone()?;
        Some(Self {
            backends,
            discover,
            routing,
            concurrency,
            ranks,
            tls,
            // A request that was held here would keep its decoder's slot meanwhile.
            sessions: SessionAdmission::Off,
            // A warm-up request has no decoder to hand over to.
            warmup: WarmupConfig { prefixes: AtLeast(0), ..self.warmup },
            prefill: None,
            is_prefill: true,
            fallback: Vec::new(),
            ..self.clone()
        })
    }
}

/// The way in which a prefill engine hands a request's KV cache to a decoder.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum HandoffProtocol {
    Auto,
    Nixl,
    Sglang,
}

/// The length of the shortest prefill that is handed off.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MinTokens {
    Auto,
    Fixed(u32),
}
text_value!(MinTokens, "`auto` or a number of tokens", "2000", ["integer", "string"]);

impl FromStr for MinTokens {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<CountOrZero>() {
            Ok(count) => Ok(Self::Fixed(count.0)),
            _ if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            _ => Err(invalid::<Self>(text)),
        }
    }
}

/// A TCP port.
#[derive(Debug, Clone, Copy)]
pub struct Port(pub NonZeroU16);
text_value!(Port, "a port from 1 to 65535", "8998", ["integer", "string"]);

impl FromStr for Port {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.parse().map(Self).map_err(|_| invalid::<Self>(text))
    }
}
