//! A caller's connection as the stack sees it, and how long each of its states may last.
//!
//! hyper stops polling a reply's body when the caller stops reading, so the body's own timer cannot
//! end a stalled reader. The connection's watchdog does, from the state kept here.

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

/// For a request's line and headers, from their first byte.
pub const HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// Between requests. It outlasts the idle times of common clients and load balancers.
const KEEP_ALIVE: Duration = Duration::from_mins(2);
/// From the last write to a connection that is closing. HTTP/2 waits for an answer that an idle caller may never give.
const PARTING: Duration = Duration::from_secs(5);
/// For the last bytes of a connection whose place is needed.
const EVICTION: Duration = Duration::from_millis(10);
/// For a caller that does not read, until a pool says otherwise.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(30);
/// Past a request's deadline, for the error event to get out.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct DownstreamConnection {
    state: Mutex<State>,
    is_leaving: AtomicBool,
}

#[derive(Debug)]
struct State {
    serving: usize,
    idle_since: Instant,
    first_byte: Option<Instant>,
    blocked_since: Option<Instant>,
    patience: Duration,
    deadline: Option<Instant>,
    unread: bool,
    /// It speaks HTTP/2, in which bytes arrive that begin no request.
    is_multiplexed: bool,
    /// Its place has gone to another connection.
    is_evicted: bool,
    /// Of its watchdog, as of when it was last idle.
    watchdog: Waker,
}

impl DownstreamConnection {
    pub fn new(now: Instant) -> Arc<Self> {
        let state = State {
            serving: 0,
            idle_since: now,
            first_byte: None,
            blocked_since: None,
            patience: DEFAULT_PATIENCE,
            deadline: None,
            unread: false,
            is_multiplexed: false,
            is_evicted: false,
            watchdog: Waker::noop().clone(),
        };
        Arc::new(Self { state: Mutex::new(state), is_leaving: AtomicBool::new(false) })
    }

    pub fn read_some(&self) {
        let mut state = self.state.lock();
        if state.serving == 0 && !state.is_multiplexed {
            state.first_byte.get_or_insert_with(Instant::now);
        }
    }

    pub fn multiplex(&self) {
        self.state.lock().is_multiplexed = true;
    }

    /// Asks for the connection to be closed once its requests are over.
    pub fn bid_farewell(&self) {
        self.is_leaving.store(true, Relaxed);
    }

    /// Since when it has had no request under way, and no reply to get out. A head that has begun counts from its first byte.
    pub fn idle_since(&self) -> Option<Instant> {
        let state = self.state.lock();
        // The end of a reply in HTTP/2 may be waiting for its window, which does not show here.
        let since = if state.is_multiplexed {
            state.idle_since + PARTING
        } else {
            state.first_byte.unwrap_or(state.idle_since)
        };
        (state.serving == 0 && state.blocked_since.is_none()).then_some(since)
    }

    /// Closes it at once, or after a request that has just begun.
    pub fn evict(&self) {
        self.bid_farewell();
        let mut state = self.state.lock();
        state.is_evicted = true;
        state.watchdog.wake_by_ref();
    }

    pub fn is_leaving(&self) -> bool {
        self.is_leaving.load(Relaxed)
    }

    pub fn wrote(&self, blocked: bool) {
        let mut state = self.state.lock();
        state.blocked_since = blocked.then(|| state.blocked_since.unwrap_or_else(Instant::now));
        if self.is_leaving() {
            state.idle_since = Instant::now();
        }
    }

    /// A request's head has arrived.
    pub fn begin(self: &Arc<Self>) -> Serving {
        let mut state = self.state.lock();
        state.serving += 1;
        (state.patience, state.deadline) = (DEFAULT_PATIENCE, None);
        Serving { client: self.clone(), started: state.first_byte.take().unwrap_or_else(Instant::now) }
    }

    /// A request's body will be left unread.
    pub fn abandon_body(&self) {
        self.state.lock().unread = true;
    }

    pub fn set_read_timeout(&self, timeout: ReadTimeout) {
        let mut state = self.state.lock();
        (state.patience, state.deadline) = (timeout.idle, Some(timeout.deadline));
    }

    /// Whether a request's body was left unread, so that the connection cannot carry another.
    pub fn has_unread(&self) -> bool {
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
            let stalled = blocked + state.patience;
            return Some(state.deadline.map_or(stalled, |deadline| stalled.min(deadline + GRACE)));
        }
        if state.serving > 0 {
            return None;
        }
        state.watchdog.clone_from(watchdog);
        Some(match state.first_byte {
            _ if state.is_evicted => state.idle_since + EVICTION,
            Some(at) => at + HEAD_TIMEOUT,
            None => state.idle_since + if self.is_leaving() { PARTING } else { KEEP_ALIVE },
        })
    }
}

/// Keeps a connection from counting as idle.
#[derive(Debug)]
pub struct Serving {
    client: Arc<DownstreamConnection>,
    started: Instant,
}

impl Serving {
    /// When the request's first byte arrived.
    pub fn started(&self) -> Instant {
        self.started
    }

    pub fn client(&self) -> &DownstreamConnection {
        &self.client
    }
}

impl Clone for Serving {
    fn clone(&self) -> Self {
        self.client.state.lock().serving += 1;
        Self { client: self.client.clone(), started: self.started }
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        let mut state = self.client.state.lock();
        state.serving -= 1;
        if state.serving == 0 {
            state.idle_since = Instant::now();
        }
    }
}
