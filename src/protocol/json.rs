//! A validating, zero-copy JSON scanner that reports the byte range of each value.
//!
//! Editing a body in place needs byte offsets, and reading a streamed event must not allocate.
//! `serde_json` offers neither. A document is read once, front to back: a visitor descends into the
//! members that it wants, and the rest are validated and skipped.

mod string;

use std::{borrow::Cow, fmt, ops::Range, str::FromStr};

use self::string::{code_len, prose_len, short_len};

/// Arrays and objects may nest this deep.
pub const MAX_DEPTH: u32 = 128;

/// Why, and at which byte, a document is not acceptable JSON.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct JsonError {
    problem: &'static str,
    at: usize,
}

impl fmt::Display for JsonError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} at byte {}", self.problem, self.at)
    }
}

pub type JsonResult<T = ()> = Result<T, JsonError>;

/// One value, exactly as it was written.
#[derive(Debug, Clone, Copy)]
pub struct RawJson<'a> {
    pub raw: &'a str,
    at: usize,
}

impl<'a> RawJson<'a> {
    pub fn range(self) -> Range<usize> {
        self.at..self.at + self.raw.len()
    }

    pub fn is_null(self) -> bool {
        self.raw == "null"
    }

    /// Whether this is a non-empty string or a non-empty array.
    pub fn is_non_empty(self) -> bool {
        match self.raw.as_bytes() {
            [b'"', contents @ .., b'"'] => !contents.is_empty(),
            [b'[', contents @ .., b']'] => !contents.trim_ascii().is_empty(),
            _ => false,
        }
    }

    /// A string's contents with its escapes left as they are.
    pub fn escaped(self) -> Option<&'a str> {
        self.raw.strip_prefix('"')?.strip_suffix('"')
    }

    /// A string's contents, unescaped. `None` for other values, and for a lone surrogate.
    pub fn text(self) -> Option<Cow<'a, str>> {
        let escaped = self.escaped()?;
        if escaped.contains('\\') {
            serde_json::from_str(self.raw).ok().map(Cow::Owned)
        } else {
            Some(Cow::Borrowed(escaped))
        }
    }

    pub fn number<T: FromStr>(self) -> Option<T> {
        self.raw.parse().ok()
    }
}

/// A cursor in a document. A visitor receives it at the start of a value, and either reads that whole value or leaves
/// it to be skipped.
pub struct JsonReader<'a> {
    text: &'a str,
    at: usize,
    depth: u32,
    optional_escapes: usize,
    /// Where the last member's name began.
    name_at: usize,
    /// Whether `NaN` and `Infinity` count as numbers.
    allows_non_finite: bool,
}

/// Removes a UTF-8 byte-order mark. Engines accept one, and `curl -d @file` sends one if the file has it.
pub fn strip_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// Validates that `bytes` hold exactly one JSON value, and calls `visit` on it.
pub fn read<'a>(bytes: &'a [u8], visit: impl FnOnce(&mut JsonReader<'a>) -> JsonResult) -> JsonResult {
    read_with(bytes, false, visit)
}

/// Like [`read`], but accepts `NaN` and `Infinity`, which engines in Python write for a log probability or a score.
pub fn read_python<'a>(bytes: &'a [u8], visit: impl FnOnce(&mut JsonReader<'a>) -> JsonResult) -> JsonResult {
    read_with(bytes, true, visit)
}

fn read_with<'a>(
    bytes: &'a [u8],
    allows_non_finite: bool,
    visit: impl FnOnce(&mut JsonReader<'a>) -> JsonResult,
) -> JsonResult {
    let text = simdutf8::compat::from_utf8(bytes)
        .map_err(|error| JsonError { problem: "text that is not UTF-8", at: error.valid_up_to() })?;
    let mut reader =
        JsonReader { at: bytes.len() - strip_bom(bytes).len(), allows_non_finite, ..JsonReader::new(text) };
    reader.whitespace();
    let start = reader.at;
    visit(&mut reader)?;
    reader.finish(start)?;
    match reader.peek() {
        None => Ok(()),
        Some(_) => reader.fail("more text after the end of the value"),
    }
}

/// The contents, still escaped, of the valid JSON string that begins `bytes`.
pub fn leading_string(bytes: &[u8]) -> Option<&str> {
    let contents = bytes.strip_prefix(b"\"")?;
    if let Some(length) = short_len(contents) {
        return str::from_utf8(&contents[..length]).ok();
    }
    let mut reader = JsonReader::new(simdutf8::basic::from_utf8(bytes).ok()?);
    reader.capture(JsonReader::string).ok()?.escaped()
}

/// The bytes to cut from a document to remove the `member` in that range. Its comma is the one before it if it
/// `follows_another` member that stays, and otherwise the one after it.
pub fn removal(document: &[u8], member: Range<usize>, follows_another: bool) -> Range<usize> {
    if follows_another {
        return document[..member.start].trim_ascii_end().len() - 1..member.end;
    }
    let after = document[member.end..].trim_ascii_start().strip_prefix(b",");
    member.start..after.map_or(member.end, |after| document.len() - after.len())
}

impl<'a> JsonReader<'a> {
    fn new(text: &'a str) -> Self {
        Self { text, at: 0, depth: 0, optional_escapes: 0, name_at: 0, allows_non_finite: false }
    }

    /// Where the member whose value is about to be read begins.
    pub fn member_start(&self) -> usize {
        self.name_at
    }

    pub fn offset(&self) -> usize {
        self.at
    }

    /// The number of `\u` and `\/` escapes read so far. A string without any has only one spelling.
    pub fn optional_escapes(&self) -> usize {
        self.optional_escapes
    }

    pub fn at_object(&self) -> bool {
        self.peek() == Some(b'{')
    }

    pub fn at_array(&self) -> bool {
        self.peek() == Some(b'[')
    }

    /// Reads the value without descending into it.
    pub fn value(&mut self) -> JsonResult<RawJson<'a>> {
        self.capture(Self::skip)
    }

    /// Runs `visit`, which must read the value, and returns the text that it read.
    pub fn capture(&mut self, visit: impl FnOnce(&mut Self) -> JsonResult) -> JsonResult<RawJson<'a>> {
        let at = self.at;
        visit(self)?;
        let raw = &self.text[at..self.at];
        Ok(RawJson { raw, at })
    }

    /// Visits each member by its decoded name. Any other kind of value is skipped.
    pub fn members(&mut self, mut visit: impl FnMut(&mut Self, &str) -> JsonResult) -> JsonResult {
        if !self.at_object() {
            return self.skip();
        }
        let mut has_more = self.open(b'}')?;
        while has_more {
            let (name, start) = (self.name()?, self.at);
            visit(self, &name)?;
            has_more = self.next(start, b'}')?;
        }
        Ok(())
    }

    /// Visits each element. Any other kind of value is skipped.
    pub fn elements(&mut self, mut visit: impl FnMut(&mut Self) -> JsonResult) -> JsonResult {
        if !self.at_array() {
            return self.skip();
        }
        let mut has_more = self.open(b']')?;
        while has_more {
            let start = self.at;
            visit(self)?;
            has_more = self.next(start, b']')?;
        }
        Ok(())
    }

    /// Enters an array or an object. Returns whether it has any items.
    fn open(&mut self, close: u8) -> JsonResult<bool> {
        if self.depth == MAX_DEPTH {
            return self.fail("nesting more than 128 levels deep");
        }
        self.at += 1;
        self.whitespace();
        let has_more = !self.eat(close);
        self.depth += u32::from(has_more);
        Ok(has_more)
    }

    /// Advances past the item whose value is at `start`. Returns whether another follows.
    #[inline(never)]
    fn next(&mut self, start: usize, close: u8) -> JsonResult<bool> {
        self.finish(start)?;
        if self.eat(b',') {
            self.whitespace();
            return Ok(true);
        }
        self.depth -= 1;
        if self.eat(close) { Ok(false) } else { self.fail("expected ',' or a closing bracket") }
    }

    /// Skips the value at `start` if its visitor did not read it, and then any whitespace.
    fn finish(&mut self, start: usize) -> JsonResult {
        if self.at == start {
            self.skip()?;
        }
        self.whitespace();
        Ok(())
    }

    /// Reads a member's name and the colon after it.
    #[inline(never)]
    fn name(&mut self) -> JsonResult<Cow<'a, str>> {
        if self.peek() != Some(b'"') {
            return self.fail("expected a member's name in double quotes");
        }
        self.name_at = self.at;
        let start = self.at + 1;
        let name = if self.short_string() {
            Cow::Borrowed(&self.text[start..self.at - 1])
        } else {
            self.capture(Self::string)?.text().unwrap_or_default()
        };
        self.whitespace();
        if !self.eat(b':') {
            return self.fail("expected ':'");
        }
        self.whitespace();
        Ok(name)
    }

    fn skip(&mut self) -> JsonResult {
        match self.peek() {
            Some(b'"') if self.short_string() => Ok(()),
            Some(b'"') => self.string(),
            Some(b'{') => self.members(|_, _| Ok(())),
            Some(b'[') => self.elements(|_| Ok(())),
            Some(b'N') if self.allows_non_finite => self.literal("NaN"),
            Some(b'I') if self.allows_non_finite => self.literal("Infinity"),
            Some(b'-') if self.allows_non_finite && self.rest().starts_with(b"-I") => self.literal("-Infinity"),
            Some(b'-' | b'0'..=b'9') => self.number(),
            Some(b't') => self.literal("true"),
            Some(b'f') => self.literal("false"),
            _ => self.literal("null"),
        }
    }

    fn literal(&mut self, literal: &str) -> JsonResult {
        if !self.rest().starts_with(literal.as_bytes()) {
            return self.fail("expected a value");
        }
        self.at += literal.len();
        Ok(())
    }

    /// Skips a string if it is under 16 bytes and has no escapes, as most names are. Returns whether it did.
    #[inline]
    fn short_string(&mut self) -> bool {
        let length = short_len(&self.rest()[1..]);
        self.at += length.map_or(0, |length| length + 2);
        length.is_some()
    }

    fn string(&mut self) -> JsonResult {
        self.at += 1;
        loop {
            self.at += match self.rest() {
                [b'"', ..] => break,
                [b'\\', b'"' | b'b' | b'f' | b'n', ..] => 2,
                rest @ [b'\\', b'\\' | b'r' | b't', ..] => code_len(rest),
                [b'\\', b'/', ..] => self.count_optional_escape(2),
                [b'\\', b'u', a, b, c, d, ..] if [a, b, c, d].iter().all(|x| x.is_ascii_hexdigit()) => {
                    self.count_optional_escape(6)
                }
                [b'\\', ..] => return self.fail("an invalid escape"),
                rest @ [b' '..=u8::MAX, ..] => prose_len(rest),
                _ => return self.fail("an unescaped control character, such as a line break, in a string"),
            };
        }
        self.at += 1;
        Ok(())
    }

    fn count_optional_escape(&mut self, length: usize) -> usize {
        self.optional_escapes += 1;
        length
    }

    fn number(&mut self) -> JsonResult {
        self.eat(b'-');
        if !self.eat(b'0') {
            self.digits()?;
        }
        if self.eat(b'.') {
            self.digits()?;
        }
        if self.eat(b'e') || self.eat(b'E') {
            let _signed = self.eat(b'+') || self.eat(b'-');
            self.digits()?;
        }
        Ok(())
    }

    fn digits(&mut self) -> JsonResult {
        let count = self.rest().iter().take_while(|b| b.is_ascii_digit()).count();
        if count == 0 {
            return self.fail("expected a digit");
        }
        self.at += count;
        Ok(())
    }

    fn whitespace(&mut self) {
        while matches!(self.peek(), Some(b' ' | b'\n' | b'\r' | b'\t')) {
            self.at += 1;
        }
    }

    fn eat(&mut self, byte: u8) -> bool {
        let found = self.peek() == Some(byte);
        self.at += usize::from(found);
        found
    }

    fn peek(&self) -> Option<u8> {
        self.text.as_bytes().get(self.at).copied()
    }

    fn rest(&self) -> &'a [u8] {
        &self.text.as_bytes()[self.at..]
    }

    #[cold]
    fn fail<T>(&self, problem: &'static str) -> JsonResult<T> {
        let problem = self.peek().map_or("an unexpected end", |_| problem);
        Err(JsonError { problem, at: self.at })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{string::BLOCK_BYTES, *};

    fn check(text: &str) -> JsonResult {
        read(text.as_bytes(), |_| Ok(()))
    }

    #[test]
    fn errors_name_the_problem_and_the_place() {
        for (text, expected) in [
            ("", "an unexpected end at byte 0"),
            (r#"{"a":1,}"#, "expected a member's name in double quotes at byte 7"),
            (r#"{"a":"\x"}"#, "an invalid escape at byte 6"),
            ("[01]", "expected ',' or a closing bracket at byte 2"),
            ("{} {}", "more text after the end of the value at byte 3"),
        ] {
            assert_eq!(check(text).unwrap_err().to_string(), expected);
        }
    }

    #[test]
    fn an_escape_may_straddle_two_blocks() {
        for before in 0..=4 * BLOCK_BYTES {
            let string = |middle: &str| format!(r#""{}{middle}""#, "x".repeat(before));
            for good in ["", r#"\""#, r"\\", r#"\\\""#, r"\u00e9\n"] {
                assert_eq!(check(&string(good)), Ok(()));
            }
            for bad in [r"\", r#"\\""#, r"\u00e", "\u{1f}"] {
                assert!(check(&string(bad)).is_err(), "{}", string(bad));
            }
        }
    }

    #[test]
    fn an_escape_in_code_may_straddle_two_blocks() {
        for before in 0..=4 * BLOCK_BYTES {
            let (start, end) = (format!(r#""\t{}"#, "x".repeat(before)), format!(r#""{}"#, " ".repeat(BLOCK_BYTES)));
            for backslashes in 0..=BLOCK_BYTES + 2 {
                for last in ["", "n", "x", "\"", "u00e9", "\n"] {
                    let text = format!("{start}{}{last}{end}", r"\".repeat(backslashes));
                    assert_eq!(check(&text).is_ok(), serde_json::from_str::<String>(&text).is_ok(), "{text}");
                }
            }
            let error = check(&format!(r"{start}\x{end}")).unwrap_err();
            assert_eq!(error.to_string(), format!("an invalid escape at byte {}", start.len()));
        }
    }

    #[test]
    fn nesting_is_bounded() {
        let nested = |depth| "[".repeat(depth) + &"]".repeat(depth);
        assert!(check(&nested(128)).is_ok());
        assert!(check(&nested(129)).unwrap_err().to_string().contains("nesting"));
    }

    proptest! {
        #![proptest_config(crate::seeded(4000))]

        #[test]
        fn strings_dense_with_escapes_are_read_as_serde_json_reads_them(
            valid in r#"(\\[\\\\\\"ntrbf/]|\\u00e9|[ntx中]{1,9}){0,60}"#,
            flaw in r#"[\\"\x01]?"#,
            at in 0..200usize,
        ) {
            let (before, after) = valid.split_at(valid.floor_char_boundary(at));
            let text = format!(r#""{before}{flaw}{after}""#);
            prop_assert_eq!(check(&text).is_ok(), serde_json::from_str::<String>(&text).is_ok(), "{}", text);
        }

        #[test]
        fn accepts_exactly_what_serde_json_accepts(
            edits in prop::collection::vec((0..110usize, 0..3usize, r#"[{}\[\]",:\\ \n\x01\-+.0-9eEu中]?"#), 0..3)
        ) {
            let sample = r#"{"model":"m\u00e9","n":[-0.5e+3,10,true,null],"messages":[{"content":"a long 中文 line\n\"x\""},{}],"z":false}"#;
            let mut chars: Vec<char> = sample.chars().collect();
            for (at, cut, insert) in edits {
                let end = (at + cut).min(chars.len());
                chars.splice(at.min(end)..end, insert.chars());
            }
            let text: String = chars.into_iter().collect();
            let theirs = serde_json::from_str::<serde::de::IgnoredAny>(&text);
            prop_assert_eq!(check(&text).is_ok(), theirs.is_ok(), "{}", text);
        }
    }
}
