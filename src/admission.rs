//! Who may call, and how much.

mod identity;
mod requests;

pub use self::{
    identity::Identify,
    requests::{LimitRequests, RequestBucket},
};
