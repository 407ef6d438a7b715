//! Tools for evaluating the gateway: a simulated engine, a routing simulator, a load generator and test harnesses. The
//! serving path never imports this module.

pub mod bench;
mod clock;
pub mod demo_traffic;
pub mod engine;
pub mod simulate;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
pub mod workload;
