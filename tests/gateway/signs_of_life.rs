//! Only an engine that shows no progress is timed out or marked down, and the caller is sent signs of life too.

use crate::support::*;

fn with_tools(body: Value) -> Value {
    with(body, "tools", json!([{"type": "function", "function": {"name": "f"}}]))
}

fn silent_for(silence: Duration) -> Script {
    Script::events().send(delta("a")).sleep(silence).send(delta("b") + STOP + DONE)
}

/// Makes the engine's counter rise for `seconds`.
fn generate(mock: &Mock, counter: &'static str, seconds: u64) {
    let mock = mock.clone();
    tokio::spawn(async move {
        for count in 0..10 * seconds {
            mock.page("/metrics", Script::bare(200).send(format!("{counter}{{engine=\"0\"}} {count}\n")));
            sleep(ms(100)).await;
        }
    });
}

#[tokio::test(start_paused = true)]
async fn natural_silence_goes_on_while_the_engine_shows_progress() {
    let before_first = Script::events().sleep(secs(40)).send(delta("ab") + STOP + DONE);
    for (engine, counter) in [
        ("vllm", "vllm:generation_tokens_total"),
        ("sglang", "sglang:realtime_tokens_total"),
        ("llama.cpp", "llamacpp:n_decode_total"),
    ] {
        for (body, script) in [
            (with_tools(streamed("hi")), silent_for(secs(40))),
            (with(streamed("hi"), "include_reasoning", false), before_first.clone()),
        ] {
            let (gate, mock) =
                one(&format!("engine: {engine}, concurrency: 4, timeouts: {{idle: 1s, first_token: 1s}}"), [script])
                    .await;
            generate(&mock, counter, 60);
            assert_eq!((gate.post(CHAT, &body).await.content(), mock.calls()), ("ab".to_owned(), 1), "{engine} {body}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn silence_ends_when_progress_does_or_at_the_deadline_and_a_plain_stream_gets_none() {
    let no_tools = with(with_tools(streamed("hi")), "tool_choice", "none");
    for (body, progress, ends_at) in [
        (with_tools(streamed("hi")), 10, 12),
        (with_tools(streamed("hi")), 60, 30),
        (streamed("hi"), 60, 2),
        (no_tools, 60, 2),
    ] {
        let (gate, mock) =
            one("engine: vllm, retry: {attempts: 1}, timeouts: {idle: 2s, total: 30s}", [silent_for(secs(50))]).await;
        generate(&mock, "vllm:generation_tokens_total", progress);
        let began = Instant::now();
        assert_eq!(gate.post(CHAT, &body).await.stream_error(), "backend_timeout");
        assert!(began.elapsed().abs_diff(secs(ends_at)) < secs(1), "{:?} for {ends_at}", began.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn llama_cpps_reports_of_its_prefill_are_progress() {
    let report = |count: u32| {
        format!("data: {}\n\n", json!({"choices": [{"delta": {}}], "prompt_progress": {"processed": count}}))
    };
    let prefill = (0..10).fold(Script::events(), |script, count| script.send(report(count)).sleep(ms(500)));
    let (gate, mock) = one("timeouts: {first_token: 1s}", [prefill.send(delta("a") + STOP + DONE)]).await;
    assert_eq!((gate.stream().await.content(), mock.calls()), ("a".to_owned(), 1));
}

#[tokio::test(start_paused = true)]
async fn without_metrics_sglangs_health_check_and_a_gateway_behind_show_progress() {
    let net = Net::default();
    let mock = net.mock("a", [silent_for(secs(40))]);
    let _inner = net.named_gate("inner", "pools: {p: {backends: a, engine: sglang, timeouts: {idle: 2s}}}").await;
    let gate = net.gate("pools: {p: {backends: inner, engine: vllm, timeouts: {idle: 2s}}}").await;
    assert_eq!((gate.post(CHAT, &with_tools(streamed("hi"))).await.content(), mock.calls()), ("ab".to_owned(), 1));
}

#[tokio::test(start_paused = true)]
async fn a_stream_is_never_silent_for_longer_than_keep_alive() {
    let slow = Script::events().sleep(secs(25)).send(delta("a")).sleep(secs(25)).send(delta("b") + STOP + DONE);
    let net = Net::default();
    net.mock("a", [slow.clone(), Script::error(500).after(secs(15)), slow]);
    let gate =
        net.gate("{server: {keep_alive: 10s}, pools: {p: {backends: a, concurrency: 1, queue: {max_wait: 2m}}}}").await;
    let _ahead = gate.stream().spawn();
    settle().await;

    // In the queue, through a failed attempt, in prefill and between tokens.
    let mut last = Instant::now();
    let mut open = gate.stream().open().await;
    assert_eq!((open.answer.status, open.answer.header("x-accel-buffering")), (StatusCode::OK, Some("no")));
    while open.next().await.is_some() {
        assert!(std::mem::replace(&mut last, Instant::now()).elapsed() <= secs(10) + ms(5));
    }
    assert!(
        open.answer.content() == "ab" && open.answer.text().starts_with(": keep-alive\n\n"),
        "{}",
        open.answer.text()
    );
    assert_eq!((&gate.last_record()["outcome"], &gate.last_record()["output_tokens"]), (&json!("ok"), &json!(2)));
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn after_a_keep_alive_a_failure_is_an_error_event_and_a_whole_answer_a_stream() {
    let (gate, mock) = under("server: {keep_alive: 1s}", [Script::error(400).after(secs(2))]).await;
    let answer = gate.stream().await;
    assert_eq!((answer.stream_error(), answer.text().contains("the engine's words")), (json!("engine_refused"), true));
    assert_eq!(gate.last_record()["outcome"], "engine_refused");

    mock.answer([Script::json(400, r#"{"error":{"code":"context_length_exceeded"}}"#).after(secs(2))]);
    let events = gate.post("/v1/responses", &json!({"input": "hi", "stream": true})).await.events();
    assert_eq!(events[1]["response"]["error"]["code"], "context_length_exceeded");
    assert_eq!(
        json!([events[0]["type"], events[1]["type"], events[1]["sequence_number"]]),
        json!(["error", "response.failed", 1])
    );

    mock.answer([Script::ok().after(secs(2))]);
    let answer = gate.stream().await;
    assert!(answer.content() == "hi" && !answer.text().contains("usage"));
}

#[tokio::test(start_paused = true)]
async fn keep_alive_leaves_alone_what_it_should_and_a_caller_may_leave() {
    for (setting, ask) in [
        ("off", Gate::stream as fn(&Gate) -> Ask),
        ("false", Gate::stream),
        ("1s", Gate::chat),
        ("1s", |gate| gate.stream().header("x-sluicegate-attempts", "1")),
    ] {
        let (gate, _mock) =
            under(&format!("server: {{keep_alive: {setting}}}"), [Script::error(400).after(secs(100))]).await;
        assert_eq!(ask(&gate).await.status, 400);
    }
    let with_id = Script::events().send(format!("id: 1\n{}", delta("a"))).sleep(ms(1500)).send(STOP.to_owned() + DONE);
    let (gate, mock) = under("server: {keep_alive: 1s}", [with_id, Script::events().hang()]).await;
    assert!(gate.stream().await.text().contains("\n\n: keep-alive\ndata:"));

    drop(gate.stream().open().await);
    gate.assert_idle().await;
    assert_eq!((mock.working(), &gate.last_record()["outcome"]), (0, &json!("client_gone")));
}

#[tokio::test(start_paused = true)]
async fn tokens_outrank_late_health_checks() {
    let (gate, mock) = one("", [Script::events().forever(ms(500), delta("a")), Script::ok()]).await;
    let stream = gate.stream().open().await;
    mock.page("/health", Script::bare(200).after(secs(60)));
    sleep(secs(30)).await;
    assert_eq!(gate.chat().await.status, 200);

    drop(stream);
    sleep(secs(30)).await;
    gate.chat().await.assert_error(503, "no_backend", "health check");
}

#[tokio::test(start_paused = true)]
async fn sglang_is_not_checked_while_its_traffic_shows_that_it_works() {
    let (gate, mock) = one("engine: sglang", [Script::events().forever(ms(100), delta("a")), Script::error(503)]).await;
    let _stream = gate.stream().open().await;
    sleep(secs(20)).await;
    assert_eq!(mock.visits("/health"), 1);

    // As when it has had SIGTERM, and is finishing its streams.
    mock.page("/health", Script::bare(503));
    gate.chat().await;
    sleep(secs(3)).await;
    assert_eq!(gate.backend(0).await["health"], "down");
}

#[tokio::test(start_paused = true)]
async fn a_vllm_that_is_asleep_gets_no_requests() {
    let (gate, a, b) = two("engine: vllm", Script::ok(), Script::ok()).await;
    let awake = Captured::load("vllm/metrics").body;
    a.page(
        "/metrics",
        Script::bare(200).send(awake.replace(r#"sleep_state="awake"} 1.0"#, r#"sleep_state="awake"} 0.0"#)),
    );
    sleep(secs(3)).await;
    for _ in 0..4 {
        gate.chat().await;
    }
    assert_eq!((a.calls(), b.calls(), &gate.backend(0).await["problem"]), (0, 4, &json!("it is asleep or paused")));

    a.page("/metrics", Script::bare(200).send(awake));
    sleep(secs(1)).await;
    assert_eq!(gate.backend(0).await["health"], "up");
}

#[tokio::test]
async fn a_gateway_that_was_paused_reads_what_has_arrived_before_it_believes_a_timer() {
    let engine = Process::engine(&["--decode-rate", "20", "--seats", "64"]);
    let gateway = Process::gateway(&format!(
        "pools: {{p: {{backends: '{}', concurrency: 64, timeouts: {{idle: 1s}}, retry: {{attempts: 1}}}}}}",
        engine.address
    ));
    let request = with(streamed("hi"), "max_tokens", 60);
    let streams = futures_util::future::join_all((0..16).map(|_| gateway.chat(&request).open())).await;
    gateway.signal("STOP");
    sleep(ms(1500)).await;
    gateway.signal("CONT");

    for stream in streams {
        assert!(stream.finish().await.text().ends_with(DONE));
    }
    assert_eq!(gateway.admin("/status").await.json()["pools"]["p"]["backends"][0]["failures"], 0);
}
