//! A reply, from an engine's first byte to the one moment at which the request is over.

mod body;
mod engine_reply;
mod events;
mod keep_alive;
mod open;
mod outcome;

mod timeouts;
mod upstream_body;

#[cfg(feature = "testing")]
pub use self::events::EventStream;
pub use self::{
    body::{BodySource, BrokenStream, ReadTimeout, ReplyBody},
    engine_reply::with_reservation,
    events::{AnswerFormat, BodyStep, StreamFailure},
    keep_alive::KeepAliveTimer,
    open::{ExpectedReply, open, switch_protocols},
    outcome::{End, Outcome, Progress, TokenTimes},
    timeouts::{AttemptPhase, AttemptTimeouts, Deadline},
    upstream_body::{ChunkSource, UpstreamBody},
};

pub type Reply = http::Response<ReplyBody>;
