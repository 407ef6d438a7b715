//! Parses an engine's reply, in any dialect, for its tokens, usage, timings, end and errors.
//!
//! The dialects' member names do not collide, so one parser serves them all, for events and whole replies alike. Parsing
//! an ordinary token's event allocates nothing.

mod fields;
mod partial_answer;

use std::{ops::Range, time::Duration};

use http::StatusCode;

use self::fields::PayloadFields;
pub use self::partial_answer::PartialAnswer;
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

impl Usage {
    /// Replaces the count of cached tokens, once the size of the prompt is known.
    pub fn set_cached(&mut self, cached: u64) {
        self.cached = self.input.map(|input| input.min(cached));
    }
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
    pub has_reasoning: bool,
    /// How many tokens of the prompt llama.cpp says that it has processed, for a request with `return_progress`.
    pub prefilled: Option<u64>,
    /// In the Responses API: it completed, or reached `max_output_tokens`.
    pub is_response_finished: bool,
    /// In the Responses API: its last status was `queued` or `in_progress`.
    pub is_response_pending: bool,
}

/// The classification of an event or of a whole reply.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PayloadKind {
    /// A keep-alive, which does not show that the engine is making progress.
    Heartbeat,
    /// Part of the answer. If text is all that it adds, this holds the start and end of that text in the event's data.
    Token(Option<(usize, usize)>),
    /// The end of a block, part or item. vLLM sends these before it reports an abort too.
    BlockEnd,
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
    /// The engine stopped generating and gave no error object: with the finish reason `abort` or `error`, a null
    /// `stop_reason`, or the status `cancelled`.
    Aborted,
    /// An event that is not JSON, or a whole reply that is no answer in any form.
    Unrecognized,
}

/// What an event is, and where the parts of it are that may be removed.
pub struct ParsedEvent {
    pub kind: PayloadKind,
    /// The range of its `usage` member in its data, with a comma.
    pub usage_member: Option<Range<usize>>,
}

impl ReplySummary {
    /// Classifies one event, records its metadata, and adds its text to `partial`.
    pub fn read_event(
        &mut self,
        dialect: Dialect,
        event: &SseEvent<'_>,
        partial: Option<&mut PartialAnswer>,
    ) -> ParsedEvent {
        let plain = |kind| ParsedEvent { kind, usage_member: None };
        if event.data.trim_ascii() == b"[DONE]" {
            return plain(PayloadKind::Done);
        }
        let fields = match self.read(&event.data) {
            Err(_) if event.name != b"error" => return plain(PayloadKind::Unrecognized),
            fields => fields.unwrap_or_default(),
        };
        let usage_member = fields.usage_member.clone().map(|member| {
            let follows_another = event.data[..member.start].trim_ascii_end().ends_with(b",");
            json::removal(&event.data, member, follows_another)
        });
        ParsedEvent { kind: self.classify(dialect, event, &fields, partial), usage_member }
    }

    fn classify(
        &mut self,
        dialect: Dialect,
        event: &SseEvent<'_>,
        fields: &PayloadFields<'_>,
        partial: Option<&mut PartialAnswer>,
    ) -> PayloadKind {
        let kind = if event.name.is_empty() { fields.kind.as_bytes() } else { event.name };
        if fields.has_error || matches!(kind, b"error" | b"response.failed") {
            let sdk_raises = match dialect {
                Dialect::Anthropic => event.name == b"error",
                _ => fields.is_error_top_level || kind == b"response.failed",
            };
            return PayloadKind::Error { status: fields.status(), sdk_raises };
        }
        if fields.is_aborted || kind == b"message_delta" && self.finished_choices == 0 && fields.has_null_stop_reason {
            // This event is not forwarded, so its finish reason must not count.
            self.finished_choices = self.finished_choices.saturating_sub(1);
            return PayloadKind::Aborted;
        }
        if matches!(
            kind,
            b"content_block_stop"
                | b"response.output_text.done"
                | b"response.content_part.done"
                | b"response.output_item.done"
        ) {
            return PayloadKind::BlockEnd;
        }
        self.has_reasoning |= kind.starts_with(b"response.reasoning");
        if let Some(partial) = partial {
            partial.add(kind, fields, self.usage.output);
        }
        match kind {
            b"message_stop" | b"response.completed" | b"response.incomplete" => PayloadKind::Done,
            b"ping" | b"keepalive" => PayloadKind::Heartbeat,
            _ if fields.has_token => PayloadKind::Token(fields.only_text()),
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
    ///
    /// A reply in a form that is not known here, such as embeddings as raw bytes, is taken for an answer. Only what is
    /// plainly none is not: an empty body or object, JSON that is cut short, and a web page.
    pub fn read_whole(&mut self, body: &[u8]) -> PayloadKind {
        match self.read(body) {
            Ok(fields) if fields.has_error => PayloadKind::Error { status: fields.status(), sdk_raises: true },
            Ok(fields) if fields.is_aborted || fields.kind == "message" && fields.has_null_stop_reason => {
                PayloadKind::Aborted
            }
            Ok(fields) if fields.has_members || body.trim_ascii_start().starts_with(b"[") => PayloadKind::Done,
            Ok(_) => PayloadKind::Unrecognized,
            // One JSON document on each line.
            Err(_)
                if body.ends_with(b"}\n")
                    && body.split(|byte| *byte == b'\n').next().is_some_and(|line| self.read(line).is_ok()) =>
            {
                PayloadKind::Done
            }
            Err(_) => match (body.trim_ascii(), str::from_utf8(body).is_ok()) {
                ([] | [b'<' | b'{' | b'[', ..], true) => PayloadKind::Unrecognized,
                _ => PayloadKind::Done,
            },
        }
    }

    fn read<'a>(&mut self, bytes: &'a [u8]) -> JsonResult<PayloadFields<'a>> {
        let mut fields = PayloadFields::default();
        json::read_python(bytes, |reader| self.read_object(reader, &mut fields, true))?;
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
            fields.has_members = true;
            match name {
                "id" if self.id.is_none() => self.id = bounded_string(reader.value()?),
                "model" if self.model.is_none() => self.model = bounded_string(reader.value()?),
                "created" | "created_at" if self.created.is_none() => self.created = reader.value()?.number(),
                "content_block" => reader.members(|reader, name| {
                    fields.has_other_output |= name == "type" && reader.value()?.escaped() != Some("text");
                    Ok(())
                })?,
                "item" => reader.members(|reader, name| {
                    fields.has_other_output |= name == "type" && reader.value()?.escaped() != Some("message");
                    Ok(())
                })?,
                "prompt_progress" => reader.members(|reader, name| {
                    if name == "processed" {
                        self.prefilled = reader.value()?.number();
                    }
                    Ok(())
                })?,
                "item_id" => fields.item_id = Some(reader.value()?),
                "sequence_number" => fields.sequence = reader.value()?.number(),
                "status" => {
                    let status = reader.value()?.escaped().unwrap_or_default();
                    fields.is_aborted |= matches!(status, "cancelled" | "failed");
                    self.is_response_finished |= status == "completed";
                    self.is_response_pending = matches!(status, "queued" | "in_progress");
                }
                "incomplete_details" => reader.members(|reader, name| {
                    self.is_response_finished |=
                        name == "reason" && reader.value()?.escaped() == Some("max_output_tokens");
                    Ok(())
                })?,
                "choices" => reader.elements(|choice| self.read_choice(choice, fields))?,
                // Cohere's API, as on `/v2/embed`.
                "meta" => reader
                    .members(|reader, name| if name == "billed_units" { self.read_usage(reader) } else { Ok(()) })?,
                "usage" if reader.at_object() => {
                    let start = reader.member_start();
                    self.read_usage(reader)?;
                    fields.has_usage = true;
                    fields.usage_member = is_top_level.then(|| start..reader.offset());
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
            return reader.value().map(|text| fields.record_text(text));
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
                    self.has_reasoning |=
                        value.is_non_empty() && matches!(name, "reasoning" | "reasoning_content" | "thinking");
                    fields.has_other_output |= value.is_non_empty() || value.raw.starts_with('{');
                }
            }
            Ok(())
        })
    }

    fn record_finish_reason(&mut self, reason: RawJson<'_>, fields: &mut PayloadFields<'_>) {
        fields.has_null_stop_reason |= reason.is_null();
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
        let (mut read, mut written, mut total) = (None::<u64>, None::<u64>, None);
        reader.members(|reader, name| {
            match name {
                "prompt_tokens" | "input_tokens" => new.input = reader.value()?.number(),
                "completion_tokens" | "output_tokens" => new.output = reader.value()?.number(),
                "total_tokens" => total = reader.value()?.number(),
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
        // A reranker may give only a total.
        let input = new
            .input
            .or(total.filter(|_| new.output.is_none()))
            .map(|input| [read, written].into_iter().flatten().fold(input, u64::saturating_add));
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

/// A non-empty string, truncated to `MAX_LABEL_BYTES`.
fn bounded_string(value: RawJson<'_>) -> Option<String> {
    let text = value.text()?;
    (!text.is_empty()).then(|| text[..text.floor_char_boundary(MAX_LABEL_BYTES)].to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify(dialect: Dialect, frame: &str) -> PayloadKind {
        ReplySummary::default().read_event(dialect, &SseEvent::parse(frame.as_bytes()).unwrap(), None).kind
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
