//! An inference gateway for vLLM, SGLang and llama.cpp, built as a tower stack.
//!
//! Most people run the `sluicegate` binary. To embed the gateway, read a [`Policy`] and run a
//! [`Gateway`]. Diagnostics go to whichever `tracing` subscriber the program has installed.

// The futures of all the layers nest in one type, which is deeper than the default limit allows.
#![recursion_limit = "256"]

mod app;
mod balance;
mod call;
// Public only for the binary, and not stable.
#[doc(hidden)]
pub mod cli;
mod lab;
mod layers;
mod planner;
mod policy;
mod protocol;
mod runtime;
mod server;
mod stack;
mod stats;
mod store;
mod telemetry;
mod upstream;

#[cfg(feature = "testing")]
#[doc(hidden)]
pub use self::lab::testing;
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
