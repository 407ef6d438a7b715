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
async fn a_cold_start_has_one_verdict() {
    let net = Net::default();
    let gate = net.gate("{pools: {p: {backends: a, queue: {cold_start_wait: 1m}}}, slo: {ttft: 1s}}").await;
    gate.stream().await;
    assert_eq!(live(&gate, "").await["bottleneck"]["cause"], "cold_start");
    sleep(secs(400)).await;
    let held = gate.stream().spawn();
    sleep(secs(20)).await;
    let waiting = live(&gate, "").await;
    let evidence = waiting["bottleneck"]["evidence"].as_str().unwrap();
    assert!(evidence.starts_with("1 request is waiting for an engine to start."), "{evidence}");
    assert!(evidence.contains("http://a is down"), "{evidence}");
    assert_eq!((&waiting["slo"]["ttft"]["overdue"], &waiting["unusable_backends"]), (&json!(1), &json!([])));
    net.mock("a", [answer(100)]);
    held.await.unwrap();
    gate.stream().await;
    let all = live(&gate, "").await;
    assert_eq!([&all["bottleneck"]["cause"], &all["cold_starts"]], [&json!("cold_start"), &json!(1)]);
    assert_eq!(all["slo"]["ttft"], json!({"met": 1, "missed": 1, "overdue": 0}));
    assert!(all["times_ms"]["ttft"]["p95"].as_f64() >= Some(20_000.0));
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
    let all = live(&gate, "").await;
    assert_eq!(all["failures"], json!({"client_gone": 2}));
    assert_eq!(all["slo"]["ttft"], json!({"met": 0, "missed": 1, "overdue": 0}));
    assert_eq!((&all["times_ms"]["ttft"]["p95"], &all["bottleneck"]["verdict"]), (&json!(2000.0), &json!("Stalled")));
    assert_eq!(gate.metric(r#"sluicegate_slo_requests_total{pool="p",result="missed""#).await, 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_hang_is_a_miss_while_it_lasts_and_names_its_backend() {
    const OVERDUE: &str = r#"sluicegate_slo_overdue_requests{pool="p",target="ttft"}"#;
    // Before its headers, before its first token, and past the keep-alive that sends the caller headers.
    for (hang, seconds) in
        [(answer(0).after(secs(999)), 6), (Script::events().hang(), 6), (Script::events().hang(), 50)]
    {
        let (gate, mock) = under("slo: {ttft: 1s}", [answer(100)]).await;
        for _ in 0..100 {
            gate.stream().await;
        }
        mock.answer([hang]);
        let hung = gate.stream().spawn();
        sleep(ms(900)).await;
        assert_eq!((&live(&gate, "").await["bottleneck"]["hurts"], gate.metric(OVERDUE).await), (&json!(false), 0.0));
        sleep(secs(seconds)).await;
        let all = live(&gate, "").await;
        let expected = format!("1 request is waiting on http://a, with no progress for up to {seconds} s.");
        assert_eq!(all["bottleneck"]["evidence"], expected);
        assert_eq!(all["slo"]["ttft"], json!({"met": 100, "missed": 0, "overdue": 1}));
        assert_eq!((&all["waiting"][0]["missed"], gate.metric(OVERDUE).await), (&json!(["ttft"]), 1.0));

        hung.abort();
        sleep(ms(10)).await;
        assert_eq!(live(&gate, "").await["slo"]["ttft"], json!({"met": 100, "missed": 1, "overdue": 0}));
        assert_eq!(gate.metric(r#"sluicegate_slo_requests_total{pool="p",result="missed""#).await, 1.0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_stream_is_not_overdue_for_its_first_token_until_it_stalls() {
    let steady = (0..20).fold(Script::events().send(ROLE), |script, _| script.sleep(ms(500)).send(delta("a")));
    let (gate, _mock) = under("slo: {ttft: 1s}", [steady.hang()]).await;
    let _stream = gate.stream().spawn();
    sleep(secs(9)).await;
    let all = live(&gate, "").await;
    assert_eq!([&all["slo"]["ttft"]["overdue"], &all["waiting"][0]["ttft_ms"]], [&json!(0), &json!(500.0)]);
    assert_eq!(all["bottleneck"]["verdict"], "Decode-bound");
    sleep(secs(7)).await;
    assert_eq!(live(&gate, "").await["bottleneck"]["verdict"], "Stalled");
}

#[tokio::test(start_paused = true)]
async fn a_request_that_times_out_past_its_target_has_missed_it() {
    let (gate, _mock) = one("timeouts: {first_token: 2s}, slo: {ttft: 1s, total: 1m}", [Script::events().hang()]).await;
    gate.stream().await;
    let all = live(&gate, "").await;
    assert_eq!([&all["slo"]["ttft"]["missed"], &all["slo"]["total"]["met"]], [1, 0]);
    assert_eq!(gate.metric(r#"sluicegate_slo_requests_total{pool="p",result="missed""#).await, 1.0);
    assert_eq!(all["bottleneck"]["hurts"], true);
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_the_verdict_however_well_the_window_went() {
    let net = Net::default();
    let mocks = ["a", "b"].map(|name| net.mock(name, [answer(100)]));
    let gate = net.gate("pools: {p: {backends: [a, b]}, q: {backends: c, models: x}}").await;
    gate.stream().await;
    let of_pool = async || live(&gate, "pool=p").await;
    assert_eq!(of_pool().await["bottleneck"]["hurts"], false);
    for (mock, verdict) in mocks.iter().zip(["Prefill-bound", "Outage"]) {
        mock.page("/health", Script::error(503));
        sleep(secs(30)).await;
        let view = of_pool().await;
        assert_eq!(view["bottleneck"]["verdict"], verdict);
        let [first, other_pool] = [0, 1].map(|at| view["unusable_backends"][at].to_string());
        assert!(first.contains("http://a is down") && other_pool.contains("q has no usable backend"), "{view}");
    }
    assert!(of_pool().await["bottleneck"]["evidence"].as_str().unwrap().contains("http://b is down"));
}

#[tokio::test(start_paused = true)]
async fn failures_that_have_just_begun_are_not_hidden_by_a_healthy_window() {
    let (gate, mock) = one("retry: {attempts: 1}, breaker: {failures: 100}", [answer(100)]).await;
    for _ in 0..200 {
        gate.stream().await;
    }
    sleep(secs(60)).await;
    mock.answer([Script::error(500)]);
    for _ in 0..3 {
        gate.stream().await;
    }
    let evidence = live(&gate, "").await["bottleneck"]["evidence"].to_string();
    assert!(evidence.contains("This has just begun. 100% of requests fail. The latest, on http://a"), "{evidence}");
}

#[tokio::test(start_paused = true)]
async fn retried_requests_and_slow_first_tokens_are_listed() {
    let long = Script::events().send(delta("a")).sleep(secs(3)).send(STOP).send(DONE);
    let (gate, _mock) = one("", [long, answer(900), Script::error(500), answer(10)]).await;
    for _ in 0..3 {
        gate.stream().await;
    }
    let all = live(&gate, "").await;
    assert_eq!([&all["slowest"][0]["total_ms"], &all["slowest_first_tokens"][0]["ttft_ms"]], [3000.0, 900.0]);
    let attempt = &all["retried"][0]["failed_attempts"][0];
    assert_eq!([&attempt["backend"], &attempt["followed_by"]], ["http://a", "retry"]);
    assert_eq!([&all["retries"], &all["resumed"]], [&json!(1), &json!([])]);
}

#[tokio::test(start_paused = true)]
async fn a_pool_filter_keeps_the_refusals_that_came_before_routing() {
    let (gate, _mock) = under("identity: {}, tenants: {a: {limits: {requests: 1/h}}, b: {}}", [answer(0)]).await;
    for tenant in ["a", "a", "b"] {
        gate.stream().tenant(tenant).await;
    }
    let view = live(&gate, "pool=p&tenant=a").await;
    assert_eq!(
        [&view["unrouted_failures"], &view["failed"][0]["outcome"]],
        [&json!({"rate_limited": 1}), &json!("rate_limited")]
    );
    assert_eq!(live(&gate, "pool=p&tenant=b").await["unrouted_failures"], json!({}));
}

#[tokio::test(start_paused = true)]
async fn the_planner_reproduces_the_wait_of_callers_that_fill_a_pool() {
    let (gate, _engine) = simulated("--decode-rate 50", "pools: {p: {backends: a, concurrency: 2}}").await;
    let user = async || {
        for _ in 0..50 {
            gate.post(CHAT, &with(streamed("hello"), "max_tokens", 50)).await;
        }
    };
    tokio::join!(user(), user(), user(), user());
    let all = live(&gate, "").await;
    let inputs = all["measured"].as_object().unwrap().iter().filter(|(_, value)| !value.is_null());
    let query: Vec<_> = inputs.map(|(name, value)| format!("{name}={}", value.to_string().trim_matches('"'))).collect();
    let plan = gate.admin(&format!("/page/plan?{}", query.join("&"))).await.json()["plan"].take();
    let ratio =
        plan["percentiles"]["total_ms"]["p95"].as_f64().unwrap() / all["times_ms"]["total"]["p95"].as_f64().unwrap();
    assert!((ratio - 1.0).abs() < 0.1, "{plan}");
    assert!(plan["cautions"][0].as_str().unwrap().starts_with("The wait is the measured one."), "{plan}");
}

#[tokio::test(start_paused = true)]
async fn an_engines_progress_counter_tells_a_hang_from_a_long_answer_that_is_not_streamed() {
    for (flags, verdict) in [("", "Engine-bound"), ("--fault stall", "Stalled")] {
        let (gate, _engine) = simulated(flags, "pools: {p: {backends: a}}").await;
        let _open = gate.post(CHAT, &with(chat("hello"), "max_tokens", 5000)).spawn();
        sleep(secs(20)).await;
        assert_eq!(live(&gate, "").await["bottleneck"]["verdict"], verdict);
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_stops_in_its_middle_is_stalled_while_others_go_on() {
    let steady = (0..60).fold(Script::events(), |script, _| script.sleep(ms(500)).send(delta("a")));
    let (gate, _mock) = one("", [steady.hang(), Script::events().send(delta("a")).hang()]).await;
    let healthy = gate.stream().spawn();
    sleep(ms(10)).await;
    let frozen = gate.stream().spawn();
    sleep(ms(6100)).await;
    let evidence = live(&gate, "").await["bottleneck"]["evidence"].take();
    assert_eq!(evidence, "1 request is waiting on http://a, with no progress for up to 6 s.");

    // Only the caller that was kept waiting has given up.
    [healthy, frozen].iter().for_each(tokio::task::JoinHandle::abort);
    sleep(ms(10)).await;
    let all = live(&gate, "").await;
    assert_eq!([&all["failures"], &all["bottleneck"]["verdict"]], [&json!({"client_gone": 1}), &json!("Stalled")]);
}

#[tokio::test(start_paused = true)]
async fn an_engines_errors_are_the_verdict_whatever_their_status() {
    for status in [400, 401, 404] {
        let (gate, _mock) = one("", [answer(100), Script::error(status)]).await;
        gate.stream().await;
        gate.stream().await;
        let evidence = live(&gate, "").await["bottleneck"]["evidence"].to_string();
        assert!(evidence.contains("50% of requests fail. The latest, on http://a"), "{status}: {evidence}");
    }
}
