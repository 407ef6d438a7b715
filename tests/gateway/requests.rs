//! What reaches the engine.

use crate::support::*;

const ODD: &str = "{ \"zeta\":1.10, \"model\" : \"NAME\",\r\n\"messages\":[{\"role\":\"user\",\"content\":\"\\u00e9é\"}],\
    \"chat_template_kwargs\":{\"model\":\"x\"},\"return_token_ids\":true,\"invented\":{\"deep\":[1e400]},\
    \"response_format\":{\"properties\":{\"reasoning\":{},\"label\":{}}} }\n";

#[tokio::test(start_paused = true)]
async fn a_body_goes_upstream_byte_for_byte() {
    let (gate, mock) = one("", [Script::json(200, capture("chat.json"))]).await;
    for body in [ODD.to_owned(), format!("\u{feff}{ODD}")] {
        assert_eq!(gate.post("/v1/chat/completions?x=%20", &body).await.text(), capture("chat.json"));
        assert_eq!((mock.last().text(), mock.last().uri.as_str()), (body.as_str(), "/v1/chat/completions?x=%20"));
    }
}

#[tokio::test(start_paused = true)]
async fn an_alias_changes_the_model_and_nothing_else() {
    let net = Net::default();
    let mock = net.mock("a", [Script::ok()]);
    let gate = net.gate("{pools: {p: {backends: a/base/v1, models: org/llama}}, aliases: {NAME: org/llama}}").await;
    gate.post(CHAT, ODD).await;
    assert_eq!(mock.last().text(), ODD.replace("NAME", "org/llama"));
    assert_eq!(mock.last().uri, "/base/v1/chat/completions");
}

#[tokio::test(start_paused = true)]
async fn usage_is_asked_for_but_shown_only_to_callers_who_asked() {
    let (gate, mock) = one("", [Script::events().send(delta("a")).send(USAGE).send(DONE)]).await;
    for options in [
        None,
        Some(json!(null)),
        Some(json!({})),
        Some(json!({"include_usage": false})),
        Some(json!({"include_usage": true})),
    ] {
        let asked = options == Some(json!({"include_usage": true}));
        let answer = gate
            .post(CHAT, &options.map_or(streamed("hi"), |options| with(streamed("hi"), "stream_options", options)))
            .await;
        let sent: Value = serde_json::from_slice(&mock.last().body).unwrap();
        assert_eq!(sent, with(streamed("hi"), "stream_options", json!({"include_usage": true})));
        assert_eq!(answer.text().contains(USAGE), asked);
        assert_eq!(gate.last_record()["input_tokens"], 7);
    }
}

#[tokio::test(start_paused = true)]
async fn usage_is_not_asked_for_where_engines_would_refuse_it() {
    let (gate, mock) = one("", [Script::ok()]).await;
    for (path, body) in [(CHAT, chat("hi")), ("/v1/messages", streamed("hi")), ("/v1/responses", streamed("hi"))] {
        gate.post(path, &body).await;
        assert_eq!(mock.last().text(), body.to_string());
    }
}

#[tokio::test(start_paused = true)]
async fn engine_controls_are_kept_from_callers_unless_they_are_trusted() {
    for trusted in [false, true] {
        let (gate, mock) = one(&format!("trust_callers: {trusted}"), [Script::ok()]).await;
        gate.chat().header("X-Vllm-Priority", "-9").header("X-data-parallel-rank", "1").await;
        assert_eq!(mock.last().header("x-vllm-priority").is_some(), trusted);
        assert_eq!(mock.last().header("x-data-parallel-rank").is_some(), trusted);

        for (path, control) in
            [(CHAT, "kv_transfer_params"), (CHAT, "bootstrap_host"), ("/v1/rerank", "bootstrap_room")]
        {
            let answer = gate.post(path, &with(chat("hi"), control, "elsewhere")).await;
            if trusted {
                assert_eq!(answer.status, 200);
            } else {
                answer.assert_error(400, "invalid_request", control);
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_callers_credential_goes_upstream_unless_the_pool_has_its_own() {
    for (settings, authorization, key) in
        [("", "Bearer caller", Some("caller")), ("api_key: pool", "Bearer pool", None)]
    {
        let (gate, mock) = one(settings, [Script::ok()]).await;
        gate.chat().header("authorization", "Bearer caller").header("x-api-key", "caller").await;
        assert_eq!((mock.last().header("authorization"), mock.last().header("x-api-key")), (Some(authorization), key));
    }
}

#[tokio::test(start_paused = true)]
async fn only_end_to_end_headers_cross() {
    let (gate, mock) = one("", [Script::ok().header("keep-alive", "timeout=5").header("x-engine", "1")]).await;
    let request = gate
        .chat()
        .header("connection", "x-hop")
        .header("x-hop", "1")
        .header("accept-encoding", "gzip")
        .header("anthropic-version", "1");
    let (answer, seen) = (request.chunked().await, mock.last());
    for name in ["connection", "x-hop", "accept-encoding", "transfer-encoding"] {
        assert_eq!(seen.header(name), None, "{name}");
    }
    assert_eq!((seen.header("host"), seen.header("anthropic-version")), (Some("a"), Some("1")));
    assert_eq!((answer.header("keep-alive"), answer.header("x-engine")), (None, Some("1")));
}

#[tokio::test(start_paused = true)]
async fn a_request_id_is_honoured_if_it_is_fit_and_is_new_for_each_attempt() {
    let (gate, mock) = one("", [Script::error(500), Script::ok().header("x-request-id", "the engine's")]).await;
    assert_eq!(gate.chat().header("x-request-id", "mine").await.header("x-request-id"), Some("mine"));
    assert_eq!(
        mock.seen().iter().map(|seen| seen.header("x-request-id").unwrap()).collect::<Vec<_>>(),
        ["mine", "mine-2"]
    );

    let answer = gate.chat().header("x-request-id", &"x".repeat(5000)).await;
    assert_eq!(answer.header("x-request-id").map(str::len), Some(32));
    assert_eq!(answer.header("x-request-id"), mock.last().header("x-request-id"));
}
