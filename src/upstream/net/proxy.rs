//! Tunnels through the proxy that `HTTPS_PROXY` names, for servers outside the operator's own network.

use std::{io, sync::LazyLock};

use futures_util::future::BoxFuture;
use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Io, Network, dial};
use crate::policy::Endpoint;

const MAX_HEAD_BYTES: usize = 16 << 10;

/// `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`, in either case, as curl reads them.
static PROXIES: LazyLock<Matcher> = LazyLock::new(Matcher::from_env);

/// A network whose connections to one `https://` server are tunnelled with `CONNECT`, if the environment says so.
#[derive(Debug)]
pub struct ThroughProxy<'a> {
    network: &'a dyn Network,
    proxy: Option<Intercept>,
}

impl<'a> ThroughProxy<'a> {
    pub fn to(server: &Endpoint, network: &'a dyn Network) -> Self {
        let uri = server.to_string().parse::<Uri>().ok().filter(|_| server.is_tls());
        Self { network, proxy: uri.and_then(|uri| PROXIES.intercept(&uri)) }
    }

    async fn tunnel(&self, proxy: &Intercept, host: &str, port: u16) -> io::Result<Box<dyn Io>> {
        let address: Endpoint = proxy.uri().to_string().parse().map_err(io::Error::other)?;
        let mut stream = dial(self.network, &address, None).await?;
        let target = if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
        let credential = proxy.basic_auth().and_then(|value| value.to_str().ok());
        let credential = credential.map(|value| format!("proxy-authorization: {value}\r\n")).unwrap_or_default();
        stream.write_all(format!("CONNECT {target} HTTP/1.1\r\nhost: {target}\r\n{credential}\r\n").as_bytes()).await?;
        stream.flush().await?;
        // In TLS the client speaks first, so nothing follows the head.
        let mut head = Vec::new();
        while head.len() < MAX_HEAD_BYTES && stream.read_buf(&mut head).await? > 0 {
            let mut headers = [httparse::EMPTY_HEADER; 64];
            let mut response = httparse::Response::new(&mut headers);
            match (response.parse(&head).map_err(io::Error::other)?.is_complete(), response.code) {
                (true, Some(200..300)) => return Ok(stream),
                (true, code) => return Err(io::Error::other(format!("it answered {}", code.unwrap_or(0)))),
                (false, _) => {}
            }
        }
        Err(io::Error::other("it gave no answer"))
    }
}

impl Network for ThroughProxy<'_> {
    fn connect<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Box<dyn Io>>> {
        let Some(proxy) = &self.proxy else { return self.network.connect(host, port) };
        Box::pin(async move {
            self.tunnel(proxy, host, port)
                .await
                .map_err(|error| io::Error::other(format!("the proxy in `HTTPS_PROXY`: {error}")))
        })
    }
}
