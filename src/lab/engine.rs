//! A simulated engine with vLLM's routes, shapes and metrics. It runs no model.
//!
//! Requests wait in order for a seat, are prefilled one at a time, less what the prefix cache holds,
//! and then decode side by side. Each word is a function of all the text before it, so an answer is
//! repeatable, and one that is continued equals one that was never broken.

mod ask;
mod cache;
mod config;
mod fault;
mod machine;
mod shapes;

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body::Frame;
use http_body_util::{BodyExt, Full, Limited, StreamBody, combinators::UnsyncBoxBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use serde_json::{Value, json};
use tokio::time::Instant;

use self::{
    ask::Ask,
    fault::{Fault, Mishap},
    machine::Generation,
    shapes::Shapes,
};
pub use self::{
    cache::PrefixCache,
    config::{Capacity, Config},
    machine::Machine,
};
use crate::{
    protocol::{headers, route::Route},
    upstream::net::Io,
};

const MAX_BODY: usize = 64 << 20;

type Reply = Response<UnsyncBoxBody<Bytes, io::Error>>;

/// Serves one connection.
pub async fn serve(stream: impl Io + 'static, machine: Arc<Machine>) {
    let service = service_fn(|request| async {
        let mut reply = answer(&machine, request).await?;
        reply.headers_mut().insert("x-simulated", HeaderValue::from_static("true"));
        Ok::<_, io::Error>(reply)
    });
    // Like the real ones, it closes a connection that has been idle for 5 s.
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(5));
    drop(builder.serve_connection(TokioIo::new(stream), service).await);
}

async fn answer(machine: &Arc<Machine>, request: Request<Incoming>) -> io::Result<Reply> {
    let (head, body) = request.into_parts();
    let (config, route) = (&machine.config, Route::of(&head.method, head.uri.path()));
    let Ok(body) = Limited::new(body, MAX_BODY).collect().await else {
        return Ok(error(StatusCode::PAYLOAD_TOO_LARGE, "the body is too large, or was cut short"));
    };
    Ok(match (&head.method, head.uri.path()) {
        _ if Instant::now() < machine.ready_at => {
            error(StatusCode::SERVICE_UNAVAILABLE, "the simulated model is loading")
        }
        (&Method::GET, "/health") => whole(StatusCode::OK, "text/plain", String::new()),
        (&Method::GET, "/metrics") if !config.no_metrics => {
            whole(StatusCode::OK, prometheus::TEXT_FORMAT, machine.metrics())
        }
        (&Method::GET, "/v1/models") => {
            let model =
                json!({"id": config.model, "object": "model", "created": 0, "owned_by": "vllm", "simulated": true});
            json_reply(StatusCode::OK, &json!({"object": "list", "data": [model]}))
        }
        _ if !route.is_parsed() => error(StatusCode::NOT_FOUND, "the simulated engine has no such route"),
        _ => match Ask::parse(route, &body.to_bytes(), config) {
            Ok(ask) => generate(machine, ask).await?,
            Err(problem) => error(StatusCode::BAD_REQUEST, &problem),
        },
    })
}

async fn generate(machine: &Arc<Machine>, ask: Ask) -> io::Result<Reply> {
    let serial = machine.count_request();
    let fault = machine.config.faults.iter().find(|fault| fault.strikes(serial)).copied();
    if let Some(Fault { mishap: Mishap::Status(status), retry_after, .. }) = fault {
        let mut reply = error(status, "a scripted fault");
        reply.headers_mut().extend(retry_after.map(|wait| (header::RETRY_AFTER, wait.as_secs().into())));
        return Ok(reply);
    }
    let Some(generation) = machine.admit(&ask) else {
        return Ok(error(StatusCode::SERVICE_UNAVAILABLE, "the queue is full"));
    };
    let mut run = Run { generation, shapes: Shapes::new(ask, serial), fault };
    if !run.shapes.ask.stream {
        return Ok(loop {
            match run.step().await? {
                Step::Word(_) => {}
                Step::Done => break json_reply(StatusCode::OK, &run.shapes.whole(&run.generation)),
                Step::Error => break error(StatusCode::INTERNAL_SERVER_ERROR, "a scripted fault"),
                Step::Close => break whole(StatusCode::OK, "application/json", "{\"id\":".to_owned()),
            }
        });
    }
    // As in vLLM, the 200 goes out before any work is done.
    let events = stream::try_unfold(Some(run), |run| async {
        let Some(mut run) = run else { return Ok(None) };
        let (text, goes_on) = match run.step().await? {
            Step::Word(word) => (run.shapes.word(word, &run.generation), true),
            Step::Done => (run.shapes.ending(&run.generation), false),
            Step::Error => (run.shapes.failure(), false),
            Step::Close => return Ok(None),
        };
        Ok(Some((Frame::data(Bytes::from(text)), goes_on.then_some(run))))
    });
    let mut reply = Response::new(StreamBody::new(events).boxed_unsync());
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream; charset=utf-8"));
    Ok(reply)
}

/// A generation, and the fault that may befall it.
struct Run {
    generation: Generation,
    shapes: Shapes,
    fault: Option<Fault>,
}

enum Step {
    Word(&'static str),
    Done,
    Error,
    Close,
}

impl Run {
    /// An error breaks the connection.
    async fn step(&mut self) -> io::Result<Step> {
        match self.fault.filter(|fault| fault.after <= self.generation.produced()).map(|fault| fault.mishap) {
            None => Ok(self.generation.next().await.map_or(Step::Done, Step::Word)),
            Some(Mishap::Error | Mishap::Status(_)) => Ok(Step::Error),
            Some(Mishap::Close) => Ok(Step::Close),
            Some(Mishap::Stall) => std::future::pending().await,
            Some(Mishap::Reset) => {
                // Lets what was generated so far go out.
                tokio::task::yield_now().await;
                Err(io::ErrorKind::ConnectionReset.into())
            }
        }
    }
}

fn error(status: StatusCode, message: &str) -> Reply {
    json_reply(status, &shapes::error(status, message))
}

fn json_reply(status: StatusCode, body: &Value) -> Reply {
    whole(status, "application/json", body.to_string())
}

fn whole(status: StatusCode, kind: &str, body: String) -> Reply {
    let mut reply = Response::new(Full::new(Bytes::from(body)).map_err(|never| match never {}).boxed_unsync());
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, headers::value(kind.to_owned()));
    reply
}
