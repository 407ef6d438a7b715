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
mod report;
mod request;
pub mod retry_budget;
pub mod retry_policy;
mod routing;
mod scheduler;
mod seat;
mod status;
mod suspects;

pub use self::{
    breaker::BreakerVerdict,
    grant::{Decision, Grant, LeaseOutcome},
    pool::{Lease, Pool, Pools},
    queue::QueueClaim,
    report::{BackendHealth, BackendReport, ScrapePlan, WarmupRequest},
    request::PickRequest,
    scheduler::{Arrival, Scheduler},
    status::PoolStatus,
    suspects::RequestFingerprint,
};
