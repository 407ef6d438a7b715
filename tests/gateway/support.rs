//! Gateways, engines and callers for the tests.

mod authority;
mod caller;
mod captured;
mod chaos;
mod gate;
mod issuer;
mod jobs;
mod load;
mod mock;
mod pipes;
mod process;
mod split;

pub use std::time::Duration;

pub use http::StatusCode;
pub use serde_json::{Value, json};
pub use tokio::time::{Instant, sleep};

pub use self::{
    authority::*, caller::*, captured::*, chaos::*, gate::*, issuer::*, jobs::*, load::*, mock::*, pipes::*,
    process::*, split::*,
};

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

/// About this many tokens, which begin as no other topic's do.
pub fn text(topic: impl std::fmt::Display, tokens: usize) -> String {
    format!("{topic:8}{}", "word".repeat(tokens - 2))
}

/// A chat with a short answer. Its first message is the system's, and then the user and the assistant take turns.
pub fn talk(messages: &[String]) -> Value {
    let roles = std::iter::once("system").chain(["user", "assistant"].into_iter().cycle());
    let messages: Vec<_> = roles.zip(messages).map(|(role, text)| json!({"role": role, "content": text})).collect();
    json!({"model": "m", "messages": messages, "max_tokens": 2})
}

/// How often each backend is named.
pub fn tally(backends: impl IntoIterator<Item = impl Into<String>>) -> std::collections::BTreeMap<String, usize> {
    backends.into_iter().fold(std::collections::BTreeMap::new(), |mut counts, backend| {
        *counts.entry(backend.into()).or_default() += 1;
        counts
    })
}

/// A chat that may be cached.
pub fn cold(question: &str) -> Value {
    with(chat(question), "temperature", 0)
}

pub fn streamed(question: &str) -> Value {
    with(chat(question), "stream", true)
}

pub fn with(mut body: Value, name: &str, value: impl Into<Value>) -> Value {
    body[name] = value.into();
    body
}

/// A whole answer with this usage.
pub fn using(input: u64, cached: u64, output: u64) -> Script {
    let usage = json!({"prompt_tokens": input, "completion_tokens": output, "prompt_tokens_details": {"cached_tokens": cached}});
    Script::json(
        200,
        json!({"choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}], "usage": usage}).to_string(),
    )
}

/// Why a policy is rejected.
#[track_caller]
pub fn mistake(policy: &str) -> String {
    policy.parse::<sluicegate::Policy>().expect_err(policy).to_string()
}

pub fn set_time(time: &str) {
    sluicegate::testing::set_wall_clock(time.parse().unwrap());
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
