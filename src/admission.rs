//! Who may call, and how much.

mod fleet;
mod identity;
mod requests;
mod roll;
mod standing;
mod tokens;

pub use self::{identity::Identify, requests::LimitRequests, roll::Roll, tokens::ReserveTokens};
