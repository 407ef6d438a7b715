//! Outgoing connections: the bottom of the stack, engines' health checks and metrics, discovery, and JWT issuers' keys.

mod detect;
pub mod discovery;
mod exchange;
mod health;
mod idle;
pub mod issuer;
mod kubeconfig;
pub mod monitor;
pub mod net;
mod outgoing;
mod scrape;
mod tunnel;
mod warmup;

use std::sync::Arc;

use http::StatusCode;

use self::{exchange::exchange, idle::ConnectionPool, net::Network};
use crate::{
    call::{
        Attempt, Handler,
        error::{Code, Error, Fault},
        reply::Reply,
    },
    protocol::{envelope, stream_options::UsageRequest},
};

/// Makes one attempt. It resolves at the reply's first event and not at its headers, so a failure
/// during prefill is an ordinary error, which can be retried.
#[derive(Clone)]
pub struct Upstream(Arc<ConnectionPool>);

impl Upstream {
    /// Its connections belong to the runtime that this is called on.
    pub fn new(network: Arc<dyn Network>) -> Self {
        Self(ConnectionPool::start(network))
    }
}

impl Handler<Attempt> for Upstream {
    async fn handle(&self, attempt: Attempt) -> Result<Reply, Error> {
        let Attempt { call, backend, .. } = &attempt;
        let (accepted, usage) = usage_request(&attempt);
        let error = match exchange(&self.0, &attempt, usage).await {
            Ok(reply) => {
                // Its engine may have been detected meanwhile.
                if accepted.is_none() && backend.accepted_usage().is_none() {
                    backend.set_accepted_usage(usage);
                }
                return Ok(reply);
            }
            Err(error) if may_be_our_doing(&error, accepted, usage) => {
                match Box::pin(exchange(&self.0, &attempt, UsageRequest::AsSent)).await {
                    Ok(reply) => {
                        backend.set_accepted_usage(UsageRequest::AsSent);
                        return Ok(reply);
                    }
                    Err(error) => error,
                }
            }
            Err(error) => error,
        };
        // A broken connection alone does not show that an engine has died. One that drops every request would
        // have them all retried outside the retry budget.
        if error.is_disconnect && Box::pin(net::is_dead(self.0.network(), backend, &call.target.pool)).await {
            return Err(error.blaming(Fault::Gone));
        }
        Err(if backend.credential.is_some() || backend.provider.is_some() { blame_credential(error) } else { error })
    }
}

/// What the backend is known to accept in `stream_options`, and what to ask of it.
fn usage_request(Attempt { call, backend, .. }: &Attempt) -> (Option<UsageRequest>, UsageRequest) {
    let needs_running_count = call.keeps_text || call.target.hints.continues.is_some();
    let Some(options) =
        call.target.stream_options(call).filter(|options| needs_running_count || !options.includes_usage)
    else {
        return (Some(UsageRequest::AsSent), UsageRequest::AsSent);
    };
    let accepted = backend.accepted_usage();
    match accepted {
        Some(UsageRequest::Running) if needs_running_count => (accepted, UsageRequest::Running),
        Some(UsageRequest::AsSent) => (accepted, UsageRequest::AsSent),
        _ if options.includes_usage => (Some(UsageRequest::AsSent), UsageRequest::AsSent),
        _ => (accepted, UsageRequest::Final),
    }
}

/// Whether the engine may have refused the request only for what the gateway added to it.
fn may_be_our_doing(error: &Error, accepted: Option<UsageRequest>, usage: UsageRequest) -> bool {
    let names_addition = || {
        let body = String::from_utf8_lossy(error.engine_body.as_deref().unwrap_or_default());
        ["stream_options", "include_usage", "continuous_usage_stats"].iter().any(|name| body.contains(name))
    };
    let is_refusal = matches!(error.status, StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY);
    usage != UsageRequest::AsSent && (is_refusal && accepted.is_none() || names_addition())
}

/// An engine that was sent the pool's key and refuses it is misconfigured, and the caller can do nothing about that.
fn blame_credential(error: Error) -> Error {
    // A gateway behind this one refuses a model for the caller's tenant.
    let is_callers = || {
        error
            .engine_body
            .as_deref()
            .and_then(envelope::error_code)
            .is_some_and(|code| code == Code::ModelNotAllowed.name())
    };
    match error.engine_status {
        // Passed on, a 401 would say that the caller's own key is wrong.
        Some(StatusCode::UNAUTHORIZED) => {
            Error::new(Code::BackendFailed, "the backend refuses the pool's `api_key`, or a provider's `headers`")
                .blaming(Fault::Credential)
        }
        Some(StatusCode::FORBIDDEN) if !is_callers() => error.blaming(Fault::Credential),
        _ => error,
    }
}
