//! A pool's `discover` section: service discovery through Kubernetes or DNS.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    address::Endpoint,
    text_value::{invalid, text_value},
};

/// Discovers backends in addition to those that are listed. Set either `kubernetes` or `dns`.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Discover")]
pub struct DiscoveryConfig {
    /// Watches the endpoints of a Kubernetes Service.
    pub kubernetes: Option<KubernetesService>,
    /// A host and port. Every address that the host resolves to is a backend.
    pub dns: Option<Endpoint>,
}

/// A Kubernetes Service whose endpoints are backends.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Service")]
pub struct KubernetesService {
    #[serde(rename = "service")]
    pub name: DnsLabel,
    /// The Service's namespace. The gateway's own by default.
    pub namespace: Option<DnsLabel>,
    /// A port's name, or the Pods' port number. By default the only port, or the one named `http`.
    pub port: Option<DnsLabel>,
}

impl DiscoveryConfig {
    /// The name that discovered backends' certificates must have, unless `tls.server_name` is set.
    pub(super) fn server_name(&self) -> Option<String> {
        let of_service = |KubernetesService { name: service, namespace, .. }: &KubernetesService| {
            namespace.as_ref().map_or_else(|| service.to_string(), |namespace| format!("{service}.{namespace}.svc"))
        };
        self.kubernetes.as_ref().map(of_service).or_else(|| Some(self.dns.as_ref()?.host().to_owned()))
    }
}

/// A Kubernetes name: up to 63 lower-case letters, digits and hyphens.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DnsLabel(pub String);
text_value!(DnsLabel as "Label", "a name of lower-case letters, digits and hyphens", "engines", ["string", "integer"]);

impl FromStr for DnsLabel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_valid =
            (1..=63).contains(&text.len()) && text.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        is_valid.then(|| Self(text.to_owned())).ok_or_else(|| invalid::<Self>(text))
    }
}

impl fmt::Display for DnsLabel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
