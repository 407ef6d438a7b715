//! Gateways, engines and callers for the tests.

mod caller;
mod gate;
mod load;
mod mock;
mod pipes;
mod process;

pub use std::time::Duration;

pub use http::StatusCode;
pub use serde_json::{Value, json};
pub use tokio::time::{Instant, sleep};

pub use self::{caller::*, gate::*, load::*, mock::*, pipes::*, process::*};

pub const CHAT: &str = "/v1/chat/completions";
pub const DONE: &str = "data: [DONE]\n\n";
pub const ROLE: &str = "data: {\"choices\":[{\"index\":0,\"delta\":{\"role\":\"assistant\"}}]}\n\n";
pub const STOP: &str = "data: {\"choices\":[{\"index\":0,\"delta\":{},\"finish_reason\":\"stop\"}]}\n\n";
pub const USAGE: &str = "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":7,\"completion_tokens\":3}}\n\n";

pub fn delta(text: &str) -> String {
    format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": {"content": text}}]}))
}

pub fn chat(question: &str) -> Value {
    json!({"model": "m", "messages": [{"role": "user", "content": question}]})
}

pub fn streamed(question: &str) -> Value {
    with(chat(question), "stream", true)
}

pub fn with(mut body: Value, name: &str, value: impl Into<Value>) -> Value {
    body[name] = value.into();
    body
}

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn capture(name: &str) -> String {
    std::fs::read_to_string(format!("{}/tests/gateway/captures/llama-{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// Lets every task run until it has nothing to do.
pub async fn settle() {
    sleep(ms(1)).await;
}
