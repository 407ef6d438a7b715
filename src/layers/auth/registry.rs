//! The tenants of one policy, and which of them a request comes from.

use std::{collections::HashMap, net::IpAddr, sync::Arc, time::Duration};

use dashmap::DashMap;
use http::{HeaderMap, header};
use indexmap::IndexMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    call::{
        error::{Code, Error},
        tenant::{Account, Caller, Name, Owner, Tenant},
    },
    policy,
    policy::{ApiKey, IdentityConfig, Settings},
    protocol::headers,
};

/// The tenant that names which are not listed get a copy of.
const DEFAULT: &str = "default";
const MAX_NAME_BYTES: usize = 256;
/// A full table is searched for tenants to forget at most this often.
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

pub struct TenantRegistry {
    policy: Arc<Settings>,
    /// The budgets of all callers together.
    pub overall: Arc<Account>,
    /// Every caller, where the policy has no tenants.
    anyone: Caller,
    listed: IndexMap<Arc<str>, Caller>,
    /// Places in `listed`.
    keys: HashMap<ApiKey, usize>,
    unlisted: Arc<Unlisted>,
}

/// The tenants that a header has brought into being.
#[derive(Default)]
struct Unlisted {
    tenants: DashMap<Arc<str>, Arc<Tenant>>,
    /// It is held to add a tenant, which keeps the bound exact.
    door: Mutex<Door>,
}

#[derive(Default)]
struct Door {
    swept: Option<Instant>,
    /// Those of the newest policy, whichever one the request that adds a tenant began with.
    terms: Arc<policy::TenantConfig>,
}

impl TenantRegistry {
    /// Accounts carry over from `before`, by name.
    pub fn new(policy: Arc<Settings>, before: Option<&Self>, now: Instant) -> Self {
        let overall = before.map(|roll| roll.overall.clone()).unwrap_or_default();
        overall.configure(&policy.limits, now);
        let unlisted = before.map(|roll| roll.unlisted.clone()).unwrap_or_default();
        let (mut listed, mut keys) = (IndexMap::new(), HashMap::new());
        for (name, terms) in policy.listed_tenants() {
            let tenant = before.and_then(|roll| roll.listed.get(name)).map_or_else(
                || {
                    let account = unlisted.tenants.get(name).map(|tenant| tenant.account.clone()).unwrap_or_default();
                    Tenant::new(Some(Name { own: name.clone(), listed: name.clone() }), account)
                },
                |caller| caller.tenant.clone(),
            );
            tenant.account.configure(&terms.limits, now);
            keys.extend(terms.keys().iter().map(|key| (*key, listed.len())));
            listed.insert(name.clone(), caller(tenant, terms));
        }
        let template = listed.get(DEFAULT);
        unlisted.door.lock().terms = template.map(|template| template.terms.clone()).unwrap_or_default();
        unlisted.tenants.retain(|name, tenant| {
            let template = template.filter(|_| !listed.contains_key(name));
            template.inspect(|template| tenant.account.configure(&template.terms.limits, now)).is_some()
        });
        let anyone = before
            .map_or_else(|| caller(Tenant::new(None, Arc::default()), &Arc::default()), |roll| roll.anyone.clone());
        Self { policy, overall, anyone, listed, keys, unlisted }
    }

    pub fn policy(&self) -> &Arc<Settings> {
        &self.policy
    }

    pub fn listed(&self) -> impl Iterator<Item = (&Arc<str>, &Account)> {
        self.listed.iter().map(|(name, caller)| (name, &*caller.tenant.account))
    }

    pub fn unlisted(&self) -> usize {
        self.unlisted.tenants.len()
    }

    /// A key outranks the header. One that is not known is passed over, since the SDKs insist on sending some key.
    pub fn find(&self, headers: &HeaderMap, peer: IpAddr, now: Instant) -> Result<Caller, Error> {
        if self.policy.tenants.is_none() {
            let owner = Owner::credential(presented(headers).next().unwrap_or_default());
            return Ok(Caller { owner, ..self.anyone.clone() });
        }
        let keyed = presented(headers).find_map(|key| self.listed.get_index(*self.keys.get(&ApiKey::of(key))?));
        let identity = self.policy.identity.as_ref().filter(|identity| identity.trusts(peer));
        let named = identity.map(|identity| name(identity, headers)).transpose()?.flatten();
        let found = match (keyed, identity.zip(named)) {
            (_, Some((identity, name)))
                if !self.listed.contains_key(name) && keyed.is_none_or(|(owner, _)| **owner == *DEFAULT) =>
            {
                let template =
                    self.listed.get(DEFAULT).filter(|template| keyed.is_some() || !template.terms.needs_key());
                template.map(|template| self.unlisted.copy(template, name, identity, now))
            }
            (Some((_, caller)), _) => Some(caller.clone()),
            (None, named) => {
                named.and_then(|(_, name)| self.listed.get(name)).filter(|caller| !caller.terms.needs_key()).cloned()
            }
        };
        found.ok_or_else(|| self.refusal(headers, named.is_some()))
    }

    fn refusal(&self, headers: &HeaderMap, is_named: bool) -> Error {
        let header = self.policy.identity.as_ref().map(|identity| &identity.header.0);
        let message = match header {
            Some(header) if is_named => format!("the tenant in `{header}` is not known, or needs its API key"),
            Some(header) if headers.contains_key(header) => {
                format!(
                    "`{header}` is empty, or is not accepted from this address (`identity.trusted_from`), and no known API key was sent"
                )
            }
            _ if presented(headers).next().is_some() => "the API key is not one of this gateway's".to_owned(),
            _ => "an API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`".to_owned(),
        };
        let mut error = Error::new(Code::InvalidApiKey, message);
        error.headers.insert(header::WWW_AUTHENTICATE, header::HeaderValue::from_static("Bearer"));
        error
    }
}

impl Unlisted {
    /// Only a tenant that has nothing to lose is forgotten, so new names cannot wash out a debt. While
    /// there is none, newcomers share the template's own account.
    fn copy(&self, template: &Caller, name: &str, identity: &IdentityConfig, now: Instant) -> Caller {
        let known = || self.tenants.get(name).map(|tenant| caller(tenant.clone(), &template.terms));
        if let Some(caller) = known() {
            return caller;
        }
        let mut door = self.door.lock();
        let is_full = || self.tenants.len() >= identity.max_tenants.0 as usize;
        if is_full() && door.swept.is_none_or(|at| at + SWEEP_INTERVAL <= now) {
            door.swept = Some(now);
            self.tenants
                .retain(|_, tenant| Arc::strong_count(tenant) > 1 || !tenant.account.balance(now).is_untouched());
        }
        if !is_full() {
            self.tenants.entry(name.into()).or_insert_with(|| {
                let tenant = Tenant::new(Some(Name { own: name.into(), listed: DEFAULT.into() }), Arc::default());
                tenant.account.configure(&door.terms.limits, now);
                tenant
            });
        }
        known().unwrap_or_else(|| Caller { owner: Owner::tenant(name), ..template.clone() })
    }
}

fn caller(tenant: Arc<Tenant>, terms: &Arc<policy::TenantConfig>) -> Caller {
    let owner = Owner::tenant(tenant.name.as_ref().map_or("", |name| &name.own));
    Caller { tenant, terms: terms.clone(), priority: terms.priority, owner }
}

fn presented(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let bearer = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, key) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(key)
    });
    let keys = bearer.into_iter().chain(headers.get(headers::API_KEY).map(header::HeaderValue::as_bytes));
    keys.map(<[u8]>::trim_ascii).filter(|key| !key.is_empty())
}

/// A second value could be the caller's own, beside that of the proxy which vouches for it.
fn name<'a>(identity: &IdentityConfig, headers: &'a HeaderMap) -> Result<Option<&'a str>, Error> {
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
