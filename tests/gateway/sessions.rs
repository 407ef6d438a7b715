//! Session admission, with agents in a closed loop on engines whose KV memory holds about ten of them.

use std::sync::Arc;

use futures_util::future::join_all;
use tokio::task::JoinHandle;

use crate::support::*;

/// Its fill time is 10 s.
const ENGINE: &str = "--cache-tokens 10000 --prefill-rate 1000 --decode-rate 20 --seats 64 --block-tokens 32";
const POLICY: &str = "pools: {p: {backends: a}}";

#[derive(Clone, Copy)]
struct Agents {
    count: usize,
    tokens: usize,
    pause: Duration,
    seconds: u64,
    key: &'static str,
    /// Whether the whole conversation is one prompt, so that only its prefix shows it to be one.
    is_flat: bool,
    is_stream: bool,
    output: u32,
}

const AGENTS: Agents = Agents {
    count: 20,
    tokens: 1000,
    pause: Duration::from_secs(1),
    seconds: 240,
    key: "",
    is_flat: false,
    is_stream: true,
    output: 4,
};

/// One agent's wait for each first token, with its refusals. The last is that of the turn which was open at the end.
type Waits = Vec<Duration>;

impl Agents {
    fn start(self, gates: &[Arc<Gate>]) -> JoinHandle<Vec<Waits>> {
        let agents =
            gates.iter().cycle().take(self.count).enumerate().map(|(id, gate)| self.converse(gate.clone(), id));
        tokio::spawn(join_all(agents.collect::<Vec<_>>()))
    }

    async fn run(self, gate: &Arc<Gate>) -> Vec<Waits> {
        self.start(std::slice::from_ref(gate)).await.unwrap()
    }

    async fn converse(self, gate: Arc<Gate>, id: usize) -> Waits {
        let (end, mut random) = (Instant::now() + secs(self.seconds), fastrand::Rng::with_seed(id as u64));
        let (mut messages, mut waits) =
            (vec![text("system", 64), text(format!("{}{id}", self.key), self.tokens)], Vec::new());
        while Instant::now() < end {
            sleep(self.pause.mul_f64(0.5 + random.f64())).await;
            let (body, sent) = (if self.is_flat { chat(&messages.concat()) } else { talk(&messages) }, Instant::now());
            let body = with(with(body, "stream", self.is_stream), "max_tokens", self.output);
            let answer = loop {
                let open = gate.post(CHAT, &body).key(self.key).open().await;
                if open.answer.status == 200 || Instant::now() >= end {
                    break open;
                }
                assert_eq!(
                    (open.answer.status.as_u16(), open.answer.header("x-should-retry") == Some("false")),
                    (503, false)
                );
                sleep(secs(1)).await;
            };
            waits.push(sent.elapsed());
            answer.finish().await;
            messages.extend(["a".to_owned(), "b".to_owned()]);
        }
        waits
    }
}

fn turns(agents: &[Waits]) -> f64 {
    agents.iter().map(Vec::len).sum::<usize>() as f64
}

fn longest(agents: &[Waits]) -> Duration {
    *agents.iter().flatten().max().unwrap()
}

async fn turns_under(engine: &str, policy: &str, agents: Agents) -> f64 {
    let (gate, _engine) = simulated(engine, policy).await;
    let waits = agents.run(&gate).await;
    gate.assert_idle().await;
    turns(&waits)
}

#[tokio::test(start_paused = true)]
async fn under_pressure_far_more_turns_finish_at_any_scale_and_without_a_reported_capacity() {
    let fast = "--cache-tokens 30000 --prefill-rate 30000 --decode-rate 200 --seats 64 --block-tokens 32";
    for (engine, agents) in [
        (ENGINE.to_owned(), AGENTS),
        (ENGINE.to_owned(), Agents { is_flat: true, ..AGENTS }),
        (format!("{ENGINE} --no-metrics"), AGENTS),
        (ENGINE.to_owned(), Agents { is_stream: false, ..AGENTS }),
        (fast.to_owned(), Agents { tokens: 3000, pause: ms(100), seconds: 24, ..AGENTS }),
    ] {
        let admitted = turns_under(&engine, POLICY, agents).await;
        let thrashing = turns_under(&engine, "pools: {p: {backends: a, sessions: off}}", agents).await;
        assert!(admitted > 2.0 * thrashing, "{engine}: {admitted} against {thrashing}");
    }
}

#[tokio::test(start_paused = true)]
async fn while_the_sessions_fit_it_changes_nothing() {
    let mut runs = Vec::new();
    for sessions in ["auto", "off"] {
        let gate = fleet(ENGINE, &format!("sessions: {sessions}")).await;
        runs.push(Agents { seconds: 30, ..AGENTS }.run(&gate).await);
    }
    assert_eq!(runs[0], runs[1]);
}

#[tokio::test(start_paused = true)]
async fn one_off_and_short_requests_are_never_held() {
    let (gate, _engine) = simulated(ENGINE, POLICY).await;
    let agents = Agents { seconds: 120, ..AGENTS }.start(std::slice::from_ref(&gate));
    sleep(secs(60)).await;
    let short = ["system", "user", "assistant", "user"].map(|topic| text(topic, 20));
    for body in [talk(&[text("rules", 20), text("one-off", 1000)]), talk(&short)] {
        assert!(gate.status().await["pools"]["p"]["held_sessions"].as_u64() > Some(0));
        let sent = Instant::now();
        assert_eq!(gate.post(CHAT, &body).await.status, 200);
        assert!(sent.elapsed() < secs(4), "{:?}", sent.elapsed());
    }
    agents.await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn agents_that_never_pause_take_turns_and_keep_their_places_when_refused() {
    for settings in ["queue: {max_wait: 10m}}}", "queue: {max_wait: 2s}}}", "}}, slo: {ttft: 3s}"] {
        let (gate, _engine) = simulated(ENGINE, &format!("{{pools: {{p: {{backends: a, {settings}}}")).await;
        let waits = AGENTS.run(&gate).await;

        assert!(longest(&waits) < secs(90), "{settings}: {:?}", longest(&waits));
        assert!(waits.iter().all(|waits| waits.len() >= 5), "{settings}");
        assert_eq!(gate.admin("/page/live").await.json()["bottleneck"]["verdict"], "KV-bound", "{settings}");
        assert!(gate.log().iter().any(|line| line["held"] == true));
    }
}

/// The waits of a tenant with these settings, which comes after another has filled the memory, and those of the other.
async fn latecomer(count: usize, settings: &str) -> (Vec<Waits>, Vec<Waits>) {
    let tenants = format!("early: {{api_keys: [early]}}, late: {{api_keys: [late], {settings}}}");
    let (gate, _engine) = simulated(ENGINE, &format!("{{{POLICY}, tenants: {{{tenants}}}}}")).await;
    let early = Agents { key: "early", count: 14, seconds: 200, ..AGENTS }.start(std::slice::from_ref(&gate));
    sleep(secs(20)).await;
    (Agents { key: "late", count, seconds: 180, ..AGENTS }.run(&gate).await, early.await.unwrap())
}

#[tokio::test(start_paused = true)]
async fn memory_is_shared_by_weight_and_a_small_tenant_hardly_waits() {
    let (heavy, light) = latecomer(14, "weight: 3").await;
    assert!((1.8..4.5).contains(&(turns(&heavy) / turns(&light))), "{} {}", turns(&heavy), turns(&light));
    let (small, _) = latecomer(2, "").await;
    assert!(longest(&small) < secs(15), "{:?}", longest(&small));
}

#[tokio::test(start_paused = true)]
async fn a_higher_priority_takes_the_memory_and_a_lower_is_not_starved() {
    let (high, low) = latecomer(8, "priority: interactive").await;
    assert!(turns(&high) / 8.0 > 3.0 * turns(&low) / 14.0, "{} {}", turns(&high), turns(&low));
    let (batch, _) = latecomer(2, "priority: batch").await;
    assert!(longest(&batch) < secs(90), "{:?}", longest(&batch));
}

#[tokio::test(start_paused = true)]
async fn engine_sidecars_admit_for_many_client_sidecars() {
    let mut totals = Vec::new();
    for (clients, sessions) in [(4, "off"), (4, "auto"), (1, "auto")] {
        let (net, mut gates) = (Net::default(), Vec::new());
        for name in ["a", "b"] {
            net.engine(name, ENGINE);
            let policy = format!("pools: {{p: {{backends: {name}, sessions: {sessions}}}}}");
            gates.push(Arc::new(net.named_gate(&format!("{name}-sidecar"), &policy).await));
        }
        for client in 0..clients {
            let policy = "pools: {p: {backends: [a-sidecar, b-sidecar]}}";
            gates.push(Arc::new(net.named_gate(&format!("client-{client}"), policy).await));
        }
        let agents = Agents { count: 36, seconds: 150, ..AGENTS }.start(&gates[2..]);
        sleep(secs(100)).await;
        let load = gates[0].ask("GET", "/health").await;
        assert_eq!(load.header("x-sluicegate-load").unwrap().contains("kv_room=-"), sessions == "auto");
        totals.push(turns(&agents.await.unwrap()));
    }
    assert!(totals[1].min(totals[2]) > 2.0 * totals[0], "{totals:?}");
}

#[tokio::test(start_paused = true)]
async fn a_new_session_goes_to_the_engine_sidecar_that_has_room() {
    let net = Net::default();
    for (name, room) in [("a", -5000), ("b", 300)] {
        let load = format!("requests=0, prefill=0, kv_room={room}");
        net.mock(name, [Script::ok()]).page("/health", Script::ok().header("x-sluicegate-load", &load));
    }
    let gate = net.gate("pools: {p: {backends: [a, b]}}").await;
    for topic in 0..8 {
        assert_eq!(gate.route(&talk(&[text("system", 20), text(topic, 1000)])).await, "b");
    }
}

#[tokio::test(start_paused = true)]
async fn an_engine_sidecars_refusal_is_retried_elsewhere_unless_the_session_has_a_place_there() {
    for (header, calls) in [("x-sluicegate-held", 1), ("x-other", 3)] {
        let net = Net::default();
        let mocks = ["a", "b"].map(|name| net.mock(name, [Script::error(503).header(header, "true")]));
        for mock in &mocks {
            mock.page("/health", Script::ok().header("x-sluicegate-load", "requests=0, prefill=0, kv_room=-1"));
        }
        let gate = net.gate("pools: {p: {backends: [a, b]}}").await;
        let answer = gate.post(CHAT, &talk(&[text("system", 20), text("task", 1000)])).await;
        assert_eq!((answer.status.as_u16(), mocks.iter().map(Mock::calls).sum::<usize>()), (503, calls));
        assert_ne!(answer.header("x-should-retry"), Some("false"));
    }
}

#[tokio::test(start_paused = true)]
async fn where_holding_cannot_help_it_costs_little() {
    // The answers take long and are not streamed, and no conversation comes back before it has been evicted.
    let slow = "--cache-tokens 40000 --prefill-rate 10000 --decode-rate 20 --seats 64";
    let forgetful = Agents { count: 80, pause: secs(60), is_stream: false, output: 100, ..AGENTS };
    let admitted = turns_under(slow, POLICY, forgetful).await;
    let free = turns_under(slow, "pools: {p: {backends: a, sessions: off}}", forgetful).await;
    assert!(admitted > 0.95 * free, "{admitted} {free}");

    // Four engines behind one address miss at any distance.
    let mut totals = Vec::new();
    for sessions in ["auto", "off"] {
        let net = Net::default();
        for name in ["a", "b", "c", "d"] {
            net.engine(name, "--cache-tokens 2000 --prefill-rate 10000 --decode-rate 4 --seats 64");
        }
        let _balancer = net.named_gate("all", "pools: {p: {backends: [a, b, c, d], routing: round_robin}}").await;
        let policy = format!("pools: {{p: {{backends: all, sessions: {sessions}, health: {{path: /v1/models}}}}}}");
        let gate = Arc::new(net.gate(&policy).await);
        let agents = Agents { count: 7, ..AGENTS }.start(std::slice::from_ref(&gate));

        totals.push(turns(&agents.await.unwrap()));
    }
    assert!(totals[0] > 0.9 * totals[1], "{totals:?}");
}

#[tokio::test(start_paused = true)]
async fn it_shows_itself_and_a_reload_that_turns_it_off_lets_everyone_in() {
    let (gate, _engine) =
        simulated(ENGINE, "{pools: {p: {backends: a, queue: {max_wait: 5m}}}, slo: {total: 3s}}").await;
    let agents = Agents { seconds: 100, ..AGENTS }.start(std::slice::from_ref(&gate));
    sleep(secs(90)).await;
    let (pool, metrics) = (gate.status().await["pools"]["p"].take(), gate.admin("/metrics").await);
    let number = |value: &Value| value.as_f64().unwrap();
    let (held, backend) = (number(&pool["held_sessions"]), &pool["backends"][0]);
    assert!(held >= 5.0 && number(&pool["resident_sessions"]) >= 4.0 && number(&pool["demand"]) >= held, "{pool}");
    assert!((4000.0..15_000.0).contains(&number(&backend["working_set_tokens"])), "{pool}");
    assert_eq!(backend["kv_capacity_tokens"], 9984);
    assert_eq!(metrics.metric("sluicegate_held_sessions"), held);
    for name in ["resident_sessions", "working_set_tokens", "kv_capacity_tokens"] {
        assert_eq!(metrics.metric(&format!("sluicegate_backend_{name}")), number(&backend[name]));
    }
    let bottleneck = gate.admin("/page/live").await.json()["bottleneck"].take();
    assert_eq!(bottleneck["verdict"], "KV-bound", "{bottleneck}");

    gate.core.reload("pools: {p: {backends: a, sessions: off, concurrency: 64}}");
    assert_eq!(gate.status().await["pools"]["p"]["held_sessions"], 0);
    agents.await.unwrap();
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn held_turns_are_within_the_queues_bounds_and_leave_with_their_callers() {
    let (gate, _engine) = simulated(ENGINE, "pools: {p: {backends: a, queue: {max_requests: 3, max_wait: 5m}}}").await;
    let agents = Agents { count: 9, seconds: 100, ..AGENTS }.start(std::slice::from_ref(&gate));
    sleep(secs(25)).await;
    let turn = |topic: usize| talk(&[text("system", 20), text(topic + 100, 3000), "a".to_owned(), "b".to_owned()]);
    let mut callers: Vec<_> = (0..6).map(|topic| gate.post(CHAT, &turn(topic)).spawn()).collect();
    settle().await;
    let refused = callers.pop().unwrap().await.unwrap();
    refused.assert_error(503, "overloaded", "KV memory");
    assert_eq!(refused.header("x-sluicegate-held"), Some("true"));
    assert_eq!(gate.status().await["pools"]["p"]["held_sessions"], 3);
    callers.iter().for_each(JoinHandle::abort);
    agents.abort();
    sleep(secs(1)).await;
    gate.assert_idle().await;
}
