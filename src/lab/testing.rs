//! Harnesses for this package's own tests and benchmarks: the whole gateway without threads or sockets, and parts of it
//! in isolation.

pub mod fuzz;

use std::{
    io::Write,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use futures_util::future::BoxFuture;
use tokio::{runtime::Handle, time::Instant};

use crate::{
    Policy,
    app::{App, SupervisedTasks},
    balance::{Arrival, Scheduler},
    call::{RoutingHints, tenant::SpentTokens},
    lab::simulate,
    server::{acceptor::ConnectionSlot, admin, connection},
    stack,
};
pub use crate::{
    lab::{
        engine::{EngineCapacity, EngineConfig, SimulatedEngine, serve as serve_engine},
        workload::{AgentTraces, AgentUser, ReplayArgs, SimulationWorkload, WorkloadArgs, WorkloadRequest},
    },
    layers::cache::SemanticHarness,
    runtime::clock::set_wall_clock,
    upstream::net::{Io, Network},
};

type ServeConnection = dyn Fn(Box<dyn Io>, IpAddr) -> BoxFuture<'static, ()> + Send + Sync;

/// A gateway on the current runtime, which may be in paused time.
pub struct InMemoryGateway {
    app: Arc<App>,
    serve: Box<ServeConnection>,
    _tasks: SupervisedTasks,
}

impl InMemoryGateway {
    /// # Errors
    ///
    /// If telemetry cannot be set up.
    pub fn start(policy: Policy, network: Arc<dyn Network>, log: Box<dyn Write + Send>) -> Result<Self, String> {
        let app = Arc::new(App::new(policy, network, log)?);
        let mut tasks = app.spawn_background(&Handle::current());
        tasks.spawn("job runner", app.clone().run_jobs(stack::build));
        let (stack, drain) = (stack::build(&app), app.drain.clone());
        Ok(Self {
            serve: Box::new(move |stream, peer| {
                Box::pin(connection::serve(
                    stream,
                    peer.into(),
                    ConnectionSlot::detached(),
                    stack.clone(),
                    Some(drain.clone()),
                ))
            }),
            _tasks: tasks,
            app,
        })
    }

    /// Serves one client connection from localhost.
    #[must_use]
    pub fn serve(&self, stream: Box<dyn Io>) -> BoxFuture<'static, ()> {
        self.serve_from(stream, Ipv4Addr::LOCALHOST.into())
    }

    /// Serves a connection that comes from `peer`.
    #[must_use]
    pub fn serve_from(&self, stream: Box<dyn Io>, peer: IpAddr) -> BoxFuture<'static, ()> {
        (self.serve)(stream, peer)
    }

    /// Reloads the policy as if its file now held `text`.
    pub fn reload(&self, text: &str) {
        self.app.reload(text.parse().map(|policy: Policy| policy.settings));
    }

    /// Serves one connection to the admin port.
    #[must_use]
    pub fn serve_admin(&self, stream: Box<dyn Io>, peer: IpAddr) -> BoxFuture<'static, ()> {
        Box::pin(admin::serve(stream, peer, ConnectionSlot::detached(), self.app.clone()))
    }

    /// Blocks until the access log and the recording are written.
    pub fn drain_log(&self) {
        self.app.telemetry.wait_until_written();
    }
}

/// A pool's scheduler in isolation, for benchmarking its decisions.
pub struct PoolScheduler(Scheduler<usize>);

/// The routing hints of a scanned request, for [`PoolScheduler::route`].
pub struct ScannedPrompt(Arc<RoutingHints>);

impl ScannedPrompt {
    /// # Errors
    ///
    /// If the body is not a request.
    pub fn read(path: &str, body: &str) -> Result<Self, String> {
        simulate::hints(path, body).map(Self)
    }
}

impl PoolScheduler {
    /// Creates the scheduler of the policy's first pool.
    #[must_use]
    pub fn new(policy: &Policy) -> Self {
        Self(simulate::scheduler(policy.settings.pools[0].clone(), policy.settings.slo, Instant::now()))
    }

    /// Acquires a slot that is never released. Returns the backend's URL, or `None` if the request is queued or
    /// refused.
    pub fn route(&mut self, prompt: &ScannedPrompt, tokens: f64) -> Option<String> {
        let now = Instant::now();
        let pick_request = simulate::pick_request(
            prompt.0.clone(),
            SpentTokens::uncached(tokens, 100.0),
            &self.0.backends.policy,
            now,
        );
        match self.0.arrive(pick_request, || 0, now, &mut Vec::new()) {
            Arrival::Decided(decision) => decision.ok().map(|grant| grant.backend.url.clone()),
            Arrival::Queued(_) => None,
        }
    }
}
