//! Chooses the pool and the model that serve a request, and checks that its tenant may use them.
//!
//! Choosing a backend within the pool is the job of `dispatch`.

mod rules;

use std::sync::Arc;

use http::HeaderValue;
use tokio::time::Instant;

use self::rules::RouteMatcher;
use crate::{
    call::{
        Attempts, Call, Decoded, Handler, Request, Target,
        error::{Code, Error},
        reply::{Deadline, ReadTimeout, Reply},
        response_owners::ResponseOwners,
        tenant::TokenEstimate,
        timeline::{Purpose, RequestSummary},
    },
    layers::Middleware,
    policy::{self, NamedPool, Settings},
    protocol::{
        headers, provider, query,
        route::{REALTIME, Route},
    },
};

#[derive(Clone)]
pub struct Router {
    pub policy: Arc<Settings>,
    pub owners: Arc<ResponseOwners>,
}

impl Middleware<Decoded, Call> for Router {
    async fn call(&self, decoded: Decoded, next: &impl Handler) -> Result<Reply, Error> {
        let (target, is_routed) = self.target(&decoded.request).await?;
        let routed_model =
            target.model.as_deref().filter(|_| is_routed).and_then(|model| HeaderValue::from_str(model).ok());
        let call = begin_call(decoded, Arc::new(target));
        let timeout = ReadTimeout { idle: call.target.pool.timeouts.idle.0, deadline: call.deadline.at };
        let mut reply = next.handle(call).await?;
        reply.body_mut().set_read_timeout(timeout);
        if let Some(model) = routed_model {
            reply.headers_mut().entry(headers::MODEL).or_insert(model);
        }
        Ok(reply)
    }
}

fn begin_call(Decoded { request, timeline }: Decoded, target: Arc<Target>) -> Call {
    let (pool, scan) = (&target.pool, &request.scan);
    let total = pool.timeouts.total.0;
    let allowed = request.timeout.map_or(total, |timeout| timeout.min(total));
    let asked = RequestSummary {
        pool: target.pool_name.clone(),
        model: target.model.clone(),
        stream: scan.stream,
        max_tokens: scan.max_tokens,
        temperature: scan.temperature,
        hints: target.hints.clone(),
        slo: request.caller.settings.slo.or(pool.slo),
    };
    timeline.routed(asked, Instant::now());
    Call {
        deadline: Deadline { at: request.started + allowed, by_caller: allowed < total },
        estimate: TokenEstimate::default(),
        attempts: Attempts::new(request.max_attempts.unwrap_or(u32::MAX).min(pool.retry.attempts.0)),
        purpose: Purpose::First,
        keeps_text: false,
        request,
        target,
        timeline,
    }
}

impl Router {
    /// Also returns whether a route chose it.
    async fn target(&self, request: &Arc<Request>) -> Result<(Target, bool), Error> {
        let Request { caller, uri, scan, .. } = &**request;
        let is_realtime = uri.path() == REALTIME;
        let in_query = if is_realtime { query::model(uri).map_err(invalid)? } else { None };
        let named =
            if is_realtime { in_query.as_deref() } else { scan.model.as_ref().map(|model| model.name.as_str()) };
        let model = named.map(|name| self.policy.resolve(name));

        // A request about a stored response need not name a model: it goes to the pool that has the response.
        let stored = self.owners.find(caller, uri.path(), scan)?;
        let storing_pool = stored.as_ref().and_then(|stored| self.policy.pools.get_key_value(&stored.pool));
        let routed = match named.zip(model).filter(|_| !self.policy.routes.is_empty()) {
            Some((asked, model)) => {
                let matcher = RouteMatcher { policy: &self.policy, request, asked, model };
                Box::pin(matcher.choose(stored.as_ref())).await?
            }
            None => None,
        };
        let ((pool_name, pool), model) = if let Some(routed) = routed {
            (routed.pool, Some(routed.model))
        } else {
            let pool = match storing_pool.filter(|(name, _)| model.is_none() && caller.settings.may_use_pool(name)) {
                Some(pool) => pool,
                None => self.pool_for(&caller.settings, request.route, model)?,
            };
            authorize(&caller.settings, pool.0, named.zip(model), request.body.is_empty() && !is_realtime)?;
            (pool, model)
        };
        if pool.provider.as_ref().is_some_and(|provider| !provider::serves(provider, uri.path())) {
            return Err(invalid(format!(
                "the provider of pool `{pool_name}` does not serve this API (`provider.apis`)"
            )));
        }
        for adapter in scan.adapters.iter().map(String::as_str).chain(scan.picks_adapters_by_id.then_some("lora")) {
            authorize(&caller.settings, pool_name, Some((adapter, adapter)), false)?;
        }
        if let Some(control) = scan.engine_control.as_ref().filter(|_| !pool.trust_callers) {
            return Err(invalid(format!(
                "`{control}` controls the engine itself, and needs a pool with `trust_callers`"
            )));
        }
        let stored = stored.filter(|stored| stored.pool == *pool_name);
        Ok((Target::new(request, (pool_name, pool), model.map(Arc::from), stored.as_ref()), routed.is_some()))
    }

    fn pool_for(
        &self,
        tenant: &policy::TenantConfig,
        route: Route,
        model: Option<&str>,
    ) -> Result<NamedPool<'_>, Error> {
        let Some(model) = model else {
            // A relayed request may have no way to name a model.
            let mut allowed = self.policy.pools.iter().filter(|(name, _)| tenant.may_use_pool(name));
            let first = allowed.next().filter(|_| allowed.next().is_none() || !route.is_parsed());
            let catch_all = self.policy.pool_for("", tenant).filter(|(name, _)| tenant.may_use_pool(name));
            return catch_all
                .or(first)
                .ok_or_else(|| invalid("the request needs a `model`; GET /v1/models lists them".to_owned()));
        };
        self.policy.pool_for(model, tenant).ok_or_else(|| {
            let message = if self.policy.routes_for(model).next().is_some() {
                format!("no route for the model `{model}` takes this request from this caller, and no pool serves it")
            } else {
                format!("no pool serves the model `{model}`; GET /v1/models lists those that are served")
            };
            Error::new(Code::ModelNotFound, message)
        })
    }
}

/// `model` is the name that was asked for, and the real name that it stands for.
fn authorize(
    tenant: &policy::TenantConfig,
    pool: &str,
    model: Option<(&str, &str)>,
    is_bodiless: bool,
) -> Result<(), Error> {
    let message = match model {
        Some((asked, model)) if !tenant.may_use_model(asked, model) || !tenant.may_use_pool(pool) => {
            format!("this tenant may not use the model `{asked}`; GET /v1/models lists those that it may")
        }
        // The engine would answer with a model of its own choosing.
        None if tenant.models.is_some() && !is_bodiless => {
            "this tenant may use only some models, so the request must name one; GET /v1/models lists them".to_owned()
        }
        _ => return Ok(()),
    };
    Err(Error::new(Code::ModelNotAllowed, message))
}

fn invalid(message: String) -> Error {
    Error::new(Code::InvalidRequest, message)
}
