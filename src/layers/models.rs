//! `GET /v1/models`: every name that the gateway would route for this caller, as its engine describes it.
//!
//! The engines are asked each time, because the list may need the caller's own key.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::{HeaderValue, StatusCode, header};
use tokio::time::timeout;

use crate::{
    balance::Pools,
    call::{
        Authenticated, Handler,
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

/// How many of a pool's backends are asked, in turn, before the pool is left out.
const MAX_BACKENDS_ASKED: usize = 3;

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
        let catalog = self.union(&caller.settings, id.as_deref(), head.headers.get(header::AUTHORIZATION)).await?;
        let json = match id {
            None => serde_json::to_vec(&catalog),
            Some(id) => {
                let missing = || Error::new(Code::ModelNotFound, "there is no such model; GET /v1/models lists them");
                serde_json::to_vec(catalog.find(&id).ok_or_else(missing)?)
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
        credential: Option<&HeaderValue>,
    ) -> Result<ModelList, Error> {
        let policy = &self.policy;
        let owner = only.map(|id| policy.pool_for(policy.resolve(id), tenant).map(|(name, _)| name));
        let pools = || {
            policy
                .pools
                .iter()
                .filter(|(name, _)| tenant.may_use_pool(name) && owner.is_none_or(|owner| owner == Some(name)))
        };
        let lists = join_all(pools().map(|(name, pool)| self.fetch_list(name, pool, credential))).await;
        if let Some(Err(error)) = lists.first().filter(|_| lists.iter().all(Result::is_err)) {
            return Err(error.clone());
        }
        let mut union = ModelList::default();
        for ((name, pool), list) in pools().zip(lists) {
            let Ok(list) = list else { continue };
            // An engine may answer to names that it does not list.
            let named = pool.models.iter().filter(|pattern| pattern.is_exact()).map(policy::Pattern::as_str);
            let listed = list.data.iter().map(|entry| entry.id.as_str());
            for id in listed.chain(named).chain(policy.aliases.keys().map(String::as_str)) {
                let model = policy.resolve(id);
                let is_here = policy.pool_for(model, tenant).is_some_and(|(owner, _)| owner == name);
                if is_here && tenant.may_use_model(id, model) && union.find(id).is_none() {
                    let unlisted = || ModelEntry::new(id, list.owner().unwrap_or("sluicegate"));
                    union.data.push(list.find(model).map_or_else(unlisted, |entry| entry.renamed(id)));
                }
            }
        }
        Ok(union)
    }

    async fn fetch_list(
        &self,
        name: &str,
        pool: &policy::PoolConfig,
        credential: Option<&HeaderValue>,
    ) -> Result<ModelList, Error> {
        let backends = self.pools.get(name)?.usable();
        for backend in backends.iter().take(MAX_BACKENDS_ASKED) {
            let request = net::get(&backend.endpoint, "/v1/models", backend.credential.as_ref().or(credential));
            let Ok(Ok(response)) = timeout(
                pool.health.timeout.0,
                net::fetch(&*self.network, &backend.endpoint, backend.tls.as_ref(), request),
            )
            .await
            else {
                continue;
            };
            match response.status() {
                status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                    return Err(Error::from_engine(status, Some(response.into_body())));
                }
                StatusCode::OK | StatusCode::NOT_FOUND => {
                    let mut catalog: ModelList = serde_json::from_slice(response.body()).unwrap_or_default();
                    catalog.data.extend(backends.iter().flat_map(|backend| backend.adapters.lock().clone()));
                    return Ok(catalog);
                }
                _ => {}
            }
        }
        Err(Error::new(Code::NoBackend, format!("no backend of pool `{name}` gave its list of models"))
            .retry_in(Duration::from_secs(1)))
    }
}
