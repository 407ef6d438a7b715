//! The running gateway: its listeners and its threads.

pub mod acceptor;
pub mod admin;
pub mod connection;
mod critical_path;
mod handshake;
pub mod listener;
mod metrics;
mod status;
mod workers;

use std::{fmt, io, net::SocketAddr, sync::Arc, time::Duration};

use futures_util::FutureExt;
use tokio::{sync::Notify, time::timeout};

use self::{acceptor::Acceptor, critical_path::CriticalPathThread, listener::Listener, workers::Workers};
use crate::{app::App, call::drain::Stage, policy::Policy, runtime::descriptors, stack, upstream::net::Tcp};

const MAX_ADMIN_CONNECTIONS: usize = 256;
const ADMIN_FULL_MESSAGE: &str = "the admin port has as many busy connections as it may; try again shortly";
const GATEWAY_FULL_MESSAGE: &str =
    "the gateway has as many busy connections as it may (`server.max_connections`); try again shortly";
const SPAN_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// A gateway whose ports are open.
///
/// ```
/// use sluicegate::{Gateway, Policy};
///
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let policy: Policy = "
/// server: {listen: 127.0.0.1:0, admin: 127.0.0.1:0}
/// pools: {llama: {backends: 127.0.0.1:8000}}
/// ".parse()?;
/// let gateway = Gateway::bind(policy)?;
/// println!("listening on {}", gateway.address());
/// # let stop = async {};
/// gateway.run(stop).await?;
/// # Ok(())
/// # }
/// ```
pub struct Gateway {
    app: Arc<App>,
    listener: Listener,
    admin: Listener,
}

impl fmt::Debug for Gateway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gateway")
            .field("address", &self.address())
            .field("admin_address", &self.admin_address())
            .finish_non_exhaustive()
    }
}

impl Gateway {
    /// Opens the policy's ports. Callers are served once [`run`](Self::run) is awaited.
    ///
    /// # Errors
    ///
    /// If a port or `server.data_dir` cannot be opened, or an `OTEL_*` variable is invalid.
    pub fn bind(policy: Policy) -> io::Result<Self> {
        let listener = Listener::bind(policy.settings.server.listen.0, "`--listen` or `server.listen`")?;
        let admin = Listener::bind(policy.settings.server.admin.0, "`--admin` or `server.admin`")?;
        descriptors::check_room_for(policy.settings.server.max_connections.0);
        let app = App::new(policy, Arc::new(Tcp), Box::new(io::stdout())).map_err(io::Error::other)?;
        Ok(Self { app: Arc::new(app), listener, admin })
    }

    /// Where callers connect.
    #[must_use]
    pub fn address(&self) -> SocketAddr {
        self.listener.address
    }

    /// Where probes, metrics and status are served.
    #[must_use]
    pub fn admin_address(&self) -> SocketAddr {
        self.admin.address
    }

    /// Notify this to reload the policy's file.
    pub(crate) fn reload_trigger(&self) -> Arc<Notify> {
        self.app.reload_now.clone()
    }

    /// Serves until `stop` resolves, and then drains: it fails `/readyz`, takes requests for three more seconds, and
    /// lets those in flight finish within `server.drain_timeout`.
    ///
    /// The gateway starts its own threads: the workers, which serve requests, and one for the queues' timers and the
    /// store's connection. The admin port, health checks, discovery, reloading, jobs and span export run on the tokio runtime
    /// that awaits this, so a pause in that runtime delays them but does not stall requests.
    ///
    /// # Errors
    ///
    /// If the threads cannot be started.
    pub async fn run(self, stop: impl Future<Output = ()>) -> io::Result<()> {
        self.run_until(stop.map(|()| Stage::Leaving)).await
    }

    /// Like [`run`](Self::run), but `stop` gives the stage at which draining begins.
    pub(crate) async fn run_until(self, stop: impl Future<Output = Stage>) -> io::Result<()> {
        let Self { app, listener, admin } = self;
        let critical_path = CriticalPathThread::start()?;
        let mut tasks = app.spawn_background(&critical_path.runtime);
        tasks.spawn("job runner", app.clone().run_jobs(stack::build));
        let admin_app = app.clone();
        let acceptor = |reason| Acceptor::new(app.telemetry.metrics.refused_connections.clone(), reason);
        let serve = move |stream, peer, slot| drop(tokio::spawn(admin::serve(stream, peer, slot, admin_app.clone())));
        tasks.spawn("admin listener", acceptor(ADMIN_FULL_MESSAGE).accept(admin, || MAX_ADMIN_CONNECTIONS, serve));
        let workers = Workers::start(&app, listener, acceptor(GATEWAY_FULL_MESSAGE))?;
        app.drain.advance(stop.await);
        app.drain.reaches(Stage::Drained).await;
        workers.join().await;
        if let Some(exporter) = &app.telemetry.exporter {
            drop(timeout(SPAN_FLUSH_TIMEOUT, exporter.flush()).await);
        }
        let telemetry = app.telemetry.clone();
        Ok(tokio::task::spawn_blocking(move || telemetry.wait_until_written()).await?)
    }
}
