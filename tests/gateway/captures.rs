//! The gateway, the simulated engine and the mocks, against what real vLLM and SGLang sent.

use std::collections::BTreeSet;

use crate::support::*;

const GENERATIONS: [&str; 10] = [
    "chat",
    "chat-stream",
    "chat-stream-emoji",
    "chat-stream-tool",
    "completions",
    "completions-stream",
    "messages",
    "messages-stream",
    "responses",
    "responses-stream",
];

/// The path and type of every member that is not null, such as `/choices/delta/content: string`.
fn shape(value: &Value, path: &str, found: &mut BTreeSet<String>) {
    match value {
        Value::Null => {}
        Value::Array(items) => items.iter().for_each(|item| shape(item, path, found)),
        Value::Object(members) => {
            members.iter().for_each(|(name, value)| shape(value, &format!("{path}/{name}"), found));
        }
        Value::String(_) => _ = found.insert(format!("{path}: string")),
        Value::Number(_) => _ = found.insert(format!("{path}: number")),
        Value::Bool(_) => _ = found.insert(format!("{path}: bool")),
    }
}

/// A whole reply, or each of a stream's events.
fn documents(body: &str) -> Vec<Value> {
    let events = body.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data:")?).ok());
    serde_json::from_str(body).map_or_else(|_| events.collect(), |whole| vec![whole])
}

/// The shapes of a body's documents, each under its type.
fn shapes(body: &str) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for document in documents(body) {
        shape(&document, document["type"].as_str().unwrap_or_default(), &mut found);
    }
    found
}

fn event_types(body: &str) -> Vec<Value> {
    let mut types: Vec<_> = documents(body).iter().map(|event| event["type"].clone()).collect();
    types.dedup();
    types
}

#[tokio::test(start_paused = true)]
async fn real_replies_pass_through_unchanged_and_are_understood() {
    for (engine, name) in ["vllm", "sglang"].into_iter().flat_map(|engine| GENERATIONS.map(|name| (engine, name))) {
        let (real, net) = (Captured::load(&format!("{engine}/{name}")), Net::default());
        net.mock("a", [real.script()]).page("/v1/models", Captured::load(&format!("{engine}/models")).script());
        let gate = net.gate("pools: {p: {backends: a}}").await;
        let answer = gate.post(&real.path, &real.request).await;

        assert_eq!(answer.text().trim_end(), real.body.trim_end(), "{engine}/{name}");
        let record = gate.last_record();
        assert!(record["outcome"] == "ok" && record["output_tokens"].as_u64() > Some(0), "{engine}/{name}: {record}");
        assert_eq!(gate.backend(0).await["engine"], engine);
    }
}

#[tokio::test(start_paused = true)]
async fn the_simulated_engine_has_vllms_events_and_no_member_that_vllm_lacks() {
    let net = Net::default();
    net.engine("a", "");
    for name in
        GENERATIONS.into_iter().filter(|name| !name.ends_with("tool")).chain(["models", "tokenize", "error-invalid"])
    {
        let real = Captured::load(&format!("vllm/{name}"));
        let answer = net.ask("a", &real.method, &real.path).body(real.request.to_string()).await;
        assert_eq!(
            (answer.status.as_u16(), answer.header("content-type")),
            (real.status, Some(&*real.content_type)),
            "{name}"
        );
        assert_eq!(event_types(answer.text()), event_types(&real.body), "{name}");

        let (simulated, real) = (shapes(answer.text()), shapes(&real.body));
        // These two say that it is simulated.
        let invented =
            simulated.difference(&real).filter(|path| !path.contains("simulated") && !path.contains("fingerprint"));
        assert_eq!(invented.collect::<Vec<_>>(), [""; 0], "{name}");
        let is_read = |path: &&String| {
            [
                "/id:",
                "/text:",
                "/content:",
                "/finish_reason:",
                "/stop_reason:",
                "/sequence_number:",
                "usage/input_tokens:",
                "usage/output_tokens:",
                "/prompt_tokens:",
                "/completion_tokens:",
                "/cached_tokens:",
            ]
            .iter()
            .any(|end| path.contains(end))
        };
        let lacking = real.difference(&simulated).filter(is_read).filter(|path| !path.contains("permission"));
        assert_eq!(lacking.collect::<Vec<_>>(), [""; 0], "{name}");
    }

    let real = Captured::load("vllm/metrics").body;
    for line in net.ask("a", "GET", "/metrics").await.text().lines().filter(|line| line.starts_with("vllm:")) {
        assert!(real.contains(line.split_inclusive('{').next().unwrap()), "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_mocks_replies_have_no_member_that_real_ones_lack() {
    let net = Net::default();
    net.mock("a", [Script::ok(), Script::error(400)]);
    let (whole, error) = (net.ask("a", "POST", CHAT).await, net.ask("a", "POST", CHAT).await);
    let stream = [ROLE, &delta("a"), STOP, USAGE, DONE].concat();
    for (mock, name) in [
        (whole.text(), "vllm/chat"),
        (error.text(), "vllm/error-invalid"),
        (&stream, "vllm/chat-stream-emoji"),
        (&stream, "sglang/chat-stream-emoji"),
    ] {
        assert!(shapes(mock).is_subset(&shapes(&Captured::load(name).body)), "{name}");
    }
}
