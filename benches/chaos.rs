//! The whole stack under kills, stalls, resets, error events, hang-ups and reloads, in virtual time.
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
    let toll = tests::support::chaos(seed, 20_000).await;
    println!("seed {seed}: {toll:#?}");
    toll.assert_none();
}
