//! Starts each request's timeline, and emits exactly one record of it, however it ends.

use std::{borrow::Cow, sync::Arc};

use http::StatusCode;
use tokio::time::Instant;

use crate::{
    call::{
        Handler, HttpRequest, Inbound,
        drain::{InFlightGuard, InFlightRequests},
        error::{Code, Error},
        reply::{End, Outcome, Progress, Reply},
        timeline::{PhaseKind, RequestRecord, Sampler, Timeline, TraceContext},
    },
    layers::Middleware,
    protocol::{headers, route::Route},
    telemetry::{
        OpenRequestKey, Recorder,
        finished::{Finished, RequestEnd, RequestInfo},
    },
};

const MAX_PATH_BYTES: usize = 200;

#[derive(Clone)]
pub struct Observe {
    pub recorder: Arc<Recorder>,
    pub requests: Arc<InFlightRequests>,
    /// `None` if tracing is off.
    pub sampler: Option<Sampler>,
    /// Whether callers connect over TLS.
    pub is_tls: bool,
}

impl Middleware<HttpRequest, Box<Inbound>> for Observe {
    async fn call(&self, request: HttpRequest, next: &impl Handler<Box<Inbound>>) -> Result<Reply, Error> {
        let (mut observation, inbound) = self.begin(request);
        let mut reply = next.handle(inbound).await?;
        let is_generating = {
            let record = observation.timeline.for_telemetry();
            add_headers(&record, &mut reply);
            record.streams_from_engine()
        };
        if !is_generating {
            observation.stop_waiting();
        }
        observation.status = Some(reply.status());
        reply.body_mut().on_end(move |outcome| observation.emit(outcome));
        Ok(reply)
    }
}

impl Observe {
    fn begin(&self, request: HttpRequest) -> (Observation, Box<Inbound>) {
        let (head, body) = request.into_parts();
        let path = head.uri.path();
        let route = Route::of(&head.method, path);
        let trace = TraceContext::new(headers::text(&head.headers, &headers::TRACEPARENT), self.sampler);
        let timeline = Timeline::new(route, trace, body.started());
        let observation = Observation {
            recorder: self.recorder.clone(),
            timeline: timeline.clone(),
            head: Some(RequestInfo {
                id: headers::text(&head.headers, &headers::REQUEST_ID).unwrap_or_default().to_owned(),
                method: head.method.clone(),
                scheme: if self.is_tls { "https" } else { "http" },
                path: path[..path.floor_char_boundary(MAX_PATH_BYTES)].to_owned(),
            }),
            status: None,
            open: Some(self.recorder.open(timeline.clone())),
            _in_flight: self.requests.begin(),
        };
        (observation, Box::new(Inbound { head, body, route, timeline }))
    }
}

/// A request whose record is still to be emitted.
struct Observation {
    recorder: Arc<Recorder>,
    timeline: Timeline,
    /// Taken when the record is emitted.
    head: Option<RequestInfo>,
    status: Option<StatusCode>,
    /// Set while the caller is waiting for the gateway or for an engine.
    open: Option<OpenRequestKey>,
    _in_flight: InFlightGuard,
}

impl Observation {
    fn stop_waiting(&mut self) {
        if let Some(key) = self.open.take() {
            self.recorder.close(key);
        }
    }

    fn emit(&mut self, outcome: &Outcome) {
        let Some(head) = self.head.take() else { return };
        self.stop_waiting();
        self.recorder.record(&Finished {
            head: Cow::Owned(head),
            record: Cow::Borrowed(&self.timeline.for_telemetry()),
            progress: Cow::Borrowed(&outcome.progress),
            status: self.status,
            ending: match &outcome.end {
                End::Complete => RequestEnd::Complete,
                End::Failed(error) => RequestEnd::Failed(error.into()),
                End::ClientGone => RequestEnd::ClientGone,
            },
            at: outcome.at,
        });
    }
}

impl Drop for Observation {
    /// The request was dropped before it had a reply.
    fn drop(&mut self) {
        if self.head.is_some() {
            let end = if std::thread::panicking() {
                End::Failed(Error::new(Code::Internal, "panic"))
            } else {
                End::ClientGone
            };
            self.emit(&Outcome { end, at: Instant::now(), progress: Progress::default(), served: None });
        }
    }
}

/// Adds the headers that say what happened, and where to look. They replace those of a gateway behind this one.
fn add_headers(record: &RequestRecord, reply: &mut Reply) {
    let timing = server_timing(record, reply.body().progress());
    let sent = reply.headers_mut();

    sent.insert(headers::SERVER_TIMING, headers::value(timing));
    sent.insert(headers::TRACE_ID, headers::hex(u128::from_be_bytes(record.trace.id.to_bytes())));
    if let Some(last) = record.dispatches().next_back() {
        sent.insert(headers::BACKEND, last.backend.label.clone());
        sent.insert(headers::ATTEMPTS, record.calls().count().into());
    }
}

/// Written digit by digit, since formatting floats would be among the most expensive steps of a request.
fn server_timing(record: &RequestRecord, progress: &Progress) -> String {
    let mut timing = String::with_capacity(128);
    let totals = record.totals(progress, Instant::now());
    // A stream's decoding has only just begun.
    for (kind, duration) in totals.iter().filter(|(kind, _)| *kind != PhaseKind::Decode || progress.tokens.is_none()) {
        let micros = u64::try_from(duration.as_micros()).unwrap_or(u64::MAX);
        let (mut whole, mut fraction) = (itoa::Buffer::new(), itoa::Buffer::new());
        let separator = if timing.is_empty() { "" } else { ", " };
        timing.extend([
            separator,
            kind.name(),
            ";dur=",
            whole.format(micros / 1000),
            ".",
            &fraction.format(1000 + micros % 1000)[1..],
        ]);
    }
    timing
}
