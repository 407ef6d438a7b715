//! A second attempt, for a first token that is late.

use crate::support::*;

fn after(millis: u64, text: &str) -> Script {
    Script::events().sleep(ms(millis)).send(delta(text)).sleep(secs(1)).send([STOP, DONE].concat())
}

const HEDGE: &str = "retry: {hedge_after: 200ms}";

#[tokio::test(start_paused = true)]
async fn the_first_to_answer_wins_and_the_other_is_cancelled() {
    for (first, second, text, millis, calls) in [
        (after(100, "a"), after(0, "b"), "a", 100, 0),
        (after(5000, "a"), after(50, "b"), "b", 250, 1),
        (after(300, "a"), after(5000, "b"), "a", 300, 1),
        (after(300, "a"), Script::error(500), "a", 300, 1),
        (Script::error(500).after(ms(250)), after(100, "b"), "b", 300, 1),
    ] {
        let ((gate, a, b), started) = (two(HEDGE, first, second).await, Instant::now());
        let open = gate.stream().open().await;
        assert_eq!((started.elapsed(), open.answer.backend()), (ms(millis), text));
        settle().await;
        assert_eq!((a.working() + b.working(), b.calls()), (1, calls));
        assert_eq!(
            (open.finish().await.content().as_str(), &gate.last_record()["attempts"]),
            (text, &json!(1 + calls))
        );
        assert_eq!(gate.metric("sluicegate_retry_amplification").await, (1 + calls) as f64);
        gate.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn it_needs_spare_capacity_and_the_budget() {
    let (gate, a, b) = two(&format!("concurrency: 1, {HEDGE}"), after(1000, "a"), after(1000, "b")).await;
    let other = gate.stream().spawn();
    assert!(gate.stream().await.status == 200 && other.await.unwrap().status == 200);
    assert_eq!((a.calls() + b.calls(), gate.metric("sluicegate_retry_amplification").await), (2, 1.0));

    for _ in 0..100 {
        gate.stream().await;
    }
    assert!((122..=132).contains(&(a.calls() + b.calls())), "{}", a.calls() + b.calls());
}

#[tokio::test(start_paused = true)]
async fn a_percentile_follows_the_pools_own_first_tokens() {
    let (gate, a, b) = two("retry: {hedge_after: p95}", after(100, "a"), after(100, "b")).await;
    for _ in 0..30 {
        gate.stream().await;
    }
    assert_eq!(a.calls() + b.calls(), 30);
    a.answer([after(5000, "a")]);
    let started = Instant::now();
    assert_eq!((gate.stream().open().await.answer.backend(), started.elapsed()), ("b", ms(201)));
}

#[tokio::test(start_paused = true)]
async fn a_hedge_that_won_is_resumed_and_an_engine_that_always_loses_is_ejected() {
    let gate = fleet("", &format!("routing: round_robin, {HEDGE}")).await;
    gate.net().engine("a", "--fault stall");
    gate.net().engine("b", "--fault reset,after=3,first=1");
    for _ in 0..24 {
        assert!(gate.stream().await.text().ends_with(DONE));
    }
    assert_eq!(gate.log()[0]["failures"][0]["purpose"], "hedge");
    while gate.backend(0).await["breaker"] == "closed" {
        assert!(gate.stream().await.status == 200 && gate.log().len() < 40);
    }
    let before = gate.backend(0).await["attempts"].as_u64().unwrap();
    for _ in 0..60 {
        gate.stream().await;
    }
    assert_eq!(gate.backend(0).await["attempts"], before + 1);
}

#[tokio::test(start_paused = true)]
async fn a_hedge_counts_among_the_attempts() {
    let failing = |millis| Script::error(500).after(ms(millis));
    let broken = || Script::events().sleep(ms(300)).send(delta("a")).reset();
    for (first, second) in [
        (failing(500), failing(0)),
        (failing(250), failing(500)),
        (broken(), after(5000, "b")),
        (after(5000, "a"), broken()),
    ] {
        let (gate, a, b) = two("engine: vllm, retry: {hedge_after: 200ms, attempts: 2}", first, second).await;
        assert!(!gate.stream().await.text().ends_with(DONE));
        assert_eq!((a.calls(), b.calls(), &gate.last_record()["attempts"]), (1, 1, &json!(2)));
        gate.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_avoids_the_backend_that_failed_the_hedge() {
    for (first, hedge) in [(500, 0), (250, 500)] {
        let net = Net::default();
        let failing = [("a", first), ("b", hedge)].map(|(name, at)| net.mock(name, [Script::error(500).after(ms(at))]));
        net.mock("c", [after(0, "c")]);
        let backends = "[{url: a, weight: 100}, {url: b, weight: 50}, c]";
        let gate = net.gate(&format!("pools: {{p: {{backends: {backends}, routing: round_robin, {HEDGE}}}}}")).await;
        assert_eq!(gate.stream().await.content(), "c");
        assert_eq!(failing.map(|mock| mock.calls()), [1, 1]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_that_finds_no_room_spends_no_attempt() {
    let (gate, mock) =
        one("retry: {hedge_after: 200ms, attempts: 2}", [Script::error(500).after(ms(500)), after(0, "a")]).await;
    assert_eq!((gate.stream().await.content().as_str(), mock.calls()), ("a", 2));
}
