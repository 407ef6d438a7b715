//! SGLang's `GET /server_info`: the flags that it was started with.

use serde::Deserialize;

/// The route, and its name in earlier versions.
pub const PATHS: [&str; 2] = ["/server_info", "/get_server_info"];

/// The flags that the gateway acts on.
#[derive(Debug, Clone, Copy, Deserialize)]
pub struct ServerInfo {
    dp_size: u32,
    /// Versions that have this count data-parallel attention here, and earlier ones in `dp_size`.
    attn_dp_size: Option<u32>,
    pub disaggregation_mode: Option<DisaggregationMode>,
    pub disaggregation_bootstrap_port: Option<u16>,
}

/// An engine's part in prefill/decode disaggregation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DisaggregationMode {
    /// It does both itself, and takes no handoff.
    #[serde(rename = "null")]
    Unified,
    Prefill,
    Decode,
    #[serde(other)]
    Other,
}

impl ServerInfo {
    pub fn parse(body: &[u8]) -> Option<Self> {
        serde_json::from_slice(body).ok()
    }

    /// Its data-parallel ranks. It runs either whole replicas or data-parallel attention, never both.
    pub fn ranks(self) -> u32 {
        self.dp_size.max(self.attn_dp_size.unwrap_or(1))
    }
}
