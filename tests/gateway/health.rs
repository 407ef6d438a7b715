//! Health checks, engine detection and the probes.

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_backend_is_left_out_while_it_is_down() {
    let (gate, a, _b) = two("", Script::ok(), Script::ok()).await;
    a.page("/health", Script::bare(503));
    sleep(secs(2)).await;
    for _ in 0..4 {
        assert_eq!(gate.chat().await.backend(), "b");
    }
    assert_eq!(gate.backend(0).await["problem"], "/health answered 503 Service Unavailable");

    a.page("/health", Script::bare(200));
    sleep(ms(510)).await;
    assert_eq!(gate.backend(0).await["health"], "up");
}

#[tokio::test(start_paused = true)]
async fn one_late_check_is_forgiven() {
    let (gate, mock) = one("", [Script::ok()]).await;
    mock.page("/health", Script::bare(200).after(secs(60)));
    sleep(secs(8)).await;
    assert_eq!(gate.backend(0).await["health"], "up");
    sleep(secs(7)).await;
    assert_eq!(gate.backend(0).await["problem"], "/health did not answer within 5s");
}

#[tokio::test(start_paused = true)]
async fn a_backend_without_a_health_route_is_checked_by_its_models() {
    let (gate, mock) = one("", [Script::ok()]).await;
    mock.page("/health", Script::bare(404));
    for (models, health) in [(200, "up"), (500, "down"), (401, "up")] {
        mock.page("/v1/models", Script::bare(models));
        sleep(secs(3)).await;
        assert_eq!(gate.backend(0).await["health"], health);
    }
}

#[tokio::test(start_paused = true)]
async fn engines_are_told_apart() {
    let net = Net::default();
    net.engine("vllm", "");
    net.mock("llama", [Script::ok()]);
    net.mock("other", [Script::ok()])
        .page("/v1/models", Script::json(200, r#"{"data":[{"id":"m","owned_by":"library"}]}"#));
    let guarded = net.mock("sglang", [Script::ok()]);
    guarded.page("/v1/models", Script::error(401));
    guarded.page("/metrics", Script::bare(200).send("# HELP sglang:token_usage\nsglang:token_usage 0.1\n"));
    let gate = net
        .gate("pools: {p: {backends: [vllm, llama, other, sglang]}, q: {backends: vllm, engine: OpenAI, models: x}}")
        .await;
    for (index, engine) in ["vllm", "llama.cpp", "openai", "sglang"].into_iter().enumerate() {
        assert_eq!(gate.backend(index).await["engine"], engine);
    }
    assert_eq!(gate.status().await["pools"]["q"]["backends"][0]["engine"], "openai");
}

#[tokio::test(start_paused = true)]
async fn only_an_engine_sidecars_readiness_waits_for_its_engine() {
    let net = Net::default();
    net.engine("a", "--startup-delay 10s");
    let client = net.named_gate("client", "pools: {p: {backends: a}}").await;
    let sidecar = net.named_gate("sidecar", "{server: {ready: backend}, pools: {p: {backends: a}}}").await;
    for expected in [503, 200] {
        assert_eq!(client.admin("/readyz").await.status, 200);
        assert_eq!(sidecar.admin("/livez").await.status, 200);
        assert_eq!(sidecar.admin("/readyz").await.status, expected);
        assert_eq!(sidecar.ask("GET", "/health").await.status, expected);
        sleep(secs(11)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn readiness_waits_for_the_first_checks() {
    let net = Net::default();
    net.black_hole("a");
    let gate = net.gate("pools: {p: {backends: a}}").await;
    assert_eq!(gate.admin("/readyz").await.status, 503);
    sleep(secs(5)).await;
    assert_eq!(gate.admin("/readyz").await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_background_task_that_panics_fails_liveness() {
    let (gate, _a, _b) = two("", Script::ok(), Script::ok()).await;
    // This aborts the monitor of `b`, which is no failure.
    gate.core.reload("pools: {p: {backends: a}}");
    settle().await;
    assert_eq!(gate.admin("/livez").await.status, 200);

    gate.net().host("c", |_| -> std::future::Ready<()> { panic!("on purpose, in whichever task connects") });
    gate.core.reload("pools: {p: {backends: [a, c]}}");
    settle().await;
    let probe = gate.admin("/livez").await;
    assert_eq!(probe.status, 503);
    assert!(probe.text().contains("`monitor of backend http://c"), "{probe:?}");
}
