//! All knowledge of formats: routes, JSON, event streams and the engines' dialects.
//!
//! Nothing here reads a clock or a socket, and nothing panics on any input.

pub mod cache_control;
pub mod canonical;
pub mod continuation;
pub mod convert;
pub mod edit;
pub mod envelope;
pub mod event_template;
pub mod headers;
pub mod http1;
pub mod json;
pub mod metrics;
pub mod model_list;
pub mod multipart;
pub mod prefix;
pub mod prompt;
pub mod query;
pub mod question;
mod raw_object;
pub mod reply;
pub mod request;
pub mod resumed_stream;
pub mod route;
pub mod sse;
pub mod warmup;
