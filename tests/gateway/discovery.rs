//! Backends that are found by DNS. `tests/e2e` has a real API server.

use crate::support::*;

const POLICY: &str = "pools: {p: {discover: {dns: 'engines:8000'}, routing: round_robin, warmup: {ramp: 0s}}}";

async fn served_by(gate: &Gate) -> Vec<String> {
    let mut backends = Vec::new();
    for _ in 0..6 {
        backends.push(gate.route(&chat("hi")).await);
    }
    tally(backends).into_keys().collect()
}

#[tokio::test(start_paused = true)]
async fn addresses_come_and_go_and_one_that_leaves_finishes_its_stream() {
    let net = Net::default();
    net.mock("10.0.0.1", [Script::events().send(delta("a")).sleep(secs(30)).send(DONE), Script::ok()]);
    net.mock("10.0.0.2", [Script::ok()]);
    net.name("engines", &["10.0.0.1", "fd00::1"]);
    let gate = net.gate(POLICY).await;
    let stream = gate.stream().open().await;

    net.name("engines", &["10.0.0.2", "10.0.0.1"]);
    sleep(secs(3)).await;
    assert_eq!(served_by(&gate).await, ["10.0.0.1:8000", "10.0.0.2:8000"]);
    net.name("engines", &["10.0.0.2"]);
    sleep(secs(3)).await;
    assert_eq!(served_by(&gate).await, ["10.0.0.2:8000"]);
    assert!(stream.finish().await.text().ends_with(DONE));
    assert_eq!(gate.status().await["pools"]["p"]["backends"].as_array().unwrap().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_last_known_fleet_outlasts_a_failed_lookup_and_a_reload() {
    let net = Net::default();
    net.mock("10.0.0.1", [Script::ok()]);
    net.name("engines", &["10.0.0.1"]);
    let gate = net.gate(POLICY).await;
    net.name("engines", &[]);
    sleep(secs(3)).await;
    gate.core.reload(&POLICY.replace("round_robin", "least_loaded"));
    assert_eq!(served_by(&gate).await, ["10.0.0.1:8000"]);
    assert!(gate.status().await["pools"]["p"]["discovery"]["problem"].as_str().unwrap().contains("`engines`"));
    assert_eq!(gate.metric("sluicegate_discovery_stale").await, 1.0);

    gate.core.reload("pools: {p: {backends: 10.0.0.9}}");
    assert_eq!(gate.status().await["pools"]["p"]["backends"].as_array().unwrap().len(), 1);
    assert_eq!(gate.backend(0).await["url"], "http://10.0.0.9");
}

#[tokio::test(start_paused = true)]
async fn with_nothing_found_it_is_ready_and_holds_requests_for_the_first_engine() {
    let net = Net::default();
    let gate = net.gate("pools: {p: {discover: {dns: 'engines:8000'}, queue: {cold_start_wait: 1m}}}").await;
    assert_eq!(gate.admin("/readyz").await.status, 200);
    let held = gate.chat().spawn();
    sleep(secs(40)).await;
    assert!(gate.metric("sluicegate_demand").await > 0.0);
    net.mock("10.0.0.1", [Script::ok()]);
    net.name("engines", &["10.0.0.1"]);
    assert_eq!(held.await.unwrap().content(), "hi");
}

#[tokio::test(start_paused = true)]
async fn backends_do_not_outlast_their_name_or_a_change_of_source() {
    for is_renamed in [false, true] {
        let net = Net::default();
        net.mock("10.0.0.1", [Script::ok()]);
        net.name("engines", &["10.0.0.1"]);
        net.name("failing", &[]);
        let gate = net.gate(POLICY).await;
        if is_renamed {
            gate.core.reload(&POLICY.replace("engines", "failing"));
        } else {
            net.unname("engines");
        }
        sleep(secs(3)).await;
        assert_eq!(gate.chat().await.error().1, "no_backend");
    }
}
