//! A stored stream serves a plain request and the reverse, if nothing is lost.

use crate::support::*;

const EXACT: &str = "cache: {exact: {}}";

fn stream(usage: bool) -> Value {
    with(with(cold("hi"), "stream", true), "stream_options", json!({"include_usage": usage}))
}

fn chunk(delta: &Value) -> String {
    format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": delta}]}))
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_replayed_byte_for_byte_with_or_without_its_usage() {
    for first in [false, true] {
        let (gate, mock) = under(EXACT, [Script::events().send(capture("chat.sse"))]).await;
        let original = gate.post(CHAT, &stream(first)).await;
        let [bare, full] = [gate.post(CHAT, &stream(false)).await, gate.post(CHAT, &stream(true)).await];
        assert_eq!((full.text(), full.header("x-accel-buffering")), (&*capture("chat.sse"), Some("no")));
        assert!(!bare.text().contains("usage") && original.body == if first { full.body } else { bare.body });

        let plain = gate.post(CHAT, &cold("hi")).await;
        assert_eq!((plain.content(), plain.json()["usage"]["total_tokens"].take()), (original.content(), json!(84)));
        assert_eq!((plain.json()["object"].take(), mock.calls()), (json!("chat.completion"), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn what_is_made_into_a_stream_folds_back_to_itself() {
    let call = json!({"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}});
    let message = json!({"role": "assistant", "content": "a", "reasoning_content": "r", "tool_calls": [call]});
    let choice = |index| json!({"index": index, "message": message, "logprobs": {"content": [{"logprob": -0.1}]}, "finish_reason": "tool_calls"});
    let usage = json!({"prompt_tokens": 1, "completion_tokens_details": {"reasoning_tokens": 1}});
    let blocks = json!([{"type": "thinking", "thinking": "t", "signature": "s"}, {"type": "tool_use", "id": "c", "name": "f", "input": {"k": 1}}]);
    let item = json!({"type": "message", "id": "m", "content": [{"type": "output_text", "text": "a"}]});
    for (path, whole) in [
        (CHAT, json!({"id": "1", "object": "chat.completion", "choices": [choice(0), choice(1)], "usage": usage})),
        (
            "/v1/completions",
            json!({"object": "text_completion", "choices": [{"index": 0, "text": "a", "finish_reason": "stop"}], "usage": usage}),
        ),
        (
            "/v1/messages",
            json!({"id": "1", "content": blocks, "stop_reason": "tool_use", "stop_sequence": null, "usage": {"output_tokens": 2}}),
        ),
        ("/v1/responses", json!({"id": "1", "status": "completed", "output": [item]})),
    ] {
        let (gate, _mock) = under(EXACT, [Script::json(200, whole.to_string())]).await;
        gate.post(path, &cold("hi")).await;
        let unfolded = gate.post(path, &stream(true)).await;
        let (gate, _mock) = under(EXACT, [Script::events().send(unfolded.body.clone())]).await;
        gate.post(path, &stream(true)).await;
        let folded = gate.post(path, &cold("hi")).await;
        assert_eq!((unfolded.cached(), folded.cached(), folded.json()), ("hit", "hit", whole));
    }
}

#[tokio::test(start_paused = true)]
async fn real_streams_of_the_other_routes_fold() {
    for (path, name, pointer) in [
        ("/v1/messages", "messages.sse", "/content/0/text"),
        ("/v1/responses", "responses.sse", "/output/0/content/0/text"),
    ] {
        let (gate, _mock) = under(EXACT, [Script::events().send(capture(name))]).await;
        gate.post(path, &with(cold("hi"), "stream", true)).await;
        assert_eq!(gate.post(path, &cold("hi")).await.json().pointer(pointer).unwrap(), "Hello! I'm here to help you");
    }
}

#[tokio::test(start_paused = true)]
async fn an_unknown_delta_is_replayed_and_never_converted() {
    let events =
        [chunk(&json!({"reasoning": "r", "invented": [1]})), delta("a"), STOP.into(), USAGE.into(), DONE.into()]
            .concat();
    let odd = r#"{"choices":[{"message":{"content":"a","audio":{"id":1}},"finish_reason":"stop"}],"usage":{}}"#;
    let (gate, mock) = under(EXACT, [Script::events().send(events.clone()), Script::json(200, odd)]).await;
    gate.post(CHAT, &stream(true)).await;
    assert_eq!(gate.post(CHAT, &cold("hi")).await.cached(), "fwd=miss");
    assert_eq!(
        (gate.post(CHAT, &stream(true)).await.text(), gate.post(CHAT, &cold("hi")).await.text()),
        (&*events, odd)
    );
    assert_eq!(mock.calls(), 2);
}
