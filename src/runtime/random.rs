//! Random numbers for ids that must differ among processes.

/// From the operating system, since `fastrand`'s default seed may be the same in two Pods.
pub fn u64() -> u64 {
    getrandom::u64().unwrap_or_else(|_| fastrand::u64(..))
}
