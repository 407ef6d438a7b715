//! Which pool, and which backend.

use std::collections::HashSet;

use crate::support::*;

async fn fleet(routing: &str) -> (Net, Gate) {
    let net = Net::default();
    for name in ["a", "b", "c", "d"] {
        net.engine(name, "");
    }
    let gate = net.gate(&format!("pools: {{p: {{backends: [a, b, c, d], routing: {routing}}}}}")).await;
    (net, gate)
}

#[tokio::test(start_paused = true)]
async fn a_conversation_stays_on_one_backend_on_every_route_and_gateway() {
    let (net, gate) = fleet("prefix_affinity").await;
    let other = net.named_gate("other", "pools: {p: {backends: [d, c, b, a]}}").await;
    for (path, member) in
        [(CHAT, "messages"), ("/v1/messages", "messages"), ("/v1/responses", "input"), ("/v1/completions", "prompt")]
    {
        let mut homes = HashSet::new();
        for topic in 0..24 {
            let question = format!("Tell me about topic {topic}. ").repeat(50);
            let mut turns =
                vec![json!({"role": "system", "content": "Be brief."}), json!({"role": "user", "content": question})];
            let body = |turns: &[Value]| match member {
                "prompt" => json!({member: turns.iter().map(Value::to_string).collect::<String>()}),
                _ => json!({member: turns}),
            };
            let first = gate.post(path, &body(&turns)).await;
            turns.extend([
                json!({"role": "assistant", "content": "No."}),
                json!({"role": "user", "content": "Please."}),
            ]);
            let second = other.post(path, &body(&turns)).await;
            assert_eq!(first.backend(), second.backend(), "{path}");
            assert!(other.last_record()["cached_tokens"].as_u64().unwrap() > 200, "{path}");
            homes.insert(first.backend().to_owned());
        }
        assert!(homes.len() >= 3, "{path}: {homes:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_of_one_prompt_is_spread() {
    let (_net, gate) = fleet("prefix_affinity").await;
    let _callers: Vec<_> = (0..40).map(|_| gate.chat().spawn()).collect();
    settle().await;
    for index in 0..4 {
        assert!(gate.backend(index).await["in_flight"].as_u64().unwrap() <= 14);
    }
}

#[tokio::test(start_paused = true)]
async fn round_robin_takes_turns() {
    let (_net, gate) = fleet("round_robin").await;
    for expected in ["a", "b", "c", "d", "a"] {
        assert_eq!(gate.chat().await.backend(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn least_loaded_avoids_a_busy_backend() {
    let (_net, gate) = fleet("least_loaded").await;
    let long = gate.post(CHAT, &with(streamed("hi"), "max_tokens", 1000)).open().await;
    for _ in 0..8 {
        assert_ne!(gate.chat().await.backend(), long.answer.backend());
    }
}

#[tokio::test(start_paused = true)]
async fn the_closest_pattern_chooses_the_pool() {
    let net = Net::default();
    for name in ["short", "long", "exact"] {
        net.mock(name, [Script::ok()]);
    }
    let gate = net
        .gate("pools: {a: {backends: short, models: l*}, b: {backends: long, models: llama-8b*}, c: {backends: exact, models: llama-8b}}")
        .await;
    for (model, backend) in [("llava", "short"), ("llama-8b-it", "long"), ("llama-8b", "exact")] {
        assert_eq!(gate.post(CHAT, &json!({"model": model})).await.backend(), backend);
    }
    gate.post(CHAT, &json!({"model": "qwen"})).await.assert_error(404, "model_not_found", "`qwen`");
    gate.post(CHAT, "{}").await.assert_error(400, "invalid_request", "needs a `model`");
}
