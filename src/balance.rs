//! Queueing, routing and breaking, as one decision that is made when a backend has room.

mod affinity;
mod breaker;
mod burden;
mod fleet;
mod forecast;
mod grant;
mod limit;
mod outliers;
mod pool;
mod queue;
mod refusal;
pub mod retry_budget;
pub mod retry_policy;
mod routing;
mod scheduler;
mod seat;
mod status;
mod suspects;
mod want;

pub use self::{
    breaker::Verdict,
    grant::{Decision, Ending, Grant},
    pool::{Pool, Pools},
    queue::Claim,
    scheduler::{Arrival, Scheduler},
    status::PoolStatus,
    suspects::Source,
    want::PickRequest,
};
