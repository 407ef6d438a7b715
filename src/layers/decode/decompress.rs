//! Decodes a request body that has a `Content-Encoding`, within the same bounds as one that has none.

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Full};
use tower::{ServiceExt, service_fn};
use tower_http::decompression::{DecompressionBody, RequestDecompression};

use super::upload::check_size;
use crate::{
    call::{
        buffers::BufferBudget,
        error::{Code, Error},
    },
    policy::ServerConfig,
    protocol::headers,
};

pub async fn decompress(
    encoding: &HeaderValue,
    body: Bytes,
    budget: &BufferBudget,
    server: &ServerConfig,
) -> Result<Bytes, Error> {
    let mut request = Request::new(Full::new(body));
    let encoding = encoding.as_bytes().to_ascii_lowercase();
    let encoding = headers::concat_value(&[encoding.strip_prefix(b"x-").unwrap_or(&encoding)]);
    request.headers_mut().insert(header::CONTENT_ENCODING, encoding);

    // tower-http offers its decoders only as a service, so this one echoes the decoded body.
    let echo = service_fn(|request: Request<DecompressionBody<Full<Bytes>>>| {
        std::future::ready(Ok::<_, Error>(Response::new(request.into_body())))
    });
    let response = RequestDecompression::new(echo).oneshot(request).await?;
    if response.status() != StatusCode::OK {
        return Err(Error::new(Code::InvalidRequest, "a request body's Content-Encoding must be `gzip` or `zstd`"));
    }

    let (mut frames, mut reservation, mut decoded) = (response.into_body(), budget.reservation(), Vec::new());
    while let Some(frame) = frames.frame().await {
        let frame = frame.map_err(|error| {
            Error::new(Code::InvalidRequest, format!("the request body does not match its Content-Encoding: {error}"))
        })?;
        let data = frame.into_data().unwrap_or_default();
        check_size(server, decoded.len() + data.len(), reservation.grow(data.len()))?;
        decoded.extend_from_slice(&data);
        // The worker's other streams go on meanwhile.
        tokio::task::coop::consume_budget().await;
    }
    Ok(reservation.attach(decoded.into()))
}
