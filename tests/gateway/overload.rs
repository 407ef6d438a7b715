//! Early refusal. The engine serves four requests a second.

use std::collections::HashSet;

use futures_util::future::try_join_all;

use crate::support::*;

const ENGINE: &str = "--seats 4 --decode-rate 4";
const POLICY: &str = "{slo: {ttft: 1s}, pools: {p: {backends: a}}}";

fn ask(gate: &Gate, random: &mut fastrand::Rng) -> Ask {
    gate.post(CHAT, &sized(random, 20, 5, true))
}

#[tokio::test(start_paused = true)]
async fn under_overload_capacity_is_served_in_time_and_the_rest_refused_at_once() {
    for metrics in ["", "--no-metrics"] {
        let (gate, _engine) = simulated(&format!("{ENGINE} {metrics}"), POLICY).await;
        let fates = offer(&gate, 12.0, 30.0, ask).await.unwrap();
        for from in [0.0, 10.0, 20.0] {
            let within = fates.iter().filter(|fate| (from..from + 10.0).contains(&fate.sent));
            let good = within.filter(|fate| fate.status == 200 && fate.first <= 1.0).count();
            assert!(good >= 36, "{good} of 40 from {from} s {metrics}");
        }
        assert!(quantile(fates.iter().filter(|fate| fate.status == 503).map(|fate| fate.first), 0.8) == 0.0);
        assert!(gate.metric("sluicegate_demand").await > 4.0);

        let calm = offer(&gate, 2.8, 60.0, ask).await.unwrap();
        assert!(calm.iter().all(|fate| fate.status == 200 || fate.sent < 3.0), "{calm:?}");
        assert_eq!(gate.metric("sluicegate_demand").await, 0.0);
    }
}

fn short(gate: &Gate) -> Ask {
    gate.post(CHAT, &with(chat("hi"), "max_tokens", 3))
}

/// One slot, which each request is known to hold for 2 s, and three that want it.
async fn backed_up(sections: &str, queue: &str) -> Gate {
    let net = Net::default();
    net.mock("a", [Script::ok().after(secs(2))]);
    let gate =
        net.gate(&format!("{{pools: {{p: {{backends: a, concurrency: 1, queue: {{{queue}}}}}}}, {sections}}}")).await;
    short(&gate).await;
    for _ in 0..3 {
        short(&gate).priority("batch").spawn();
    }
    settle().await;
    gate
}

#[tokio::test(start_paused = true)]
async fn a_request_that_would_wait_too_long_is_told_at_once_and_honestly() {
    for (sections, queue, timeout, bound) in [
        ("slo: {ttft: 900ms}", "", "1h", "`slo.ttft`"),
        ("", "max_wait: 1500ms", "1h", "`queue.max_wait`"),
        ("", "", "3s", "the request's timeout"),
    ] {
        let (gate, started) = (backed_up(sections, queue).await, Instant::now());
        let callers = (0..20).map(|_| short(&gate).header("x-sluicegate-timeout", timeout).spawn());
        let mut waits = HashSet::new();
        for answer in try_join_all(callers).await.unwrap() {
            answer.assert_error(503, "overloaded", bound);
            waits.insert(answer.header("retry-after-ms").unwrap().parse::<u64>().unwrap());
        }
        assert_eq!(started.elapsed(), Duration::ZERO);
        assert!(waits.len() > 10 && waits.iter().all(|wait| (2000..=3000).contains(wait)), "{waits:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn batch_work_waits_instead() {
    let gate = backed_up("slo: {ttft: 900ms}", "").await;
    assert_eq!(short(&gate).priority("batch").await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_target_that_cannot_be_met_refuses_nothing_while_there_is_room() {
    let (gate, _engine) = simulated("--prefill-rate 10", POLICY).await;
    for seed in 0..5 {
        assert_eq!(ask(&gate, &mut fastrand::Rng::with_seed(seed)).await.status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_burst_leaves_no_grudge() {
    let (gate, _engine) = simulated(ENGINE, POLICY).await;
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..3 {
        let answers = try_join_all((0..20).map(|_| ask(&gate, &mut random).spawn())).await.unwrap();
        assert!(answers.iter().filter(|answer| answer.status == 200).count() >= 4);
    }
}
