//! The members of one event or whole reply that decide what it is.

use std::ops::Range;

use http::StatusCode;

use crate::protocol::json::{JsonReader, JsonResult, RawJson};

/// What was found in one event or whole reply.
#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "independent observations")]
pub struct PayloadFields<'a> {
    /// The top-level `type`.
    pub kind: &'a str,
    pub choices: usize,
    pub has_members: bool,
    pub item_id: Option<RawJson<'a>>,
    pub sequence: Option<u64>,
    pub usage_member: Option<Range<usize>>,
    pub has_null_stop_reason: bool,
    /// Whether there is generated output of any kind.
    pub has_token: bool,
    /// The generated text, still escaped, and its offset.
    pub text: &'a str,
    pub text_at: usize,
    /// Whether there is output besides one string of text.
    pub has_other_output: bool,
    pub has_finish_reason: bool,
    pub has_timings: bool,
    pub has_usage: bool,
    pub is_aborted: bool,
    pub has_error: bool,
    pub is_error_top_level: bool,
    pub code: Option<RawJson<'a>>,
    pub error_type: &'a str,
}

impl<'a> PayloadFields<'a> {
    pub fn record_text(&mut self, content: RawJson<'a>) {
        if content.is_non_empty() {
            self.has_other_output |= !self.text.is_empty() || content.escaped().is_none();
            (self.has_token, self.text) = (true, content.escaped().unwrap_or_default());
            self.text_at = content.range().start + 1;
        }
    }

    /// The range of the text, if the rest of the event, but for its counters, could be repeated with no effect. Such an event can be a template.
    pub fn only_text(&self) -> Option<(usize, usize)> {
        let has_other_effects = self.has_other_output || self.has_finish_reason || self.has_timings;
        (!self.text.is_empty() && !has_other_effects).then_some((self.text_at, self.text_at + self.text.len()))
    }

    pub fn read_error(&mut self, reader: &mut JsonReader<'a>, is_top_level: bool) -> JsonResult {
        let error = reader.capture(|error| {
            error.members(|reader, name| {
                match name {
                    "code" => self.code = Some(reader.value()?),
                    "type" => self.error_type = reader.value()?.escaped().unwrap_or_default(),
                    _ => {}
                }
                Ok(())
            })
        })?;
        if error.is_non_empty() || error.raw.starts_with('{') {
            self.has_error = true;
            self.is_error_top_level |= is_top_level;
        }
        Ok(())
    }

    /// The error's HTTP status, from its `code` (a status, a quoted status or a name) or else its `type`. The default is 502.
    pub fn status(&self) -> StatusCode {
        let code = self.code.map_or("", |code| code.escaped().unwrap_or(code.raw));
        let numeric = StatusCode::from_bytes(code.as_bytes()).ok();
        let by_name = |word: &str| match word {
            "invalid_request_error" | "invalid_prompt" | "context_length_exceeded" | "BadRequestError" => {
                Some(StatusCode::BAD_REQUEST)
            }
            "not_found_error" => Some(StatusCode::NOT_FOUND),
            "rate_limit_error" | "rate_limit_exceeded" => Some(StatusCode::TOO_MANY_REQUESTS),
            "overloaded_error" | "overloaded" => Some(StatusCode::SERVICE_UNAVAILABLE),
            _ => None,
        };
        numeric
            .filter(|status| status.is_client_error() || status.is_server_error())
            .or_else(|| by_name(code))
            .or_else(|| by_name(self.error_type))
            .unwrap_or(StatusCode::BAD_GATEWAY)
    }
}
