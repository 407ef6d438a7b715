//! Error envelopes: each dialect's JSON for an error, in the shape that makes the official SDKs raise an exception.

use bytes::Bytes;
use http::StatusCode;
use serde_json::{Value, json};

use super::route::Dialect;

/// An error as a caller sees it.
#[derive(Clone, Copy)]
pub struct ErrorEnvelope<'a> {
    pub dialect: Dialect,
    pub status: StatusCode,
    pub code: &'a str,
    pub message: &'a str,
}

impl ErrorEnvelope<'_> {
    /// The error as the body of a reply.
    pub fn body(self) -> Bytes {
        self.json().to_string().into()
    }

    /// The error as a stream's last event. Without one, the SDKs treat a stream that stops early as a success.
    pub fn event(self) -> Bytes {
        let mut data = self.json();
        if self.dialect == Dialect::Responses {
            // The dialect's own error event is flat, but the SDKs raise only on a nested `error` member. Send both.
            data["type"] = "error".into();
            data["code"] = self.code.into();
            data["message"] = self.message.into();
        }
        let name = if self.dialect == Dialect::OpenAi { "" } else { "event: error\n" };
        format!("{name}data: {data}\n\n").into()
    }

    fn json(self) -> Value {
        let anthropic = self.dialect == Dialect::Anthropic;
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 if anthropic => "not_found_error",
            413 if anthropic => "request_too_large",
            429 => "rate_limit_error",
            ..500 => "invalid_request_error",
            503 if anthropic => "overloaded_error",
            _ if anthropic => "api_error",
            _ => "server_error",
        };
        let Self { code, message, .. } = self;
        if anthropic {
            json!({"type": "error", "error": {"type": kind, "code": code, "message": message}})
        } else {
            json!({"error": {"message": message, "type": kind, "param": null, "code": code}})
        }
    }
}

/// Ends a Responses stream with the failure that `event` reports, in the two events that its clients need between them.
/// The official SDKs raise at `error`, and Codex shows a cause only from `response.failed`. Both are numbered from `sequence`.
pub fn response_failure(event: &Value, response_id: &str, sequence: u64) -> Bytes {
    let cause =
        [&event["response"]["error"], &event["error"], event].into_iter().find(|it| it.is_object()).unwrap_or(event);
    let text = |name: &str, default: &'static str| cause[name].as_str().unwrap_or(default);
    let (code, message) = (text("code", "server_error"), text("message", "the engine failed"));
    let error = json!({"message": message, "type": text("type", "server_error"), "param": null, "code": code});
    let first = json!({"type": "error", "sequence_number": sequence, "code": code, "message": message, "param": null, "error": error});

    let blank =
        || json!({"object": "response", "created_at": 0, "output": [], "incomplete_details": null, "usage": null});
    let mut response = Some(&event["response"]).filter(|it| it.is_object()).cloned().unwrap_or_else(blank);
    (response["id"], response["status"]) = (response_id.into(), "failed".into());
    response["error"] = json!({"code": code, "message": message});
    let second =
        json!({"type": "response.failed", "sequence_number": sequence.saturating_add(1), "response": response});
    format!("event: error\ndata: {first}\n\nevent: response.failed\ndata: {second}\n\n").into()
}

/// Extracts the message from an engine's error body, whether that is nested or flat.
pub fn error_message(data: &[u8]) -> Option<String> {
    let error: Value = serde_json::from_slice(data).ok()?;
    let pointers = ["/error/message", "/error", "/message", "/response/error/message"];
    pointers.iter().find_map(|pointer| error.pointer(pointer)?.as_str()).map(str::to_owned)
}

/// The error in a `response.failed` event, as the body of a reply.
pub fn failed_response_error(event: &[u8]) -> Option<Bytes> {
    let event: Value = serde_json::from_slice(event).ok()?;
    Some(json!({"error": event.pointer("/response/error").filter(|error| error.is_object())?}).to_string().into())
}

/// Extracts `error.code` from an error body, if it is a string.
pub fn error_code(data: &[u8]) -> Option<String> {
    Some(serde_json::from_slice::<Value>(data).ok()?.pointer("/error/code")?.as_str()?.to_owned())
}
