//! Small additions to tokio and the operating system, which know nothing of the gateway.

pub mod cancellation;
pub mod clock;
pub mod descriptors;
pub mod executor;
pub mod hash;
pub mod random;
pub mod timer;
