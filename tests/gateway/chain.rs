//! One gateway as another's backend.

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_client_sidecar_works_through_engine_sidecars() {
    let net = Net::default();
    let engine = net.engine("a", "");
    net.engine("b", "");
    let mut sidecars = Vec::new();
    for name in ["a", "b"] {
        sidecars.push(net.named_gate(&format!("{name}-sidecar"), &format!("pools: {{p: {{backends: {name}}}}}")).await);
    }
    let gate = net.gate("pools: {p: {backends: [a-sidecar, b-sidecar], routing: round_robin}}").await;
    assert_eq!(gate.backend(0).await["engine"], "vllm");

    let stream = gate.stream().open().await;
    drop(stream);
    settle().await;
    assert_eq!(engine.counts().aborted, 1);

    let direct = net.ask("b", "POST", CHAT).body(chat("hi").to_string()).await.content();
    net.kill("a");
    for _ in 0..20 {
        let answer = gate.stream().await;
        assert_eq!((answer.content(), answer.backend()), (direct.clone(), "b-sidecar"));
        assert!(!answer.text().contains("usage") && gate.last_record()["input_tokens"].is_u64());
    }
    assert_eq!(gate.backend(0).await["health"], "down");
    assert_eq!(sidecars[1].last_record()["request_id"], gate.last_record()["request_id"]);
}

#[tokio::test(start_paused = true)]
async fn retries_do_not_multiply() {
    for backends in ["a", "[a, b]"] {
        let net = Net::default();
        let engines = ["a", "b"].map(|name| net.mock(name, [Script::error(500)]));
        let _inner = net.named_gate("inner", &format!("pools: {{p: {{backends: {backends}}}}}")).await;
        let gate = net.gate("pools: {p: {backends: inner}}").await;
        assert_eq!(gate.chat().await.header("x-should-retry"), Some("false"));
        assert_eq!(engines.iter().map(Mock::calls).sum::<usize>(), 3);
    }
}
