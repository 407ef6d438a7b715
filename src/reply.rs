//! A reply, from an engine's first byte to the one moment at which the request is over.

mod alarm;
mod body;
mod events;
mod feed;
mod live;
mod open;
mod outcome;
mod splice;
mod transcript;

#[cfg(feature = "testing")]
pub use self::events::Events;
pub use self::{
    alarm::{Alarm, Deadline, Waiting},
    body::{Mending, ReplyBody, Resume, Sequel},
    events::Expected,
    feed::{Feed, Source},
    open::{open, switch},
    outcome::{End, Outcome, Progress},
    splice::{Break, Sent},
    transcript::{Recording, Ticket, Transcript},
};

pub type Reply = http::Response<ReplyBody>;
