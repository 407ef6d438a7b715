//! A simulated inference engine with vLLM's routes, response formats and metrics. It runs no model.
//!
//! It batches requests as vLLM does: see [`batch`]. Each output word is a hash of all the text before it, so responses
//! are deterministic, and a resumed response equals an uninterrupted one.

mod batch;
mod config;
mod driver;
mod fault;
mod generation;
mod instance;
mod kv_cache;
mod request;
mod response;
mod transfer;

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

pub use self::{
    batch::{BatchProgress, BatchRequest, Batcher, StepPhase},
    config::{EngineCapacity, EngineConfig},
    instance::SimulatedEngine,
    kv_cache::{KvCache, block_keys},
};
use self::{
    config::TransferMode,
    fault::{ScriptedFault, ScriptedFaultKind},
    generation::EngineGeneration,
    request::EngineRequest,
    response::ResponseRenderer,
    transfer::{PromptKv, TransferLeg},
};
use crate::{
    policy::Endpoint,
    protocol::{headers, route::Route},
    upstream::net::Io,
};

const MAX_BODY_BYTES: usize = 64 << 20;

type EngineResponse = Response<UnsyncBoxBody<Bytes, io::Error>>;

/// Serves one connection.
pub async fn serve(stream: impl Io + 'static, engine: Arc<SimulatedEngine>) {
    let service = service_fn(|request| async {
        let mut reply = handle(&engine, request).await?;
        reply.headers_mut().insert("x-simulated", HeaderValue::from_static("true"));
        Ok::<_, io::Error>(reply)
    });
    // Like real engines, close a connection that has been idle for 5 s.
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(Duration::from_secs(5));
    drop(builder.serve_connection(TokioIo::new(stream), service).await);
}

/// Routes one request. An error resets the connection.
async fn handle(engine: &Arc<SimulatedEngine>, request: Request<Incoming>) -> io::Result<EngineResponse> {
    let (head, body) = request.into_parts();
    let (config, route) = (&engine.config, Route::of(&head.method, head.uri.path()));
    let Ok(body) = Limited::new(body, MAX_BODY_BYTES).collect().await else {
        return Ok(error(StatusCode::PAYLOAD_TOO_LARGE, "the body is too large, or was cut short"));
    };
    let own_address = headers::text(&head.headers, &header::HOST).and_then(|host| host.parse::<Endpoint>().ok());
    let rank = headers::text(&head.headers, &headers::DATA_PARALLEL_RANK).and_then(|rank| rank.parse().ok());
    Ok(match (&head.method, head.uri.path()) {
        _ if Instant::now() < engine.ready_at => {
            error(StatusCode::SERVICE_UNAVAILABLE, "the simulated model is loading")
        }
        (&Method::GET, "/health") => buffered_reply(StatusCode::OK, "text/plain", String::new()),
        (&Method::GET, "/metrics") if !config.no_metrics => {
            buffered_reply(StatusCode::OK, prometheus::TEXT_FORMAT, engine.metrics())
        }
        (&Method::GET, "/v1/models") => {
            let owner = if config.is_sglang() { "sglang" } else { "vllm" };
            let model =
                json!({"id": config.model, "object": "model", "created": 0, "owned_by": owner, "simulated": true});
            json_reply(StatusCode::OK, &json!({"object": "list", "data": [model]}))
        }
        (&Method::GET, "/server_info") if config.is_sglang() => {
            let mode = if config.kv_transfer == Some(TransferMode::SglangPrefill) { "prefill" } else { "decode" };
            let port = own_address.as_ref().map(Endpoint::port);
            let info =
                json!({"dp_size": config.ranks, "disaggregation_mode": mode, "disaggregation_bootstrap_port": port});
            json_reply(StatusCode::OK, &info)
        }
        (&Method::GET, path) if let Some(Ok(key)) = path.strip_prefix(transfer::PATH_PREFIX).map(str::parse) => {
            match engine.transfers.serve(key, config.kv_transfer == Some(TransferMode::SglangPrefill)).await {
                Some(kv) => json_reply(StatusCode::OK, &json!(kv)),
                None => error(StatusCode::NOT_FOUND, "no such KV cache is kept here"),
            }
        }
        (&Method::POST, "/tokenize") => {
            let count = request::count_tokens(&serde_json::from_slice(&body.to_bytes()).unwrap_or_default());
            json_reply(StatusCode::OK, &json!({"count": count}))
        }
        _ if !route.is_parsed() => error(StatusCode::NOT_FOUND, "the simulated engine has no such route"),
        _ => match (EngineRequest::parse(route, &body.to_bytes(), config), engine.choose_rank(rank)) {
            (Ok(request), Ok(rank)) => generate(engine, request, rank, own_address.as_ref()).await?,
            (Err(problem), _) | (_, Err(problem)) => error(StatusCode::BAD_REQUEST, &problem),
        },
    })
}

/// Admits a generation request and builds its response, streamed or not, applying any scripted fault.
async fn generate(
    engine: &Arc<SimulatedEngine>,
    request: EngineRequest,
    rank: usize,
    own_address: Option<&Endpoint>,
) -> io::Result<EngineResponse> {
    let serial = engine.count_request();
    let fault = engine.config.faults.iter().find(|fault| fault.applies_to(serial)).copied();
    if let Some(ScriptedFault { kind: ScriptedFaultKind::Status(status), retry_after, .. }) = fault {
        let mut reply = error(status, "a scripted fault");
        reply.headers_mut().extend(retry_after.map(|wait| (header::RETRY_AFTER, wait.as_secs().into())));
        return Ok(reply);
    }
    let Ok(remote_cached) = import_kv(engine, &request).await else {
        return Ok(error(StatusCode::INTERNAL_SERVER_ERROR, "the KV transfer failed"));
    };
    let stalls_after = fault.map(|fault| fault.after);
    let Some(generation) = EngineGeneration::start(&engine.ranks[rank], &request, stalls_after, remote_cached) else {
        return Ok(error(StatusCode::SERVICE_UNAVAILABLE, "the queue is full"));
    };
    let mut running = RunningRequest { generation, renderer: ResponseRenderer::new(request, serial), fault };
    let is_prefill_leg =
        matches!(running.renderer.request.leg, Some(TransferLeg::NixlPrefill | TransferLeg::SglangPrefill { .. }));
    if !running.renderer.request.stream || is_prefill_leg {
        return Ok(loop {
            match running.step().await? {
                GenerationStep::Word(_) => {}
                GenerationStep::Done => break export_kv(engine, &running, rank, own_address).await,
                GenerationStep::Error => break error(StatusCode::INTERNAL_SERVER_ERROR, "a scripted fault"),
                GenerationStep::Close => {
                    break buffered_reply(StatusCode::OK, "application/json", "{\"id\":".to_owned());
                }
            }
        });
    }
    // As in vLLM, the 200 status is sent before any work is done.
    let events = stream::try_unfold(Some(running), |running| async {
        let Some(mut running) = running else { return Ok(None) };
        let (text, has_more) = match running.step().await? {
            GenerationStep::Word(word) => (running.renderer.token_events(word, &running.generation), true),
            GenerationStep::Done => (running.renderer.closing_events(&running.generation), false),
            GenerationStep::Error => (running.renderer.error_events(), false),
            GenerationStep::Close => return Ok(None),
        };
        Ok(Some((Frame::data(Bytes::from(text)), has_more.then_some(running))))
    });
    let mut reply = Response::new(StreamBody::new(events).boxed_unsync());
    reply.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream; charset=utf-8"));
    Ok(reply)
}

/// For a decode leg, fetches the prompt's KV cache, and returns how many tokens to report as cached.
async fn import_kv(engine: &SimulatedEngine, request: &EngineRequest) -> Result<Option<usize>, ()> {
    let Some(TransferLeg::Decode { source, key, rank }) = &request.leg else { return Ok(None) };
    let seconds = (request.prompt.len() / request::TOKEN_BYTES) as f64 / engine.config.capacity.transfer_rate;
    let kv = engine.transfers.import(source, *key, Duration::from_secs_f64(seconds)).await;
    let kv =
        kv.filter(|kv| kv.hash == request.prompt_hash() && rank.is_none_or(|rank| rank == kv.rank as u64)).ok_or(())?;
    // SGLang passes on the prefill engine's count. vLLM may not.
    Ok(Some(if engine.config.is_sglang() { kv.cached_tokens } else { 0 }))
}

/// The response to a finished request that is not streamed. For a prefill leg, the KV cache is offered to a decoder first.
async fn export_kv(
    engine: &SimulatedEngine,
    RunningRequest { generation, renderer, .. }: &RunningRequest,
    rank: usize,
    own_address: Option<&Endpoint>,
) -> EngineResponse {
    let kv = || PromptKv { hash: renderer.request.prompt_hash(), rank, cached_tokens: generation.cached_tokens };
    let mut body = renderer.full_body(generation);
    match (&renderer.request.leg, own_address) {
        (Some(TransferLeg::NixlPrefill), Some(own)) => body["kv_transfer_params"] = engine.transfers.lease(kv(), own),
        (Some(TransferLeg::SglangPrefill { room }), _) => {
            if let Err(problem) = engine.transfers.hand_over(*room, kv()).await {
                return error(StatusCode::INTERNAL_SERVER_ERROR, &problem);
            }
        }
        _ => {}
    }
    json_reply(StatusCode::OK, &body)
}

/// An admitted request, with the scripted fault that applies to it, if any.
struct RunningRequest {
    generation: EngineGeneration,
    renderer: ResponseRenderer,
    fault: Option<ScriptedFault>,
}

/// What a running request does next.
enum GenerationStep {
    Word(&'static str),
    Done,
    /// A scripted fault reports a server error.
    Error,
    /// A scripted fault ends the response early.
    Close,
}

impl RunningRequest {
    /// Waits for the next token, unless the fault is due. An error resets the connection.
    async fn step(&mut self) -> io::Result<GenerationStep> {
        match self.fault.filter(|fault| fault.after <= self.generation.produced()).map(|fault| fault.kind) {
            None => Ok(self.generation.next().await.map_or(GenerationStep::Done, GenerationStep::Word)),
            Some(ScriptedFaultKind::Error | ScriptedFaultKind::Status(_)) => Ok(GenerationStep::Error),
            Some(ScriptedFaultKind::Close) => Ok(GenerationStep::Close),
            Some(ScriptedFaultKind::Stall) => std::future::pending().await,
            Some(ScriptedFaultKind::Reset) => {
                // Let hyper flush the tokens generated so far.
                tokio::task::yield_now().await;
                Err(io::ErrorKind::ConnectionReset.into())
            }
        }
    }
}

fn error(status: StatusCode, message: &str) -> EngineResponse {
    json_reply(status, &response::error(status, message))
}

fn json_reply(status: StatusCode, body: &Value) -> EngineResponse {
    buffered_reply(status, "application/json", body.to_string())
}

fn buffered_reply(status: StatusCode, content_type: &str, body: String) -> EngineResponse {
    let mut reply = Response::new(Full::new(Bytes::from(body)).map_err(|never| match never {}).boxed_unsync());
    *reply.status_mut() = status;
    reply.headers_mut().insert(header::CONTENT_TYPE, headers::value(content_type.to_owned()));
    reply
}
