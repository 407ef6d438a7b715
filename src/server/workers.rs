//! The threads that serve requests.
//!
//! Each has its own runtime, stack and connections to the engines, so both halves of a stream stay on
//! one thread. The first also accepts, and hands new connections to the workers round robin.

use std::{
    io,
    pin::pin,
    sync::Arc,
    thread::{self, JoinHandle},
};

use tokio::{net::TcpStream, sync::oneshot};

use super::{acceptor::Acceptor, connection, handshake};
use crate::{
    app::App,
    call::Peer,
    runtime::{executor, random},
    server::listener::Listener,
    stack,
    upstream::net::Io,
};

/// Dropping this ends the threads, and with them every connection.
pub struct Workers {
    threads: Vec<(oneshot::Sender<()>, JoinHandle<()>)>,
}

impl Workers {
    pub fn start(app: &Arc<App>, listener: Listener, acceptor: Acceptor) -> io::Result<Self> {
        let (mut threads, mut workers) = (Vec::new(), Vec::new());
        for index in 0..app.current().policy.server.workers.count() {
            // Name lookups use the blocking threads too, and a few slow ones must not hold up the rest.
            let runtime = executor::single_threaded().max_blocking_threads(32).build()?;
            let handle = runtime.handle().clone();
            let stack = {
                let _within = handle.enter();
                stack::build(app)
            };
            workers.push((handle, stack));
            let (stop, stopped) = oneshot::channel();
            let thread = thread::Builder::new().name(format!("worker-{index}")).spawn(move || {
                // Trace ids must differ between Pods, which the default seed does not promise.
                fastrand::seed(random::u64());
                drop(runtime.block_on(stopped));
            })?;
            threads.push((stop, thread));
        }

        let first = workers[0].0.clone();
        let (mut turn, app) = (0, app.clone());
        let max_connections = {
            let app = app.clone();
            move || app.current().policy.server.max_connections.0 as usize
        };
        let supervisor = app.supervisor.clone();
        let accepting = acceptor.clone().accept(listener, max_connections, move |stream, peer, slot| {
            turn = (turn + 1) % workers.len();
            let (worker, stack) = workers[turn].clone();
            // A socket belongs to the runtime that polls it, so it moves as a plain one.
            let stream = stream.into_std();
            let tls = app.current().policy.server.tls.as_ref().and_then(|tls| tls.config.0.clone());
            let (drain, acceptor) = (app.drain.clone(), acceptor.clone());
            worker.spawn(async move {
                let stream = stream.and_then(TcpStream::from_std).ok()?;
                connection::guard(pin!(stream.readable()), &slot.connection).await;
                // A client expects a kept connection to be closed at any time, but not a new one.
                if slot.connection.is_leaving() {
                    acceptor.refuse(stream);
                    return None;
                }
                let (stream, certificate): (Box<dyn Io>, _) = match tls {
                    Some(config) => {
                        let mut handshake = Box::pin(handshake::accept(stream, peer, config));
                        let stream =
                            Box::new(Box::pin(connection::guard(handshake.as_mut(), &slot.connection)).await??);
                        let names = handshake::certificate_names(&stream);
                        (stream, names)
                    }
                    None => (Box::new(stream), None),
                };
                connection::serve(stream, Peer { address: peer, certificate, job: None }, slot, stack, Some(drain))
                    .await;
                Some(())
            });
        });
        first.spawn(supervisor.supervise("listener", accepting));
        Ok(Self { threads })
    }

    /// Ends the threads, and waits until what they were serving has been recorded.
    pub async fn join(self) {
        let threads: Vec<JoinHandle<()>> = self.threads.into_iter().map(|(_stop, thread)| thread).collect();
        drop(tokio::task::spawn_blocking(|| threads.into_iter().for_each(|thread| drop(thread.join()))).await);
    }
}
