//! A reply, from an engine's first byte to the one moment at which the request is over.

mod body;
mod engine_reply;
mod events;
mod open;
mod outcome;

mod timeouts;
mod upstream_body;

#[cfg(feature = "testing")]
pub use self::events::Events;
pub use self::{
    body::{BrokenStream, ReadTimeout, Replay, ReplyBody},
    engine_reply::with_reservation,
    events::{AnswerFormat, Failure, Step},
    open::{open, switch_protocols},
    outcome::{End, Outcome, Progress, Tokens},
    timeouts::{AttemptPhase, AttemptTimeouts, Deadline},
    upstream_body::{ChunkSource, UpstreamBody},
};

pub type Reply = http::Response<ReplyBody>;
