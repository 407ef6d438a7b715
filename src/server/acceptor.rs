//! Bounds the connections to one port. Each holds some memory even while it does nothing.
//!
//! Idle connections make way for new ones, so that holding many open shuts nobody out.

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

/// A connection that has been idle for less may well have a request on its way.
const LEAST_IDLE: Duration = Duration::from_millis(500);
/// A search goes through all the connections. So it evicts this fraction of them, and one in vain is not repeated soon.
const FRACTION: usize = 8;
const REST: Duration = Duration::from_millis(50);
/// How many callers may be reading their refusal, and for how long. Others are only disconnected.
const REFUSALS: (usize, Duration) = (4096, Duration::from_secs(5));
/// A caller that has been silent for this long has no more to send.
const QUIET: Duration = Duration::from_millis(500);

#[derive(Default)]
struct ConnectionTable {
    clients: HashMap<u64, Arc<DownstreamConnection>>,
    /// Those that were evicted, and have not yet closed.
    leaving: usize,
    serial: u64,
    searched_in_vain: Option<Instant>,
}

/// A connection's place, which is given up when this is dropped.
pub struct ConnectionSlot {
    pub connection: Arc<DownstreamConnection>,
    crowd: Arc<Mutex<ConnectionTable>>,
    serial: u64,
}

/// Turns away connections for which there is no place.
#[derive(Clone)]
pub struct Acceptor {
    permits: Arc<Semaphore>,
    refused: IntCounter,
    /// What callers are told.
    reason: &'static str,
}

impl Acceptor {
    pub fn new(refused: IntCounter, reason: &'static str) -> Self {
        Self { permits: Arc::new(Semaphore::new(REFUSALS.0)), refused, reason }
    }

    /// Hands `serve` each connection for which there is a place. `most` is asked each time, since a reload may change it.
    pub async fn accept(
        self,
        listener: Listener,
        most: impl Fn() -> usize,
        mut serve: impl FnMut(TcpStream, IpAddr, ConnectionSlot),
    ) {
        let crowd = Arc::default();
        let admit = |stream, peer| match ConnectionSlot::among(&crowd, most()) {
            Some(place) => serve(stream, peer, place),
            None => self.refuse(stream),
        };
        listener.accept(admit).await;
    }

    pub fn refuse(&self, stream: TcpStream) {
        self.refused.inc();
        if let Ok(permit) = self.permits.clone().try_acquire_owned() {
            let answering = timeout(REFUSALS.1, answer_busy(stream, self.reason));
            tokio::spawn(async { (answering.await, permit).0 });
        }
    }
}

impl ConnectionSlot {
    fn among(crowd: &Arc<Mutex<ConnectionTable>>, most: usize) -> Option<Self> {
        let (serial, client) = crowd.lock().admit(most, Instant::now())?;
        Some(Self { connection: client, crowd: crowd.clone(), serial })
    }

    /// For a connection that came through no listener.
    #[cfg(feature = "testing")]
    pub fn detached() -> Self {
        Self::among(&Arc::default(), 1).expect("an empty crowd has room")
    }
}

impl ConnectionTable {
    fn admit(&mut self, most: usize, now: Instant) -> Option<(u64, Arc<DownstreamConnection>)> {
        if self.clients.len() >= most && self.leaving < most && self.searched_in_vain.is_none_or(|at| at + REST <= now)
        {
            self.make_room(self.clients.len() - most + most.div_ceil(FRACTION), now);
        }
        (self.clients.len() < most).then(|| {
            self.serial += 1;
            (self.serial, self.clients.entry(self.serial).or_insert(DownstreamConnection::new(now)).clone())
        })
    }

    fn make_room(&mut self, wanted: usize, now: Instant) {
        let idle = self.clients.iter().filter_map(|(serial, client)| Some((client.idle_since()?, *serial)));
        let mut idle: Vec<_> = idle.filter(|(since, _)| *since + LEAST_IDLE <= now).collect();
        idle.sort_unstable();
        self.searched_in_vain = (idle.len() < wanted).then_some(now);
        for client in idle.iter().take(wanted).filter_map(|(_, serial)| self.clients.remove(serial)) {
            client.evict();
            self.leaving += 1;
        }
    }
}

impl Drop for ConnectionSlot {
    fn drop(&mut self) {
        let crowd = &mut *self.crowd.lock();
        crowd.leaving -= usize::from(crowd.clients.remove(&self.serial).is_none());
    }
}

/// It waits for the request, since a client takes an answer that comes sooner for a fault. A caller that begins TLS or
/// HTTP/2 is only disconnected, since their handshakes would take the memory that is lacking.
async fn answer_busy(mut stream: TcpStream, message: &str) -> Option<()> {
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
        timeout(QUIET, stream.readable()).await.ok()?.ok()?;
        let read = stream.try_read(&mut [0; 16 << 10]);
        match read {
            Ok(1..) => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => return None,
        }
        consume_budget().await;
    }
}
