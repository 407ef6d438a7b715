//! The keys that say where a pool's backends are found.

use std::{fmt, str::FromStr};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    address::Endpoint,
    text_value::{invalid, text_value},
};

/// Where backends are found, beyond those that are listed. It takes one of the two.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Discover")]
pub struct DiscoveryConfig {
    /// The endpoints of a Service.
    pub kubernetes: Option<KubernetesService>,
    /// Every address of a name, with a port.
    pub dns: Option<Endpoint>,
}

#[derive(Debug, Clone, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Service")]
pub struct KubernetesService {
    #[serde(rename = "service")]
    pub name: DnsLabel,
    /// The gateway's own by default.
    pub namespace: Option<DnsLabel>,
    /// A port's name, or the Pods' port number. By default the only port, or the one named `http`.
    pub port: Option<DnsLabel>,
}

impl DiscoveryConfig {
    pub(super) fn server_name(&self) -> Option<String> {
        let of_service = |KubernetesService { name: service, namespace, .. }: &KubernetesService| {
            namespace.as_ref().map_or_else(|| service.to_string(), |namespace| format!("{service}.{namespace}.svc"))
        };
        self.kubernetes.as_ref().map(of_service).or_else(|| Some(self.dns.as_ref()?.host().to_owned()))
    }
}

/// A name in Kubernetes.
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
