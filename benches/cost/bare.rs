//! A minimal proxy on hyper and tokio: the lower bound on Sluicegate's cost.

use std::net::SocketAddr;

use http::Request;
use hyper::{body::Incoming, client, server, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Mutex,
};

use crate::rig::Result;

/// Gives each caller's connection its own connection to the backend, and inspects nothing.
pub async fn serve(backend: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    eprintln!("serving listen={}", listener.local_addr()?);
    loop {
        tokio::spawn(relay(listener.accept().await?.0, backend));
    }
}

async fn relay(caller: TcpStream, backend: SocketAddr) -> Result<()> {
    let engine = TcpStream::connect(backend).await?;
    caller.set_nodelay(true).and(engine.set_nodelay(true))?;
    let (sender, connection) = client::conn::http1::handshake(TokioIo::new(engine)).await?;
    tokio::spawn(connection);
    let sender = Mutex::new(sender);
    let service = service_fn(|request: Request<Incoming>| async {
        let mut sender = sender.lock().await;
        sender.ready().await?;
        sender.send_request(request).await
    });
    Ok(server::conn::http1::Builder::new().serve_connection(TokioIo::new(caller), service).await?)
}
