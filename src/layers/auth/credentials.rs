//! Finds the tenant that a request's credentials prove: an API key, a token, or a client certificate.

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use http::{HeaderMap, header};

use super::{invalid_credential, jwt::TokenVerifier};
use crate::{
    call::{error::Error, tenant::CredentialName},
    policy::{ApiKey, Expiry, Pattern, Settings},
    protocol::headers,
    runtime::clock,
    upstream::issuer::Issuer,
};

/// A tenant, by its position in the policy, and the credential that proved it.
#[derive(Clone)]
pub struct ProvenTenant {
    pub position: usize,
    pub credential: Option<CredentialName>,
}

/// The credentials of one policy.
pub struct Credentials {
    keys: HashMap<ApiKey, (ProvenTenant, Option<Expiry>)>,
    exact_subjects: HashMap<String, usize>,
    /// The most specific first.
    subject_patterns: Vec<(Pattern, usize)>,
    tokens: TokenVerifier<ProvenTenant>,
}

impl Credentials {
    pub fn new(policy: &Settings, previous: Option<&Self>) -> Self {
        let (mut keys, mut exact_subjects, mut subject_patterns) = (HashMap::new(), HashMap::new(), Vec::new());
        for (position, (_, tenant)) in policy.listed_tenants().enumerate() {
            for key in tenant.keys() {
                let proven = ProvenTenant { position, credential: key.name.clone().map(CredentialName::Key) };
                keys.entry(key.key).or_insert((proven, key.expires));
            }
            for subject in tenant.subjects.iter().flatten() {
                if subject.is_exact() {
                    exact_subjects.insert(subject.as_str().to_owned(), position);
                } else {
                    subject_patterns.push((subject.clone(), position));
                }
            }
        }
        subject_patterns.sort_by_key(|(pattern, _)| Reverse(pattern.specificity()));
        let tokens = TokenVerifier::new(&policy.jwt, previous.map(|previous| &previous.tokens));
        Self { keys, exact_subjects, subject_patterns, tokens }
    }

    pub fn issuers(&self) -> impl Iterator<Item = &Arc<Issuer>> {
        self.tokens.issuers()
    }

    /// A key or a token takes precedence over the certificate. The error says what is wrong with one that was recognised.
    pub fn prove(&self, headers: &HeaderMap, certificate_names: &[String]) -> Result<ProvenTenant, Option<Error>> {
        let mut problem = None;
        for key in presented_keys(headers) {
            let digest = ApiKey::of(key);
            let result = match self.keys.get(&digest) {
                Some((proven, Some(expiry))) if expiry.0 <= clock::now() => {
                    Err(invalid_credential(match &proven.credential {
                        Some(CredentialName::Key(name)) => format!("the API key has expired; its name is `{name}`"),
                        _ => "the API key has expired".to_owned(),
                    }))
                }
                Some((proven, _)) => Ok(proven.clone()),
                None if self.tokens.applies_to(key) => {
                    self.tokens.verify(key, digest, |subjects, person| {
                        let proven = self.tenant_of(subjects)?;
                        // A group does not say who called.
                        Some(ProvenTenant {
                            credential: person
                                .map(|name| CredentialName::Subject(format!("{name:.256}").into()))
                                .or(proven.credential),
                            ..proven
                        })
                    })
                }
                None => continue,
            };
            match result {
                Ok(proven) => return Ok(proven),
                Err(error) => problem = problem.or(Some(error)),
            }
        }
        // Otherwise a caller whose credential had lapsed would go on unawares, as whoever the connection belongs to.
        if problem.is_some() { Err(problem) } else { self.tenant_of(certificate_names).ok_or(None) }
    }

    /// The tenant that has one of these subjects exactly, or else the one with the most specific pattern.
    fn tenant_of(&self, subjects: &[String]) -> Option<ProvenTenant> {
        let exact = subjects.iter().filter_map(|subject| Some((*self.exact_subjects.get(subject)?, subject))).min();
        let by_pattern = || {
            let mut patterns = self.subject_patterns.iter().take_while(|_| !subjects.is_empty());
            patterns.find_map(|(pattern, position)| {
                Some((*position, subjects.iter().find(|subject| pattern.matches(subject))?))
            })
        };
        let (position, subject) = exact.or_else(by_pattern)?;
        Some(ProvenTenant { position, credential: Some(CredentialName::Subject(subject.as_str().into())) })
    }
}

/// The API keys or tokens in `Authorization: Bearer` and `x-api-key`, in that order.
pub fn presented_keys(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(key)
    });
    let keys = bearer.into_iter().chain(headers.get(headers::API_KEY).map(header::HeaderValue::as_bytes));
    keys.map(<[u8]>::trim_ascii).filter(|key| !key.is_empty())
}
