//! Limits hold whichever member, header or route a caller uses.

use crate::support::*;

const BUDGET: &str = "limits: {tokens: {rate: 1/day, burst: 60000}}";

async fn charged(gate: &Gate) -> u64 {
    settle().await;
    (60_000.0 - gate.status().await["limits"]["tokens_remaining"].as_f64().unwrap()).to_string().parse().unwrap()
}

#[tokio::test(start_paused = true)]
async fn controls_have_no_effect_unless_callers_are_trusted() {
    let body = r#"{ "priority": -9, "id_slot":0,"model":"m" , "routed_dp_rank":1,"n":1,"data_parallel_rank":1,"disagg_prefill_dp_rank":1,"pri\u006frity":-9 }"#;
    let headers = [
        "x-vllm-priority",
        "x-override-priority",
        "x-prefiller-host-port",
        "x-sgl-supernode-peer",
        "x-body-compressed",
    ];
    for path in [CHAT, "/v1/responses", "/v1/embeddings", "/v1/score"] {
        for is_trusted in [false, true] {
            let (gate, mock) = one(&format!("trust_callers: {is_trusted}"), [Script::ok()]).await;
            assert_eq!(headers.iter().fold(gate.post(path, body), |ask, name| ask.header(name, "1")).await.status, 200);
            let seen = mock.last();
            assert_eq!(
                seen.json(),
                if is_trusted { serde_json::from_str(body).unwrap() } else { json!({"model": "m", "n": 1}) }
            );
            assert!(headers.iter().all(|name| seen.header(name).is_some() == is_trusted));
        }
    }
    let (gate, _mock) = one("", [Script::ok()]).await;
    gate.post(CHAT, &with(chat("hi"), "ec_transfer_params", json!({"host": "x"}))).await.assert_error(
        400,
        "invalid_request",
        "trust_callers",
    );
}

#[tokio::test(start_paused = true)]
async fn a_tenants_models_bind_lora_path() {
    let (gate, _mock) = under("tenants: {t: {api_keys: k, models: [m, ours]}}", [Script::ok()]).await;
    for (adapter, status) in
        [(json!("ours"), 200), (json!(null), 200), (json!("theirs"), 403), (json!(["ours", null, "theirs"]), 403)]
    {
        assert_eq!(gate.post(CHAT, &with(chat("hi"), "lora_path", adapter)).key("k").await.status, status);
    }
    for (name, value) in [("model", json!("m:theirs")), ("lora", json!([{"id": 0, "scale": 1}]))] {
        assert_eq!(gate.post(CHAT, &with(chat("hi"), name, value)).key("k").await.status, 403);
    }
}

#[tokio::test(start_paused = true)]
async fn a_background_response_keeps_its_reservation_until_its_usage_is_known() {
    let response = |status: &str, usage: Value| {
        Script::json(200, json!({"id": "resp_1", "status": status, "output": [], "usage": usage}).to_string())
    };
    let (gate, mock) = under(BUDGET, [response("queued", Value::Null)]).await;
    let request = json!({"input": "hi", "background": true, "max_output_tokens": 50_000});
    assert_eq!(gate.post("/v1/responses", &request).await.status, 200);
    gate.post("/v1/responses", &request).await.assert_error(429, "token_limited", "tokens");
    gate.ask("GET", "/v1/responses/resp_1").await;
    assert!(charged(&gate).await > 50_000);

    mock.answer([response("cancelled", json!({"input_tokens": 10, "output_tokens": 90}))]);
    for _ in 0..2 {
        assert_eq!((gate.ask("GET", "/v1/responses/resp_1").await.status.as_u16(), charged(&gate).await), (200, 100));
    }
}

#[tokio::test(start_paused = true)]
async fn scoring_routes_are_served_and_charged() {
    let request = json!({"model": "m", "query": "word", "documents": [text("a", 1000)]});
    for path in [
        "/v1/rerank",
        "/rerank",
        "/v2/rerank",
        "/v1/score",
        "/score",
        "/v2/embed",
        "/pooling",
        "/classify",
        "/v1/responses/compact",
    ] {
        for (reply, tokens) in [
            (r#"{"usage":{"total_tokens":70}}"#, 70),
            (r#"{"meta":{"billed_units":{"input_tokens":80}}}"#, 80),
            ("[0.5]", 1001),
        ] {
            let (gate, _mock) = under(BUDGET, [Script::json(200, reply)]).await;
            assert_eq!((gate.post(path, &request).await.text(), charged(&gate).await), (reply, tokens), "{path}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn llama_cpps_own_members_are_reserved_and_charged() {
    for name in ["n", "n_cmpl"] {
        let (gate, _mock) = under(BUDGET, [Script::ok()]).await;
        gate.post(CHAT, &with(chat("hi"), name, 4)).await;
        assert_eq!(charged(&gate).await, 7 + 4 * 3);
    }
    let (gate, _mock) = under(BUDGET, [Script::events().send(delta("a")).hang()]).await;
    let _open = gate.post(CHAT, &with(with(streamed("hi"), "max_tokens", 1), "n_predict", 40_000)).open().await;
    assert!(charged(&gate).await > 40_000);
}

#[tokio::test(start_paused = true)]
async fn a_large_stream_with_log_probabilities_is_cached_without_being_parsed_into_a_tree() {
    let plain = delta(&"a".repeat(1000));
    let with_logprobs = plain.replace(r#""index":0"#, r#""index":0,"logprobs":{"content":[{"logprob":0}]}"#);
    for (event, calls) in [(plain, 1), (with_logprobs, 2)] {
        let stream = event.repeat(1100) + STOP + USAGE + DONE;
        let (gate, mock) = under("cache: {exact: {}}", [Script::events().send(stream), Script::ok()]).await;
        for _ in 0..2 {
            assert_eq!(gate.post(CHAT, &with(cold("hi"), "stream", true)).await.content().len(), 1_100_000);
        }
        assert_eq!((gate.post(CHAT, &cold("hi")).await.status.as_u16(), mock.calls()), (200, calls));
    }
}
