//! `concurrency: auto`, with more requests than the engine can take and no `slo`.

use std::{ops::Range, sync::Arc};

use sluicegate::testing::SimulatedEngine;
use tokio::task::JoinSet;

use crate::support::*;

const POLICY: &str = "{pools: {p: {backends: a, queue: {max_wait: 1h}}}, telemetry: {access_log: false}}";

/// Callers that each ask again as soon as they are answered. An answer takes about 4 s.
fn callers(gate: &Arc<Gate>, count: u64, stream: bool) -> JoinSet<()> {
    let caller = |seed| {
        let (gate, mut random) = (gate.clone(), fastrand::Rng::with_seed(seed));
        async move {
            loop {
                let length = random.u32(5..=9);
                if gate.post(CHAT, &sized(&mut random, 20, length, stream)).await.status != 200 {
                    sleep(secs(1)).await;
                }
            }
        }
    };
    (0..count).map(caller).collect()
}

/// The mean numbers running and waiting inside the engine.
async fn occupancy(engine: &SimulatedEngine, seconds: u32) -> (f64, f64) {
    let (mut running, mut waiting) = (0, 0);
    for _ in 0..seconds * 10 {
        sleep(ms(100)).await;
        (running, waiting) = (running + engine.counts().running, waiting + engine.counts().waiting);
    }
    (f64::from(running) / f64::from(seconds * 10), f64::from(waiting) / f64::from(seconds * 10))
}

#[tokio::test(start_paused = true)]
async fn an_engine_is_kept_full_and_its_queue_short() {
    for seats in [2u32, 40] {
        for (stream, metrics) in [(true, ""), (true, "--no-metrics"), (false, ""), (false, "--no-metrics")] {
            let (gate, engine) = simulated(&format!("--seats {seats} --decode-rate 1.5 {metrics}"), POLICY).await;
            let _callers = callers(&gate, 3 * u64::from(seats) + 20, stream);
            let is_blind = !stream && !metrics.is_empty();
            sleep(secs(if is_blind { 90 } else { 40 })).await;
            let ((running, waiting), seats) = (occupancy(&engine, 30).await, f64::from(seats));
            let tolerated = 1.5 + seats * if is_blind { 0.5 } else { 0.1 };
            assert!(
                running > 0.95 * seats && waiting < tolerated,
                "{running}, {waiting} of {seats}, {stream} {metrics}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_engine_that_has_room_is_not_held_back() {
    for (stream, metrics, within) in
        [(true, "", 1), (true, "--no-metrics", 1), (false, "", 2), (false, "--no-metrics", 6)]
    {
        let (gate, engine) = simulated(&format!("--seats 500 --decode-rate 0.01 {metrics}"), POLICY).await;
        let _callers = callers(&gate, 200, stream);
        sleep(secs(within)).await;
        assert_eq!(engine.counts().running, 200, "{stream} {metrics}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_limit_follows_an_engine_that_is_replaced_and_whose_metrics_vanish() {
    for stream in [true, false] {
        let (gate, _small) = simulated("--seats 4 --decode-rate 1.5", POLICY).await;
        let _callers = callers(&gate, 60, stream);
        sleep(secs(30)).await;
        assert!(gate.backend(0).await["limit"].as_u64().unwrap() <= 6);

        let large = gate.net().engine("a", "--seats 24 --decode-rate 1.5 --no-metrics");
        sleep(secs(90)).await;
        let (running, waiting) = occupancy(&large, 20).await;
        assert!(running > 22.0 && waiting < 14.0, "{running}, {waiting}, {stream}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_slows_each_reply_is_not_taken_for_a_queue() {
    for (stream, metrics) in [(true, "--no-metrics"), (false, "--no-metrics"), (false, "")] {
        let (gate, engine) =
            simulated(&format!("--seats 48 --decode-rate 3 --half-speed-at 40 {metrics}"), POLICY).await;
        let _callers = callers(&gate, 100, stream);
        sleep(secs(30)).await;
        let (running, _) = occupancy(&engine, 20).await;
        assert!(running > 45.0, "{running}, {stream} {metrics}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_engine_that_says_it_is_busy_is_sent_less() {
    let (gate, engine) = simulated("--seats 6 --max-queue 0 --decode-rate 1.5 --no-metrics", POLICY).await;
    let _callers = callers(&gate, 30, false);
    sleep(secs(30)).await;
    let before = engine.counts();
    let (running, _) = occupancy(&engine, 60).await;
    let (sent, served) = (engine.counts().requests - before.requests, engine.counts().completed - before.completed);
    assert!(running > 5.7 && sent < served + served / 6, "{running} running, {sent} sent for {served}");
}

#[tokio::test(start_paused = true)]
async fn llama_cpp_is_sent_as_many_as_it_has_slots() {
    let net = Net::default();
    let mock = net.mock("a", [Script::ok().after(secs(5))]);
    mock.page("/props", Script::json(200, r#"{"total_slots": 3}"#));
    let gate = Arc::new(net.gate(POLICY).await);
    let _callers = callers(&gate, 10, false);
    sleep(secs(21)).await;
    assert_eq!(mock.working(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_queue_for_prefill_is_not_taken_for_a_lack_of_seats() {
    for stream in [true, false] {
        let (gate, _engine) =
            simulated("--seats 256 --prefill-rate 1000 --decode-rate 1", "pools: {p: {backends: a}}").await;
        let mut random = fastrand::Rng::with_seed(1);
        let mut ask = |prompt| gate.post(CHAT, &sized(&mut random, prompt, 20, stream)).spawn();
        ask(20).await.unwrap();
        let mut callers: Vec<_> = (0..10).map(|_| ask(1000)).collect();
        sleep(secs(1)).await;
        callers.extend((0..10).map(|_| ask(20)));
        for caller in callers {
            assert_eq!(caller.await.unwrap().status, 200, "{stream}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn one_callers_spent_budget_at_the_backend_does_not_lower_the_limit() {
    let spent = Script::error(429).header("x-ratelimit-remaining-tokens", "0");
    let (gate, _mock) = one("", [Script::ok().after(secs(100)), spent]).await;
    let _ahead = gate.chat().spawn();
    settle().await;
    assert_eq!(gate.chat().await.status, 429);
    assert_eq!(gate.backend(0).await["limit"], 16);
}

/// An engine of this kind with room for any number, whose streams begin with `opening` and then are silent for a time
/// from `silence_ms`. Returns how many of its requests were refused or held for over half a second, and how many it was offered.
async fn held_back(kind: &str, opening: &str, has_gauges: bool, silence_ms: Range<u64>) -> (usize, usize) {
    let (net, mut random) = (Net::default(), fastrand::Rng::with_seed(1));
    let script = |number| {
        // The first few are prompt, so that the rest look late.
        let silence = ms(if number < 5 { silence_ms.start } else { random.u64(silence_ms.clone()) });
        let opened = Script::events().sleep(ms(20)).send(format!(": hello\n\n{opening}"));
        opened.sleep(silence).send(delta("a")).sleep(secs(1)).send([STOP, USAGE, DONE].concat())
    };
    let mock = net.mock("a", (0..500).map(script));
    mock.lists(kind, &["m"]);
    let (mut gauges, engine, prefix) = (JoinSet::new(), mock.clone(), kind.to_owned());
    if has_gauges {
        gauges.spawn(async move {
            loop {
                let text =
                    format!("{prefix}:num_requests_running {}\n{prefix}:num_requests_waiting 0\n", engine.working());
                engine.page("/metrics", Script::bare(200).send(text));
                sleep(ms(20)).await;
            }
        });
    }
    let gate = Arc::new(net.gate("pools: {p: {backends: a, queue: {max_wait: 500ms}}}").await);
    for _ in 0..5 {
        gate.stream().await;
    }
    let fates = offer(&gate, 5.0, 30.0, |gate, _| gate.stream()).await.unwrap();
    (fates.iter().filter(|fate| fate.status != 200).count(), fates.len())
}

#[tokio::test(start_paused = true)]
async fn silence_after_the_role_chunk_is_not_taken_for_a_queue() {
    for kind in ["vllm", "sglang"] {
        let (refused, offered) = held_back(kind, ROLE, false, 200..8000).await;
        assert_eq!(refused, 0, "of {offered} on {kind}");
    }
}

#[tokio::test(start_paused = true)]
async fn gauges_that_show_no_queue_outrank_late_first_tokens() {
    // Hidden reasoning, and the jitter of a machine that is short of CPU.
    for silence_ms in [200..8000, 1..1500] {
        let (refused, offered) = held_back("vllm", "", true, silence_ms.clone()).await;
        assert_eq!(refused, 0, "of {offered}, after {silence_ms:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_first_burst_at_a_small_engine_stays_in_the_gateway() {
    for (stream, metrics) in [(true, ""), (true, "--no-metrics"), (false, "")] {
        let (gate, engine) = simulated(&format!("--seats 4 --decode-rate 1.5 {metrics}"), POLICY).await;
        let (_callers, mut most) = (callers(&gate, 60, stream), 0);
        for _ in 0..200 {
            sleep(ms(100)).await;
            most = most.max(engine.counts().waiting);
        }
        assert!(most <= 5, "{most} waited, {stream} {metrics}");
    }
}
