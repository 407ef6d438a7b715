//! The policies of release e5cbf55 still open, and still mean the same. See `tests/fixtures/README.md`.

use std::{fs, path::PathBuf};

use crate::support::*;

fn fixture(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/fixtures/e5cbf55", name].iter().collect()
}

/// The variables that the fixtures require.
fn variables(authority: &Authority) -> Vec<(&'static str, String)> {
    let Papers { cert, key } = authority.issue("gateway");
    let plain = [
        ("ENGINE_KEY", "engine-secret"),
        ("ASSISTANT_KEY", "assistant-secret"),
        ("SEARCH_KEY", "search-secret"),
        ("EVALUATION_KEY", "evaluation-secret"),
        ("STORE_URL", "redis://valkey:6379"),
    ];
    let files = [("CA", authority.file()), ("CERT", cert), ("CERT_KEY", key)];
    plain.map(|(name, value)| (name, value.to_owned())).into_iter().chain(files).collect()
}

/// A gateway on the pipes under the fixture `name`, with one mock behind all of `hosts`.
async fn open(name: &str, hosts: &[&str]) -> (Gate, Mock) {
    let (net, mock, authority) = (Net::default(), Mock::new([Script::ok()]), Authority::new("fixtures"));
    for host in hosts {
        let mock = mock.clone();
        net.host(host, move |stream| mock.clone().serve(stream));
    }
    let mut policy = fs::read_to_string(fixture(&format!("policies/{name}.yaml"))).unwrap();
    for (name, value) in variables(&authority) {
        policy = policy.replace(&format!("${{{name}}}"), &value);
    }
    (net.gate(&policy).await, mock)
}

fn ask(gate: &Gate, model: &str, question: &str) -> Ask {
    gate.post(CHAT, &with(chat(question), "model", model))
}

fn last_body(mock: &Mock) -> Value {
    serde_json::from_slice(&mock.last().body).unwrap()
}

#[test]
fn check_says_of_each_policy_what_the_release_said() {
    let (folder, authority) = (fixture("policies"), Authority::new("fixtures"));
    let mut names: Vec<_> = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name()).collect();
    names.sort();
    let expected = fs::read_to_string(fixture("check.txt")).unwrap();
    for (command, variables) in [(&["check"][..], variables(&authority)), (&["check", "--no-env"], Vec::new())] {
        let output = sluicegate(command).args(&names).envs(variables).current_dir(&folder).output().unwrap();
        assert_eq!(outcome(&output).as_ref(), Ok(&expected), "{command:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_standalone_gateways_policy_routes_by_model() {
    let (gate, mock) = open("gateway", &["gpu-1", "gpu-2", "gpu-3"]).await;
    assert_eq!(ask(&gate, "default", "hi").await.header("x-ratelimit-limit-requests"), Some("500"));
    assert_eq!(last_body(&mock)["model"], "llama-70b");
    assert_eq!(mock.last().header("authorization"), Some("Bearer engine-secret"));
    assert_eq!(ask(&gate, "bge-small", "hi").await.backend(), "gpu-3:8000");
    assert_eq!(ask(&gate, "qwen", "hi").await.status, 404);
}

#[tokio::test(start_paused = true)]
async fn the_tenants_policy_tells_callers_apart() {
    let (gate, mock) = open("tenants", &["gpu-1", "gpu-2"]).await;
    // Loopback is not in `trusted_from`.
    assert_eq!(gate.chat().tenant("anyone").await.status, 401);
    for (tenant, class) in [("assistant", "interactive"), ("search", "standard"), ("evaluation", "batch")] {
        let answer = gate.chat().key(&format!("{tenant}-secret")).await;
        assert_eq!(answer.header("x-ratelimit-limit-tokens"), (tenant == "search").then_some("2000000"));
        let seen = mock.last();
        assert_eq!((seen.header("x-tenant"), seen.header("x-sluicegate-priority")), (Some(tenant), Some(class)));
    }
}

#[tokio::test(start_paused = true)]
async fn the_policy_with_every_key_takes_effect() {
    let (gate, mock) = open("every-key", &["gpu-1", "gpu-2", "cpu-1"]).await;
    let pools = gate.status().await["pools"].take();
    assert_eq!(pools["chat"]["backends"][1]["limit"], 8);
    assert_eq!(
        (&pools["small"]["routing"], &pools["cluster"]["routing"]),
        (&json!("round_robin"), &json!("least_loaded"))
    );

    let answer = ask(&gate, "default", "hi").key("search-secret").await;
    assert_eq!(answer.header("x-ratelimit-limit-requests"), Some("20"));
    assert_eq!(answer.header("x-ratelimit-limit-tokens"), Some("5000"));
    let (seen, body) = (mock.last(), last_body(&mock));
    assert_eq!((seen.header("authorization"), seen.header("x-team")), (Some("Bearer engine-secret"), Some("search")));
    assert_eq!(body["model"], "llama-70b");
    // Gateways of two releases must derive the same salt, or they would not share the engines' prefix caches.
    assert_eq!(body["cache_salt"], "732a1301e3191fb7a0da29f0453d45a5d1fa126dc9ba8f2f9b966ec9c1785126");
    assert!(ask(&gate, "default", "hi").key("hashed-secret").await.cached().starts_with("hit"));
    assert_eq!(ask(&gate, "tiny", "hi").key("search-secret").await.status, 403);

    let as_team = |ask: Ask| ask.header("x-team", "unlisted");
    assert_eq!(as_team(ask(&gate, "mistral", &"x".repeat(64 << 10))).await.status, 413);
    assert_eq!(as_team(gate.post("/lora/load", &json!({"model": "tiny"}))).await.status, 200);
    let keyed = as_team(ask(&gate, "tiny", "hi")).header("idempotency-key", "once").await;
    assert_eq!(keyed.error(), (503, "store_unavailable".to_owned()));

    mock.answer([Script::error(500), Script::error(500), Script::ok()]);
    assert_eq!(as_team(ask(&gate, "mistral", "hi")).await.backend(), "cpu-1:8000");
    assert_eq!(last_body(&mock)["model"], "tiny");

    assert_eq!(gate.admin_post("/cache/purge").await.status, 401);
    // The token is accepted, but the store that must record the purge is not there.
    assert_eq!(gate.admin_post("/cache/purge").key("admin-secret").await.status, 503);
    assert_eq!(gate.log_text(), "");
}
