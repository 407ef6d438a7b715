//! `Idempotency-Key`

use futures_util::future::try_join_all;

use crate::support::*;

const POLICY: &str = "{pools: {p: {backends: a}}, limits: {tokens: {rate: 1/day, burst: 1000}}}";

fn keyed(gate: &Gate, key: &str, stream: bool) -> Ask {
    gate.post(CHAT, &with(with(chat("hi"), "max_tokens", 50), "stream", stream)).header("idempotency-key", key)
}

#[tokio::test(start_paused = true)]
async fn twenty_requests_with_one_key_cost_one_generation() {
    for stream in [true, false] {
        let (gate, engine) = simulated("", POLICY).await;
        let mut callers = Vec::new();
        for number in 0..20 {
            callers.push(keyed(&gate, ["k", "\"k\""][number % 2], stream).spawn());
            sleep(ms(100)).await;
        }
        let answers = try_join_all(callers).await.unwrap();
        assert!(answers.iter().all(|answer| answer.body == answers[0].body && answer.content().len() == 200));
        let replayed: Vec<_> = answers.iter().map(|answer| answer.header("idempotent-replayed")).collect();
        assert!(replayed[0].is_none() && replayed[1..] == [Some("true"); 19]);
        assert_eq!(
            (engine.counts().requests, gate.status().await["limits"]["tokens_remaining"].take()),
            (1, json!(944.0))
        );
        assert_eq!(gate.metric("sluicegate_tokens_total{kind=\"output").await, 50.0);
        assert_eq!(gate.metric("sluicegate_idempotent_replays_total").await, 19.0);

        sleep(secs(3600)).await;
        assert_eq!(gate.status().await["idempotency"], json!({"running": 0, "finished": 0, "bytes": 0}));
        assert_eq!(keyed(&gate, "k", stream).await.header("idempotent-replayed"), None);
        gate.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_repeat_joins_live_and_from_the_first_byte() {
    let (gate, _mock) = one("", [Script::events().send(delta("a")).sleep(secs(5)).send(delta("b")).hang()]).await;
    let _first = keyed(&gate, "k", true).open().await;
    let (mut second, started) = (keyed(&gate, "k", true).open().await, Instant::now());
    assert_eq!((second.next().await, started.elapsed()), (Some(delta("a")), secs(0)));
    assert_eq!((second.next().await, started.elapsed()), (Some(delta("b")), secs(5)));
}

#[tokio::test(start_paused = true)]
async fn a_key_is_for_one_request_of_one_caller() {
    let (gate, mock) = one("", [Script::ok()]).await;
    keyed(&gate, "k", false).key("ann").await;
    assert_eq!(mock.last().header("idempotency-key"), None);
    keyed(&gate, "k", true).key("ann").await.assert_error(422, "idempotency_key_reused", "new key");
    assert_eq!((keyed(&gate, "k", false).key("bob").await.header("idempotent-replayed"), mock.calls()), (None, 2));
    for bad in ["\"\"", &"k".repeat(256)] {
        keyed(&gate, bad, false).await.assert_error(400, "invalid_request", "Idempotency-Key");
    }
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_shared_with_those_who_wait_and_is_not_kept() {
    for (failure, stream) in
        [(Script::error(500).after(secs(1)), false), (Script::events().send(delta("a")).reset(), true)]
    {
        let (gate, mock) = one("retry: {attempts: 1}", [failure, Script::ok()]).await;
        let answers = try_join_all([0, 1].map(|_| keyed(&gate, "k", stream).spawn())).await.unwrap();
        assert!(answers[0].body == answers[1].body && answers[0].text().contains("\"error\""));
        assert_eq!((keyed(&gate, "k", stream).await.content().as_str(), mock.calls()), ("hi", 2));
    }
}

#[tokio::test(start_paused = true)]
async fn a_generation_lingers_for_its_caller_and_is_then_cancelled() {
    let (gate, engine) = simulated("--decode-rate 1", POLICY).await;
    for _ in 0..3 {
        drop(keyed(&gate, "k", true).open().await);
        sleep(secs(9)).await;
    }
    assert_eq!((engine.counts().requests, engine.counts().running), (1, 1));
    sleep(secs(12)).await;
    assert_eq!((engine.counts().aborted, gate.status().await["idempotency"]["bytes"].take()), (1, json!(0)));
    gate.assert_idle().await;
    assert_eq!((keyed(&gate, "k", true).await.content().len(), engine.counts().requests), (200, 2));
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_holds_back_nobody() {
    let event = delta(&"x".repeat(10_000));
    let script = (0..200)
        .fold(Script::events(), |script, _| script.send(event.clone()).sleep(ms(1)))
        .send([STOP, DONE].concat());
    for (size, is_kept) in [("64MiB", true), ("1MiB", false)] {
        let (gate, mock) = under(&format!("idempotency: {{max_size: {size}}}"), [script.clone()]).await;
        let slow = keyed(&gate, "k", true).open().await;
        let started = Instant::now();
        assert!(keyed(&gate, "k", true).await.content().len() == 2_000_000 && started.elapsed() < secs(1));
        assert_eq!((mock.calls(), gate.status().await["idempotency"]["finished"] == 1), (1, is_kept));
        let slow = slow.finish().await;
        assert!(if is_kept {
            slow.content().len() == 2_000_000
        } else {
            slow.stream_error() == "idempotency_key_in_use"
        });
    }
}

#[tokio::test(start_paused = true)]
async fn memory_is_bounded_and_a_running_claim_is_never_evicted() {
    let (gate, mock) = under("idempotency: {max_size: 20KB}", [Script::ok().after(secs(100)), Script::ok()]).await;
    let running = keyed(&gate, "running", false).spawn();
    settle().await;
    for number in 0..100 {
        assert_eq!(keyed(&gate, &number.to_string(), false).await.status, 200);
        assert!(gate.metric("sluicegate_idempotency_bytes").await <= 20_000.0);
    }
    for (key, replayed) in [("99", Some("true")), ("0", None), ("running", Some("true"))] {
        assert_eq!(keyed(&gate, key, false).await.header("idempotent-replayed"), replayed);
    }
    assert_eq!((running.await.unwrap().status.as_u16(), mock.calls()), (200, 102));
}

#[tokio::test(start_paused = true)]
async fn an_answer_too_large_to_keep_still_reaches_its_caller() {
    let body = json!({"data": "x".repeat(3 << 20)}).to_string();
    let (gate, mock) = under("idempotency: {max_size: 4MiB}", [Script::json(200, body.clone())]).await;
    for calls in 1..3 {
        assert!(keyed(&gate, "k", false).await.text() == body && mock.calls() == calls);
    }
}

#[tokio::test(start_paused = true)]
async fn a_form_is_the_same_request_under_another_boundary() {
    let (gate, mock) = one("", [Script::ok()]).await;
    for (boundary, sound, status) in [("one", "a", 200), ("other", "a", 200), ("one", "b", 422)] {
        let form = format!(
            "--{boundary}\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n{sound}\r\n--{boundary}--\r\n"
        );
        let ask = gate.ask("POST", "/v1/audio/transcriptions").header("idempotency-key", "k").body(form);
        let answer = ask.header("content-type", &format!("multipart/form-data; boundary={boundary}")).await;
        assert_eq!((answer.status.as_u16(), mock.calls()), (status, 1));
    }
}
