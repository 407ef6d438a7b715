//! A non-blocking log writer: lines go into a bounded buffer, and a dedicated thread writes them out.

use std::{
    io::{self, Write},
    mem,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

const MAX_PENDING_BYTES: usize = 4 << 20;
/// The pause after each write, in which lines accumulate, so that a busy gateway seldom wakes the thread.
const BATCH_INTERVAL: Duration = Duration::from_millis(10);

/// A handle for queueing whole lines. Lines that do not fit in the buffer are dropped and counted. The thread ends
/// after the last handle is dropped.
#[derive(Clone)]
pub struct LogWriter(Arc<LogQueue>);

#[derive(Default)]
struct LogQueue {
    buffer: Mutex<LogBuffer>,
    changed: Condvar,
}

#[derive(Default)]
struct LogBuffer {
    pending: Vec<u8>,
    is_writing: bool,
    dropped: u64,
}

impl LogWriter {
    pub fn start(output: Box<dyn Write + Send>) -> io::Result<Self> {
        let queue = Arc::<LogQueue>::default();
        let weak = Arc::downgrade(&queue);
        thread::Builder::new().name("log".to_owned()).spawn(move || write_loop(&weak, output))?;
        Ok(Self(queue))
    }

    pub fn push(&self, line: &[u8]) {
        let mut buffer = self.0.buffer.lock();
        if buffer.pending.len() + line.len() > MAX_PENDING_BYTES {
            buffer.dropped += 1;
            return;
        }
        buffer.pending.extend_from_slice(line);
        self.0.changed.notify_all();
    }

    /// How many lines were lost, to a full buffer or a failed write.
    pub fn dropped(&self) -> u64 {
        self.0.buffer.lock().dropped
    }

    /// Blocks until every queued line is written, or for at most a second if the output is stuck.
    pub fn wait_until_written(&self) {
        let busy = |buffer: &mut LogBuffer| buffer.is_writing || !buffer.pending.is_empty();
        self.0.changed.wait_while_for(&mut self.0.buffer.lock(), busy, Duration::from_secs(1));
    }
}

/// Each write must be a whole line, as those of `tracing` are.
impl Write for LogWriter {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn write_loop(queue: &Weak<LogQueue>, mut output: Box<dyn Write + Send>) {
    let mut lines = Vec::new();
    while let Some(queue) = queue.upgrade() {
        let mut buffer = queue.buffer.lock();
        // The timeout lets the thread notice that every handle has been dropped.
        queue.changed.wait_while_for(&mut buffer, |buffer| buffer.pending.is_empty(), Duration::from_secs(5));
        mem::swap(&mut lines, &mut buffer.pending);
        buffer.is_writing = true;
        drop(buffer);

        let failed = output.write_all(&lines).and_then(|()| output.flush()).is_err();
        let mut buffer = queue.buffer.lock();
        buffer.is_writing = false;
        if failed {
            buffer.dropped += memchr::memchr_iter(b'\n', &lines).count() as u64;
        }
        queue.changed.notify_all();
        drop(buffer);
        lines.clear();
        thread::sleep(BATCH_INTERVAL);
    }
}
