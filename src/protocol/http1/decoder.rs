//! Reads one response, and finds where it ends (RFC 9112, section 6.3). httparse has the grammar.
//!
//! It keeps only the bytes that it has not yet handed on, so a stream holds no buffer between its events.

use std::{
    fmt,
    io::{self, ErrorKind},
    mem::{self, MaybeUninit},
};

use bytes::{Buf, Bytes};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode, header, response::Parts};
use httparse::{ParserConfig, Status};

/// For a head, a chunk's line, and trailers.
const MAX_LINES: usize = 64 << 10;
const MAX_HEADERS: usize = 100;
/// Heads with a status of 1xx, before the final one.
const MAX_INTERIM: u8 = 16;
/// The headers that the gateway may add to a response.
const ADDED_HEADERS: usize = 12;

pub struct ResponseDecoder {
    unread: Bytes,
    state: State,
    keeps_alive: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Head {
        may_have_body: bool,
        interim: u8,
    },
    /// This much of the body is still to come. Every body that ends well ends here, with none.
    Length(u64),
    UntilClose,
    ChunkSize,
    /// This much of a chunk is still to come, and then its line break.
    Chunk(u64),
    Trailers,
}

pub enum BodyPart {
    /// It is never empty.
    Data(Bytes),
    End,
}

impl ResponseDecoder {
    /// For a connection on which nothing has been asked.
    pub const IDLE: Self = Self { unread: Bytes::new(), state: State::Length(0), keeps_alive: true };

    pub fn after(method: &Method) -> Self {
        let state = State::Head { may_have_body: method != Method::HEAD, interim: 0 };
        // After CONNECT, the peer may take the connection for a tunnel.
        Self { state, keeps_alive: method != Method::CONNECT, ..Self::IDLE }
    }

    /// Takes the next read, once `head` or `piece` has returned `None`. An empty one is the end of the connection.
    pub fn feed(&mut self, read: &[u8]) -> io::Result<()> {
        match (read, self.state) {
            ([], State::UntilClose) => self.state = State::Length(0),
            ([], _) => {
                return Err(io::Error::new(ErrorKind::UnexpectedEof, "it closed before the response was complete"));
            }
            _ if self.unread.is_empty() => self.unread = Bytes::copy_from_slice(read),
            _ => self.unread = [&self.unread, read].concat().into(),
        }
        Ok(())
    }

    /// The final head, once it has all arrived.
    pub fn head(&mut self) -> io::Result<Option<Parts>> {
        while let State::Head { may_have_body, interim } = self.state {
            let Some((mut head, is_modern)) = self.lines(parse_head)? else { break };
            let is_switch = head.status == StatusCode::SWITCHING_PROTOCOLS;
            if head.status.is_informational() && !is_switch {
                if interim == MAX_INTERIM {
                    return Err(invalid("endless interim responses"));
                }
                self.state = State::Head { may_have_body, interim: interim + 1 };
                continue;
            }
            let has_body = may_have_body && !is_switch && !matches!(head.status.as_u16(), 204 | 304);
            self.state = if has_body { framing(&head.headers, is_modern)? } else { State::Length(0) };
            let is_ambiguous = head.headers.contains_key(header::TRANSFER_ENCODING)
                && head.headers.remove(header::CONTENT_LENGTH).is_some();
            let says = |word: &[u8]| list(&head.headers, &header::CONNECTION).any(|it| it.eq_ignore_ascii_case(word));
            let is_last = is_switch || is_ambiguous || self.state == State::UntilClose || says(b"close");
            self.keeps_alive &= !is_last && (is_modern || says(b"keep-alive"));
            return Ok(Some(head));
        }
        Ok(None)
    }

    /// What has arrived of the body, after `head`.
    pub fn next_part(&mut self) -> io::Result<Option<BodyPart>> {
        loop {
            let next = match self.state {
                State::Length(0) => return Ok(Some(BodyPart::End)),
                _ if self.unread.is_empty() => None,
                State::Head { .. } => None,
                State::Chunk(0) => self.lines(parse_line_break)?.map(|()| State::ChunkSize),
                State::ChunkSize => self
                    .lines(parse_chunk_size)?
                    .map(|size| if size > 0 { State::Chunk(size) } else { State::Trailers }),
                State::Trailers => self.lines(parse_trailers)?.map(|()| State::Length(0)),
                State::Length(left) => return Ok(Some(self.data(left, State::Length))),
                State::Chunk(left) => return Ok(Some(self.data(left, State::Chunk))),
                State::UntilClose => return Ok(Some(BodyPart::Data(mem::take(&mut self.unread)))),
            };
            let Some(next) = next else { return Ok(None) };
            self.state = next;
        }
    }

    /// How much of the body is still to be handed on, if the head said.
    pub fn remaining(&self) -> Option<u64> {
        if let State::Length(left) = self.state { Some(left) } else { None }
    }

    /// Whether the response is over, and the connection may carry another.
    pub fn is_idle(&self) -> bool {
        self.keeps_alive && self.state == State::Length(0) && self.unread.is_empty()
    }

    /// What came after the head of a switch to another protocol.
    pub fn into_unread(self) -> Bytes {
        self.unread
    }

    fn data(&mut self, most: u64, state: fn(u64) -> State) -> BodyPart {
        let data = self.unread.split_to(self.unread.len().min(most.try_into().unwrap_or(usize::MAX)));
        self.state = state(most - data.len() as u64);
        BodyPart::Data(data)
    }

    /// Takes what `parse` finds at the start of the unread bytes, if it is all there.
    fn lines<T>(&mut self, parse: impl FnOnce(&Bytes) -> Parsed<T>) -> io::Result<Option<T>> {
        match parse(&self.unread)? {
            Status::Partial if self.unread.len() < MAX_LINES => Ok(None),
            Status::Complete((length, value)) if length <= MAX_LINES => {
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

/// With the number of bytes that it took.
type Parsed<T> = io::Result<Status<(usize, T)>>;

/// Also says whether it is of HTTP/1.1, and not 1.0.
fn parse_head(bytes: &Bytes) -> Parsed<(Parts, bool)> {
    let (mut parsed, mut slots) = (httparse::Response::new(&mut []), [MaybeUninit::uninit(); MAX_HEADERS]);
    let status = ParserConfig::default().parse_response_with_uninit_headers(&mut parsed, bytes, &mut slots);
    let Status::Complete(length) = status.map_err(invalid)? else { return Ok(Status::Partial) };
    let (mut head, ()) = Response::new(()).into_parts();
    head.status = StatusCode::from_u16(parsed.code.unwrap_or(0)).map_err(invalid)?;
    head.headers = HeaderMap::with_capacity(parsed.headers.len() + ADDED_HEADERS);
    for httparse::Header { name, value } in parsed.headers {
        let value = HeaderValue::from_maybe_shared(bytes.slice_ref(value)).map_err(invalid)?;
        head.headers.append(HeaderName::from_bytes(name.as_bytes()).map_err(invalid)?, value);
    }
    Ok(Status::Complete((length, (head, parsed.version == Some(1)))))
}

fn parse_chunk_size(bytes: &Bytes) -> Parsed<u64> {
    // httparse would take a line with no digits for the last chunk, and a bare LF for part of an extension.
    let is_sound = |line: &[u8]| line[0].is_ascii_hexdigit() && !line[..line.len() - 1].contains(&b'\n');
    match httparse::parse_chunk_size(bytes) {
        Ok(Status::Partial) => Ok(Status::Partial),
        Ok(Status::Complete((length, size))) if is_sound(&bytes[..length]) => Ok(Status::Complete((length, size))),
        _ => Err(invalid("an invalid size of a chunk")),
    }
}

fn parse_line_break(bytes: &Bytes) -> Parsed<()> {
    match **bytes {
        [b'\r', b'\n', ..] => Ok(Status::Complete((2, ()))),
        [b'\r'] => Ok(Status::Partial),
        _ => Err(invalid("a chunk longer than its size")),
    }
}

fn parse_trailers(bytes: &Bytes) -> Parsed<()> {
    Ok(match httparse::parse_headers(bytes, &mut [httparse::EMPTY_HEADER; MAX_HEADERS]).map_err(invalid)? {
        Status::Complete((length, _)) => Status::Complete((length, ())),
        Status::Partial => Status::Partial,
    })
}

fn framing(headers: &HeaderMap, is_modern: bool) -> io::Result<State> {
    match list(headers, &header::TRANSFER_ENCODING).last() {
        Some(_) if !is_modern => return Err(invalid("Transfer-Encoding in HTTP/1.0")),
        Some(coding) if coding.eq_ignore_ascii_case(b"chunked") => return Ok(State::ChunkSize),
        Some(_) => return Ok(State::UntilClose),
        None => {}
    }
    let number = |text: &[u8]| str::from_utf8(text).ok().filter(|text| !text.starts_with('+'))?.parse().ok();
    let mut lengths = list(headers, &header::CONTENT_LENGTH).map(number);
    match lengths.next() {
        None => Ok(State::UntilClose),
        Some(Some(length)) if lengths.all(|other| other == Some(length)) => Ok(State::Length(length)),
        Some(_) => Err(invalid("an invalid Content-Length")),
    }
}

/// The items of a header, over all its lines.
fn list<'a>(headers: &'a HeaderMap, name: &HeaderName) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers
        .get_all(name)
        .into_iter()
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b','))
        .map(<[u8]>::trim_ascii)
}

#[derive(Debug)]
struct Malformed(String);

impl fmt::Display for Malformed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "its response is not valid HTTP/1.1: {}", self.0)
    }
}

impl std::error::Error for Malformed {}

fn invalid(problem: impl fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, Malformed(problem.to_string()))
}

/// Whether the peer did answer, but not in HTTP.
pub fn is_malformed(error: &io::Error) -> bool {
    error.get_ref().is_some_and(<dyn std::error::Error + Send + Sync>::is::<Malformed>)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The status, the body, and whether the connection may be kept.
    fn decode(method: &Method, mut reads: impl Iterator<Item = impl AsRef<[u8]>>) -> io::Result<(u16, String, bool)> {
        let (mut decoder, mut body) = (ResponseDecoder::after(method), Vec::new());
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

    fn wherever_split(text: &str) -> Result<(u16, String, bool), String> {
        let wire = text.replace('\n', "\r\n");
        let by = |size| decode(&Method::POST, wire.as_bytes().chunks(size)).map_err(|error| error.to_string());
        (1..wire.len()).for_each(|size| assert_eq!(by(size), by(wire.len()), "{text} by {size}"));
        by(wire.len())
    }

    #[test]
    fn every_framing_is_followed_to_its_end() {
        for (text, status, body, is_kept) in [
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
            assert_eq!(wherever_split(text), Ok((status, body.to_owned(), is_kept)), "{text}");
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
            assert!(wherever_split(&text).unwrap_err().contains(problem), "{text}");
        }
        assert!(is_malformed(&parse_chunk_size(&"2;a\nhi\r\n".into()).unwrap_err()));
    }

    #[test]
    fn bytes_after_the_end_spoil_the_connection() {
        let (_, body, is_kept) =
            decode(&Method::GET, ["HTTP/1.1 200 OK\r\ncontent-length: 1\r\n\r\nhi"].iter()).unwrap();
        assert_eq!((body.as_str(), is_kept), ("h", false));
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
