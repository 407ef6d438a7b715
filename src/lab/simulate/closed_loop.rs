//! Replays agent sessions in a closed loop: each user sends a turn, waits for its answer, pauses, and sends the next.

use std::{cmp::Reverse, collections::BinaryHeap, sync::Arc, time::Duration};

use serde::Serialize;

use super::{Simulation, fleet::SimulatedFleet, hints};
use crate::{
    call::RoutingHints,
    lab::workload::{AgentTraces, AgentUser, WorkloadRequest},
    policy::{self, Routing, SessionAdmission},
    stats::{Percentiles, mean, output, output::Render, rounded},
};

/// A refused turn is sent again after this long.
const RETRY_DELAY: Duration = Duration::from_secs(10);
/// This share of the run is not counted, since the caches start empty.
const WARMUP_SHARE: f64 = 4.0 / 15.0;

/// The users of a closed loop.
pub struct ClosedLoop {
    pub traces: Arc<AgentTraces>,
    pub sessions: usize,
    pub duration: Duration,
    pub seed: u64,
}

/// A user's turn, from when it is due until it has been answered.
struct PendingTurn {
    request: WorkloadRequest,
    hints: Arc<RoutingHints>,
    /// In seconds from the start, as is `last_sent`.
    first_sent: f64,
    last_sent: f64,
}

/// Field names are the JSON output's.
#[derive(Debug, Serialize)]
pub struct ClosedLoopReport {
    simulated: bool,
    sessions: usize,
    traces: usize,
    traces_left_out: usize,
    seconds: f64,
    engines: usize,
    sidecars: usize,
    strategies: Vec<ClosedLoopResult>,
}

#[derive(Debug, Serialize)]
struct ClosedLoopResult {
    routing: Routing,
    session_admission: bool,
    in_policy: bool,
    turns_per_min: f64,
    output_tokens_per_s: f64,
    hit_rate: f64,
    refused: usize,
    /// From a turn's first sending, so its refusals count.
    ttft_mean_ms: f64,
    ttft_p50_ms: f64,
    ttft_p99_ms: f64,
    /// This also covers the turns that were still open at the end.
    ttft_max_ms: f64,
}

impl Simulation {
    /// Runs each strategy with the same users. `progress` is called with the fraction completed.
    pub fn compare_closed(
        &self,
        users: &ClosedLoop,
        mut progress: impl FnMut(f64),
    ) -> Result<ClosedLoopReport, String> {
        const STRATEGIES: [(Routing, SessionAdmission); 4] = [
            (Routing::PrefixAffinity, SessionAdmission::Auto),
            (Routing::PrefixAffinity, SessionAdmission::Off),
            (Routing::LeastLoaded, SessionAdmission::Off),
            (Routing::RoundRobin, SessionAdmission::Off),
        ];
        let strategies = STRATEGIES.into_iter().enumerate().map(|(done, (routing, sessions))| {
            progress(done as f64 / STRATEGIES.len() as f64);
            self.run_closed(policy::PoolConfig { routing, sessions, ..self.pool.clone() }, users)
        });
        Ok(ClosedLoopReport {
            strategies: strategies.collect::<Result<_, _>>()?,
            simulated: true,
            sessions: users.sessions,
            traces: users.traces.session_count(),
            traces_left_out: users.traces.left_out,
            seconds: users.duration.as_secs_f64(),
            engines: self.pool.backends.len(),
            sidecars: self.sidecars,
        })
    }

    fn run_closed(&self, pool: policy::PoolConfig, closed: &ClosedLoop) -> Result<ClosedLoopResult, String> {
        let (routing, sessions, block_tokens) = (pool.routing, pool.sessions, closed.traces.block_tokens);
        let (end, mut random) = (closed.duration.as_secs_f64(), fastrand::Rng::with_seed(closed.seed));
        let next_turn = |user: &mut AgentUser, sidecar, now: f64| {
            let request = user.next_turn();
            let ((path, body), at) = (request.render(block_tokens), now + request.at);
            let mut turn = PendingTurn { request, hints: hints(path, &body)?, first_sent: at, last_sent: at };
            turn.request.sidecar = sidecar;
            Ok::<_, String>(turn)
        };
        let mut users: Vec<_> = (0..closed.sessions).map(|_| closed.traces.user(random.fork())).collect();
        let turns = users.iter_mut().enumerate().map(|(id, user)| next_turn(user, id, 0.0));
        let mut turns = turns.collect::<Result<Vec<_>, _>>()?;
        let due_time = |id: usize, turn: &PendingTurn| Reverse((Duration::from_secs_f64(turn.last_sent), id));
        let mut due: BinaryHeap<_> = turns.iter().enumerate().map(|(id, turn)| due_time(id, turn)).collect();

        let mut fleet = SimulatedFleet::new(self, pool, block_tokens);
        let (mut ttfts, mut refused, mut input, mut cached, mut output) = (Vec::new(), 0, 0.0, 0.0, 0.0);
        loop {
            let until = due.peek().map_or(end, |Reverse((at, _))| at.as_secs_f64().min(end));
            let Some((id, result)) = fleet.next_result(Some(until)) else {
                let Some(Reverse((_, id))) = due.pop().filter(|_| until < end) else { break };
                fleet.send(id, &turns[id].request, turns[id].hints.clone());
                continue;
            };
            let (turn, now) = (&mut turns[id], fleet.seconds());
            let is_counted = now >= WARMUP_SHARE * end;
            if let Some(first_token) = result.first_token {
                if is_counted {
                    ttfts.push(1e3 * (turn.last_sent - turn.first_sent + first_token));
                    input += turn.request.blocks.len() as f64 * f64::from(block_tokens);
                    cached += result.cached_tokens;
                    output += f64::from(turn.request.output_tokens);
                }
                // The millisecond makes time pass, even with no pauses and engines that take none.
                *turn = next_turn(&mut users[id], id, now + 1e-3)?;
            } else {
                refused += usize::from(is_counted);
                turn.last_sent = now + RETRY_DELAY.as_secs_f64();
            }
            due.push(due_time(id, turn));
        }

        if ttfts.is_empty() {
            return Err("no turn finished after the warm-up; give a longer --duration, or faster engines".to_owned());
        }
        let seconds = (1.0 - WARMUP_SHARE) * end;
        let [p50, _, p99] = Percentiles::of(ttfts.iter().copied()).map(Percentiles::values).unwrap_or_default();
        let waiting = turns.iter().enumerate().filter(|(id, _)| !fleet.is_answering(*id));
        let longest = waiting.map(|(_, turn)| 1e3 * (end - turn.first_sent)).chain(ttfts.iter().copied());
        Ok(ClosedLoopResult {
            routing,
            session_admission: sessions == SessionAdmission::Auto,
            in_policy: routing == self.pool.routing
                && (sessions == self.pool.sessions || routing != Routing::PrefixAffinity),
            turns_per_min: rounded(60.0 * ttfts.len() as f64 / seconds, 1),
            output_tokens_per_s: rounded(output / seconds, 1),
            hit_rate: rounded(cached / f64::max(input, 1.0), 4),
            refused,
            ttft_mean_ms: rounded(mean(ttfts.iter().copied()).unwrap_or(0.0), 1),
            ttft_p50_ms: rounded(p50, 1),
            ttft_p99_ms: rounded(p99, 1),
            ttft_max_ms: rounded(longest.fold(0.0, f64::max), 1),
        })
    }
}

impl Render for ClosedLoopReport {
    fn text(&self) -> String {
        let Self { sessions, traces, traces_left_out, seconds, engines, sidecars, .. } = self;
        let mut lines = vec![
            format!("Simulated: sessions {sessions} over {seconds:.0} s, engines {engines}, sidecars {sidecars}"),
            format!("Traces: {traces} used, {traces_left_out} left out as empty or longer than --max-context\n"),
            "routing         sessions  turns/min  output/s   hits  refused  TTFT s: mean     p50     p99     max"
                .to_owned(),
        ];
        lines.extend(self.strategies.iter().map(|row| {
            let (name, admission) = (row.routing.name(), if row.session_admission { "auto" } else { "off" });
            let (mark, hits) = (if row.in_policy { '*' } else { ' ' }, 100.0 * row.hit_rate);
            let [mean, p50, p99, max] =
                [row.ttft_mean_ms, row.ttft_p50_ms, row.ttft_p99_ms, row.ttft_max_ms].map(|ms| ms / 1e3);
            let ClosedLoopResult { turns_per_min, output_tokens_per_s, refused, .. } = row;
            format!(
                "{name:15} {admission:4} {mark} {turns_per_min:12.1} {output_tokens_per_s:9.0} {hits:5.1}% {refused:8} \
                 {mean:13.1} {p50:7.1} {p99:7.1} {max:7.1}"
            )
        }));
        lines.join("\n")
            + "\n\n* marks the policy's strategy. A refused turn is sent again, and its wait counts in its TTFT."
    }

    fn csv(&self) -> String {
        let rows: Vec<_> =
            self.strategies.iter().filter_map(|row| serde_json::to_value(row).ok()?.as_object().cloned()).collect();
        let header = rows.first().map(|row| row.keys().cloned().collect());
        output::csv(header.into_iter().chain(rows.iter().map(|row| row.values().map(output::cell).collect())))
    }
}
