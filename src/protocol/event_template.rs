//! The fast path for streamed tokens: matches an event against the bytes of an earlier one, instead of parsing it.
//!
//! An engine writes the same bytes around each token's text, but for a few counters. An event that differs from an earlier
//! one only in that string and those numbers is valid JSON if they are, and carries no other new information.

use std::ops::Range;

use memchr::memmem;
use smallvec::SmallVec;

use super::json;

/// Larger events hold such things as log probabilities, which differ each time.
const MAX_EVENT_BYTES: usize = 768;
/// Any number of up to this many digits fits in a `u64`.
const MAX_DIGITS: usize = 19;

const COUNTERS: [(&[u8], TemplateSlot); 3] = [
    (br#""completion_tokens":"#, TemplateSlot::OutputTokens),
    (br#""total_tokens":"#, TemplateSlot::OtherNumber),
    (br#""sequence_number":"#, TemplateSlot::Sequence),
];

/// A place in an event that is not the same each time, or that is to be found.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TemplateSlot {
    UsageStart,
    UsageEnd,
    Text,
    OutputTokens,
    Sequence,
    OtherNumber,
}

/// The fixed bytes of a stream's token events. The default matches nothing.
#[derive(Debug, Default)]
pub struct EventTemplate {
    fixed: Vec<u8>,
    /// Each with its offset in `fixed`.
    slots: SmallVec<[(u16, TemplateSlot); 6]>,
}

/// What an event that matches a template adds.
#[derive(Debug, Default)]
pub struct TemplateMatch<'a> {
    /// Still escaped, and never empty.
    pub text: &'a str,
    pub output_tokens: Option<u64>,
    pub sequence: Option<u64>,
    /// The range of the `usage` member, which is empty if there is none.
    pub usage_member: Range<usize>,
}

impl EventTemplate {
    /// Makes `frame` the template. Its only new information must be its counters and the contents of the string at `text`.
    pub fn learn(&mut self, frame: &[u8], text: Range<usize>, usage_member: Option<&Range<usize>>) {
        // With any other line ending, where the frame ends could depend on the next byte.
        if frame.len() > MAX_EVENT_BYTES || !frame.ends_with(b"\n\n") {
            return;
        }
        let mut places = vec![(text.start - 1..text.end + 1, TemplateSlot::Text)];
        for (name, slot) in COUNTERS {
            let Some(found) = memmem::rfind(frame, name) else { continue };
            let start = frame.len() - frame[found + name.len()..].trim_ascii_start().len();
            let is_in_usage = usage_member.is_some_and(|usage| usage.contains(&start));
            let digits = leading_number(&frame[start..]).filter(|_| is_in_usage != (slot == TemplateSlot::Sequence));
            places.extend(digits.map(|(_, digits)| (start..start + digits, slot)));
        }
        if let Some(&Range { start, end }) = usage_member {
            places.extend([(start..start, TemplateSlot::UsageStart), (end..end, TemplateSlot::UsageEnd)]);
        }
        places.sort_by_key(|(range, slot)| (range.start, *slot));

        let (mut fixed, mut slots, mut at) = (Vec::with_capacity(frame.len()), SmallVec::new(), 0);
        for (range, slot) in places {
            let Some(between) = frame.get(at..range.start) else { return };
            fixed.extend_from_slice(between);
            let Ok(offset) = u16::try_from(fixed.len()) else { return };
            slots.push((offset, slot));
            at = range.end;
        }
        fixed.extend_from_slice(&frame[at..]);
        *self = Self { fixed, slots };
    }

    pub fn matches<'a>(&self, frame: &'a [u8]) -> Option<TemplateMatch<'a>> {
        let (mut found, mut rest, mut at) = (TemplateMatch::default(), frame, 0);
        for (offset, slot) in self.slots.iter().map(|&(offset, slot)| (usize::from(offset), slot)) {
            (rest, at) = (rest.strip_prefix(&self.fixed[at..offset])?, offset);
            match slot {
                TemplateSlot::UsageStart => found.usage_member.start = frame.len() - rest.len(),
                TemplateSlot::UsageEnd => found.usage_member.end = frame.len() - rest.len(),
                TemplateSlot::Text => {
                    found.text = json::leading_string(rest)?;
                    rest = &rest[found.text.len() + 2..];
                }
                TemplateSlot::OutputTokens | TemplateSlot::Sequence | TemplateSlot::OtherNumber => {
                    let (number, digits) = leading_number(rest)?;
                    rest = &rest[digits..];
                    match slot {
                        TemplateSlot::OutputTokens => found.output_tokens = Some(number),
                        TemplateSlot::Sequence => found.sequence = Some(number),
                        _ => {}
                    }
                }
            }
        }
        (rest == &self.fixed[at..] && !found.text.is_empty()).then_some(found)
    }
}

/// The whole number that begins `bytes`, and its length. JSON allows no leading zero.
fn leading_number(bytes: &[u8]) -> Option<(u64, usize)> {
    let digits = bytes.iter().take(MAX_DIGITS).take_while(|byte| byte.is_ascii_digit());
    let (number, length) =
        digits.fold((0, 0), |(number, length), digit| (10 * number + u64::from(digit - b'0'), length + 1));
    (length == 1 || length > 1 && bytes[0] != b'0').then_some((number, length))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn event(text: &str, count: &str) -> String {
        format!("data: {{\"text\":\"{text}\",\"usage\":{{\"prompt_tokens\":7,\"completion_tokens\":{count}}}}}\n\n")
    }

    fn template() -> EventTemplate {
        let (mut template, first) = (EventTemplate::default(), event("a", "1"));
        template.learn(first.as_bytes(), 15..16, Some(&(17..first.len() - 3)));
        template
    }

    #[test]
    fn the_text_and_the_counters_may_differ() {
        for text in ["b", "🦩", r#"a long text, with \" and \n in it"#] {
            let frame = event(text, "120");
            let found = template().matches(frame.as_bytes()).unwrap();
            assert_eq!((found.text, found.output_tokens), (text, Some(120)));
            assert_eq!(&frame[found.usage_member], r#","usage":{"prompt_tokens":7,"completion_tokens":120}"#);
        }
    }

    #[test]
    fn nothing_else_may() {
        let other_prompt = event("b", "2").replace('7', "8");
        for frame in [
            event("", "2"),
            event(r#"b","x":"y"#, "2"),
            event("b\\", "2"),
            event("b", "02"),
            event("b", "2.5"),
            other_prompt,
        ] {
            assert!(template().matches(frame.as_bytes()).is_none(), "{frame}");
        }
        assert!(EventTemplate::default().matches(b"").is_none());
    }
}
