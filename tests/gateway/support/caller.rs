//! An HTTP client. Dropping a request or its answer hangs up.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{future::BoxFuture, stream};
use http::{HeaderMap, Request, Response, request::Builder};
use http_body::Frame;
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::{
    body::Incoming,
    client::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use sluicegate::testing::Io;
use tokio::task::JoinSet;

use super::*;

/// A request, sent when it is awaited.
pub struct Ask {
    stream: BoxFuture<'static, Box<dyn Io>>,
    head: Builder,
    body: Bytes,
    chunked: bool,
}

impl Ask {
    pub fn new(stream: impl Future<Output = Box<dyn Io>> + Send + 'static, method: &str, path: &str) -> Self {
        let head = Request::builder().method(method).uri(path).header("host", "gateway");
        Self { stream: Box::pin(stream), head, body: Bytes::new(), chunked: false }
    }

    pub fn header(self, name: &str, value: &str) -> Self {
        Self { head: self.head.header(name, value), ..self }
    }

    pub fn key(self, key: &str) -> Self {
        self.header("authorization", &format!("Bearer {key}"))
    }

    pub fn tenant(self, name: &str) -> Self {
        self.header("x-tenant", name)
    }

    pub fn priority(self, class: &str) -> Self {
        self.header("x-sluicegate-priority", class)
    }

    pub fn body(self, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
    }

    /// Sends no Content-Length.
    pub fn chunked(self) -> Self {
        Self { chunked: true, ..self }
    }

    /// Returns at the response's headers.
    pub async fn open(self) -> Open {
        let (mut sender, connection) = http1::handshake(TokioIo::new(self.stream.await)).await.unwrap();
        let mut driver = JoinSet::new();
        driver.spawn(async { drop(connection.await) });
        let body: BoxBody<Bytes, Infallible> = if self.chunked {
            StreamBody::new(stream::iter([Ok(Frame::data(self.body))])).boxed()
        } else {
            Full::new(self.body).boxed()
        };
        Open::of(sender.send_request(self.head.body(body).unwrap()).await.unwrap(), driver)
    }

    pub fn spawn(self) -> tokio::task::JoinHandle<Answer> {
        tokio::spawn(self.into_future())
    }
}

impl IntoFuture for Ask {
    type Output = Answer;
    type IntoFuture = BoxFuture<'static, Answer>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(async { self.open().await.finish().await })
    }
}

/// A connection in HTTP/2.
pub struct Multiplexed(http2::SendRequest<Full<Bytes>>);

impl Multiplexed {
    pub async fn over(stream: impl Io + 'static) -> Self {
        let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(stream)).await.unwrap();
        tokio::spawn(connection);
        Self(sender)
    }

    pub async fn post(&mut self, chat: &Value) -> Open {
        let request = Request::post(format!("http://gateway{CHAT}")).body(chat.to_string().into()).unwrap();
        Open::of(self.0.send_request(request).await.unwrap(), JoinSet::new())
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

/// An answer that is still arriving.
pub struct Open {
    pub answer: Answer,
    body: Incoming,
    _driver: JoinSet<()>,
}

impl Open {
    fn of(response: Response<Incoming>, driver: JoinSet<()>) -> Self {
        let (head, body) = response.into_parts();
        let answer = Answer { status: head.status, headers: head.headers, body: Vec::new(), intact: true };
        Self { answer, body, _driver: driver }
    }

    pub async fn next(&mut self) -> Option<String> {
        let Ok(frame) = self.body.frame().await? else {
            self.answer.intact = false;
            return None;
        };
        let data = frame.into_data().unwrap();
        self.answer.body.extend_from_slice(&data);
        Some(String::from_utf8_lossy(&data).into_owned())
    }

    pub async fn finish(mut self) -> Answer {
        while self.next().await.is_some() {}
        self.answer
    }
}

#[derive(Debug)]
pub struct Answer {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    /// Whether the body ended in good order.
    pub intact: bool,
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn backend(&self) -> &str {
        self.header("x-sluicegate-backend").unwrap().trim_start_matches("http://")
    }

    /// What the cache did, less its name.
    pub fn cached(&self) -> &str {
        self.header("cache-status").unwrap_or_default().trim_start_matches("sluicegate; ")
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {}", self.text()))
    }

    /// The status and `code` of an error.
    pub fn error(&self) -> (u16, String) {
        (self.status.as_u16(), self.json()["error"]["code"].as_str().unwrap_or_default().to_owned())
    }

    #[track_caller]
    pub fn assert_error(&self, status: u16, code: &str, saying: &str) {
        assert_eq!(self.error(), (status, code.to_owned()), "{}", self.text());
        assert!(self.json()["error"]["message"].as_str().unwrap().contains(saying), "{}", self.text());
    }

    /// The data of each event that is JSON.
    pub fn events(&self) -> Vec<Value> {
        self.text().lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data:")?).ok()).collect()
    }

    /// What a streamed or plain chat answer says.
    pub fn content(&self) -> String {
        if self.body.starts_with(b"{") {
            return self.json()["choices"][0]["message"]["content"].as_str().unwrap().to_owned();
        }
        self.events().iter().filter_map(|event| event["choices"][0]["delta"]["content"].as_str()).collect()
    }

    /// The `code` of the error event that ends a stream.
    #[track_caller]
    pub fn stream_error(&self) -> Value {
        assert!(self.status == 200 && self.intact && !self.text().contains("[DONE]"), "{}", self.text());
        self.events().pop().unwrap()["error"]["code"].clone()
    }

    /// The sum of the Prometheus series that start with `prefix`.
    pub fn metric(&self, prefix: &str) -> f64 {
        let series = self.text().lines().filter(|line| line.starts_with(prefix));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }
}
