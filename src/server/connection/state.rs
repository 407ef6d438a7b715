//! The state of a downstream connection, and the timeout for each state.
//!
//! hyper stops polling a reply's body when the caller stops reading, so the body's own timer cannot end a stalled
//! reader. The connection's watchdog does, from the state kept here.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Waker,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::call::reply::ReadTimeout;

/// The time allowed for a request's line and headers, from their first byte.
pub const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection may be idle between requests. It outlasts the idle timeouts of common clients and load
/// balancers.
const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_mins(2);
/// How long a closing connection may last after its last write. HTTP/2's shutdown waits for an answer that an idle
/// caller may never give.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);
/// The time that an evicted connection has to write its last bytes.
const EVICTION_TIMEOUT: Duration = Duration::from_millis(10);
/// How long a write may be blocked, for a reply that no pool has set a timeout for.
const DEFAULT_WRITE_TIMEOUT: Duration = Duration::from_secs(30);
/// The time past a request's deadline in which its error event can still be written.
const DEADLINE_GRACE: Duration = Duration::from_secs(1);

/// A caller's connection, or one stream of an HTTP/2 connection.
#[derive(Debug)]
pub struct DownstreamConnection {
    state: Mutex<ConnectionState>,
    is_leaving: AtomicBool,
}

#[derive(Debug)]
struct ConnectionState {
    /// How many [`ActiveRequest`]s there are.
    serving: usize,
    idle_since: Instant,
    /// When the next request began to arrive.
    first_byte: Option<Instant>,
    /// Since when a write has been waiting for the caller to read.
    blocked_since: Option<Instant>,
    write_timeout: Duration,
    deadline: Option<Instant>,
    /// A request's body was left unread.
    unread: bool,
    /// It speaks HTTP/2, in which bytes may arrive that begin no request.
    is_multiplexed: bool,
    /// Its slot has gone to another connection.
    is_evicted: bool,
    /// Wakes its watchdog. It is current whenever the connection is idle.
    watchdog: Waker,
}

impl DownstreamConnection {
    pub fn new(now: Instant) -> Arc<Self> {
        let state = ConnectionState {
            serving: 0,
            idle_since: now,
            first_byte: None,
            blocked_since: None,
            write_timeout: DEFAULT_WRITE_TIMEOUT,
            deadline: None,
            unread: false,
            is_multiplexed: false,
            is_evicted: false,
            watchdog: Waker::noop().clone(),
        };
        Arc::new(Self { state: Mutex::new(state), is_leaving: AtomicBool::new(false) })
    }

    pub fn record_read(&self) {
        let mut state = self.state.lock();
        if state.serving == 0 && !state.is_multiplexed {
            state.first_byte.get_or_insert_with(Instant::now);
        }
    }

    pub fn set_multiplexed(&self) {
        self.state.lock().is_multiplexed = true;
    }

    /// Asks for the connection to be closed once its requests are over.
    pub fn close_when_idle(&self) {
        self.is_leaving.store(true, Relaxed);
    }

    /// Since when it has had no request under way and no reply to write. A head that has begun counts from its first
    /// byte.
    pub fn idle_since(&self) -> Option<Instant> {
        let state = self.state.lock();
        // The end of a reply in HTTP/2 may be waiting for its window, which does not show here.
        let since = if state.is_multiplexed {
            state.idle_since + CLOSE_TIMEOUT
        } else {
            state.first_byte.unwrap_or(state.idle_since)
        };
        (state.serving == 0 && state.blocked_since.is_none()).then_some(since)
    }

    /// Closes it at once, or after a request that has just begun.
    pub fn evict(&self) {
        self.close_when_idle();
        let mut state = self.state.lock();
        state.is_evicted = true;
        state.watchdog.wake_by_ref();
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(Relaxed)
    }

    pub fn record_write(&self, blocked: bool) {
        let mut state = self.state.lock();
        state.blocked_since = blocked.then(|| state.blocked_since.unwrap_or_else(Instant::now));
        if self.is_leaving() {
            state.idle_since = Instant::now();
        }
    }

    /// Counts a request whose head has arrived.
    pub fn begin(self: &Arc<Self>) -> ActiveRequest {
        let mut state = self.state.lock();
        state.serving += 1;
        (state.write_timeout, state.deadline) = (DEFAULT_WRITE_TIMEOUT, None);
        ActiveRequest { downstream: self.clone(), started: state.first_byte.take().unwrap_or_else(Instant::now) }
    }

    /// A request's body will be left unread.
    pub fn abandon_body(&self) {
        self.state.lock().unread = true;
    }

    pub fn set_read_timeout(&self, timeout: ReadTimeout) {
        let mut state = self.state.lock();
        (state.write_timeout, state.deadline) = (timeout.idle, Some(timeout.deadline));
    }

    /// Whether a request's body was left unread, so that the connection cannot carry another.
    pub fn has_unread_body(&self) -> bool {
        self.state.lock().unread
    }

    /// Whether bytes may still arrive once the last response is written.
    pub fn may_send_more(&self) -> bool {
        let state = self.state.lock();
        state.unread || state.is_multiplexed
    }

    /// When to close the connection if nothing changes.
    pub fn expiry(&self, watchdog: &Waker) -> Option<Instant> {
        let mut state = self.state.lock();
        if let Some(blocked) = state.blocked_since {
            let stalled = blocked + state.write_timeout;
            return Some(state.deadline.map_or(stalled, |deadline| stalled.min(deadline + DEADLINE_GRACE)));
        }
        if state.serving > 0 {
            return None;
        }
        state.watchdog.clone_from(watchdog);
        Some(match state.first_byte {
            _ if state.is_evicted => state.idle_since + EVICTION_TIMEOUT,
            Some(at) => at + HEAD_TIMEOUT,
            None => state.idle_since + if self.is_leaving() { CLOSE_TIMEOUT } else { KEEP_ALIVE_TIMEOUT },
        })
    }
}

/// A request in progress, which keeps its connection from counting as idle.
#[derive(Debug)]
pub struct ActiveRequest {
    downstream: Arc<DownstreamConnection>,
    started: Instant,
}

impl ActiveRequest {
    /// When the request's first byte arrived.
    pub fn started(&self) -> Instant {
        self.started
    }

    pub fn downstream(&self) -> &DownstreamConnection {
        &self.downstream
    }
}

impl Clone for ActiveRequest {
    fn clone(&self) -> Self {
        self.downstream.state.lock().serving += 1;
        Self { downstream: self.downstream.clone(), started: self.started }
    }
}

impl Drop for ActiveRequest {
    fn drop(&mut self) {
        let mut state = self.downstream.state.lock();
        state.serving -= 1;
        if state.serving == 0 {
            state.idle_since = Instant::now();
        }
    }
}
