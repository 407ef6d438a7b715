//! A request's `stream_options`, and the edits that ask an engine for token counts which the caller did not ask for.

use std::ops::Range;

use bytes::Bytes;
use serde_json::{Map, Value};

use super::{
    edit::Edit,
    json::{JsonReader, JsonResult, RawJson},
};

/// Larger options are not parsed and written again.
const MAX_REWRITTEN_BYTES: usize = 1024;

/// Which token counts an engine is asked to stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum UsageRequest {
    /// Only what the caller asked for.
    AsSent,
    /// The usage chunk at the end: `include_usage`.
    Final,
    /// That, and a running count on every event: `continuous_usage_stats`.
    Running,
}

/// What the caller asked for, and where.
#[derive(Debug, Clone)]
pub struct StreamOptionsField {
    pub includes_usage: bool,
    pub has_running_usage: bool,
    /// The value's range. If it is empty, the member is absent and may be inserted there.
    range: Range<usize>,
    /// The edit that turns `include_usage` on, if it is off.
    include_usage: Option<Edit>,
}

impl StreamOptionsField {
    /// The edit that makes `body` ask for `usage`. `None` if it needs none.
    pub fn edit(&self, body: &[u8], usage: UsageRequest) -> Option<Edit> {
        let text = match usage {
            UsageRequest::AsSent => return None,
            UsageRequest::Running if self.range.is_empty() => {
                Bytes::from_static(br#""stream_options":{"include_usage":true,"continuous_usage_stats":true},"#)
            }
            UsageRequest::Running if !self.has_running_usage && self.range.len() <= MAX_REWRITTEN_BYTES => {
                let mut options: Map<_, _> = serde_json::from_slice(&body[self.range.clone()]).unwrap_or_default();
                options.extend(["include_usage", "continuous_usage_stats"].map(|name| (name.to_owned(), true.into())));
                Value::from(options).to_string().into()
            }
            UsageRequest::Running | UsageRequest::Final => return self.include_usage.clone(),
        };
        Some(Edit { range: self.range.clone(), text })
    }
}

/// `stream_options` while a body is being scanned.
#[derive(Default)]
pub(super) struct StreamOptionsMembers<'a> {
    options: Option<RawJson<'a>>,
    include_usage: Option<RawJson<'a>>,
    has_running_usage: bool,
}

impl<'a> StreamOptionsMembers<'a> {
    /// Returns the name of a member that is repeated.
    pub fn read(&mut self, reader: &mut JsonReader<'a>) -> JsonResult<Option<&'static str>> {
        let mut repeated = None;
        let options = reader.capture(|options| {
            options.members(|reader, name| {
                match name {
                    "include_usage" if self.include_usage.replace(reader.value()?).is_some() => {
                        repeated = Some("include_usage");
                    }
                    "continuous_usage_stats" => self.has_running_usage = reader.value()?.raw == "true",
                    _ => {}
                }
                Ok(())
            })
        })?;
        self.options = Some(options);
        Ok(repeated)
    }

    /// `object_at` is the body's opening brace. `None` if the options are not an object, which is for the engine to reject.
    pub fn field(&self, object_at: usize) -> Option<StreamOptionsField> {
        let after = |brace: usize| brace + 1..brace + 1;
        let edit = match (self.options, self.include_usage) {
            // Engines read `0` and `"false"` as false too.
            (_, Some(flag)) if flag.raw != "true" => Some((flag.range(), "true")),
            (_, Some(_)) => None,
            (None, None) => Some((after(object_at), r#""stream_options":{"include_usage":true},"#)),
            (Some(options), None) if options.is_null() => Some((options.range(), r#"{"include_usage":true}"#)),
            (Some(options), None) => {
                let is_empty = options.raw.strip_prefix('{')?.trim_start() == "}";
                Some((
                    after(options.range().start),
                    if is_empty { r#""include_usage":true"# } else { r#""include_usage":true,"# },
                ))
            }
        };
        Some(StreamOptionsField {
            includes_usage: edit.is_none(),
            has_running_usage: self.has_running_usage,
            range: self.options.map_or(after(object_at), RawJson::range),
            include_usage: edit.map(|(range, text)| Edit { range, text: Bytes::from_static(text.as_bytes()) }),
        })
    }
}
