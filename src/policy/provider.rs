//! A pool's `provider` section: a hosted API in place of engines.

use std::str::FromStr;

use http::HeaderValue;
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Concurrency, Engine, PoolConfig, Ranks, SessionAdmission,
    address::{BaseUrl, Endpoint},
    decode::present,
    text_value::text_value,
    values::HeaderKey,
};

/// What `concurrency: auto` is for a provider, whose capacity is not ours to find.
const AUTO_CONCURRENCY: u32 = 1024;

/// A hosted API. It is sent nothing of the caller's or of the gateway's but the body, and what is listed here.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Provider")]
pub struct ProviderConfig {
    /// The base URL, exactly as an SDK takes it.
    pub url: BaseUrl,
    /// Headers to send, such as its key.
    #[serde(default)]
    #[schemars(with = "IndexMap<String, SecretText>")]
    pub headers: IndexMap<HeaderKey, SecretText>,
    /// Query parameters to send.
    #[serde(default)]
    pub query: IndexMap<String, SecretText>,
    /// The APIs that it serves. All by default.
    #[serde(default, deserialize_with = "present")]
    pub apis: Option<Vec<ProviderApi>>,
    /// The caller's headers that are passed on.
    #[serde(default)]
    pub forward_headers: Vec<HeaderKey>,
    /// Members of the body that are removed.
    #[serde(default)]
    pub drop: Vec<String>,
    /// Members of the body that are given another name.
    #[serde(default)]
    pub rename: IndexMap<String, String>,
}

/// A group of routes that a provider may serve.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(rename = "Api")]
pub enum ProviderApi {
    Chat,
    Completions,
    Embeddings,
    Responses,
    Messages,
    Audio,
    Images,
}

impl PoolConfig {
    /// Makes the provider, if there is one, the pool's only backend, with none of the features that need an engine.
    pub(super) fn adopt_provider(&mut self) {
        let Some(provider) = &self.provider else { return };
        let url: Endpoint = provider.url.0.clone();
        self.backends = vec![super::BackendConfig::from(url).into()];
        (self.engine, self.sessions, self.ranks) = (Engine::OpenAi, SessionAdmission::Off, Ranks::Off);
        if self.concurrency == Concurrency::Auto {
            self.concurrency = Concurrency::Fixed(AUTO_CONCURRENCY);
        }
    }
}

/// A value that may be a key. It is marked sensitive, so `Debug` never prints it.
#[derive(Debug, Clone, PartialEq)]
pub struct SecretText(pub HeaderValue);
text_value!(SecretText as "Text", "text on one line", "${PROVIDER_KEY}", ["string", "number", "boolean"]);

impl FromStr for SecretText {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut value =
            HeaderValue::try_from(text).map_err(|_| "the value holds a line break or another control character")?;
        value.set_sensitive(true);
        Ok(Self(value))
    }
}
