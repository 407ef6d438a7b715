//! The layers of the request path. `stack` puts them in order.

pub mod auth;
pub mod budget;
pub mod cache;
pub mod decode;
pub mod dispatch;
pub mod fallback;
pub mod health;
pub mod hedge;
pub mod idempotency;
pub mod models;
pub mod observe;
pub mod rate_limit;
pub mod request_id;
pub mod respond;
pub mod resume;
pub mod retry;
