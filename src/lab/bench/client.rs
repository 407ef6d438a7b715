//! The benchmark's HTTP client, which streams chat completions and times their tokens.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use bytes::{Bytes, BytesMut};
use http::{HeaderValue, header, response::Parts};
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::{conversation::StreamedAnswer, prompts::PromptSource};
use crate::{
    policy::{
        ClientTls, Endpoint,
        units::{Time, round_to_u64},
    },
    protocol::{
        envelope, headers,
        http1::EncodedRequest,
        metrics,
        reply::{PayloadKind, ReplySummary},
        route::Dialect,
        sse,
    },
    stats::{millis, printable},
    upstream::{
        net,
        net::{Connection, Network},
    },
};

const MAX_EVENT_BYTES: usize = 8 << 20;
/// The size of each stream's reservoir sample of inter-token gaps.
const MAX_GAP_SAMPLES: usize = 256;
/// Too many requests, unavailable, and Anthropic's overloaded.
const REFUSAL_STATUSES: [u16; 3] = [429, 503, 529];

/// A client for one endpoint, shared by all of the benchmark's requests.
pub struct BenchClient {
    pub network: Arc<dyn Network>,
    pub endpoint: Endpoint,
    pub model: String,
    pub tls: Option<ClientTls>,
    pub key: Option<HeaderValue>,
    pub prompts: Arc<PromptSource>,
    pub output_tokens: u32,
    pub timeout: Time,
    pub state: BenchClientState,
}

/// What a client learns and accumulates as it runs.
#[derive(Default)]
pub struct BenchClientState {
    /// Whether the endpoint accepts `ignore_eos`, which makes it generate up to `max_tokens`. Other servers reject it.
    can_ignore_eos: bool,
    /// The size of the engine's KV memory, if its metrics say.
    pub(super) kv_tokens: Option<u64>,
    sent: AtomicUsize,
    /// Requests that were sent again because a keep-alive connection failed.
    resent: AtomicUsize,
    /// Idle keep-alive connections.
    idle: Mutex<Vec<Connection>>,
}

/// The measurements of one successful stream. Times are in milliseconds from when the request was due.
#[derive(Default)]
pub struct StreamTimings {
    pub ttft: f64,
    pub last_token: f64,
    pub total: f64,
    /// A reservoir sample of the gaps between token events.
    pub gaps: Vec<f32>,
    /// The number of events that carried output.
    pub events: usize,
    pub input_tokens: Option<u64>,
    /// The prompt tokens that came from a prefix cache, if the endpoint says.
    pub cached_tokens: Option<u64>,
    pub output_tokens: u64,
    pub is_simulated: bool,
}

/// Why a request got no complete answer. Failures of one kind have the same message, so that they can be grouped.
pub(super) enum BenchFailure {
    /// The endpoint had no room, or a rate limit applied.
    Refused {
        message: String,
        retry_after: Option<Duration>,
    },
    Failed(String),
}

impl<T: Into<String>> From<T> for BenchFailure {
    fn from(message: T) -> Self {
        Self::Failed(message.into())
    }
}

impl BenchClient {
    /// Queries `/v1/models` for the kind of engine, and picks the first model listed if `model` is empty.
    pub async fn discover_model(mut self) -> Result<Arc<Self>, String> {
        let fetch = net::fetch(
            &*self.network,
            &self.endpoint,
            self.tls.as_ref(),
            net::get(&self.endpoint, "/v1/models", self.key.as_ref()),
        );
        let response = timeout(Duration::from_secs(10), fetch)
            .await
            .map_err(|_| format!("{} did not answer within 10 s", self.endpoint))?;
        let response =
            response.map_err(|error| format!("cannot reach {}: {}", self.endpoint, net::root_cause(&error)))?;
        let list: Value = serde_json::from_slice(response.body()).unwrap_or_default();
        let mut models = list["data"].as_array().into_iter().flatten();
        let model =
            models.find(|model| model["id"].as_str().is_some_and(|id| self.model.is_empty() || id == self.model));
        self.state.can_ignore_eos =
            model.is_some_and(|model| matches!(model["owned_by"].as_str(), Some("vllm" | "sglang" | "llamacpp")));
        match model.and_then(|model| model["id"].as_str()) {
            Some(id) => id.clone_into(&mut self.model),
            None if matches!(response.status().as_u16(), 401 | 403) && self.model.is_empty() => {
                return Err(format!(
                    "{} answered {}; give a key that it accepts with --api-key",
                    self.endpoint,
                    response.status()
                ));
            }
            None if self.model.is_empty() => {
                return Err(format!(
                    "{}/v1/models ({}) lists no model; choose one with --model",
                    self.endpoint,
                    response.status()
                ));
            }
            None => {}
        }
        // A gateway has no engine's metrics, and would count the request as a failure.
        if self.state.can_ignore_eos && !response.headers().contains_key(headers::TRACE_ID) {
            self.state.kv_tokens = self.fetch_kv_tokens().await;
        }
        Ok(Arc::new(self))
    }

    async fn fetch_kv_tokens(&self) -> Option<u64> {
        let request = net::get(&self.endpoint, "/metrics", self.key.as_ref());
        let fetch = net::fetch(&*self.network, &self.endpoint, self.tls.as_ref(), request);
        let response = timeout(Duration::from_secs(5), fetch).await.ok()?.ok()?;
        metrics::parse_kv_capacity(str::from_utf8(response.body()).ok()?).map(round_to_u64)
    }

    pub(super) fn resent(&self) -> usize {
        self.state.resent.load(Relaxed)
    }

    /// Whether the file of prompts ran out, so that some were sent more than once.
    pub(super) fn has_repeated(&self) -> bool {
        self.prompts.count().is_some_and(|count| self.state.sent.load(Relaxed) > count)
    }

    /// Sends the next prompt once, and times its stream.
    pub(super) async fn stream_chat(self: Arc<Self>, due: Instant) -> Result<StreamTimings, String> {
        let body = self.chat_body(&self.prompts.messages(self.state.sent.fetch_add(1, Relaxed)));
        self.with_timeout(self.exchange(&body, due, None)).await
    }

    /// The body of a streamed chat request.
    pub(super) fn chat_body(&self, messages: &impl Serialize) -> Bytes {
        let mut body = json!({"model": self.model, "messages": messages, "max_tokens": self.output_tokens, "stream": true, "stream_options": {"include_usage": true}});
        if self.state.can_ignore_eos && self.prompts.count().is_none() {
            body["ignore_eos"] = true.into();
        }
        body.to_string().into()
    }

    /// Sends one request and times its stream. The text goes into `answer`, if there is one.
    pub(super) async fn exchange(
        &self,
        body: &Bytes,
        due: Instant,
        answer: Option<&mut StreamedAnswer>,
    ) -> Result<StreamTimings, BenchFailure> {
        let (mut connection, response) = self.send(body).await?;
        let timings = read_stream(&mut connection, response, due, answer).await?;
        self.state.idle.lock().push(connection);
        Ok(timings)
    }

    /// Applies the timeout to a request, and reduces a failure to its message.
    pub(super) async fn with_timeout(
        &self,
        request: impl Future<Output = Result<StreamTimings, BenchFailure>>,
    ) -> Result<StreamTimings, String> {
        let result = timeout(self.timeout.0, request).await;
        let result = result.map_err(|_| format!("timed out after {} (--timeout)", self.timeout))?;
        result.map_err(|(BenchFailure::Refused { message, .. } | BenchFailure::Failed(message))| message)
    }

    /// Sends a request on an idle connection if there is one, and otherwise on a new connection.
    async fn send(&self, body: &Bytes) -> Result<(Connection, Parts), String> {
        let request = || {
            let mut request = net::post(&self.endpoint, "/v1/chat/completions", self.key.as_ref(), body.clone());
            request.headers_mut().insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
            EncodedRequest::to(self.endpoint.authority(), &request)
        };
        let idle =
            std::iter::from_fn(|| self.state.idle.lock().pop()).find_map(|mut idle| idle.is_ready().then_some(idle));
        // The server may have closed the idle connection just as it was reused, so a failure is retried on a new one.
        if let Some(mut idle) = idle {
            if let Ok(response) = idle.send(request()).await {
                return Ok((idle, response));
            }
            self.state.resent.fetch_add(1, Relaxed);
        }
        let mut connection = Connection::open(&*self.network, &self.endpoint, self.tls.as_ref())
            .await
            .map_err(|error| net::root_cause(&error))?;
        let response = connection.send(request()).await.map_err(|error| net::root_cause(&error))?;
        Ok((connection, response))
    }
}

/// Reads a response to its end, and records when each token arrives.
async fn read_stream(
    connection: &mut Connection,
    head: Parts,
    due: Instant,
    mut answer: Option<&mut StreamedAnswer>,
) -> Result<StreamTimings, BenchFailure> {
    let mut buffer = BytesMut::new();
    let is_stream = head.status.is_success() && headers::is_event_stream(&head.headers);
    let mut timings =
        StreamTimings { is_simulated: head.headers.contains_key("x-simulated"), ..StreamTimings::default() };
    let (mut summary, mut is_done) = (ReplySummary::default(), false);
    while let Some(data) = connection.data().await.map_err(|_| "the stream broke")? {
        let (now, mut from) = (millis(due.elapsed()), sse::rescan_from(buffer.len()));
        buffer.extend_from_slice(&data);
        while let Some(length) = sse::frame_len(&buffer, std::mem::take(&mut from)).filter(|_| is_stream) {
            let unit = buffer.split_to(length);
            let Some(event) = sse::SseEvent::parse(&unit) else { continue };
            match summary.read_event(Dialect::OpenAi, &event, None).kind {
                PayloadKind::Token(_) => {
                    timings.record_token(now);
                    if let Some(answer) = &mut answer {
                        answer.push_event(&event.data);
                    }
                }
                PayloadKind::Done => is_done = true,
                PayloadKind::Error { .. } | PayloadKind::Aborted => {
                    return Err(format!("an error event{}", error_suffix(&event.data)).into());
                }
                _ => {}
            }
        }
        if buffer.len() > MAX_EVENT_BYTES {
            return Err("an event larger than 8 MiB".into());
        }
    }
    let status_message = || format!("{}{}", head.status, error_suffix(&buffer));
    match () {
        () if REFUSAL_STATUSES.contains(&head.status.as_u16()) => Err(BenchFailure::Refused {
            message: status_message(),
            retry_after: headers::retry_after(&head.headers, SystemTime::now()),
        }),
        () if !head.status.is_success() => Err(status_message().into()),
        () if !is_stream => Err("the response was not streamed".into()),
        () if !is_done && summary.finished_choices == 0 => Err("the stream ended early".into()),
        () if timings.events == 0 => Err("the response had no tokens".into()),
        () => {
            let output_tokens = summary.usage.output.filter(|count| *count > 0).unwrap_or(timings.events as u64);
            Ok(StreamTimings {
                total: millis(due.elapsed()),
                input_tokens: summary.usage.input.filter(|count| *count > 0),
                cached_tokens: summary.usage.cached,
                output_tokens,
                ..timings
            })
        }
    }
}

/// Formats the message of an error body as `: message`. Empty if it has none.
fn error_suffix(error: &[u8]) -> String {
    envelope::error_message(error).map(|message| format!(": {}", printable(&message))).unwrap_or_default()
}

impl StreamTimings {
    #[expect(clippy::cast_possible_truncation, reason = "f32 is precise enough for a gap")]
    fn record_token(&mut self, now: f64) {
        let gap = (now - std::mem::replace(&mut self.last_token, now)) as f32;
        match self.events {
            0 => self.ttft = now,
            1..=MAX_GAP_SAMPLES => self.gaps.push(gap),
            seen => drop(self.gaps.get_mut(fastrand::usize(..seen)).map(|sample| *sample = gap)),
        }
        self.events += 1;
    }

    /// The mean time per output token (TPOT) after the first. Counts tokens, since an event may carry several.
    pub fn time_per_token(&self) -> Option<f64> {
        (self.output_tokens > 1 && self.events > 1)
            .then(|| (self.last_token - self.ttft) / (self.output_tokens - 1) as f64)
    }
}
