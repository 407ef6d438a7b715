//! The gateway as its callers see it. One binary, so that it links once.
//!
//! Most tests run the whole stack in paused time over in-memory pipes. `sockets` and `commands` run
//! the real binary, for what pipes would hide. `captures/` holds replies of llama.cpp build 9222.

#![allow(clippy::unwrap_used, reason = "helpers fail as tests do")]

mod bodies;
mod breakers;
mod cancellation;
mod chain;
mod commands;
mod engine;
mod health;
mod limits;
mod policy;
mod queue;
mod requests;
mod retries;
mod routes;
mod routing;
mod sockets;
mod streams;
mod support;
mod telemetry;
mod timeouts;
