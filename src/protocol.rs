//! All knowledge of formats: routes, JSON, event streams and the engines' dialects.
//!
//! Nothing here reads a clock or a socket, and nothing panics on any input.

pub mod canonical;
pub mod catalog;
pub mod continuation;
pub mod directives;
pub mod edit;
pub mod envelope;
pub mod form;
pub mod gauges;
pub mod headers;
pub mod http1;
pub mod json;
mod members;
pub mod mould;
pub mod prefix;
pub mod primer;
pub mod prompt;
pub mod query;
pub mod question;
pub mod recast;
pub mod reply;
pub mod request;
pub mod route;
pub mod sse;
pub mod stitch;
