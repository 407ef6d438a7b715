//! The callers. Each reply is checked.

use std::{net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures_util::future::try_join_all;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep},
};

use crate::{Result, backend};

const CONNECTIONS: u32 = 32;
const STREAMS: u32 = 200;

#[derive(Clone, Copy)]
pub enum Load {
    /// Chat requests of this size, not streamed, back to back on each connection.
    Requests { bytes: usize },
    /// The same one each time, which a cache may answer.
    Repeats { bytes: usize },
    /// Streams at 50 events a second each. Their requests' cost is counted with the events'.
    Events,
}

impl Load {
    /// Returns how many requests or events were served.
    pub async fn run(self, address: SocketAddr, length: Duration) -> Result<usize> {
        let (count, until) =
            (if matches!(self, Self::Events) { STREAMS } else { CONNECTIONS }, Instant::now() + length);
        let callers = (0..count).map(|index| {
            tokio::spawn(async move {
                let mut caller = Caller::connect(address).await?;
                match self {
                    Self::Requests { bytes } => caller.requests(bytes, until, || fastrand::u64(..)).await,
                    Self::Repeats { bytes } => caller.requests(bytes, until, || 0).await,
                    Self::Events => caller.stream(backend::GAP * index / count).await,
                }
            })
        });
        try_join_all(callers).await?.into_iter().sum()
    }
}

struct Caller(SendRequest<Full<Bytes>>);

impl Caller {
    async fn connect(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    async fn requests(&mut self, bytes: usize, until: Instant, nonce: fn() -> u64) -> Result<usize> {
        let (prose, mut served) = (prose(bytes), 0);
        while Instant::now() < until {
            self.ask("/v1/chat/completions", &prose, false, nonce()).await?;
            served += 1;
        }
        Ok(served)
    }

    /// `delay` spreads the streams' events over time, as unrelated callers' would be.
    async fn stream(&mut self, delay: Duration) -> Result<usize> {
        sleep(delay).await;
        let reply = self.ask("/v1/chat/completions?stream", &prose(1000), true, fastrand::u64(..)).await?;
        let events = memchr::memmem::find_iter(&reply, b"\n\n").count();
        if events == backend::EVENTS + 1 && reply.ends_with(b"[DONE]\n\n") {
            Ok(events)
        } else {
            Err("a stream was cut short".into())
        }
    }

    async fn ask(&mut self, path: &str, prose: &str, stream: bool, nonce: u64) -> Result<Bytes> {
        let body = format!(
            r#"{{"model":"bench","stream":{stream},"max_tokens":100,"temperature":0,"messages":[{{"role":"system","content":"Be brief."}},{{"role":"user","content":"{nonce:016x} {prose}"}}]}}"#
        );
        let request = Request::post(path)
            .header("host", "bench")
            .header("authorization", "Bearer bench")
            .header("accept", "application/json")
            .header("content-type", "application/json")
            .header("user-agent", "sluicegate-bench")
            .body(Full::from(body))?;
        self.0.ready().await?;
        let response = self.0.send_request(request).await?;
        if response.status() != 200 {
            return Err(format!("a request was answered {}", response.status()).into());
        }
        Ok(response.into_body().collect().await?.to_bytes())
    }
}

/// JSON text that brings a body to about `bytes`, with as many escapes as prose has.
fn prose(bytes: usize) -> String {
    const LINE: &str = r#"The keeper said \"mind the gate\" and wound the paddle up, while the water rose against the lower sill and the boat came level.\n"#;
    LINE.repeat((bytes - 100).div_ceil(LINE.len()))
}
