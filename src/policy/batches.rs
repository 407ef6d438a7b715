//! The `batches` section, which turns on background jobs, and the webhooks that announce their end.

use std::{fmt, str::FromStr, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use hmac::{Hmac, KeyInit, Mac};
use http::Uri;
use schemars::JsonSchema;
use serde::Deserialize;
use sha2::Sha256;

use super::{
    ClientTls, Endpoint, Settings,
    decode::present,
    text_value::text_value,
    units::{ByteSize, Time},
};

/// The Files and Batch APIs, and background responses. They write prompts and answers to `server.data_dir`.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
#[schemars(rename = "Batches")]
pub struct BatchesConfig {
    /// The most disk space for files, results and responses.
    pub max_size: ByteSize,
    /// How long a file is kept, and a batch or a response after it has ended.
    pub retention: Time,
    /// The webhook of callers whose tenant has none.
    #[serde(deserialize_with = "present")]
    pub webhook: Option<WebhookConfig>,
}

impl Default for BatchesConfig {
    fn default() -> Self {
        Self { max_size: ByteSize(20 << 30), retention: Time(Duration::from_hours(30 * 24)), webhook: None }
    }
}

/// Where the end of a batch or a background response is announced.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Webhook")]
pub struct WebhookConfig {
    pub url: WebhookUrl,
    /// The key that events are signed with.
    pub secret: WebhookSecret,
    /// TLS settings for an `https://` URL.
    #[serde(default, deserialize_with = "present")]
    pub tls: Option<ClientTls>,
}

impl Settings {
    /// The webhook of the tenant that is listed under this name, or of callers with no tenant.
    pub fn webhook_of(&self, tenant: &str) -> Option<&WebhookConfig> {
        let own = self.tenants.as_ref().and_then(|tenants| tenants.get(tenant)?.webhook.as_ref());
        own.or(self.batches.as_ref()?.webhook.as_ref())
    }
}

/// `Debug` prints only the server, since the path or the query may be a secret.
#[derive(Clone)]
pub struct WebhookUrl {
    pub server: Endpoint,
    pub path_and_query: String,
}

text_value!(WebhookUrl, "a URL", "https://reports.example.com/hook", "string");

impl FromStr for WebhookUrl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let url = text.parse::<Uri>().ok();
        let parts = url.as_ref().and_then(|url| Some((url.scheme_str()?, url.authority()?, url.path(), url.query())));
        let (scheme, authority, path, query) =
            parts.ok_or("expected a URL that begins with `https://` or `http://`")?;
        let query = query.map(|query| format!("?{query}")).unwrap_or_default();
        Ok(Self { server: format!("{scheme}://{authority}").parse()?, path_and_query: format!("{path}{query}") })
    }
}

impl fmt::Debug for WebhookUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.server.fmt(f)
    }
}

/// An HMAC key: the base64 after `whsec_`, or else the text itself, as OpenAI's SDKs read it.
#[derive(Clone)]
pub struct WebhookSecret(Hmac<Sha256>);

text_value!(WebhookSecret, "a secret", "${HOOK_SECRET}", ["string", "number"]);

impl WebhookSecret {
    /// The value of `webhook-signature`, as the Standard Webhooks specification defines it.
    pub fn sign(&self, id: &str, timestamp: i64, body: &str) -> String {
        let digest = self.0.clone().chain_update(format!("{id}.{timestamp}.{body}")).finalize();
        format!("v1,{}", BASE64_STANDARD.encode(digest.into_bytes()))
    }
}

impl FromStr for WebhookSecret {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let key = text.strip_prefix("whsec_").map_or(Ok(text.into()), |encoded| BASE64_STANDARD.decode(encoded));
        let key = key.map_err(|_| "what follows `whsec_` must be base64, as from `openssl rand -base64 32`")?;
        Hmac::new_from_slice(&key)
            .ok()
            .filter(|_| !key.is_empty())
            .map(Self)
            .ok_or_else(|| "a secret may not be empty".into())
    }
}

impl fmt::Debug for WebhookSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("WebhookSecret")
    }
}
