//! Recognises a token's event by its likeness to an earlier one, which spares it the parsing.
//!
//! An engine writes the same bytes around each token's text. An event that differs from an earlier one only inside that
//! string is valid if the string is, and can say nothing new but its text.

use std::ops::Range;

use super::json;

/// Larger events hold such things as log probabilities, which differ each time.
const MAX_BYTES: usize = 512;

#[derive(Debug, Default)]
pub struct EventTemplate {
    /// An event less its string, which stood `at` this offset.
    around: Vec<u8>,
    at: usize,
}

impl EventTemplate {
    /// `unit` must hold no news but the inside of a string, at `text`.
    pub fn learn(&mut self, unit: &[u8], text: Range<usize>) {
        // Any other ending could depend on the byte after it.
        if unit.len() <= MAX_BYTES && unit.ends_with(b"\n\n") {
            self.at = text.start - 1;
            self.around.clear();
            self.around.reserve_exact(unit.len());
            self.around.extend_from_slice(&unit[..self.at]);
            self.around.extend_from_slice(&unit[text.end + 1..]);
        }
    }

    /// The text of `unit`, still escaped, if it has some and is otherwise the same.
    pub fn match_text<'a>(&self, unit: &'a [u8]) -> Option<&'a str> {
        let (before, after) = self.around.split_at(self.at);
        let string = unit.strip_prefix(before)?.strip_suffix(after).filter(|_| !after.is_empty())?;
        json::string(string).filter(|text| !text.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_one_whole_string_fits() {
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
