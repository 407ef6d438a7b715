//! Why a request failed, and whose fault it was. The fault decides retries and breakers.

mod response;

use std::{borrow::Cow, fmt, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, StatusCode};

use crate::{
    call::Served,
    protocol::engine::{EngineErrorClass, classify_error},
};

/// The stable name of a failure, as callers see it in `error.code`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Code {
    InvalidRequest,
    InvalidApiKey,
    ModelNotAllowed,
    UnknownRoute,
    ModelNotFound,
    ResponseNotFound,
    NotFound,
    UploadTimeout,
    BodyTooLarge,
    KeyInUse,
    KeyReused,
    UpgradeNotServed,
    RateLimited,
    TokenLimited,
    CostLimited,
    TooManyConcurrent,
    Internal,
    BackendFailed,
    Overloaded,
    QueueTimeout,
    NoBackend,
    CircuitOpen,
    Draining,
    StoreUnavailable,
    IssuerUnavailable,
    StorageFull,
    /// A job's request has to wait. It is sent again, so no caller sees this.
    Deferred,
    BackendTimeout,
    LoopDetected,
    /// An engine found fault with the request. Its own reply goes to the caller.
    EngineRefused,
    /// An engine had no room. Its own reply goes to the caller.
    EngineBusy,
}

impl Code {
    pub fn name(self) -> &'static str {
        self.row().0
    }

    /// Whether one of this gateway's budgets refused the request.
    pub fn is_limit(self) -> bool {
        matches!(self, Self::RateLimited | Self::TokenLimited | Self::CostLimited | Self::TooManyConcurrent)
    }

    fn row(self) -> (&'static str, StatusCode, Fault) {
        use Fault as F;
        use StatusCode as S;
        match self {
            Self::InvalidRequest => ("invalid_request", S::BAD_REQUEST, F::Caller),
            Self::InvalidApiKey => ("invalid_api_key", S::UNAUTHORIZED, F::Caller),
            Self::ModelNotAllowed => ("model_not_allowed", S::FORBIDDEN, F::Caller),
            Self::UnknownRoute => ("unknown_route", S::NOT_FOUND, F::Caller),
            Self::ModelNotFound => ("model_not_found", S::NOT_FOUND, F::Caller),
            Self::ResponseNotFound => ("response_not_found", S::NOT_FOUND, F::Caller),
            Self::NotFound => ("not_found", S::NOT_FOUND, F::Caller),
            Self::StorageFull => ("storage_full", S::INSUFFICIENT_STORAGE, F::Refusal),
            Self::Deferred => ("deferred", S::SERVICE_UNAVAILABLE, F::Refusal),
            Self::UploadTimeout => ("upload_timeout", S::REQUEST_TIMEOUT, F::Caller),
            Self::BodyTooLarge => ("body_too_large", S::PAYLOAD_TOO_LARGE, F::Caller),
            Self::KeyInUse => ("idempotency_key_in_use", S::CONFLICT, F::Refusal),
            Self::KeyReused => ("idempotency_key_reused", S::UNPROCESSABLE_ENTITY, F::Caller),
            Self::UpgradeNotServed => ("upgrade_not_served", S::UPGRADE_REQUIRED, F::Caller),
            Self::RateLimited => ("rate_limited", S::TOO_MANY_REQUESTS, F::Refusal),
            Self::TokenLimited => ("token_limited", S::TOO_MANY_REQUESTS, F::Refusal),
            Self::CostLimited => ("cost_limited", S::TOO_MANY_REQUESTS, F::Refusal),
            Self::TooManyConcurrent => ("too_many_concurrent", S::TOO_MANY_REQUESTS, F::Refusal),
            Self::Internal => ("internal_error", S::INTERNAL_SERVER_ERROR, F::Refusal),
            Self::BackendFailed => ("backend_failed", S::BAD_GATEWAY, F::Backend),
            Self::Overloaded => ("overloaded", S::SERVICE_UNAVAILABLE, F::Refusal),
            Self::QueueTimeout => ("queue_timeout", S::SERVICE_UNAVAILABLE, F::Refusal),
            Self::NoBackend => ("no_backend", S::SERVICE_UNAVAILABLE, F::Refusal),
            Self::CircuitOpen => ("circuit_open", S::SERVICE_UNAVAILABLE, F::Refusal),
            Self::Draining => ("draining", S::SERVICE_UNAVAILABLE, F::Refusal),
            Self::StoreUnavailable => ("store_unavailable", S::SERVICE_UNAVAILABLE, F::Refusal),
            Self::IssuerUnavailable => ("issuer_unavailable", S::SERVICE_UNAVAILABLE, F::Refusal),
            Self::BackendTimeout => ("backend_timeout", S::GATEWAY_TIMEOUT, F::Backend),
            Self::LoopDetected => ("loop_detected", S::LOOP_DETECTED, F::Refusal),
            Self::EngineRefused => ("engine_refused", S::BAD_REQUEST, F::Caller),
            Self::EngineBusy => ("engine_busy", S::SERVICE_UNAVAILABLE, F::Busy),
        }
    }
}

/// Whose fault a failure was.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The request is wrong, so another attempt would end the same way.
    Caller,
    /// The gateway refused it, and no engine is at fault.
    Refusal,
    /// The engine is healthy, but has no room.
    Busy,
    /// The engine failed, perhaps after doing some of the work.
    Backend,
    /// The engine was never reached, or has died, so another attempt repeats no work.
    Gone,
    /// The engine refused the pool's own key, and did no work.
    Credential,
}

/// A failed request. It is boxed so that results stay small on the path where nothing fails.
#[derive(Debug, Clone)]
pub struct Error(Box<ErrorDetails>);

#[derive(Debug, Clone)]
#[expect(clippy::struct_excessive_bools, reason = "independent facts")]
pub struct ErrorDetails {
    pub code: Code,
    pub status: StatusCode,
    pub fault: Fault,
    /// The gateway's own message, which is safe to log. An engine's may quote the prompt, so it stays in `engine_body`.
    pub message: Cow<'static, str>,
    pub engine_body: Option<Bytes>,
    /// The status of the engine's HTTP response, if that was the error.
    pub engine_status: Option<StatusCode>,
    pub headers: HeaderMap,
    pub retry_after: Option<Duration>,
    /// The gateway has retried as far as it should, so the caller should not start over.
    pub retries_spent: bool,
    /// The connection to the engine broke.
    pub is_disconnect: bool,
    /// The connection was refused, or there was no route to the engine.
    pub was_refused: bool,
    /// `None` if no attempt reached a backend.
    pub served: Option<Served>,
    /// A usable backend is left that this request has not tried.
    pub has_alternative: bool,
}

impl Error {
    pub fn new(code: Code, message: impl Into<Cow<'static, str>>) -> Self {
        let (_, status, fault) = code.row();
        Self(Box::new(ErrorDetails {
            code,
            status,
            fault,
            message: message.into(),
            engine_body: None,
            engine_status: None,
            headers: HeaderMap::new(),
            retry_after: None,
            retries_spent: false,
            is_disconnect: false,
            was_refused: false,
            served: None,
            has_alternative: false,
        }))
    }

    /// An engine's own error, which keeps its status and body.
    pub fn from_engine(status: StatusCode, body: Option<Bytes>) -> Self {
        let code = match classify_error(status) {
            EngineErrorClass::Busy => Code::EngineBusy,
            EngineErrorClass::Failed => Code::BackendFailed,
            EngineErrorClass::Refused => Code::EngineRefused,
        };
        let mut error = Self::new(code, format!("the engine reported an error with status {}", status.as_u16()));
        error.status = status;
        error.engine_body = body;
        error
    }

    /// Whether the gateway turned the request away before any engine saw it.
    pub fn is_own_refusal(&self) -> bool {
        self.fault == Fault::Refusal
            && self.served.is_none()
            && !matches!(self.code, Code::Internal | Code::StorageFull)
    }

    /// Whether another attempt would repeat none of an engine's work.
    pub fn did_no_work(&self) -> bool {
        matches!(self.fault, Fault::Gone | Fault::Credential)
    }

    /// Overrides the fault that the code implies.
    pub fn blaming(mut self, fault: Fault) -> Self {
        self.fault = fault;
        self
    }

    pub fn retry_in(mut self, wait: Duration) -> Self {
        self.retry_after = Some(wait);
        self
    }

    /// Asks for a retry in one to two seconds. The jitter keeps callers that were refused together from returning
    /// together.
    pub fn retry_soon(self) -> Self {
        self.retry_in(Duration::from_secs_f64(1.0 + fastrand::f64()))
    }
}

impl std::ops::Deref for Error {
    type Target = ErrorDetails;

    fn deref(&self) -> &ErrorDetails {
        &self.0
    }
}

impl std::ops::DerefMut for Error {
    fn deref_mut(&mut self) -> &mut ErrorDetails {
        &mut self.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code.name(), self.message)
    }
}

impl std::error::Error for Error {}
