//! Request parsing for the simulated engine, including a minimal chat template.

use serde_json::Value;

use super::{config::EngineConfig, transfer::TransferLeg};
use crate::{
    protocol::route::Route,
    runtime::hash::{xxh3_64, xxh3_64_with_seed},
};

/// The simulated tokenizer: every token is this many bytes.
pub const TOKEN_BYTES: usize = 4;
const MAX_OUTPUT_TOKENS: u32 = 1 << 20;
const MAX_CHOICES: u32 = 128;
const MAX_EMBEDDING_INPUTS: usize = 4096;

/// A validated generation or embedding request.
#[expect(clippy::struct_excessive_bools, reason = "independent members of a request")]
pub struct EngineRequest {
    pub route: Route,
    pub model: String,
    /// The prompt, after the chat template is applied.
    pub prompt: Vec<u8>,
    /// The hash of the request's `cache_salt`, or 0.
    pub salt: u64,
    /// The texts to embed.
    pub inputs: Vec<Vec<u8>>,
    pub output_tokens: u32,
    /// Whether the request set a token limit, so that the finish reason is `length`.
    pub is_length_limited: bool,
    pub choices: u32,
    pub stream: bool,
    pub include_usage: bool,
    /// Whether every event has a running count.
    pub continuous_usage: bool,
    pub leg: Option<TransferLeg>,
}

impl EngineRequest {
    pub fn parse(route: Route, body: &[u8], config: &EngineConfig) -> Result<Self, String> {
        let body: Value = serde_json::from_slice(body).map_err(|error| format!("the body is not JSON: {error}"))?;
        let count = |name: &str, max: u32| match &body[name] {
            Value::Null => Ok(None),
            value => value
                .as_u64()
                .and_then(|n| u32::try_from(n).ok())
                .filter(|n| (1..=max).contains(n))
                .map(Some)
                .ok_or(format!("{name} must be from 1 to {max}")),
        };
        let required = |name: &str| {
            Some(&body[name]).filter(|value| value.is_string() || value.is_array()).ok_or(format!("{name} is required"))
        };
        let stream = body["stream"] == true && route != Route::Embeddings;
        if !stream && !body["stream_options"].is_null() {
            return Err("stream_options needs stream to be true".to_owned());
        }

        let mut inputs = Vec::new();
        let (prompt, continued) = match route {
            Route::Completions => (text(required("prompt")?), 0),
            Route::Embeddings => {
                inputs = match required("input")? {
                    Value::Array(many) if many.len() > MAX_EMBEDDING_INPUTS && !many[0].is_number() => {
                        return Err(format!("at most {MAX_EMBEDDING_INPUTS} inputs"));
                    }
                    Value::Array(many) if many.first().is_some_and(|first| !first.is_number()) => {
                        many.iter().map(text).collect()
                    }
                    one => vec![text(one)],
                };
                (inputs.concat(), 0)
            }
            Route::Responses => {
                let last = body["input"].as_array().and_then(|items| items.last());
                render_chat(&body, required("input")?, last.is_some_and(|item| item["status"] == "in_progress"))
            }
            Route::Messages => render_chat(&body, required("messages")?, true),
            _ => {
                let continues = body["continue_final_message"] == true;
                if continues && body["add_generation_prompt"] != false {
                    return Err("continue_final_message needs add_generation_prompt to be false".to_owned());
                }
                render_chat(&body, required("messages")?, continues)
            }
        };
        let limit = count("max_completion_tokens", MAX_OUTPUT_TOKENS)?
            .or(count("max_tokens", MAX_OUTPUT_TOKENS)?)
            .or(count("max_output_tokens", MAX_OUTPUT_TOKENS)?);
        let default_length =
            config.output_tokens.0.saturating_sub(u32::try_from(continued / TOKEN_BYTES).unwrap_or(u32::MAX));
        let leg = TransferLeg::parse(config.kv_transfer.filter(|_| route.generates()), &body)?;
        // SGLang's prefill engine stops at one token by itself. vLLM's has to be asked to.
        let limit = if matches!(leg, Some(TransferLeg::SglangPrefill { .. })) { Some(1) } else { limit };
        Ok(Self {
            route,
            model: body["model"].as_str().unwrap_or(&config.model).to_owned(),
            prompt,
            salt: body["cache_salt"].as_str().map_or(0, |salt| xxh3_64(salt.as_bytes())),
            inputs,
            output_tokens: if route == Route::Embeddings { 0 } else { limit.unwrap_or(default_length) },
            is_length_limited: limit.is_some(),
            choices: count("n", MAX_CHOICES)?.unwrap_or(1),
            stream,
            include_usage: body["stream_options"]["include_usage"] == true,
            continuous_usage: body["stream_options"]["continuous_usage_stats"] == true,
            leg,
        })
    }

    /// What two engines' KV caches of this prompt have in common.
    pub fn prompt_hash(&self) -> u64 {
        xxh3_64_with_seed(&self.prompt, self.salt)
    }
}

/// The number of tokens that `POST /tokenize` counts in a prompt or a chat.
pub fn count_tokens(body: &Value) -> usize {
    let prompt = match body.get("messages") {
        Some(messages) => render_chat(body, messages, body["continue_final_message"] == true).0,
        None => text(&body["prompt"]),
    };
    prompt.len().div_ceil(TOKEN_BYTES)
}

/// Applies the chat template. Returns the prompt, and the length in bytes of the final assistant message if that is
/// being continued.
fn render_chat(body: &Value, messages: &Value, continues: bool) -> (Vec<u8>, usize) {
    let tools = body.get("tools").map(Value::to_string).unwrap_or_default();
    let mut prompt = [tools.into_bytes(), text(&body["system"]), text(&body["instructions"])].concat();
    let mut last = ("", 0);
    for message in messages.as_array().map_or(std::slice::from_ref(messages), Vec::as_slice) {
        let (role, content) =
            (message["role"].as_str().unwrap_or("user"), text(message.get("content").unwrap_or(message)));
        prompt.extend(format!("\n<{role}>").bytes());
        prompt.extend(&content);
        last = (role, content.len());
    }
    match last {
        ("assistant", length) if continues => (prompt, length),
        _ => ([&prompt, &b"\n<assistant>"[..]].concat(), 0),
    }
}

/// Flattens a string, an array of content parts or an array of token ids to bytes. An id becomes `TOKEN_BYTES` bytes.
fn text(value: &Value) -> Vec<u8> {
    match value {
        Value::String(text) => text.clone().into_bytes(),
        Value::Number(id) => id.as_u64().unwrap_or_default().to_le_bytes()[..TOKEN_BYTES].to_vec(),
        Value::Array(parts) => parts.iter().flat_map(text).collect(),
        Value::Object(part) => part.get("text").map(text).unwrap_or_default(),
        Value::Null | Value::Bool(_) => Vec::new(),
    }
}
