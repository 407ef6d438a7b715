//! Reads and replaces the `model` query parameter, which is how a WebSocket request names its model.

use http::Uri;

use super::request::MAX_MODEL_BYTES;

/// The `model` parameter. It is an error, with a message for the caller, if it is repeated or too long.
pub fn model(uri: &Uri) -> Result<Option<String>, String> {
    let mut named =
        form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).filter(|(name, _)| name == "model");
    match (named.next(), named.next()) {
        (None, _) => Ok(None),
        (Some((_, model)), None) if model.len() <= MAX_MODEL_BYTES => Ok(Some(model.into_owned())),
        _ => Err(format!("the query may have one `model`, of at most {MAX_MODEL_BYTES} bytes")),
    }
}

/// The path and query of `uri`, with `model` set.
pub fn with_model(uri: &Uri, model: &str) -> Option<Uri> {
    let others = form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).filter(|(name, _)| name != "model");
    let query =
        form_urlencoded::Serializer::new(String::new()).append_pair("model", model).extend_pairs(others).finish();
    format!("{}?{query}", uri.path()).parse().ok()
}
