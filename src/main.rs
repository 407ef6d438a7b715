//! The `sluicegate` binary.

/// The system's allocator took a sixth of a request's time, and kept the memory of a burst for good.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    sluicegate::cli::main()
}
