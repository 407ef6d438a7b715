//! Things to try the gateway with. Nothing that serves real traffic imports this.

pub mod bench;
mod clock;
pub mod demo_traffic;
pub mod engine;
pub mod simulate;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
pub mod workload;
