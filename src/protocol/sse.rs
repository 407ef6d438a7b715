//! Server-sent events (SSE): splits a byte stream into frames, and parses their fields. Lines may end in LF, CRLF or CR.
//!
//! A frame is an event with its terminating blank line, or a comment line or line break between events.

use std::{borrow::Cow, ops::Range};

use memchr::memchr2_iter;

/// The length of the first frame in `bytes`, if it is complete. The search for its end begins at `from`.
pub fn frame_len(bytes: &[u8], from: usize) -> Option<usize> {
    let mut breaks = memchr2_iter(b'\n', b'\r', &bytes[from..]).map(|at| from + at);
    if matches!(bytes.first()?, b':' | b'\n' | b'\r') {
        return breaks.next().map(|at| at + 1);
    }
    breaks.find_map(|at| match bytes[at..] {
        [b'\n', b'\r', b'\n', ..] => Some(at + 3),
        // After CRLF, a CR is the first half of another. Waiting for the second half keeps what the
        // caller receives the same wherever a read ends.
        [b'\n', b'\r'] => None,
        [b'\n', b'\n' | b'\r', ..] | [b'\r', b'\r', ..] => Some(at + 2),
        _ => None,
    })
}

/// Whether any of these events has an `id` field.
pub fn has_id(events: &[u8]) -> bool {
    events.starts_with(b"id:") || memchr::memchr_iter(b'\n', events).any(|at| events[at + 1..].starts_with(b"id:"))
}

/// Each event in `stream`, with the byte range of its frame.
pub fn events(stream: &[u8]) -> impl Iterator<Item = (Range<usize>, SseEvent<'_>)> {
    let frame = |at: usize| Some(at..at + frame_len(&stream[at..], 0)?);
    let frames = std::iter::successors(frame(0), move |last| frame(last.end));
    frames.filter_map(|range| Some((range.clone(), SseEvent::parse(&stream[range])?)))
}

/// The `from` to give [`frame_len`] once more bytes follow an incomplete frame of `len` bytes.
pub fn rescan_from(len: usize) -> usize {
    len.saturating_sub(2)
}

/// The fields of one event.
#[derive(Debug)]
pub struct SseEvent<'a> {
    pub name: &'a [u8],
    pub data: Cow<'a, [u8]>,
    /// The offset of the data in its frame, if it is on one line.
    pub at: Option<usize>,
}

impl<'a> SseEvent<'a> {
    /// `None` for a frame without data, which clients ignore.
    pub fn parse(frame: &'a [u8]) -> Option<Self> {
        let mut name: &[u8] = b"";
        let mut data: Option<Cow<'a, [u8]>> = None;
        let (mut start, mut at) = (0, None);
        for end in memchr2_iter(b'\n', b'\r', frame).chain([frame.len()]) {
            let line = &frame[start..end];
            start = end + 1;
            if let Some(value) = field_value(line, b"data:") {
                at = data.is_none().then_some(end - value.len());
                match &mut data {
                    None => data = Some(Cow::Borrowed(value)),
                    Some(data) => data.to_mut().extend(b"\n".iter().chain(value)),
                }
            } else if let Some(value) = field_value(line, b"event:") {
                name = value;
            }
        }
        data.filter(|data| !data.is_empty()).map(|data| Self { name, data, at })
    }
}

fn field_value<'a>(line: &'a [u8], field: &[u8]) -> Option<&'a [u8]> {
    let value = line.strip_prefix(field)?;
    Some(value.strip_prefix(b" ").unwrap_or(value))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_line_ending_closes_an_event() {
        for end in ["\n\n", "\r\n\r\n", "\r\r", "\r\n\n", "\n\r\n"] {
            let stream = format!("data: x{end}data: y");
            assert_eq!(frame_len(stream.as_bytes(), 0), Some(7 + end.len()), "{end:?}");
        }
        assert_eq!(frame_len(b"data: x\r\ndata: y\r\n", 0), None);
    }

    #[test]
    fn an_event_that_has_ended_does_not_grow_with_the_next_read() {
        assert_eq!(frame_len(b"data: x\r\r\n", 0), frame_len(b"data: x\r\r", 0));
    }

    #[test]
    fn data_lines_are_joined_and_lose_one_space() {
        let event = SseEvent::parse(b"event:e\r\ndata:  a\r\n: note\r\ndata:b\r\n\r\n").unwrap();
        assert_eq!((event.name, &*event.data), (&b"e"[..], &b" a\nb"[..]));
        assert!(SseEvent::parse(b": data: x\n").is_none());
    }
}
