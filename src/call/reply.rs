//! A reply, from an engine's first byte to the one moment at which the request is over.

mod body;
mod events;
mod live;
mod open;
mod outcome;

mod timeouts;
mod transcript;
mod upstream_body;

#[cfg(feature = "testing")]
pub use self::events::Events;
pub use self::{
    body::{BrokenStream, ReadTimeout, Replay, ReplyBody},
    events::{Expected, Failure, Step},
    live::charged,
    open::{open, switch},
    outcome::{End, Outcome, Progress, Tokens},
    timeouts::{AttemptTimeouts, Deadline, Waiting},
    transcript::{Recording, Ticket, Transcript},
    upstream_body::{Source, UpstreamBody},
};

pub type Reply = http::Response<ReplyBody>;
