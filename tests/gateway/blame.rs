//! Whose fault a failure is, where its status alone would mislead.

use futures_util::future::try_join_all;

use crate::support::*;

fn with_image(number: usize) -> Value {
    let image = json!({"type": "image_url", "image_url": {"url": format!("data:{number}")}});
    json!({"model": "m", "messages": [{"role": "user", "content": [image]}]})
}

#[tokio::test(start_paused = true)]
async fn one_callers_mistakes_never_shut_out_another_even_on_one_backend() {
    let too_long = |number| json!({"model": "m", "input": text(number, 9000), "stream": true});
    let failed = Captured::load("sglang/error-too-long-responses-stream").script();
    let cases = [
        (CHAT, with_image as fn(usize) -> Value, Script::error(500)),
        ("/v1/responses", too_long, failed),
        (CHAT, |number| chat(&number.to_string()), Script::error(500)),
    ];
    for (index, (path, mistake, script)) in cases.into_iter().enumerate() {
        // Without keys, callers are told apart only by what they send.
        for [careless, other] in [["a", "b"], ["", ""]].into_iter().take(if index < 2 { 2 } else { 1 }) {
            let (gate, mock) = one("", [script.clone()]).await;
            for number in 0..5 {
                assert!(gate.post(path, &mistake(number)).key(careless).await.status.is_server_error());
            }
            gate.post(path, &mistake(5)).key(careless).await.assert_error(503, "circuit_open", "breaker");
            assert_eq!(gate.ask("GET", "/health").await.status, 200);

            mock.answer([Script::ok().after(secs(1))]);
            let answers = try_join_all((0..4).map(|_| gate.chat().key(other).spawn())).await.unwrap();
            assert!(answers.iter().all(|answer| answer.status == 200), "{path} {answers:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_fails_several_callers_is_closed_to_all() {
    let (gate, _mock) = one("", [Script::error(500)]).await;
    for key in ["a", "b", "c", "a", "b"] {
        gate.chat().key(key).await;
    }
    gate.chat().key("d").await.assert_error(503, "circuit_open", "breaker");
    assert_eq!(gate.ask("GET", "/health").await.status, 503);
}

#[tokio::test(start_paused = true)]
async fn a_failed_response_keeps_its_cause_as_an_http_error() {
    for (name, status) in [("responses", 502), ("messages", 400)] {
        let real = Captured::load(&format!("sglang/error-too-long-{name}-stream"));
        let (gate, _mock) = one("", [real.script()]).await;
        let answer = gate.post(&real.path, &streamed("hi")).await;
        assert_eq!(answer.status, status);
        assert!(answer.json()["error"]["message"].as_str().unwrap().contains("exceeds the maximum"));
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_refuses_the_pools_key_is_at_fault() {
    for refusal in [Captured::load("vllm/error-401").script(), Script::error(403)] {
        let (gate, _a, _b) = two("api_key: k, concurrency: 200", refusal.after(ms(10)), Script::ok()).await;
        let answers = try_join_all((0..200).map(|_| gate.chat().spawn())).await.unwrap();
        assert!(answers.iter().all(|answer| answer.status == 200));
        let status = gate.backend(0).await;
        assert!(
            status["breaker"] == "open"
                && status["failures"] != 0
                && status["problem"].as_str().unwrap().contains("api_key"),
            "{status}"
        );
    }

    let (gate, mock) = one("api_key: k", [Script::error(401)]).await;
    gate.chat().await.assert_error(502, "backend_failed", "api_key");
    assert_eq!(mock.calls(), 1);

    // The caller's own key is the caller's business.
    let (gate, _mock) = one("", [Script::error(401)]).await;
    assert_eq!((gate.chat().key("k").await.status.as_u16(), &gate.backend(0).await["failures"]), (401, &json!(0)));
}

#[tokio::test(start_paused = true)]
async fn engines_that_are_busy_or_away_are_worth_the_callers_retry() {
    for script in [Script::error(503), Script::error(429), Script::error(502), Script::bare(504), Script::dropped()] {
        let (gate, _a, _b) = two("", script.clone(), script).await;
        let answer = gate.chat().await;
        assert_eq!(
            (answer.header("x-should-retry"), answer.header("retry-after")),
            (Some("true"), Some("1")),
            "{answer:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_connection_marks_the_backend_down_and_spends_no_attempt() {
    let names = ["a", "b", "c", "d", "e", "f", "g", "h"];
    for dead in [4, 7, 8] {
        let net = Net::default();
        let _engines = names.map(|name| net.engine(name, ""));
        let gate = net
            .gate(&format!(
                "pools: {{p: {{backends: {}, routing: round_robin, health: {{interval: 1m}}}}}}",
                json!(names)
            ))
            .await;
        let request = with(streamed("hi"), "max_tokens", 100);
        let unbroken = gate.post(CHAT, &request).await.content();
        let streams: Vec<_> = (0..16).map(|_| gate.post(CHAT, &request).spawn()).collect();
        sleep(ms(500)).await;
        names[..dead].iter().for_each(|name| net.kill(name));
        sleep(secs(3)).await;
        assert_eq!(gate.backend(0).await["health"], "down");

        let _restarted: Vec<_> = names[..dead].iter().map(|name| net.engine(name, "")).collect();
        assert!(try_join_all(streams).await.unwrap().iter().all(|answer| answer.content() == unbroken), "{dead}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_good_answer_in_an_unexpected_form_is_passed_on_once() {
    let labelled = |label: &str, body: &[u8]| Script::bare(200).header("content-type", label).send(body.to_vec());
    let (stream, whole) =
        (delta("a") + STOP + DONE, r#"{"choices":[{"message":{"content":"a"},"finish_reason":"repetition"}]}"#);
    let infinite = r#"{"choices":[{"delta":{"content":"a"},"logprobs":[-Infinity,NaN],"finish_reason":"stop"}]}"#;
    let infinite_stream = format!("data: {infinite}\n\n{DONE}");
    for (path, request, label, body) in [
        (
            "/v1/embeddings",
            json!({"input": "a", "encoding_format": "bytes"}),
            "application/octet-stream",
            &b"{\0\xff\x80"[..],
        ),
        ("/v1/embeddings", json!({"input": "a"}), "application/json", b"[[0.5]]"),
        ("/v1/embeddings", json!({"input": "a"}), "application/json", br#"{"embeddings":[[NaN]]}"#),
        (CHAT, streamed("hi"), "application/json", stream.as_bytes()),
        (CHAT, streamed("hi"), "text/plain", stream.as_bytes()),
        (CHAT, streamed("hi"), "text/event-stream", whole.as_bytes()),
        (CHAT, streamed("hi"), "text/event-stream", infinite_stream.as_bytes()),
        (CHAT, streamed("hi"), "application/x-ndjson", b"{\"a\":1}\n{\"a\":2}\n"),
        ("/v1/embeddings", json!({"input": "a"}), "application/octet-stream", b": \xff"),
        (CHAT, chat("hi"), "text/plain", whole.as_bytes()),
        (CHAT, chat("hi"), "application/json", infinite.as_bytes()),
    ] {
        let (gate, mock) = one("", [labelled(label, body)]).await;
        let answer = gate.post(path, &request).await;
        assert_eq!((answer.status.as_u16(), &answer.body[..], mock.calls()), (200, body, 1), "{label} {request}");
        assert_eq!(gate.last_record()["outcome"], "ok");
    }
}

#[tokio::test(start_paused = true)]
async fn what_the_gateway_adds_never_fails_a_request() {
    let named = Script::json(400, r#"{"error":"extra field: continuous_usage_stats"}"#);
    for (engine, refusal) in [("openai", Script::error(400)), ("openai", Script::error(422)), ("vllm", named)] {
        let (gate, mock) = one(
            &format!("engine: {engine}, retry: {{attempts: 2}}"),
            [refusal, Script::events().send(delta("a") + STOP + DONE)],
        )
        .await;
        assert_eq!([gate.stream().await.content(), gate.stream().await.content()], ["a", "a"]);
        let asked: Vec<_> = mock.seen().iter().map(|seen| seen.text().contains("stream_options")).collect();
        assert_eq!((asked, &gate.backend(0).await["failures"]), (vec![true, false, false], &json!(0)));
    }

    // A request that fails either way teaches nothing.
    let (gate, mock) = one("engine: openai", [Script::error(400)]).await;
    assert_eq!([gate.stream().await.status, gate.stream().await.status], [400, 400]);
    assert!(mock.seen()[2].text().contains("stream_options"));
}

#[tokio::test(start_paused = true)]
async fn a_failing_fleet_sees_at_most_a_quarter_more_calls() {
    for script in [Script::error(500), Script::error(503), Script::error(502), Script::error(401), Script::dropped()] {
        let (gate, a, b) = two("api_key: k", script.clone(), script).await;
        // Each is of a kind of its own, so no breaker stops it.
        for number in 0..400 {
            gate.post(CHAT, &with(chat("hi"), &format!("member{number}"), 1)).await;
            sleep(ms(100)).await;
        }
        assert!(a.calls() + b.calls() <= 500, "{} and {}", a.calls(), b.calls());
    }
}
