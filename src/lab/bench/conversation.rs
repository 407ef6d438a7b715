//! One synthetic agent conversation: a prompt that grows by an answer and a tool result at each turn.

use serde_json::{Value, json};

use super::prompts::random_text;

/// The sizes of a conversation's parts, in approximate tokens.
#[derive(Debug, Clone, Copy)]
pub struct ConversationShape {
    /// The system prompt, which all conversations share.
    pub system_tokens: u32,
    /// The first user message, which is each conversation's own.
    pub context_tokens: u32,
    /// The tool result that follows each answer.
    pub tool_tokens: u32,
    pub turns: u32,
}

impl ConversationShape {
    pub fn first_prompt_tokens(self) -> u32 {
        self.system_tokens + self.context_tokens
    }

    /// The length of the last turn's prompt, if every answer has `output_tokens`.
    pub fn last_prompt_tokens(self, output_tokens: u32) -> u64 {
        u64::from(self.first_prompt_tokens()) + u64::from(self.turns - 1) * u64::from(output_tokens + self.tool_tokens)
    }
}

/// A conversation's messages so far.
pub(super) struct Conversation {
    pub messages: Vec<Value>,
    tool_tokens: u32,
    random: fastrand::Rng,
}

impl Conversation {
    /// `random` generates the conversation's own text. An empty `system_prompt` is left out.
    pub fn new(shape: ConversationShape, system_prompt: &str, mut random: fastrand::Rng) -> Self {
        let system = (!system_prompt.is_empty()).then(|| message("system", system_prompt));
        let context = message("user", &random_text(shape.context_tokens, &mut random));
        Self { messages: system.into_iter().chain([context]).collect(), tool_tokens: shape.tool_tokens, random }
    }

    /// Appends the model's answer and a tool result. The result is a user message, since a `tool` message needs a tool
    /// call before it and a template that can render both.
    pub fn advance(&mut self, answer: &str) {
        let tool_result = random_text(self.tool_tokens, &mut self.random);
        self.messages.extend([message("assistant", answer), message("user", &tool_result)]);
    }
}

fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// Collects an answer's text from the events of its stream.
#[derive(Default)]
pub(super) struct StreamedAnswer {
    content: String,
    reasoning: String,
}

impl StreamedAnswer {
    /// Text beyond this is dropped, so that an endpoint which ignores `max_tokens` cannot exhaust memory.
    const MAX_BYTES: usize = 16 << 20;

    pub fn push_event(&mut self, data: &[u8]) {
        if self.content.len() + self.reasoning.len() >= Self::MAX_BYTES {
            return;
        }
        let event: Value = serde_json::from_slice(data).unwrap_or_default();
        let text = |name: &str| event["choices"][0]["delta"][name].as_str();
        self.content.extend(text("content"));
        self.reasoning.extend(text("reasoning_content").or_else(|| text("reasoning")));
    }

    /// The content. An answer that `max_tokens` cut off during its reasoning has none, and endpoints reject an empty
    /// message, so the reasoning stands in for it.
    pub fn text(&self) -> &str {
        [&self.content, &self.reasoning].into_iter().find(|text| !text.is_empty()).map_or("OK", String::as_str)
    }
}
