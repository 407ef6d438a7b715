//! `GET /v1/models`: every name that the gateway would route for this caller, as its engine describes it.
//!
//! The list says what may be asked for, so it has the models of backends that are down too. One backend of each pool is asked
//! each time all the same, because the list may need the caller's own key.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::{HeaderMap, StatusCode, header};
use tokio::time::timeout;

use crate::{
    balance::Pools,
    call::{
        Authenticated, Handler, RoutingHints,
        backend::Backend,
        error::{Code, Error},
        reply::{Progress, Reply, ReplyBody},
    },
    layers::Middleware,
    policy,
    policy::Settings,
    protocol::{
        headers,
        model_list::{ModelEntry, ModelList},
        route::Route,
    },
    upstream::{net, net::Network},
};

/// How many of a pool's backends are asked in turn, until one answers.
const MAX_BACKENDS_ASKED: usize = 3;
/// How many more are asked at once, of those whose lists the gateway cannot read without the caller's key.
const MAX_UNKNOWN_BACKENDS_ASKED: usize = 32;

#[derive(Clone)]
pub struct ListModels {
    pub policy: Arc<Settings>,
    pub pools: Arc<Pools>,
    pub network: Arc<dyn Network>,
}

impl Middleware<Authenticated> for ListModels {
    async fn call(&self, request: Authenticated, next: &impl Handler<Authenticated>) -> Result<Reply, Error> {
        if request.inbound.route == Route::Models {
            Box::pin(self.list(request)).await
        } else {
            next.handle(request).await
        }
    }
}

impl ListModels {
    async fn list(&self, Authenticated { inbound, caller }: Authenticated) -> Result<Reply, Error> {
        let head = inbound.head;
        let id = head.uri.path().strip_prefix("/v1/models/").filter(|id| !id.is_empty());
        let id = id.map(|id| percent_encoding::percent_decode_str(id).decode_utf8_lossy());
        let catalog = self.union(&caller.settings, id.as_deref(), &head.headers).await?;
        let is_anthropic = head.headers.contains_key(headers::ANTHROPIC_VERSION);
        let json = match id {
            None if is_anthropic => serde_json::to_vec(&catalog.with_anthropic_members()),
            None => serde_json::to_vec(&catalog),
            Some(id) => {
                let missing = || Error::new(Code::ModelNotFound, "there is no such model; GET /v1/models lists them");
                let entry = catalog.find(&id).ok_or_else(missing)?;
                if is_anthropic {
                    serde_json::to_vec(&entry.with_anthropic_members())
                } else {
                    serde_json::to_vec(entry)
                }
            }
        };
        let mut reply = Reply::new(ReplyBody::whole(json.unwrap_or_default().into(), Progress::default()));
        reply.headers_mut().insert(header::CONTENT_TYPE, headers::JSON);
        Ok(reply)
    }

    /// With `only`, just the pool that would serve that name is asked.
    async fn union(
        &self,
        tenant: &policy::TenantConfig,
        only: Option<&str>,
        sent: &HeaderMap,
    ) -> Result<ModelList, Error> {
        let policy = &self.policy;
        let owner = only.map(|id| policy.pool_for(policy.resolve(id), tenant).map(|(name, _)| name));
        let pools = || {
            policy
                .pools
                .iter()
                .filter(|(name, _)| tenant.may_use_pool(name) && owner.is_none_or(|owner| owner == Some(name)))
        };
        let lists = join_all(pools().map(|(name, pool)| self.pool_list(name, pool, sent))).await;
        let mut union = ModelList::default();
        for ((name, pool), list) in pools().zip(&lists) {
            let unknown = ModelList::default();
            let list = match list {
                Ok(list) => list,
                Err(error) if error.code == Code::NoBackend => &unknown,
                Err(_) => continue,
            };
            // An engine may answer to names that it does not list.
            let named = pool.models.iter().filter(|pattern| pattern.is_exact()).map(policy::Pattern::as_str);
            let listed = list.data.iter().map(|entry| entry.id.as_str());
            // A pattern is no model, but a name that it matches may be asked about.
            let aliases = policy.aliases.keys().map(String::as_str).filter(|alias| !alias.contains('*'));
            for id in listed.chain(named).chain(aliases).chain(only.filter(|id| policy.resolve(id) != *id)) {
                let model = policy.resolve(id);
                let is_here = policy.pool_for(model, tenant).is_some_and(|(owner, _)| owner == name);
                if is_here && tenant.may_use_model(id, model) && union.find(id).is_none() {
                    let unlisted = || ModelEntry::new(id, list.owner().unwrap_or("sluicegate"));
                    union.data.push(list.find(model).map_or_else(unlisted, |entry| entry.renamed(id)));
                }
            }
        }
        let exact = policy.routes.iter().flat_map(|route| &route.model).filter(|pattern| pattern.is_exact());
        let aliases = policy.aliases.keys().map(String::as_str).filter(|alias| !alias.contains('*'));
        for id in exact.map(policy::Pattern::as_str).chain(aliases).chain(only) {
            let model = policy.resolve(id);
            let arms = policy
                .routes_for(model)
                .flat_map(|route| &route.to)
                .filter_map(|arm| policy.destination(arm, model, tenant));
            if union.find(id).is_none()
                && arms.into_iter().any(|((pool, _), to)| tenant.may_follow_route((id, model), pool, to))
            {
                union.data.push(ModelEntry::new(id, "sluicegate"));
            }
        }
        match lists.first() {
            Some(Err(error)) if union.data.is_empty() && lists.iter().all(Result::is_err) => Err(error.clone()),
            _ => Ok(union),
        }
    }

    /// What a pool's backends list now, and what they listed when they were last checked.
    async fn pool_list(&self, name: &str, pool: &policy::PoolConfig, sent: &HeaderMap) -> Result<ModelList, Error> {
        // A provider lists all that its account may use, and the pool's `models` says what is served.
        if pool.provider.is_some() {
            return Ok(ModelList::default());
        }
        let backends = self.pools.get(name)?;
        let mut up = backends.up_for(&RoutingHints::default()).into_iter();
        let mut live = None;
        for backend in up.by_ref().take(MAX_BACKENDS_ASKED) {
            live = self.fetch_list(&backend, pool, sent).await?;
            if live.is_some() {
                break;
            }
        }
        let unknown: Vec<_> =
            up.filter(|backend| backend.models.lock().is_empty()).take(MAX_UNKNOWN_BACKENDS_ASKED).collect();
        let others = join_all(unknown.iter().map(|backend| self.fetch_list(backend, pool, sent))).await;

        let has_answered = live.is_some();
        let mut list = live.unwrap_or_default();
        list.data.extend(others.into_iter().flatten().flatten().flat_map(|other| other.data));
        list.data.extend(backends.backends().iter().flat_map(|backend| backend.models.lock().clone()));
        let mut seen = HashSet::new();
        list.data.retain(|entry| seen.insert(entry.id.clone()));
        if has_answered || !list.data.is_empty() {
            return Ok(list);
        }
        Err(Error::new(Code::NoBackend, format!("no backend of pool `{name}` gave its list of models"))
            .retry_in(Duration::from_secs(1)))
    }

    /// `None` if the backend gives no answer. It is an error if it refuses the caller's key.
    async fn fetch_list(
        &self,
        backend: &Backend,
        pool: &policy::PoolConfig,
        sent: &HeaderMap,
    ) -> Result<Option<ModelList>, Error> {
        let mut request =
            net::get(&backend.endpoint, "/v1/models", backend.credential.as_ref().or(sent.get(header::AUTHORIZATION)));
        request.headers_mut().extend(sent.get_all(header::VIA).iter().map(|hop| (header::VIA, hop.clone())));
        let response = net::fetch(&*self.network, &backend.endpoint, backend.tls.as_ref(), request);
        let Ok(Ok(response)) = timeout(pool.health.timeout.0, response).await else { return Ok(None) };
        match response.status() {
            status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) if backend.credential.is_none() => {
                Err(Error::from_engine(status, Some(response.into_body())))
            }
            StatusCode::OK | StatusCode::NOT_FOUND => {
                Ok(Some(serde_json::from_slice(response.body()).unwrap_or_default()))
            }
            _ => Ok(None),
        }
    }
}
