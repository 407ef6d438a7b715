//! The gateway as its callers see it. One binary, so that it links once.
//!
//! Most tests run the whole stack in paused time over in-memory pipes. `sockets` and `commands` run
//! the real binary, for what pipes would hide. `captures/` holds replies of llama.cpp build 9222.

#![allow(clippy::unwrap_used, reason = "helpers fail as tests do")]
#![allow(clippy::float_cmp, reason = "metrics hold whole numbers as floats")]

mod affinity;
mod architecture;
mod background;
mod batches;
mod bench;
mod blame;
mod bodies;
mod breakers;
mod budgets;
mod cache;
mod cancellation;
mod captures;
mod chain;
mod chaos;
mod coalescing;
mod commands;
mod compatibility;
mod concurrency;
mod credentials;
mod data_folder;
mod discovery;
mod docs;
mod draining;
mod engine;
mod fairness;
mod fallback;
mod files;
mod handoff;
mod health;
mod hedging;
mod http2;
mod idempotency;
mod identity;
mod include;
mod limits;
mod model_routes;
mod overload;
mod page;
mod plan;
mod policy;
mod protocols;
mod providers;
mod purge;
mod queue;
mod quotas;
mod ranks;
mod realtime;
mod recasting;
mod recording;
mod recovery;
mod reload;
mod requests;
mod responses;
mod resuming;
mod retries;
mod routes;
mod routing;
mod semantic;
mod sessions;
mod shared_engine;
mod side_doors;
mod sidecars;
mod signs_of_life;
mod simulate;
mod sockets;
mod streams;
mod support;
mod telemetry;
mod tenants;
mod timeouts;
mod tls;
mod unlike_backends;
mod usage;
mod warmup;
mod webhooks;
mod workers;
