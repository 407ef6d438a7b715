//! Parses an engine's reply, in any dialect, for its tokens, usage, timings, end and errors.
//!
//! The dialects' member names do not collide, so one parser serves them all, for events and whole replies alike. Parsing
//! an ordinary token's event allocates nothing.

use std::time::Duration;

use http::StatusCode;

use super::{
    json,
    json::{JsonReader, JsonResult, RawJson},
    route::Dialect,
    sse::SseEvent,
};

/// Bounds on what an engine can make a [`ReplySummary`] hold: finish reasons, and bytes of an id, a model or a reason.
const MAX_FINISH_REASONS: usize = 16;
const MAX_LABEL_BYTES: usize = 256;

/// Token counts, as the engine reported them.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    /// The whole prompt, cached or not.
    pub input: Option<u64>,
    pub output: Option<u64>,
    pub cached: Option<u64>,
}

/// Durations as the engine measured them.
#[derive(Debug, Default, Clone, Copy)]
pub struct EngineTimings {
    pub prefill: Option<Duration>,
    pub decode: Option<Duration>,
}

/// A reply's metadata, accumulated over its events. It holds none of the answer's text.
#[derive(Debug, Default, Clone)]
pub struct ReplySummary {
    pub id: Option<String>,
    pub model: Option<String>,
    pub created: Option<u64>,
    pub usage: Usage,
    pub timings: EngineTimings,
    pub finish_reasons: Vec<String>,
    pub finished_choices: u32,
}

/// The answer so far, kept so that another engine can continue it if the stream breaks.
#[derive(Debug, Default, Clone)]
pub struct PartialAnswer {
    /// JSON-escaped, without quotes.
    pub text: String,
    /// The answer is more than one run of plain text (it has reasoning or a tool call, say), or is too long to keep.
    pub is_unresumable: bool,
    /// Whether the first content block of an Anthropic stream has been started, and stopped.
    pub is_block_opened: bool,
    pub is_block_closed: bool,
}

impl PartialAnswer {
    const MAX_BYTES: usize = 1 << 20;

    /// Frees the text, and marks the answer as one that cannot be resumed.
    pub fn discard(&mut self) {
        (self.is_unresumable, self.text) = (true, String::new());
    }

    pub fn push_text(&mut self, text: &str) {
        if self.is_unresumable || self.text.len() + text.len() > Self::MAX_BYTES {
            self.discard();
        } else {
            self.text.push_str(text);
        }
    }

    fn add(&mut self, kind: &[u8], fields: &PayloadFields<'_>) {
        self.is_unresumable |= fields.has_other_output || kind == b"content_block_start" && self.is_block_opened;
        self.is_block_opened |= kind == b"content_block_start";
        self.is_block_closed |= kind == b"content_block_stop";
        self.push_text(fields.text);
    }
}

/// The classification of an event or of a whole reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PayloadKind {
    /// A keep-alive, which does not show that the engine is making progress.
    Heartbeat,
    /// Part of the answer. If text is all that it adds, this holds the start and end of that text in the event's data.
    Token(Option<(usize, usize)>),
    /// Any other part of a healthy reply.
    Data,
    /// The extra chunk that `include_usage` asks for.
    UsageOnly,
    /// The end of a stream, or a whole reply that succeeded.
    Done,
    /// An error, with its equivalent HTTP status.
    Error {
        status: StatusCode,
        /// Whether the official SDK raises an exception for an error in this shape. It skips any other.
        sdk_raises: bool,
    },
    /// The engine stopped generating, with the finish reason `abort` or `error` and no error object.
    Aborted,
    /// Not JSON, or JSON with none of the members of an answer.
    Unrecognized,
}

impl ReplySummary {
    /// Classifies one event, records its metadata, and adds its text to `partial`.
    pub fn read_event(
        &mut self,
        dialect: Dialect,
        event: &SseEvent<'_>,
        partial: Option<&mut PartialAnswer>,
    ) -> PayloadKind {
        if event.data.trim_ascii() == b"[DONE]" {
            return PayloadKind::Done;
        }
        let fields = match self.read(&event.data) {
            Err(_) if event.name != b"error" => return PayloadKind::Unrecognized,
            fields => fields.unwrap_or_default(),
        };
        let kind = if event.name.is_empty() { fields.kind.as_bytes() } else { event.name };
        if fields.has_error || matches!(kind, b"error" | b"response.failed") {
            let sdk_raises = match dialect {
                Dialect::Anthropic => event.name == b"error",
                _ => fields.is_error_top_level || kind == b"response.failed",
            };
            return PayloadKind::Error { status: fields.status(), sdk_raises };
        }
        if fields.is_aborted {
            // This event is not forwarded, so its finish reason must not count.
            self.finished_choices = self.finished_choices.saturating_sub(1);
            return PayloadKind::Aborted;
        }
        if let Some(partial) = partial {
            partial.add(kind, &fields);
        }
        match kind {
            b"message_stop" | b"response.completed" | b"response.incomplete" => PayloadKind::Done,
            b"ping" | b"keepalive" => PayloadKind::Heartbeat,
            b"" | b"content_block_delta" if fields.has_token => PayloadKind::Token(fields.only_text()),
            _ if fields.has_token => PayloadKind::Token(None),
            _ if fields.has_usage && fields.choices == 0 && dialect == Dialect::OpenAi => PayloadKind::UsageOnly,
            _ => PayloadKind::Data,
        }
    }

    /// Extracts only the id, from the start of a reply that is not parsed in full. Engines put the id first, and it is
    /// needed to record who owns a stored response.
    pub fn from_body_start(start: &[u8]) -> Self {
        let mut read = Self::default();
        read.read_whole(start[..start.len().min(4096)].utf8_chunks().next().map_or("", |text| text.valid()).as_bytes());
        Self { id: read.id, ..Self::default() }
    }

    /// Classifies a reply that is not streamed, and records its metadata.
    pub fn read_whole(&mut self, body: &[u8]) -> PayloadKind {
        match self.read(body) {
            Ok(fields) if fields.has_error => PayloadKind::Error { status: fields.status(), sdk_raises: true },
            Ok(fields) if fields.is_aborted => PayloadKind::Aborted,
            Ok(fields) if fields.has_answer => PayloadKind::Done,
            _ => PayloadKind::Unrecognized,
        }
    }

    fn read<'a>(&mut self, bytes: &'a [u8]) -> JsonResult<PayloadFields<'a>> {
        let mut fields = PayloadFields::default();
        json::read(bytes, |reader| self.read_object(reader, &mut fields, true))?;
        Ok(fields)
    }

    /// Reads a reply or chunk, or the `response` or `message` that an event wraps.
    fn read_object<'a>(
        &mut self,
        reader: &mut JsonReader<'a>,
        fields: &mut PayloadFields<'a>,
        is_top_level: bool,
    ) -> JsonResult {
        reader.members(|reader, name| {
            match name {
                "id" if self.id.is_none() => self.id = bounded_string(reader.value()?),
                "model" if self.model.is_none() => self.model = bounded_string(reader.value()?),
                "created" if self.created.is_none() => self.created = reader.value()?.number(),
                "content_block" => reader.members(|reader, name| {
                    fields.has_other_output |= name == "type" && reader.value()?.escaped() != Some("text");
                    Ok(())
                })?,
                "choices" => {
                    fields.has_answer = true;
                    reader.elements(|choice| self.read_choice(choice, fields))?;
                }
                "data" | "output" | "content" => fields.has_answer = true,
                "usage" if reader.at_object() => {
                    fields.has_usage = true;
                    self.read_usage(reader)?;
                }
                "timings" | "metrics" => {
                    fields.has_timings |= reader.at_object();
                    self.read_timings(reader)?;
                }
                "type" if is_top_level => fields.kind = reader.value()?.escaped().unwrap_or_default(),
                "response" | "message" if is_top_level => self.read_object(reader, fields, false)?,
                "delta" => self.read_delta(reader, fields)?,
                "stop_reason" => self.record_finish_reason(reader.value()?, fields),
                "error" => fields.read_error(reader, is_top_level)?,
                // SGLang's errors are flat.
                "object" if reader.value()?.raw == r#""error""# => fields.has_error = true,
                "code" => fields.code = Some(reader.value()?),
                _ => {}
            }
            Ok(())
        })
    }

    fn read_choice<'a>(&mut self, reader: &mut JsonReader<'a>, fields: &mut PayloadFields<'a>) -> JsonResult {
        fields.choices += 1;
        reader.members(|reader, name| {
            match name {
                "delta" => self.read_delta(reader, fields)?,
                "text" => fields.record_text(reader.value()?),
                "finish_reason" => self.record_finish_reason(reader.value()?, fields),
                _ => {}
            }
            Ok(())
        })
    }

    fn read_delta<'a>(&mut self, reader: &mut JsonReader<'a>, fields: &mut PayloadFields<'a>) -> JsonResult {
        if !reader.at_object() {
            fields.has_token |= reader.value()?.is_non_empty();
            return Ok(());
        }
        reader.members(|reader, name| {
            match name {
                "role" | "type" | "stop_sequence" => {}
                "stop_reason" => self.record_finish_reason(reader.value()?, fields),
                "content" | "text" => fields.record_text(reader.value()?),
                // Reasoning, a tool call, or whatever an engine invents next.
                _ => {
                    let value = reader.value()?;
                    fields.has_token |= value.is_non_empty();
                    fields.has_other_output |= value.is_non_empty() || value.raw.starts_with('{');
                }
            }
            Ok(())
        })
    }

    fn record_finish_reason(&mut self, reason: RawJson<'_>, fields: &mut PayloadFields<'_>) {
        let Some(reason) = bounded_string(reason) else { return };
        fields.has_finish_reason = true;
        fields.is_aborted |= matches!(reason.as_str(), "abort" | "error");
        self.finished_choices = self.finished_choices.saturating_add(1);
        if self.finish_reasons.len() < MAX_FINISH_REASONS {
            self.finish_reasons.push(reason);
        }
    }

    /// Counts are cumulative in every dialect, so a later one replaces an earlier one.
    fn read_usage(&mut self, reader: &mut JsonReader<'_>) -> JsonResult {
        let mut new = Usage::default();
        // Anthropic's `input_tokens` leaves out what was read from or written to the cache.
        let (mut read, mut written) = (None::<u64>, None::<u64>);
        reader.members(|reader, name| {
            match name {
                "prompt_tokens" | "input_tokens" => new.input = reader.value()?.number(),
                "completion_tokens" | "output_tokens" => new.output = reader.value()?.number(),
                "cache_read_input_tokens" => read = reader.value()?.number(),
                "cache_creation_input_tokens" => written = reader.value()?.number(),
                "prompt_tokens_details" | "input_tokens_details" => reader.members(|reader, name| {
                    if name == "cached_tokens" {
                        new.cached = reader.value()?.number();
                    }
                    Ok(())
                })?,
                _ => {}
            }
            Ok(())
        })?;
        let input = new.input.map(|input| [read, written].into_iter().flatten().fold(input, u64::saturating_add));
        self.usage = Usage {
            // `message_delta` may repeat `input_tokens` without the cache counts.
            input: input.max(self.usage.input),
            output: new.output.or(self.usage.output),
            cached: new.cached.or(read).or(self.usage.cached),
        };
        Ok(())
    }

    /// Reads llama.cpp's `timings` or vLLM's `metrics`.
    fn read_timings(&mut self, reader: &mut JsonReader<'_>) -> JsonResult {
        reader.members(|reader, name| {
            let field = match name {
                "prompt_ms" | "time_to_first_token_ms" => &mut self.timings.prefill,
                "predicted_ms" | "generation_time_ms" => &mut self.timings.decode,
                _ => return Ok(()),
            };
            let millis = reader.value()?.number::<f64>();
            *field = millis.and_then(|millis| Duration::try_from_secs_f64(millis / 1e3).ok());
            Ok(())
        })
    }
}

/// What was found in one event or whole reply.
#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "independent observations")]
struct PayloadFields<'a> {
    /// The top-level `type`.
    kind: &'a str,
    choices: usize,
    /// Whether there is a member that a successful whole reply has.
    has_answer: bool,
    /// Whether there is generated output of any kind.
    has_token: bool,
    /// The generated text, still escaped, and its offset.
    text: &'a str,
    text_at: usize,
    /// Whether there is output besides one string of text.
    has_other_output: bool,
    has_finish_reason: bool,
    has_timings: bool,
    has_usage: bool,
    is_aborted: bool,
    has_error: bool,
    is_error_top_level: bool,
    code: Option<RawJson<'a>>,
    error_type: &'a str,
}

impl<'a> PayloadFields<'a> {
    fn record_text(&mut self, content: RawJson<'a>) {
        if content.is_non_empty() {
            self.has_other_output |= !self.text.is_empty() || content.escaped().is_none();
            (self.has_token, self.text) = (true, content.escaped().unwrap_or_default());
            self.text_at = content.range().start + 1;
        }
    }

    /// The range of the text, if the rest of the event could be repeated with no effect. Such an event can be a template.
    fn only_text(&self) -> Option<(usize, usize)> {
        let has_other_effects = self.has_other_output || self.has_usage || self.has_finish_reason || self.has_timings;
        (!self.text.is_empty() && !has_other_effects).then_some((self.text_at, self.text_at + self.text.len()))
    }

    fn read_error(&mut self, reader: &mut JsonReader<'a>, is_top_level: bool) -> JsonResult {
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
    fn status(&self) -> StatusCode {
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

/// A non-empty string, truncated to `MAX_LABEL_BYTES`.
fn bounded_string(value: RawJson<'_>) -> Option<String> {
    let text = value.text()?;
    (!text.is_empty()).then(|| text[..text.floor_char_boundary(MAX_LABEL_BYTES)].to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify(dialect: Dialect, frame: &str) -> PayloadKind {
        ReplySummary::default().read_event(dialect, &SseEvent::parse(frame.as_bytes()).unwrap(), None)
    }

    #[test]
    fn text_that_looks_like_protocol_is_only_text() {
        for text in ["[DONE]", "error", r#"\"usage\":{"#] {
            let frame = format!(r#"data: {{"choices":[{{"delta":{{"content":"{text}"}}}}],"error":null}}"#);
            assert_eq!(classify(Dialect::OpenAi, &frame), PayloadKind::Token(Some((33, 33 + text.len()))));
        }
    }

    #[test]
    fn a_role_is_no_token_but_reasoning_and_tool_calls_are() {
        let delta = |delta| classify(Dialect::OpenAi, &format!(r#"data: {{"choices":[{{"delta":{delta}}}]}}"#));
        assert_eq!(delta(r#"{"role":"assistant","content":"","tool_calls":[]}"#), PayloadKind::Data);
        assert_eq!(delta(r#"{"reasoning":"x"}"#), PayloadKind::Token(None));
        assert_eq!(delta(r#"{"tool_calls":[{"index":0}]}"#), PayloadKind::Token(None));
    }

    #[test]
    fn an_error_takes_the_status_of_its_code() {
        for (error, expected) in [
            (r#"{"code":400}"#, 400),
            (r#"{"code":"503"}"#, 503),
            (r#"{"type":"overloaded_error"}"#, 503),
            (r#"{"code":200}"#, 502),
            (r#""broken""#, 502),
        ] {
            let status = StatusCode::from_u16(expected).unwrap();
            let frame = format!(r#"data: {{"error":{error}}}"#);
            assert_eq!(classify(Dialect::OpenAi, &frame), PayloadKind::Error { status, sdk_raises: true });
            assert_eq!(classify(Dialect::Anthropic, &frame), PayloadKind::Error { status, sdk_raises: false });
        }
    }

    #[test]
    fn anthropic_input_includes_both_cache_counts() {
        let mut summary = ReplySummary::default();
        summary.read_whole(br#"{"content":[],"usage":{"input_tokens":3,"cache_read_input_tokens":20,"cache_creation_input_tokens":7,"output_tokens":5}}"#);
        assert_eq!(summary.usage, Usage { input: Some(30), output: Some(5), cached: Some(20) });
    }
}
