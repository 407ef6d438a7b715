//! Fuzzes the request scan: it agrees with `serde_json`, and every body that we edit or derive is valid JSON.

use bytes::Bytes;
use serde_json::{Map, Value};

use super::{assert_json, is_json};
use crate::{
    policy::Engine,
    protocol::{
        canonical, continuation,
        continuation::Continuation,
        conversation,
        edit::{Edit, EditedBody},
        engine::{self, ControlAction},
        handoff, json,
        json::{JsonReader, JsonResult, strip_bom},
        multipart, question, request,
        request::{MAX_MODEL_BYTES, ScannedRequest},
        route::Route,
        stream_options::UsageRequest,
        warmup,
    },
};

const ROUTES: [Route; 6] =
    [Route::Chat, Route::Completions, Route::Embeddings, Route::Responses, Route::Messages, Route::Relayed];

pub fn check(body: &[u8]) {
    check_form(body);
    let document = ParsedBody::read(body);
    for route in ROUTES {
        let scan = request::scan(route, "application/json", body);
        assert!(scan.is_err() || body.is_empty() || is_json(strip_bom(body)));
        if let Some(document) = &document {
            check_scan(route, document, scan.as_ref());
        }
        let Ok(scan) = scan else { continue };
        check_derived(route, body, &scan);
        if let Some(document) = &document {
            check_edits(route, body, &scan, document.value.clone());
            check_digest(route, body, document);
        }
    }
}

/// A body that our scanner and `serde_json` both accept, and parse to the same value.
#[derive(Default)]
struct ParsedBody {
    value: Value,
    /// Each name that an object repeats, with that object's depth.
    repeats: Vec<(u32, String)>,
    /// Whether `serde_json` would serialise one of its numbers differently.
    has_noncanonical_numbers: bool,
}

impl ParsedBody {
    /// `None` also for lone surrogates, huge numbers and the deepest nesting, which no `Value` holds.
    fn read(body: &[u8]) -> Option<Self> {
        match json::read(body, |_| Ok(())) {
            Ok(()) => assert_json(strip_bom(body)),
            Err(error) => assert!(!is_json(strip_bom(body)) || error.to_string().starts_with("nesting"), "{error}"),
        }
        let theirs: Value = serde_json::from_slice(strip_bom(body)).ok()?;
        // `serde_json` treats an object with such a member as one of its internal types.
        if memchr::memmem::find(body, b"$serde_json::private").is_some() {
            return None;
        }
        let mut ours = Self::default();
        assert_eq!(json::read(body, |reader| ours.build(reader, 0).map(|value| ours.value = value)), Ok(()));
        assert_eq!(ours.value, theirs);
        Some(ours)
    }

    fn build(&mut self, reader: &mut JsonReader<'_>, depth: u32) -> JsonResult<Value> {
        if reader.at_object() {
            let mut members = Map::new();
            reader.members(|reader, name| {
                if members.insert(name.to_owned(), self.build(reader, depth + 1)?).is_some() {
                    self.repeats.push((depth, name.to_owned()));
                }
                Ok(())
            })?;
            return Ok(members.into());
        }
        if reader.at_array() {
            let mut elements = Vec::new();
            reader.elements(|reader| self.build(reader, depth + 1).map(|element| elements.push(element)))?;
            return Ok(elements.into());
        }
        let scalar = reader.value()?;
        let value: Value = scalar.text().map_or_else(|| scalar.raw.parse().expect("a scalar"), Value::from);
        self.has_noncanonical_numbers |= value.as_number().is_some_and(|number| number.to_string() != scalar.raw);
        Ok(value)
    }
}

/// The scan accepts exactly the bodies that it should, and finds the values that `serde_json` does.
fn check_scan(route: Route, ParsedBody { value, repeats, .. }: &ParsedBody, scan: Result<&ScannedRequest, &String>) {
    let (model, stream) = (&value["model"], &value["stream"]);
    let is_acceptable = (model.is_null() || model.as_str().is_some_and(|name| name.len() <= MAX_MODEL_BYTES))
        && (!route.is_parsed() || value.is_object() && (stream.is_null() || stream.is_boolean()));
    let scan = match scan {
        Ok(scan) => scan,
        Err(error) => {
            let is_repeat = repeats.iter().any(|(_, name)| error.starts_with(&format!("`{name}` appears more")));
            return assert!(is_repeat || !is_acceptable, "{error}");
        }
    };
    assert!(is_acceptable);
    assert!(!repeats.iter().any(|(depth, name)| *depth == 0 && ["model", "stream", "max_tokens"].contains(&&**name)));
    assert_eq!(scan.model.as_ref().map(|model| &*model.name), model.as_str());
    if !route.is_parsed() {
        return;
    }
    assert_eq!(scan.stream, stream == true);
    assert_eq!(scan.temperature, value["temperature"].as_f64());
    assert_eq!(scan.prompt_cache_key.as_deref(), value["prompt_cache_key"].as_str());

    let count = |name: &str| {
        let number = value[name].as_f64().or_else(|| value[name].as_str()?.trim().parse().ok())?;
        (number >= 0.0).then(|| number.round().min(u32::MAX.into()))
    };
    let max_tokens = match route {
        Route::Chat => count("max_completion_tokens").or(count("max_tokens")),
        Route::Responses => count("max_output_tokens"),
        _ => count("max_tokens"),
    };
    if value.get("n_predict").is_some() || value.get("n_cmpl").is_some() {
        return;
    }
    assert_eq!(scan.max_tokens.map(f64::from), max_tokens);
    if route != Route::Completions {
        assert_eq!(Some(f64::from(scan.choices)), count("n").or(Some(1.0)));
    }
}

/// Applied together, the edits change their own members and nothing else.
fn check_edits(route: Route, body: &[u8], scan: &ScannedRequest, mut expected: Value) {
    const NAME: &str = "a \"new\" name";
    let rename = scan.model.as_ref().map(|model| model.renamed(NAME));
    if rename.is_some() {
        expected["model"] = NAME.into();
    }
    if route.is_parsed() {
        expected["cache_salt"] = "salt".into();
    }
    let options = &expected["stream_options"];
    let may_ask = options.is_null()
        || options.is_object() && matches!(options["include_usage"], Value::Null | Value::Bool(false));
    if scan.stream && may_ask && matches!(route, Route::Chat | Route::Completions) {
        expected["stream_options"]["include_usage"] = true.into();
    }
    if let Some(members) = expected.as_object_mut() {
        members.retain(|name, _| engine::control_member(route, name) != Some(ControlAction::Remove));
        // A body of nothing but controls is no request.
        if !scan.control_removals.is_empty() && members.len() == 1 {
            return;
        }
    }
    let usage = scan.stream_options.as_ref().and_then(|options| options.edit(body, UsageRequest::Final));
    let edited = apply_edits(
        body,
        [rename, scan.salt.as_ref().map(|salt| salt.replaced("salt")), usage]
            .into_iter()
            .chain(scan.control_removals.iter().cloned().map(Some)),
    );
    assert_eq!(serde_json::from_slice(strip_bom(&edited)).ok(), Some(expected));
    assert_eq!(request::scan(route, "application/json", &edited).err(), None);
}

/// Spacing and escapes make no difference to the digest.
fn check_digest(route: Route, body: &[u8], document: &ParsedBody) {
    if route == Route::Chat && document.repeats.is_empty() && !document.has_noncanonical_numbers {
        let reserialized = document.value.to_string();
        assert_eq!(canonical::digest(route, body, None), canonical::digest(route, reserialized.as_bytes(), None));
    }
}

/// What is derived from an accepted body (the caches' keys, a warm-up request, a continuation) is valid.
fn check_derived(route: Route, body: &[u8], scan: &ScannedRequest) {
    let question = question::find(route, body);
    if let Some(question) = question {
        assert_json(&body[question.range()]);
    }
    canonical::digest(route, body, question.map(|question| question.range().start));

    conversation::first_message_hash(body);
    let bootstrap = handoff::Bootstrap { host: "prefill".to_owned(), port: 8998, rank: Some(1), room: 7 };
    let (prefill, decode) = handoff::sglang_legs(route, body, &bootstrap).unzip();
    let transfer = handoff::transfer_params(body).and_then(|params| handoff::nixl_decode(body, &params));
    for leg in [prefill, decode, handoff::nixl_prefill(route, body), transfer].iter().flatten() {
        assert_json(leg);
    }

    let prompt_bytes = scan.prefix.bytes();
    for request_body in
        [prompt_bytes / 2, prompt_bytes].into_iter().filter_map(|bytes| warmup::prefix_request(route, body, bytes))
    {
        assert_json(&request_body);
    }
    for engine in [Engine::Vllm, Engine::LlamaCpp] {
        if continuation::is_supported(engine, route)
            && let Some(Continuation::Body(rest)) = continuation::build(route, engine, body, r#"so \"far\""#, 3)
        {
            assert_json(&rest);
        }
    }
}

/// Reads the input as a form whose boundary is `b`, and as one whose first line is its content type.
fn check_form(body: &[u8]) {
    let model = |body: &[u8]| request::scan(Route::Relayed, "multipart/form-data; boundary=b", body).ok()?.model;
    if let Some(found) = model(body) {
        assert_eq!(
            model(&apply_edits(body, [Some(found.renamed("new"))])).map(|model| model.name).as_deref(),
            Some("new")
        );
    }
    let (content_type, rest) = body.split_at(memchr::memchr(b'\n', body).unwrap_or(0));
    if let Ok(Some(field)) = multipart::field(&String::from_utf8_lossy(content_type), rest, "model") {
        assert!(rest[field].len() < rest.len());
    }
}

fn apply_edits(body: &[u8], edits: impl IntoIterator<Item = Option<Edit>>) -> Vec<u8> {
    EditedBody::new(&Bytes::copy_from_slice(body), edits.into_iter().flatten()).into_vec()
}
