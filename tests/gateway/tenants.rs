//! Who may call, and for what.

use std::sync::Arc;

use crate::support::*;

/// The SHA-256 of `abc`.
const HASHED: &str = "sha256:BA7816BF8F01CFEA414140DE5DAE2223B00361A396177A9CB410FF61F20015AD";

fn tenant(gate: &Gate) -> Value {
    gate.last_record()["tenant"].take()
}

#[tokio::test(start_paused = true)]
async fn a_key_names_its_tenant_and_goes_no_further() {
    let (gate, mock) = under(&format!("tenants: {{a: {{api_keys: [secret-1, '{HASHED}']}}}}"), [Script::ok()]).await;
    for (name, value) in [("authorization", "Bearer secret-1"), ("authorization", "bearer  abc"), ("x-api-key", "abc")]
    {
        assert_eq!(gate.chat().header(name, value).await.status, 200);
        assert_eq!((tenant(&gate), mock.last().header(name)), (json!("a"), None));
    }
    gate.chat().key("abc").tenant("b").header("connection", "x-tenant").await;
    assert_eq!(mock.last().header("x-tenant"), Some("a"));
    gate.chat().await.assert_error(401, "invalid_api_key", "is needed");
    for wrong in ["secret-", "secret-11", HASHED] {
        gate.chat().key(wrong).await.assert_error(401, "invalid_api_key", "not one of");
    }
    assert_eq!(gate.post("/v1/messages", "{}").await.json()["error"]["type"], "authentication_error");
    assert_eq!(gate.ask("GET", "/v1/models").await.status, 401);
    assert_eq!(gate.ask("GET", "/nowhere").await.status, 401);
    assert_eq!((gate.ask("GET", "/health").await.status.as_u16(), mock.calls()), (200, 4));

    let shown = gate.log_text() + gate.admin("/status").await.text() + gate.admin("/metrics").await.text();
    assert!(!shown.contains("secret-") && !shown.to_uppercase().contains(&HASHED[7..]));
}

#[tokio::test(start_paused = true)]
async fn a_header_names_a_tenant_only_from_a_trusted_address() {
    let (gate, mock) =
        under("identity: {}, tenants: {open: {}, keyed: {api_keys: k}, revoked: {api_keys: []}}", [Script::ok()]).await;
    assert_eq!(gate.chat().tenant("open").key("what an SDK must send").await.status, 200);
    for name in ["keyed", "revoked", "unlisted"] {
        gate.chat().tenant(name).await.assert_error(401, "invalid_api_key", "x-tenant");
    }
    gate.chat().tenant("open").tenant("keyed").await.assert_error(400, "invalid_request", "once");

    assert_eq!(gate.chat().tenant("open").key("k").await.status, 200);
    assert_eq!((tenant(&gate), mock.last().header("x-tenant")), (json!("keyed"), Some("keyed")));

    let core = Arc::downgrade(&gate.core);
    gate.net().host("afar", move |stream| core.upgrade().unwrap().serve_from(stream, [192, 0, 2, 1].into()));
    let from_afar = gate.net().ask("afar", "POST", CHAT).body("{}").tenant("open").await;
    from_afar.assert_error(401, "invalid_api_key", "identity.trusted_from");
}

#[tokio::test(start_paused = true)]
async fn unlisted_names_each_get_a_copy_of_the_default_up_to_a_bound() {
    let policy = "identity: {max_tenants: 3}, tenants: {default: {limits: {requests: 1/min}}}";
    let (gate, _mock) = under(policy, [Script::ok()]).await;
    let mut statuses = Vec::new();
    for name in ["a", "a", "b", "c", "d", "e", "a"] {
        statuses.push(gate.chat().tenant(name).await.status.as_u16());
    }
    // The last two newcomers share one account, and do not wash out what `a` has spent.
    assert_eq!(statuses, [200, 429, 200, 200, 200, 429, 429]);

    sleep(secs(61)).await;
    for name in ["d", "e"] {
        assert_eq!(gate.chat().tenant(name).await.status, 200);
    }
    for name in 0..200 {
        gate.chat().tenant(&format!("\"name\\{name}")).await;
    }
    assert_eq!((gate.status().await["unlisted_tenants"].take(), tenant(&gate)), (json!(3), json!("\"name\\199")));
    let metrics = gate.admin("/metrics").await;
    assert!(metrics.text().split("tenant=").skip(1).all(|rest| rest.starts_with("\"default\"")));
}

#[tokio::test(start_paused = true)]
async fn a_tenant_reaches_only_its_models_and_pools() {
    let net = Net::default();
    for (name, model) in [("us", "llama-8b"), ("eu", "llama-8b"), ("big", "qwen")] {
        net.engine(name, &format!("--model {model}"));
    }
    let gate = net
        .gate(
            "{pools: {us: {backends: us, models: llama-*}, eu: {backends: eu, models: llama-*}, big: {backends: big, models: qwen}},
              aliases: {best: qwen},
              tenants: {all: {api_keys: all}, europe: {api_keys: europe, pools: eu}, small: {api_keys: small, models: llama-8b}}}",
        )
        .await;
    let ask = |key, model: &str| gate.post(CHAT, &with(chat("hi"), "model", model)).key(key);
    for (key, model, backend) in [("all", "llama-8b", "us"), ("all", "best", "big"), ("europe", "llama-8b", "eu")] {
        assert_eq!(ask(key, model).await.backend(), backend);
    }
    for (key, model) in [("europe", "qwen"), ("small", "llama-70b"), ("small", "best")] {
        ask(key, model).await.assert_error(403, "model_not_allowed", model);
    }
    gate.post("/v1/rerank", "{}").key("small").await.assert_error(403, "model_not_allowed", "must name one");

    for (key, expected) in
        [("all", &["best", "llama-8b", "qwen"][..]), ("europe", &["llama-8b"]), ("small", &["llama-8b"])]
    {
        let list = gate.ask("GET", "/v1/models").key(key).await.json();
        let mut ids: Vec<_> = list["data"].as_array().unwrap().iter().map(|model| &model["id"]).collect();
        ids.sort_by_key(|id| id.as_str());
        assert_eq!(ids, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn the_priority_header_lowers_a_tenants_class_and_never_raises_it() {
    let (gate, mock) = under("tenants: {a: {api_keys: k}}", [Script::ok()]).await;
    for (asked, given) in [("interactive", "standard"), ("Batch", "batch")] {
        gate.chat().key("k").priority(asked).await;
        assert_eq!(
            (gate.last_record()["priority"].as_str(), mock.last().header("x-sluicegate-priority")),
            (Some(given), Some(given))
        );
    }
    gate.chat().key("k").priority("urgent").await.assert_error(400, "invalid_request", "`interactive`");

    let (open, _mock) = one("", [Script::ok()]).await;
    open.chat().priority("interactive").await;
    assert_eq!(open.last_record()["priority"], "interactive");
}
