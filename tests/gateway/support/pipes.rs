//! A network of in-memory pipes, on which hosts come and go.

use std::{
    collections::HashMap,
    fmt, io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use clap::Parser;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use sluicegate::testing::{EngineConfig, Io, Network, SimulatedEngine, serve_engine};
use tokio::task::JoinSet;

/// As much as a socket's buffers might hold.
pub const PIPE_BYTES: usize = 64 << 10;

type Serve = Box<dyn Fn(Box<dyn Io>) -> BoxFuture<'static, ()> + Send>;

struct Host {
    /// `None` swallows attempts to connect.
    serve: Option<Serve>,
    connections: JoinSet<()>,
}

#[derive(Clone, Default)]
pub struct Net(Arc<Mutex<HashMap<String, Host>>>, Arc<Mutex<HashMap<String, Vec<IpAddr>>>>);

impl Net {
    pub fn host<F: Future<Output = ()> + Send + 'static>(
        &self,
        name: &str,
        serve: impl Fn(Box<dyn Io>) -> F + Send + 'static,
    ) {
        let serve: Serve = Box::new(move |stream| Box::pin(serve(stream)));
        self.0.lock().insert(name.to_owned(), Host { serve: Some(serve), connections: JoinSet::new() });
    }

    /// A simulated engine, with flags as on the command line.
    pub fn engine(&self, name: &str, flags: &str) -> Arc<SimulatedEngine> {
        let engine = SimulatedEngine::on_network(
            EngineConfig::parse_from(["engine"].into_iter().chain(flags.split_whitespace())),
            Arc::new(self.clone()),
        );
        let served = engine.clone();
        self.host(name, move |stream| serve_engine(stream, served.clone()));
        engine
    }

    /// Breaks the host's connections, and refuses new ones.
    pub fn kill(&self, name: &str) {
        self.0.lock().remove(name);
    }

    /// With no addresses, looking it up fails.
    pub fn name(&self, name: &str, addresses: &[&str]) {
        self.1.lock().insert(name.to_owned(), addresses.iter().map(|address| address.parse().unwrap()).collect());
    }

    /// Looking it up never ends.
    pub fn stall_lookups(&self, name: &str) {
        self.name(name, &["0.0.0.0"]);
    }

    pub fn unname(&self, name: &str) {
        self.1.lock().remove(name);
    }

    pub fn black_hole(&self, name: &str) {
        self.0.lock().insert(name.to_owned(), Host { serve: None, connections: JoinSet::new() });
    }

    pub async fn open(&self, name: &str) -> Box<dyn Io> {
        self.connect(name, 80).await.unwrap()
    }
}

impl Network for Net {
    fn resolve<'a>(&'a self, name: &'a str, port: u16) -> BoxFuture<'a, io::Result<Vec<SocketAddr>>> {
        let found = match self.1.lock().get(name) {
            None => Err(io::Error::other("Name or service not known")),
            Some(addresses) if addresses.is_empty() => Err(io::ErrorKind::TimedOut.into()),
            Some(addresses) if addresses[0].is_unspecified() => return Box::pin(std::future::pending()),
            Some(addresses) => Ok(addresses.iter().map(|ip| (*ip, port).into()).collect()),
        };
        Box::pin(async { found })
    }

    fn connect<'a>(&'a self, name: &'a str, _: u16) -> BoxFuture<'a, io::Result<Box<dyn Io>>> {
        let mut hosts = self.0.lock();
        let Some(host) = hosts.get_mut(name) else {
            return Box::pin(async { Err(io::ErrorKind::ConnectionRefused.into()) });
        };
        let Some(serve) = &host.serve else { return Box::pin(std::future::pending()) };
        let (near, far) = tokio::io::duplex(PIPE_BYTES);
        while host.connections.try_join_next().is_some() {}
        host.connections.spawn(serve(Box::new(far)));
        Box::pin(async { Ok(Box::new(near) as Box<dyn Io>) })
    }
}

impl fmt::Debug for Net {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("pipes")
    }
}
