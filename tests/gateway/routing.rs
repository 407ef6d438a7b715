//! Which pool, and which backend.

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn round_robin_takes_turns() {
    let gate = fleet("", "routing: round_robin").await;
    for expected in ["a", "b", "c", "d", "a"] {
        assert_eq!(gate.chat().await.backend(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn least_loaded_avoids_a_busy_backend() {
    let gate = fleet("", "routing: least_loaded").await;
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

#[tokio::test(start_paused = true)]
async fn shares_follow_weights() {
    for routing in ["prefix_affinity", "least_loaded", "round_robin"] {
        let gate = fleet("", "").await;
        gate.core.reload(&format!("pools: {{p: {{backends: [a, {{url: b, weight: 3}}], routing: {routing}}}}}"));
        let mut backends = Vec::new();
        for topic in 0..200 {
            backends.push(gate.route(&talk(&[String::new(), text(topic, 20)])).await);
        }
        assert!((135..=165).contains(&tally(backends)["b"]), "{routing}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_adapter_goes_only_where_it_is_listed_and_preferably_where_it_is_loaded() {
    let net = Net::default();
    let base = json!({"id": "m", "owned_by": "vllm", "parent": null});
    for name in ["a", "b", "c"] {
        let (mock, mut models) = (net.mock(name, [Script::ok()]), vec![base.clone()]);
        models.extend((name != "a").then(|| json!({"id": "sql", "owned_by": "vllm", "parent": "m"})));
        mock.page("/v1/models", Script::json(200, json!({"object": "list", "data": models}).to_string()));
        let active = if name == "c" { "x,sql" } else { "" };
        let metrics =
            format!("vllm:num_requests_waiting 0\nvllm:lora_requests_info{{running_lora_adapters=\"{active}\"}} 9");
        mock.page("/metrics", Script::json(200, metrics));
    }
    let gate = net.gate("pools: {p: {backends: [a, b, c]}}").await;
    assert_eq!(gate.ask("GET", "/v1/models").await.json()["data"][1]["id"], "sql");
    for (model, pause, expected) in [("sql", 0, &["b", "c"][..]), ("sql", 2, &["c"]), ("m", 0, &["a", "b", "c"])] {
        sleep(secs(pause)).await;
        let mut backends = Vec::new();
        for topic in 0..20 {
            backends.push(gate.route(&with(chat(&text(topic + 20 * pause, 20)), "model", model)).await);
        }
        assert_eq!(tally(backends).keys().collect::<Vec<_>>(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn isolated_tenants_each_have_a_salt_that_they_cannot_choose() {
    let policy = |secret| {
        format!(
            "{{pools: {{p: {{backends: a, isolate_tenants: {{secret: {secret}}}}}}}, identity: {{}}, tenants: {{default: {{}}}}}}"
        )
    };
    let net = Net::default();
    let (mock, gate) = (net.mock("a", [Script::ok()]), net.gate(&policy("pepper")).await);
    let salt = async |tenant, body: &str| {
        assert_eq!(gate.post(CHAT, body).tenant(tenant).await.status, 200);
        serde_json::from_slice::<Value>(&mock.last().body).unwrap()["cache_salt"].as_str().unwrap().to_owned()
    };
    let first = salt("ann", "{ }").await;
    assert_eq!(salt("ann", r#"{"stream":false, "cache_salt":null}"#).await, first);
    assert_eq!(mock.last().text(), format!(r#"{{"stream":false, "cache_salt":"{first}"}}"#));

    let stolen = json!({"cache_salt": first}).to_string();
    let mut salts =
        vec![first, salt("bob", r#"{"n":1}"#).await, salt("bob", &stolen).await, salt("ann", &stolen).await];
    gate.core.reload(&policy("another"));
    salts.push(salt("ann", "{}").await);
    assert_eq!(tally(salts).len(), 5);
    gate.post(CHAT, r#"{"cache_salt":"a","cache_salt":"b"}"#).tenant("ann").await.assert_error(
        400,
        "invalid_request",
        "once",
    );
}
