//! The beginning of a caller's connection under TLS.

use std::{net::IpAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::upstream::net;

const PATIENCE: Duration = Duration::from_secs(10);
/// Anyone can fail a handshake, so after a failure is logged, others go unlogged for this long.
const QUIET: Duration = Duration::from_secs(1);
const PLAIN_REFUSAL: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\nthis port speaks TLS; use https://\n";

pub async fn accept(mut stream: TcpStream, peer: IpAddr, config: Arc<ServerConfig>) -> Option<TlsStream<TcpStream>> {
    let handshake = async {
        let mut first = [0];
        // A probe that only connects is no failure.
        stream.peek(&mut first).await.ok().filter(|read| *read > 0)?;
        if first[0].is_ascii_uppercase() {
            stream.write_all(PLAIN_REFUSAL).await.and(stream.shutdown().await).ok()?;
            drop(tokio::io::copy(&mut (&mut stream).take(1 << 20), &mut tokio::io::sink()).await);
            return None;
        }
        TlsAcceptor::from(config).accept(stream).await.inspect_err(|error| report(peer, &net::root_cause(error))).ok()
    };
    timeout(PATIENCE, handshake).await.ok()?
}

fn report(peer: IpAddr, problem: &str) {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last = LAST.lock();
    if last.is_none_or(|at| at.elapsed() >= QUIET) {
        *last = Some(Instant::now());
        tracing::warn!(%peer, problem, "a caller's handshake failed");
    }
}
