//! Wire formats: routes, JSON, server-sent events, HTTP/1.1, the three API dialects, and the differences between engines.
//!
//! | Subject | Modules |
//! |---|---|
//! | Syntax | [`json`], [`sse`], [`http1`], [`multipart`], [`query`], [`websocket`], [`headers`], [`cache_control`] |
//! | Reading a request | [`route`], [`request`], [`prompt`], [`prefix`], [`canonical`], [`question`] |
//! | Changing or deriving a request | [`edit`], [`stream_options`], [`continuation`], [`tokenize`], [`warmup`] |
//! | Reading a reply | [`reply`], [`event_template`] |
//! | Writing a reply | [`envelope`], [`convert`], [`resumed_stream`] |
//! | Engines | [`engine`], [`metrics`], [`model_list`] |
//!
//! Nothing here reads a clock or a socket, and nothing panics on any input.

pub mod cache_control;
pub mod cached_tokens;
pub mod canonical;
pub mod continuation;
pub mod conversation;
pub mod convert;
pub mod edit;
pub mod engine;
pub mod envelope;
pub mod event_template;
pub mod handoff;
pub mod headers;
pub mod http1;
pub mod json;
pub mod metrics;
pub mod model_list;
pub mod multipart;
pub mod prefix;
pub mod prompt;
pub mod provider;
pub mod query;
pub mod question;
pub mod raw_object;
pub mod reply;
pub mod request;
pub mod resumed_stream;
pub mod route;
pub mod server_info;
pub mod sse;
pub mod stream_options;
pub mod tokenize;
pub mod warmup;
pub mod websocket;
