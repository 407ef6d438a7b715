//! A trial of an OpenAI-compatible endpoint, under more and more load.

mod caller;
mod html;
mod load;
mod prompts;
mod report;
#[cfg(test)]
mod tests;
mod text;

use std::sync::Arc;

use tokio::time::Instant;

use self::report::{Findings, Level};
pub use self::{
    caller::{Caller, State},
    load::Load,
    prompts::Prompts,
    report::Report,
};
use crate::policy::Slo;

const WARM_UP: usize = 2;
const BASELINE: usize = 5;

pub struct Trial {
    /// One, or two to compare.
    pub callers: Vec<Arc<Caller>>,
    pub loads: Vec<Load>,
    /// For each load.
    pub requests: Option<usize>,
    pub slo: Slo,
}

impl Trial {
    /// The endpoints take turns, so that a drift in the machine hits both. If `stop` resolves, the levels that are
    /// finished are reported.
    pub async fn run(&self, progress: impl Fn(&str), stop: impl Future) -> Result<Report, String> {
        let mut found = Vec::new();
        let is_whole = tokio::select! {
            measured = self.measure(&mut found, &progress) => measured.map(|()| true)?,
            _ = stop => false,
        };
        Report::new(found, self.slo, is_whole).ok_or_else(|| "stopped before anything was measured".to_owned())
    }

    async fn measure(&self, found: &mut Vec<Findings>, progress: &impl Fn(&str)) -> Result<(), String> {
        let level = async |caller: &Arc<Caller>, title: &str, load: Load, requests: usize| {
            let began = Instant::now();
            let answers = load.run(caller, requests, |done| progress(&format!("{title}: {done} of {requests}"))).await;
            Level::of(load, &answers, began.elapsed(), self.slo)
        };
        for caller in &self.callers {
            for (title, requests) in [("warming up", WARM_UP), ("baseline", BASELINE)] {
                let alone = level(caller, title, Load::Concurrency(1), requests).await;
                if let Some(reason) = alone.total_failure() {
                    return Err(format!("{}: {reason}", caller.endpoint));
                }
                found.extend((requests == BASELINE).then(|| Findings::new(caller, alone)));
            }
        }
        for load in &self.loads {
            for (caller, findings) in self.callers.iter().zip(&mut *found) {
                findings.add(caller, level(caller, &load.to_string(), *load, load.requests(self.requests)).await);
            }
        }
        Ok(())
    }
}
