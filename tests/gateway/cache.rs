//! The exact cache: what is the same request, and what is stored.

use crate::support::*;

const EXACT: &str = "cache: {exact: {}}";

#[tokio::test(start_paused = true)]
async fn a_hit_is_free_and_says_how_old_it_is() {
    let (gate, mock) =
        under("cache: {exact: {ttl: 1m}}, limits: {tokens: {rate: 1/day, burst: 1000}}", [Script::ok()]).await;
    let first = gate.post(CHAT, &cold("hi")).await;
    sleep(secs(7)).await;
    let second = gate.post(CHAT, &cold("hi")).await;
    assert_eq!((first.cached(), second.cached(), second.header("age")), ("fwd=miss", "hit", Some("7")));
    assert!(first.body == second.body && second.header("server-timing").unwrap().contains("cache;dur="));
    assert_eq!((mock.calls(), gate.status().await["limits"]["tokens_remaining"].take()), (1, json!(990.0)));
    assert_eq!(gate.metric("sluicegate_cache_saved_tokens_total{result=\"hit").await, 10.0);
    assert_eq!(
        (gate.metric("sluicegate_tokens_total").await, gate.last_record()["cache"].take()),
        (10.0, json!("hit"))
    );

    sleep(secs(60)).await;
    assert_eq!(gate.post(CHAT, &cold("hi")).await.cached(), "fwd=miss");
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn only_an_explicit_zero_or_an_embedding_is_deterministic() {
    let (gate, mock) = under(EXACT, [Script::ok()]).await;
    for body in [chat("hi"), with(chat("hi"), "temperature", 0.1), with(cold("hi"), "store", true)] {
        gate.post(CHAT, &body).await;
        assert_eq!(gate.post(CHAT, &body).await.cached(), "fwd=bypass", "{body}");
    }
    let twice = r#"{"temperature":1,"temperature":0,"messages":[]}"#;
    assert_eq!(gate.post(CHAT, twice).await.cached(), "fwd=bypass");
    let follow_up = json!({"temperature": 0, "input": "hi", "previous_response_id": "resp_1"});
    assert_eq!(gate.post("/v1/responses", &follow_up).await.cached(), "fwd=bypass");

    mock.answer([Script::json(200, r#"{"data":[{"embedding":[1]}]}"#)]);
    gate.post("/v1/embeddings", r#"{"input":"hi"}"#).await;
    assert_eq!(gate.post("/v1/embeddings", r#"{"input":"hi"}"#).await.cached(), "hit");

    let (gate, _mock) = under("cache: {exact: {when: always}}", [Script::ok()]).await;
    gate.chat().await;
    assert_eq!(gate.chat().await.cached(), "hit");
}

#[tokio::test(start_paused = true)]
async fn everything_counts_but_spacing_top_level_order_and_a_short_list() {
    let (gate, _mock) = under("cache: {exact: {}}, aliases: {n: m}", [Script::ok()]).await;
    let body =
        |more: &str| format!(r#"{{"model":"m","temperature":0,"messages":["é"],"tools":[{{"a":1,"b":2}}]{more}}}"#);
    gate.post(CHAT, &body("")).await;
    let respelled = r#" { "tools": [ {"a": 1, "b": 2} ], "messages": ["\u00e9"], "temperature": 0.0, "model": "n" } "#;
    for same in [respelled, &body(r#","user":"u","metadata":{"k":"v"},"stream":false"#)] {
        assert_eq!(gate.post(CHAT, same).await.cached(), "hit", "{same}");
    }
    for other in [
        body(r#","invented":1"#),
        body(r#","tool_choice":"none""#),
        body("").replace(r#""a":1,"b":2"#, r#""b":2,"a":1"#),
        body("").replace('é', "é "),
        body("").replace(r#""m""#, r#""other""#),
        body("").replace(":1", r#":"1""#),
    ] {
        assert_eq!(gate.post(CHAT, &other).await.cached(), "fwd=miss", "{other}");
    }
    assert_eq!(gate.post("/v1/completions", &body("")).await.cached(), "fwd=miss");
    assert_eq!(gate.post(CHAT, &body("")).header("anthropic-beta", "x").await.cached(), "fwd=miss");
}

#[tokio::test(start_paused = true)]
async fn callers_share_nothing() {
    for sections in ["", ", tenants: {ann: {api_keys: ann}, bob: {api_keys: bob}}"] {
        let (gate, mock) = under(&format!("{EXACT}{sections}"), [Script::ok().after(secs(1))]).await;
        let asks = ["ann", "bob"].map(|key| gate.post(CHAT, &cold("hi")).key(key).spawn());
        for ask in asks {
            assert_eq!(ask.await.unwrap().cached(), "fwd=miss");
        }
        assert_eq!((gate.post(CHAT, &cold("hi")).key("bob").await.cached(), mock.calls()), ("hit", 2));
    }
}

#[tokio::test(start_paused = true)]
async fn only_a_complete_and_successful_answer_is_stored() {
    let begun = || Script::events().send(delta("a"));
    let error = "data: {\"error\":{\"code\":503,\"message\":\"no\"}}\n\n";
    for (choices, script) in [
        (1, begun()),
        (1, begun().send(DONE)),
        (1, begun().send(error).send(DONE)),
        (2, begun().send(STOP).send(DONE)),
        (1, begun().send(STOP.replace("stop", "abort")).send(DONE)),
        (1, begun().send(STOP.replace("stop", "content_filter")).send(DONE)),
        (1, begun().send(STOP).send(DONE).header("cache-control", "no-store")),
        (1, Script::json(200, "<html>")),
        (1, Script::error(400)),
    ] {
        let (gate, _mock) = under(EXACT, [script]).await;
        gate.post(CHAT, &with(with(cold("hi"), "stream", true), "n", choices)).await;
        assert_eq!(gate.status().await["cache"]["entries"], 0);
        gate.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_fallbacks_answer_is_not_stored() {
    let net = Net::default();
    let (first, _other) = (net.mock("a", [Script::error(500)]), net.mock("b", [Script::ok()]));
    let pools =
        "{p: {backends: a, retry: {attempts: 1}, fallback: {pool: q, model: small}}, q: {backends: b, models: small}}";
    let gate = net.gate(&format!("{{pools: {pools}, {EXACT}}}")).await;
    assert_eq!(gate.post(CHAT, &cold("hi")).await.header("x-sluicegate-fallback"), Some("q"));
    first.answer([Script::ok()]);
    assert_eq!((gate.post(CHAT, &cold("hi")).await.cached(), first.calls()), ("fwd=miss", 2));
}

#[tokio::test(start_paused = true)]
async fn cache_control_is_honoured() {
    let says = |text: &str| {
        Script::json(200, json!({"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}).to_string())
    };
    let (gate, _mock) = under(EXACT, ["1", "2", "3", "4", "5"].map(says)).await;
    for (directive, expected) in [
        ("", "1"),
        ("no-store", "2"),
        ("", "1"),
        ("No-Cache", "3"),
        ("max-age=15", "3"),
        ("private, max-age=15", "4"),
        ("max-age=0", "5"),
    ] {
        assert_eq!(
            gate.post(CHAT, &cold("hi")).header("cache-control", directive).await.content(),
            expected,
            "{directive}"
        );
        sleep(secs(10)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn memory_is_bounded_and_newcomers_are_admitted() {
    let (gate, _mock) = under("cache: {exact: {max_size: 16KiB}}", [Script::ok()]).await;
    for number in 0..100 {
        gate.post(CHAT, &cold(&number.to_string())).await;
    }
    let status = gate.status().await["cache"].take();
    assert!(status["bytes"].as_u64() <= Some(16 << 10) && status["entries"].as_u64() > Some(5), "{status}");
    assert_eq!(
        (gate.post(CHAT, &cold("99")).await.cached(), gate.post(CHAT, &cold("0")).await.cached()),
        ("hit", "fwd=miss")
    );
}

#[tokio::test(start_paused = true)]
async fn answers_outlive_a_reload_unless_the_cache_is_switched_off() {
    let (gate, _mock) = under(EXACT, [Script::ok()]).await;
    gate.post(CHAT, &cold("hi")).await;
    for (cache, expected) in [("{exact: {max_size: 1MiB, ttl: 1h}}", "hit"), ("{}", ""), ("{exact: {}}", "fwd=miss")] {
        gate.core.reload(&format!("{{pools: {{p: {{backends: a}}}}, cache: {cache}}}"));
        assert_eq!(gate.post(CHAT, &cold("hi")).await.cached(), expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cache_behind_this_one_keeps_its_place_and_its_age() {
    let (gate, _mock) = under(EXACT, [Script::ok().header("cache-status", "inner; hit").header("age", "590")]).await;
    let first = gate.post(CHAT, &cold("hi")).await;
    assert!(first.headers.get_all("cache-status").iter().eq(["inner; hit", "sluicegate; fwd=miss"].iter()));
    assert_eq!(gate.post(CHAT, &cold("hi")).await.header("age"), Some("590"));
    sleep(secs(10)).await;
    assert_eq!(gate.post(CHAT, &cold("hi")).await.cached(), "inner; hit");
}
