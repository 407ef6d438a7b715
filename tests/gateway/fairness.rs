//! Whose turn it is, and who is shed.

use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio::task::JoinHandle;

use crate::support::*;

/// Each request takes a second, and one runs at a time.
async fn narrow(queue: &str) -> (Gate, Mock) {
    let net = Net::default();
    let mock = net.mock("a", [Script::ok().after(secs(1))]);
    let pool = format!("{{backends: a, concurrency: 1, queue: {{max_wait: 1h, {queue}}}}}");
    let policy = format!("{{pools: {{p: {pool}}}, identity: {{}}, tenants: {{default: {{priority: interactive}}}}}}");
    (net.gate(&policy).await, mock)
}

/// Each is a tenant's letter and a class's.
async fn send(gate: &Gate, requests: &str) -> Vec<JoinHandle<Answer>> {
    let mut callers = Vec::new();
    for request in requests.split_whitespace() {
        let class = ["interactive", "standard", "batch"].into_iter().find(|class| class.starts_with(&request[1..2]));
        let body = with(chat(request), "max_tokens", 3);
        callers.push(gate.post(CHAT, &body).tenant(&request[..1]).priority(class.unwrap()).spawn());
        settle().await;
    }
    callers
}

fn served(mock: &Mock) -> String {
    let asked = |seen: &Seen| serde_json::from_slice::<Value>(&seen.body).unwrap()["messages"][0]["content"].take();
    mock.seen().iter().map(|seen| asked(seen).as_str().unwrap().to_owned()).collect::<Vec<_>>().join(" ")
}

#[tokio::test(start_paused = true)]
async fn classes_go_in_order_and_tenants_take_turns() {
    let (gate, mock) = narrow("").await;
    try_join_all(send(&gate, "as ab as as as bs bs ci").await).await.unwrap();
    assert_eq!(served(&mock), "as ci as bs as bs as ab");
}

#[tokio::test(start_paused = true)]
async fn batch_work_never_starves() {
    let (gate, mock) = narrow("").await;
    try_join_all(send(&gate, &format!("ai bb bb bb {}", "ai ".repeat(40))).await).await.unwrap();
    let order = served(&mock);
    let turns: Vec<_> = order.match_indices("bb").map(|(at, _)| at / 3).collect();
    assert!(turns[0] >= 9 && turns[2] <= 34, "{order}");
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_sheds_the_lowest_class_and_then_the_largest_backlog() {
    let (gate, _mock) = narrow("max_requests: 4").await;
    let answers = try_join_all(send(&gate, "xs as as as bb cs ds as").await).await.unwrap();
    let statuses: Vec<_> = answers.iter().map(|answer| answer.status.as_u16()).collect();
    assert_eq!(statuses, [200, 200, 200, 503, 503, 200, 200, 503]);
    answers[3].assert_error(503, "overloaded", "queue is full");
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_bounded_in_bytes() {
    let (gate, _mock) = narrow("max_bytes: 10KB").await;
    let large = format!("as{}", "x".repeat(4900));
    let answers = try_join_all(send(&gate, &format!("xs {large} {large} bs bs")).await).await.unwrap();
    let statuses: Vec<_> = answers.iter().map(|answer| answer.status.as_u16()).collect();
    assert_eq!(statuses, [200, 200, 503, 200, 200]);
}

const ENGINE: &str = "--seats 4 --decode-rate 4";

#[tokio::test(start_paused = true)]
async fn a_quiet_tenant_is_not_hurt_by_a_flood() {
    for slo in ["", "ttft: 1s"] {
        let policy =
            format!("{{pools: {{p: {{backends: a}}}}, identity: {{}}, tenants: {{default: {{}}}}, slo: {{{slo}}}}}");
        let (gate, _engine) = simulated(ENGINE, &policy).await;
        let [flood, quiet] = [("flood", 20.0), ("quiet", 0.5)].map(|(name, rate)| {
            offer(&gate, rate, 60.0, move |gate, random| gate.post(CHAT, &sized(random, 20, 5, true)).tenant(name))
        });
        let (flood, quiet) = (flood.await.unwrap(), quiet.await.unwrap());
        assert!(flood.iter().filter(|fate| fate.status == 503).count() > 500);
        assert!(quiet.iter().all(|fate| fate.status == 200), "{quiet:?}");
        assert!(quantile(quiet.iter().map(|fate| fate.first), 0.95) < 1.0, "{quiet:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn backlogged_tenants_share_tokens_by_weight_whatever_their_requests_sizes() {
    for slo in ["", "ttft: 3s"] {
        let tenants = "{a: {}, b: {weight: 2}, c: {weight: 3}}";
        let policy = format!(
            "{{pools: {{p: {{backends: a, queue: {{max_wait: 5s}}}}}}, identity: {{}}, tenants: {tenants}, slo: {{{slo}}}}}"
        );
        let (gate, _engine) = simulated(ENGINE, &policy).await;
        let mut tokens = Vec::new();
        for traffic in [("a", 5.0, 30), ("b", 5.1, 200), ("c", 5.2, 80)].map(|(name, rate, size)| {
            offer(&gate, rate, 90.0, move |gate, random| gate.post(CHAT, &sized(random, size, 5, true)).tenant(name))
        }) {
            let fates = traffic.await.unwrap();
            let steady = fates.iter().filter(|fate| (10.0..90.0).contains(&(fate.sent + fate.first)));
            tokens.push(steady.map(|fate| fate.tokens).sum::<u64>() as f64);
        }
        for (served, weight) in tokens.iter().zip([1.0, 2.0, 3.0]) {
            assert!((served / tokens.iter().sum::<f64>() * 6.0 / weight - 1.0).abs() < 0.05, "{tokens:?} with {slo}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_quiet_tenant_loses_nothing_whatever_the_max_tokens() {
    for (flood_max, quiet_max, slo) in
        [(4096, 3, "ttft: 1s"), (4096, 4096, "ttft: 1s"), (3, 4096, "ttft: 1s"), (4096, 3, ""), (4096, 4096, "")]
    {
        // It serves eight requests a second, and each answer is three tokens.
        let net = Net::default();
        net.mock("a", [Script::ok().after(ms(500))]);
        let pool = "{backends: a, concurrency: 4, queue: {max_wait: 3s}}";
        let policy = format!("{{pools: {{p: {pool}}}, identity: {{}}, tenants: {{default: {{}}}}, slo: {{{slo}}}}}");
        let gate = Arc::new(net.gate(&policy).await);
        let ask =
            |gate: &Gate, name, max_tokens| gate.post(CHAT, &with(chat("hi"), "max_tokens", max_tokens)).tenant(name);
        let _burst: Vec<_> = (0..20).map(|_| ask(&gate, "flood", flood_max).spawn()).collect();
        let [flood, quiet] = [("flood", 16.0, flood_max), ("quiet", 1.2, quiet_max)]
            .map(|(name, rate, max_tokens)| offer(&gate, rate, 30.0, move |gate, _| ask(gate, name, max_tokens)));
        let (flood, quiet) = (flood.await.unwrap(), quiet.await.unwrap());
        assert!(flood.iter().filter(|fate| fate.status == 503).count() > 150);
        let lost = quiet.iter().filter(|fate| fate.status != 200 || fate.first > 2.0).count();
        assert_eq!(lost, 0, "of {}, with {flood_max} and {quiet_max} {slo}", quiet.len());
    }
}
