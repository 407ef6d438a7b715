//! Load balancing and admission control: when a request may go, and to which backend.
//!
//! Queueing, routing and circuit breaking are one decision, which is made when a backend has room (late binding).
//! A layer calls [`Pool::acquire`] with a [`PickRequest`] and gets a [`Lease`], which holds a slot on a backend until
//! it is dropped. Nothing here does I/O: health checks and metrics arrive as [`BackendReport`]s.
//!
//! ```text
//! Pool                       the lock, the timer and the leases
//! └ Scheduler                who waits, and for how long
//!   ├ fair_queue             the order of waiters, by priority and tenant
//!   ├ load_shedding          refuses a request that would miss `slo.ttft`
//!   ├ handoff                in a pool of prefill engines, whether a request should use them
//!   ├ holding                holds sessions for which there is no KV memory
//!   └ BackendSet             which backends may take a request
//!     ├ sessions             recognises conversations, and models each engine's KV memory
//!     ├ picker               chooses among them, one for each `routing` strategy
//!     │ └ prefix_index       which backend has which prompts cached
//!     ├ poison_detector      tells a bad request from a bad backend
//!     ├ BackendState         one for each backend
//!     │ ├ circuit_breaker    stops traffic after failures
//!     │ │ └ failure_attribution  lets other callers through if one may be to blame
//!     │ ├ outlier_ejection   opens the breaker of a backend that is much slower than its peers
//!     │ └ slow_start         raises its weight gradually after it comes up
//!     └ RankState            one for each data-parallel rank of a backend, which is what a picker chooses
//!       ├ concurrency_limit  how many requests it may have
//!       └ load_estimate      the work ahead of a new request
//! ```

mod backend_set;
mod backend_state;
mod circuit_breaker;
mod concurrency_limit;
mod failure_attribution;
mod fair_queue;
mod grant;
mod handoff;
mod load_estimate;
mod load_shedding;
mod outlier_ejection;
mod picker;
mod poison_detector;
mod pool;
mod prefill_rate;
mod prefix_index;
mod rank_state;
mod refusal;
mod report;
mod request;
pub mod retry_budget;
pub mod retry_policy;
mod scheduler;
mod sessions;
mod slow_start;
mod status;

pub use self::{
    backend_set::TransferOutcome,
    circuit_breaker::BreakerVerdict,
    fair_queue::QueueClaim,
    grant::{Decision, LeaseOutcome, SlotGrant},
    poison_detector::RequestFingerprint,
    pool::{Lease, Pool, Pools},
    report::{BackendHealth, BackendReport, EngineSize, ScrapePlan, WarmupRequest},
    request::PickRequest,
    scheduler::{Arrival, Scheduler},
    status::{BackendStatus, PoolStatus},
};
