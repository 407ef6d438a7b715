//! Scalar policy values that are neither quantities nor addresses.

use std::{fmt, num::NonZero, str::FromStr, thread};

use hmac::{Hmac, KeyInit, Mac};
use http::{HeaderName, HeaderValue};
use sha2::Sha256;

use super::{
    text_value::{invalid, text_value},
    units::Count,
};

/// The policy format. There is one so far.
#[derive(Debug, Default)]
pub struct PolicyVersion;
text_value!(PolicyVersion as "Version", "a format version", "1", ["integer", "string"]);

impl FromStr for PolicyVersion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "1" | "1.0" | "v1" => Ok(Self),
            _ => Err(format!("this release reads version 1, not `{}`", text.escape_debug())),
        }
    }
}

/// How many threads serve requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum WorkerCount {
    Auto,
    Fixed(usize),
}
text_value!(WorkerCount as "Workers", "`auto` or a number from 1 to 256", "1", ["integer", "string"]);

impl WorkerCount {
    pub fn count(self) -> usize {
        match self {
            // This respects the container's CPU quota.
            Self::Auto => thread::available_parallelism().map_or(1, NonZero::get),
            Self::Fixed(count) => count,
        }
    }
}

impl FromStr for WorkerCount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse() {
            Ok(count @ 1..=256) => Ok(Self::Fixed(count)),
            _ if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            _ => Err(invalid::<Self>(text)),
        }
    }
}

/// How many requests a backend may have in flight.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Concurrency {
    Auto,
    Fixed(u32),
}
text_value!(Concurrency, "`auto` or a whole number above 0", "auto", ["integer", "string"]);

impl FromStr for Concurrency {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<Count>() {
            Ok(count) => Ok(Self::Fixed(count.0)),
            _ if text.eq_ignore_ascii_case("auto") => Ok(Self::Auto),
            _ => Err(invalid::<Self>(text)),
        }
    }
}

/// Whether a pool admits conversations against its engines' KV memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SessionAdmission {
    Auto,
    Off,
}
text_value!(SessionAdmission as "Sessions", "`auto` or `off`", "auto", ["string", "boolean"]);

impl FromStr for SessionAdmission {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Helm turns `on` into `true`, and `off` into `false`.
        match text.to_lowercase().as_str() {
            "auto" | "on" | "true" => Ok(Self::Auto),
            "off" | "false" => Ok(Self::Off),
            _ => Err(invalid::<Self>(text)),
        }
    }
}

/// How many data-parallel ranks each engine has behind its port.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Ranks {
    #[default]
    Auto,
    Off,
    Fixed(u32),
}
text_value!(Ranks, "`auto`, `off` or a number from 1 to 1024", "8", ["string", "integer", "boolean"]);

impl Ranks {
    pub const MAX: u32 = 1024;
}

impl FromStr for Ranks {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // Helm turns `on` into `true`, and `off` into `false`.
        match (text.to_lowercase().as_str(), text.parse()) {
            ("auto" | "on" | "true", _) => Ok(Self::Auto),
            ("off" | "false", _) => Ok(Self::Off),
            (_, Ok(count @ 1..=Self::MAX)) => Ok(Self::Fixed(count)),
            _ => Err(invalid::<Self>(text)),
        }
    }
}

/// The name of a header.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct HeaderKey(pub HeaderName);
text_value!(HeaderKey as "HeaderName", "a header's name", "anthropic-beta", "string");

impl HeaderKey {
    /// Whether callers send credentials in it.
    pub fn holds_credentials(&self) -> bool {
        let name = self.0.as_str();
        name.ends_with("authorization")
            || name.ends_with("api-key")
            || matches!(name, "cookie" | "sec-websocket-protocol")
    }
}

impl FromStr for HeaderKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // The text is left out, since a whole `name: key` line may have been pasted.
        text.parse().map(Self).map_err(|_| "a header's name may hold only letters, digits and `-`".to_owned())
    }
}

/// The header that names a tenant. Its value is logged, so headers that carry secrets are rejected.
#[derive(Debug, Clone)]
pub struct TenantHeader(pub HeaderName);
text_value!(TenantHeader as "Header", "a header's name", "x-tenant", "string");

impl FromStr for TenantHeader {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name: HeaderName = text.parse().map_err(|_| invalid::<Self>(text))?;
        if matches!(name.as_str(), "authorization" | "x-api-key" | "cookie") {
            return Err(format!("`{name}` holds secrets, and a tenant's name is logged; use `api_keys`"));
        }
        Ok(Self(name))
    }
}

/// An API key or token as an `Authorization` value. It is marked sensitive, so `Debug` never prints it.
#[derive(Debug, Clone)]
pub struct Credential(pub HeaderValue);
text_value!(Credential, "an API key", "${ENGINE_KEY}", ["string", "number"]);

impl FromStr for Credential {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let key = text.trim();
        let key = key.strip_prefix("Bearer ").unwrap_or(key);
        let mut value = HeaderValue::try_from(format!("Bearer {key}"))
            .map_err(|_| "the key holds a line break or another control character")?;
        value.set_sensitive(true);
        Ok(Self(value))
    }
}

/// An HMAC key from which salts are derived. `Debug` never prints it.
#[derive(Clone)]
pub struct Secret(Hmac<Sha256>);
text_value!(Secret, "a secret", "${SALT}", ["string", "number"]);

impl Secret {
    /// The HMAC-SHA256 of the concatenated `parts`, in hexadecimal.
    pub fn derive(&self, parts: &[&[u8]]) -> String {
        hex::encode(parts.iter().fold(self.0.clone(), Mac::chain_update).finalize().into_bytes())
    }
}

impl FromStr for Secret {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let key = Hmac::new_from_slice(text.as_bytes()).ok().filter(|_| !text.is_empty());
        key.map(Self).ok_or_else(|| "a secret may not be empty; `openssl rand -hex 32` makes one".to_owned())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

/// How spans are sent to a collector.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum OtlpProtocol {
    Grpc,
    Http,
}

text_value!(OtlpProtocol, "`grpc` or `http`", "grpc", "string");

impl FromStr for OtlpProtocol {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_lowercase().as_str() {
            "grpc" => Ok(Self::Grpc),
            "http" | "http/protobuf" => Ok(Self::Http),
            _ => Err(invalid::<Self>(text)),
        }
    }
}
