//! What opens a circuit breaker, and what closes it.

use crate::support::*;

const ONCE: &str = "retry: {attempts: 1}";

/// A gateway whose only backend has just had its breaker opened.
async fn opened() -> (Gate, Mock) {
    let (gate, mock) = one(ONCE, [Script::error(500)]).await;
    for caller in ["a", "b", "c", "d", "e"] {
        assert_eq!(gate.chat().key(caller).await.status, 500);
    }
    (gate, mock)
}

#[tokio::test(start_paused = true)]
async fn with_every_breaker_open_requests_fail_at_once() {
    let (gate, mock) = opened().await;
    let started = Instant::now();
    let answer = gate.chat().await;
    answer.assert_error(503, "circuit_open", "pool `p`");
    assert_eq!((started.elapsed(), mock.calls()), (Duration::ZERO, 5));
    let wait: u64 = answer.header("retry-after-ms").unwrap().parse().unwrap();
    assert!((4000..=7500).contains(&wait) && answer.header("x-should-retry") == Some("true"), "{wait}");
    assert_eq!(gate.ask("GET", "/health").await.status, 503);
}

#[tokio::test(start_paused = true)]
async fn callers_errors_and_a_busy_engine_do_not_open_it() {
    for status in [400, 401, 404, 429, 501, 503] {
        let (gate, mock) = one(ONCE, [Script::error(status)]).await;
        for _ in 0..25 {
            let answer = gate.chat().await;
            assert_eq!(
                (answer.status.as_u16(), &answer.json()["error"]["message"]),
                (status, &json!("the engine's words"))
            );
        }
        mock.answer([Script::ok()]);
        assert_eq!(gate.chat().await.status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn callers_errors_do_not_hide_failures() {
    let (gate, _mock) = one(ONCE, [500, 400].repeat(5).into_iter().map(Script::error)).await;
    for _ in 0..9 {
        gate.chat().await;
    }
    assert_eq!(gate.backend(0).await["breaker"], "open");
}

#[tokio::test(start_paused = true)]
async fn a_probe_decides_only_if_it_succeeds_or_fails() {
    for (script, after) in [(Script::ok(), "closed"), (Script::error(500), "open"), (Script::error(400), "half_open")] {
        let (gate, mock) = opened().await;
        sleep(secs(5)).await;
        mock.answer([script]);
        gate.chat().await;
        assert_eq!((mock.calls(), &gate.backend(0).await["breaker"]), (6, &json!(after)));
    }
}

#[tokio::test(start_paused = true)]
async fn there_is_one_probe_at_a_time_and_a_cancelled_one_is_released() {
    let (gate, mock) = opened().await;
    sleep(secs(5)).await;
    mock.answer([Script::ok().after(secs(20)), Script::events().send(delta("a")).hang()]);
    let probe = gate.chat().spawn();
    settle().await;
    gate.chat().await.assert_error(503, "circuit_open", "");
    probe.abort();
    settle().await;

    // A stream passes the probe with its first event.
    let _stream = gate.stream().open().await;
    assert_eq!(gate.backend(0).await["breaker"], "closed");
}

#[tokio::test(start_paused = true)]
async fn a_callers_own_timeout_cannot_open_it() {
    let (gate, _mock) = one("breaker: {failures: 1}", [Script::ok().after(secs(1))]).await;
    gate.chat().header("x-sluicegate-timeout", "10ms").await.assert_error(
        504,
        "backend_timeout",
        "x-sluicegate-timeout",
    );
    assert_eq!(gate.chat().await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn an_open_backend_is_passed_over() {
    let (gate, a, b) = two("", Script::error(500), Script::ok()).await;
    for _ in 0..30 {
        assert_eq!(gate.chat().await.status, 200);
    }
    assert_eq!((a.calls(), b.calls()), (5, 30));
}

#[tokio::test(start_paused = true)]
async fn a_waiter_is_given_a_backend_whose_cooldown_ends() {
    let (gate, a, _b) =
        two("concurrency: 1, breaker: {failures: 1}", Script::error(500), Script::ok().after(secs(25))).await;
    let _long = gate.chat().spawn();
    sleep(secs(1)).await;
    a.answer([Script::ok()]);
    let started = Instant::now();
    assert_eq!((gate.chat().await.backend(), started.elapsed().as_secs()), ("a", 4));
}

#[tokio::test(start_paused = true)]
async fn one_bad_request_does_not_make_a_streak() {
    let (gate, mock) = one("breaker: {failures: 2}", [Script::error(500)]).await;
    assert_eq!((gate.chat().await.status.as_u16(), mock.calls()), (500, 3));
    assert_eq!(gate.backend(0).await["breaker"], "closed");
}

#[tokio::test(start_paused = true)]
async fn time_lost_in_the_queue_is_not_held_against_the_backend() {
    let (gate, _mock) =
        one("concurrency: 1, timeouts: {total: 10s}, breaker: {failures: 1}", [Script::ok().after(secs(8))]).await;
    let _ahead = gate.chat().spawn();
    settle().await;
    gate.chat().await.assert_error(504, "backend_timeout", "timeouts.total");
    assert_eq!(gate.backend(0).await["breaker"], "closed");
}

#[tokio::test(start_paused = true)]
async fn a_long_probe_does_not_keep_it_shut() {
    let (gate, mock) = opened().await;
    sleep(secs(5)).await;
    mock.answer([Script::ok().after(secs(600)), Script::ok()]);
    let _probe = gate.chat().spawn();
    sleep(secs(6)).await;
    assert_eq!(gate.chat().await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_has_restarted_begins_afresh() {
    let (gate, _mock) = one("breaker: {failures: 1, cooldown: 1h}", [Script::error(500)]).await;
    gate.chat().await;
    gate.net().kill("a");
    sleep(secs(3)).await;
    gate.net().mock("a", [Script::ok()]);
    sleep(secs(1)).await;
    assert_eq!(gate.chat().await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn the_cooldown_grows_while_probes_fail() {
    let (gate, mock) = opened().await;
    let started = Instant::now();
    for _ in 0..400 {
        sleep(secs(1)).await;
        gate.chat().await;
    }
    let probes: Vec<_> = mock.seen()[5..].iter().map(|seen| (seen.at - started).as_secs()).collect();
    assert_eq!(probes, [5, 15, 35, 75, 155, 235, 315, 395]);
}

#[tokio::test(start_paused = true)]
async fn failures_in_the_middle_of_a_stream_count() {
    let (gate, _mock) = one(ONCE, [Script::events().send(delta("a")).reset()]).await;
    for _ in 0..5 {
        gate.stream().await;
    }
    assert_eq!(gate.backend(0).await["breaker"], "open");
}

#[tokio::test(start_paused = true)]
async fn one_callers_poisonous_request_opens_no_breaker() {
    for varies in [false, true] {
        let (gate, a, b) = two("", Script::ok(), Script::ok()).await;
        gate.chat().key("other").await;
        for mock in [&a, &b] {
            mock.answer([Script::error(500)]);
        }
        for number in 0..40 {
            assert!(
                gate.post(CHAT, &chat(&(if varies { number } else { 0 }).to_string())).await.status.is_server_error()
            );
        }
        assert!(varies || a.calls() + b.calls() < 15);
        assert_eq!(gate.metric("sluicegate_backend_breaker_open").await, 0.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_much_slower_engine_is_ejected_but_never_most_of_a_pool() {
    for (flag, slow, ejected) in [
        ("--decode-rate 5", "a", 1.0),
        ("--prefill-rate 500", "a", 1.0),
        ("--decode-rate 20", "a", 0.0),
        ("--decode-rate 5", "abc", 0.0),
    ] {
        let gate = fleet("", "routing: round_robin, breaker: {cooldown: 1h}").await;
        for name in slow.chars() {
            gate.net().engine(&name.to_string(), flag);
        }
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..60 {
            assert_eq!(gate.post(CHAT, &sized(&mut random, 1000, 10, true)).await.status, 200);
        }
        assert_eq!(gate.metric("sluicegate_backend_breaker_open").await, ejected, "{flag} on {slow}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_not_blamed_on_its_callers() {
    let (gate, a, b) = two("", Script::ok(), Script::ok()).await;
    for number in 0..30 {
        if number == 4 {
            a.answer([Script::error(500)]);
            b.answer([Script::error(500)]);
        }
        gate.post(CHAT, &chat(&number.to_string())).key(["ann", "bob"][number % 2]).await;
    }
    assert_eq!(gate.metric("sluicegate_backend_breaker_open").await, 2.0);
}

#[tokio::test(start_paused = true)]
async fn long_prompts_for_short_answers_do_not_make_an_engine_an_outlier() {
    for (slow_flags, long_for_all, ejected) in [("", false, 0.0), ("", true, 0.0), ("--prefill-rate 100", true, 1.0)] {
        let gate = fleet("--prefill-rate 1000", "routing: round_robin, breaker: {cooldown: 1h}").await;
        if !slow_flags.is_empty() {
            gate.net().engine("a", slow_flags);
        }
        let mut random = fastrand::Rng::with_seed(1);
        for turn in 0..48 {
            let prompt = if long_for_all || turn % 4 == 0 { 4000 } else { 20 };
            assert_eq!(gate.post(CHAT, &sized(&mut random, prompt, 10, false)).await.status, 200);
        }
        assert_eq!(gate.metric("sluicegate_backend_breaker_open").await, ejected, "{slow_flags} {long_for_all}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_engine_that_hangs_is_noticed_though_its_callers_leave_first() {
    let hung = [
        (Script::events().hang(), true),
        (Script::events().send(ROLE).hang(), true),
        (Script::ok().after(secs(999)), false),
    ];
    for (script, stream) in hung {
        let settings = "timeouts: {first_token: 10s, total: 20s}, breaker: {cooldown: 1h}";
        let (gate, a, _b) = two(settings, script, Script::ok()).await;
        for number in 0..40 {
            let body = with(chat(&number.to_string()), "stream", stream);
            drop(tokio::time::timeout(secs(3), gate.post(CHAT, &body)).await);
            settle().await;
        }
        assert_eq!(gate.backend(0).await["breaker"], "open", "{stream}");
        assert!(a.calls() <= 12, "{}", a.calls());
    }
}

#[tokio::test(start_paused = true)]
async fn callers_that_leave_an_engine_which_serves_others_do_not_open_it() {
    let scripts = [Script::events().hang(), Script::events().hang(), Script::ok()];
    let (gate, _mock) =
        one("timeouts: {first_token: 10s}, breaker: {failures: 1, cooldown: 1h}", scripts.into_iter().cycle().take(30))
            .await;
    for _ in 0..30 {
        drop(tokio::time::timeout(secs(3), gate.stream()).await);
        settle().await;
    }
    assert_eq!(gate.backend(0).await["breaker"], "closed");
}
