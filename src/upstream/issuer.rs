//! Keeps the public keys of a JWT issuer fresh, in the background.
//!
//! The last keys that were fetched stay in use for as long as the issuer is away.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, StatusCode, Uri};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};

use super::{
    kubeconfig::ApiAccess,
    net::{self, Network, ThroughProxy},
};
use crate::policy::{ClientTls, Endpoint, JwtConfig, KeySet};

const REFRESH_INTERVAL: Duration = Duration::from_mins(5);
/// However many tokens name an unknown key, fetches are at least this far apart.
const MIN_INTERVAL: Duration = Duration::from_secs(10);
/// The pause after a failure while there are no keys at all.
const FIRST_KEYS_INTERVAL: Duration = Duration::from_secs(1);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const DISCOVERY_PATH: &str = "/.well-known/openid-configuration";
const KUBERNETES_JWKS_PATH: &str = "/openid/v1/jwks";

/// One entry of the policy's `jwt`, with what is known of its keys. It survives a reload that leaves their source alone.
pub struct Issuer {
    source: JwtConfig,
    state: RwLock<IssuerState>,
    unknown_key_seen: Notify,
}

#[derive(Default)]
struct IssuerState {
    keys: Option<Arc<IssuerKeys>>,
    /// The key set as it was fetched, to tell when it has changed.
    fetched: Bytes,
    problem: Option<String>,
}

/// An issuer's keys at one time.
pub struct IssuerKeys {
    /// The `iss` of its tokens.
    pub name: String,
    pub set: Arc<KeySet>,
}

/// An issuer as `/status` shows it.
#[derive(Debug, Serialize)]
pub struct IssuerStatus {
    pub issuer: String,
    pub keys: usize,
    /// Why the last fetch failed, in which case the keys may be out of date.
    pub problem: Option<String>,
}

/// The members of an OIDC discovery document that are used.
#[derive(Deserialize)]
struct OidcConfiguration {
    issuer: String,
    jwks_uri: String,
}

impl Issuer {
    /// The one among `previous` that has the same source of keys, or else a new one.
    pub fn new<'a>(config: &JwtConfig, mut previous: impl Iterator<Item = &'a Arc<Self>>) -> Arc<Self> {
        let source = |it: &JwtConfig| (it.issuer.clone(), it.jwks.clone(), it.tls.as_ref().map(|tls| tls.fingerprint));
        let known = previous.find(|known| config.keys.is_none() && source(&known.source) == source(config));
        known.cloned().unwrap_or_else(|| {
            let keys = config.keys.clone().map(|set| Arc::new(IssuerKeys { name: config.issuer.clone(), set }));
            let state = RwLock::new(IssuerState { keys, ..IssuerState::default() });
            Arc::new(Self { source: config.clone(), state, unknown_key_seen: Notify::new() })
        })
    }

    /// `None` until they have first been fetched.
    pub fn keys(&self) -> Option<Arc<IssuerKeys>> {
        self.state.read().keys.clone()
    }

    /// Asks for an early fetch, since the issuer may have begun to use a new key.
    pub fn report_unknown_key(&self) {
        self.unknown_key_seen.notify_one();
    }

    /// Whether the first fetch is over, however it went.
    pub fn has_been_tried(&self) -> bool {
        let state = self.state.read();
        state.keys.is_some() || state.problem.is_some()
    }

    pub fn status(&self) -> IssuerStatus {
        let state = self.state.read();
        let keys = state.keys.as_ref().map_or(0, |keys| keys.set.len());
        IssuerStatus { issuer: self.source.issuer.clone(), keys, problem: state.problem.clone() }
    }

    /// Fetches the keys until the future is dropped. Those in a file come with the policy instead.
    pub async fn keep_fresh(self: Arc<Self>, network: Arc<dyn Network>) {
        if self.source.keys.is_some() {
            return std::future::pending().await;
        }
        loop {
            let fetched = timeout(FETCH_TIMEOUT, self.fetch(&*network)).await;
            let fetched = fetched.unwrap_or_else(|_| Err(format!("it did not answer within {FETCH_TIMEOUT:?}")));
            let has_failed = self.store(fetched);
            sleep(if self.keys().is_some() { MIN_INTERVAL } else { FIRST_KEYS_INTERVAL }).await;
            if !has_failed {
                // With jitter, so that a fleet of sidecars does not ask at once.
                let pause = REFRESH_INTERVAL.mul_f64(0.5 + fastrand::f64() / 2.0);
                drop(timeout(pause, self.unknown_key_seen.notified()).await);
            }
        }
    }

    /// Returns whether the fetch failed.
    fn store(&self, fetched: Result<(String, Bytes), String>) -> bool {
        let parsed = fetched.and_then(|(name, json)| {
            Ok((name, KeySet::parse(&json).map_err(|problem| format!("cannot use its key set: {problem}"))?, json))
        });
        let state = &mut *self.state.write();
        let problem = parsed.as_ref().err().cloned();
        if let Some(problem) = problem.as_ref().filter(|_| problem != state.problem) {
            tracing::warn!(
                issuer = self.source.issuer,
                problem,
                "cannot fetch the issuer's keys, and any known ones stay"
            );
        }
        // Tokens that have been verified are remembered until the keys are replaced.
        if let Ok((name, set, json)) = parsed
            && json != state.fetched
        {
            (state.keys, state.fetched) = (Some(Arc::new(IssuerKeys { name, set: Arc::new(set) })), json);
        }
        state.problem = problem;
        state.problem.is_some()
    }

    /// The issuer's name, and its key set.
    async fn fetch(&self, network: &dyn Network) -> Result<(String, Bytes), String> {
        let config = &self.source;
        if config.is_kubernetes() {
            // The document's own `jwks_uri` may be an address that Pods cannot reach.
            let ApiAccess { server, tls, token, .. } = ApiAccess::load()?;
            let get = |path| get(network, &server, Some(&tls), path, token.as_ref());
            return Ok((parse_configuration(&get(DISCOVERY_PATH).await?)?.issuer, get(KUBERNETES_JWKS_PATH).await?));
        }
        let url = if let Some(url) = config.jwks_url() {
            url.to_owned()
        } else {
            let document =
                self.get_url(network, &format!("{}{DISCOVERY_PATH}", config.issuer.trim_end_matches('/'))).await?;
            let OidcConfiguration { issuer, jwks_uri } = parse_configuration(&document)?;
            if issuer != config.issuer {
                return Err(format!("it calls itself `{issuer:.200}`; write `issuer` exactly so"));
            }
            if issuer.starts_with("https://") && !jwks_uri.starts_with("https://") {
                return Err("its `jwks_uri` is not `https://`".to_owned());
            }
            jwks_uri
        };
        Ok((config.issuer.clone(), self.get_url(network, &url).await?))
    }

    async fn get_url(&self, network: &dyn Network, url: &str) -> Result<Bytes, String> {
        let parsed = url.parse::<Uri>().ok();
        let parts = parsed.as_ref().and_then(|url| Some((url.scheme_str()?, url.authority()?, url.path_and_query()?)));
        let (scheme, authority, path) = parts.ok_or_else(|| format!("`{url:.200}` is not a URL"))?;
        let server: Endpoint = format!("{scheme}://{authority}").parse()?;
        get(&ThroughProxy::to(&server, network), &server, self.source.tls.as_ref(), path.as_str(), None).await
    }
}

async fn get(
    network: &dyn Network,
    server: &Endpoint,
    tls: Option<&ClientTls>,
    path: &str,
    credential: Option<&HeaderValue>,
) -> Result<Bytes, String> {
    match net::fetch(network, server, tls, net::get(server, path, credential)).await {
        Ok(response) if response.status() == StatusCode::OK => Ok(response.into_body()),
        Ok(response) => Err(format!("{server}{path:.200} answered {}", response.status())),
        Err(error) => Err(format!("cannot reach {server}: {}", net::root_cause(&error))),
    }
}

fn parse_configuration(document: &[u8]) -> Result<OidcConfiguration, String> {
    serde_json::from_slice(document).map_err(|_| format!("its {DISCOVERY_PATH} lacks `issuer` or `jwks_uri`"))
}
