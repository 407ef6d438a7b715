//! What the live page is told. `tests/e2e` has a browser look at it.

use crate::support::*;

async fn live(gate: &Gate, query: &str) -> Value {
    gate.admin(&format!("/page/live?{query}")).await.json()
}

/// Its first token comes after `prefill` ms, and its last 10 ms later.
fn answer(prefill: u64) -> Script {
    Script::events()
        .sleep(ms(prefill))
        .send(delta("a"))
        .sleep(ms(10))
        .send(delta("b"))
        .send(STOP)
        .send(USAGE)
        .send(DONE)
}

#[tokio::test(start_paused = true)]
async fn times_are_kept_by_tenant_and_judged_against_the_targets() {
    let (gate, mock) =
        under("identity: {}, tenants: {a: {}, default: {}}, slo: {ttft: 150ms, itl: 1s}", [answer(100)]).await;
    for number in 0..100 {
        mock.answer([answer(if number < 90 { 100 } else { 400 })]);
        gate.post(CHAT, &streamed("a secret")).tenant(if number < 90 { "a" } else { "stranger" }).await;
    }
    let all = live(&gate, "").await;
    assert_eq!(all["times_ms"]["ttft"], json!({"p50": 100.0, "p95": 400.0, "p99": 400.0}));
    assert_eq!(
        all["phases_ms"],
        json!({"p50": {"prefill": 100.0, "decode": 10.0}, "p99": {"prefill": 400.0, "decode": 10.0}})
    );
    assert!(
        all["bottleneck"]["evidence"]
            .as_str()
            .unwrap()
            .starts_with("10% of requests miss the target for the first token")
    );
    assert_eq!((&all["groups"][1]["tenant"], &all["slowest"][0]["total_ms"]), (&json!("default"), &json!(410.0)));
    assert!(!all.to_string().contains("secret") && !all.to_string().contains("stranger"));
    assert_eq!(gate.metric(r#"sluicegate_slo_requests_total{pool="p",result="missed",target="ttft"}"#).await, 10.0);

    let own = live(&gate, "tenant=a").await;
    assert_eq!(
        (&own["requests"], &own["bottleneck"]["hurts"], &own["slowest"][0]["total_ms"]),
        (&json!(90), &json!(false), &json!(110.0))
    );
    assert_eq!(own["measured"]["prefill_rate"], 53.85);
    sleep(secs(120)).await;
    assert_eq!([&live(&gate, "window=60").await["requests"], &live(&gate, "window=9999").await["requests"]], [0, 100]);
}

#[tokio::test(start_paused = true)]
async fn under_heavy_traffic_counts_are_exact_and_times_are_sampled() {
    let (gate, mock) = one("concurrency: 2000", (0..2000).map(answer)).await;
    let streams: Vec<_> = (0..2000).map(|_| gate.stream().spawn()).collect();
    for stream in streams {
        stream.await.unwrap();
    }
    let all = live(&gate, "").await;
    assert_eq!((all["requests"].as_u64(), mock.calls()), (Some(2000), 2000));
    // Six standard errors of the median of 512.
    assert!((all["times_ms"]["ttft"]["p50"].as_f64().unwrap() - 1000.0).abs() < 250.0);
}

#[tokio::test(start_paused = true)]
async fn each_view_lists_its_own_slowest_requests_and_latest_failures() {
    let (gate, mock) = under("identity: {}, tenants: {a: {}, b: {}}", [answer(0)]).await;
    let (mut random, mut totals) = (fastrand::Rng::with_seed(1), Vec::new());
    // A request and a failure every 20 s, which leaves the last three within a minute.
    let began = tokio::time::Instant::now();
    for number in 0..40 {
        tokio::time::sleep_until(began + secs(20 * number + 1)).await;
        let (tenant, prefill) = if number < 20 { ("a", random.u64(..500)) } else { ("b", random.u64(500..900)) };
        mock.answer([answer(prefill)]);
        gate.post(CHAT, &streamed("hello")).tenant(tenant).await;
        gate.post(CHAT, &json!([])).tenant(tenant).await;
        totals.push(prefill as f64 + 10.0);
    }
    for (query, numbers) in [("window=900", 0..40), ("window=900&tenant=a", 0..20), ("window=60", 37..40)] {
        let view = live(&gate, query).await;
        let listed = |list: &str, key: &str| {
            view[list].as_array().unwrap().iter().map(|it| it[key].as_f64().unwrap()).collect::<Vec<_>>()
        };
        let mut slowest = totals[numbers.clone()].to_vec();
        slowest.sort_by(|a, b| b.total_cmp(a));
        slowest.truncate(5);
        assert_eq!(listed("slowest", "total_ms"), slowest, "{query}");
        let rounds_ago: Vec<_> = listed("failed", "age_s").iter().map(|age| (age / 20.0).round()).collect();
        assert_eq!(rounds_ago, numbers.rev().take(5).map(|it| (39 - it) as f64).collect::<Vec<_>>(), "{query}");
    }
}

#[tokio::test(start_paused = true)]
async fn retries_are_blamed_for_the_time_that_failed_attempts_take() {
    let (gate, _mock) = one("", [Script::error(500).after(secs(2)), answer(100)]).await;
    gate.stream().await;
    assert_eq!(live(&gate, "").await["bottleneck"]["cause"], "retries");
}

#[tokio::test(start_paused = true)]
async fn cold_starts_are_kept_apart() {
    let net = Net::default();
    let gate = net.gate("pools: {p: {backends: a, queue: {cold_start_wait: 1m}}}").await;
    gate.stream().await;
    assert_eq!(live(&gate, "").await["bottleneck"]["cause"], "cold_start");
    sleep(secs(400)).await;
    let held = gate.stream().spawn();
    sleep(secs(20)).await;
    net.mock("a", [answer(100)]);
    held.await.unwrap();
    gate.stream().await;
    let all = live(&gate, "").await;
    assert_eq!(
        [&all["bottleneck"]["cause"], &all["cold_starts"], &all["times_ms"]["ttft"]["p99"]],
        [&json!("cold_start"), &json!(1), &json!(100.0)]
    );
    assert!(all["cold_start_ms"]["p50"].as_f64() >= Some(20_000.0));
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_refuses_is_queue_bound_however_fast_the_rest_are_served() {
    let (gate, _mock) = one("concurrency: 1, queue: {max_wait: 0s}", [answer(100)]).await;
    tokio::join!(gate.stream().into_future(), gate.stream().into_future());
    let all = live(&gate, "").await;
    assert_eq!([&all["bottleneck"]["cause"], &all["failed"][0]["outcome"]], ["queue", "overloaded"]);
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_gives_up_waiting_is_shown_and_has_missed_its_target() {
    let (gate, _mock) = under("slo: {ttft: 1s}", [Script::events().hang()]).await;
    for patience in [500, 2000] {
        assert!(tokio::time::timeout(ms(patience), gate.stream()).await.is_err());
    }
    settle().await;
    assert_eq!(live(&gate, "").await["failures"], json!({"client_gone": 2}));
    assert_eq!(gate.metric(r#"sluicegate_slo_requests_total{pool="p",result="missed""#).await, 1.0);
}
