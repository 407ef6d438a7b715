//! Where a request is sent, and how it is changed on the way.

use std::sync::Arc;

use bytes::Bytes;
use http::Uri;

use super::{
    Request,
    backend::{BackendId, ModelId},
    response_owners::StoredResponse,
};
use crate::{
    policy,
    protocol::{
        edit::Edit,
        headers,
        headers::SessionName,
        prefix::PromptPrefix,
        query, request,
        route::{REALTIME, Route},
        stream_options::StreamOptionsField,
    },
    runtime::hash::xxh3_64_with_seed,
};

/// The pool and model that are to serve a request. Sending the request elsewhere takes only another target.
#[derive(Clone)]
pub struct Target {
    pub pool_name: Arc<str>,
    pub pool: Arc<policy::PoolConfig>,
    /// The model's real name, with any alias resolved.
    pub model: Option<Arc<str>>,
    /// Replaces the request's URI, on the route that names its model in the query.
    pub uri: Option<Box<Uri>>,
    /// What is changed in the body on its way upstream.
    pub edits: Vec<Edit>,
    /// Replaces the request's body: to continue a broken stream, or for one leg of a handoff.
    pub body: Option<Arc<ReplacementBody>>,
    pub hints: Arc<RoutingHints>,
}

pub struct ReplacementBody {
    pub bytes: Bytes,
    stream_options: Option<StreamOptionsField>,
}

/// What a pool's scheduler uses to pick a backend.
#[derive(Debug, Clone, Default)]
pub struct RoutingHints {
    pub prefix: PromptPrefix,
    pub model: ModelId,
    /// The hash of the name that the caller gave its conversation.
    pub session: Option<u64>,
    /// The same for a coding agent's run. It chooses the home, but unlike `session` does not outrank the prefix index.
    pub agent_session: Option<u64>,
    /// The only backend that can serve the request, because it holds the stored response that this one follows.
    pub pinned_backend: Option<BackendId>,
    /// The rank there that has that response cached.
    pub pinned_rank: Option<u32>,
    /// The request continues a broken stream on this route, which not every engine can do.
    pub continues: Option<Route>,
}

impl Target {
    pub fn new(
        request: &Request,
        (pool_name, pool): (&Arc<str>, &Arc<policy::PoolConfig>),
        model: Option<Arc<str>>,
        stored: Option<&StoredResponse>,
    ) -> Self {
        let (scan, name, salt) = (&request.scan, model.as_deref(), cache_salt(request, pool));
        let edits = [
            scan.model
                .as_ref()
                .zip(name)
                .filter(|(sent, name)| sent.name != *name)
                .map(|(sent, name)| sent.renamed(name)),
            scan.salt.as_ref().zip(salt.as_deref()).map(|(sent, salt)| sent.replaced(salt)),
        ];
        let removals = scan.control_removals.iter().filter(|_| !pool.trust_callers);
        let uri =
            name.filter(|_| request.uri.path() == REALTIME).and_then(|name| query::with_model(&request.uri, name));
        Self {
            pool_name: pool_name.clone(),
            pool: pool.clone(),
            uri: uri.map(Box::new),
            edits: edits.into_iter().flatten().chain(removals.cloned()).collect(),
            body: None,
            hints: Arc::new(RoutingHints::new(request, name, salt.as_deref(), stored)),
            model,
        }
    }

    /// The model that is priced and limited. A request that names none gets the pool's, if that has only one.
    pub fn billed_model(&self) -> Arc<str> {
        self.model.clone().unwrap_or_else(|| match &self.pool.models[..] {
            [only] if only.is_exact() => only.as_str().into(),
            _ => Arc::default(),
        })
    }

    /// The same target, with `body` in place of the request's own. It must have the target's edits already.
    pub fn with_body(&self, request: &Request, body: Bytes) -> Self {
        let scan = request.scan.stream_options.as_ref().and_then(|_| request::scan(request.route, "", &body).ok());
        let body = ReplacementBody { stream_options: scan.and_then(|scan| scan.stream_options), bytes: body };
        Self { edits: Vec::new(), body: Some(Arc::new(body)), ..self.clone() }
    }

    /// The same target, with a `body` that continues a broken stream.
    pub fn continuing(&self, request: &Request, body: Vec<u8>) -> Self {
        let hints = Arc::new(RoutingHints { continues: Some(request.route), ..(*self.hints).clone() });
        Self { hints, ..self.with_body(request, body.into()) }
    }

    /// The `stream_options` of the body that is sent.
    pub fn stream_options<'a>(&'a self, request: &'a Request) -> Option<&'a StreamOptionsField> {
        self.body.as_ref().map_or(&request.scan.stream_options, |body| &body.stream_options).as_ref()
    }
}

impl RoutingHints {
    /// An engine shares no prefix cache between models or salts, so both seed the hashes.
    fn new(request: &Request, model: Option<&str>, salt: Option<&str>, stored: Option<&StoredResponse>) -> Self {
        let scan = &request.scan;
        let model = scan.adapters.first().map(String::as_str).or(model).map(ModelId::of).unwrap_or_default();
        let salt = salt.or_else(|| scan.salt.as_ref()?.given.as_deref()).filter(|salt| *salt != "null");
        let seed = salt.map_or(model.0, |salt| xxh3_64_with_seed(salt.as_bytes(), model.0));
        let in_body = [&scan.prompt_cache_key, &scan.conversation].into_iter().flatten().find(|key| !key.is_empty());
        let (session, agent_session) = match headers::session(&request.headers) {
            Some(SessionName::Explicit(name)) => (Some(name), None),
            Some(SessionName::Agent(name)) => (None, Some(name)),
            None => (in_body.map(String::as_bytes), None),
        };
        Self {
            session: session.map(|name| xxh3_64_with_seed(name, seed)),
            agent_session: agent_session.map(|name| xxh3_64_with_seed(name, seed)),
            // The input of a request that follows stored state is not the beginning of the prompt.
            prefix: if scan.is_follow_up() { PromptPrefix::default() } else { scan.prefix.clone().chained(seed) },
            model,
            pinned_backend: stored.map(|stored| stored.backend),
            pinned_rank: stored.and_then(|stored| stored.rank),
            continues: None,
        }
    }
}

/// The `cache_salt` to send in a pool that isolates tenants. The caller's own salt is mixed in, so it can divide the
/// caller's share of the cache further but cannot reach another's.
fn cache_salt(request: &Request, pool: &policy::PoolConfig) -> Option<String> {
    let (isolation, given) = (pool.isolate_tenants.as_ref()?, &request.scan.salt.as_ref()?.given);
    let given = given.as_deref().filter(|given| *given != "null").unwrap_or_default();
    Some(isolation.secret.derive(&[&request.caller.owner.0, given.as_bytes()]))
}
