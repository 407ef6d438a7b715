//! What an engine's reply says, in any dialect: tokens, usage, timings, the end, or an error.
//!
//! The dialects' member names do not collide, so one reading serves them all, for events and whole
//! replies alike. Reading an ordinary token's event allocates nothing.

use std::time::Duration;

use http::StatusCode;

use super::{
    json,
    json::{JsonReader, RawJson},
    route::Dialect,
    sse::SseEvent,
};

/// An engine cannot make a record grow past this many finish reasons, or labels past this length.
const MAX_REASONS: usize = 16;
const MAX_LABEL: usize = 256;

/// Token counts, as the engine reported them.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub struct Usage {
    /// The whole prompt, cached or not.
    pub input: Option<u64>,
    pub output: Option<u64>,
    pub cached: Option<u64>,
}

/// The engine's own clock.
#[derive(Debug, Default, Clone, Copy)]
pub struct EngineTimings {
    pub prefill: Option<Duration>,
    pub decode: Option<Duration>,
}

/// What a reply has said of itself so far. It holds none of the answer.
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

/// The answer so far, kept so that another engine can go on from it.
#[derive(Debug, Default, Clone)]
pub struct PartialAnswer {
    /// As the inside of a JSON string.
    pub text: String,
    /// It holds something other than one run of text, or too much of that.
    pub is_unresumable: bool,
    /// Whether Anthropic's first block has been opened, and closed.
    pub is_block_opened: bool,
    pub is_block_closed: bool,
}

impl PartialAnswer {
    const MAX_BYTES: usize = 1 << 20;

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

    fn add(&mut self, kind: &[u8], seen: &Seen<'_>) {
        self.is_unresumable |= seen.other || kind == b"content_block_start" && self.is_block_opened;
        self.is_block_opened |= kind == b"content_block_start";
        self.is_block_closed |= kind == b"content_block_stop";
        self.push_text(seen.text);
    }
}

/// What an event or a whole reply means for the request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PayloadKind {
    /// A heartbeat: no proof of progress.
    Heartbeat,
    /// Some of the answer. If the only news is text, with the offsets in the event's data between which that lies.
    Token(Option<(usize, usize)>),
    /// Any other part of a healthy reply.
    Data,
    /// The extra chunk that `include_usage` asks for.
    UsageOnly,
    Done,
    /// An error, with the status that it stands for.
    Error {
        status: StatusCode,
        sdk_raises: bool,
    },
    /// The engine gave up without reporting an error.
    Aborted,
    /// Not JSON, or nothing like an answer.
    Unrecognized,
}

impl ReplySummary {
    pub fn read_event(
        &mut self,
        dialect: Dialect,
        event: &SseEvent<'_>,
        draft: Option<&mut PartialAnswer>,
    ) -> PayloadKind {
        if event.data.trim_ascii() == b"[DONE]" {
            return PayloadKind::Done;
        }
        let seen = match self.read(&event.data) {
            Err(_) if event.name != b"error" => return PayloadKind::Unrecognized,
            seen => seen.unwrap_or_default(),
        };
        let kind = if event.name.is_empty() { seen.kind.as_bytes() } else { event.name };
        if seen.error || matches!(kind, b"error" | b"response.failed") {
            // Whether the official SDK will tell its caller: it skips errors in any other shape.
            let sdk_raises = match dialect {
                Dialect::Anthropic => event.name == b"error",
                _ => seen.top_level_error || kind == b"response.failed",
            };
            return PayloadKind::Error { status: seen.status(), sdk_raises };
        }
        if seen.aborted {
            // The event is not passed on, so nothing has finished.
            self.finished_choices = self.finished_choices.saturating_sub(1);
            return PayloadKind::Aborted;
        }
        if let Some(draft) = draft {
            draft.add(kind, &seen);
        }
        match kind {
            b"message_stop" | b"response.completed" | b"response.incomplete" => PayloadKind::Done,
            b"ping" | b"keepalive" => PayloadKind::Heartbeat,
            b"" | b"content_block_delta" if seen.token => PayloadKind::Token(seen.only_text()),
            _ if seen.token => PayloadKind::Token(None),
            _ if seen.usage && seen.choices == 0 && dialect == Dialect::OpenAi => PayloadKind::UsageOnly,
            _ => PayloadKind::Data,
        }
    }

    /// The id of a reply that is not read. Engines put it first, and a stored response is known by it.
    pub fn from_body_start(start: &[u8]) -> Self {
        let mut read = Self::default();
        read.read_whole(start[..start.len().min(4096)].utf8_chunks().next().map_or("", |text| text.valid()).as_bytes());
        Self { id: read.id, ..Self::default() }
    }

    pub fn read_whole(&mut self, body: &[u8]) -> PayloadKind {
        match self.read(body) {
            Ok(seen) if seen.error => PayloadKind::Error { status: seen.status(), sdk_raises: true },
            Ok(seen) if seen.aborted => PayloadKind::Aborted,
            Ok(seen) if seen.answer => PayloadKind::Done,
            _ => PayloadKind::Unrecognized,
        }
    }

    fn read<'a>(&mut self, bytes: &'a [u8]) -> json::Result<Seen<'a>> {
        let mut seen = Seen::default();
        json::read(bytes, |reader| self.object(reader, &mut seen, true))?;
        Ok(seen)
    }

    /// Reads a reply or chunk, or the `response` or `message` that an event wraps.
    fn object<'a>(&mut self, reader: &mut JsonReader<'a>, seen: &mut Seen<'a>, top: bool) -> json::Result {
        reader.members(|reader, name| {
            match name {
                "id" if self.id.is_none() => self.id = label(reader.value()?),
                "model" if self.model.is_none() => self.model = label(reader.value()?),
                "created" if self.created.is_none() => self.created = reader.value()?.number(),
                "content_block" => reader.members(|reader, name| {
                    seen.other |= name == "type" && reader.value()?.escaped() != Some("text");
                    Ok(())
                })?,
                "choices" => {
                    seen.answer = true;
                    reader.elements(|choice| self.choice(choice, seen))?;
                }
                "data" | "output" | "content" => seen.answer = true,
                "usage" if reader.at_object() => {
                    seen.usage = true;
                    self.usage(reader)?;
                }
                "timings" | "metrics" => {
                    seen.timed |= reader.at_object();
                    self.timings(reader)?;
                }
                "type" if top => seen.kind = reader.value()?.escaped().unwrap_or_default(),
                "response" | "message" if top => self.object(reader, seen, false)?,
                "delta" => self.delta(reader, seen)?,
                "stop_reason" => self.finish(reader.value()?, seen),
                "error" => seen.read_error(reader, top)?,
                // SGLang's errors are flat.
                "object" if reader.value()?.raw == r#""error""# => seen.error = true,
                "code" => seen.code = Some(reader.value()?),
                _ => {}
            }
            Ok(())
        })
    }

    fn choice<'a>(&mut self, reader: &mut JsonReader<'a>, seen: &mut Seen<'a>) -> json::Result {
        seen.choices += 1;
        reader.members(|reader, name| {
            match name {
                "delta" => self.delta(reader, seen)?,
                "text" => seen.say(reader.value()?),
                "finish_reason" => self.finish(reader.value()?, seen),
                _ => {}
            }
            Ok(())
        })
    }

    fn delta<'a>(&mut self, reader: &mut JsonReader<'a>, seen: &mut Seen<'a>) -> json::Result {
        if !reader.at_object() {
            seen.token |= reader.value()?.is_non_empty();
            return Ok(());
        }
        reader.members(|reader, name| {
            match name {
                "role" | "type" | "stop_sequence" => {}
                "stop_reason" => self.finish(reader.value()?, seen),
                "content" | "text" => seen.say(reader.value()?),
                // Reasoning, a tool call, or whatever an engine invents next.
                _ => {
                    let value = reader.value()?;
                    seen.token |= value.is_non_empty();
                    seen.other |= value.is_non_empty() || value.raw.starts_with('{');
                }
            }
            Ok(())
        })
    }

    fn finish(&mut self, reason: RawJson<'_>, seen: &mut Seen<'_>) {
        let Some(reason) = label(reason) else { return };
        seen.finished = true;
        seen.aborted |= matches!(reason.as_str(), "abort" | "error");
        self.finished_choices = self.finished_choices.saturating_add(1);
        if self.finish_reasons.len() < MAX_REASONS {
            self.finish_reasons.push(reason);
        }
    }

    /// Counts are cumulative in every dialect, so a later one replaces an earlier one.
    fn usage(&mut self, reader: &mut JsonReader<'_>) -> json::Result {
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
    fn timings(&mut self, reader: &mut JsonReader<'_>) -> json::Result {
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

/// What one document held.
#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "independent observations")]
struct Seen<'a> {
    kind: &'a str,
    choices: usize,
    answer: bool,
    token: bool,
    /// Its text, still escaped, and whether it has any other part of an answer.
    text: &'a str,
    other: bool,
    text_at: usize,
    finished: bool,
    timed: bool,
    usage: bool,
    aborted: bool,
    error: bool,
    top_level_error: bool,
    code: Option<RawJson<'a>>,
    error_type: &'a str,
}

impl<'a> Seen<'a> {
    fn say(&mut self, content: RawJson<'a>) {
        if content.is_non_empty() {
            self.other |= !self.text.is_empty() || content.escaped().is_none();
            (self.token, self.text) = (true, content.escaped().unwrap_or_default());
            self.text_at = content.range().start + 1;
        }
    }

    /// Where its text lies, if all else that it has said would change nothing by being said again.
    fn only_text(&self) -> Option<(usize, usize)> {
        let has_other_news = self.other || self.usage || self.finished || self.timed;
        (!self.text.is_empty() && !has_other_news).then_some((self.text_at, self.text_at + self.text.len()))
    }

    fn read_error(&mut self, reader: &mut JsonReader<'a>, top: bool) -> json::Result {
        let error = reader.spanning(|error| {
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
            self.error = true;
            self.top_level_error |= top;
        }
        Ok(())
    }

    /// A `code` may be a status, a status in quotes, or a word.
    fn status(&self) -> StatusCode {
        let code = self.code.map_or("", |code| code.escaped().unwrap_or(code.raw));
        let numeric = StatusCode::from_bytes(code.as_bytes()).ok();
        let by_word = |word: &str| match word {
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
            .or_else(|| by_word(code))
            .or_else(|| by_word(self.error_type))
            .unwrap_or(StatusCode::BAD_GATEWAY)
    }
}

fn label(value: RawJson<'_>) -> Option<String> {
    let text = value.text()?;
    (!text.is_empty()).then(|| text[..text.floor_char_boundary(MAX_LABEL)].to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn meaning(dialect: Dialect, unit: &str) -> PayloadKind {
        ReplySummary::default().read_event(dialect, &SseEvent::parse(unit.as_bytes()).unwrap(), None)
    }

    #[test]
    fn text_that_looks_like_protocol_is_only_text() {
        for text in ["[DONE]", "error", r#"\"usage\":{"#] {
            let unit = format!(r#"data: {{"choices":[{{"delta":{{"content":"{text}"}}}}],"error":null}}"#);
            assert_eq!(meaning(Dialect::OpenAi, &unit), PayloadKind::Token(Some((33, 33 + text.len()))));
        }
    }

    #[test]
    fn a_role_is_no_token_but_reasoning_and_tool_calls_are() {
        let delta = |delta| meaning(Dialect::OpenAi, &format!(r#"data: {{"choices":[{{"delta":{delta}}}]}}"#));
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
            let unit = format!(r#"data: {{"error":{error}}}"#);
            assert_eq!(meaning(Dialect::OpenAi, &unit), PayloadKind::Error { status, sdk_raises: true });
            assert_eq!(meaning(Dialect::Anthropic, &unit), PayloadKind::Error { status, sdk_raises: false });
        }
    }

    #[test]
    fn anthropic_input_includes_both_cache_counts() {
        let mut summary = ReplySummary::default();
        summary.read_whole(br#"{"content":[],"usage":{"input_tokens":3,"cache_read_input_tokens":20,"cache_creation_input_tokens":7,"output_tokens":5}}"#);
        assert_eq!(summary.usage, Usage { input: Some(30), output: Some(5), cached: Some(20) });
    }
}
