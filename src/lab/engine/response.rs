//! The simulated engine's response bodies and SSE events, in each route's API dialect.

use std::time::SystemTime;

use http::StatusCode;
use serde_json::{Value, json};

use super::{generation::EngineGeneration, request::EngineRequest};
use crate::{protocol::route::Route, runtime::hash::xxh3_64_with_seed};

const EMBEDDING_DIMENSIONS: u64 = 16;

/// Renders the response to one request.
pub struct ResponseRenderer {
    pub request: EngineRequest,
    id: String,
    created: u64,
    has_started: bool,
    /// The next `sequence_number` of a Responses stream.
    sequence: u64,
}

impl ResponseRenderer {
    pub fn new(request: EngineRequest, serial: u64) -> Self {
        let prefix = match request.route {
            Route::Responses => "resp_",
            Route::Messages => "msg_",
            Route::Completions => "cmpl-",
            _ => "chatcmpl-",
        };
        let id = format!("{prefix}simulated-{:08x}-{serial}", fastrand::u32(..));
        Self {
            request,
            id,
            created: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            has_started: false,
            sequence: 0,
        }
    }

    /// The body of a response that is not streamed.
    pub fn full_body(&self, generation: &EngineGeneration) -> Value {
        let text = generation.output();
        let mut reply = match self.request.route {
            Route::Embeddings => {
                let vectors =
                    self.request.inputs.iter().enumerate().map(
                        |(index, input)| json!({"object": "embedding", "index": index, "embedding": embed(input)}),
                    );
                json!({"object": "list", "model": self.request.model, "data": vectors.collect::<Vec<_>>()})
            }
            Route::Responses => {
                let item = self.item(self.response_status(), &json!([output_text(text)]));
                self.response(self.response_status(), &json!([item]))
            }
            Route::Messages => self.message(&json!([{"type": "text", "text": text}]), Some(self.stop_reason())),
            Route::Completions => {
                self.completion("text_completion", &json!({"text": text, "finish_reason": self.finish_reason()}))
            }
            _ => self.completion(
                "chat.completion",
                &json!({"message": {"role": "assistant", "content": text}, "finish_reason": self.finish_reason()}),
            ),
        };
        reply["usage"] = self.usage(generation);
        reply
    }

    /// The event for one token, preceded by the opening events if it is the first.
    pub fn token_events(&mut self, word: &str, generation: &EngineGeneration) -> String {
        let opening = self.opening_events(generation);
        let event = match self.request.route {
            Route::Responses => self.part_event("output_text.delta", json!({"delta": word, "logprobs": []})),
            Route::Messages => named_event(
                &json!({"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": word}}),
            ),
            _ => self.chunk_event(&json!({"content": word}), None, generation),
        };
        opening + &event
    }

    /// The events that end a successful stream.
    pub fn closing_events(&mut self, generation: &EngineGeneration) -> String {
        let mut events = self.opening_events(generation);
        match self.request.route {
            Route::Responses => {
                let (response, text) = (self.full_body(generation), generation.output());
                events.extend([
                    self.part_event("output_text.done", json!({"text": text, "logprobs": []})),
                    self.part_event("content_part.done", json!({"part": output_text(text)})),
                    self.response_event("output_item.done", json!({"output_index": 0, "item": response["output"][0]})),
                    self.response_event(self.response_status(), json!({"response": response})),
                ]);
            }
            Route::Messages => events.extend([
                named_event(&json!({"type": "content_block_stop", "index": 0})),
                named_event(&json!({"type": "message_delta", "delta": {"stop_reason": self.stop_reason()}, "usage": self.usage(generation)})),
                named_event(&json!({"type": "message_stop"})),
            ]),
            _ => {
                events += &self.chunk_event(&json!({"content": ""}), Some(self.finish_reason()), generation);
                if self.request.include_usage {
                    let mut last = self.chunk(&Value::Null, None);
                    (last["choices"], last["usage"]) = (json!([]), self.usage(generation));
                    events += &data_event(&last);
                }
                events += "data: [DONE]\n\n";
            }
        }
        events
    }

    /// The events that end a stream with a server error.
    pub fn error_events(&self) -> String {
        let mut error = error(StatusCode::INTERNAL_SERVER_ERROR, "a scripted fault");
        if matches!(self.request.route, Route::Responses | Route::Messages) {
            error["type"] = "error".into();
            return named_event(&error);
        }
        data_event(&error) + "data: [DONE]\n\n"
    }

    /// The events that open a stream. Empty after the first call.
    fn opening_events(&mut self, generation: &EngineGeneration) -> String {
        match self.request.route {
            _ if std::mem::replace(&mut self.has_started, true) => String::new(),
            Route::Responses => {
                let response = json!({"response": self.response("in_progress", &json!([]))});
                let item = json!({"output_index": 0, "item": self.item("in_progress", &json!([]))});
                [
                    self.response_event("created", response.clone()),
                    self.response_event("in_progress", response),
                    self.response_event("output_item.added", item),
                    self.part_event("content_part.added", json!({"part": output_text("")})),
                ]
                .concat()
            }
            Route::Messages => {
                let mut message = self.message(&json!([]), None);
                message["usage"] = self.usage(generation);
                named_event(&json!({"type": "message_start", "message": message}))
                    + &named_event(
                        &json!({"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}),
                    )
            }
            Route::Chat => data_event(&self.chunk(&json!({"role": "assistant", "content": ""}), None)),
            _ => String::new(),
        }
    }

    /// A numbered event of a Responses stream.
    fn response_event(&mut self, name: &str, mut event: Value) -> String {
        (event["type"], event["sequence_number"]) = (format!("response.{name}").into(), self.sequence.into());
        self.sequence += 1;
        named_event(&event)
    }

    /// An event about the one content part of a response.
    fn part_event(&mut self, name: &str, mut event: Value) -> String {
        (event["item_id"], event["output_index"], event["content_index"]) =
            (self.id.as_str().into(), 0.into(), 0.into());
        self.response_event(name, event)
    }

    fn chunk_event(&self, delta: &Value, finish_reason: Option<&str>, generation: &EngineGeneration) -> String {
        let mut chunk = self.chunk(delta, finish_reason);
        if self.request.include_usage && self.request.continuous_usage {
            chunk["usage"] = self.usage(generation);
        }
        data_event(&chunk)
    }

    fn chunk(&self, delta: &Value, finish_reason: Option<&str>) -> Value {
        if self.request.route == Route::Completions {
            return self
                .completion("text_completion", &json!({"text": delta["content"], "finish_reason": finish_reason}));
        }
        self.completion("chat.completion.chunk", &json!({"delta": delta, "finish_reason": finish_reason}))
    }

    fn completion(&self, object: &str, choice: &Value) -> Value {
        let choices = (0..self.request.choices).map(|index| {
            let mut choice = choice.clone();
            (choice["index"], choice["logprobs"]) = (index.into(), Value::Null);
            choice
        });
        let choices: Vec<Value> = choices.collect();
        json!({"id": self.id, "object": object, "created": self.created, "model": self.request.model, "system_fingerprint": "simulated", "choices": choices})
    }

    fn response(&self, status: &str, output: &Value) -> Value {
        let details = (status == "incomplete").then(|| json!({"reason": "max_output_tokens"}));
        json!({"id": self.id, "object": "response", "created_at": self.created, "model": self.request.model, "status": status, "incomplete_details": details, "output": output})
    }

    fn item(&self, status: &str, content: &Value) -> Value {
        json!({"id": self.id, "type": "message", "role": "assistant", "status": status, "content": content})
    }

    fn message(&self, content: &Value, stop_reason: Option<&str>) -> Value {
        json!({"id": self.id, "type": "message", "role": "assistant", "model": self.request.model, "content": content, "stop_reason": stop_reason})
    }

    fn usage(&self, generation: &EngineGeneration) -> Value {
        let (input, cached) = (generation.prompt_tokens(), generation.cached_tokens);
        let output = generation.produced() as usize * self.request.choices as usize;
        let (total, details) = (input + output, json!({"cached_tokens": cached}));
        match self.request.route {
            Route::Responses => {
                json!({"input_tokens": input, "output_tokens": output, "total_tokens": total, "input_tokens_details": details})
            }
            Route::Messages => {
                json!({"input_tokens": input - cached, "cache_read_input_tokens": cached, "output_tokens": output})
            }
            _ => {
                json!({"prompt_tokens": input, "completion_tokens": output, "total_tokens": total, "prompt_tokens_details": details})
            }
        }
    }

    fn finish_reason(&self) -> &'static str {
        if self.request.is_length_limited { "length" } else { "stop" }
    }

    fn response_status(&self) -> &'static str {
        if self.request.is_length_limited { "incomplete" } else { "completed" }
    }

    fn stop_reason(&self) -> &'static str {
        if self.request.is_length_limited { "max_tokens" } else { "end_turn" }
    }
}

/// An error body in vLLM's format.
pub fn error(status: StatusCode, message: &str) -> Value {
    let kind = status.canonical_reason().unwrap_or_default().replace(' ', "");
    json!({"error": {"message": message, "type": kind, "param": null, "code": status.as_u16()}})
}

fn output_text(text: &str) -> Value {
    json!({"type": "output_text", "text": text, "annotations": []})
}

/// A deterministic unit vector hashed from the text. It carries no meaning.
fn embed(text: &[u8]) -> Vec<f64> {
    let vector: Vec<f64> =
        (0..EMBEDDING_DIMENSIONS).map(|axis| xxh3_64_with_seed(text, axis) as f64 / u64::MAX as f64 - 0.5).collect();
    let length = vector.iter().map(|x| x * x).sum::<f64>().sqrt();
    vector.iter().map(|x| x / length).collect()
}

fn data_event(event: &Value) -> String {
    format!("data: {event}\n\n")
}

/// An SSE event whose name is its `type` member.
fn named_event(event: &Value) -> String {
    format!("event: {}\n{}", event["type"].as_str().unwrap_or_default(), data_event(event))
}
