//! The process's limit on open files, which sockets count against.

use std::io;

/// Raises the limit as far as it may go.
pub fn raise_limit() {
    if let Err(error) = rlimit::increase_nofile_limit(u64::MAX) {
        tracing::warn!(%error, "cannot raise the limit on open files");
    }
}

/// Warns if the limit would be met before `server.max_connections`. A busy connection has a second one to its engine.
pub fn check_room_for(connections: u32) {
    let needed = 2 * u64::from(connections);
    if let Some(limit) = rlimit::Resource::NOFILE.get_soft().ok().filter(|limit| *limit < needed) {
        tracing::warn!(limit, needed, "open files may run out; raise their limit, or lower `server.max_connections`");
    }
}

/// Whether the process or the machine has no file descriptors left, which is not the fault of the peer or file being
/// opened.
pub fn are_exhausted(error: &io::Error) -> bool {
    const ENFILE: i32 = 23;
    const EMFILE: i32 = 24;
    matches!(error.raw_os_error(), Some(ENFILE | EMFILE))
}
