//! Limits the number of connections to one port, since each holds some memory even while it is idle.
//!
//! At the limit, the connections that have been idle longest are evicted (LRU), so that a client that holds many open
//! cannot lock others out. If none can be evicted, the new connection is refused with a 503.

use std::{io::ErrorKind, net::IpAddr, sync::Arc, time::Duration};

use foldhash::HashMap;
use http::StatusCode;
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::{
    io::AsyncWriteExt,
    net::TcpStream,
    sync::Semaphore,
    task::coop::consume_budget,
    time::{Instant, timeout},
};

use crate::{
    call::error::Code,
    protocol::{envelope::ErrorEnvelope, route::Dialect},
    server::{connection::state::DownstreamConnection, listener::Listener},
};

/// A connection that has been idle for less than this may well have a request on its way.
const MIN_IDLE_TO_EVICT: Duration = Duration::from_millis(500);
/// A scan for idle connections visits them all. To amortise that, it evicts `max / EVICTION_BATCH_DIVISOR` at once.
const EVICTION_BATCH_DIVISOR: usize = 8;
/// The pause after a scan that found too few idle connections.
const FAILED_SCAN_BACKOFF: Duration = Duration::from_millis(50);
/// How many refused connections may be kept open to be sent a 503. Further ones are closed without a response.
const MAX_CONCURRENT_REFUSALS: usize = 4096;
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(5);
/// A refused caller that is silent for this long is taken to have sent its whole request.
const REFUSAL_IDLE_TIMEOUT: Duration = Duration::from_millis(500);

/// The open connections of one port, by id.
#[derive(Default)]
struct ConnectionTable {
    connections: HashMap<u64, Arc<DownstreamConnection>>,
    /// How many evicted connections have not yet closed.
    closing: usize,
    last_id: u64,
    last_failed_scan: Option<Instant>,
}

/// A connection's entry in its port's table. Dropping it frees the slot.
pub struct ConnectionSlot {
    pub connection: Arc<DownstreamConnection>,
    table: Arc<Mutex<ConnectionTable>>,
    id: u64,
}

/// Accepts connections up to a limit, and refuses the rest.
#[derive(Clone)]
pub struct Acceptor {
    refusal_permits: Arc<Semaphore>,
    refused: IntCounter,
    /// The error message for refused callers.
    message: &'static str,
}

impl Acceptor {
    pub fn new(refused: IntCounter, message: &'static str) -> Self {
        Self { refusal_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_REFUSALS)), refused, message }
    }

    /// Passes each connection that gets a slot to `serve`. `max` is called each time, since a reload may change the limit.
    pub async fn accept(
        self,
        listener: Listener,
        max: impl Fn() -> usize,
        mut serve: impl FnMut(TcpStream, IpAddr, ConnectionSlot),
    ) {
        let table = Arc::default();
        let admit = |stream, peer| match ConnectionSlot::acquire(&table, max()) {
            Some(slot) => serve(stream, peer, slot),
            None => self.refuse(stream),
        };
        listener.accept(admit).await;
    }

    /// Counts a refusal, and answers it with a 503 in the background.
    pub fn refuse(&self, stream: TcpStream) {
        self.refused.inc();
        if let Ok(permit) = self.refusal_permits.clone().try_acquire_owned() {
            let responding = timeout(REFUSAL_TIMEOUT, respond_overloaded(stream, self.message));
            tokio::spawn(async { (responding.await, permit).0 });
        }
    }
}

impl ConnectionSlot {
    fn acquire(table: &Arc<Mutex<ConnectionTable>>, max: usize) -> Option<Self> {
        let (id, connection) = table.lock().admit(max, Instant::now())?;
        Some(Self { connection, table: table.clone(), id })
    }

    /// A slot in a table of its own, for an in-memory connection.
    #[cfg(feature = "testing")]
    pub fn detached() -> Self {
        Self::acquire(&Arc::default(), 1).expect("an empty table has room")
    }
}

impl ConnectionTable {
    fn admit(&mut self, max: usize, now: Instant) -> Option<(u64, Arc<DownstreamConnection>)> {
        if self.connections.len() >= max
            && self.closing < max
            && self.last_failed_scan.is_none_or(|at| at + FAILED_SCAN_BACKOFF <= now)
        {
            self.evict_idle(self.connections.len() - max + max.div_ceil(EVICTION_BATCH_DIVISOR), now);
        }
        (self.connections.len() < max).then(|| {
            self.last_id += 1;
            (self.last_id, self.connections.entry(self.last_id).or_insert(DownstreamConnection::new(now)).clone())
        })
    }

    /// Evicts up to `count` connections, longest idle first.
    fn evict_idle(&mut self, count: usize, now: Instant) {
        let idle = self.connections.iter().filter_map(|(id, connection)| Some((connection.idle_since()?, *id)));
        let mut idle: Vec<_> = idle.filter(|(since, _)| *since + MIN_IDLE_TO_EVICT <= now).collect();
        idle.sort_unstable();
        self.last_failed_scan = (idle.len() < count).then_some(now);
        for connection in idle.iter().take(count).filter_map(|(_, id)| self.connections.remove(id)) {
            connection.evict();
            self.closing += 1;
        }
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        let table = &mut *self.table.lock();
        table.closing -= usize::from(table.connections.remove(&self.id).is_none());
    }
}

/// Sends a 503 over HTTP/1.1, after the request has begun to arrive: clients treat an earlier response as a protocol error.
///
/// TLS and HTTP/2 connections are only closed, since their handshakes would take the memory that the limit protects.
async fn respond_overloaded(mut stream: TcpStream, message: &str) -> Option<()> {
    let mut first = [0; 32];
    stream.peek(&mut first).await.ok().filter(|_| first[0].is_ascii_uppercase() && !first.starts_with(b"PRI"))?;
    let dialect = Dialect::of(String::from_utf8_lossy(&first).split(' ').nth(1).unwrap_or_default());
    let (status, code) = (StatusCode::SERVICE_UNAVAILABLE, Code::Overloaded.name());
    let body = ErrorEnvelope { dialect, status, code, message }.body();
    let head = format!(
        "HTTP/1.1 {status}\r\ncontent-type: application/json\r\ncontent-length: {}\r\nretry-after: 1\r\nconnection: close\r\n\r\n",
        body.len()
    );
    stream.write_all(&[head.as_bytes(), &body].concat()).await.and(stream.shutdown().await).ok()?;
    // Closing with the request unread would reset the connection.
    loop {
        timeout(REFUSAL_IDLE_TIMEOUT, stream.readable()).await.ok()?.ok()?;
        let read = stream.try_read(&mut [0; 16 << 10]);
        match read {
            Ok(1..) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => return None,
        }
        consume_budget().await;
    }
}
