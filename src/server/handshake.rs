//! The server side of the TLS handshake with a caller.

use std::{net::IpAddr, sync::Arc, time::Duration};

use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use x509_cert::{
    Certificate,
    der::Decode,
    ext::pkix::{SubjectAltName, name::GeneralName},
};

use crate::upstream::net;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// Anyone can fail a handshake, so at most one failure is logged in each interval.
const FAILURE_LOG_INTERVAL: Duration = Duration::from_secs(1);
const PLAINTEXT_RESPONSE: &[u8] =
    b"HTTP/1.1 400 Bad Request\r\ncontent-type: text/plain\r\nconnection: close\r\n\r\nthis port speaks TLS; use https://\n";

/// `None` if the handshake fails or times out. A caller that speaks plain HTTP is told to use HTTPS.
pub async fn accept(mut stream: TcpStream, peer: IpAddr, config: Arc<ServerConfig>) -> Option<TlsStream<TcpStream>> {
    let handshake = async {
        let mut first = [0];
        // A TCP probe connects and sends nothing, which is not worth logging.
        stream.peek(&mut first).await.ok().filter(|read| *read > 0)?;
        if first[0].is_ascii_uppercase() {
            stream.write_all(PLAINTEXT_RESPONSE).await.and(stream.shutdown().await).ok()?;
            drop(tokio::io::copy(&mut (&mut stream).take(1 << 20), &mut tokio::io::sink()).await);
            return None;
        }
        TlsAcceptor::from(config)
            .accept(stream)
            .await
            .inspect_err(|error| log_failure(peer, &net::root_cause(error)))
            .ok()
    };
    timeout(HANDSHAKE_TIMEOUT, handshake).await.ok()?
}

/// The URIs, DNS names and e-mail addresses in the caller's certificate, or its common name if it has no alternative names.
pub fn certificate_names(stream: &TlsStream<TcpStream>) -> Option<Arc<[String]>> {
    let certificate = Certificate::from_der(stream.get_ref().1.peer_certificates()?.first()?).ok()?;
    let certificate = certificate.tbs_certificate();
    let Some((_, SubjectAltName(names))) = certificate.get_extension().ok()? else {
        return Some([certificate.subject().common_name().ok()??.value().into_owned()].into());
    };
    let text = |name| match name {
        GeneralName::UniformResourceIdentifier(name) | GeneralName::DnsName(name) | GeneralName::Rfc822Name(name) => {
            Some(name.to_string())
        }
        _ => None,
    };
    Some(names.into_iter().filter_map(text).collect())
}

fn log_failure(peer: IpAddr, problem: &str) {
    static LAST_LOGGED: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last = LAST_LOGGED.lock();
    if last.is_none_or(|at| at.elapsed() >= FAILURE_LOG_INTERVAL) {
        *last = Some(Instant::now());
        tracing::warn!(%peer, problem, "a caller's TLS handshake failed");
    }
}
