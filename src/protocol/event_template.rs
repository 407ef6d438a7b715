//! The fast path for streamed tokens: matches an event against the bytes of an earlier one, instead of parsing it.
//!
//! An engine writes the same bytes around each token's text. An event that differs from an earlier one only inside that
//! string is valid JSON if the string is, and carries no new information but its text.

use std::ops::Range;

use super::json;

/// Larger events hold such things as log probabilities, which differ each time.
const MAX_EVENT_BYTES: usize = 512;

/// The bytes around the text of a stream's token events. The default matches nothing.
#[derive(Debug, Default)]
pub struct EventTemplate {
    /// The event's bytes, with the string and its quotes removed.
    surrounding: Vec<u8>,
    /// The offset at which the string was removed.
    string_at: usize,
}

impl EventTemplate {
    /// Makes `frame` the template. Its only new information must be the contents of the string at `text`.
    pub fn learn(&mut self, frame: &[u8], text: Range<usize>) {
        // With any other line ending, where the frame ends could depend on the next byte.
        if frame.len() <= MAX_EVENT_BYTES && frame.ends_with(b"\n\n") {
            self.string_at = text.start - 1;
            self.surrounding.clear();
            self.surrounding.reserve_exact(frame.len());
            self.surrounding.extend_from_slice(&frame[..self.string_at]);
            self.surrounding.extend_from_slice(&frame[text.end + 1..]);
        }
    }

    /// The text of `frame`, still escaped, if it is not empty and the rest of the frame matches the template.
    pub fn match_text<'a>(&self, frame: &'a [u8]) -> Option<&'a str> {
        let (before, after) = self.surrounding.split_at(self.string_at);
        let string = frame.strip_prefix(before)?.strip_suffix(after).filter(|_| !after.is_empty())?;
        json::string(string).filter(|text| !text.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_whole_string_matches() {
        let event = |text: &str| format!("data: {{\"text\":\"{text}\"}}\n\n");
        let mut template = EventTemplate::default();
        assert_eq!(template.match_text(br#""a""#), None);
        template.learn(event("a").as_bytes(), 15..16);
        for text in ["b", r#"é \" \u00e9 \\"#] {
            assert_eq!(template.match_text(event(text).as_bytes()), Some(text));
        }
        for text in ["", "\\", "\n", r#"a","error":"b"#, "a\"}\n\ndata: {\"text\":\"b"] {
            assert_eq!(template.match_text(event(text).as_bytes()), None, "{text}");
        }
    }
}
