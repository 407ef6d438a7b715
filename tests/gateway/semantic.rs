//! The semantic cache, with an embeddings endpoint that finds all texts alike. `tests/e2e` has the real model.

use crate::support::*;

const ASKED: &str = "How do I enable the firewall?";
const REWORDED: &str = "Hi, how can I enable the firewall? Thanks!";

fn vector(values: &str) -> Script {
    Script::json(200, format!(r#"{{"data":[{{"embedding":{values}}}]}}"#))
}

fn says(text: &str) -> Script {
    let usage = json!({"prompt_tokens": 7, "completion_tokens": 3});
    Script::json(
        200,
        json!({"choices": [{"message": {"content": text}, "finish_reason": "stop"}], "usage": usage}).to_string(),
    )
}

/// With its engine and its embeddings endpoint.
async fn semantic(settings: &str, scripts: impl IntoIterator<Item = Script>) -> (Gate, Mock, Mock) {
    let net = Net::default();
    let (engine, embedder) = (net.mock("a", scripts), net.mock("e", [vector("[1,0]")]));
    let cache = format!("{{semantic: {{endpoint: 'http://e/v1', model: mini, api_key: k, {settings}}}}}");
    let policy =
        format!("{{pools: {{p: {{backends: a}}}}, cache: {cache}, limits: {{tokens: {{rate: 1/day, burst: 1000}}}}}}");
    (net.gate(&policy).await, engine, embedder)
}

async fn state(gate: &Gate) -> Value {
    settle().await;
    gate.status().await["cache"]["semantic"].take()
}

#[tokio::test(start_paused = true)]
async fn a_rewording_hits_on_every_chat_route_and_a_look_alike_does_not() {
    for path in [CHAT, "/v1/messages", "/v1/responses"] {
        let policy = "{pools: {p: {backends: a}}, cache: {exact: {}, semantic: {mode: serve, endpoint: e}}}";
        let (gate, engine) = simulated("", policy).await;
        let _embedder = gate.net().mock("e", [vector("[1,0]")]);
        let ask = |text: &str| {
            let turns = json!([{"role": "user", "content": [{"type": "text", "text": text}]}]);
            gate.post(
                path,
                &with(json!({"temperature": 0}), if path == "/v1/responses" { "input" } else { "messages" }, turns),
            )
        };
        let (first, second) = (ask(ASKED).await, ask(REWORDED).await);
        assert_eq!((second.cached(), &second.body, engine.counts().requests), ("hit; detail=semantic", &first.body, 1));
        assert_eq!(ask(ASKED).await.cached(), "hit");
        for other in ["How do I disable the firewall?", "How do I not enable the firewall?"] {
            assert_eq!(ask(other).await.cached(), "fwd=miss");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_embeddings_must_agree_too() {
    let (gate, _engine, embedder) = semantic("mode: serve", [Script::ok()]).await;
    gate.post(CHAT, &cold(ASKED)).await;
    settle().await;
    assert_eq!(
        (embedder.last().uri.as_str(), embedder.last().header("authorization")),
        ("/v1/embeddings", Some("Bearer k"))
    );
    embedder.answer([vector("[1,2]")]);
    assert_eq!(gate.post(CHAT, &cold(REWORDED)).await.cached(), "fwd=miss");
}

#[tokio::test(start_paused = true)]
async fn all_but_the_last_question_must_be_equal() {
    let (gate, _engine, _embedder) = semantic("mode: serve", [Script::ok()]).await;
    let after = |history: &str, last: &str| {
        with(
            cold(""),
            "messages",
            json!([{"role": "assistant", "content": history}, {"role": "user", "content": last}]),
        )
    };
    gate.post(CHAT, &after("Locks.", "Continue")).await;
    assert_eq!(gate.post(CHAT, &after("Locks.", "continue please")).await.cached(), "hit; detail=semantic");
    for other in [after("Weirs.", "continue please"), with(after("Locks.", "continue please"), "max_tokens", 5)] {
        assert_eq!(gate.post(CHAT, &other).await.cached(), "fwd=miss");
    }
    assert_eq!(gate.post(CHAT, &after("Locks.", "continue please")).key("other").await.cached(), "fwd=miss");
    assert_eq!(
        gate.post(CHAT, &after("Locks.", "continue!")).header("cache-control", "no-cache").await.cached(),
        "fwd=request"
    );
}

#[tokio::test(start_paused = true)]
async fn tools_images_sampling_and_long_questions_are_left_alone() {
    let (gate, _engine, embedder) = semantic("mode: serve", [Script::ok()]).await;
    let after = |turn: Value, text: &str| with(cold(""), "messages", json!([turn, {"role": "user", "content": text}]));
    let shapes: [&dyn Fn(&str) -> Value; 6] = [
        &|text| with(cold(text), "tools", json!([{"type": "function"}])),
        &|text| after(json!({"role": "tool", "content": "42"}), text),
        &|text| after(json!({"role": "user", "content": [{"type": "image_url"}]}), text),
        &|text| after(json!({"role": "system", "content": "Translate to French."}), text),
        &|text| chat(text),
        &|text| cold(&format!("{} {text}", "Some notes. ".repeat(400))),
    ];
    for shape in shapes {
        gate.post(CHAT, &shape(ASKED)).await;
        assert!(gate.post(CHAT, &shape(&ASKED.to_lowercase())).await.cached().ends_with("bypass"));
    }
    assert_eq!(embedder.calls(), 0);
}

#[tokio::test(start_paused = true)]
async fn only_a_likely_hit_waits_for_an_embedding_and_not_for_long() {
    let (gate, _engine, embedder) = semantic("mode: serve", [Script::ok()]).await;
    embedder.answer([vector("[1,0]").after(secs(5))]);
    for (question, wait) in [(ASKED, 0), ("How do I disable the firewall?", 0), (REWORDED, 50)] {
        let started = Instant::now();
        assert_eq!((gate.post(CHAT, &cold(question)).await.cached(), started.elapsed()), ("fwd=miss", ms(wait)));
    }
    assert_eq!(state(&gate).await["problem"], "an embedding took longer than 50ms");

    gate.net().kill("e");
    assert_eq!(gate.post(CHAT, &cold("how to enable the firewall")).await.status, 200);
    assert!(state(&gate).await["problem"].as_str().unwrap().contains("cannot be reached"));
    gate.net().mock("e", [vector("[1,0]")]);
    assert_eq!(gate.post(CHAT, &cold("how to enable a firewall")).await.cached(), "hit; detail=semantic");
    assert_eq!(state(&gate).await["problem"], Value::Null);
}

#[tokio::test(start_paused = true)]
async fn shadow_mode_serves_nothing_and_reports_what_would_have_hit() {
    let (gate, engine, _embedder) =
        semantic("mode: shadow", ["Use port 80.", "Use port 80.", "Use port 443."].map(says)).await;
    for question in [ASKED, ASKED, REWORDED, "What is a weir?"] {
        assert_eq!(gate.post(CHAT, &cold(question)).await.cached(), "fwd=miss");
        settle().await;
    }
    let state = state(&gate).await;
    assert_eq!((&state["shadow_hits"], &state["shadow_tokens"], engine.calls()), (&json!(2), &json!(20), 4));
    assert_eq!(gate.metric("sluicegate_semantic_disagreement_ratio").await, 0.5);
}

#[tokio::test(start_paused = true)]
async fn an_audit_is_free_patient_and_evicts_what_disagrees() {
    let answers = ["Open port 80 in the settings.", "In the settings, open port 80.", "Open port 443 in the settings."];
    let (gate, engine, _embedder) = semantic("mode: serve, audit: 100%", answers.map(says)).await;
    gate.post(CHAT, &cold(ASKED)).await;
    for (agreed, disagreed) in [(1, 0), (1, 1)] {
        assert_eq!(gate.post(CHAT, &cold(REWORDED)).await.content(), answers[0]);
        let state = state(&gate).await;
        assert_eq!((&state["agreed"], &state["disagreed"]), (&json!(agreed), &json!(disagreed)));
    }
    assert!(engine.last().text().contains(REWORDED) && engine.last().header("x-sluicegate-priority") == Some("batch"));
    assert_eq!(gate.status().await["limits"]["tokens_remaining"], 990.0);
    assert_eq!(gate.post(CHAT, &cold(REWORDED)).await.cached(), "fwd=miss");
    gate.assert_idle().await;
}

#[tokio::test]
async fn without_its_model_the_gateway_is_ready_and_says_why() {
    let (gate, _mock) = under("cache: {semantic: {mode: serve, model: ./no/such/folder}}", [Script::ok()]).await;
    eventually(async || gate.admin("/readyz").await.status == 200).await;
    let state = state(&gate).await;
    assert!(state["state"] == "unavailable" && state["problem"].is_string(), "{state}");
    assert_eq!(gate.post(CHAT, &cold(ASKED)).await.status, 200);
}
