//! The thread for the background tasks that requests wait on: the pools' timers and the store's connection.
//!
//! The main runtime builds spans and renders `/status` and `/metrics`, which can take many milliseconds. Sharing it
//! would add that time to queue timeouts and to every call to the store.

use std::{io, thread};

use tokio::{runtime::Handle, sync::oneshot};

use crate::runtime::executor;

/// A thread with a runtime of its own. Dropping this stops it.
pub struct CriticalPathThread {
    pub runtime: Handle,
    _stop: oneshot::Sender<()>,
}

impl CriticalPathThread {
    pub fn start() -> io::Result<Self> {
        let runtime = executor::single_threaded().build()?;
        let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel());
        thread::Builder::new().name("critical-path".to_owned()).spawn(move || {
            drop(runtime.block_on(stopped));
            // A DNS lookup that hangs must not keep the thread alive.
            runtime.shutdown_background();
        })?;
        Ok(Self { runtime: handle, _stop: stop })
    }
}
