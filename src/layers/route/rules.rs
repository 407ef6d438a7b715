//! Applies the policy's `routes` to one request.

use std::sync::Arc;

use crate::{
    call::{Request, error::Error, offload, response_owners::StoredResponse},
    policy::{NamedPool, RouteConditions, RouteConfig, Settings},
    protocol::{conversation, headers, headers::SessionName, provider},
    runtime::hash::{rendezvous_score, xxh3_64, xxh3_64_with_seed},
};

/// A pool and a model that a route may send the request to.
#[derive(Clone, Copy)]
pub struct Destination<'a> {
    pub pool: NamedPool<'a>,
    pub model: &'a str,
    weight: f64,
}

pub struct RouteMatcher<'a> {
    pub policy: &'a Settings,
    pub request: &'a Arc<Request>,
    /// The name in the request, and the model that it stands for.
    pub asked: &'a str,
    pub model: &'a str,
}

impl<'a> RouteMatcher<'a> {
    /// `None` if the request goes where it would without routes.
    pub async fn choose(&self, stored: Option<&StoredResponse>) -> Result<Option<Destination<'a>>, Error> {
        let routes = || self.policy.routes_for(self.model);
        // Stored state is in one place, whatever the conditions and the weights are by now.
        if let Some(stored) = stored {
            let has_it = |it: &Destination<'_>| *it.pool.0 == stored.pool && Some(it.model) == stored.model.as_deref();
            let found = routes().flat_map(|route| self.destinations(route)).find(has_it);
            if found.is_some() || stored.model.as_deref() == Some(self.model) {
                return Ok(found);
            }
        }
        let matching = routes().filter(|route| self.meets(&route.when));
        let mut arms =
            matching.map(|route| self.destinations(route).filter(|arm| arm.weight > 0.0).collect::<Vec<_>>());
        let Some(arms) = arms.find(|arms| !arms.is_empty()) else { return Ok(None) };
        let key = if arms.len() > 1 { conversation_key(self.request).await? } else { 0 };
        let score = |arm: &Destination<'_>| {
            rendezvous_score(key, xxh3_64_with_seed(arm.model.as_bytes(), xxh3_64(arm.pool.0.as_bytes())), arm.weight)
        };
        Ok(arms.into_iter().max_by(|a, b| score(a).total_cmp(&score(b))))
    }

    /// The arms of a route that this caller may use, and that can serve its request.
    fn destinations(&self, route: &'a RouteConfig) -> impl Iterator<Item = Destination<'a>> {
        let Request { caller, uri, scan, .. } = &**self.request;
        route.to.iter().filter_map(move |arm| {
            let (pool @ (name, config), model) = self.policy.destination(arm, self.model, &caller.settings)?;
            let is_allowed = caller.settings.may_follow_route((self.asked, self.model), name, model)
                && (config.trust_callers || scan.engine_control.is_none())
                && config.provider.as_ref().is_none_or(|provider| provider::serves(provider, uri.path()));
            is_allowed.then_some(Destination { pool, model, weight: arm.weight.0 })
        })
    }

    fn meets(&self, when: &RouteConditions) -> bool {
        let Request { caller, scan, headers, .. } = &**self.request;
        // Not the tenant's learned estimate, which differs from one gateway to the next.
        let tokens = scan.input_tokens(scan.size.estimated_tokens());
        let names = || caller.tenant.name.iter().flat_map(|name| [&name.actual, &name.listed]);
        when.min_input_tokens.is_none_or(|min| tokens >= f64::from(min.0))
            && when.max_input_tokens.is_none_or(|max| tokens <= f64::from(max.0))
            && when.tools.is_none_or(|tools| tools == scan.has_tools)
            && when.priorities.as_ref().is_none_or(|classes| classes.contains(&caller.priority))
            && when.tenants.as_ref().is_none_or(|tenants| tenants.iter().any(|it| names().any(|name| it.matches(name))))
            && when.headers.iter().all(|(name, patterns)| {
                let mut values =
                    headers.get_all(&name.0).iter().filter_map(|value| str::from_utf8(value.as_bytes()).ok());
                values.any(|value| patterns.iter().any(|pattern| pattern.matches(value)))
            })
    }
}

/// What a split goes by. It is the same for every turn of a conversation, on every gateway.
///
/// `prompt_cache_key` is not used, since many conversations may share one.
async fn conversation_key(request: &Arc<Request>) -> Result<u64, Error> {
    let name = headers::session(&request.headers).map(|(SessionName::Explicit(name) | SessionName::Agent(name))| name);
    if let Some(name) = name.or(request.scan.conversation.as_ref().map(String::as_bytes)) {
        return Ok(xxh3_64(name));
    }
    let (body, whole) = (request.body.clone(), request.scan.hash);
    Ok(offload::if_large(body.len(), move || conversation::first_message_hash(&body)).await?.unwrap_or(whole))
}
