//! Trying again before the first event.

use crate::support::*;

const NO_BREAKER: &str = "breaker: {failures: 1M, failure_rate: 1}";

#[tokio::test(start_paused = true)]
async fn any_failure_before_the_first_event_moves_to_another_backend() {
    let failures = [500, 502, 503, 429, 424].map(Script::error).into_iter().chain([
        Script::dropped(),
        Script::events().send(":\n\n").reset(),
        Script::events().hang(),
        Script::bare(200).send("{\"choices\":").reset(),
    ]);
    for failure in failures {
        let (gate, a, _b) =
            two("timeouts: {first_token: 30s}", failure, Script::events().send(delta("a")).send(DONE)).await;
        let answer = gate.stream().await;
        assert_eq!((answer.text(), answer.backend()), (&*(delta("a") + DONE), "b"));
        assert_eq!(answer.header("x-sluicegate-attempts"), Some("2"));
        gate.assert_idle().await;
        assert_eq!((a.calls(), a.working()), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn a_callers_error_keeps_its_status_and_body_and_is_not_retried() {
    let (gate, _a, b) = two("", Script::json(400, capture("error-context.json")), Script::ok()).await;
    let answer = gate.chat().await;
    assert_eq!((answer.status.as_u16(), answer.text(), b.calls()), (400, &*capture("error-context.json"), 0));
}

#[tokio::test(start_paused = true)]
async fn spent_retries_tell_the_sdk_not_to_start_over() {
    let (gate, mock) = one("", [Script::error(500)]).await;
    let answer = gate.chat().await;
    assert_eq!((answer.status.as_u16(), answer.header("x-should-retry"), mock.calls()), (500, Some("false"), 3));
}

#[tokio::test(start_paused = true)]
async fn backoff_grows_and_is_jittered() {
    let mut firsts = std::collections::HashSet::new();
    for _ in 0..20 {
        let (gate, mock) = one("", [Script::error(500)]).await;
        gate.chat().await;
        let gaps: Vec<_> = mock.seen().windows(2).map(|pair| (pair[1].at - pair[0].at).as_millis()).collect();
        assert!((12..=39).contains(&gaps[0]) && (25..=76).contains(&gaps[1]), "{gaps:?}");
        firsts.insert(gaps[0]);
    }
    assert!(firsts.len() > 3);
}

#[tokio::test(start_paused = true)]
async fn a_failing_fleet_sees_at_most_a_quarter_more_calls() {
    for (failure, gap) in
        [(Script::error(500), 0), (Script::error(500), 1000), (Script::error(503), 0), (Script::dropped(), 0)]
    {
        let (gate, a, b) = two(NO_BREAKER, failure.clone(), failure).await;
        for _ in 0..400 {
            assert!(gate.chat().await.status.is_server_error());
            sleep(ms(gap)).await;
        }
        assert!((480..=500).contains(&(a.calls() + b.calls())), "{} calls", a.calls() + b.calls());
    }
}

#[tokio::test(start_paused = true)]
async fn moving_off_a_dead_engine_needs_no_budget() {
    let settings = format!("{NO_BREAKER}, concurrency: 30, retry: {{budget: 0}}, health: {{interval: 1h}}");
    let (gate, a, _b) = two(&settings, Script::ok().after(secs(20)), Script::ok()).await;
    let callers: Vec<_> = (0..60).map(|_| gate.chat().spawn()).collect();
    sleep(secs(5)).await;
    assert_eq!(a.working(), 30);
    gate.net().kill("a");
    for caller in callers {
        assert_eq!(caller.await.unwrap().status, 200);
    }
    for _ in 0..60 {
        assert_eq!(gate.chat().await.status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn an_engines_retry_after_is_waited_out_or_passed_on() {
    let busy = |seconds| Script::error(429).header("retry-after", seconds);
    let (gate, mock) = one("", [busy("2"), Script::ok(), busy("30"), busy("3600"), busy("2")]).await;
    assert_eq!(gate.chat().await.status, 200);
    assert_eq!((mock.seen()[1].at - mock.seen()[0].at).as_secs(), 2);

    let started = Instant::now();
    for (timeout, retry_after, should_retry) in [("1h", "30", "true"), ("1h", "60", "false"), ("1s", "2", "true")] {
        let answer = gate.chat().header("x-sluicegate-timeout", timeout).await;
        assert_eq!(
            (answer.header("retry-after"), answer.header("x-should-retry")),
            (Some(retry_after), Some(should_retry))
        );
    }
    assert_eq!((started.elapsed(), mock.calls()), (Duration::ZERO, 5));
}

#[tokio::test(start_paused = true)]
async fn one_engines_retry_after_does_not_delay_another() {
    let (gate, _a, _b) = two("", Script::error(503).header("retry-after", "30"), Script::ok()).await;
    let started = Instant::now();
    assert_eq!(gate.chat().await.status, 200);
    assert!(started.elapsed() < ms(50));
}

#[tokio::test(start_paused = true)]
async fn all_attempts_share_one_deadline() {
    let (gate, mock) = one("timeouts: {first_token: 4s, total: 6s}", [Script::events().hang()]).await;
    let started = Instant::now();
    let answer = gate.stream().await;
    answer.assert_error(504, "backend_timeout", "timeouts.total");
    assert_eq!((started.elapsed(), answer.header("x-should-retry")), (secs(6), Some("false")));
    gate.assert_idle().await;
    assert_eq!((mock.calls(), mock.working()), (2, 0));
}

#[tokio::test(start_paused = true)]
async fn connections_are_kept_for_less_than_five_seconds() {
    let (gate, mock) =
        one("", [Script::ok(), Script::events().send(delta("a")).send(DONE).sleep(ms(5)), Script::ok()]).await;
    for pause in [3000, 3000, 4900, 0] {
        gate.stream().await;
        sleep(ms(pause)).await;
    }
    let connections: Vec<usize> = mock.seen().iter().map(|seen| seen.connection).collect();
    assert!(
        connections[..3].iter().all(|id| *id == connections[0]) && connections[3] != connections[0],
        "{connections:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_stale_keep_alive_is_replaced_without_blame() {
    let (gate, mock) =
        one("retry: {attempts: 1}, breaker: {failures: 1}", [Script::ok(), Script::dropped(), Script::ok()]).await;
    gate.chat().await;
    let answer = gate.chat().await;
    assert_eq!((answer.status.as_u16(), answer.header("x-sluicegate-attempts")), (200, Some("1")));
    assert_eq!((mock.calls(), &gate.backend(0).await["failures"]), (3, &json!(0)));
}
