//! Requests to an engine's tokenizer, which count a partial answer where its stream had no running count.

use serde_json::{Value, json};

use super::engine::TokenizerApi;

pub const PATH: &str = "/tokenize";

/// The request that counts `text` alone.
pub fn text_request(api: TokenizerApi, model: Option<&str>, text: &str) -> Value {
    match api {
        TokenizerApi::Vllm => with_model(json!({"prompt": text, "add_special_tokens": false}), model),
        TokenizerApi::LlamaCpp => with_model(json!({"content": text}), model),
    }
}

/// The requests that count a short chat without and with `text` as its partial answer. If the chat template leaves the
/// answer open, as a continuation needs, they differ by the tokens of `text` alone.
pub fn template_requests(model: Option<&str>, text: &str) -> [Value; 2] {
    let (question, answer) = (json!({"role": "user", "content": "Hi"}), json!({"role": "assistant", "content": text}));
    let continued =
        json!({"messages": [question, answer], "continue_final_message": true, "add_generation_prompt": false});
    [json!({"messages": [question]}), continued].map(|request| with_model(request, model))
}

/// The number of tokens in a tokenizer's reply.
pub fn count(reply: &[u8]) -> Option<u64> {
    let reply: Value = serde_json::from_slice(reply).ok()?;
    reply["count"].as_u64().or_else(|| Some(reply["tokens"].as_array()?.len() as u64))
}

fn with_model(mut request: Value, model: Option<&str>) -> Value {
    if let Some(model) = model {
        request["model"] = model.into();
    }
    request
}
