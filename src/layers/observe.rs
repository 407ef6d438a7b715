//! Starts each request's timeline, and emits exactly one record of it, however it ends.

use std::{
    borrow::Cow,
    convert::Infallible,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::{Request, StatusCode};
use tokio::time::Instant;
use tower::Service;

use crate::{
    call::{
        Inbound,
        error::{Code, Error},
        reply::{End, Outcome, Progress, Reply},
        timeline::{Kind, Record, Timeline, Trace},
    },
    policy::{Settings, Slo},
    protocol::{headers, route::Route},
    server::connection::state::RequestBody,
    telemetry::{
        Telemetry,
        finished::{Finished, RequestEnd, RequestInfo},
    },
};

const MAX_PATH_BYTES: usize = 200;

#[derive(Clone)]
pub struct Observe<S> {
    inner: S,
    telemetry: Arc<Telemetry>,
    sample: Option<f64>,
    slo: Slo,
}

impl<S> Observe<S> {
    pub fn new(inner: S, telemetry: Arc<Telemetry>, policy: &Settings) -> Self {
        Self { inner, sample: telemetry.sample_ratio(&policy.telemetry), slo: policy.slo, telemetry }
    }
}

impl<S> Service<Request<RequestBody>> for Observe<S>
where
    S: Service<Inbound, Response = Reply, Error = Infallible, Future: Send + 'static>,
{
    type Response = Reply;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Reply, Infallible>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<RequestBody>) -> Self::Future {
        let (head, upload) = request.into_parts();
        let path = head.uri.path();
        let route = Route::of(&head.method, path);
        let trace = Trace::new(headers::text(&head.headers, &headers::TRACEPARENT), self.sample);
        let timeline = Timeline::new(route, trace, upload.started());
        let seen = RequestInfo {
            id: headers::text(&head.headers, &headers::REQUEST_ID).unwrap_or_default().to_owned(),
            method: head.method.clone(),
            path: path[..path.floor_char_boundary(MAX_PATH_BYTES)].to_owned(),
        };
        let mut observation = Observation::begin(self.telemetry.clone(), timeline.clone(), seen, self.slo);
        let response = self.inner.call(Inbound { head, upload, route, timeline });
        Box::pin(async move {
            let Ok(mut reply) = response.await;
            describe(&observation.timeline.record(), &mut reply);
            observation.status = Some(reply.status());
            reply.body_mut().on_end(move |outcome| observation.emit(outcome));
            Ok(reply)
        })
    }
}

struct Observation {
    telemetry: Arc<Telemetry>,
    timeline: Timeline,
    /// Taken when the record is emitted.
    head: Option<RequestInfo>,
    status: Option<StatusCode>,
    slo: Slo,
}

impl Observation {
    fn begin(telemetry: Arc<Telemetry>, timeline: Timeline, head: RequestInfo, slo: Slo) -> Self {
        telemetry.metrics.in_flight.inc();
        Self { telemetry, timeline, head: Some(head), status: None, slo }
    }

    fn emit(&mut self, outcome: &Outcome) {
        let Some(head) = self.head.take() else { return };
        self.telemetry.emit(
            &Finished {
                head: Cow::Owned(head),
                record: Cow::Borrowed(&self.timeline.record()),
                progress: Cow::Borrowed(&outcome.progress),
                status: self.status,
                ending: match &outcome.end {
                    End::Complete => RequestEnd::Complete,
                    End::Failed(error) => RequestEnd::Failed(error.into()),
                    End::ClientGone => RequestEnd::ClientGone,
                },
                at: outcome.at,
            },
            self.slo,
        );
        self.telemetry.metrics.in_flight.dec();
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
            self.emit(&Outcome { end, at: Instant::now(), progress: Progress::default() });
        }
    }
}

/// Adds the headers that say what happened, and where to look. They replace those of a gateway behind this one.
fn describe(record: &Record, reply: &mut Reply) {
    let timing = server_timing(record, reply.body().progress());
    let sent = reply.headers_mut();
    sent.remove(headers::REQUEST_ID);
    sent.insert(headers::SERVER_TIMING, headers::value(timing));
    sent.insert(headers::TRACE_ID, headers::hex(u128::from_be_bytes(record.trace.id.to_bytes())));
    if let Some(last) = record.grants().next_back() {
        sent.insert(headers::BACKEND, last.backend.label.clone());
        sent.insert(headers::ATTEMPTS, record.calls().count().into());
    }
}

/// Written digit by digit, since formatting floats would be among the dearest steps of a request.
fn server_timing(record: &Record, progress: &Progress) -> String {
    let mut timing = String::with_capacity(128);
    let totals = record.totals(progress, Instant::now());
    // A stream's decoding has only just begun.
    for (kind, duration) in totals.iter().filter(|(kind, _)| *kind != Kind::Decode || progress.tokens.is_none()) {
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
