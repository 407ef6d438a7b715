//! Framing, and how streams end.

use crate::support::*;

/// Sends `stream` cut in two at every byte, and then a byte at a time.
async fn at_every_split(path: &str, request: &Value, stream: &str, expected: &str) -> Gate {
    let (gate, mock) = one("retry: {resume: false}, breaker: {failures: 1M, failure_rate: 1}", [Script::ok()]).await;
    let bytes = stream.as_bytes();
    let halves =
        (1..bytes.len()).map(|at| Script::events().send(bytes[..at].to_vec()).sleep(ms(1)).send(bytes[at..].to_vec()));
    let dribble = bytes.iter().fold(Script::events(), |script, byte| script.send(vec![*byte]).sleep(ms(1)));
    for (at, script) in halves.chain([dribble]).enumerate() {
        mock.answer([script]);
        assert_eq!(gate.post(path, request).await.text(), expected, "split at {}", at + 1);
    }
    gate.assert_idle().await;
    gate
}

#[tokio::test(start_paused = true)]
async fn every_split_and_line_ending_gives_the_same_bytes() {
    for ending in ["\n", "\r\n", "\r"] {
        let spell = |events: &[&str]| events.concat().replace("data: ", "data:").replace('\n', ending);
        let sent = spell(&[":\n", ROLE, &delta("中文"), ": ping\n\n", STOP, USAGE, DONE]);
        let expected = spell(&[":\n", ROLE, &delta("中文"), ": ping\n\n", STOP, DONE]);
        let gate = at_every_split(CHAT, &streamed("hi"), &sent, &expected).await;
        assert!(gate.log().iter().all(|record| record["outcome"] == "ok" && record["input_tokens"] == 7));
    }
}

#[tokio::test(start_paused = true)]
async fn real_streams_pass_whole_and_yield_usage_in_every_dialect() {
    for (path, name, usage) in [
        ("/v1/completions", "completions.sse", [2, 0, 8]),
        ("/v1/responses", "responses.sse", [33, 32, 8]),
        ("/v1/messages", "messages.sse", [33, 0, 8]),
    ] {
        let gate = at_every_split(path, &streamed("hi"), &capture(name), &capture(name)).await;
        for record in gate.log() {
            assert_eq!([&record["input_tokens"], &record["cached_tokens"], &record["output_tokens"]], usage, "{name}");
            assert_eq!(record["outcome"], "ok");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_event_ends_the_stream_at_every_split() {
    let error = "data: {\"error\":{\"message\":\"out of memory\",\"code\":500}}\n\n";
    let gate = at_every_split(CHAT, &streamed("hi"), &[&delta("a"), error, DONE].concat(), &(delta("a") + error)).await;
    assert!(gate.log().iter().all(|record| record["outcome"] == "backend_failed" && record["attempts"] == 1));
}

#[tokio::test(start_paused = true)]
async fn each_event_leaves_as_it_arrives() {
    let script = Script::events().send(delta("a")).sleep(ms(250)).send(delta("b")).sleep(ms(250)).send(DONE);
    let (gate, _mock) = one("", [script]).await;
    let started = Instant::now();
    let mut stream = gate.stream().open().await;
    assert_eq!(stream.answer.header("x-accel-buffering"), Some("no"));
    for (expected, at) in [(delta("a"), 0), (delta("b"), 250), (DONE.to_owned(), 500)] {
        assert_eq!((stream.next().await.unwrap(), started.elapsed()), (expected, ms(at)));
    }
}

#[tokio::test(start_paused = true)]
async fn comments_are_relayed_but_are_not_a_first_token() {
    let (gate, _mock) = one("", [Script::events().send(":\n\n").sleep(secs(2)).send(delta("a")).send(DONE)]).await;
    assert_eq!(gate.stream().await.text(), [":\n\n", &delta("a"), DONE].concat());
    assert_eq!(gate.last_record()["ttft_ms"], 2000.0);
}

#[tokio::test(start_paused = true)]
async fn the_gateway_adds_nothing_to_a_quiet_stream() {
    let first = format!("id: 1\n{}", delta("a"));
    let (gate, _mock) =
        one("", [Script::events().send(first.clone()).sleep(secs(40)).send(": ping\n").send(DONE)]).await;
    assert_eq!(gate.stream().await.text(), [&first, ": ping\n", DONE].concat());
}

#[tokio::test(start_paused = true)]
async fn a_server_error_as_the_first_event_is_retried() {
    let failing = Script::events().send("data: {\"error\":{\"code\":503}}\n\n").send(DONE);
    let (gate, _a, _b) = two("", failing, Script::events().send(delta("a")).send(DONE)).await;
    let answer = gate.stream().await;
    assert_eq!((answer.content().as_str(), answer.backend()), ("a", "b"));
}

#[tokio::test(start_paused = true)]
async fn a_client_error_as_the_first_event_is_a_400() {
    let error = r#"{"error":{"code":400,"message":"too long"}}"#;
    let (gate, mock) =
        one("breaker: {failures: 1}", [Script::events().send(format!("data: {error}\n\n")).send(DONE)]).await;
    let answer = gate.stream().await;
    assert_eq!((answer.status.as_u16(), answer.text()), (400, error));
    assert_eq!(answer.header("content-type"), Some("application/json"));
    assert_eq!((mock.calls(), &gate.backend(0).await["breaker"]), (1, &json!("closed")));
}

#[tokio::test(start_paused = true)]
async fn done_alone_is_not_a_success() {
    let (gate, _mock) = one("", [Script::events().send(DONE)]).await;
    gate.stream().await.assert_error(502, "backend_failed", "without an answer");
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_stops_short_ends_in_an_error_event_and_is_not_begun_again() {
    let begun = || Script::events().send(ROLE).send(delta("a")).send(delta("b"));
    let aborted = STOP.replace("stop", "abort");
    for script in [
        begun().reset(),
        begun(),
        begun().send("data: {\"choi").reset(),
        begun().send("data: {\"choi"),
        begun().send(aborted).send(DONE),
    ] {
        let (gate, a, b) = two("retry: {resume: false}", script, Script::ok()).await;
        let answer = gate.stream().await;
        assert_eq!((answer.stream_error(), answer.content()), (json!("backend_failed"), "ab".to_owned()));
        assert!(!answer.text().contains("finish_reason") && !answer.text().contains("choi\n"), "{}", answer.text());
        assert_eq!((a.calls(), b.calls()), (1, 0));
        gate.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_killed_llama_cpp_ends_in_an_error_event() {
    let (gate, _mock) = one("", [Script::events().send(capture("chat-sigkill.sse")).reset()]).await;
    let answer = gate.stream().await;
    assert!(answer.text().starts_with(&capture("chat-sigkill.sse")));
    assert_eq!(answer.stream_error(), "backend_failed");
}

#[tokio::test(start_paused = true)]
async fn error_events_are_in_the_dialect_that_each_sdk_raises() {
    let first = |name| {
        let (events, token) = (capture(name), capture(name).find("delta").unwrap());
        events[..token + events[token..].find("\n\n").unwrap() + 2].to_owned()
    };
    let nameless = "data: {\"error\":{\"message\":\"out of memory\"}}\n\n";
    for (path, script, saying) in [
        ("/v1/responses", Script::events().send(first("responses.sse")).reset(), "broke"),
        ("/v1/messages", Script::events().send(first("messages.sse")).reset(), "broke"),
        ("/v1/messages", Script::events().send(first("messages.sse")).send(nameless), "out of memory"),
    ] {
        let (gate, _mock) = one("retry: {resume: false}", [script]).await;
        let answer = gate.post(path, &streamed("hi")).await;
        let last = answer.events().into_iter().rfind(|event| event["type"] != "response.failed").unwrap();
        assert!(answer.text().contains("\n\nevent: error\ndata: "), "{}", answer.text());
        assert_eq!(
            json!([last["type"], last["error"]["code"], answer.intact]),
            json!(["error", "backend_failed", true])
        );
        assert!(last["error"]["message"].as_str().unwrap().contains(saying), "{last}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_finished_answer_is_complete_without_a_tidy_done() {
    for ending in ["", "data: [DONE]", "data: [DONE]\n"] {
        let (gate, _mock) = one("", [Script::events().send(delta("a")).send(STOP).send(ending)]).await;
        assert!(!gate.stream().await.text().contains("error"));
        assert_eq!(gate.last_record()["outcome"], "ok");
    }
    let (gate, _mock) = one("", [Script::events().send(delta("a")).send(STOP)]).await;
    assert_eq!(gate.post(CHAT, &with(streamed("hi"), "n", 2)).await.stream_error(), "backend_failed");
}

#[tokio::test(start_paused = true)]
async fn the_last_event_completes_a_request_even_if_both_sides_then_misbehave() {
    let (gate, mock) = one("", [Script::events().send(delta("a") + DONE).hang()]).await;
    let mut stream = gate.stream().open().await;
    stream.next().await;
    drop(stream);
    gate.assert_idle().await;
    assert_eq!(gate.last_record()["outcome"], "ok");
    sleep(secs(2)).await;
    assert_eq!(mock.working(), 0);
}

#[tokio::test(start_paused = true)]
async fn an_endless_event_is_cut_off() {
    let endless = |script: Script| script.send("data: ").forever(Duration::ZERO, "x".repeat(32 << 10));
    let (gate, mock) =
        one("retry: {attempts: 1}", [endless(Script::events()), endless(Script::events().send(delta("a")))]).await;
    gate.stream().await.assert_error(502, "backend_failed", "larger than 8 MiB");
    assert_eq!(gate.stream().await.stream_error(), "backend_failed");
    gate.assert_idle().await;
    assert_eq!(mock.working(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_200_that_is_not_a_completion_is_a_502() {
    for script in [
        Script::json(200, "<html>Sign in</html>"),
        Script::json(200, "{}"),
        Script::json(200, "{\"choices\":["),
        Script::bare(200),
    ] {
        let (gate, _mock) = one("", [script]).await;
        gate.chat().await.assert_error(502, "backend_failed", "not a completion");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_without_usage_is_counted_by_its_events() {
    let (gate, _mock) = one("", [Script::events().send(capture("chat-no-usage.sse"))]).await;
    assert_eq!(gate.stream().await.text(), capture("chat-no-usage.sse"));
    assert_eq!(gate.last_record()["output_tokens"], 4);
}

#[tokio::test(start_paused = true)]
async fn a_last_event_needs_no_blank_line_but_must_be_whole() {
    let (gate, mock) = one("", [Script::events().send(delta("a") + STOP + DONE.trim_end())]).await;
    assert!(gate.stream().await.text().contains("[DONE]"));
    assert_eq!(gate.last_record()["outcome"], "ok");

    mock.answer([Script::events().send(delta("a") + &STOP[..STOP.len() - 4])]);
    assert_eq!(gate.stream().await.stream_error(), "backend_failed");
}
