//! Budgets of tokens and of concurrent requests, and how the three budgets combine.

use futures_util::future::try_join_all;

use crate::support::*;

/// It refills too slowly to matter.
const TOKENS: &str = "limits: {tokens: {rate: 1/day, burst: 10000}}";

async fn left(gate: &Gate) -> i64 {
    settle().await;
    gate.status().await["limits"]["tokens_remaining"].to_string().trim_end_matches(".0").parse().unwrap()
}

/// With its message's overhead, it is taken for 100 tokens.
fn hundred(max_tokens: u32) -> Value {
    with(chat(&"word".repeat(96)), "max_tokens", max_tokens)
}

/// What a request sets aside.
async fn reserved(gate: &Gate, path: &str, body: &Value) -> i64 {
    let before = left(gate).await;
    before - gate.post(path, body).await.header("x-ratelimit-remaining-tokens").unwrap().parse::<i64>().unwrap()
}

#[tokio::test(start_paused = true)]
async fn forty_concurrent_requests_cannot_overspend() {
    let policy = "{pools: {p: {backends: a}}, limits: {tokens: {rate: 1/day, burst: 2000}}}";
    for stream in [false, true] {
        let (gate, _engine) = simulated("", policy).await;
        let callers = (0..40).map(|_| gate.post(CHAT, &with(hundred(100), "stream", stream)).spawn());
        let answers = try_join_all(callers).await.unwrap();
        let refused: Vec<_> = answers.iter().filter(|answer| answer.status != 200).collect();
        assert_eq!(refused.len(), 30);
        refused[0].assert_error(429, "token_limited", "limits.tokens");
        let spent = gate.metric("sluicegate_tokens_total{kind=\"input").await
            + gate.metric("sluicegate_tokens_total{kind=\"output").await;
        assert!((2000.0..=2200.0).contains(&spent), "{spent}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_reservation_is_settled_however_the_reply_ends() {
    let deltas = || Script::events().send(delta("a") + &delta("b"));
    let beside = "data: {\"choices\":[{\"delta\":{},\"finish_reason\":\"stop\"}],\"usage\":{\"prompt_tokens\":5,\"completion_tokens\":900}}\n\n";
    for (script, spent) in [
        (deltas().send([STOP, USAGE, DONE].concat()), 10),
        (deltas().send([beside, DONE].concat()), 905),
        (deltas().send([STOP, DONE].concat()), 102),
        // It is resumed twice, and pays for its prompt once.
        (deltas().reset(), 106),
        // The caller leaves: after two tokens, and before any.
        (deltas().hang(), 102),
        (Script::events().hang(), 100),
        (Script::error(400), 0),
        (Script::error(500), 0),
    ] {
        let (gate, _mock) = under(TOKENS, [script]).await;
        drop(tokio::time::timeout(secs(5), gate.post(CHAT, &with(hundred(500), "stream", true))).await);
        assert_eq!(10_000 - left(&gate).await, spent, "{}", gate.last_record());
        gate.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_that_never_left_the_queue_costs_nothing() {
    let net = Net::default();
    net.mock("a", [Script::ok().after(secs(100))]);
    let gate = net.gate(&format!("{{pools: {{p: {{backends: a, concurrency: 1}}}}, {TOKENS}}}")).await;
    let _ahead = gate.post(CHAT, &hundred(100)).spawn();
    settle().await;
    drop(tokio::time::timeout(secs(5), gate.post(CHAT, &hundred(500))).await);
    assert_eq!(left(&gate).await, 9800);
}

#[tokio::test(start_paused = true)]
async fn what_is_set_aside_follows_the_request() {
    let (gate, _mock) = under(TOKENS, [Script::error(400)]).await;
    let image =
        json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{}", "A".repeat(1 << 20))}});
    for (path, body, expected) in [
        (CHAT, hundred(50), 150),
        (CHAT, with(hundred(50), "n", 3), 250),
        (CHAT, with(hundred(50), "max_completion_tokens", 20), 120),
        (CHAT, with(hundred(50), "max_output_tokens", 1), 150),
        (CHAT, chat(&"word".repeat(96)), 356),
        (CHAT, json!({"messages": [{"role": "user", "content": [image]}], "max_tokens": 6}), 1010),
        ("/v1/completions", json!({"prompt": [[1, 2, 3], [4, 5]], "max_tokens": 10}), 25),
        ("/v1/embeddings", json!({"input": "word".repeat(30)}), 30),
    ] {
        assert_eq!(reserved(&gate, path, &body).await, expected, "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn estimates_are_learned_from_usage() {
    let usage =
        json!({"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 200, "completion_tokens": 40}});
    let (gate, _mock) = under(TOKENS, [Script::json(200, usage.to_string())]).await;
    let request = chat(&"word".repeat(96));
    assert_eq!(reserved(&gate, CHAT, &request).await, 356);
    assert_eq!(reserved(&gate, CHAT, &request).await, 240);
}

#[tokio::test(start_paused = true)]
async fn a_request_larger_than_the_bucket_passes_when_it_is_full_into_debt() {
    let (gate, _engine) = simulated("--decode-rate inf", "{pools: {p: {backends: a}}, limits: {tokens: 100/s}}").await;
    assert_eq!(gate.post(CHAT, &hundred(400)).await.status, 200);
    let refused = gate.post(CHAT, &hundred(400)).await;
    assert_eq!(
        (refused.error().1.as_str(), refused.header("x-ratelimit-remaining-tokens")),
        ("token_limited", Some("0"))
    );
    let wait: u64 = refused.header("retry-after-ms").unwrap().parse().unwrap();
    assert!((4900..5100).contains(&wait), "{wait}");
    sleep(ms(wait)).await;
    assert_eq!(gate.post(CHAT, &hundred(400)).await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_one_budget_refuses_spends_none_of_the_others() {
    let wide = ["requests: 9/day", "tokens: {rate: 1/day, burst: 9000}", "concurrent: 9"];
    let narrow = ["requests: 1/day", "tokens: {rate: 1/day, burst: 300}", "concurrent: 1"];
    for (budget, code) in ["rate_limited", "token_limited", "too_many_concurrent"].into_iter().enumerate() {
        for key in ["`tenants.a.limits.", "`limits."] {
            let mut limits = [wide, wide];
            limits[usize::from(key == "`limits.")][budget] = narrow[budget];
            let [own, overall] = limits.map(|limits| limits.join(", "));
            let policy = format!("tenants: {{a: {{api_keys: k, limits: {{{own}}}}}}}, limits: {{{overall}}}");
            let (gate, _mock) = under(&policy, [Script::ok().after(secs(10))]).await;
            let _ahead = gate.post(CHAT, &hundred(100)).key("k").spawn();
            settle().await;

            let before = gate.status().await;
            gate.post(CHAT, &hundred(100)).key("k").await.assert_error(429, code, key);
            let after = gate.status().await;
            assert_eq!([&before["limits"], &before["tenants"]], [&after["limits"], &after["tenants"]], "{policy}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_counts_as_concurrent_until_it_ends_or_is_dropped() {
    let (gate, _mock) = under("limits: {concurrent: 1}", [Script::events().send(delta("a")).hang()]).await;
    for _ in 0..3 {
        let open = gate.stream().open().await;
        assert_eq!(open.answer.status, 200);
        gate.stream().await.assert_error(429, "too_many_concurrent", "limits.concurrent");
        drop(open);
        settle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn small_requests_cannot_starve_a_large_one() {
    for max_tokens in [700, 2000] {
        let policy = "{pools: {p: {backends: a}}, limits: {tokens: {rate: 200/s, burst: 1000}}}";
        let (gate, _engine) = simulated("--decode-rate inf", policy).await;
        let small = offer(&gate, 20.0, 60.0, |gate, random| gate.post(CHAT, &sized(random, 20, 5, false)));
        sleep(secs(10)).await;
        let refused = gate.post(CHAT, &hundred(max_tokens)).await;
        sleep(ms(refused.header("retry-after-ms").unwrap().parse().unwrap())).await;
        assert_eq!(gate.post(CHAT, &hundred(max_tokens)).await.status, 200, "{max_tokens}");

        let spent = small.await.unwrap().iter().map(|fate| fate.tokens).sum::<u64>() + 100 + u64::from(max_tokens);
        assert!((12_000..=13_050).contains(&spent), "{spent}");
    }
}
