//! Exchanges with real vLLM and SGLang, from `tests/gateway/captures`.

use super::{Script, Value};

/// A file has the request in lines that begin with `> `, and then the status, the headers and the body.
pub struct Captured {
    pub method: String,
    pub path: String,
    pub request: Value,
    pub status: u16,
    pub content_type: String,
    pub body: String,
}

impl Captured {
    /// `name` is as in `vllm/chat-stream`.
    pub fn load(name: &str) -> Self {
        let text =
            std::fs::read_to_string(format!("{}/tests/gateway/captures/{name}.http", env!("CARGO_MANIFEST_DIR")))
                .unwrap();
        let (request, response) = text.split_once("\nHTTP ").unwrap();
        let (head, body) = response.split_once("\n\n").unwrap();
        let mut request = request.lines().filter_map(|line| line.strip_prefix("> "));
        let (method, path) = request.next().unwrap().split_once(' ').unwrap();
        Self {
            method: method.to_owned(),
            path: path.to_owned(),
            request: request.next().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default(),
            status: head[..3].parse().unwrap(),
            content_type: head.lines().find_map(|line| line.strip_prefix("content-type: ")).unwrap().to_owned(),
            body: body.to_owned(),
        }
    }

    /// Each event of a stream, with its blank line.
    pub fn frames(&self) -> Vec<String> {
        self.body.split_inclusive("\n\n").filter(|frame| frame.contains("data:")).map(str::to_owned).collect()
    }

    /// The response, with a pause after each event.
    pub fn script(&self) -> Script {
        let head = Script::bare(self.status).header("content-type", &self.content_type);
        if self.content_type.starts_with("text/event-stream") {
            head.paced(self.frames())
        } else {
            head.send(self.body.clone())
        }
    }
}

impl Script {
    /// Sends each of `events` in a write of its own.
    pub fn paced(self, events: impl IntoIterator<Item = String>) -> Self {
        events.into_iter().fold(self, |script, event| script.send(event).sleep(super::ms(1)))
    }
}
