//! One worker's pool of idle keep-alive connections, by backend address and TLS identity.

use std::{
    sync::{Arc, Weak},
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use foldhash::HashMap;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    call::{backend::ConnectionKey, error::Error, reply::ChunkSource},
    upstream::net::{Connection, Network},
};

/// vLLM, SGLang and llama.cpp all close an idle connection after 5 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
/// How long to wait for the end of a response after its last event, in order to reuse the connection.
const TRAILER_TIMEOUT: Duration = Duration::from_secs(1);

pub struct ConnectionPool {
    network: Arc<dyn Network>,
    /// With when each became idle, newest last. There are never more than were once in use together.
    idle: Mutex<HashMap<ConnectionKey, Vec<(Connection, Instant)>>>,
}

impl ConnectionPool {
    pub fn start(network: Arc<dyn Network>) -> Arc<Self> {
        let connections = Arc::new(Self { network, idle: Mutex::default() });
        tokio::spawn(Self::close_expired(Arc::downgrade(&connections)));
        connections
    }

    pub fn network(&self) -> &dyn Network {
        &*self.network
    }

    /// The most recently used connection that is still open.
    pub fn take(&self, key: ConnectionKey, now: Instant) -> Option<Connection> {
        loop {
            let (mut connection, since) = self.idle.lock().get_mut(&key)?.pop()?;
            if now < since + IDLE_TIMEOUT && connection.is_ready() {
                return Some(connection);
            }
        }
    }

    /// The response body on `connection`, which returns to the pool if the response ends properly.
    pub fn response_body(self: &Arc<Self>, key: ConnectionKey, connection: Connection) -> Box<dyn ChunkSource> {
        Box::new(PooledBody { pool: self.clone(), key, connection })
    }

    async fn close_expired(connections: Weak<Self>) {
        loop {
            sleep(Duration::from_secs(1)).await;
            let Some(connections) = connections.upgrade() else { return };
            connections.idle.lock().retain(|_, idle| {
                idle.retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
                !idle.is_empty()
            });
        }
    }
}

struct PooledBody {
    pool: Arc<ConnectionPool>,
    key: ConnectionKey,
    connection: Connection,
}

impl PooledBody {
    fn release(mut self) {
        if self.connection.is_ready() {
            self.pool.idle.lock().entry(self.key).or_default().push((self.connection, Instant::now()));
        }
    }
}

impl ChunkSource for PooledBody {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>> {
        self.connection.poll_data(cx).map_err(|error| super::exchange::disconnect_error(&error))
    }

    fn remaining(&self) -> Option<u64> {
        self.connection.remaining()
    }

    fn finish(mut self: Box<Self>) {
        match self.poll_chunk(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(None)) => self.release(),
            Poll::Ready(_) => {}
            // The caller does not wait for the last chunk marker, but the connection is worth keeping.
            Poll::Pending => drop(tokio::spawn(timeout(TRAILER_TIMEOUT, async move {
                if let Ok(None) = self.connection.data().await {
                    self.release();
                }
            }))),
        }
    }
}
