//! `GET /v1/models`: every name that the gateway would route, as its engine describes it.
//!
//! The engines are asked each time, because the list may need the caller's own key.

use std::{
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::join_all;
use http::{HeaderValue, StatusCode, header};
use tokio::time::timeout;
use tower::Service;

use crate::{
    call::{Answer, Identified},
    dispatch::Pools,
    error::{Code, Error},
    net::{self, Network},
    policy::{self, Settings},
    reply::{Progress, Reply, ReplyBody},
    wire::{
        catalog::{Catalog, Entry},
        headers,
        route::Route,
    },
};

/// How many of a pool's backends are asked, in turn, before the pool is left out.
const MAX_ASKED: usize = 3;

#[derive(Clone)]
pub struct ListModels<S> {
    inner: S,
    lister: Arc<Lister>,
}

struct Lister {
    pools: Arc<Pools>,
    network: Arc<dyn Network>,
}

impl<S> ListModels<S> {
    pub fn new(inner: S, pools: Arc<Pools>, network: Arc<dyn Network>) -> Self {
        Self { inner, lister: Arc::new(Lister { pools, network }) }
    }
}

impl<S> Service<Identified> for ListModels<S>
where
    S: Service<Identified, Response = Reply, Error = Error, Future = Answer>,
{
    type Response = Reply;
    type Error = Error;
    type Future = Answer;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Identified) -> Answer {
        if request.inbound.route != Route::Models {
            return self.inner.call(request);
        }
        let (lister, policy, head) = (self.lister.clone(), request.policy, request.inbound.head);
        Box::pin(async move {
            let catalog = lister.union(&policy, head.headers.get(header::AUTHORIZATION)).await?;
            let json = match head.uri.path().strip_prefix("/v1/models/").filter(|id| !id.is_empty()) {
                None => serde_json::to_vec(&catalog),
                Some(id) => {
                    let id = percent_encoding::percent_decode_str(id).decode_utf8_lossy();
                    let missing =
                        || Error::new(Code::ModelNotFound, "there is no such model; GET /v1/models lists them");
                    serde_json::to_vec(catalog.find(&id).ok_or_else(missing)?)
                }
            };
            let mut reply = Reply::new(ReplyBody::whole(json.unwrap_or_default().into(), Progress::default()));
            reply.headers_mut().insert(header::CONTENT_TYPE, headers::JSON);
            Ok(reply)
        })
    }
}

impl Lister {
    async fn union(&self, policy: &Settings, credential: Option<&HeaderValue>) -> Result<Catalog, Error> {
        let lists = join_all(policy.pools.iter().map(|(name, pool)| self.ask(name, pool, credential))).await;
        if let Some(Err(error)) = lists.first().filter(|_| lists.iter().all(Result::is_err)) {
            return Err(error.clone());
        }
        let mut union = Catalog::default();
        for ((name, pool), list) in policy.pools.iter().zip(lists) {
            let Ok(list) = list else { continue };
            // An engine may answer to names that it does not list.
            let named = pool.models.iter().filter(|pattern| pattern.is_exact()).map(policy::Pattern::as_str);
            let listed = list.data.iter().map(|entry| entry.id.as_str());
            for id in listed.chain(named).chain(policy.aliases.keys().map(String::as_str)) {
                let model = policy.resolve(id);
                if policy.pool_for(model).is_some_and(|(owner, _)| owner == name) && union.find(id).is_none() {
                    let unlisted = || Entry::new(id, list.owner().unwrap_or("sluicegate"));
                    union.data.push(list.find(model).map_or_else(unlisted, |entry| entry.renamed(id)));
                }
            }
        }
        Ok(union)
    }

    async fn ask(&self, name: &str, pool: &policy::Pool, credential: Option<&HeaderValue>) -> Result<Catalog, Error> {
        let credential = pool.api_key.as_ref().map(|key| &key.0).or(credential);
        for backend in self.pools.get(name)?.usable().iter().take(MAX_ASKED) {
            let request = net::get(&backend.endpoint, "/v1/models", credential);
            let Ok(Ok(response)) =
                timeout(pool.health.timeout.0, net::fetch(&*self.network, &backend.endpoint, request)).await
            else {
                continue;
            };
            match response.status() {
                status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                    return Err(Error::from_engine(status, Some(response.into_body())));
                }
                StatusCode::OK | StatusCode::NOT_FOUND => {
                    return Ok(serde_json::from_slice(response.body()).unwrap_or_default());
                }
                _ => {}
            }
        }
        Err(Error::new(Code::NoBackend, format!("no backend of pool `{name}` gave its list of models")))
    }
}
