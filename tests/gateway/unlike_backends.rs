//! A request goes by the model that it names, and the list of models says what may be asked for.

use crate::support::*;

async fn fleet_of(lists: [&[&str]; 3], sections: &str) -> (Gate, [Mock; 3]) {
    let net = Net::default();
    let mocks = ["a", "b", "c"].map(|name| net.mock(name, [Script::ok()]));
    mocks.iter().zip(lists).for_each(|(mock, models)| mock.lists("llamacpp", models));
    (net.gate(&format!("{{pools: {{p: {{backends: [a, b, c], routing: round_robin}}}}, {sections}}}")).await, mocks)
}

async fn backends_of(gate: &Gate, body: &Value) -> Vec<String> {
    let mut backends = Vec::new();
    for _ in 0..6 {
        backends.push(gate.route(body).await);
    }
    tally(backends).into_keys().collect()
}

async fn listed(gate: &Gate) -> Vec<String> {
    let list = gate.ask("GET", "/v1/models").await.json();
    tally(list["data"].as_array().unwrap().iter().map(|model| model["id"].as_str().unwrap())).into_keys().collect()
}

#[tokio::test(start_paused = true)]
async fn a_model_goes_only_to_the_backends_that_list_it_whatever_their_state() {
    let (gate, _mocks) = fleet_of([&["x"], &["y"], &["y", "z"]], "").await;
    for (model, backends) in [("x", &["a"][..]), ("y", &["b", "c"]), ("unlisted", &["a", "b", "c"])] {
        assert_eq!(backends_of(&gate, &with(chat("hi"), "model", model)).await, backends);
    }
    assert_eq!(gate.post("/v1/rerank", &json!({"model": "z"})).await.backend(), "c");
    assert_eq!(listed(&gate).await, ["x", "y", "z"]);

    gate.net().kill("a");
    sleep(secs(3)).await;
    gate.post(CHAT, &with(chat("hi"), "model", "x")).await.assert_error(503, "no_backend", "this model");
    for name in ["b", "c"] {
        gate.net().kill(name);
    }
    sleep(secs(3)).await;
    assert_eq!(listed(&gate).await, ["x", "y", "z"]);
}

#[tokio::test(start_paused = true)]
async fn a_pool_with_no_backend_yet_lists_its_names() {
    let gate = Net::default().gate("{pools: {p: {models: m, queue: {cold_start_wait: 1m}}}, aliases: {n: m}}").await;
    assert_eq!(listed(&gate).await, ["m", "n"]);
}

#[tokio::test(start_paused = true)]
async fn sglangs_adapters_are_routed_however_they_are_named() {
    let (gate, [_, b, _]) = fleet_of([&["base"]; 3], "").await;
    let list =
        json!({"object": "list", "data": [{"id": "base", "owned_by": "sglang"}, {"id": "sql", "parent": "base"}]});
    b.page("/v1/models", Script::json(200, list.to_string()));
    sleep(secs(25)).await;
    let base = with(chat("hi"), "model", "base");
    for body in [with(chat("hi"), "model", "base:sql"), with(base.clone(), "lora_path", "sql")] {
        assert_eq!(backends_of(&gate, &body).await, ["b"]);
    }
    assert_eq!(backends_of(&gate, &base).await, ["a", "b", "c"]);
}

#[tokio::test(start_paused = true)]
async fn the_most_specific_alias_matches_and_a_pattern_is_not_listed() {
    let (gate, mocks) = fleet_of(
        [&["coder"], &["small"], &["exact"]],
        r#"aliases: {"claude-*": coder, "claude-haiku-*": small, claude-x: exact}"#,
    )
    .await;
    for (asked, model, mock) in [
        ("claude-opus-9", "coder", &mocks[0]),
        ("claude-haiku-9", "small", &mocks[1]),
        ("claude-x", "exact", &mocks[2]),
    ] {
        gate.post(CHAT, &with(chat("hi"), "model", asked)).await;
        assert_eq!(mock.last().json()["model"], model);
    }
    assert_eq!(listed(&gate).await, ["claude-x", "coder", "exact", "small"]);
    assert_eq!(gate.ask("GET", "/v1/models/claude-opus-9").await.json()["id"], "claude-opus-9");
}

#[tokio::test(start_paused = true)]
async fn only_what_the_engine_sees_is_hashed() {
    let claude = |topic: usize, nonce: usize| {
        let system = json!([{"type": "text", "text": format!("x-anthropic-billing-header: cch={}", "f".repeat(nonce))}, {"type": "text", "text": "Be brief."}]);
        (
            "/v1/messages",
            json!({"system": system, "max_tokens": 2, "messages": [{"role": "user", "content": text(topic, 500)}]}),
        )
    };
    let codex = |topic: usize, nonce: usize| {
        (
            "/v1/responses",
            json!({"input": [{"id": format!("msg_{nonce}"), "role": "user", "content": text(topic, 500)}]}),
        )
    };
    for request in [claude as fn(usize, usize) -> _, codex] {
        let gate = fleet("", "").await;
        for topic in 0..4 {
            let mut backends = Vec::new();
            for (path, body) in (0..5).map(|nonce| request(topic, nonce)) {
                backends.push(gate.post(path, &body).await.backend().to_owned());
            }
            assert_eq!(tally(backends).len(), 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_agents_session_chooses_the_home_and_does_not_outrank_the_index() {
    for header in ["x-claude-code-session-id", "session-id", "x-session-id", "x-session-affinity"] {
        let gate = fleet("", "").await;
        let ask = async |topic: usize, session: &str| {
            gate.post(CHAT, &chat(&text(topic, 2000))).header(header, session).await.backend().to_owned()
        };
        let home = ask(0, "one").await;
        for topic in 1..6 {
            assert_eq!(ask(topic, "one").await, home, "{header}");
        }
        for session in ["two", "three", "four", "five"] {
            assert_eq!(ask(5, session).await, home, "{header}");
        }
    }
}
