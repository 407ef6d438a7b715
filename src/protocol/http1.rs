//! A sans-I/O HTTP/1.1 client codec: [`EncodedRequest`] serialises a request, and [`ResponseDecoder`] parses its response.

mod decoder;

use bytes::{Buf, BufMut, Bytes};
use http::{HeaderName, HeaderValue, Method, Request, Uri, header};

pub use self::decoder::{BodyPart, ResponseDecoder, is_malformed};
use super::{edit::EditedBody, headers};

/// Enough for the head of a request from an SDK.
const HEAD_CAPACITY_BYTES: usize = 1024;
/// A body up to this size is copied behind the head, since a plain write costs the kernel less than a vectored one.
const MAX_COPIED_BODY_BYTES: usize = 4 << 10;

/// A serialised request, with the decoder for its response.
pub struct EncodedRequest {
    pub bytes: EditedBody,
    pub decoder: ResponseDecoder,
}

impl EncodedRequest {
    /// Serialises a request. `base` is prefixed to the path of `uri`, and must be a valid path too.
    ///
    /// Any `Host` or framing header in `headers` is ignored: `host` and the length of `body` are sent instead.
    pub fn new<'a>(
        method: &Method,
        (host, base, uri): (&HeaderValue, &str, &Uri),
        headers: impl IntoIterator<Item = (&'a HeaderName, &'a HeaderValue)>,
        mut body: EditedBody,
    ) -> Self {
        let copied = Some(body.remaining()).filter(|bytes| *bytes <= MAX_COPIED_BODY_BYTES);
        let mut head = Vec::with_capacity(HEAD_CAPACITY_BYTES + copied.unwrap_or(0));
        let mut write = |parts: &[&[u8]]| parts.iter().for_each(|part| head.extend_from_slice(part));
        write(&[method.as_str().as_bytes(), b" ", base.as_bytes(), uri.path().as_bytes()]);
        if let Some(query) = uri.query() {
            write(&[b"?", query.as_bytes()]);
        }
        write(&[b" HTTP/1.1\r\nhost: ", host.as_bytes(), b"\r\n"]);
        for (name, value) in headers {
            if !matches!(*name, header::HOST | header::CONTENT_LENGTH | header::TRANSFER_ENCODING) {
                write(&[name.as_ref(), b": ", value.as_bytes(), b"\r\n"]);
            }
        }
        if body.has_remaining() || matches!(*method, Method::POST | Method::PUT | Method::PATCH) {
            write(&[b"content-length: ", itoa::Buffer::new().format(body.remaining()).as_bytes(), b"\r\n"]);
        }
        write(&[b"\r\n"]);
        if copied.is_some() {
            head.put(&mut body);
        }
        body.prepend(head.into());
        Self { bytes: body, decoder: ResponseDecoder::for_method(method) }
    }

    /// Serialises a request that the gateway makes itself, such as a health check.
    pub fn to(host: &str, request: &Request<Bytes>) -> Self {
        let (host, body) = (headers::concat_value(&[host.as_bytes()]), EditedBody::new(request.body(), []));
        Self::new(request.method(), (&host, "", request.uri()), request.headers(), body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(request: http::request::Builder, body: &'static str) -> String {
        String::from_utf8(EncodedRequest::to("h", &request.body(Bytes::from(body)).unwrap()).bytes.into_vec()).unwrap()
    }

    #[test]
    fn a_request_has_one_host_and_is_framed_by_its_body_alone() {
        let misframed = Request::post("/a?b").header("content-length", 9).header("transfer-encoding", "chunked");
        assert_eq!(
            sent(misframed.header("x", "y"), "hi"),
            "POST /a?b HTTP/1.1\r\nhost: h\r\nx: y\r\ncontent-length: 2\r\n\r\nhi"
        );
        assert_eq!(sent(Request::post("/"), ""), "POST / HTTP/1.1\r\nhost: h\r\ncontent-length: 0\r\n\r\n");
        assert_eq!(sent(Request::get("http://a?b").header("host", "a"), ""), "GET /?b HTTP/1.1\r\nhost: h\r\n\r\n");
    }
}
