//! The load generator's client: one connection, on which every reply is checked.

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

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

use crate::{agent, backend, rig::Result};

type TwoPartBody = StreamBody<stream::Iter<std::array::IntoIter<Result<Frame<Bytes>, Infallible>, 2>>>;

/// The part of the body that is the same in all of a caller's requests.
enum FixedPrompt {
    /// The end of a single message, whose start differs.
    Prose(Bytes),
    /// Everything before the last message of an agent's conversation.
    AgentHistory(Bytes),
}

pub struct Caller {
    sender: SendRequest<TwoPartBody>,
    prompt: FixedPrompt,
    /// Each request uses a random one of these.
    pub keys: Arc<[String]>,
}

pub fn api_keys(count: usize) -> Arc<[String]> {
    (0..count).map(|tenant| format!("key-{tenant}")).collect()
}

impl Caller {
    /// Connects a caller whose requests are one message of prose, in a body of about this many `bytes`.
    pub async fn connect(address: SocketAddr, bytes: usize) -> Result<Self> {
        const LINE: &str = r#"The keeper said \"mind the gate\" and wound the paddle up, while the water rose against the lower sill and the boat came level.\n"#;
        let prose = LINE.repeat((bytes - 150).div_ceil(LINE.len())) + r#""}]}"#;
        Self::connect_with(address, FixedPrompt::Prose(prose.into())).await
    }

    /// Connects a coding agent, whose conversation is generated from `seed`. It does not stream.
    pub async fn connect_agent(address: SocketAddr, seed: u64) -> Result<Self> {
        Self::connect_with(address, FixedPrompt::AgentHistory(agent::history(seed).into())).await
    }

    async fn connect_with(address: SocketAddr, prompt: FixedPrompt) -> Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        stream.set_zero_linger()?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Self { sender, prompt, keys: api_keys(1) })
    }

    /// Sends a request that is not streamed. `nonce` goes at the start of prose, and in an agent's last message.
    pub async fn ask(&mut self, nonce: u64) -> Result<()> {
        let reply = self.send("", nonce).await?.collect().await?.to_bytes();
        memmem::find(&reply, b"sluice").map(drop).ok_or_else(|| "a reply had no answer".into())
    }

    /// Reads a whole stream, and returns the longest wait between two of its events.
    pub async fn stream(&mut self) -> Result<Duration> {
        let mut body = self.send(backend::FAST_STREAM_MARKER, fastrand::u64(..)).await?;
        let (mut text, mut last, mut longest) = (Vec::new(), None, Duration::ZERO);
        while let Some(frame) = body.frame().await {
            text.extend_from_slice(&frame?.into_data().unwrap_or_default());
            longest = longest.max(last.replace(Instant::now()).map_or(Duration::ZERO, |last| last.elapsed()));
        }
        let is_whole = memmem::find_iter(&text, b"sluice").count() == backend::EVENTS_PER_STREAM - 1
            && text.trim_ascii_end().ends_with(b"[DONE]");
        if is_whole { Ok(longest) } else { Err("a stream was cut short".into()) }
    }

    /// Opens a slow stream, and returns it once its first event has arrived.
    pub async fn open_slow_stream(&mut self) -> Result<Incoming> {
        let mut body = self.send(backend::SLOW_STREAM_MARKER, fastrand::u64(..)).await?;
        body.frame().await.ok_or("a stream had no event")??;
        Ok(body)
    }

    async fn send(&mut self, pace: &str, nonce: u64) -> Result<Incoming> {
        let parts: [Bytes; 2] = match &self.prompt {
            FixedPrompt::AgentHistory(history) => [history.clone(), agent::last_message(nonce).into()],
            FixedPrompt::Prose(prose) => {
                let start = format!(
                    r#"{{"model":"bench","stream":{},"max_tokens":100,"temperature":0,"messages":[{{"role":"system","content":"Be brief."}},{{"role":"user","content":"{pace}{nonce:016x} "#,
                    !pace.is_empty()
                );
                [start.into(), prose.clone()]
            }
        };
        let request = Request::post("/v1/chat/completions")
            .header("host", "bench")
            .header("authorization", format!("Bearer {}", self.keys[fastrand::usize(..self.keys.len())]))
            .header("accept", "application/json")
            .header("content-type", "application/json")
            .header("content-length", parts[0].len() + parts[1].len())
            .header("user-agent", "sluicegate-bench")
            .body(StreamBody::new(stream::iter(parts.map(|part| Ok(Frame::data(part))))))?;
        self.sender.ready().await?;
        let response = self.sender.send_request(request).await?;
        match response.status().as_u16() {
            200 => Ok(response.into_body()),
            status => Err(format!("a request was answered {status}").into()),
        }
    }
}
