//! A backend that answers from a script, and remembers what it was sent.

use std::{
    collections::{HashMap, VecDeque},
    io,
    sync::Arc,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, Method, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody, combinators::UnsyncBoxBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use sluicegate::testing::Io;

use super::*;

#[derive(Clone)]
enum Step {
    Send(Bytes),
    Sleep(Duration),
    Reset,
}

/// One response.
#[derive(Clone)]
pub struct Script {
    /// `None` breaks the connection instead of answering.
    status: Option<u16>,
    headers: Vec<(&'static str, String)>,
    delay: Duration,
    steps: VecDeque<Step>,
    endless: Option<(Duration, Bytes)>,
}

impl Script {
    pub fn bare(status: u16) -> Self {
        Self { status: Some(status), headers: Vec::new(), delay: Duration::ZERO, steps: VecDeque::new(), endless: None }
    }

    pub fn json(status: u16, body: impl Into<Bytes>) -> Self {
        let body = body.into();
        Self::bare(status)
            .header("content-type", "application/json")
            .header("content-length", &body.len().to_string())
            .send(body)
    }

    pub fn ok() -> Self {
        Self::json(
            200,
            r#"{"choices":[{"message":{"content":"hi"},"finish_reason":"stop"}],"usage":{"prompt_tokens":7,"completion_tokens":3}}"#,
        )
    }

    pub fn error(status: u16) -> Self {
        Self::json(status, json!({"error": {"message": "the engine's words", "code": status}}).to_string())
    }

    pub fn events() -> Self {
        Self::bare(200).header("content-type", "text/event-stream")
    }

    pub fn dropped() -> Self {
        Self { status: None, ..Self::bare(0) }
    }

    pub fn header(mut self, name: &'static str, value: &str) -> Self {
        self.headers.push((name, value.to_owned()));
        self
    }

    /// Waits before the headers.
    pub fn after(self, delay: Duration) -> Self {
        Self { delay, ..self }
    }

    pub fn send(mut self, bytes: impl Into<Bytes>) -> Self {
        self.steps.push_back(Step::Send(bytes.into()));
        self
    }

    pub fn sleep(mut self, duration: Duration) -> Self {
        self.steps.push_back(Step::Sleep(duration));
        self
    }

    pub fn hang(self) -> Self {
        self.sleep(Duration::from_hours(24))
    }

    pub fn reset(self) -> Self {
        let mut script = self.sleep(ms(1));
        script.steps.push_back(Step::Reset);
        script
    }

    /// Ends by sending `bytes` again and again.
    pub fn forever(self, every: Duration, bytes: impl Into<Bytes>) -> Self {
        Self { endless: Some((every, bytes.into())), ..self }
    }

    async fn play(self, working: Option<Arc<()>>) -> io::Result<Response<UnsyncBoxBody<Bytes, io::Error>>> {
        pause(self.delay).await;
        let mut response = Response::builder().status(self.status.ok_or(io::ErrorKind::ConnectionReset)?);
        for (name, value) in self.headers {
            response = response.header(name, value);
        }
        let endless =
            self.endless.into_iter().flat_map(|(every, bytes)| [Step::Sleep(every), Step::Send(bytes)]).cycle();
        let frames = stream::iter(self.steps.into_iter().chain(endless)).filter_map(move |step| {
            let _ = &working;
            async move {
                match step {
                    Step::Send(bytes) => return Some(Ok(Frame::data(bytes))),
                    Step::Reset => return Some(Err(io::ErrorKind::ConnectionReset.into())),
                    Step::Sleep(duration) => pause(duration).await,
                }
                None
            }
        });
        Ok(response.body(UnsyncBoxBody::new(StreamBody::new(frames))).unwrap())
    }
}

async fn pause(duration: Duration) {
    if !duration.is_zero() {
        sleep(duration).await;
    }
}

#[derive(Debug, Clone)]
pub struct Seen {
    pub method: Method,
    pub uri: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub at: Instant,
    /// Which of the mock's connections it came on.
    pub connection: usize,
}

impl Seen {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    pub fn text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }
}

struct State {
    /// The last one repeats.
    scripts: VecDeque<Script>,
    /// What the gateway asks on its own account. These are not counted as calls.
    pages: HashMap<&'static str, Script>,
    seen: Vec<Seen>,
    credentials: Vec<String>,
    page_visits: Vec<String>,
    connections: usize,
}

/// Each response under way holds a copy.
#[derive(Default)]
struct Working(Arc<()>);

#[derive(Clone)]
pub struct Mock {
    state: Arc<Mutex<State>>,
    working: Arc<Working>,
}

impl Mock {
    pub fn new(scripts: impl IntoIterator<Item = Script>) -> Self {
        let pages = [
            ("/health", Script::bare(200)),
            ("/v1/models", Script::json(200, capture("models.json"))),
            ("/metrics", Script::bare(404)),
            ("/props", Script::bare(404)),
            ("/server_info", Script::bare(404)),
            ("/get_server_info", Script::bare(404)),
            ("/tokenize", Script::bare(404)),
        ];
        let state = State {
            scripts: scripts.into_iter().collect(),
            pages: pages.into(),
            seen: Vec::new(),
            credentials: Vec::new(),
            page_visits: Vec::new(),
            connections: 0,
        };
        Self { state: Arc::new(Mutex::new(state)), working: Arc::default() }
    }

    pub fn answer(&self, scripts: impl IntoIterator<Item = Script>) {
        self.state.lock().scripts = scripts.into_iter().collect();
    }

    pub fn page(&self, path: &'static str, script: Script) {
        self.state.lock().pages.insert(path, script);
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.state.lock().seen.clone()
    }

    /// The `Authorization` headers that it was sent, in calls and in the gateway's own requests.
    pub fn credentials(&self) -> Vec<String> {
        self.state.lock().credentials.clone()
    }

    /// How often the gateway has asked for one of its pages.
    pub fn visits(&self, path: &str) -> usize {
        self.state.lock().page_visits.iter().filter(|visited| *visited == path).count()
    }

    /// Makes it list these models, as this kind of engine.
    pub fn lists(&self, owner: &str, models: &[&str]) {
        let data: Vec<_> =
            models.iter().map(|id| json!({"id": id, "object": "model", "created": 1, "owned_by": owner})).collect();
        self.page("/v1/models", Script::json(200, json!({"object": "list", "data": data}).to_string()));
    }

    pub fn last(&self) -> Seen {
        self.seen().pop().expect("the mock was never called")
    }

    pub fn calls(&self) -> usize {
        self.state.lock().seen.len()
    }

    /// Requests that it is still answering.
    pub fn working(&self) -> usize {
        Arc::strong_count(&self.working.0) - 1
    }

    pub async fn serve(self, stream: Box<dyn Io>) {
        let connection = {
            let mut state = self.state.lock();
            state.connections += 1;
            state.connections
        };
        let service = service_fn(|request| self.clone().handle(request, connection));
        drop(http1::Builder::new().serve_connection(TokioIo::new(stream), service).await);
    }

    async fn handle(
        self,
        request: Request<Incoming>,
        connection: usize,
    ) -> io::Result<Response<UnsyncBoxBody<Bytes, io::Error>>> {
        let (head, body) = request.into_parts();
        assert_eq!(head.headers.get_all("host").iter().count(), 1, "most servers insist on one Host");
        let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
        let (script, working) = {
            let mut state = self.state.lock();
            state.credentials.extend(head.headers.get("authorization").map(|key| key.to_str().unwrap().to_owned()));
            let page =
                state.pages.iter().find(|(path, _)| head.uri.path().ends_with(**path)).map(|(_, page)| page.clone());
            if let Some(page) = page {
                state.page_visits.push(head.uri.path().to_owned());
                (page, None)
            } else {
                state.seen.push(Seen {
                    method: head.method,
                    uri: head.uri.to_string(),
                    headers: head.headers,
                    body,
                    at: Instant::now(),
                    connection,
                });
                let script =
                    if state.scripts.len() > 1 { state.scripts.pop_front() } else { state.scripts.front().cloned() };
                (script.unwrap(), Some(self.working.0.clone()))
            }
        };
        script.play(working).await
    }
}

impl Net {
    pub fn mock(&self, name: &str, scripts: impl IntoIterator<Item = Script>) -> Mock {
        let mock = Mock::new(scripts);
        let served = mock.clone();
        self.host(name, move |stream| served.clone().serve(stream));
        mock
    }
}
