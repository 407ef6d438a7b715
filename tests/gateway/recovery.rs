//! A resumed answer is exact, or it is an error that its client understands.

use crate::support::*;

const RESPONSES: &str = "/v1/responses";

/// A token's event with a running count, as vLLM and SGLang send it.
fn counted(text: &str, prompt: u64, output: u64) -> String {
    let usage = json!({"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output});
    format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": {"content": text}}], "usage": usage}))
}

fn ending(prompt: u64, output: u64) -> String {
    let usage = json!({"prompt_tokens": prompt, "total_tokens": prompt + output, "completion_tokens": output});
    format!("{STOP}data: {}\n\n{DONE}", json!({"choices": [], "usage": usage}))
}

#[tokio::test(start_paused = true)]
async fn counts_are_exact_when_events_hold_several_tokens() {
    for engine in ["vllm", "sglang"] {
        // The last event before the break has part of a character, and no text.
        let first = Script::events()
            .paced([counted("🦩", 41, 3), counted("🦩", 41, 6), counted("🦩", 41, 9), counted("", 41, 10)])
            .reset();
        let (gate, mock) =
            one(&format!("engine: {engine}"), [first, Script::events().paced([counted("🦩", 50, 3), ending(50, 4)])])
                .await;
        let request = with(with(streamed("hi"), "max_tokens", 20), "stream_options", json!({"include_usage": true}));
        let answer = gate.post(CHAT, &request).await;

        let mut events = answer.events();
        assert_eq!(
            events.pop().unwrap()["usage"],
            json!({"prompt_tokens": 41, "total_tokens": 54, "completion_tokens": 13})
        );
        assert!(
            answer.content() == "🦩".repeat(4) && events.iter().all(|event| event.get("usage").is_none()),
            "{}",
            answer.text()
        );
        assert_eq!((&mock.last().json()["max_tokens"], &gate.last_record()["output_tokens"]), (&json!(11), &json!(13)));
    }
}

#[tokio::test(start_paused = true)]
async fn the_running_count_is_shown_only_to_a_caller_that_asked_for_it() {
    for engine in ["vllm", "sglang"] {
        let real = Captured::load(&format!("{engine}/chat-stream-emoji"));
        let (gate, mock) = one(&format!("engine: {engine}"), [real.script()]).await;
        let mut expected = gate.post(CHAT, &real.request).await.events();
        assert!(expected[1]["usage"].is_object());

        expected.retain_mut(|event| {
            event.as_object_mut().unwrap().shift_remove("usage").is_none() || event["choices"] != json!([])
        });
        assert_eq!(gate.stream().await.events(), expected);
        assert_eq!(
            mock.last().json()["stream_options"],
            json!({"include_usage": true, "continuous_usage_stats": true})
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_continuation_is_checked_before_any_of_it_is_passed_on() {
    let reasoning = counted("x", 42, 1).replace("content", "reasoning_content");
    // A template that closes the turn, one that trims the text, and a parser that takes the rest for reasoning.
    for continuation in [counted("x", 47, 1), counted("x", 41, 1), reasoning] {
        let scripts = [
            Script::events().send(counted("a", 41, 1)).reset(),
            Script::events().paced([ROLE.to_owned(), continuation]).hang(),
        ];
        let (gate, mock) = one("engine: vllm", scripts).await;
        let answer = gate.stream().await;
        assert_eq!((answer.stream_error(), answer.events().len()), (json!("backend_failed"), 2), "{}", answer.text());
        gate.assert_idle().await;
        assert_eq!(mock.working(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_continuation_that_cannot_be_checked_first_is_never_a_success_if_it_was_wrong() {
    let rest = Script::events().paced([delta("a"), ending(47, 1)]);
    let (gate, _mock) = one("engine: vllm", [Script::events().send(counted("a", 41, 1)).reset(), rest]).await;
    assert_eq!(gate.stream().await.stream_error(), "backend_failed");

    // A response has no running count, and this engine no tokenizer.
    let real = Captured::load("vllm/responses-stream");
    let (gate, mock) = one("engine: vllm", [Script::events().paced(real.frames()[..6].to_vec()).reset()]).await;
    let last = gate.post(RESPONSES, &real.request).await.events().pop().unwrap();
    assert_eq!((&last["type"], mock.calls()), (&json!("response.failed"), 1));
}

#[tokio::test(start_paused = true)]
async fn a_continuation_has_the_prompt_and_the_limit_that_the_engine_had() {
    let continued = async |engine: &str, path: &str, body: Value| {
        let scripts = [
            Script::events().send(counted("a", 9, 1)).reset(),
            Script::events().send(counted("b", 10, 1) + &ending(10, 1)),
        ];
        let (gate, mock) = one(&format!("engine: {engine}"), scripts).await;
        let is_whole = gate.post(path, &with(body, "stream", true)).await.text().ends_with(DONE);
        assert_eq!(is_whole, mock.calls() == 2);
        is_whole.then(|| mock.last().json())
    };
    let message = |role: &str, content: &str| json!({"role": role, "content": content});
    let ends_with_assistant = json!({"messages": [message("assistant", "x")]});
    for (engine, role) in [("sglang", "user"), ("vllm", "assistant")] {
        let sent = continued(engine, CHAT, ends_with_assistant.clone()).await.unwrap();
        assert_eq!(sent["messages"], json!([message(role, "x"), message("assistant", "a")]));
    }
    assert_eq!(
        continued("vllm", "/v1/completions", json!({"prompt": "p", "max_tokens": null})).await.unwrap()["max_tokens"],
        15
    );
    for (name, value) in [
        ("input_ids", json!([1])),
        ("include_reasoning", json!(false)),
        ("stream_reasoning", json!(false)),
        ("frequency_penalty", json!(0.5)),
    ] {
        assert_eq!(continued("sglang", CHAT, with(chat("hi"), name, value)).await, None, "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_before_any_output_is_retried_unseen() {
    for name in ["vllm/responses-stream", "sglang/responses-stream", "vllm/messages-stream", "sglang/messages-stream"] {
        let real = Captured::load(name);
        let opening = real.frames().iter().take_while(|frame| !frame.contains("delta")).count();
        for cut in 1..=opening {
            let broken =
                Script::events().paced(real.frames()[..cut].iter().map(|frame| frame.replace("resp_", "lost_")));
            let (gate, _a, _b) = two("engine: openai", broken.reset(), real.script()).await;
            assert_eq!(gate.post(&real.path, &real.request).await.text(), real.frames().concat(), "{name} {cut}");
        }
    }
    let (gate, _a, _b) = two(
        "engine: openai",
        Script::events().send(ROLE).reset(),
        Script::events().send(ROLE.to_owned() + &delta("a") + STOP + DONE),
    )
    .await;
    let answer = gate.stream().await;
    assert!(answer.text().ends_with(DONE) && answer.text().matches("assistant").count() == 1);
}

#[tokio::test(start_paused = true)]
async fn a_response_on_vllm_goes_on_as_one_stream() {
    let net = Net::default();
    net.engine("sound", "");
    net.engine("a", "--fault reset,after=3");
    net.engine("b", "--fault error,after=4");
    net.engine("c", "");
    let gate = net.gate("pools: {p: {backends: [a, b, c], routing: round_robin}}").await;
    let request = json!({"input": "hello", "stream": true, "max_output_tokens": 12, "tools": [{"type": "function", "name": "f"}]});
    let plain = |answer: Answer| {
        let id = answer.events()[0]["response"]["id"].as_str().unwrap().to_owned();
        let mut events: Vec<Value> =
            serde_json::from_str(&json!(answer.events()).to_string().replace(&id, "id")).unwrap();
        for response in events.iter_mut().filter_map(|event| event.get_mut("response")) {
            response["created_at"].take();
        }
        events
    };
    let unbroken = plain(net.ask("sound", "POST", RESPONSES).body(request.to_string()).await);
    assert_eq!(plain(gate.post(RESPONSES, &request).await), unbroken);
    assert_eq!(gate.last_record()["attempts"], 3);
}

#[tokio::test(start_paused = true)]
async fn a_response_that_goes_on_with_a_tool_call_has_its_message_closed_first() {
    let real = Captured::load("vllm/responses-stream");
    let event = |data: Value| format!("event: {}\ndata: {data}\n\n", data["type"].as_str().unwrap());
    let call = json!({"type": "function_call", "id": "fc", "name": "f", "arguments": "{}"});
    let rest = [
        json!({"type": "response.output_item.added", "output_index": 0, "item": call}),
        json!({"type": "response.function_call_arguments.delta", "output_index": 0, "item_id": "fc", "delta": "{}"}),
        json!({"type": "response.completed", "response": {"id": "other", "status": "completed", "output": [call]}}),
    ];
    // vLLM closes the message before it reports an abort.
    let aborted = real.frames().concat().replace(r#""status":"incomplete","text""#, r#""status":"cancelled","text""#);
    let (gate, mock) =
        one("engine: vllm", [Script::events().send(aborted), Script::events().paced(rest.map(event))]).await;
    // With every count zero, the template adds nothing to the text.
    mock.page("/tokenize", Script::json(200, r#"{"count":0}"#));
    let events = gate.post(RESPONSES, &with(real.request, "max_output_tokens", 50)).await.events();

    assert!(events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number), "{events:#?}");
    let types: Vec<_> = events[8..].iter().map(|event| json!([event["type"], event["output_index"]])).collect();
    let expected = [
        ("output_text.done", 0),
        ("content_part.done", 0),
        ("output_item.done", 0),
        ("output_item.added", 1),
        ("function_call_arguments.delta", 1),
    ];
    assert_eq!(types[..5], expected.map(|(name, index)| json!([format!("response.{name}"), index])));
    let response = &events[13]["response"];
    assert_eq!(
        json!([response["id"], response["output"][0]["content"][0]["text"], response["output"][1]]),
        json!([events[0]["response"]["id"], " if her what what", call])
    );
}

#[tokio::test(start_paused = true)]
async fn an_abort_is_a_failure_and_is_not_replayed() {
    let aborted = |name: &str, from: &str, to: &str| {
        let real = Captured::load(name);
        assert!(real.body.contains(from), "{name}");
        Captured { body: real.body.replace(from, to), ..real }
    };
    for real in [
        aborted("vllm/messages", r#""stop_reason":"max_tokens""#, r#""stop_reason":null"#),
        aborted("vllm/messages-stream", r#""stop_reason":"max_tokens""#, r#""stop_reason":null"#),
        aborted("vllm/responses", r#""status":"incomplete""#, r#""status":"cancelled""#),
        aborted("vllm/responses-stream", r#""status":"incomplete""#, r#""status":"cancelled""#),
    ] {
        let (gate, mock) = one("retry: {attempts: 1}", [real.script()]).await;
        for calls in 1..=2 {
            assert!(
                gate.post(&real.path, &real.request).header("idempotency-key", "k").await.text().contains("aborted")
            );
            assert_eq!((mock.calls(), &gate.last_record()["outcome"]), (calls, &json!("backend_failed")));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_response_that_is_cut_ends_with_an_error_and_a_failed_response() {
    let real = Captured::load("sglang/responses-stream");
    for header in ["x-other", "idempotency-key"] {
        let (gate, _mock) = one("engine: sglang", [Script::events().paced(real.frames()[..7].to_vec()).reset()]).await;
        let answer = gate.post(RESPONSES, &real.request).header(header, "k").await;
        let events = answer.events();
        let [first, .., error, failed] = &events[..] else { panic!("{}", answer.text()) };

        assert!(
            answer.intact && events.iter().zip(0..).all(|(event, number)| event["sequence_number"] == number),
            "{}",
            answer.text()
        );
        assert_eq!(
            json!([error["type"], error["error"]["code"], failed["type"]]),
            json!(["error", "backend_failed", "response.failed"])
        );
        assert_eq!(
            (&failed["response"]["id"], &failed["response"]["error"]["message"]),
            (&first["response"]["id"], &error["message"])
        );
    }
}

#[tokio::test(start_paused = true)]
async fn an_empty_answer_is_not_cached() {
    let whole = |message: Value| {
        Script::json(200, json!({"choices": [{"message": message, "finish_reason": "stop"}]}).to_string())
    };
    for (script, stream, calls) in [
        (whole(json!({"role": "assistant", "content": ""})), false, 2),
        (whole(json!({"content": "\n", "reasoning": "so", "tool_calls": []})), false, 2),
        (Script::events().send([ROLE, STOP, USAGE, DONE].concat()), true, 2),
        (whole(json!({"content": null, "tool_calls": [{"id": "1"}]})), false, 1),
    ] {
        let (gate, mock) = under("cache: {exact: {}}", [script]).await;
        for _ in 0..2 {
            assert_eq!(gate.post(CHAT, &with(cold("hi"), "stream", stream)).await.status, 200);
        }
        assert_eq!(mock.calls(), calls);
    }
}
