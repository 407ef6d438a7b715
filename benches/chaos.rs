//! The whole stack under kills, stalls, resets, error events, hang-ups and reloads, in virtual time: with a unified
//! fleet, and with one that is split into prefill engines and decoders, in each protocol.
//!
//!     cargo bench --bench chaos [-- SEED]

#![allow(
    dead_code,
    unused_imports,
    clippy::unwrap_used,
    clippy::float_cmp,
    clippy::wildcard_imports,
    reason = "it borrows the tests' helpers"
)]

#[path = "../tests/gateway"]
mod tests {
    pub mod support;
}

#[tokio::main(flavor = "current_thread", start_paused = true)]
async fn main() {
    let seed = std::env::args().skip(1).find_map(|argument| argument.parse().ok()).unwrap_or(1);
    for split in [None].into_iter().chain(tests::support::Protocol::ALL.map(Some)) {
        let toll = tests::support::chaos(seed, 20_000, split).await;
        println!("seed {seed}, handoffs by {split:?}: {toll:#?}");
        toll.assert_none();
    }
}
