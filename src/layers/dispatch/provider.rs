//! What a hosted provider's replies say of its health, since it has no health checks.

use std::time::SystemTime;

use crate::{
    balance::{BackendReport, Lease},
    call::{error::Error, reply::Reply},
    protocol::provider,
};

/// Reports a provider's errors and rate limits to its pool, and removes the headers that are not for the caller.
pub fn observe(lease: &Lease, result: &mut Result<Reply, Error>) {
    let (status, error, headers) = match result {
        Ok(reply) => (reply.status(), None, reply.headers_mut()),
        Err(error) => (error.status, Some(describe(error)), &mut error.headers),
    };
    let pause = provider::pause(status, headers, SystemTime::now());
    provider::strip_response_headers(headers);
    lease.pool().report(lease.grant.backend.id, BackendReport::ProviderReply { error, pause });
}

fn describe(error: &Error) -> String {
    match error.engine_body.as_deref().map(provider::error_names) {
        Some(names) if !names.is_empty() => format!("it answered {} ({})", error.status.as_u16(), names.join(", ")),
        _ => error.message.to_string(),
    }
}
