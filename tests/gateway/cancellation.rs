//! A caller that leaves or stops reading, in every phase.

use std::{collections::BTreeSet, future::poll_fn, pin::pin, task::Poll};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf};

use crate::support::*;

const UPLOAD_TIME: Duration = Duration::from_millis(2);

fn raw(body: &Value) -> String {
    let body = body.to_string();
    format!("POST {CHAT} HTTP/1.1\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

/// Sends `request`, with its last bytes after `UPLOAD_TIME`. Returns the gateway's end, not yet polled, and the caller's.
async fn upload(gate: &Gate, request: &str) -> (BoxFuture<'static, ()>, ReadHalf<DuplexStream>) {
    let (near, far) = tokio::io::duplex(PIPE_BYTES);
    let (reader, mut writer) = tokio::io::split(near);
    let (head, tail) = request.split_at(request.len() - 5);
    writer.write_all(head.as_bytes()).await.unwrap();
    let tail = tail.to_owned();
    tokio::spawn(async move {
        sleep(UPLOAD_TIME).await;
        drop(writer.write_all(tail.as_bytes()).await);
    });
    (gate.core.serve(Box::new(far)), reader)
}

/// Returns whether `future` finished within that many polls.
async fn poll_at_most(mut polls: usize, future: impl Future<Output = ()>) -> bool {
    let mut future = pin!(future);
    poll_fn(|cx| {
        polls -= 1;
        match future.as_mut().poll(cx) {
            Poll::Pending if polls > 0 => Poll::Pending,
            poll => Poll::Ready(poll.is_ready()),
        }
    })
    .await
}

/// Drops a request after its k-th poll, for every k. It uploads, queues, fails, backs off and streams.
#[tokio::test(start_paused = true)]
async fn the_cancellation_sweep() {
    let slow = |script: Script| script.after(ms(10));
    let stream =
        Script::events().sleep(ms(5)).send(ROLE).sleep(ms(5)).send(delta("a")).sleep(ms(5)).send(STOP).send(DONE);
    for (request, last) in [(streamed("hi"), stream), (chat("hi"), Script::ok())] {
        let mut phases = BTreeSet::new();
        for polls in 1.. {
            let (gate, mock) =
                one("concurrency: 1", [slow(Script::ok()), slow(Script::error(500)), slow(last.clone())]).await;
            let ahead = gate.chat().spawn();
            settle().await;

            let (serving, _caller) = upload(&gate, &raw(&request)).await;
            let finished = poll_at_most(polls, serving).await;

            assert_eq!(ahead.await.unwrap().status, 200);
            gate.assert_idle().await;
            assert_eq!(mock.working(), 0, "after {polls} polls");
            let log = gate.log();
            assert_eq!(log.len(), 2, "after {polls} polls");
            for record in log.iter().filter(|record| record["outcome"] != "ok") {
                assert_eq!(record["outcome"], "client_gone");
                phases.extend(record["phases_ms"].as_object().unwrap().keys().cloned());
            }
            if finished {
                assert!(log.iter().all(|record| record["outcome"] == "ok"));
                break;
            }
        }
        let inner = if request["stream"] == true { "decode" } else { "generate" };
        assert!(["receive", "queue", "backoff", inner].iter().all(|phase| phases.contains(*phase)), "{phases:?}");
    }
}

/// The same across a handoff. It waits for a prefill engine, of which one fails, and its stream breaks and is handed off again.
#[tokio::test(start_paused = true)]
async fn the_sweep_across_a_handoff() {
    for (protocol, stream) in Protocol::ALL.into_iter().flat_map(|protocol| [(protocol, false), (protocol, true)]) {
        let mut phases = BTreeSet::new();
        for polls in 1.. {
            fastrand::seed(1);
            let prefill = json!({"concurrency": 1, "routing": "round_robin", "min_tokens": 0});
            let policy =
                json!({"pools": {"p": {"routing": "round_robin", "prefill": prefill}}, "limits": {"concurrent": 9}});
            let (prefills, decoders) = (["--fault error,after=1,every=2", ""], ["--fault reset,after=2", ""]);
            let fleet = SplitFleet::start(protocol, &prefills, &decoders, policy).await;
            let body = |topic, size, output| with(chat(&text(topic, size)), "max_tokens", output);
            let ahead =
                [("a", 100), ("b", 150)].map(|(topic, size)| fleet.gate.post(CHAT, &body(topic, size, 1)).spawn());
            settle().await;
            let (serving, _caller) = upload(&fleet.gate, &raw(&with(body("c", 100, 4), "stream", stream))).await;
            let finished = poll_at_most(polls, serving).await;
            for answer in ahead {
                assert_eq!(answer.await.unwrap().status, 200);
            }
            fleet.gate.assert_idle().await;
            // A NIXL prefill engine frees a KV cache that nobody has fetched when its lease ends.
            sleep(secs(if protocol == Protocol::Nixl { 30 } else { 0 })).await;
            fleet.assert_idle().await;
            let log = fleet.gate.log();
            let record = log.iter().find(|record| record["outcome"] != "ok").unwrap_or(&log[2]);
            phases.extend(record["phases_ms"].as_object().unwrap().keys().cloned());
            if finished {
                assert_eq!([&record["outcome"], &record["handoff"]], ["ok", "handed_off"]);
                assert!(record["failures"][0]["purpose"] == "prefill" && record["attempts"] == 2, "{record}");
                break;
            }
            assert!(["client_gone", "ok"].map(Value::from).contains(&record["outcome"]), "after {polls} polls");
        }
        let inner = if stream { "decode" } else { "generate" };
        assert!(["prefill_queue", "remote_prefill", inner].iter().all(|phase| phases.contains(*phase)), "{phases:?}");
    }
}

/// The size of each bucket in a [`Sweep`].
const BURST: u32 = 10_000;
const PROMPT_ESTIMATE: u32 = 100;
const MAX_TOKENS: u32 = 500;
/// The sum of the usage that a finished answer reports.
const REPORTED_USAGE: u32 = 10;
const LINGER_MS: u64 = 8;
/// The requests of another tenant that hold the pool's two slots at first.
const BLOCKERS: usize = 2;
const BLOCKED_MS: u64 = 12;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Feature {
    Stream,
    Cache,
    IdempotencyKey,
    Hedge,
    Resume,
    /// An identical request that is never cancelled, and that begins the generation which the cancelled one joins.
    EarlierTwin,
    /// The same, but it joins the generation of the cancelled request.
    LaterTwin,
}

/// What a cancellation found under way.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    Uploading,
    TokensReserved,
    Queued,
    FirstAttempt,
    Retrying,
    Racing,
    Streaming,
    Resuming,
    FillingCache,
    HoldingKey,
    SharingGeneration,
    Lingering,
}

/// The cancellation sweep for a tenant that has all three budgets, with these further features.
#[derive(Debug)]
struct Sweep(&'static [Feature]);

impl Sweep {
    /// Cancels at every point, and checks that those included each of `phases`.
    async fn run(&self, phases: &[Phase]) {
        let mut reached = BTreeSet::new();
        for polls in 1.. {
            if self.cancel_after(polls, &mut reached).await {
                break;
            }
        }
        let always = [Phase::Uploading, Phase::TokensReserved, Phase::Queued, Phase::FirstAttempt];
        let missed: Vec<_> = always.iter().chain(phases).filter(|phase| !reached.contains(phase)).collect();
        assert!(missed.is_empty(), "{self:?} never cancelled a request in {missed:?}");
    }

    fn has(&self, feature: Feature) -> bool {
        self.0.contains(&feature)
    }

    fn policy(&self) -> String {
        let bucket = json!({"rate": "1/day", "burst": BURST});
        let limits = json!({"requests": bucket, "tokens": bucket, "concurrent": 4});
        let retry = json!({"hedge_after": self.has(Feature::Hedge).then_some("8ms")});
        json!({
            "pools": {"p": {"backends": ["a", "b"], "concurrency": 1, "retry": retry}},
            "limits": limits,
            "tenants": {"swept": {"api_keys": "swept", "limits": limits}, "other": {"api_keys": "other"}},
            "cache": if self.has(Feature::Cache) { json!({"exact": {}}) } else { json!({}) },
            "idempotency": {"linger": format!("{LINGER_MS}ms")},
        })
        .to_string()
    }

    /// The engines' answers, in the order of the calls. The first attempt fails, or loses to a hedge. The second
    /// answers "ab", unless it breaks after "a" and a third resumes it.
    fn scripts(&self) -> Vec<Script> {
        let token = |script: Script, text| script.sleep(ms(8)).send(delta(text));
        let finish = |script| token(script, "b").sleep(ms(8)).send([STOP, USAGE, DONE].concat());
        let mut scripts = vec![Script::ok().after(ms(BLOCKED_MS)); BLOCKERS];
        scripts.push(if self.has(Feature::Hedge) { Script::events().hang() } else { Script::error(500).after(ms(8)) });
        let begun = token(Script::events().sleep(ms(8)).send(ROLE), "a");
        match (self.has(Feature::Stream), self.has(Feature::Resume)) {
            (false, _) => scripts.push(Script::ok().after(ms(16))),
            (true, false) => scripts.push(finish(begun)),
            (true, true) => scripts.extend([begun.sleep(ms(4)).reset(), finish(Script::events())]),
        }
        scripts
    }

    fn headers(&self) -> impl Iterator<Item = (&str, &str)> {
        let key = self.has(Feature::IdempotencyKey).then_some(("idempotency-key", "once"));
        [("x-api-key", "swept")].into_iter().chain(key)
    }

    /// Returns whether the request finished within that many polls.
    async fn cancel_after(&self, polls: usize, reached: &mut BTreeSet<Phase>) -> bool {
        // With the same backoff jitter in every run, successive cancellations step through one and the same timeline.
        fastrand::seed(1);
        let (net, scripts) = (Net::default(), self.scripts());
        // One mock plays both backends, so that the scripts do not depend on the routing.
        let mock = net.mock("a", scripts.clone());
        let second = mock.clone();
        net.host("b", move |stream| second.clone().serve(stream));
        let gate = net.gate(&self.policy()).await;
        let unblocked_at = Instant::now() + ms(BLOCKED_MS);
        let blockers = [(); BLOCKERS].map(|()| gate.chat().key("other").spawn());
        settle().await;

        let body = with(with(cold(&"word".repeat(96)), "max_tokens", MAX_TOKENS), "stream", self.has(Feature::Stream));
        let twin = [(Feature::EarlierTwin, 0), (Feature::LaterTwin, 6)].into_iter().find(|(twin, _)| self.has(*twin));
        let twin = twin.map(|(_, delay)| {
            let ask = self.headers().fold(gate.post(CHAT, &body), |ask, (name, value)| ask.header(name, value));
            tokio::spawn(sleep(ms(delay)).then(|()| ask.into_future()))
        });
        let headers: String = self.headers().flat_map(|(name, value)| ["\r\n", name, ": ", value]).collect();
        let began = Instant::now();
        let (mut serving, mut reader) = upload(&gate, &raw(&body).replacen("\r\n", &(headers + "\r\n"), 1)).await;

        // A shared generation runs in a task of its own, and wakes the connection only when it has output. The extra
        // polls from this timer put cancellations into the phases before that.
        let mut timer = tokio::time::interval(ms(3));
        let ticking = poll_fn(|cx| {
            while timer.poll_tick(cx).is_ready() {}
            serving.as_mut().poll(cx)
        });
        let finished = poll_at_most(polls, ticking).await;
        let (before, elapsed) = (gate.status().await, began.elapsed());
        let (calls, working) = (mock.calls() - BLOCKERS, mock.working());
        drop(serving);

        let mut received = String::new();
        reader.read_to_string(&mut received).await.unwrap();
        settle().await;
        let is_lingering = twin.is_none() && gate.status().await["idempotency"]["running"] == 1;
        let tenant = &before["tenants"]["swept"];
        let generations = [&before["cache"]["in_flight"], &before["idempotency"]["running"]];
        let phases = [
            (Phase::Uploading, tenant["in_flight"] != 0 && elapsed < UPLOAD_TIME),
            (Phase::TokensReserved, tenant["tokens_remaining"] == f64::from(BURST - PROMPT_ESTIMATE - MAX_TOKENS)),
            (Phase::Queued, before["pools"]["p"]["queued"] == 1),
            (Phase::FirstAttempt, calls == 1 && working == 1),
            (Phase::Retrying, calls == 2 && working == 1 && !self.has(Feature::Hedge)),
            (Phase::Racing, calls == 2 && working == 2),
            (Phase::Streaming, received.contains("\"content\"") && working == 1),
            (Phase::Resuming, calls == 3 && working == 1),
            (Phase::FillingCache, generations[0] == 1),
            (Phase::HoldingKey, generations[1] == 1),
            (Phase::SharingGeneration, tenant["in_flight"] == 2 && generations.contains(&&json!(1))),
            (Phase::Lingering, is_lingering),
        ];
        reached.extend(phases.into_iter().filter(|(_, is_reached)| *is_reached && !finished).map(|(phase, _)| phase));

        let context = format!("{self:?}, cancelled after {polls} polls");
        for blocker in blockers {
            assert_eq!(blocker.await.unwrap().status, 200, "{context}");
        }
        let has_twin = twin.is_some();
        if let Some(twin) = twin {
            let expected = if self.has(Feature::Stream) { "ab" } else { "hi" };
            assert_eq!(twin.await.unwrap().content(), expected, "{context}");
            assert_eq!(mock.calls(), scripts.len(), "{context}: the two did not share one generation");
        }
        if is_lingering {
            sleep(ms(LINGER_MS)).await;
        }
        settle().await;

        let status = gate.status().await;
        let tenant = &status["tenants"]["swept"];
        assert!(is_idle(&status) && tenant["in_flight"] == 0, "{context}: {status:#}");
        assert!(status["idempotency"]["running"] == 0, "{context}: {status:#}");
        assert!(status["cache"].is_null() || status["cache"]["in_flight"] == 0, "{context}: {status:#}");
        assert_eq!(mock.working(), 0, "{context}");
        let requests = 1 + u32::from(has_twin);
        assert_eq!(gate.log().len(), BLOCKERS + requests as usize, "{context}");

        let spent = |account: &Value, budget: &str| f64::from(BURST) - account[budget].as_f64().unwrap();
        let tokens = spent(tenant, "tokens_remaining");
        assert_eq!(spent(tenant, "requests_remaining"), f64::from(requests), "{context}");
        let by_blockers = BLOCKERS as f64 * f64::from(REPORTED_USAGE);
        assert_eq!(spent(&status["limits"], "tokens_remaining"), tokens + by_blockers, "{context}");
        let mut charges = self.fair_charges(finished || has_twin, &received, mock.calls(), scripts.len());
        // If it is abandoned in the instant when it gets a slot, it may have been sent without the engine reading it.
        if began + elapsed + ms(if is_lingering { LINGER_MS } else { 0 }) == unblocked_at {
            charges.push(PROMPT_ESTIMATE);
        }
        assert!(charges.iter().any(|charge| f64::from(*charge) == tokens), "{context}: {tokens}, not in {charges:?}");
        finished
    }

    /// What `docs/reference/admission.md` lets the request pay, given what its caller `received` and the engines' `calls`.
    fn fair_charges(&self, is_complete: bool, received: &str, calls: usize, all_calls: usize) -> Vec<u32> {
        let seen = u32::try_from(received.matches("\"content\"").count()).unwrap();
        if is_complete || received.contains("\"finish_reason\":\"stop\"") {
            return vec![REPORTED_USAGE];
        }
        if calls == BLOCKERS {
            return vec![0];
        }
        if !self.has(Feature::Cache) && !self.has(Feature::IdempotencyKey) || calls == BLOCKERS + 1 {
            return vec![PROMPT_ESTIMATE + seen];
        }
        // A generation in a task of its own may be ahead of its caller, or may finish while it lingers.
        let most = if self.has(Feature::Stream) { 1 + u32::from(calls == all_calls) } else { 0 };
        let partial = (seen..=most).map(|output| PROMPT_ESTIMATE + output);
        partial.chain((calls == all_calls).then_some(REPORTED_USAGE)).collect()
    }
}

#[tokio::test(start_paused = true)]
async fn the_sweep_with_budgets() {
    Sweep(&[]).run(&[Phase::Retrying]).await;
    Sweep(&[Feature::Stream]).run(&[Phase::Retrying, Phase::Streaming]).await;
}

#[tokio::test(start_paused = true)]
async fn the_sweep_with_the_cache() {
    use Feature::{Cache, EarlierTwin, LaterTwin, Stream};
    Sweep(&[Cache]).run(&[Phase::FillingCache, Phase::Retrying]).await;
    Sweep(&[Cache, Stream]).run(&[Phase::FillingCache, Phase::Streaming]).await;
    Sweep(&[Cache, Stream, EarlierTwin]).run(&[Phase::SharingGeneration, Phase::Streaming]).await;
    Sweep(&[Cache, Stream, LaterTwin]).run(&[Phase::SharingGeneration, Phase::Streaming]).await;
}

#[tokio::test(start_paused = true)]
async fn the_sweep_with_an_idempotency_key() {
    use Feature::{EarlierTwin, IdempotencyKey, LaterTwin, Stream};
    Sweep(&[IdempotencyKey]).run(&[Phase::HoldingKey, Phase::Lingering, Phase::Retrying]).await;
    Sweep(&[IdempotencyKey, Stream]).run(&[Phase::HoldingKey, Phase::Lingering, Phase::Streaming]).await;
    Sweep(&[IdempotencyKey, Stream, EarlierTwin]).run(&[Phase::SharingGeneration, Phase::Streaming]).await;
    Sweep(&[IdempotencyKey, Stream, LaterTwin]).run(&[Phase::SharingGeneration, Phase::Streaming]).await;
}

#[tokio::test(start_paused = true)]
async fn the_sweep_with_hedging() {
    Sweep(&[Feature::Stream, Feature::Hedge]).run(&[Phase::Racing, Phase::Streaming]).await;
}

#[tokio::test(start_paused = true)]
async fn the_sweep_with_resuming() {
    Sweep(&[Feature::Stream, Feature::Resume]).run(&[Phase::Retrying, Phase::Streaming, Phase::Resuming]).await;
}

#[tokio::test(start_paused = true)]
async fn the_sweep_with_everything() {
    use Feature::{Cache, Hedge, IdempotencyKey, LaterTwin, Resume, Stream};
    let phases = |last| [Phase::FillingCache, Phase::HoldingKey, Phase::Racing, Phase::Resuming, last];
    Sweep(&[Stream, Cache, IdempotencyKey, Hedge, Resume]).run(&phases(Phase::Lingering)).await;
    Sweep(&[Stream, Cache, IdempotencyKey, Hedge, Resume, LaterTwin]).run(&phases(Phase::SharingGeneration)).await;
}

#[tokio::test(start_paused = true)]
async fn hanging_up_reaches_the_engine_at_once() {
    for (request, script) in [
        (chat("hi"), Script::ok().after(secs(20))),
        (streamed("hi"), Script::events().hang()),
        (streamed("hi"), Script::events().send(delta("a")).hang()),
    ] {
        let (gate, mock) = one("", [script]).await;
        let caller = gate.post(CHAT, &request).spawn();
        sleep(secs(1)).await;
        assert_eq!(mock.working(), 1);
        caller.abort();
        gate.assert_idle().await;
        assert_eq!((mock.working(), mock.calls()), (0, 1));
        assert_eq!(gate.last_record()["outcome"], "client_gone");
    }
}

#[tokio::test(start_paused = true)]
async fn hanging_up_while_connecting_frees_the_slot() {
    let (gate, _mock) = one("", [Script::ok()]).await;
    gate.net().black_hole("a");
    let caller = gate.chat().spawn();
    sleep(ms(500)).await;
    caller.abort();
    gate.assert_idle().await;
    assert_eq!(gate.last_record()["phases_ms"]["connect"], 500.0);
}

#[tokio::test(start_paused = true)]
async fn a_hundred_aborts_leave_no_count_and_no_blame() {
    let (gate, mock) = one("concurrency: 40", [Script::ok().after(secs(20))]).await;
    let callers: Vec<_> = (0..100).map(|_| gate.chat().spawn()).collect();
    settle().await;
    assert_eq!(gate.status().await["pools"]["p"]["queued"], 60);
    callers.iter().rev().for_each(tokio::task::JoinHandle::abort);
    gate.assert_idle().await;
    let backend = gate.backend(0).await;
    assert_eq!((mock.working(), &backend["failures"], &backend["breaker"]), (0, &json!(0), &json!("closed")));
}

#[tokio::test(start_paused = true)]
async fn load_is_held_to_the_end_of_the_body_across_health_checks() {
    let (gate, _mock) = one("", [Script::events().forever(secs(1), delta("a"))]).await;
    let mut streams = Vec::new();
    for _ in 0..10 {
        streams.push(gate.stream().open().await);
    }
    sleep(secs(20)).await;
    assert_eq!(gate.backend(0).await["in_flight"], 10);
    drop(streams);
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn every_way_out_frees_the_only_slot() {
    let begun = || Script::events().send(delta("a"));
    let settings = "concurrency: 1, queue: {max_requests: 0}, retry: {attempts: 1}, breaker: {failures: 100}";
    let (gate, mock) = one(settings, [begun().hang()]).await;
    drop(gate.stream().open().await);
    settle().await;
    for script in [
        begun().send(DONE),
        begun().reset(),
        begun().hang(),
        Script::events().hang(),
        Script::error(400),
        Script::error(500),
        Script::dropped(),
    ] {
        mock.answer([script]);
        let calls = mock.calls();
        gate.stream().await;
        assert!(mock.calls() > calls);
    }
    mock.answer([Script::ok()]);
    assert_eq!(gate.chat().await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_stops_reading_is_dropped_after_the_idle_timeout() {
    let large = format!("{{\"data\":\"{}\"}}", "x".repeat(4 << 20));
    for script in [Script::events().forever(Duration::ZERO, delta(&"x".repeat(4000))), Script::json(200, large)] {
        let (gate, mock) = one("timeouts: {idle: 5s}", [script]).await;
        let mut stream = gate.net().open("gateway").await;
        stream.write_all(raw(&streamed("hi")).as_bytes()).await.unwrap();
        sleep(secs(4)).await;
        assert_eq!(gate.backend(0).await["in_flight"], 1);
        sleep(secs(1)).await;
        gate.assert_idle().await;
        assert_eq!((mock.working(), &gate.backend(0).await["failures"]), (0, &json!(0)));
        assert_eq!(gate.last_record()["outcome"], "client_gone");
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_reads_a_trickle_is_dropped_at_the_deadline() {
    let large = format!("{{\"data\":\"{}\"}}", "x".repeat(16 << 20));
    let (gate, _mock) = one("timeouts: {idle: 5s, total: 20s}", [Script::json(200, large)]).await;
    let mut stream = gate.net().open("gateway").await;
    stream.write_all(raw(&chat("hi")).as_bytes()).await.unwrap();
    for _ in 0..22 {
        stream.read_exact(&mut [0; 100]).await.unwrap();
        sleep(secs(1)).await;
    }
    gate.assert_idle().await;
}
