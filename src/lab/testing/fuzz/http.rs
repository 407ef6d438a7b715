//! Fuzzes the HTTP/1.1 response decoder: the split into reads makes no difference, and it agrees with hyper's client.

use std::{
    io,
    pin::pin,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderMap, Method, Request, StatusCode};
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;

use crate::protocol::http1::{BodyPart, ResponseDecoder};

type DecodedResponse = (StatusCode, HeaderMap, Vec<u8>);

pub fn check(input: &[u8]) {
    let whole = decode(input, usize::MAX).ok();
    for size in [1, 7] {
        assert_eq!(decode(input, size).ok(), whole, "in reads of {size}");
    }
    // Each is stricter than the other about some malformed lines, but if both accept, they must agree.
    if let Some((ours, hypers)) = whole.zip(decode_with_hyper(input)) {
        assert_eq!(ours, hypers);
    }
}

fn decode(input: &[u8], size: usize) -> io::Result<DecodedResponse> {
    let (mut decoder, mut reads, mut body) =
        (ResponseDecoder::for_method(&Method::GET), input.chunks(size), Vec::new());
    let head = loop {
        match decoder.head()? {
            Some(head) => break head,
            None => decoder.feed(reads.next().unwrap_or_default())?,
        }
    };
    loop {
        match decoder.next_part()? {
            Some(BodyPart::Data(data)) => body.extend_from_slice(&data),
            Some(BodyPart::End) => return Ok((head.status, head.headers, body)),
            None => decoder.feed(reads.next().unwrap_or_default())?,
        }
    }
}

/// Decodes with hyper's client. All its I/O is in memory, so polling in a loop completes it without a runtime.
fn decode_with_hyper(input: &[u8]) -> Option<DecodedResponse> {
    let (near, mut far) = tokio::io::duplex(input.len() + 1024);
    let (mut sender, connection) = http1::handshake(TokioIo::new(near)).now_or_never()?.ok()?;
    let (response, cx) =
        (sender.send_request(Request::new(Empty::<Bytes>::new())), &mut Context::from_waker(Waker::noop()));
    let mut connection = pin!(connection.map(drop).fuse());
    let mut whole = pin!(async {
        far.write_all(input).await.and(far.shutdown().await).ok()?;
        let (head, body) = response.await.ok()?.into_parts();
        Some((head.status, head.headers, body.collect().await.ok()?.to_bytes().into()))
    });
    (0..input.len() + 8).find_map(|_| match (connection.as_mut().poll(cx), whole.as_mut().poll(cx)) {
        (_, Poll::Ready(whole)) => Some(whole),
        (_, Poll::Pending) => None,
    })?
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn both_read_every_seed() {
        for seed in fs::read_dir("fuzz/seeds/http").unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap()) {
            assert_eq!(Some(decode(&seed, 1).unwrap()), decode_with_hyper(&seed));
        }
    }
}
