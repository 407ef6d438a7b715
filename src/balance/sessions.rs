//! Session admission (`sessions: auto`): keeps each engine's working set within its KV memory.
//!
//! Once the live conversations outgrow that memory, each one's prefix is evicted just before it returns, and the engine
//! spends its time prefilling them again. This is thrashing, and the cure is the one that operating systems use: let in
//! only as many as fit, and hold the rest.
//!
//! Two kinds of request are held: a cache miss, since only a miss evicts much, and the next turn of a resident that has
//! yielded its room to a held session. Every size here is a share of an engine's capacity, and every time is
//! a multiple of its *fill time*, which is how long it would take to prefill all of that capacity.
//!
//! - [`SessionTable`] recognises a conversation by its prefix, and remembers its place in line.
//! - [`WorkingSet`] mirrors one engine's LRU cache, and says how much room it has.
//! - [`KvCapacity`] is what that engine reports or has been found to hold.
//! - `backend_set::admission` decides where a turn may go, and `scheduler::holding` who is let in next.

mod capacity;
mod table;
mod working_set;

pub use self::{
    capacity::KvCapacity,
    table::{KnownSession, SessionTable},
    working_set::{Residence, WorkingSet},
};
use crate::protocol::prefix::PromptPrefix;

/// A prompt of fewer chunks is too short to match reliably, and too cheap to be worth holding.
const MIN_TRACKED_CHUNKS: usize = 8;

/// Whether a prompt is long enough for session admission to follow it.
pub fn is_tracked(prefix: &PromptPrefix) -> bool {
    prefix.chunks.len() >= MIN_TRACKED_CHUNKS
}

#[cfg(test)]
mod tests;
