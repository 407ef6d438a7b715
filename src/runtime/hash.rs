//! XXH3, a fast non-cryptographic hash. Its values are the same in every process, so gateways agree on them.

use twox_hash::XxHash3_64;

pub fn xxh3_64(bytes: &[u8]) -> u64 {
    XxHash3_64::oneshot(bytes)
}

pub fn xxh3_64_with_seed(bytes: &[u8], seed: u64) -> u64 {
    XxHash3_64::oneshot_with_seed(seed, bytes)
}
