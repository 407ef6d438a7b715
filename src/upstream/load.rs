//! Reads an engine's gauges, as often as they could change a decision.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::health::Checker;
use crate::{
    backend::{Gauges, Load},
    policy::Engine,
    wire::gauges,
};

/// For a backend that is near its limit, and for one that has some load. An idle one is not asked.
const PRESSED: Duration = Duration::from_millis(200);
const LOADED: Duration = Duration::from_secs(1);
/// llama.cpp does not cancel abandoned requests if it is asked more often than every second or so.
const LLAMA_CPP: Duration = Duration::from_secs(2);
/// For an engine that had no gauges.
const ABSENT: Duration = Duration::from_secs(5);
/// An answer that takes longer describes the past.
const TIMEOUT: Duration = Duration::from_secs(2);

/// It never returns.
pub async fn watch(checker: &Checker) {
    let mut read: Option<(Instant, bool)> = None;
    loop {
        sleep(PRESSED).await;
        let Some(load) = checker.pool.load(checker.backend.id).filter(|load| load.in_flight > 0) else { continue };
        let Some(interval) = interval(checker.backend.engine(), load) else { continue };
        if read.is_some_and(|(at, found)| at.elapsed() < if found { interval } else { ABSENT }) {
            continue;
        }
        let gauges = ask(checker).await;
        read = Some((Instant::now(), gauges.is_some()));
        if let Some(gauges) = gauges {
            checker.pool.set_gauges(checker.backend.id, gauges, load);
        }
    }
}

fn interval(engine: Engine, load: Load) -> Option<Duration> {
    match engine {
        Engine::Auto | Engine::OpenAi => None,
        Engine::LlamaCpp => Some(LLAMA_CPP),
        Engine::Vllm | Engine::Sglang => Some(if 2 * load.in_flight >= load.limit { PRESSED } else { LOADED }),
    }
}

async fn ask(checker: &Checker) -> Option<Gauges> {
    let response = timeout(TIMEOUT, checker.get("/metrics")).await.ok()?.ok()?;
    gauges::read(str::from_utf8(response.body()).ok().filter(|_| response.status().is_success())?)
}
