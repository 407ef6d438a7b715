//! The `jwt` section: the issuers whose tokens name a tenant, and their public keys.

use std::{fmt, str::FromStr, sync::Arc};

use jsonwebtoken::{
    Algorithm, AlgorithmFamily, DecodingKey,
    jwk::{Jwk, PublicKeyUse},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{ClientTls, decode::present};

/// The `issuer` that stands for the cluster that the gateway runs in.
const KUBERNETES: &str = "kubernetes";
const MAX_KEYS: usize = 128;

/// An issuer of JSON Web Tokens.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Jwt")]
pub struct JwtConfig {
    /// The tokens' `iss`, or `kubernetes` for this cluster's `ServiceAccount` tokens.
    pub issuer: String,
    /// A token's `aud` must have one of these.
    pub audience: Vec<String>,
    /// The claim that is matched against tenants' `subjects`: a name, or a JSON pointer. It may hold a list.
    #[serde(default = "JwtConfig::default_claim")]
    pub claim: String,
    /// Put before the claim's value, so that this issuer cannot name another's subjects.
    #[serde(default)]
    pub prefix: String,
    /// The URL or the file of the issuer's JSON Web Key Set. By default it is found by OIDC discovery.
    pub jwks: Option<String>,
    /// TLS settings for fetching the keys.
    #[serde(default, deserialize_with = "present")]
    pub tls: Option<ClientTls>,
    /// The keys, if `jwks` is a file.
    #[serde(skip)]
    pub keys: Option<Arc<KeySet>>,
}

impl JwtConfig {
    fn default_claim() -> String {
        "sub".to_owned()
    }

    pub fn is_kubernetes(&self) -> bool {
        self.issuer == KUBERNETES
    }

    pub fn jwks_url(&self) -> Option<&str> {
        self.jwks.as_deref().filter(|jwks| jwks.contains("://"))
    }
}

/// The public keys with which an issuer's tokens are verified.
pub struct KeySet(Vec<VerifyingKey>);

struct VerifyingKey {
    id: Option<String>,
    algorithm: Option<Algorithm>,
    key: DecodingKey,
}

impl KeySet {
    /// Parses a JSON Web Key Set. Keys of unknown kinds, keys for encryption and shared secrets are skipped.
    pub fn parse(json: &[u8]) -> Result<Self, String> {
        let set: Value = serde_json::from_slice(json).map_err(|_| "it is not JSON, as a JSON Web Key Set is")?;
        let key = |value: &Value| {
            let jwk = Jwk::deserialize(value).ok()?;
            let key = DecodingKey::from_jwk(&jwk).ok().filter(|key| key.family() != AlgorithmFamily::Hmac)?;
            let algorithm = value["alg"].as_str().map(Algorithm::from_str).transpose().ok()?;
            let signs = jwk.common.public_key_use.is_none_or(|purpose| purpose == PublicKeyUse::Signature);
            signs.then_some(VerifyingKey { id: jwk.common.key_id, algorithm, key })
        };
        let keys: Vec<_> = set["keys"].as_array().into_iter().flatten().filter_map(key).take(MAX_KEYS).collect();
        if keys.is_empty() {
            Err("it has no public key for signatures under `keys`".to_owned())
        } else {
            Ok(Self(keys))
        }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn has_id(&self, id: &str) -> bool {
        self.0.iter().any(|key| key.id.as_deref() == Some(id))
    }

    /// The keys that a token with this `kid` and `alg` may have been signed with.
    pub fn matching(&self, id: Option<&str>, algorithm: Algorithm) -> impl Iterator<Item = &DecodingKey> {
        let fits = move |key: &&VerifyingKey| {
            id.zip(key.id.as_deref()).is_none_or(|(wanted, own)| wanted == own)
                && key.key.family() == algorithm.family()
                && key.algorithm.is_none_or(|own| own == algorithm)
        };
        self.0.iter().filter(fits).map(|key| &key.key)
    }
}

impl fmt::Debug for KeySet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.iter().map(|key| &key.id)).finish()
    }
}
