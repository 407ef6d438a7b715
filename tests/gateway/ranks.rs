//! Data-parallel ranks behind one port.

use futures_util::future::try_join_all;

use crate::support::*;

const RANK: &str = "x-data-parallel-rank";

/// How many of the later turns of ten conversations missed the cache.
async fn later_misses(gate: &Gate) -> usize {
    let mut misses = 0;
    let mut conversations: Vec<_> = (0..10).map(|user| vec![text("system", 10), text(user, 1000)]).collect();
    for turn in 0..4 {
        conversations.rotate_left(1);
        let answers = conversations.iter().map(|messages| gate.post(CHAT, &talk(messages)).spawn());
        for answer in try_join_all(answers).await.unwrap() {
            misses += usize::from(
                turn > 0 && answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64() < Some(900),
            );
        }
        for messages in &mut conversations {
            messages.extend([text("answer", 10), text(turn, 10)]);
        }
    }
    misses
}

async fn ranks(gate: &Gate) -> Vec<Value> {
    gate.backend(0).await["ranks"].as_array().unwrap().clone()
}

#[tokio::test(start_paused = true)]
async fn conversations_stay_on_their_ranks() {
    let (gate, engine) = simulated("--ranks 4", "pools: {p: {backends: a}}").await;
    assert_eq!(later_misses(&gate).await, 0);
    let sent: Vec<_> = ranks(&gate).await.iter().map(|rank| rank["attempts"].as_u64().unwrap()).collect();
    assert_eq!(sent, engine.rank_counts().iter().map(|rank| rank.requests).collect::<Vec<_>>());
    assert!(sent.iter().all(|count| *count > 0), "{sent:?}");
    assert!(gate.last_record()["rank"].is_u64());

    for off in ["off", "false"] {
        let (gate, _) = simulated("--ranks 4", &format!("pools: {{p: {{backends: a, ranks: {off}}}}}")).await;
        assert!(later_misses(&gate).await > 10);
        assert!(ranks(&gate).await.is_empty() && gate.last_record()["rank"].is_null());
    }
}

#[tokio::test(start_paused = true)]
async fn an_engine_sidecar_chooses_the_rank() {
    let net = Net::default();
    net.engine("a", "--ranks 4");
    let sidecar = net.named_gate("sidecar", "pools: {p: {backends: a}}").await;
    let gate = net.gate("pools: {p: {backends: sidecar, ranks: 4}}").await;
    assert_eq!(later_misses(&gate).await, 0);
    assert_eq!((ranks(&gate).await.len(), ranks(&sidecar).await.len()), (0, 4));
}

#[tokio::test(start_paused = true)]
async fn a_backends_figures_and_its_fixed_limit_are_for_all_its_ranks() {
    let (gate, engine) = simulated("--ranks 2 --cache-tokens 64000", "pools: {p: {backends: a, concurrency: 5}}").await;
    let callers: Vec<_> = (0..9).map(|user| gate.post(CHAT, &chat(&text(user, 50))).spawn()).collect();
    sleep(ms(100)).await;
    let (backend, ranks) = (gate.backend(0).await, ranks(&gate).await);
    assert_eq!([&backend["limit"], &backend["in_flight"], &backend["kv_capacity_tokens"]], [5, 5, 128_000]);
    assert_eq!([&ranks[0]["limit"], &ranks[1]["in_flight"], &ranks[1]["kv_capacity_tokens"]], [3, 2, 64_000]);
    assert_eq!(engine.counts().running, 5);
    assert_eq!(gate.metric(r#"sluicegate_backend_in_flight{backend="http://a",pool="p"}"#).await, 5.0);
    assert_eq!(gate.metric(r#"sluicegate_rank_in_flight{backend="http://a",pool="p",rank="0"}"#).await, 3.0);
    try_join_all(callers).await.unwrap();

    gate.core.reload("pools: {p: {backends: a, concurrency: 1}}");
    let backend = gate.backend(0).await;
    assert_eq!([&backend["limit"], &backend["attempts"], &backend["ranks"]], [&json!(1), &json!(9), &json!([])]);
}

#[tokio::test(start_paused = true)]
async fn a_backends_weight_is_not_multiplied_by_its_ranks() {
    let net = Net::default();
    let engines = [net.engine("a", "--ranks 4"), net.engine("b", "")];
    let gate = net.gate("pools: {p: {backends: [a, b], routing: round_robin}}").await;
    for _ in 0..16 {
        gate.chat().await;
    }
    assert_eq!(engines.map(|engine| engine.counts().requests), [8, 8]);
}

#[tokio::test(start_paused = true)]
async fn the_breaker_is_the_whole_backends() {
    let policy = "pools: {p: {backends: a, routing: round_robin, retry: {attempts: 1}, breaker: {failures: 4}}}";
    let (gate, engine) = simulated("--ranks 8 --fault status=500", policy).await;
    for _ in 0..8 {
        gate.chat().await;
    }
    assert_eq!((engine.counts().requests, &gate.backend(0).await["breaker"]), (4, &json!("open")));
}

#[tokio::test(start_paused = true)]
async fn an_engine_that_comes_back_with_other_ranks_is_still_served() {
    // No health check sees the restarts.
    let policy = "pools: {p: {backends: a, routing: round_robin, retry: {attempts: 1}, health: {interval: 10s}}}";
    let (gate, _) = simulated("--ranks 4", policy).await;
    for count in [2, 1, 3] {
        gate.net().engine("a", &format!("--ranks {count}"));
        let answers = try_join_all((0..8).map(|_| gate.stream().spawn())).await.unwrap();
        assert!(answers.iter().all(|answer| answer.text().ends_with(DONE)));
        assert!(ranks(&gate).await.len() <= count);
        sleep(secs(30)).await;
        assert_eq!(ranks(&gate).await.len().max(1), count);
    }
    assert_eq!(gate.backend(0).await["failures"], 0);
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn requests_on_a_rank_that_is_dropped_are_counted_until_they_end() {
    let policy = |ranks| format!("pools: {{p: {{backends: a, routing: round_robin, ranks: {ranks}}}}}");
    let (gate, _) = simulated("--ranks 4", &policy("auto")).await;
    let callers: Vec<_> = (0..4).map(|_| gate.stream().spawn()).collect();
    sleep(ms(100)).await;
    gate.core.reload(&policy("off"));
    assert_eq!((ranks(&gate).await.len(), &gate.backend(0).await["in_flight"]), (0, &json!(4)));
    try_join_all(callers).await.unwrap();
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn ranks_do_not_come_and_go_with_each_reading() {
    let (gate, _) = simulated("--ranks 2", "pools: {p: {backends: a, ranks: 3, routing: round_robin}}").await;
    try_join_all((0..3).map(|_| gate.chat().spawn())).await.unwrap();
    assert_eq!(gate.log().iter().filter(|record| record["rank"].is_null()).count(), 1);
    sleep(secs(50)).await;
    assert_eq!(ranks(&gate).await.len(), 2);

    let (gate, mock) = one("engine: vllm", [Script::ok()]).await;
    for page in [
        Script::json(200, "vllm:num_requests_waiting{engine=\"0\"} 0\nvllm:num_requests_waiting{engine=\"1\"} 0"),
        Script::bare(503),
    ] {
        mock.page("/metrics", page);
        sleep(secs(50)).await;
        assert_eq!(ranks(&gate).await.len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_that_only_quotes_a_refusal_changes_nothing() {
    let quote = "data_parallel_rank 0 is out of range, data_parallel_rank 1 is out of range";
    let (gate, mock) = one("ranks: 2", [Script::json(400, json!({"error": {"message": quote}}).to_string())]).await;
    assert_eq!(gate.chat().await.status, 400);
    assert_eq!((mock.calls(), ranks(&gate).await.len()), (2, 2));
}

#[tokio::test(start_paused = true)]
async fn only_a_trusted_caller_chooses_its_own_rank() {
    for (trust, by_header, by_member) in [(false, Some("0"), Some("1")), (true, Some("7"), None)] {
        let (gate, mock) =
            one(&format!("ranks: 2, routing: round_robin, trust_callers: {trust}"), [Script::ok()]).await;
        gate.chat().header(RANK, "7").await;
        assert_eq!(mock.last().header(RANK), by_header);
        gate.post(CHAT, &with(chat("hi"), "routed_dp_rank", 7)).await;
        assert_eq!(mock.last().header(RANK), by_member);
        gate.post(CHAT, &with(chat("hi"), "priority", 7)).await;
        assert_eq!(mock.last().header(RANK), Some("0"));
        if trust {
            let leg = with(chat("hi"), "bootstrap_room", 7);
            gate.post(CHAT, &leg).await;
            assert_eq!(mock.last().header(RANK), None, "SGLang goes by the room");
            gate.post(CHAT, &with(leg, "disagg_prefill_dp_rank", 1)).await;
            assert!(mock.last().header(RANK).is_some());
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_follow_up_goes_to_the_rank_of_its_stored_response() {
    let (gate, engine) = simulated("--ranks 4", "pools: {p: {backends: a, routing: round_robin}}").await;
    gate.chat().await;
    let mut body = json!({"model": "m", "input": "hi"});
    for _ in 0..3 {
        body["previous_response_id"] = gate.post("/v1/responses", &body).await.json()["id"].take();
    }
    assert_eq!(engine.rank_counts().iter().map(|rank| rank.requests).collect::<Vec<_>>(), [1, 3, 0, 0]);
}

#[tokio::test(start_paused = true)]
async fn sglang_is_asked_for_its_ranks_since_its_metrics_may_lack_some() {
    let metrics = "sglang:num_queue_reqs{dp_rank=\"0\"} 0\nsglang:max_total_num_tokens{dp_rank=\"0\"} 1000\n";
    for (path, info, expected) in [
        ("/server_info", json!({"dp_size": 1, "attn_dp_size": 4}), 4),
        ("/get_server_info", json!({"dp_size": 4}), 4),
        ("/server_info", json!({"dp_size": 4_000_000}), 0),
        ("/server_info", json!({"error": "Unauthorized"}), 0),
    ] {
        let net = Net::default();
        let mock = net.mock("a", [Script::ok()]);
        mock.lists("sglang", &["m"]);
        mock.page("/metrics", Script::json(200, metrics));
        mock.page(path, Script::json(200, info.to_string()));
        let ranks = ranks(&net.gate("pools: {p: {backends: a}}").await).await;
        assert!(ranks.len() == expected && ranks.iter().all(|rank| rank["kv_capacity_tokens"] == 1000), "{info}");
    }
}
