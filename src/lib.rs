//! An inference gateway for vLLM, SGLang and llama.cpp, built as a tower stack.
//!
//! Most people run the `sluicegate` binary. To embed the gateway, read a [`Policy`] and run a
//! [`Gateway`]. Diagnostics go to whichever `tracing` subscriber the program has installed.

mod admission;
mod app;
mod backend;
mod bottleneck;
mod buffers;
mod cache;
mod call;
#[doc(hidden)]
pub mod cli;
mod client;
mod cord;
mod custody;
mod descriptors;
mod discovery;
mod dispatch;
mod drain;
mod error;
mod figures;
mod idempotency;
mod lab;
mod listener;
mod measured;
mod net;
mod offload;
mod plan;
mod policy;
mod recent;
mod recovery;
mod reply;
mod server;
mod stack;
mod store;
mod telemetry;
mod tenant;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
mod timeline;
mod timer;
mod tls;
mod upstream;
mod window;
mod wire;

pub use self::{
    policy::{Policy, PolicyError},
    server::Gateway,
};

/// Property tests run the same cases every time.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
