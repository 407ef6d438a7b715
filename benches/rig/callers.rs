//! Callers that keep to their schedule however slowly they are answered, each on a new connection.

use std::{net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures_util::future::try_join_all;
use http::{Request, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::{
    net::TcpStream,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::Result;

const CALL_TIMEOUT: Duration = Duration::from_secs(45);

/// A streamed request that asks for its usage.
pub struct Ask {
    /// Seconds from the start.
    pub at: f64,
    pub to: SocketAddr,
    pub request: Request<Full<Bytes>>,
}

/// What became of one. Times are in seconds.
pub struct Fate {
    pub sent: f64,
    pub is_served: bool,
    /// From before connecting to its first token, or its refusal.
    pub first: f64,
    pub total: f64,
    usage: Value,
}

impl Fate {
    /// A count in the reply's `usage`, by its JSON pointer.
    pub fn tokens(&self, pointer: &str) -> f64 {
        self.usage.pointer(pointer).and_then(Value::as_f64).unwrap_or(0.0)
    }
}

/// A 503 is not served, nor is a request that takes too long. Anything else but a whole answer is an error.
pub async fn offer(asks: impl IntoIterator<Item = Result<Ask>>) -> Result<Vec<Fate>> {
    let (began, mut callers) = (Instant::now(), Vec::new());
    for ask in asks {
        let ask = ask?;
        let lost = Fate { sent: ask.at, is_served: false, first: f64::NAN, total: f64::NAN, usage: Value::Null };
        sleep_until(began + Duration::from_secs_f64(ask.at)).await;
        callers.push(tokio::spawn(async { timeout(CALL_TIMEOUT, call(ask, || {})).await.unwrap_or(Ok(lost)) }));
    }
    try_join_all(callers).await?.into_iter().collect()
}

/// Sends one request now, with no time limit.
pub async fn call(mut ask: Ask, on_first_token: impl Fn()) -> Result<Fate> {
    let sent = Instant::now();
    let stream = TcpStream::connect(ask.to).await?;
    stream.set_nodelay(true)?;
    // Closed sockets would otherwise use up the ports, and slow the callers.
    stream.set_zero_linger()?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    ask.request.headers_mut().insert("host", ask.to.to_string().parse()?);
    ask.request.headers_mut().insert("content-type", "application/json".parse()?);
    let (head, mut body) = sender.send_request(ask.request).await?.into_parts();

    let (mut text, mut first) = (Vec::new(), None);
    while let Some(frame) = body.frame().await {
        let data = frame?.into_data().unwrap_or_default();
        // SMG sends a comment after 15 s of silence, which is no token.
        if first.is_none() && (!data.starts_with(b":") || memchr::memmem::find(&data, b"data:").is_some()) {
            first = Some(sent.elapsed().as_secs_f64());
            if head.status == StatusCode::OK {
                on_first_token();
            }
        }
        text.extend(data);
    }
    let (text, total) = (String::from_utf8(text)?, sent.elapsed().as_secs_f64());
    let is_served = head.status == StatusCode::OK && text.trim_end().ends_with("[DONE]");
    if !is_served && head.status != StatusCode::SERVICE_UNAVAILABLE {
        return Err(format!("a request was answered {}: {text:.300}", head.status).into());
    }
    let last = text.lines().rev().find_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data:")?).ok());
    let usage = last.map(|mut event| event["usage"].take()).unwrap_or_default();
    Ok(Fate { sent: ask.at, is_served, first: first.unwrap_or(total), total, usage })
}

/// Waits until a router serves a request. SMG takes requests before it has found its workers.
pub async fn serving(to: SocketAddr) -> Result<()> {
    for _ in 0..120 {
        let request = Request::post("/v1/completions")
            .body(r#"{"model":"simulated","prompt":"a","max_tokens":1,"stream":true}"#.into())?;
        if offer([Ok(Ask { at: 0.0, to, request })]).await.is_ok_and(|fates| fates[0].is_served) {
            return Ok(());
        }
        sleep(Duration::from_millis(250)).await;
    }
    Err("a router never served a request".into())
}
