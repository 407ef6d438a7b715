//! Callers, four engines of which three keep failing, and a policy that keeps changing. It is seeded, and for paused time.
//!
//! In a split fleet those engines decode, and there are three prefill engines, of which two keep failing.

use std::sync::Arc;

use fastrand::Rng;
use futures_util::future::try_join_all;
use sluicegate::testing::SimulatedEngine;
use tokio::time::timeout;

use super::*;

const USERS: usize = 30;
const BUDGET: f64 = 1e9;
const FAULTS: &str = "--fault reset,after=5,every=23 --fault error,after=3,every=29 --fault stall,after=7,every=31 \
    --fault close,after=2,every=37 --fault status=500,every=41 --fault status=503,every=43";

const PREFILL_FAULTS: &str = "--fault reset,after=1,every=23 --fault stall,every=59 --fault close,every=37 \
                              --fault status=500,every=41 --fault status=503,every=43";

/// What happened, and what went wrong.
#[derive(Debug, Default)]
pub struct Toll {
    pub requests: usize,
    pub keys: usize,
    pub hang_ups: usize,
    pub kills: usize,
    pub reloads: usize,
    pub resumes: f64,
    pub retries: f64,
    pub handoffs: f64,
    /// Answers that ended in an error, and those whose text or usage differs from an unbroken one's.
    pub lost: usize,
    pub wrong: usize,
    /// Answers that were asked for to their end, generations that engines completed, and those that broke
    /// after their last token and were closed by the gateway.
    pub answers: u64,
    pub generations: u64,
    pub closed: u64,
    /// The tokens of the tenant that reads every answer: by its replies' usage, and by its budget.
    pub used: f64,
    pub charged: f64,
    pub is_idle: bool,
}

impl Toll {
    pub fn assert_none(&self) {
        assert!(self.lost == 0 && self.wrong == 0 && self.is_idle, "{self:#?}");
        assert!(self.generations + self.closed == self.answers && (self.charged - self.used).abs() < 1.0, "{self:#?}");
    }
}

fn policy(round: usize, is_split: bool) -> String {
    let (backends, concurrency) =
        (["[a, b, c, steady]", "[steady, c, a]", "[b, steady, a, c]"][round % 3], ["auto", "12"][round % 2]);
    let prefills = ["[p, q, steady-prefill]", "[steady-prefill, p]"][round % 2];
    let prefill = if is_split { format!("prefill: {{backends: {prefills}, min_tokens: 30}}") } else { String::new() };
    let settings = "timeouts: {idle: 2s, first_token: 10s}, retry: {attempts: 6}";
    let pool = format!("{{backends: {backends}, concurrency: {concurrency}, {settings}, {prefill}}}");
    let reader = format!("{{limits: {{tokens: {{rate: 1/day, burst: {BUDGET}}}}}}}");
    format!(
        "{{pools: {{p: {pool}}}, identity: {{}}, tenants: {{reader: {reader}, leaver: {{}}}}, telemetry: {{access_log: false}}}}"
    )
}

/// With a protocol, the fleet is split, and its engines have one to three ranks each.
pub async fn chaos(seed: u64, requests: usize, split: Option<Protocol>) -> Toll {
    let (net, mut random) = (Net::default(), Rng::with_seed(seed));
    net.engine("reference", "--seats 1000 --prefill-rate inf --decode-rate inf");
    let mut ranks = Rng::with_seed(seed);
    let mut start = |name: &'static str, delay: &str| {
        let is_prefill = ["p", "q", "steady-prefill"].contains(&name);
        let faults = match is_prefill {
            _ if name.starts_with("steady") => "",
            true => PREFILL_FAULTS,
            false => FAULTS,
        };
        let role = if is_prefill { "prefill" } else { "decode" };
        let transfer =
            split.map(|protocol| format!("{} --ranks {}", protocol.flags(role), ranks.u8(1..=3))).unwrap_or_default();
        (is_prefill, net.engine(name, &format!("--decode-rate 20 --startup-delay {delay} {faults} {transfer}")))
    };
    let mortals = &["a", "b", "c", "p", "q"][..if split.is_some() { 5 } else { 3 }];
    let mut engines: Vec<_> =
        ["steady", "steady-prefill"].iter().chain(mortals).map(|name| start(name, "0s")).collect();
    let gate = Arc::new(net.gate(&policy(0, split.is_some())).await);
    let users: Vec<_> =
        (0..USERS).map(|_| tokio::spawn(user(gate.clone(), random.fork(), requests.div_ceil(USERS)))).collect();

    let (mut toll, mut dead) = (Toll::default(), None);
    while !users.iter().all(tokio::task::JoinHandle::is_finished) {
        sleep(ms(random.u64(200..1500))).await;
        toll.reloads += 1;
        gate.core.reload(&policy(toll.reloads, split.is_some()));
        if let Some(name) = dead.take_if(|_| random.bool()) {
            engines.push(start(name, "500ms"));
        } else if dead.is_none() {
            net.kill(dead.insert(mortals[random.usize(..mortals.len())]));
            toll.kills += 1;
        }
    }
    for own in try_join_all(users).await.unwrap() {
        toll.requests += own.requests;
        toll.keys += own.keys;
        toll.hang_ups += own.hang_ups;
        toll.lost += own.lost;
        toll.wrong += own.wrong;
        toll.answers += own.answers;
        toll.closed += own.closed;
        toll.used += own.used;
    }
    sleep(secs(30)).await;
    reckon(&gate, &engines, toll).await
}

/// Each engine comes with whether it is a prefill engine.
async fn reckon(gate: &Gate, engines: &[(bool, Arc<SimulatedEngine>)], toll: Toll) -> Toll {
    let (status, attempts) =
        (gate.status().await, |purpose| format!(r#"sluicegate_attempts_total{{pool="p",purpose="{purpose}"}}"#));
    let engines_are_idle =
        engines.iter().map(|(_, engine)| engine.counts()).all(|it| it.running + it.waiting == 0 && it.transfers == 0);
    Toll {
        resumes: gate.metric(&attempts("resume")).await,
        retries: gate.metric(&attempts("retry")).await,
        handoffs: gate.metric(r#"sluicegate_handoffs_total{pool="p",result="handed_off"}"#).await,
        generations: engines
            .iter()
            .filter(|(is_prefill, _)| !is_prefill)
            .map(|(_, engine)| engine.counts().completed)
            .sum(),
        charged: BUDGET - status["tenants"]["reader"]["tokens_remaining"].as_f64().unwrap(),
        is_idle: is_idle(&status) && status["idempotency"]["running"] == 0 && engines_are_idle,
        ..toll
    }
}

async fn user(gate: Arc<Gate>, mut random: Rng, requests: usize) -> Toll {
    let mut toll = Toll::default();
    while toll.requests < requests {
        let (prompt, stream, key) = (random.usize(10..100), random.u8(..4) > 0, format!("{:032x}", random.u128(..)));
        let (kind, patience, length) = (random.u8(..10), ms(random.u64(1..400)), random.u32(12..30));
        let body = sized(&mut random, prompt, length, stream);
        let plain = || gate.post(CHAT, &body).tenant("reader");
        let keyed = || plain().header("idempotency-key", &key);
        let answers = match kind {
            // It leaves for good, before any answer could be complete.
            0 => {
                drop(timeout(patience, gate.post(CHAT, &body).tenant("leaver")).await);
                Vec::new()
            }
            1 | 2 => {
                drop(timeout(patience, keyed()).await);
                vec![keyed().await]
            }
            3 => try_join_all([0, 1, 2].map(|_| keyed().spawn())).await.unwrap(),
            _ => vec![plain().await],
        };
        toll.keys += usize::from((1..=3).contains(&kind));
        toll.hang_ups += usize::from(kind <= 2);
        toll.requests += usize::from(kind <= 2) + answers.len();

        let usage = |answer: &Answer| {
            let usage = if stream { answer.events().pop().unwrap_or_default() } else { answer.json() }["usage"].take();
            ["prompt_tokens", "completion_tokens"].map(|name| usage[name].as_f64().unwrap_or(0.0))
        };
        let unbroken = gate.net().ask("reference", "POST", CHAT).body(body.to_string()).await;
        for answer in &answers {
            let is_whole = answer.status == 200 && (!stream || answer.text().ends_with(DONE));
            toll.lost += usize::from(!is_whole);
            toll.wrong +=
                usize::from(is_whole && (answer.content() != unbroken.content() || usage(answer) != usage(&unbroken)));
        }
        toll.answers += u64::from(!answers.is_empty());
        let is_ours = |event: Value| event["system_fingerprint"].is_null();
        toll.closed += u64::from(answers.first().and_then(|answer| answer.events().pop()).is_some_and(is_ours));
        toll.used += answers.first().map_or(0.0, |answer| usage(answer).iter().sum());
    }
    toll
}
