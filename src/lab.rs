//! Things to try the gateway with. Nothing that serves real traffic imports this.

pub mod bench;
mod clock;
pub mod engine;
pub mod simulate;
pub mod traffic;
pub mod workload;
