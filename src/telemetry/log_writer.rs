//! A log that never blocks its writers.

use std::{
    io::{self, Write},
    mem,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

const MAX_PENDING: usize = 4 << 20;
/// Lines gather for this long after a write, so that a busy gateway seldom wakes the thread.
const GATHER: Duration = Duration::from_millis(10);

/// Takes whole lines, and has a thread write them. Lines that do not fit in its buffer are dropped.
#[derive(Clone)]
pub struct LogWriter(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    pending: Vec<u8>,
    writing: bool,
    dropped: u64,
}

impl LogWriter {
    pub fn start(output: Box<dyn Write + Send>) -> io::Result<Self> {
        let shared = Arc::<Shared>::default();
        let weak = Arc::downgrade(&shared);
        thread::Builder::new().name("log".to_owned()).spawn(move || write_out(&weak, output))?;
        Ok(Self(shared))
    }

    pub fn push(&self, line: &[u8]) {
        let mut state = self.0.state.lock();
        if state.pending.len() + line.len() > MAX_PENDING {
            state.dropped += 1;
            return;
        }
        state.pending.extend_from_slice(line);
        self.0.changed.notify_all();
    }

    pub fn dropped(&self) -> u64 {
        self.0.state.lock().dropped
    }

    /// Blocks until all is written, or for a second if the output is stuck.
    pub fn wait_until_written(&self) {
        let busy = |state: &mut State| state.writing || !state.pending.is_empty();
        self.0.changed.wait_while_for(&mut self.0.state.lock(), busy, Duration::from_secs(1));
    }
}

/// `tracing` hands over each event in one write.
impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_out(shared: &Weak<Shared>, mut output: Box<dyn Write + Send>) {
    let mut lines = Vec::new();
    while let Some(shared) = shared.upgrade() {
        let mut state = shared.state.lock();
        // The timeout is only to notice that the sink is gone.
        shared.changed.wait_while_for(&mut state, |state| state.pending.is_empty(), Duration::from_secs(5));
        mem::swap(&mut lines, &mut state.pending);
        state.writing = true;
        drop(state);

        let failed = output.write_all(&lines).and_then(|()| output.flush()).is_err();
        let mut state = shared.state.lock();
        state.writing = false;
        if failed {
            state.dropped += memchr::memchr_iter(b'\n', &lines).count() as u64;
        }
        shared.changed.notify_all();
        drop(state);
        lines.clear();
        thread::sleep(GATHER);
    }
}
