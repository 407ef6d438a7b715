//! Reads an engine's gauges, as often as they could change a decision.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::checker::Checker;
use crate::{
    call::backend::{Finding, Interest},
    policy::Engine,
    protocol::gauges,
};

/// llama.cpp does not cancel abandoned requests if it is asked more often than every second or so.
const LLAMA_CPP: Duration = Duration::from_secs(2);
/// For an engine that had no gauges.
const ABSENT: Duration = Duration::from_secs(5);
/// An answer that takes longer describes the past.
const TIMEOUT: Duration = Duration::from_secs(2);

/// It never returns.
pub async fn watch(checker: &Checker) {
    let mut read: Option<(Instant, bool)> = None;
    // So that a fleet is not read all at once.
    let spread = 1.0 + f64::from(checker.backend.id.0.to_le_bytes()[0]) / 1024.0;
    loop {
        sleep(Interest::KEENEST).await;
        let Some(interest) = checker.pool.interest(checker.backend.id) else { continue };
        let interval = match checker.backend.engine() {
            Engine::Auto | Engine::OpenAi => continue,
            Engine::LlamaCpp => interest.interval.max(LLAMA_CPP),
            Engine::Vllm | Engine::Sglang => interest.interval,
        };
        let interval = if read.is_some_and(|(_, found)| !found) { interval.max(ABSENT) } else { interval };
        if read.is_some_and(|(at, _)| {
            at.elapsed() < Interest::KEENEST + interval.saturating_sub(Interest::KEENEST).mul_f64(spread)
        }) {
            continue;
        }
        let finding = ask(checker, interest).await;
        read = Some((Instant::now(), finding.is_some()));
        if let Some(finding) = finding {
            checker.tell(finding);
        }
    }
}

async fn ask(checker: &Checker, interest: Interest) -> Option<Finding> {
    let response = timeout(TIMEOUT, checker.get("/metrics")).await.ok()?.ok()?;
    let text = str::from_utf8(response.body()).ok().filter(|_| response.status().is_success())?;
    Some(Finding::Gauges(gauges::read(text)?, gauges::adapters(text), interest.in_flight))
}
