//! Waiting for a slot.

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn the_queue_is_served_in_order_and_refuses_when_full() {
    let (gate, mock) = one("concurrency: 2, queue: {max_requests: 3}", [Script::ok().after(secs(1))]).await;
    let mut callers = Vec::new();
    for place in 0..5 {
        callers.push(gate.post(CHAT, &chat(&place.to_string())).spawn());
        settle().await;
    }
    let refused = gate.chat().await;
    refused.assert_error(503, "overloaded", "queue is full");
    assert!(refused.header("retry-after").is_some() && refused.header("retry-after-ms").is_some());
    assert_eq!((mock.working(), gate.metric("sluicegate_queue_depth").await), (2, 3.0));

    for (place, caller) in callers.into_iter().enumerate() {
        assert_eq!(caller.await.unwrap().status, 200);
        assert_eq!(mock.seen()[place].text(), chat(&place.to_string()).to_string());
    }
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_wait_ends_at_max_wait_or_at_the_callers_deadline() {
    for (timeout, waited) in [("1h", 5), ("2s", 2)] {
        let (gate, _mock) = one("concurrency: 1, queue: {max_wait: 5s}", [Script::ok().after(secs(100))]).await;
        let _ahead = gate.chat().spawn();
        settle().await;
        let started = Instant::now();
        gate.chat().header("x-sluicegate-timeout", timeout).await.assert_error(503, "queue_timeout", "pool `p`");
        assert_eq!(started.elapsed(), secs(waited));
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_takes_whichever_backend_frees_first() {
    let (gate, _a, _b) = two("concurrency: 1", Script::ok().after(secs(20)), Script::ok().after(secs(1))).await;
    let _ahead = [gate.chat().spawn(), gate.chat().spawn()];
    settle().await;
    let answer = gate.chat().await;
    assert_eq!(answer.backend(), "b");
    assert!(answer.header("server-timing").unwrap().contains("queue;dur=999.000"), "{answer:?}");
}

#[tokio::test(start_paused = true)]
async fn waiters_are_told_when_the_last_backend_goes_down() {
    let (gate, mock) = one("concurrency: 1", [Script::ok().after(secs(100))]).await;
    let _ahead = gate.chat().spawn();
    settle().await;
    mock.page("/health", Script::bare(503));
    let started = Instant::now();
    gate.chat().await.assert_error(503, "no_backend", "health check");
    assert!(started.elapsed() <= secs(2));
}

#[tokio::test(start_paused = true)]
async fn requests_are_held_through_a_cold_start() {
    let net = Net::default();
    let policy = "{pools: {p: {backends: a, queue: {cold_start_wait: 2m, max_wait: 5s}}}, slo: {ttft: 1s}}";
    let gate = net.gate(policy).await;
    let started = Instant::now();
    gate.chat().await.assert_error(503, "no_backend", "cold_start_wait");
    assert_eq!(started.elapsed(), secs(120));

    sleep(secs(20)).await;
    let callers: Vec<_> = (0..20).map(|_| gate.stream().spawn()).collect();
    sleep(secs(60)).await;
    assert_eq!((gate.metric("sluicegate_queue_depth").await, gate.metric("sluicegate_demand").await), (20.0, 20.0));
    net.engine("a", "--startup-delay 30s");
    for caller in callers {
        assert_eq!(caller.await.unwrap().status, 200);
    }
    assert!(started.elapsed() < secs(233));
}

#[tokio::test(start_paused = true)]
async fn a_pool_may_start_with_no_backends_and_be_given_one() {
    let net = Net::default();
    let gate = net.gate("pools: {p: {queue: {cold_start_wait: 2m}}}").await;
    let caller = gate.chat().spawn();
    sleep(secs(60)).await;
    net.mock("a", [Script::ok()]);
    gate.core.reload("pools: {p: {backends: a, queue: {cold_start_wait: 2m}}}");
    assert_eq!(caller.await.unwrap().status, 200);
}
