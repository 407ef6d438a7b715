//! Scans a request body in one pass, for the members that the gateway acts on and the byte ranges that it may edit.
//!
//! A member that the gateway acts on may appear only once. Parsers disagree on which of two copies
//! counts, so a caller could otherwise show the gateway one model and the engine another.

mod members;

use std::ops::Range;

use bytes::Bytes;

use self::members::TopLevelMembers;
use super::{
    edit::Edit,
    json,
    json::RawJson,
    multipart,
    prefix::PromptPrefix,
    prompt::{MEDIA_TOKENS, PromptSize},
    route::Route,
    stream_options::StreamOptionsField,
};
use crate::runtime::hash::{xxh3_64, xxh3_64_with_seed};

pub const MAX_MODEL_BYTES: usize = 256;
const MAX_CONTROL_MEMBERS: usize = 32;
const MAX_ADAPTERS: usize = 1024;

/// What the gateway needs to know about a request body.
#[derive(Debug, Clone, Default)]
#[expect(clippy::struct_excessive_bools, reason = "independent observations")]
pub struct ScannedRequest {
    pub model: Option<ModelField>,
    pub stream: bool,
    pub max_tokens: Option<u32>,
    pub temperature: Option<f64>,
    /// How many choices a complete answer has.
    pub choices: u32,
    /// Its hashes are not yet chained: see [`PromptPrefix::chained`].
    pub prefix: PromptPrefix,
    pub size: PromptSize,
    /// A non-cryptographic hash of the whole body, so equal hashes do not prove equal bodies.
    pub hash: u64,
    /// The ids of the response and of the conversation, stored on an engine, that this request continues.
    pub previous_response: Option<String>,
    pub conversation: Option<String>,
    pub prompt_cache_key: Option<String>,
    /// `None` on a route that has no prompt.
    pub salt: Option<CacheSaltField>,
    /// The first member that only a trusted caller may send.
    pub engine_control: Option<String>,
    /// The edits that remove the members which only a trusted caller's engine may see.
    pub control_removals: Vec<Edit>,
    /// The adapters in SGLang's `lora_path`, which choose the weights as `model` does.
    pub adapters: Vec<String>,
    /// It has llama.cpp's `lora`, which chooses adapters by numbers that no list of names can bind.
    pub picks_adapters_by_id: bool,
    /// It chooses a data-parallel rank, which only a trusted caller may do.
    pub picks_rank: bool,
    /// It offers the model at least one tool.
    pub has_tools: bool,
    /// The engine may rightly send nothing for long: while a parser holds back a tool call or hides reasoning, or
    /// while it searches among several answers.
    pub may_be_silent: bool,
    /// It asks for a response that is generated after the request has ended.
    pub is_background: bool,
    /// A hash that is equal for requests of one kind: with the same route and members, about the same size, and both
    /// with or without media.
    pub shape: u64,
    /// `None` unless it is a stream that can be asked for usage.
    pub stream_options: Option<StreamOptionsField>,
}

impl ScannedRequest {
    /// Whether the request continues from state that is stored on one engine.
    pub fn is_follow_up(&self) -> bool {
        self.previous_response.is_some() || self.conversation.is_some()
    }

    /// The prompt's tokens, given the estimate for its `text`.
    pub fn input_tokens(&self, text: f64) -> f64 {
        (text + f64::from(self.size.token_ids) + f64::from(MEDIA_TOKENS) * f64::from(self.size.media)).round()
    }

    /// Whether it is a stream that has a usage chunk only on request, and makes no such request.
    pub fn omits_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| !options.includes_usage)
    }
}

/// A body's `cache_salt`, or the position at which to insert one.
#[derive(Debug, Clone)]
pub struct CacheSaltField {
    /// The caller's value, as raw JSON.
    pub given: Option<String>,
    range: Range<usize>,
    /// Whether the body has no members, so that an inserted one takes no comma.
    is_body_empty: bool,
}

impl CacheSaltField {
    /// The edit that sets `cache_salt`. `salt` must need no escapes.
    pub fn replaced(&self, salt: &str) -> Edit {
        let text = match (&self.given, self.is_body_empty) {
            (Some(_), _) => format!(r#""{salt}""#),
            (None, true) => format!(r#""cache_salt":"{salt}""#),
            (None, false) => format!(r#""cache_salt":"{salt}","#),
        };
        Edit { range: self.range.clone(), text: text.into() }
    }
}

/// The model that a body names, with the byte range of its value.
#[derive(Debug, Clone)]
pub struct ModelField {
    pub name: String,
    range: Range<usize>,
    /// True for a JSON string, and false for a form field.
    is_quoted: bool,
}

impl ModelField {
    /// The edit that replaces the model with `name`.
    pub fn renamed(&self, name: &str) -> Edit {
        let text = if self.is_quoted { serde_json::Value::from(name).to_string() } else { name.to_owned() };
        Edit { range: self.range.clone(), text: text.into() }
    }
}

/// Scans a JSON or multipart `body`. An error is a message for the caller.
pub fn scan(route: Route, content_type: &str, body: &[u8]) -> Result<ScannedRequest, String> {
    // Engines differ in whether they heed the content type, so whatever might be taken for JSON is
    // checked as JSON.
    let start = json::strip_bom(body).trim_ascii_start();
    let is_json = route.is_parsed()
        || start.starts_with(b"{")
        || !body.is_empty() && (content_type.is_empty() || is_json_content_type(content_type));
    let scan = if is_json {
        scan_json(route, body)?
    } else {
        let model = multipart::field(content_type, body, "model")?.map(|range| ModelField {
            name: String::from_utf8_lossy(&body[range.clone()]).into_owned(),
            range,
            is_quoted: false,
        });
        ScannedRequest { model, hash: xxh3_64(body), ..ScannedRequest::default() }
    };
    match &scan.model {
        Some(model) if model.name.len() > MAX_MODEL_BYTES => {
            Err(format!("`model` is longer than {MAX_MODEL_BYTES} bytes"))
        }
        _ => Ok(scan),
    }
}

fn is_json_content_type(content_type: &str) -> bool {
    let essence = content_type.split(';').next().unwrap_or_default();
    essence.trim().to_ascii_lowercase().ends_with("json")
}

fn scan_json(route: Route, body: &[u8]) -> Result<ScannedRequest, String> {
    let mut found = TopLevelMembers::default();
    let mut object_at = None;
    json::read(body, |reader| {
        object_at = reader.at_object().then(|| reader.offset());
        reader.members(|reader, name| found.read_member(route, reader, name))
    })
    .map_err(|error| format!("the request body is not valid JSON: {error}"))?;

    if let Some(name) = found.repeated {
        return Err(format!("`{name}` appears more than once in the request body; send it once"));
    }
    if object_at.is_none() && route.is_parsed() {
        return Err("the request body must be a JSON object".to_owned());
    }
    let model = found.model.filter(|model| !model.is_null()).map(|model| {
        let name = model.text().ok_or("`model` must be a string")?.into_owned();
        Ok::<_, &str>(ModelField { name, range: model.range(), is_quoted: true })
    });
    let stream = match found.stream.map(|stream| stream.raw) {
        Some("true") => true,
        None | Some("false" | "null") => false,
        Some(_) => return Err("`stream` must be true or false".to_owned()),
    };
    let asks_for_usage = stream && matches!(route, Route::Chat | Route::Completions);
    if found.control_removals.len() > MAX_CONTROL_MEMBERS || found.adapters.len() > MAX_ADAPTERS {
        return Err("the request body repeats an engine control, or names too many adapters".to_owned());
    }
    let removals = found.control_removals.iter().map(|(member, follows_another)| Edit {
        range: json::removal(body, member.clone(), *follows_another),
        text: Bytes::new(),
    });
    let limit = found.max_completion_tokens.or(found.max_tokens);
    let (size, (prefix, hash)) = (found.prompt.size, std::mem::take(&mut found.prompt).finish(body));
    Ok(ScannedRequest {
        model: model.transpose()?,
        stream,
        // llama.cpp obeys `n_predict` first, and other engines ignore it.
        max_tokens: limit.max(found.n_predict).filter(|_| !found.is_output_unlimited),
        temperature: found.temperature,
        choices: found.n.max(found.n_cmpl).unwrap_or(1).saturating_mul(found.prompts.max(1)),
        size,
        hash,
        salt: object_at.filter(|_| route.is_parsed()).map(|at| CacheSaltField {
            given: found.cache_salt.map(|salt| salt.raw.to_owned()),
            range: found.cache_salt.map_or(at + 1..at + 1, RawJson::range),
            is_body_empty: body[at + 1..].trim_ascii_start().starts_with(b"}"),
        }),
        stream_options: object_at.filter(|_| asks_for_usage).and_then(|at| found.stream_options.field(at)),
        control_removals: removals.collect(),
        adapters: found.adapters,
        picks_adapters_by_id: found.picks_adapters_by_id,
        // Unless it is told another, SGLang takes the prefill engine's rank from the number of the room.
        picks_rank: found.picks_rank || found.has_bootstrap_room && !found.names_prefill_rank,
        has_tools: found.has_tools,
        may_be_silent: found.hides_output || found.has_tools && !found.forbids_tools,
        is_background: found.is_background,
        shape: xxh3_64_with_seed(&[route as u8, (size.media > 0).into(), size_class(body.len())], found.member_names),
        engine_control: found.engine_control,
        previous_response: found.previous_response,
        conversation: found.conversation,
        prompt_cache_key: found.prompt_cache_key,
        prefix: if route.generates() { prefix } else { PromptPrefix::default() },
    })
}

/// Grows by one whenever a body's size doubles beyond 1 KiB.
fn size_class(bytes: usize) -> u8 {
    u8::try_from((bytes >> 10).checked_ilog2().map_or(0, |log| log + 1)).unwrap_or(u8::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::edit::EditedBody;

    fn hashes(route: Route, body: &str) -> Vec<u64> {
        scan(route, "", body.as_bytes()).unwrap().prefix.chained(0).chunks.iter().map(|chunk| chunk.hash).collect()
    }

    #[test]
    fn edits_change_only_their_members() {
        let body = r#" { "z":1, "stream_options" : { "x":1 }, "model" :"a", "stream":true}"#;
        let scan = scan(Route::Chat, "", body.as_bytes()).unwrap();
        let edits = [
            scan.model.unwrap().renamed("b\"c"),
            scan.stream_options.unwrap().edit(&[], crate::protocol::stream_options::UsageRequest::Final).unwrap(),
        ];
        assert_eq!(
            String::from_utf8(EditedBody::new(&Bytes::from(body), edits).into_vec()).unwrap(),
            r#" { "z":1, "stream_options" : {"include_usage":true, "x":1 }, "model" :"b\"c", "stream":true}"#
        );
    }

    #[test]
    fn an_escaped_name_is_the_same_member() {
        let error = scan(Route::Chat, "", br#"{"model":"a","\u006dodel":"b"}"#).unwrap_err();
        assert!(error.contains("`model` appears more than once"), "{error}");
    }

    #[test]
    fn an_earlier_turn_is_a_prefix_of_a_later_one_however_they_are_written() {
        let first = hashes(Route::Messages, r#"{"system":"s","messages":[{"role":"user","content":"hi"}]}"#);
        let later = r#"{"messages": [
            {"content": [{"type":"text","text":"hi","cache_control":{"type":"ephemeral"}}], "role": "user"},
            {"role":"assistant","content":"yes"}, {"role":"user","content":"more"}], "system": "s"}"#;
        assert!(first.len() == 2 && hashes(Route::Messages, later).starts_with(&first));
        assert_eq!(first, hashes(Route::Responses, r#"{"instructions":"s","input":"hi"}"#));
        let with_tools = hashes(Route::Responses, r#"{"instructions":"s","input":"hi","tools":[{}]}"#);
        assert!(with_tools.iter().all(|hash| !first.contains(hash)));
    }

    #[test]
    fn prompts_share_chunks_to_within_a_sixteenth_of_where_they_diverge() {
        for (item, is_text) in [("text", true), ("1234,", false)] {
            for shared in [100, 3000, 100_000] {
                let prefix = |end: &str| {
                    let prompt = item.repeat(shared) + &end.repeat(50);
                    let body = if is_text {
                        format!(r#"{{"prompt":"{prompt}"}}"#)
                    } else {
                        format!(r#"{{"prompt":[{prompt}0]}}"#)
                    };
                    scan(Route::Completions, "", body.as_bytes()).unwrap().prefix.chained(0)
                };
                let (a, b) = (prefix("1,"), prefix("2,"));
                let matched = a.bytes_in(a.chunks.iter().zip(&b.chunks).take_while(|(a, b)| a == b).count());
                assert!(
                    matched <= 4 * shared && 4 * shared - matched <= (shared / 4).max(256),
                    "{matched} of {shared}"
                );
                assert!(a.chunks.len() < 120);
            }
        }
    }

    #[test]
    fn a_batch_of_prompts_multiplies_the_choices() {
        let choices = |body: &str| scan(Route::Completions, "", body.as_bytes()).unwrap().choices;
        assert_eq!(choices(r#"{"prompt":[1,2,3]}"#), 1);
        assert_eq!(choices(r#"{"prompt":["a","b","c"],"n":2}"#), 6);
    }

    #[test]
    fn a_change_anywhere_changes_the_hash() {
        let body = format!(r#"{{"user":"aaa","messages":[{{"content":"{}"}}],"stop":"aaa"}}"#, "a".repeat(3000));
        let hash = |body: &[u8]| scan(Route::Chat, "", body).unwrap().hash;
        for at in memchr::memmem::find_iter(body.as_bytes(), b"aa") {
            let mut changed = body.clone().into_bytes();
            changed[at] = b'b';
            assert_ne!(hash(&changed), hash(body.as_bytes()), "at byte {at}");
        }
    }
}
