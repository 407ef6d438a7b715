//! The policy's `routes`, and `cordon`.

use crate::support::*;

const POOLS: &str = "pools: {p: {backends: a, models: [m, small]}, long: {backends: b, models: long}, canary: {backends: c, models: next}}";

async fn routed(sections: &str) -> (Gate, [Mock; 3]) {
    let net = Net::default();
    let mocks = ["a", "b", "c"].map(|name| net.mock(name, [Script::ok()]));
    (net.gate(&format!("{{{POOLS}, telemetry: {{access_log: false}}, {sections}}}")).await, mocks)
}

fn model_of(answer: &Answer) -> &str {
    assert_eq!(answer.status, 200, "{}", answer.text());
    answer.header("x-sluicegate-model").unwrap_or("unrouted")
}

#[tokio::test(start_paused = true)]
async fn the_first_route_whose_conditions_hold_decides() {
    let (gate, [a, b, _]) = routed(
        "aliases: {default: m}, identity: {}, tenants: {default: {priority: interactive}}, routes: [
            {model: m, when: {min_input_tokens: 1k}, to: long},
            {model: m, when: {tenants: 'lab-*'}, to: next},
            {model: m, when: {headers: {x-canary: ['yes', 'on']}}, to: next},
            {model: m, when: {priorities: batch}, to: long},
            {model: m, when: {max_input_tokens: 100, tools: false}, to: small}]",
    )
    .await;
    let ask = |body: Value| gate.post(CHAT, &with(body, "model", "default"));
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    for (ask, model) in [
        (ask(chat(&text(0, 1100))).tenant("lab-1"), "long"),
        (ask(chat("hi")).tenant("lab-1"), "next"),
        (ask(chat("hi")).tenant("t").header("x-canary", "on"), "next"),
        (ask(chat("hi")).tenant("t").priority("batch"), "long"),
        (ask(with(chat("hi"), "tools", tools)).tenant("t"), "unrouted"),
        (ask(chat(&text(0, 500))).tenant("t"), "unrouted"),
        (ask(with(chat("hi"), "tools", json!([]))).tenant("t").header("x-canary", "no"), "small"),
    ] {
        assert_eq!(model_of(&ask.await), model);
    }
    assert_eq!([a.last().json()["model"].take(), b.last().json()["model"].take()], ["small", "long"]);
}

#[tokio::test(start_paused = true)]
async fn a_split_gives_each_arm_its_share_and_keeps_a_conversation_on_every_gateway() {
    const SPLIT: &str = "routes: {model: m, to: [{model: m, weight: 9}, {model: next, pool: canary, weight: 1}]}";
    let ((first, _mocks), (second, _more)) = (routed(SPLIT).await, routed(SPLIT).await);
    let mut on_canary = 0;
    for conversation in 0..5000 {
        let turns =
            [text("shared", 300), format!("question {conversation}"), "answer".to_owned(), "and then?".to_owned()];
        let opening = first.post(CHAT, &talk(&turns[..2])).await;
        assert_eq!(model_of(&second.post(CHAT, &talk(&turns)).await), model_of(&opening), "{conversation}");
        on_canary += usize::from(model_of(&opening) == "next");
    }
    assert!((400..=600).contains(&on_canary), "{on_canary}");
}

#[tokio::test(start_paused = true)]
async fn raising_a_canarys_weight_moves_conversations_only_to_it() {
    let mut arms = Vec::new();
    for weight in [0, 1, 5] {
        let (gate, _mocks) =
            routed(&format!("routes: {{model: m, to: [{{weight: 9}}, {{model: next, weight: {weight}}}]}}")).await;
        let mut is_canary = Vec::new();
        for session in 0..100 {
            is_canary.push(model_of(&gate.chat().header("x-sluicegate-session", &session.to_string()).await) == "next");
        }
        arms.push(is_canary);
    }
    let [none, few, more] = [0, 1, 2].map(|at| arms[at].iter().filter(|is| **is).count());
    assert!(none == 0 && few > 0 && more > few && arms[1].iter().zip(&arms[2]).all(|(before, after)| before <= after));
}

#[tokio::test(start_paused = true)]
async fn a_route_never_takes_a_tenant_outside_its_pools() {
    let (gate, [_, _, canary]) =
        routed("tenants: {in: {api_keys: in, pools: p}, any: {api_keys: any}}, routes: [{model: [m, auto], to: next}]")
            .await;
    assert_eq!(model_of(&gate.chat().key("in").await), "unrouted");
    gate.post(CHAT, &with(chat("hi"), "model", "auto")).key("in").await.assert_error(
        404,
        "model_not_found",
        "no route",
    );
    assert_eq!(canary.calls(), 0);
    for (key, is_listed) in [("in", false), ("any", true)] {
        assert_eq!(gate.ask("GET", "/v1/models").key(key).await.text().contains("\"auto\""), is_listed);
    }
    assert_eq!(model_of(&gate.post(CHAT, &with(chat("hi"), "model", "auto")).key("any").await), "next");
}

#[tokio::test(start_paused = true)]
async fn a_follow_up_goes_where_its_response_is_stored() {
    let (gate, [a, b, _]) = routed("routes: {model: m, when: {min_input_tokens: 1k}, to: long}").await;
    b.answer([Script::json(200, r#"{"id": "resp_1", "object": "response", "status": "completed", "output": []}"#)]);
    gate.post("/v1/responses", &json!({"model": "m", "input": text(0, 2000)})).await;
    gate.post("/v1/responses", &json!({"model": "m", "input": "short", "previous_response_id": "resp_1"})).await;
    assert_eq!((a.calls(), b.calls(), b.last().json()["model"].take()), (0, 2, json!("long")));
}

#[tokio::test(start_paused = true)]
async fn a_cordoned_backend_finishes_its_streams_and_gets_nothing_new() {
    let slow = Script::events().send(delta("a")).sleep(secs(5)).send([STOP, DONE].concat());
    let (gate, a, _b) = two("", slow, Script::ok()).await;
    let open = gate.stream().open().await;
    gate.core.reload("pools: {p: {backends: [a, b], routing: round_robin, cordon: a}}");
    for _ in 0..4 {
        assert_eq!(gate.chat().await.backend(), "b");
    }
    assert!(open.finish().await.text().ends_with(DONE));
    assert_eq!((a.calls(), gate.backend(0).await["cordoned"].take()), (1, json!(true)));
    gate.core.reload("pools: {p: {backends: [a, b], cordon: [a, b]}}");
    assert_eq!(gate.chat().await.error(), (503, "no_backend".to_owned()));
}

#[test]
fn mistakes_are_named() {
    for (route, message) in [
        ("{model: m, to: lnog}", "no pool serves `lnog`"),
        ("{model: m, to: {model: long, pool: canary}}", "not among the `models` of pool `canary`"),
        ("{model: m, to: {pool: canry}}", "did you mean `canary`"),
        ("{model: m, to: [long, long]}", "two arms"),
        ("{model: m, to: 'l*'}", "without `*`"),
        ("{model: m, when: {tenants: a}, to: long}", "needs a `tenants` section"),
        ("{model: m, when: {min_tokens: 1}, to: long}", "min_input_tokens"),
    ] {
        let error = mistake(&format!("{{{POOLS}, routes: [{route}]}}"));
        assert!(error.contains(message), "{error}");
    }
    assert!(mistake("pools: {p: {backends: a, cordon: b}}").contains("not among the pool's `backends`"));
}
