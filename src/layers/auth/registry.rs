//! The tenants of one policy, and the lookup of a request's tenant by its credential or identity header.

use std::{sync::Arc, time::Duration};

use dashmap::DashMap;
use http::HeaderMap;
use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    credentials::{Credentials, presented_keys},
    invalid_credential,
};
use crate::{
    call::{
        Peer,
        error::{Code, Error},
        job::{JobOrigin, JobTicket},
        tenant::{Account, Caller, Owner, SavedBalances, Tenant, TenantName},
    },
    policy,
    policy::{IdentityConfig, Settings},
    upstream::issuer::Issuer,
};

/// The policy entry that is the template for unlisted tenants.
const DEFAULT_TENANT: &str = "default";
const MAX_NAME_BYTES: usize = 256;
/// A full table of unlisted tenants is searched for idle ones to evict at most this often.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// Maps requests to tenants under one policy. A reload builds a new registry from the old one.
pub struct TenantRegistry {
    policy: Arc<Settings>,
    /// The budgets of all callers together.
    pub overall: Arc<Account>,
    /// The tenant that all callers share if the policy has no `tenants`.
    anonymous: Caller,
    listed: IndexMap<Arc<str>, Caller>,
    credentials: Credentials,
    unlisted: Arc<UnlistedTenants>,
}

/// Tenants that are named by the identity header but not by the policy. Each is created on first use, with the
/// settings of `default` and budgets of its own. The table is shared across reloads.
#[derive(Default)]
struct UnlistedTenants {
    tenants: DashMap<Arc<str>, Arc<Tenant>>,
    /// Locked to insert a tenant, which keeps `identity.max_tenants` exact.
    inserts: Mutex<UnlistedInserts>,
    saved: Arc<SavedBalances>,
}

/// The state that an insert into `UnlistedTenants` needs.
#[derive(Default)]
struct UnlistedInserts {
    last_sweep: Option<Instant>,
    /// The settings of `default` in the newest policy, even if the inserting request began under an older one.
    settings: Arc<policy::TenantConfig>,
}

impl TenantRegistry {
    /// Tenants keep their accounts from `before`, the previous policy's registry, matched by name.
    pub fn new(policy: Arc<Settings>, before: Option<&Self>, saved: &Arc<SavedBalances>, now: Instant) -> Self {
        let overall = before.map_or_else(Account::overall, |registry| registry.overall.clone());
        overall.configure(&policy.limits, saved, now);
        let unlisted = before.map_or_else(
            || Arc::new(UnlistedTenants { saved: saved.clone(), ..UnlistedTenants::default() }),
            |registry| registry.unlisted.clone(),
        );
        let credentials = Credentials::new(&policy, before.map(|registry| &registry.credentials));
        let mut listed = IndexMap::new();
        for (name, settings) in policy.listed_tenants() {
            let tenant = before.and_then(|registry| registry.listed.get(name)).map_or_else(
                || {
                    let account = unlisted
                        .tenants
                        .get(name)
                        .map_or_else(|| Account::of_tenant(name), |tenant| tenant.account.clone());
                    Tenant::new(Some(TenantName { actual: name.clone(), listed: name.clone() }), account)
                },
                |caller| caller.tenant.clone(),
            );
            tenant.account.configure(&settings.limits, saved, now);

            listed.insert(name.clone(), caller(tenant, settings));
        }
        let template = listed.get(DEFAULT_TENANT);
        unlisted.inserts.lock().settings = template.map(|template| template.settings.clone()).unwrap_or_default();
        unlisted.tenants.retain(|name, tenant| {
            let template = template.filter(|_| !listed.contains_key(name));
            template.inspect(|template| tenant.account.configure(&template.settings.limits, saved, now)).is_some()
        });
        let anonymous = before.map_or_else(
            || caller(Tenant::new(None, Account::of_tenant("")), &Arc::default()),
            |registry| registry.anonymous.clone(),
        );
        Self { policy, overall, anonymous, listed, credentials, unlisted }
    }

    pub fn policy(&self) -> &Arc<Settings> {
        &self.policy
    }

    pub fn listed(&self) -> impl Iterator<Item = (&Arc<str>, &Account)> {
        self.listed.iter().map(|(name, caller)| (name, &*caller.tenant.account))
    }

    /// The accounts of all callers together and of every tenant, listed or not.
    pub fn accounts(&self) -> Vec<Arc<Account>> {
        let listed = self.listed.values().map(|caller| caller.tenant.account.clone());
        listed
            .chain(self.unlisted.tenants.iter().map(|tenant| tenant.account.clone()))
            .chain([self.overall.clone()])
            .collect()
    }

    pub fn issuers(&self) -> impl Iterator<Item = &Arc<Issuer>> {
        self.credentials.issuers()
    }

    pub fn unlisted(&self) -> usize {
        self.unlisted.tenants.len()
    }

    /// Identifies the caller. A credential takes precedence over the identity header, except that one of `default` may
    /// name an unlisted tenant. An unknown key is ignored, since SDKs refuse to run without sending some key.
    pub fn find(&self, headers: &HeaderMap, peer: &Peer, now: Instant) -> Result<Caller, Error> {
        if let Some(job) = &peer.job {
            return self.submitter_of(job, now);
        }
        if self.policy.tenants.is_none() {
            let owner = Owner::credential(presented_keys(headers).next().unwrap_or_default());
            return Ok(Caller { owner, ..self.anonymous.clone() });
        }
        let proven = match self.credentials.prove(headers, peer.certificate_names()) {
            Err(Some(error)) => return Err(error),
            proven => proven.ok(),
        };
        let keyed = proven.as_ref().and_then(|proven| self.listed.get_index(proven.position));
        let identity = self.policy.identity.as_ref().filter(|identity| identity.trusts(peer.address));
        let named = identity.map(|identity| name_in_header(identity, headers)).transpose()?.flatten();
        let found = match (keyed, identity.zip(named)) {
            (_, Some((identity, name)))
                if !self.listed.contains_key(name) && keyed.is_none_or(|(owner, _)| **owner == *DEFAULT_TENANT) =>
            {
                let template = self
                    .listed
                    .get(DEFAULT_TENANT)
                    .filter(|template| keyed.is_some() || !template.settings.needs_credential());
                template.map(|template| self.unlisted.get_or_insert(template, name, identity, now))
            }
            (Some((_, caller)), _) => Some(caller.clone()),
            (None, named) => named
                .map(|(_, name)| name)
                .or(self.policy.guest_tenant)
                .and_then(|name| self.listed.get(name))
                .filter(|caller| !caller.settings.needs_credential())
                .cloned(),
        };
        let found = found.ok_or_else(|| self.refusal(headers, peer, named.is_some()))?;
        Ok(Caller { credential: proven.and_then(|proven| proven.credential), ..found })
    }

    /// The caller that a job was submitted by, with its settings as they are now.
    fn submitter_of(&self, job: &Arc<JobTicket>, now: Instant) -> Result<Caller, Error> {
        let JobOrigin { owner, tenant, credential, .. } = &*job.origin;
        let unlisted = |name: &TenantName| {
            let template = self.listed.get(&name.listed).filter(|_| name.listed != name.actual)?;
            Some(self.unlisted.get_or_insert(template, &name.actual, self.policy.identity.as_ref()?, now))
        };
        let found = match &self.policy.tenants {
            None => Some(self.anonymous.clone()),
            Some(_) => {
                tenant.as_ref().and_then(|name| self.listed.get(&name.actual).cloned().or_else(|| unlisted(name)))
            }
        };
        let found = found.ok_or_else(|| invalid_credential("the job's tenant is not in the policy".to_owned()))?;
        Ok(Caller { owner: *owner, credential: credential.clone(), job: Some(job.clone()), ..found })
    }

    fn refusal(&self, headers: &HeaderMap, peer: &Peer, is_named: bool) -> Error {
        let header = self.policy.identity.as_ref().map(|identity| &identity.header.0);
        let message = match header {
            Some(header) if is_named => format!("the tenant in `{header}` is not known, or needs its API key or token"),
            Some(header) if headers.contains_key(header) => {
                format!(
                    "`{header}` is empty, or is not accepted from this address (`identity.trusted_from`), and no known API key was sent"
                )
            }
            _ if let Some(name) = peer.certificate_names().first() => format!(
                "no known API key was sent, and no tenant's `subjects` has the certificate's name `{name:.200}`"
            ),
            _ if presented_keys(headers).next().is_some() => "the API key is not one of this gateway's".to_owned(),
            _ => "an API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`".to_owned(),
        };
        invalid_credential(message)
    }
}

impl UnlistedTenants {
    /// Finds or creates the tenant called `name`. When the table is full, only idle tenants are evicted, so a flood of
    /// new names cannot erase a debt. If none is idle, the new name shares the template's account and its
    /// share of the queue.
    fn get_or_insert(&self, template: &Caller, name: &str, identity: &IdentityConfig, now: Instant) -> Caller {
        let existing = || self.tenants.get(name).map(|tenant| caller(tenant.clone(), &template.settings));
        if let Some(caller) = existing() {
            return caller;
        }
        let mut inserts = self.inserts.lock();
        let is_full = || self.tenants.len() >= identity.max_tenants.0 as usize;
        if is_full() && inserts.last_sweep.is_none_or(|at| at + SWEEP_INTERVAL <= now) {
            inserts.last_sweep = Some(now);
            self.tenants.retain(|_, tenant| Arc::strong_count(tenant) > 1 || !tenant.account.is_idle(now));
        }
        if !is_full() {
            self.tenants.entry(name.into()).or_insert_with(|| {
                let tenant = Tenant::new(
                    Some(TenantName { actual: name.into(), listed: DEFAULT_TENANT.into() }),
                    Account::of_tenant(name),
                );
                tenant.account.configure(&inserts.settings.limits, &self.saved, now);
                tenant
            });
        }
        existing().unwrap_or_else(|| {
            let (name, shared) =
                (Some(TenantName { actual: name.into(), listed: DEFAULT_TENANT.into() }), &template.tenant);
            let tenant = Tenant { id: shared.id, name, account: shared.account.clone(), estimator: Mutex::default() };
            caller(Arc::new(tenant), &template.settings)
        })
    }
}

fn caller(tenant: Arc<Tenant>, settings: &Arc<policy::TenantConfig>) -> Caller {
    let owner = Owner::tenant(tenant.name.as_ref().map_or("", |name| &name.actual));
    Caller { tenant, settings: settings.clone(), priority: settings.priority, owner, credential: None, job: None }
}

/// The tenant's name in the identity header. A repeated header is refused, because one value could be the caller's
/// own, passed on beside that of the trusted proxy.
fn name_in_header<'a>(identity: &IdentityConfig, headers: &'a HeaderMap) -> Result<Option<&'a str>, Error> {
    let header = &identity.header.0;
    let mut values = headers.get_all(header).iter().map(|value| str::from_utf8(value.as_bytes()));
    match (values.next(), values.next()) {
        (None | Some(Ok("")), None) => Ok(None),
        (Some(Ok(name)), None) if name.len() <= MAX_NAME_BYTES => Ok(Some(name)),
        _ => Err(Error::new(
            Code::InvalidRequest,
            format!("`{header}` must be sent once, as text of at most {MAX_NAME_BYTES} bytes"),
        )),
    }
}
