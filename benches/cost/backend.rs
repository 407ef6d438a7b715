//! A mock backend that does as little as it can, with replies of the size that vLLM sends.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Either, Full, StreamBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use memchr::memmem;
use tokio::{net::TcpSocket, time::sleep};
use tower::BoxError;

use crate::rig::Result;

pub const EVENTS_PER_STREAM: usize = 100;
/// The time between events: long enough that each event is a read and a write of its own.
pub const EVENT_INTERVAL: Duration = Duration::from_millis(19);
/// A prompt that begins with one of these is answered with a stream.
pub const FAST_STREAM_MARKER: &str = "Quickly:";
pub const SLOW_STREAM_MARKER: &str = "Slowly:";

const WHOLE_REPLY: &str = r#"{"id":"chatcmpl-5f1c0a7e9b3d4c2e8a6f","object":"chat.completion","created":1700000000,"model":"bench","choices":[{"index":0,"message":{"role":"assistant","content":"The sluice opens at dawn, when the tide has turned and the upper pound is full.","tool_calls":[]},"logprobs":null,"finish_reason":"stop"}],"usage":{"prompt_tokens":250,"total_tokens":268,"completion_tokens":18,"prompt_tokens_details":{"cached_tokens":0}}}"#;
const TOKEN_EVENT: &str = concat!(
    r#"data: {"id":"chatcmpl-5f1c0a7e9b3d4c2e8a6f","object":"chat.completion.chunk","created":1700000000,"model":"bench","choices":[{"index":0,"delta":{"content":" sluice"},"logprobs":null,"finish_reason":null}]}"#,
    "\n\n"
);
const FINAL_EVENTS: &str = concat!(
    r#"data: {"id":"chatcmpl-5f1c0a7e9b3d4c2e8a6f","object":"chat.completion.chunk","created":1700000000,"model":"bench","choices":[{"index":0,"delta":{},"logprobs":null,"finish_reason":"length"}]}"#,
    "\n\ndata: [DONE]\n\n"
);
const MODELS: &str = r#"{"object":"list","data":[{"id":"bench","object":"model","owned_by":"vllm"}]}"#;

/// Starts the backend, which also accepts spans as an OTLP collector would.
pub fn start() -> Result<SocketAddr> {
    let socket = TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let listener = socket.listen(4096)?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            drop(stream.set_nodelay(true));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(answer)));
        }
    });
    Ok(address)
}

async fn answer(request: Request<Incoming>) -> Result<Response<impl Body<Data = Bytes, Error = BoxError>>> {
    let (head, mut body) = request.into_parts();
    let mut gap = None;
    while let Some(frame) = body.frame().await.transpose()? {
        let chunk = frame.into_data().unwrap_or_default();
        let contains = |word: &str| memmem::find(&chunk[..chunk.len().min(2048)], word.as_bytes()).is_some();
        gap = gap.or_else(|| {
            [(FAST_STREAM_MARKER, EVENT_INTERVAL), (SLOW_STREAM_MARKER, 50 * EVENT_INTERVAL)]
                .into_iter()
                .find(|(word, _)| contains(word))
        });
    }
    let Some((_, gap)) = gap else {
        let (status, text) = match head.uri.path() {
            "/v1/chat/completions" => (200, WHOLE_REPLY),
            "/v1/models" => (200, MODELS),
            "/health" | "/v1/traces" => (200, ""),
            _ => (404, ""),
        };
        let response = Response::builder().status(status).header("content-type", "application/json");
        return Ok(response.body(Either::Left(Full::from(text)))?);
    };
    let events = stream::iter(1..=EVENTS_PER_STREAM).then(move |index| async move {
        sleep(gap).await;
        Ok::<_, Infallible>(Frame::data(Bytes::from(if index < EVENTS_PER_STREAM {
            TOKEN_EVENT
        } else {
            FINAL_EVENTS
        })))
    });
    Ok(Response::builder().header("content-type", "text/event-stream").body(Either::Right(StreamBody::new(events)))?)
}
