//! An incremental decoder for one HTTP/1.1 response. It does the framing (RFC 9112, section 6.3), and httparse the syntax.
//!
//! It buffers only the bytes that it has not yet returned, so a stream holds no buffer between its events.

use std::{
    fmt,
    io::{self, ErrorKind},
    mem::{self, MaybeUninit},
};

use bytes::{Buf, Bytes};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, header, response::Parts};
use httparse::{ParserConfig, Status};

/// The limit on a response head, on a chunk-size line, and on the trailers.
const MAX_HEAD_BYTES: usize = 64 << 10;
const MAX_HEADERS: usize = 100;
/// The limit on 1xx responses before the final one.
const MAX_INTERIM_RESPONSES: u8 = 16;
/// Spare capacity in the header map, for the headers that the gateway adds.
const SPARE_HEADER_CAPACITY: usize = 12;

/// Decodes one response: `feed` it reads, and take the `head` and then each `next_part`.
pub struct ResponseDecoder {
    unread: Bytes,
    state: DecoderState,
    keeps_alive: bool,
}

/// What the decoder expects next.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DecoderState {
    Head {
        may_have_body: bool,
        interim: u8,
    },
    /// This many bytes of the body remain. Every complete response, whatever its framing, ends in `Length(0)`.
    Length(u64),
    UntilClose,
    ChunkSize,
    /// This many bytes of a chunk remain, and then its CRLF.
    Chunk(u64),
    Trailers,
}

pub enum BodyPart {
    /// Some of the body, never empty.
    Data(Bytes),
    End,
}

impl ResponseDecoder {
    /// The decoder of a connection on which no request has been sent.
    pub const IDLE: Self = Self { unread: Bytes::new(), state: DecoderState::Length(0), keeps_alive: true };

    /// A decoder for the response to a request with this method.
    pub fn for_method(method: &Method) -> Self {
        let state = DecoderState::Head { may_have_body: method != Method::HEAD, interim: 0 };
        // After CONNECT, the peer may take the connection for a tunnel.
        Self { state, keeps_alive: method != Method::CONNECT, ..Self::IDLE }
    }

    /// Buffers the next read, once `head` or `next_part` has returned `None`. An empty read means end of file.
    pub fn feed(&mut self, read: &[u8]) -> io::Result<()> {
        match (read, self.state) {
            ([], DecoderState::UntilClose) => self.state = DecoderState::Length(0),
            ([], _) => {
                return Err(io::Error::new(
                    ErrorKind::UnexpectedEof,
                    "the connection closed before the response was complete",
                ));
            }
            _ if self.unread.is_empty() => self.unread = Bytes::copy_from_slice(read),
            _ => self.unread = [&self.unread, read].concat().into(),
        }
        Ok(())
    }

    /// The final head, once it has all arrived.
    pub fn head(&mut self) -> io::Result<Option<Parts>> {
        while let DecoderState::Head { may_have_body, interim } = self.state {
            let Some((mut head, is_http11)) = self.consume(parse_head)? else { break };
            let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
            if head.status.is_informational() && !is_upgrade {
                if interim == MAX_INTERIM_RESPONSES {
                    return Err(invalid("too many interim (1xx) responses"));
                }
                self.state = DecoderState::Head { may_have_body, interim: interim + 1 };
                continue;
            }
            let has_body = may_have_body && !is_upgrade && !matches!(head.status.as_u16(), 204 | 304);
            self.state = if has_body { framing(&head.headers, is_http11)? } else { DecoderState::Length(0) };
            let is_ambiguous = head.headers.contains_key(header::TRANSFER_ENCODING)
                && head.headers.remove(header::CONTENT_LENGTH).is_some();
            let has_connection_option =
                |word: &[u8]| header_items(&head.headers, &header::CONNECTION).any(|it| it.eq_ignore_ascii_case(word));
            let is_last =
                is_upgrade || is_ambiguous || self.state == DecoderState::UntilClose || has_connection_option(b"close");
            self.keeps_alive &= !is_last && (is_http11 || has_connection_option(b"keep-alive"));
            return Ok(Some(head));
        }
        Ok(None)
    }

    /// The next part of the body, or `None` if more input is needed. Call it once `head` has returned the head.
    pub fn next_part(&mut self) -> io::Result<Option<BodyPart>> {
        loop {
            let next = match self.state {
                DecoderState::Length(0) => return Ok(Some(BodyPart::End)),
                _ if self.unread.is_empty() => None,
                DecoderState::Head { .. } => None,
                DecoderState::Chunk(0) => self.consume(parse_line_break)?.map(|()| DecoderState::ChunkSize),
                DecoderState::ChunkSize => self
                    .consume(parse_chunk_size)?
                    .map(|size| if size > 0 { DecoderState::Chunk(size) } else { DecoderState::Trailers }),
                DecoderState::Trailers => self.consume(parse_trailers)?.map(|()| DecoderState::Length(0)),
                DecoderState::Length(left) => return Ok(Some(self.take_data(left, DecoderState::Length))),
                DecoderState::Chunk(left) => return Ok(Some(self.take_data(left, DecoderState::Chunk))),
                DecoderState::UntilClose => return Ok(Some(BodyPart::Data(mem::take(&mut self.unread)))),
            };
            let Some(next) = next else { return Ok(None) };
            self.state = next;
        }
    }

    /// The bytes of the body not yet returned, if it has a `Content-Length`.
    pub fn remaining(&self) -> Option<u64> {
        if let DecoderState::Length(left) = self.state { Some(left) } else { None }
    }

    /// Whether the response is over, and the connection may carry another.
    pub fn is_idle(&self) -> bool {
        self.keeps_alive && self.state == DecoderState::Length(0) && self.unread.is_empty()
    }

    /// The bytes after a `101 Switching Protocols` head, which belong to the new protocol.
    pub fn into_unread(self) -> Bytes {
        self.unread
    }

    /// Takes up to `max` buffered bytes, and enters `state` with the number that remain.
    fn take_data(&mut self, max: u64, state: fn(u64) -> DecoderState) -> BodyPart {
        let data = self.unread.split_to(self.unread.len().min(max.try_into().unwrap_or(usize::MAX)));
        self.state = state(max - data.len() as u64);
        BodyPart::Data(data)
    }

    /// Runs `parse` on the buffered bytes, and consumes what it parsed. `None` if more input is needed.
    fn consume<T>(&mut self, parse: impl FnOnce(&Bytes) -> ParseResult<T>) -> io::Result<Option<T>> {
        match parse(&self.unread)? {
            Status::Partial if self.unread.len() < MAX_HEAD_BYTES => Ok(None),
            Status::Complete((length, value)) if length <= MAX_HEAD_BYTES => {
                self.unread.advance(length);
                if self.unread.is_empty() {
                    self.unread = Bytes::new();
                }
                Ok(Some(value))
            }
            _ => Err(invalid("headers larger than 64 KiB")),
        }
    }
}

/// A parsed value with the number of bytes that it took, or `Partial`.
type ParseResult<T> = io::Result<Status<(usize, T)>>;

/// Parses a response head. The flag is true for HTTP/1.1, and false for 1.0.
fn parse_head(bytes: &Bytes) -> ParseResult<(Parts, bool)> {
    let (mut parsed, mut slots) = (httparse::Response::new(&mut []), [MaybeUninit::uninit(); MAX_HEADERS]);
    let status = ParserConfig::default().parse_response_with_uninit_headers(&mut parsed, bytes, &mut slots);
    let Status::Complete(length) = status.map_err(invalid)? else { return Ok(Status::Partial) };
    let (mut head, ()) = Response::new(()).into_parts();
    head.status = StatusCode::from_u16(parsed.code.unwrap_or(0)).map_err(invalid)?;
    head.headers = HeaderMap::with_capacity(parsed.headers.len() + SPARE_HEADER_CAPACITY);
    for httparse::Header { name, value } in parsed.headers {
        let value = HeaderValue::from_maybe_shared(bytes.slice_ref(value)).map_err(invalid)?;
        head.headers.append(HeaderName::from_bytes(name.as_bytes()).map_err(invalid)?, value);
    }
    Ok(Status::Complete((length, (head, parsed.version == Some(1)))))
}

fn parse_chunk_size(bytes: &Bytes) -> ParseResult<u64> {
    // httparse would take a line with no digits for the last chunk, and a bare LF for part of an extension.
    let is_valid = |line: &[u8]| line[0].is_ascii_hexdigit() && !line[..line.len() - 1].contains(&b'\n');
    match httparse::parse_chunk_size(bytes) {
        Ok(Status::Partial) => Ok(Status::Partial),
        Ok(Status::Complete((length, size))) if is_valid(&bytes[..length]) => Ok(Status::Complete((length, size))),
        _ => Err(invalid("an invalid size of a chunk")),
    }
}

fn parse_line_break(bytes: &Bytes) -> ParseResult<()> {
    match **bytes {
        [b'\r', b'\n', ..] => Ok(Status::Complete((2, ()))),
        [b'\r'] => Ok(Status::Partial),
        _ => Err(invalid("a chunk longer than its size")),
    }
}

fn parse_trailers(bytes: &Bytes) -> ParseResult<()> {
    Ok(match httparse::parse_headers(bytes, &mut [httparse::EMPTY_HEADER; MAX_HEADERS]).map_err(invalid)? {
        Status::Complete((length, _)) => Status::Complete((length, ())),
        Status::Partial => Status::Partial,
    })
}

/// How the body is delimited, as the state in which to begin reading it.
fn framing(headers: &HeaderMap, is_http11: bool) -> io::Result<DecoderState> {
    match header_items(headers, &header::TRANSFER_ENCODING).last() {
        Some(_) if !is_http11 => return Err(invalid("Transfer-Encoding in HTTP/1.0")),
        Some(coding) if coding.eq_ignore_ascii_case(b"chunked") => return Ok(DecoderState::ChunkSize),
        Some(_) => return Ok(DecoderState::UntilClose),
        None => {}
    }
    let number = |text: &[u8]| str::from_utf8(text).ok().filter(|text| !text.starts_with('+'))?.parse().ok();
    let mut lengths = header_items(headers, &header::CONTENT_LENGTH).map(number);
    match lengths.next() {
        None => Ok(DecoderState::UntilClose),
        Some(Some(length)) if lengths.all(|other| other == Some(length)) => Ok(DecoderState::Length(length)),
        Some(_) => Err(invalid("an invalid Content-Length")),
    }
}

/// The comma-separated items of a header, across all its lines.
fn header_items<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
}

#[derive(Debug)]
struct MalformedResponse(String);

impl fmt::Display for MalformedResponse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the response is not valid HTTP/1.1: {}", self.0)
    }
}

impl std::error::Error for MalformedResponse {}

fn invalid(problem: impl fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, MalformedResponse(problem.to_string()))
}

/// Whether the peer answered with invalid HTTP, as opposed to a failed connection.
pub fn is_malformed(error: &io::Error) -> bool {
    error.get_ref().is_some_and(<dyn std::error::Error + Send + Sync>::is::<MalformedResponse>)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The status, the body, and whether the connection may be kept.
    fn decode(method: &Method, mut reads: impl Iterator<Item = impl AsRef<[u8]>>) -> io::Result<(u16, String, bool)> {
        let (mut decoder, mut body) = (ResponseDecoder::for_method(method), Vec::new());
        let mut read = |decoder: &mut ResponseDecoder| decoder.feed(reads.next().as_ref().map_or(&[], AsRef::as_ref));
        let head = loop {
            match decoder.head()? {
                Some(head) => break head,
                None => read(&mut decoder)?,
            }
        };
        loop {
            match decoder.next_part()? {
                Some(BodyPart::Data(data)) => body.extend(data),
                Some(BodyPart::End) => {
                    return Ok((head.status.as_u16(), String::from_utf8(body).unwrap(), decoder.is_idle()));
                }
                None => read(&mut decoder)?,
            }
        }
    }

    fn decode_at_every_split(text: &str) -> Result<(u16, String, bool), String> {
        let wire = text.replace('\n', "\r\n");
        let by = |size| decode(&Method::POST, wire.as_bytes().chunks(size)).map_err(|error| error.to_string());
        (1..wire.len()).for_each(|size| assert_eq!(by(size), by(wire.len()), "{text} by {size}"));
        by(wire.len())
    }

    #[test]
    fn every_framing_is_followed_to_its_end() {
        for (text, status, body, is_reusable) in [
            ("HTTP/1.1 200 OK\nContent-Length: 2\n\nhi", 200, "hi", true),
            ("HTTP/1.1 200\ncontent-length: 2, 2\ncontent-length: 2\n\nhi", 200, "hi", true),
            (
                "HTTP/1.1 200 OK\ntransfer-encoding: Chunked\n\n1;a=b\nh\nA\n0123456789\n0\nx: y\n\n",
                200,
                "h0123456789",
                true,
            ),
            ("HTTP/1.1 200 OK\ncontent-length: 1\ntransfer-encoding: chunked\n\n2\nhi\n0\n\n", 200, "hi", false),
            ("HTTP/1.1 200 OK\n\nhi", 200, "hi", false),
            ("HTTP/1.1 200 OK\nconnection: x, Close\ncontent-length: 0\n\n", 200, "", false),
            ("HTTP/1.0 200 OK\ncontent-length: 2\n\nhi", 200, "hi", false),
            ("HTTP/1.0 200 OK\nconnection: keep-alive\ncontent-length: 2\n\nhi", 200, "hi", true),
            (
                "HTTP/1.1 100 Continue\n\nHTTP/1.1 103 Early Hints\nlink: x\n\nHTTP/1.1 204 No Content\n\n",
                204,
                "",
                true,
            ),
            ("HTTP/1.1 304 Not Modified\ncontent-length: 9\n\n", 304, "", true),
            ("HTTP/1.1 101 Switching Protocols\n\n", 101, "", false),
        ] {
            assert_eq!(decode_at_every_split(text), Ok((status, body.to_owned(), is_reusable)), "{text}");
        }
        let head = ["HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n"];
        assert_eq!(decode(&Method::HEAD, head.iter()).unwrap(), (200, String::new(), true));
        let tunnel = ["HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n"];
        assert_eq!(decode(&Method::CONNECT, tunnel.iter()).unwrap(), (200, String::new(), false));
    }

    #[test]
    fn a_response_that_is_malformed_or_cut_short_is_an_error() {
        let chunked = |rest| format!("HTTP/1.1 200 OK\ntransfer-encoding: chunked\n\n{rest}");
        for (text, problem) in [
            ("SSH-2.0-OpenSSH\n".to_owned(), "not valid HTTP"),
            ("HTTP/1.1 200 OK\ncontent-length: 3\n\nhi".to_owned(), "closed before"),
            ("HTTP/1.1 200 OK\ncontent-length: +2\n\nhi".to_owned(), "Content-Length"),
            ("HTTP/1.1 200 OK\ncontent-length: 1\ncontent-length: 2\n\nhi".to_owned(), "Content-Length"),
            ("HTTP/1.0 200 OK\ntransfer-encoding: chunked\n\n0\n\n".to_owned(), "HTTP/1.0"),
            ("HTTP/1.1 100 Continue\n\n".repeat(17), "interim"),
            (chunked("2\nhi\n"), "closed before"),
            (chunked("2\nhi\n0\n"), "closed before"),
            (chunked("1\nhi\n0\n\n"), "longer than its size"),
            (chunked("\n\n"), "size of a chunk"),
            (chunked("10000000000000000\n"), "size of a chunk"),
        ] {
            assert!(decode_at_every_split(&text).unwrap_err().contains(problem), "{text}");
        }
        assert!(is_malformed(&parse_chunk_size(&"2;a\nhi\r\n".into()).unwrap_err()));
    }

    #[test]
    fn bytes_after_the_end_spoil_the_connection() {
        let (_, body, is_reusable) =
            decode(&Method::GET, ["HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\nhi"].iter()).unwrap();
        assert_eq!((body.as_str(), is_reusable), ("h", false));
    }

    #[test]
    fn endless_lines_are_cut_off() {
        let chunked = "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n";
        for start in ["HTTP/1.1 200 OK\r\nx: ".to_owned(), format!("{chunked}1;"), format!("{chunked}0\r\nx: ")] {
            let reads = [start].into_iter().chain(std::iter::repeat("x".repeat(4096)));
            assert!(decode(&Method::GET, reads).unwrap_err().to_string().contains("64 KiB"));
        }
    }
}
