//! A request at each stage of its way down the stack.

mod attempts;
pub mod backend;
pub mod buffers;
pub mod drain;
pub mod error;
pub mod offload;
pub mod reply;
pub mod response_owners;
pub mod tenant;
pub mod timeline;

use std::{ops::Deref, sync::Arc};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, Method, Uri, request::Parts};
use hyper::upgrade::OnUpgrade;
use tokio::time::Instant;

pub use self::attempts::{Attempts, FailedAttempt, SentAttempt};
use self::{
    backend::{Backend, BackendId, ModelId},
    buffers::BufferBudget,
    error::Error,
    reply::{Deadline, Reply},
    tenant::{Caller, Owner, TokenEstimate},
    timeline::{Purpose, Timeline},
};
use crate::{
    policy,
    policy::Settings,
    protocol::{
        edit::{Edit, EditedBody},
        headers,
        prefix::PromptPrefix,
        query,
        request::ScannedRequest,
        route::{REALTIME, Route},
    },
    server::connection::state::RequestBody,
};

/// What every layer below `Respond` returns.
pub type Answer = BoxFuture<'static, Result<Reply, Error>>;

/// A request whose head has arrived.
pub struct Inbound {
    pub head: Parts,
    pub upload: RequestBody,
    pub route: Route,
    pub timeline: Timeline,
}

/// A request with its caller, and the policy that governs it to its end.
pub struct Identified {
    pub inbound: Inbound,
    pub policy: Arc<Settings>,
    pub caller: Caller,
}

/// A request that has been read and understood. It is cheap to clone, once for each attempt.
#[derive(Clone)]
pub struct Call {
    pub request: Arc<Request>,
    /// Zero until its tokens have been reserved.
    pub estimate: TokenEstimate,
    pub attempts: Attempts,
    pub purpose: Purpose,
    pub timeline: Timeline,
}

impl Deref for Call {
    type Target = Request;

    fn deref(&self) -> &Request {
        &self.request
    }
}

/// All that is the same on every attempt.
#[derive(Clone)]
pub struct Request {
    pub caller: Caller,
    pub route: Route,
    pub method: Method,
    pub uri: Uri,
    /// Less those of the last hop.
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The caller's end of a WebSocket, once that is accepted.
    pub upgrade: Option<OnUpgrade>,
    pub scan: ScannedRequest,
    /// The real name of its model.
    pub model: Option<String>,
    /// What is changed in the body on its way upstream.
    pub edits: Vec<Edit>,
    pub hints: Arc<RoutingHints>,
    pub pool_name: Arc<str>,
    pub pool: Arc<policy::PoolConfig>,
    /// When its first byte arrived.
    pub started: Instant,
    pub deadline: Deadline,
    /// The caller is another gateway, which will do its own retrying.
    pub chained: bool,
    pub allowance: BufferBudget,
}

impl Request {
    /// Makes the edits that its model and its pool's [`salt`] call for.
    pub fn aim(&mut self, salt: Option<&str>) {
        let rename = self.scan.model.as_ref().zip(self.model.as_deref()).filter(|(named, model)| named.name != *model);
        let resalt = self.scan.salt.as_ref().zip(salt).map(|(place, salt)| place.replaced(salt));
        let edits = [rename.map(|(named, model)| named.renamed(model)), resalt, self.scan.include_usage.clone()];
        if let Some(model) = self.model.as_deref().filter(|_| self.uri.path() == REALTIME) {
            self.uri = query::with_model(&self.uri, model).unwrap_or_else(|| self.uri.clone());
        }
        self.edits = edits.into_iter().flatten().collect();
    }

    /// Readies it to be kept. Its head, and its body if that is small, are slices of a connection's buffer, and would pin all of it.
    pub fn detach(&mut self) {
        const SMALL: usize = 4 << 10;
        self.headers = headers::deep_copy(&self.headers);
        self.uri = self.uri.to_string().parse().unwrap_or_else(|_| self.uri.clone());
        if self.body.len() <= SMALL {
            let mut charge = self.allowance.reservation();
            charge.grow(self.body.len());
            self.body = charge.attach(Bytes::copy_from_slice(&self.body));
        }
    }

    pub fn outgoing_body(&self) -> EditedBody {
        EditedBody::new(&self.body, self.edits.iter().cloned())
    }
}

/// The `cache_salt` to send in place of the caller's own, which can only divide its cache further.
pub fn salt(pool: &policy::PoolConfig, owner: Owner, scan: &ScannedRequest) -> Option<String> {
    let (isolation, given) = (pool.isolate_tenants.as_ref()?, &scan.salt.as_ref()?.given);
    let given = given.as_deref().filter(|given| *given != "null").unwrap_or_default();
    Some(isolation.secret.derive(&[&owner.0, given.as_bytes()]))
}

/// What says where a request is best sent.
#[derive(Debug, Clone, Default)]
pub struct RoutingHints {
    pub prefix: PromptPrefix,
    pub model: ModelId,
    /// The hash of the name that the caller gave its conversation.
    pub session: Option<u64>,
    /// The only backend that can serve it, since it holds the response that this one follows.
    pub pinned_backend: Option<BackendId>,
    /// It continues an answer on this route, which not every engine can.
    pub continues: Option<Route>,
}

/// A call with a slot on a backend.
pub struct Attempt {
    pub call: Call,
    pub backend: Arc<Backend>,
}
