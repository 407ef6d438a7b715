//! The layers of the request path, one module each. `stack` puts them in order, and says why each is where it is.
//!
//! A layer implements [`Middleware`]. Layers do not import each other: what they share is in `call`.

pub mod auth;
pub mod budget;
pub mod cache;
pub mod catch_panic;
pub mod cors;
pub mod decode;
pub mod dispatch;
pub mod drain;
pub mod fallback;
pub mod health;
pub mod hedge;
pub mod idempotency;
pub mod jobs;
pub mod keep_alive;
pub mod loop_guard;
mod middleware;
pub mod models;
pub mod observe;
pub mod rate_limit;
pub mod request_id;
pub mod respond;
pub mod response_owner;
pub mod resume;
pub mod retry;
pub mod route;

pub use self::middleware::Middleware;
