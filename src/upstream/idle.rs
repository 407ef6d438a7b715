//! One worker's idle connections.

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
    call::{backend::ConnectionKey, error::Error, reply::Source},
    upstream::net::{Connection, Network},
};

/// vLLM, SGLang and llama.cpp all close an idle connection after 5 s.
const MAX_IDLE: Duration = Duration::from_secs(4);
/// How long the end of a response may trail its last event.
const TRAILING: Duration = Duration::from_secs(1);

pub struct Connections {
    network: Arc<dyn Network>,
    /// Newest last. There are never more than were once in use together.
    idle: Mutex<HashMap<ConnectionKey, Vec<(Connection, Instant)>>>,
}

impl Connections {
    pub fn start(network: Arc<dyn Network>) -> Arc<Self> {
        let connections = Arc::new(Self { network, idle: Mutex::default() });
        tokio::spawn(Self::sweep(Arc::downgrade(&connections)));
        connections
    }

    pub fn network(&self) -> &dyn Network {
        &*self.network
    }

    pub fn take(&self, key: ConnectionKey, now: Instant) -> Option<Connection> {
        loop {
            let (mut connection, since) = self.idle.lock().get_mut(&key)?.pop()?;
            if now < since + MAX_IDLE && connection.is_ready() {
                return Some(connection);
            }
        }
    }

    /// The source of a response's bytes. It gives the connection back if the response ends well.
    pub fn reading(self: &Arc<Self>, key: ConnectionKey, connection: Connection) -> Box<dyn Source> {
        Box::new(Reading { home: self.clone(), key, connection })
    }

    async fn sweep(connections: Weak<Self>) {
        loop {
            sleep(Duration::from_secs(1)).await;
            let Some(connections) = connections.upgrade() else { return };
            connections.idle.lock().retain(|_, idle| {
                idle.retain(|(_, since)| since.elapsed() < MAX_IDLE);
                !idle.is_empty()
            });
        }
    }
}

struct Reading {
    home: Arc<Connections>,
    key: ConnectionKey,
    connection: Connection,
}

impl Reading {
    fn give_back(mut self) {
        if self.connection.is_ready() {
            self.home.idle.lock().entry(self.key).or_default().push((self.connection, Instant::now()));
        }
    }
}

impl Source for Reading {
    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Bytes>, Error>> {
        self.connection.poll_data(cx).map_err(|error| super::disconnected(&error))
    }

    fn remaining(&self) -> Option<u64> {
        self.connection.remaining()
    }

    fn finish(mut self: Box<Self>) {
        match self.poll_chunk(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(None)) => self.give_back(),
            Poll::Ready(_) => {}
            // The caller does not wait for the last chunk marker, but the connection is worth keeping.
            Poll::Pending => drop(tokio::spawn(timeout(TRAILING, async move {
                if let Ok(None) = self.connection.data().await {
                    self.give_back();
                }
            }))),
        }
    }
}
