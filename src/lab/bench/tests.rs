//! Benchmarks of a simulated engine, in virtual time.

use std::{future::pending, io, time::Duration};

use clap::Parser;
use futures_util::future::BoxFuture;
use serde_json::{Value, json};

use super::*;
use crate::{
    lab::{
        engine,
        engine::{EngineConfig, SimulatedEngine},
    },
    planner::PlanBuilder,
    policy::units::Time,
    upstream::net::{Io, Network},
};

struct InMemoryNetwork(Arc<SimulatedEngine>);

impl std::fmt::Debug for InMemoryNetwork {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a pipe")
    }
}

impl Network for InMemoryNetwork {
    fn connect<'a>(&'a self, _: &'a str, _: u16) -> BoxFuture<'a, io::Result<Box<dyn Io>>> {
        let (near, far) = tokio::io::duplex(1 << 16);
        tokio::spawn(engine::serve(far, self.0.clone()));
        Box::pin(async { Ok(Box::new(near) as Box<dyn Io>) })
    }
}

/// A benchmark of one engine for each string of flags. An uncontended request takes 250 ms of prefill, then 19
/// inter-token gaps of 40 ms.
async fn benchmark(engines: &[&str], loads: &[LoadLevel], requests: usize) -> Benchmark {
    let mut clients = Vec::new();
    for flags in engines {
        let prefill = if flags.contains("--prefill-rate") { "" } else { "--prefill-rate 4000" };
        let config = EngineConfig::parse_from(format!("engine {prefill} --decode-rate 25 {flags}").split_whitespace());
        let client = BenchClient {
            network: Arc::new(InMemoryNetwork(SimulatedEngine::new(config))),
            endpoint: "engine".parse().unwrap(),
            model: String::new(),
            tls: None,
            key: None,
            prompts: Arc::new(PromptSource::Synthetic(1000)),
            output_tokens: 20,
            timeout: Time::secs(600),
            state: BenchClientState::default(),
        };
        clients.push(client.discover_model().await.unwrap());
    }
    Benchmark {
        clients,
        loads: loads.to_vec(),
        requests: Some(requests),
        slo: Slo { ttft: Some(Time::secs(1)), ..Slo::default() },
    }
}

#[track_caller]
fn assert_near(found: &Value, expected: f64) {
    assert!((found.as_f64().unwrap() / expected - 1.0).abs() < 0.05, "{found} is not {expected}");
}

#[tokio::test(start_paused = true)]
async fn it_recovers_the_engines_rates_and_slots() {
    let report = json!(
        benchmark(&["--seats 2"], &[1, 2, 8].map(LoadLevel::Concurrency), 40)
            .await
            .run(|_| (), pending::<()>())
            .await
            .unwrap()
    );
    let (alone, measured) = (&report["levels"][0], &report["measured"]);
    for at in ["p50", "p95", "p99"] {
        assert_near(&alone["ttft_ms"][at], 250.0);
        assert_near(&alone["itl_ms"][at], 40.0);
        assert_near(&alone["total_ms"][at], 1010.0);
    }
    assert_near(&alone["output_tokens_per_s"], 20.0 / 1.01);
    // Four rounds of two requests, in which decoding waits for both prefills.
    assert_near(&report["levels"][2]["total_ms"]["p50"], 4.0 * (2.0 * 250.0 + 760.0));
    // In a full engine, each request's decoding also waits for the other's prefill.
    let rates = [("prefill_rate", 4000.0), ("decode_rate", 20.0 / 1.01), ("single_decode_rate", 25.0), ("slots", 2.0)];
    for (name, expected) in rates {
        assert_near(&measured[name], expected);
    }
    assert_eq!((&report["highest_meeting_slo"], &report["simulated"]), (&json!(2), &json!(true)));
    assert_eq!([&report["levels"][1]["missed"], &report["levels"][2]["missed"]], [&json!([]), &json!(["ttft"])]);
}

/// The plan for prompts of 4,000 tokens, from a trial with other prompts.
async fn plan_from_trial(input_tokens: u32, users: &[u32]) -> Value {
    let engine = "--seats 32 --cache-tokens 40k --half-speed-at 32 --prefill-rate 20k";
    let loads: Vec<_> = users.iter().copied().map(LoadLevel::Concurrency).collect();
    let mut trial = benchmark(&[engine], &loads, 192).await;
    Arc::get_mut(&mut trial.clients[0]).unwrap().prompts = Arc::new(PromptSource::Synthetic(input_tokens));
    let mut planner = PlanBuilder::default();
    planner.calibrate(serde_json::from_value(report_of(trial).await["measured"].take()).unwrap());
    planner.set("input_tokens", "4000");
    planner.set("arrival_rate", "30");
    json!(planner.estimate().unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_plan_hardly_depends_on_the_length_of_its_trials_prompts() {
    let alike = plan_from_trial(4000, &[4, 16, 64]).await;
    assert_eq!(alike["cautions"], json!([]), "{alike}");
    for input_tokens in [128, 1000] {
        let plan = plan_from_trial(input_tokens, &[4, 16, 64]).await;
        assert_eq!(
            [&plan["replicas_needed"], &plan["assumed"]["slots"]],
            [&alike["replicas_needed"], &json!(9.0)],
            "{plan}"
        );
        assert_near(&plan["capacity"], alike["capacity"].as_f64().unwrap());
        assert!(plan["cautions"].to_string().contains("extrapolates from prompts of"), "{plan}");
    }
    assert!(plan_from_trial(4000, &[2]).await["cautions"].to_string().contains("never filled the engine"));
}

#[tokio::test(start_paused = true)]
async fn an_open_loop_keeps_sending_to_an_engine_that_falls_behind() {
    let report = json!(
        benchmark(&["--seats 1"], &[LoadLevel::Rate(0.02), LoadLevel::Rate(4.0)], 80)
            .await
            .run(|_| (), pending::<()>())
            .await
            .unwrap()
    );
    assert_near(&report["levels"][0]["requests_per_s"], 0.02);
    // The last request is sent after 20 s, and finishes after 80 s.
    assert_near(&report["levels"][1]["total_ms"]["p99"], 61_000.0);
    assert_eq!(report["highest_meeting_slo"], 0.02);
}

#[tokio::test(start_paused = true)]
async fn failures_are_counted_by_their_reasons_and_fail_the_slo() {
    for (fault, reason) in [
        ("status=429", "429"),
        ("reset,after=3", "broke"),
        ("close,after=3", "early"),
        ("error,after=3", "error event"),
        ("stall", "--timeout"),
    ] {
        let benchmark = benchmark(&["", &format!("--fault {fault},every=5")], &[LoadLevel::Concurrency(1)], 10).await;
        let report = json!(benchmark.run(|_| (), pending::<()>()).await.unwrap());
        let (healthy, faulty) = (&report["levels"][0], &report["compared"]["levels"][0]);
        assert_eq!(
            [&healthy["errors"], &faulty["errors"], &faulty["meets_slo"]],
            [&json!(0), &json!(2), &json!(false)]
        );
        assert!(faulty["error_reasons"].to_string().contains(reason), "{faulty}");
        let mut plan = PlanBuilder::default();
        plan.calibrate(serde_json::from_value(report["compared"]["measured"].clone()).unwrap());
        plan.set("arrival_rate", "1");
        assert!(json!(plan.estimate().unwrap())["cautions"].to_string().contains("of the trial's requests failed"));
    }
}

#[tokio::test(start_paused = true)]
async fn an_interrupted_benchmark_reports_its_finished_levels() {
    let (benchmark, stop) =
        (benchmark(&[""], &[LoadLevel::Concurrency(1); 2], 10).await, tokio::time::sleep(Duration::from_secs(20)));
    let report = json!(benchmark.run(|_| (), stop).await.unwrap());
    assert_eq!((report["levels"].as_array().unwrap().len(), &report["complete"]), (1, &json!(false)));
}

/// Conversations of 1,000 shared tokens and 3,000 of their own, which grow by about 100 at each turn.
fn agents(sessions: u32, turns: u32, duration: Option<Duration>) -> LoadLevel {
    let shape = ConversationShape { system_tokens: 1000, context_tokens: 3000, tool_tokens: 80, turns };
    LoadLevel::Agents(AgentLoad { sessions, shape, pause: Duration::from_secs(2), duration, seed: 1 })
}

async fn report_of(benchmark: Benchmark) -> Value {
    json!(benchmark.run(|_| (), pending::<()>()).await.unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_conversation_finds_its_earlier_turns_cached_and_is_replaced_when_it_ends() {
    let report = report_of(benchmark(&["", "--cache-tokens 0"], &[agents(1, 4, None); 2], 8).await).await;
    // Prompts of 4,000 to 4,300 tokens. Of the first turns, only the second conversation's finds anything cached.
    let expected = (2.0 * (4000.0 + 4100.0 + 4200.0) + 1000.0) / (8.0 * 4150.0);
    for level in report["levels"].as_array().unwrap() {
        assert_near(&level["cached_share"], expected);
        assert_near(&level["input_tokens"], 4150.0);
        assert_eq!([&level["requests"], &level["sessions"], &level["refusals"]], [8, 1, 0]);
    }
    assert_eq!(report["levels"][0]["cached_share"], report["levels"][1]["cached_share"]);
    assert_eq!((&report["compared"]["levels"][0]["cached_share"], &report["measured"]), (&json!(0.0), &Value::Null));
}

#[tokio::test(start_paused = true)]
async fn a_level_of_agents_lasts_its_duration_and_repeats_exactly() {
    let load = [agents(4, 5, Some(Duration::from_mins(5)))];
    let run = async || report_of(benchmark(&["--prefill-rate inf"], &load, 10_000).await).await["levels"][0].take();
    let level = run().await;
    // A turn is 760 ms of decoding, and then a pause of 2 s on average.
    assert_near(&level["turns_per_min"], 4.0 * 60.0 / 2.76);
    assert_near(&level["seconds"], 300.0);
    assert_eq!(level, run().await);
}

#[tokio::test(start_paused = true)]
async fn a_refused_turn_is_sent_again_and_its_wait_counts_in_its_ttft() {
    for (fault, wait) in [("status=429,retry-after=30s", 30_000.0), ("status=503", 1000.0)] {
        let flags = format!("--prefill-rate inf --fault {fault},every=10");
        let level = &report_of(benchmark(&[&flags], &[agents(1, 5, None)], 5).await).await["levels"][0];
        assert_eq!([&level["requests"], &level["errors"], &level["refusals"]], [5, 0, 1]);
        assert_near(&level["ttft_ms"]["p99"], wait);
    }
}

#[tokio::test(start_paused = true)]
async fn a_turn_that_fails_or_is_refused_past_the_timeout_is_an_error() {
    for (fault, reason) in [("status=500", "500"), ("status=429,retry-after=1h", "--timeout")] {
        let flags = format!("--fault {fault},every=10");
        let level = &report_of(benchmark(&[&flags], &[agents(1, 5, None)], 5).await).await["levels"][0];
        assert_eq!([&level["requests"], &level["errors"]], [5, 1]);
        assert!(level["error_reasons"].to_string().contains(reason), "{level}");
    }
}
