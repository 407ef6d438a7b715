//! What the layers pass to each other: a request at each stage on its way down the stack, and the reply or error on
//! its way back.
//!
//! ```text
//! HttpRequest -> Inbound -> Authenticated -> Decoded -> Call -> Attempt
//!   (observe)     (auth)      (decode)       (route)  (dispatch)
//! ```

mod attempts;
pub mod backend;
pub mod buffers;
pub mod drain;
pub mod error;
mod handler;
pub mod job;
pub mod offload;
pub mod reply;
mod request;
pub mod response_owners;
mod served;
pub mod single_flight;
mod target;
pub mod tenant;
pub mod timeline;
mod upload;
pub mod usage;

use std::{ops::Deref, sync::Arc};

use http::{HeaderValue, request::Parts};

pub use self::{
    attempts::{Attempts, FailedAttempt, SentAttempt},
    handler::{Handler, ReplyFuture},
    request::Request,
    served::Served,
    target::{RoutingHints, Target},
    upload::{HttpRequest, Peer, RequestBody, Upload, UploadPace},
};
use self::{
    backend::Backend,
    reply::Deadline,
    tenant::{Caller, TokenEstimate},
    timeline::{Purpose, Timeline},
};
use crate::protocol::{edit::EditedBody, route::Route, stream_options::UsageRequest};

/// A request whose head has arrived, and whose body has not been read.
pub struct Inbound {
    pub head: Parts,
    pub body: RequestBody,
    pub route: Route,
    pub timeline: Timeline,
}

/// A request whose caller is known.
pub struct Authenticated {
    pub inbound: Box<Inbound>,
    pub caller: Caller,
}

/// A request whose body has been read and parsed. From here on, nothing needs a connection to the caller.
pub struct Decoded {
    pub request: Arc<Request>,
    pub timeline: Timeline,
}

/// A request with the pool and model that are to serve it. It is cheap to clone, and dereferences to its [`Request`].
#[derive(Clone)]
pub struct Call {
    pub request: Arc<Request>,
    pub target: Arc<Target>,
    pub deadline: Deadline,
    /// The tokens that it is expected to use. Zero above the budget layer.
    pub estimate: TokenEstimate,
    pub attempts: Attempts,
    pub purpose: Purpose,
    /// Whether to keep the text of a streamed answer, so that it can be resumed.
    pub keeps_text: bool,
    pub timeline: Timeline,
}

impl Call {
    /// The body to send upstream: the caller's, with the target's edits and with `usage` asked for.
    pub fn outgoing_body(&self, usage: UsageRequest) -> EditedBody {
        let body = self.target.body.as_ref().map_or(&self.body, |replacement| &replacement.bytes);
        let usage = self.target.stream_options(self).and_then(|options| options.edit(body, usage));
        EditedBody::new(body, self.target.edits.iter().cloned().chain(usage))
    }
}

impl Deref for Call {
    type Target = Request;

    fn deref(&self) -> &Request {
        &self.request
    }
}

/// A call that holds a slot on a backend.
#[derive(Clone)]
pub struct Attempt {
    pub call: Call,
    /// Where to send it, and with which credential and TLS identity.
    pub backend: Arc<Backend>,
    /// The data-parallel rank to ask for. Without one, the engine chooses.
    pub rank: Option<u32>,
    /// The header that makes the engine's spans children of this attempt's. `None` if tracing is off.
    pub traceparent: Option<HeaderValue>,
    /// Set if another engine prefills the prompt.
    pub remote_prefill: Option<RemotePrefill>,
}

/// What a decoder's reply is read with, after a handoff.
#[derive(Debug, Clone, Copy)]
pub struct RemotePrefill {
    /// What the prefill engine had cached, if the decoder cannot be relied on to report that.
    pub cached_tokens: Option<u64>,
}
