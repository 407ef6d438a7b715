//! Streams that outlive their engine.

use futures_util::future::try_join_all;

use crate::support::*;

fn request(path: &str, tokens: u32) -> Value {
    let prompt = if path == CHAT { chat("hello") } else { json!({"prompt": "hello, world"}) };
    with(with(with(prompt, "max_tokens", tokens), "stream", true), "stream_options", json!({"include_usage": true}))
}

/// Its events, less what differs from one generation to the next. They must all have one id.
fn plain(answer: &Answer) -> Vec<Value> {
    let events = answer.events();
    assert!(
        answer.text().ends_with(DONE) && events.iter().all(|event| event["id"] == events[0]["id"]),
        "{}",
        answer.text()
    );
    let usage =
        |event: &Value| ["prompt_tokens", "completion_tokens", "total_tokens"].map(|name| event["usage"][name].clone());
    events.iter().map(|event| json!([event["choices"], usage(event)])).collect()
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_breaks_in_any_way_reads_as_if_it_had_not() {
    for path in [CHAT, "/v1/completions"] {
        for fault in ["reset", "close", "error", "stall"] {
            let net = Net::default();
            net.engine("sound", "");
            net.engine("a", &format!("--fault {fault},after=3"));
            net.engine("b", &format!("--fault {fault},after=4"));
            net.engine("c", "");
            let pools = "{p: {backends: [a, b, c], routing: round_robin}}";
            let gate = net.gate(&format!("{{pools: {pools}, limits: {{tokens: {{rate: 1/day, burst: 1000}}}}}}")).await;
            let unbroken = net.ask("sound", "POST", path).body(request(path, 20).to_string()).await;
            assert_eq!(plain(&gate.post(path, &request(path, 20)).await), plain(&unbroken), "{path} {fault}");

            let (record, usage) = (gate.last_record(), unbroken.events().pop().unwrap()["usage"].take());
            assert!(record["outcome"] == "ok" && record["attempts"] == 3 && record["output_tokens"] == 20, "{record}");
            assert_eq!(
                gate.status().await["limits"]["tokens_remaining"],
                1000.0 - usage["total_tokens"].as_f64().unwrap()
            );
            assert_eq!(gate.metric("sluicegate_backend_failures_total").await, 2.0);
            assert_eq!(gate.metric(r#"sluicegate_attempts_total{pool="p",purpose="resume"}"#).await, 2.0);
            gate.assert_idle().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn every_stream_of_a_dead_engine_moves_without_a_budget_or_waits_for_its_return() {
    for backends in ["[a, b]", "a"] {
        let net = Net::default();
        let _engines = ["a", "b"].map(|name| net.engine(name, "--seats 64"));
        let gate = net.gate(&format!("pools: {{p: {{backends: {backends}, retry: {{budget: 0}}}}}}")).await;
        let unbroken = plain(&gate.post(CHAT, &request(CHAT, 100)).await);
        let callers: Vec<_> = (0..40).map(|_| gate.post(CHAT, &request(CHAT, 100)).spawn()).collect();
        sleep(secs(1)).await;
        net.kill("a");
        sleep(secs(4)).await;
        net.engine("a", "--seats 64 --startup-delay 2s");
        assert!(try_join_all(callers).await.unwrap().iter().all(|answer| plain(answer) == unbroken));
        gate.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_was_whole_is_only_closed() {
    for (sent, limit) in [(delta("b") + STOP, 9), (delta("b"), 2)] {
        let (gate, mock) = one("", [Script::events().send(delta("a") + &sent).reset()]).await;
        let answer = gate.post(CHAT, &request(CHAT, limit)).await;
        let events = answer.events();
        assert!(answer.text().ends_with(DONE) && events.len() == 4 && mock.calls() == 1, "{}", answer.text());
        assert!(events[2]["choices"][0]["finish_reason"].is_string() && events[3]["usage"]["completion_tokens"] == 2);
    }
}

#[tokio::test(start_paused = true)]
async fn llama_cpps_messages_go_on_in_the_same_block_wherever_they_break() {
    let whole = capture("messages.sse");
    let events: Vec<_> = whole.split_inclusive("\n\n").collect();
    for cut in 1..events.len() - 2 {
        let (gate, mock) =
            one("", [Script::events().send(events[..cut].concat()).reset(), Script::events().send(whole.clone())])
                .await;
        let answer = gate.post("/v1/messages", &with(streamed("hi"), "max_tokens", 100)).await;
        for name in ["message_start", "content_block_start", "content_block_stop", "message_delta", "message_stop"] {
            assert_eq!(answer.text().matches(&format!("event: {name}\n")).count(), 1, "{}", answer.text());
        }
        let (sent, tokens) = (serde_json::from_slice::<Value>(&mock.last().body).unwrap(), cut.saturating_sub(2));
        let said: String = answer.events()[..cut].iter().filter_map(|event| event["delta"]["text"].as_str()).collect();
        assert_eq!(
            (sent["messages"][1]["content"].as_str().unwrap_or_default(), &sent["max_tokens"]),
            (&*said, &json!(100 - tokens))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_continued_rightly_ends_in_an_error_event() {
    let with_delta = |delta: Value| format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": delta}]}));
    let (text, hi) = (delta("a"), streamed("hi"));
    for (settings, body, sent) in [
        ("engine: openai", hi.clone(), text.clone()),
        ("retry: {resume: false}", hi.clone(), text.clone()),
        ("", with(hi.clone(), "n", 2), text.clone()),
        ("", with(hi.clone(), "response_format", json!({"type": "json_object"})), text.clone()),
        ("", hi.clone(), text.clone() + &with_delta(json!({"tool_calls": [{"index": 0}]}))),
        ("", hi.clone(), with_delta(json!({"reasoning_content": "so"})) + &text),
    ] {
        let (gate, mock) = one(settings, [Script::events().send(sent).reset()]).await;
        assert_eq!(
            (gate.post(CHAT, &body).await.stream_error(), mock.calls()),
            (json!("backend_failed"), 1),
            "{settings} {body}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn resuming_is_bounded_and_a_caller_may_leave_at_any_time() {
    let (gate, mock) = one("", [Script::events().send(delta("a")).reset()]).await;
    let answer = gate.stream().await;
    assert_eq!((answer.content().as_str(), answer.stream_error(), mock.calls()), ("aaa", json!("backend_failed"), 3));

    for leaves_at in (0..60).step_by(3) {
        let (gate, mock) = one(
            "",
            [Script::events().send(delta("a")).reset(), Script::events().sleep(ms(10)).send(delta("b")).hang()],
        )
        .await;
        drop(tokio::time::timeout(ms(leaves_at), gate.stream()).await);
        gate.assert_idle().await;
        assert_eq!(mock.working(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn in_a_chain_only_the_outer_gateway_resumes() {
    let net = Net::default();
    let engine = net.engine("a", "--fault reset,after=2");
    let _inner = net.named_gate("inner", "pools: {p: {backends: a}}").await;
    let gate = net.gate("pools: {p: {backends: inner}}").await;
    assert_eq!((gate.stream().await.content().len(), engine.counts().requests), (24, 3));
}

#[tokio::test(start_paused = true)]
async fn a_gateway_behind_does_not_finish_an_answer_with_another_model() {
    let net = Net::default();
    let (_big, small) = (net.engine("a", ""), net.engine("b", ""));
    let pools =
        "pools: {big: {backends: a, models: m, fallback: {pool: small, model: s}}, small: {backends: b, models: s}}";
    let _inner = net.named_gate("inner", pools).await;
    let gate = net.gate("pools: {p: {backends: inner}}").await;
    let open = gate.stream().open().await;
    net.kill("a");
    assert_eq!((open.finish().await.stream_error(), small.counts().requests), (json!("backend_failed"), 0));
}

#[tokio::test(start_paused = true)]
async fn a_continuation_that_begins_with_a_tool_call_gets_a_block_of_its_own() {
    let whole = capture("messages.sse");
    let begun: String = whole.split_inclusive("\n\n").take(3).collect();
    let rest = whole.replace(r#""type":"text","#, r#""type":"tool_use","#);
    let (gate, _mock) = one("", [Script::events().send(begun).reset(), Script::events().send(rest)]).await;
    let events = gate.post("/v1/messages", &streamed("hi")).await.events();
    let blocks = events.iter().filter(|event| event["index"].is_u64() && event["delta"].is_null());
    let blocks: Vec<_> = blocks.map(|event| json!([event["index"], event["content_block"]["type"]])).collect();
    assert_eq!(json!(blocks), json!([[0, "text"], [0, null], [1, "tool_use"], [1, null]]));
}
