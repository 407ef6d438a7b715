//! A backend that does as little as it can, with replies of the size that vLLM sends.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Either, Full, StreamBody};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, time::sleep};

use crate::Result;

pub const EVENTS: usize = 100;
/// Long enough that each event is a read and a write of its own.
pub const GAP: Duration = Duration::from_millis(19);

const WHOLE: &str = r#"{"id":"chatcmpl-5f1c0a7e9b3d4c2e8a6f","object":"chat.completion","created":1700000000,"model":"bench","choices":[{"index":0,"message":{"role":"assistant","content":"The sluice opens at dawn, when the tide has turned and the upper pound is full.","tool_calls":[]},"logprobs":null,"finish_reason":"stop"}],"usage":{"prompt_tokens":250,"total_tokens":268,"completion_tokens":18,"prompt_tokens_details":{"cached_tokens":0}}}"#;
const EVENT: &str = concat!(
    r#"data: {"id":"chatcmpl-5f1c0a7e9b3d4c2e8a6f","object":"chat.completion.chunk","created":1700000000,"model":"bench","choices":[{"index":0,"delta":{"content":" sluice"},"logprobs":null,"finish_reason":null}]}"#,
    "\n\n"
);

pub async fn start() -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            drop(stream.set_nodelay(true));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service_fn(answer)));
        }
    });
    Ok(address)
}

async fn answer(
    request: Request<Incoming>,
) -> Result<Response<impl http_body::Body<Data = Bytes, Error = Box<dyn std::error::Error + Send + Sync>>>> {
    let streamed = request.uri().query() == Some("stream");
    let mut body = request.into_body();
    while body.frame().await.transpose()?.is_some() {}
    if !streamed {
        return Ok(Response::builder()
            .header("content-type", "application/json")
            .body(Either::Left(Full::from(WHOLE)))?);
    }
    let events = stream::iter(0..=EVENTS).then(|index| async move {
        sleep(GAP).await;
        Ok::<_, Infallible>(Frame::data(Bytes::from(if index < EVENTS { EVENT } else { "data: [DONE]\n\n" })))
    });
    Ok(Response::builder().header("content-type", "text/event-stream").body(Either::Right(StreamBody::new(events)))?)
}
