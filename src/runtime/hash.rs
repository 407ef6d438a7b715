//! XXH3, a fast non-cryptographic hash. Its values are the same in every process, so gateways agree on them.

use twox_hash::XxHash3_64;

pub fn xxh3_64(bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot(bytes)
}

pub fn xxh3_64_with_seed(bytes: &[u8], seed: u64) -> u64 {
    XxHash3_64::oneshot_with_seed(seed, bytes)
}

/// Weighted rendezvous hashing, in which the highest score wins. A member that leaves or joins moves only its own keys.
pub fn rendezvous_score(key: u64, member: u64, weight: f64) -> f64 {
    let hash = xxh3_64_with_seed(&key.to_le_bytes(), member);
    let uniform = ((hash >> 11) as f64 + 0.5) / (1u64 << 53) as f64;
    -weight / uniform.ln()
}
