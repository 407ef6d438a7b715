//! One caller on one connection. Each reply is checked.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::Request;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::{
    body::Incoming,
    client::conn::http1::{self, SendRequest},
};
use hyper_util::rt::TokioIo;
use memchr::memmem;
use tokio::{net::TcpStream, time::Instant};

use crate::{backend, rig::Result};

type Parts = StreamBody<stream::Iter<std::array::IntoIter<Result<Frame<Bytes>, Infallible>, 2>>>;

pub struct Caller {
    sender: SendRequest<Parts>,
    prose: Bytes,
    /// Each request is from one of this many.
    pub tenants: usize,
}

impl Caller {
    /// Its bodies have about this many `bytes`.
    pub async fn connect(address: SocketAddr, bytes: usize) -> Result<Self> {
        const LINE: &str = r#"The keeper said \"mind the gate\" and wound the paddle up, while the water rose against the lower sill and the boat came level.\n"#;
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        stream.set_zero_linger()?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let prose = LINE.repeat((bytes - 150).div_ceil(LINE.len())) + r#""}]}"#;
        Ok(Self { sender, prose: prose.into(), tenants: 1 })
    }

    /// Prompts differ from their first word if their `nonce`s do.
    pub async fn ask(&mut self, nonce: u64) -> Result<()> {
        let reply = self.send("", nonce).await?.collect().await?.to_bytes();
        memmem::find(&reply, b"sluice").map(drop).ok_or_else(|| "a reply had no answer".into())
    }

    /// Reads a whole stream, and returns the longest wait between two of its events.
    pub async fn stream(&mut self) -> Result<Duration> {
        let mut body = self.send(backend::QUICKLY, fastrand::u64(..)).await?;
        let (mut text, mut last, mut longest) = (Vec::new(), None, Duration::ZERO);
        while let Some(frame) = body.frame().await {
            text.extend_from_slice(&frame?.into_data().unwrap_or_default());
            longest = longest.max(last.replace(Instant::now()).map_or(Duration::ZERO, |last| last.elapsed()));
        }
        let is_whole = memmem::find_iter(&text, b"sluice").count() == backend::EVENTS - 1
            && text.trim_ascii_end().ends_with(b"[DONE]");
        if is_whole { Ok(longest) } else { Err("a stream was cut short".into()) }
    }

    /// A slow stream, of which the first event has arrived.
    pub async fn hold(&mut self) -> Result<Incoming> {
        let mut body = self.send(backend::SLOWLY, fastrand::u64(..)).await?;
        body.frame().await.ok_or("a stream had no event")??;
        Ok(body)
    }

    async fn send(&mut self, pace: &str, nonce: u64) -> Result<Incoming> {
        let start = format!(
            r#"{{"model":"bench","stream":{},"max_tokens":100,"temperature":0,"messages":[{{"role":"system","content":"Be brief."}},{{"role":"user","content":"{pace}{nonce:016x} "#,
            !pace.is_empty()
        );
        let request = Request::post("/v1/chat/completions")
            .header("host", "bench")
            .header("authorization", format!("Bearer key-{}", fastrand::usize(..self.tenants)))
            .header("accept", "application/json")
            .header("content-type", "application/json")
            .header("content-length", start.len() + self.prose.len())
            .header("user-agent", "sluicegate-bench")
            .body(StreamBody::new(stream::iter(
                [start.into(), self.prose.clone()].map(|part| Ok(Frame::data(part))),
            )))?;
        self.sender.ready().await?;
        let response = self.sender.send_request(request).await?;
        match response.status().as_u16() {
            200 => Ok(response.into_body()),
            status => Err(format!("a request was answered {status}").into()),
        }
    }
}
