//! The `sluicegate` binary.

/// With the system allocator, allocation took a sixth of a request's CPU time, and the memory of a burst was never
/// returned to the OS.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// mimalloc's purge delay: freed memory is returned to the OS after four times this long. With the default of 1,000,
/// long-lived small blocks land on pages that large bodies left resident, and RSS creeps up. With 0, a large body costs
/// twice the CPU.
const PURGE_DELAY_MS: std::ffi::c_long = 25;

fn main() -> std::process::ExitCode {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, PURGE_DELAY_MS);
    sluicegate::cli::main()
}
