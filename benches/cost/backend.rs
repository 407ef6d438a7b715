//! A backend that does as little as it can, with replies of the size that vLLM sends.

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

pub const EVENTS: usize = 100;
/// Long enough that each event is a read and a write of its own.
pub const GAP: Duration = Duration::from_millis(19);
/// A prompt that begins with one of these is answered with a stream.
pub const QUICKLY: &str = "Quickly:";
pub const SLOWLY: &str = "Slowly:";

const WHOLE: &str = r#"{"id":"chatcmpl-5f1c0a7e9b3d4c2e8a6f","object":"chat.completion","created":1700000000,"model":"bench","choices":[{"index":0,"message":{"role":"assistant","content":"The sluice opens at dawn, when the tide has turned and the upper pound is full.","tool_calls":[]},"logprobs":null,"finish_reason":"stop"}],"usage":{"prompt_tokens":250,"total_tokens":268,"completion_tokens":18,"prompt_tokens_details":{"cached_tokens":0}}}"#;
const EVENT: &str = concat!(
    r#"data: {"id":"chatcmpl-5f1c0a7e9b3d4c2e8a6f","object":"chat.completion.chunk","created":1700000000,"model":"bench","choices":[{"index":0,"delta":{"content":" sluice"},"logprobs":null,"finish_reason":null}]}"#,
    "\n\n"
);
const LAST: &str = concat!(
    r#"data: {"id":"chatcmpl-5f1c0a7e9b3d4c2e8a6f","object":"chat.completion.chunk","created":1700000000,"model":"bench","choices":[{"index":0,"delta":{},"logprobs":null,"finish_reason":"length"}]}"#,
    "\n\ndata: [DONE]\n\n"
);
const MODELS: &str = r#"{"object":"list","data":[{"id":"bench","object":"model","owned_by":"vllm"}]}"#;

/// It also takes spans, as a collector would.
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
        let says = |word: &str| memmem::find(&chunk[..chunk.len().min(2048)], word.as_bytes()).is_some();
        gap = gap.or_else(|| [(QUICKLY, GAP), (SLOWLY, 50 * GAP)].into_iter().find(|(word, _)| says(word)));
    }
    let Some((_, gap)) = gap else {
        let (status, text) = match head.uri.path() {
            "/v1/chat/completions" => (200, WHOLE),
            "/v1/models" => (200, MODELS),
            "/health" | "/v1/traces" => (200, ""),
            _ => (404, ""),
        };
        let response = Response::builder().status(status).header("content-type", "application/json");
        return Ok(response.body(Either::Left(Full::from(text)))?);
    };
    let events = stream::iter(1..=EVENTS).then(move |index| async move {
        sleep(gap).await;
        Ok::<_, Infallible>(Frame::data(Bytes::from(if index < EVENTS { EVENT } else { LAST })))
    });
    Ok(Response::builder().header("content-type", "text/event-stream").body(Either::Right(StreamBody::new(events)))?)
}
