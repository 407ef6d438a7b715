//! Other pools, for when a request's own will not do.

use crate::support::*;

async fn chain(first: Script, settings: &str, sections: &str) -> (Gate, [Mock; 3]) {
    let net = Net::default();
    let mocks = [net.mock("a", [first]), net.mock("b", [Script::ok()]), net.mock("c", [Script::ok()])];
    let big = format!(
        "{{backends: a, models: m, api_key: big-key, fallback: [{{pool: small, model: s}}, {{pool: spare}}], {settings}}}"
    );
    let policy = format!(
        "{{pools: {{p: {big}, small: {{backends: b, models: s}}, spare: {{backends: c, models: x}}}}, {sections}}}"
    );
    (net.gate(&policy).await, mocks)
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_fails_is_down_or_is_full_gives_way() {
    for trouble in ["fails", "down", "full", "busy"] {
        let script = match trouble {
            "fails" => Script::error(500),
            "busy" => Script::error(429).header("retry-after", "8"),
            _ => Script::ok().after(secs(100)),
        };
        let (gate, [_, small, _]) = chain(script, "concurrency: 1, queue: {max_requests: 0}", "").await;
        let _ahead = (trouble == "full").then(|| gate.chat().spawn());
        if trouble == "down" {
            gate.net().kill("a");
        }
        sleep(secs(3)).await;
        let answer = tokio::time::timeout(secs(1), gate.chat().key("mine")).await.unwrap();
        let said = ["x-sluicegate-fallback", "x-sluicegate-model"].map(|name| answer.header(name));
        assert_eq!((answer.backend(), said), ("b", [Some("small"), Some("s")]), "{trouble}");
        assert_eq!(small.last().text(), with(chat("hi"), "model", "s").to_string());
        assert_eq!(
            (small.last().header("authorization"), gate.last_record()["pool"].as_str()),
            (Some("Bearer mine"), Some("small"))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenant_falls_back_only_within_its_pools() {
    let tenants = "tenants: {a: {api_keys: a, pools: [p, spare]}, b: {api_keys: b, pools: p}}";
    let (gate, [_, small, spare]) = chain(Script::error(500), "", tenants).await;
    assert_eq!(gate.chat().key("a").await.header("x-sluicegate-model"), Some("m"));
    assert_eq!((gate.chat().key("b").await.status.as_u16(), small.calls(), spare.calls()), (500, 0, 1));
}

#[tokio::test(start_paused = true)]
async fn a_callers_mistake_does_not_fall_back_and_the_first_error_stands() {
    let (gate, [big, small, spare]) = chain(Script::error(400), "", "").await;
    assert_eq!((gate.chat().await.status.as_u16(), small.calls()), (400, 0));
    big.answer([Script::error(502)]);
    small.answer([Script::error(400)]);
    spare.answer([Script::error(500)]);
    assert_eq!(gate.chat().await.status, 502);
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_fallback_is_tried_only_for_its_causes_and_classes() {
    let net = Net::default();
    let (first, _others) = (net.mock("a", [Script::ok()]), ["b", "c"].map(|name| net.mock(name, [Script::ok()])));
    let gate = net
        .gate(
            "pools: {p: {backends: a, breaker: {failures: 100}, retry: {attempts: 1}, fallback: [{pool: long, causes: context_length},
                {pool: spare, causes: failed, priorities: interactive}]}, long: {backends: b, models: l}, spare: {backends: c, models: s}}",
        )
        .await;
    for (script, class, pool) in [
        (Script::json(400, capture("error-context.json")), "batch", Some("long")),
        (Script::error(400), "interactive", None),
        (Script::error(500), "interactive", Some("spare")),
        (Script::error(500), "standard", None),
        (Script::error(429), "interactive", None),
    ] {
        first.answer([script]);
        assert_eq!(gate.chat().priority(class).await.header("x-sluicegate-fallback"), pool, "{class}");
    }
}
