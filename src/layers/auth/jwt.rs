//! Verifies callers' JSON Web Tokens, and remembers those that passed, since a signature costs more than a whole request.

use std::{num::NonZeroUsize, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use jsonwebtoken::{Validation, dangerous::insecure_decode, errors::ErrorKind};
use lru::LruCache;
use parking_lot::Mutex;
use serde_json::Value;

use super::invalid_credential;
use crate::{
    call::error::{Code, Error},
    policy::{ApiKey, JwtConfig},
    runtime::clock,
    upstream::issuer::{Issuer, IssuerKeys},
};

const MAX_REMEMBERED_TOKENS: NonZeroUsize = NonZeroUsize::new(32 << 10).unwrap();
const MAX_TOKEN_BYTES: usize = 16 << 10;
/// The issuer's clock may be this far ahead of ours, for `nbf`. A token is never accepted past its `exp`.
const CLOCK_SKEW_SECONDS: u64 = 60;
/// A token with no `kid` is tried against no more keys than this.
const MAX_KEYS_TRIED: usize = 4;

/// The issuers of one policy. `T` is what a token's subjects are found to stand for.
pub struct TokenVerifier<T> {
    issuers: Vec<(JwtConfig, Arc<Issuer>)>,
    verified: Mutex<LruCache<ApiKey, VerifiedToken<T>>>,
}

struct VerifiedToken<T> {
    found: T,
    expires: Timestamp,
    /// Its position in `issuers`, and the keys that it had then.
    issuer: usize,
    keys: Arc<IssuerKeys>,
}

impl<T: Clone> TokenVerifier<T> {
    pub fn new(configs: &[JwtConfig], previous: Option<&Self>) -> Self {
        let issuer =
            |config: &JwtConfig| (config.clone(), Issuer::new(config, previous.into_iter().flat_map(Self::issuers)));
        Self {
            issuers: configs.iter().map(issuer).collect(),
            verified: Mutex::new(LruCache::sparse(MAX_REMEMBERED_TOKENS)),
        }
    }

    pub fn issuers(&self) -> impl Iterator<Item = &Arc<Issuer>> {
        self.issuers.iter().map(|(_, issuer)| issuer)
    }

    /// Whether a presented key should be taken for a token.
    pub fn applies_to(&self, key: &[u8]) -> bool {
        !self.issuers.is_empty() && key.starts_with(b"ey") && key.contains(&b'.')
    }

    /// Verifies `token`, whose digest is given, and returns what `look_up` makes of its subjects. If those
    /// are not its `sub`, that is passed too.
    pub fn verify(
        &self,
        token: &[u8],
        digest: ApiKey,
        look_up: impl Fn(&[String], Option<&str>) -> Option<T>,
    ) -> Result<T, Error> {
        let now = clock::now();
        let is_current = |known: &&VerifiedToken<T>| {
            now < known.expires
                && self.issuers[known.issuer].1.keys().is_some_and(|keys| Arc::ptr_eq(&keys, &known.keys))
        };
        if let Some(known) = self.verified.lock().get(&digest).filter(is_current) {
            return Ok(known.found.clone());
        }
        // Nothing here is trusted. It only says which keys to try.
        let unverified = (token.len() <= MAX_TOKEN_BYTES).then(|| insecure_decode::<Value>(token).ok()).flatten();
        let unverified =
            unverified.ok_or_else(|| refusal("is malformed, or is not signed with a supported algorithm"))?;
        let (header, claimed_issuer) = (unverified.header, unverified.claims["iss"].as_str());
        let (mut problem, mut lacks_keys) = (None, false);
        for (position, (config, issuer)) in self.issuers.iter().enumerate() {
            let Some(keys) = issuer.keys() else {
                lacks_keys |= config.is_kubernetes() || claimed_issuer == Some(&config.issuer);
                continue;
            };
            if claimed_issuer != Some(&keys.name) {
                continue;
            }
            if header.kid.as_deref().is_none_or(|id| !keys.set.has_id(id)) {
                issuer.report_unknown_key();
            }
            let verified = claims(token, &header, config, &keys, now).and_then(|(claims, expires)| {
                let subjects = subjects(&claims, config);
                Ok((
                    look_up(&subjects, claims["sub"].as_str().filter(|_| config.claim != "sub"))
                        .ok_or_else(|| no_tenant(&subjects, config))?,
                    expires,
                ))
            });
            match verified {
                Ok((found, expires)) => {
                    self.verified
                        .lock()
                        .put(digest, VerifiedToken { found: found.clone(), expires, issuer: position, keys });
                    return Ok(found);
                }
                Err(error) => problem = Some(error),
            }
        }
        let unfetched = "the keys of the token's issuer have not been fetched yet; the admin port's /status says why";
        Err(problem.unwrap_or_else(|| {
            if lacks_keys {
                Error::new(Code::IssuerUnavailable, unfetched).retry_soon()
            } else {
                refusal(&format!(
                    "is not from an issuer in `jwt`; its `iss` is `{:.200}`",
                    claimed_issuer.unwrap_or_default()
                ))
            }
        }))
    }
}

/// Checks a token's signature, algorithm, issuer, audience and times. Returns its claims, and when it expires.
fn claims(
    token: &[u8],
    header: &jsonwebtoken::Header,
    config: &JwtConfig,
    keys: &IssuerKeys,
    now: Timestamp,
) -> Result<(Value, Timestamp), Error> {
    // The token names its own algorithm, so only keys that are meant for that one are tried. None is a shared secret.
    let mut validation = Validation::new(header.alg);
    validation.set_required_spec_claims(&["exp", "iss", "aud"]);
    validation.set_issuer(&[&keys.name]);
    validation.set_audience(&config.audience);
    (validation.validate_nbf, validation.leeway) = (true, CLOCK_SKEW_SECONDS);
    let results = keys.set.matching(header.kid.as_deref(), header.alg).take(MAX_KEYS_TRIED);
    let mut results = results.map(|key| jsonwebtoken::decode::<Value>(token, key, &validation));
    let is_signed = |result: &jsonwebtoken::errors::Result<_>| {
        result.as_ref().err().is_none_or(|error| *error.kind() != ErrorKind::InvalidSignature)
    };
    let unsigned = "is not signed with any of its issuer's current keys";
    let claims = results
        .find(is_signed)
        .ok_or_else(|| refusal(unsigned))?
        .map_err(|error| match error.kind() {
            ErrorKind::ExpiredSignature => refusal("has expired"),
            ErrorKind::ImmatureSignature => refusal("is not valid yet"),
            ErrorKind::InvalidAudience => {
                refusal(&format!("is meant for another audience than `{}`", config.audience.join("` or `")))
            }
            ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name) => {
                refusal(&format!("has no valid `{name}`"))
            }
            _ => refusal(unsigned),
        })?
        .claims;
    let expires = claims["exp"]
        .as_f64()
        .and_then(|seconds| Timestamp::UNIX_EPOCH.checked_add(SignedDuration::try_from_secs_f64(seconds).ok()?).ok());
    let expires = expires.filter(|expires| now < *expires).ok_or_else(|| refusal("has expired"))?;
    Ok((claims, expires))
}

fn subjects(claims: &Value, config: &JwtConfig) -> Vec<String> {
    let claim = if config.claim.starts_with('/') { claims.pointer(&config.claim) } else { claims.get(&config.claim) };
    let values =
        claim.map(|claim| claim.as_array().map_or(std::slice::from_ref(claim), Vec::as_slice)).unwrap_or_default();
    values.iter().filter_map(Value::as_str).map(|value| format!("{}{value}", config.prefix)).collect()
}

fn no_tenant(subjects: &[String], config: &JwtConfig) -> Error {
    match subjects {
        [_, ..] => refusal(&format!("is valid, but no tenant's `subjects` has `{:.300}`", subjects.join("` or `"))),
        [] => refusal(&format!("is valid, but has no text in its claim `{}`", config.claim)),
    }
}

/// `what` completes the sentence "the token ...".
fn refusal(what: &str) -> Error {
    invalid_credential(format!("the token {what}"))
}
