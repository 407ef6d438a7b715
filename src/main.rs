//! The `sluicegate` binary.

/// The system's allocator took a sixth of a request's time, and kept the memory of a burst for good.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Freed memory goes back to the system after four times this. With the default of 1,000, small blocks that live long
/// settle on what large bodies have left resident, and the process creeps up. With 0, a large body costs twice the CPU.
const PURGE_DELAY_MS: std::ffi::c_long = 25;

fn main() -> std::process::ExitCode {
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, PURGE_DELAY_MS);
    sluicegate::cli::main()
}
