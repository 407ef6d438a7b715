//! Responses that an engine stores.

use crate::support::*;

const RESPONSES: &str = "/v1/responses";

fn follow_up(id: &Value, topic: usize) -> Value {
    json!({"model": "m", "input": text(topic, 50), "previous_response_id": id})
}

#[tokio::test(start_paused = true)]
async fn a_follow_up_goes_to_the_engine_that_holds_its_response() {
    for routing in ["prefix_affinity", "round_robin"] {
        let gate = fleet("", &format!("routing: {routing}")).await;
        // The id is used while its stream is still running.
        let mut first = gate.post(RESPONSES, &json!({"model": "m", "input": "hi", "stream": true})).open().await;
        first.next().await;
        let (holder, mut id) = (first.answer.backend().to_owned(), first.answer.events()[0]["response"]["id"].take());
        for topic in 0..8 {
            let path = format!("{RESPONSES}/{}", id.as_str().unwrap());
            assert_eq!(gate.ask("GET", &path).await.backend(), holder);
            assert_eq!(gate.ask("POST", &format!("{path}/cancel")).await.backend(), holder);
            let answer = gate.post(RESPONSES, &follow_up(&id, topic)).await;
            assert_eq!(answer.backend(), holder);
            id = answer.json()["id"].take();
        }
        gate.net().kill(&holder);
        assert_eq!(gate.post(RESPONSES, &follow_up(&id, 0)).await.backend(), holder);
        sleep(secs(3)).await;
        gate.post(RESPONSES, &follow_up(&id, 0)).await.assert_error(503, "no_backend", "holds this response");
        gate.core.reload("pools: {p: {backends: e}}");
        gate.post(RESPONSES, &follow_up(&id, 0)).await.assert_error(404, "response_not_found", "has left the pool");
    }
}

#[tokio::test(start_paused = true)]
async fn only_the_caller_that_made_a_response_may_use_its_id() {
    for (tenants, unknown) in [("", 200), ("tenants: {ann: {api_keys: ann}, bob: {api_keys: bob}}", 404)] {
        let (gate, mock) = under(tenants, [Script::json(200, r#"{"id":"resp_1","output":[]}"#)]).await;
        gate.post(RESPONSES, &json!({"conversation": "conv_1"})).key("ann").await;
        let uses = || {
            [
                gate.post(RESPONSES, &follow_up(&json!("resp_1"), 0)),
                gate.post(RESPONSES, &json!({"conversation": {"id": "conv_1"}})),
                gate.post("/v1/responses/input_tokens", &follow_up(&json!("resp_1"), 0)),
                gate.ask("GET", "/v1/responses/resp%5F1/input_items"),
                gate.ask("DELETE", "/v1/responses/resp_1"),
            ]
        };
        for ask in uses() {
            ask.key("bob").await.assert_error(404, "response_not_found", "this caller");
        }
        assert_eq!(mock.calls(), 1);

        // The engine gives another caller the same id.
        gate.post(RESPONSES, "{}").key("bob").await;
        for ask in uses() {
            assert_eq!(ask.header("x-api-key", "ann").await.status, 200);
        }
        gate.post(RESPONSES, &json!({"request_id": "resp_2"})).key("bob").await.assert_error(
            400,
            "invalid_request",
            "trust_callers",
        );
        gate.post(RESPONSES, &json!({"conversation": "resp_2"})).key("ann").await;
        assert_eq!(gate.ask("GET", "/v1/responses/resp_2").key("ann").await.status, unknown);
    }
}

#[tokio::test(start_paused = true)]
async fn an_id_finds_its_pool() {
    let net = Net::default();
    let _engines = ["a", "b"].map(|name| net.engine(name, ""));
    let gate = net.gate("pools: {a: {backends: a, models: a}, b: {backends: b, models: b}}").await;
    let id = gate.post(RESPONSES, &json!({"model": "b", "input": "hi"})).await.json()["id"].take();
    assert_eq!(gate.ask("GET", &format!("{RESPONSES}/{}", id.as_str().unwrap())).await.backend(), "b");
}
