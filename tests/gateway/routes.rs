//! Which routes are served, and in which dialect they are refused.

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn relayed_routes_pass_without_being_read() {
    let net = Net::default();
    let mock = net.mock("a", [Script::bare(201).send("not JSON")]);
    let gate = net.gate("{server: {passthrough: [detokenize, /lora/*]}, pools: {p: {backends: a}}}").await;
    for (method, path) in [
        ("POST", "/v1/audio/speech"),
        ("POST", "/v1/images/generations"),
        ("POST", "/v1/rerank"),
        ("POST", "/v1/messages/count_tokens"),
        ("GET", "/v1/responses/resp_1?stream=true"),
        ("DELETE", "/v1/responses/resp_1"),
        ("POST", "/v1/responses/resp_1/cancel"),
        ("POST", "/detokenize"),
        ("GET", "/lora/list"),
    ] {
        let answer = gate.ask(method, path).await;
        assert_eq!((answer.status.as_u16(), answer.text()), (201, "not JSON"), "{path}");
        assert_eq!((mock.last().method.as_str(), mock.last().uri.as_str()), (method, path));
    }
    assert!(gate.log().iter().all(|record| record["outcome"] == "ok"));
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn an_empty_relayed_reply_is_a_success() {
    let (gate, _mock) = one("", [Script::bare(204), Script::json(200, "{}")]).await;
    assert_eq!(gate.ask("DELETE", "/v1/responses/r").await.status, 204);
    assert_eq!(gate.ask("GET", "/v1/responses/r").await.text(), "{}");
    assert!(gate.log().iter().all(|record| record["outcome"] == "ok"));
}

#[tokio::test(start_paused = true)]
async fn nothing_else_reaches_an_engine() {
    let (gate, mock) = one("", [Script::ok()]).await;
    for path in [
        "/invocations",
        "/metrics",
        "/v1/audio/../../invocations",
        "/v1/audio/%2e%2E/x",
        "/v1/images/a%2fb",
        "/v1/responses/",
        "//v1/completions",
    ] {
        gate.post(path, "{}").await.assert_error(404, "unknown_route", "server.passthrough");
    }
    gate.ask("GET", CHAT).await.assert_error(404, "unknown_route", "it takes POST");
    gate.post("/chat/completions", "{}").await.assert_error(404, "unknown_route", "should end in /v1");
    assert_eq!(mock.calls(), 0);
}

#[tokio::test(start_paused = true)]
async fn errors_speak_the_routes_dialect() {
    let (gate, _mock) = one("", [Script::ok()]).await;
    let (openai, anthropic) = (gate.post(CHAT, "{").await.json(), gate.post("/v1/messages", "{").await.json());
    assert_eq!((&openai["type"], &anthropic["type"]), (&Value::Null, &json!("error")));
    for error in [&openai["error"], &anthropic["error"]] {
        assert_eq!((&error["type"], &error["code"]), (&json!("invalid_request_error"), &json!("invalid_request")));
    }
}

#[tokio::test(start_paused = true)]
async fn models_are_the_union_of_what_would_be_routed() {
    let net = Net::default();
    net.mock("a", [Script::ok()]);
    net.engine("b", "--model org/big");
    net.engine("c", "--model unrouted");
    let pools = "{p: {backends: a, models: [s*, named]}, q: {backends: [dead, b], models: org/*}, r: {backends: c, models: x*}, s: {backends: dead, models: away}}";
    let gate = net.gate(&format!("{{pools: {pools}, aliases: {{default: org/big}}}}")).await;

    let list = gate.ask("GET", "/v1/models").await.json();
    let models: Vec<_> = list["data"]
        .as_array()
        .unwrap()
        .iter()
        .map(|model| (model["id"].as_str().unwrap(), model["owned_by"].as_str().unwrap()))
        .collect();
    assert_eq!(
        models,
        [("smol", "llamacpp"), ("named", "llamacpp"), ("org/big", "vllm"), ("default", "vllm"), ("away", "sluicegate")]
    );
    assert_eq!((&list["object"], &list["data"][0]["meta"]["n_ctx"]), (&json!("list"), &json!(4096)));

    assert_eq!(gate.ask("GET", "/v1/models/org%2Fbig").await.json()["id"], "org/big");
    gate.ask("GET", "/v1/models/unrouted").await.assert_error(404, "model_not_found", "/v1/models");
}

#[tokio::test(start_paused = true)]
async fn an_engine_that_guards_its_model_list_is_heeded() {
    let (gate, mock) = one("", [Script::ok()]).await;
    mock.page("/v1/models", Script::error(401));
    assert_eq!(gate.ask("GET", "/v1/models").await.status, 401);
}
