//! `sluicegate simulate`: compares routing strategies, and unified with split fleets, in a discrete-event simulation.

use std::{path::PathBuf, sync::Arc, time::Duration};

use super::{CommandResult, print, show_progress};
use crate::{
    Policy,
    lab::{
        engine::EngineCapacity,
        simulate::{ClosedLoop, Simulation},
        workload::{AgentTraces, ReplayArgs, WorkloadArgs},
    },
    policy,
    policy::{
        BackendConfig, CliOverrides, Endpoint, OnMissing, PrefillConfig, Settings,
        units::{Count, Time},
    },
    stats::output::{OutputFormat, Render},
};

const DEFAULT_ENGINES: u32 = 8;
const MAX_ENGINES: u32 = 1024;
const MAX_SPLITS: usize = 16;
const MAX_SIDECARS: u32 = 256;
const MAX_SESSIONS: u32 = 16_384;
const MAX_DURATION: Duration = Duration::from_hours(24);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("closed_loop")
    .args(["sessions", "duration", "max_pause", "shared_tokens", "max_context"])
    .multiple(true)
    .requires_all(["sessions", "trace"])
    .conflicts_with_all(["workload", "requests", "load", "poisson", "block_tokens", "output_tokens", "prefill_engines"]))]
pub struct SimulateArgs {
    /// The policy to simulate. Its pool settings and slo apply; its environment variables need not be set
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The policy's pool to simulate [default: the first]
    #[arg(long, value_name = "NAME", requires = "policy")]
    pool: Option<String>,
    /// The number of engines, in both roles [default: the pool's backends and prefill engines, or 8]
    #[arg(long, value_name = "N")]
    engines: Option<Count>,
    /// Also simulate the fleet with this many of its engines set aside for prefill. Several may be given, as in 1,2,4
    /// [default: as many as the pool has]
    #[arg(long, value_name = "N", value_delimiter = ',')]
    prefill_engines: Vec<Count>,
    /// The number of gateways. They split the traffic and share no state
    #[arg(long, value_name = "N", default_value = "1")]
    sidecars: Count,
    /// The output format
    #[arg(long, default_value = "text", ignore_case = true)]
    format: OutputFormat,
    #[command(flatten, next_help_heading = "Traffic")]
    source: WorkloadArgs,
    /// Replay a folder of agent sessions in a closed loop, with this many under way at any time
    #[arg(long, value_name = "N", help_heading = "Agent sessions")]
    sessions: Option<Count>,
    /// How long to run. About the first quarter is a warm-up, and is not counted
    #[arg(long, value_name = "DURATION", default_value = "25m", help_heading = "Agent sessions")]
    duration: Time,
    #[command(flatten, next_help_heading = "Agent sessions")]
    replay: ReplayArgs,
    #[command(flatten, next_help_heading = "Each engine")]
    capacity: EngineCapacity,
}

pub fn run(args: &SimulateArgs) -> CommandResult {
    if args.engines.is_some_and(|count| count.0 > MAX_ENGINES) || args.sidecars.0 > MAX_SIDECARS {
        return Err(format!("at most {MAX_ENGINES} --engines and {MAX_SIDECARS} --sidecars can be simulated").into());
    }
    let policy =
        args.policy.as_ref().map(|path| Policy::load(path, CliOverrides::default(), OnMissing::Accept)).transpose()?;
    let settings = policy.as_ref().map(|policy| &*policy.settings);
    let (pool, splits) = fleets(settings, args)?;
    let slo = pool.slo.or(settings.map(|settings| settings.slo).unwrap_or_default());
    let simulation = Simulation { pool, splits, slo, sidecars: args.sidecars.0 as usize, capacity: args.capacity };
    let progress = |done: f64| show_progress(&format!("simulating {:.0}%", 100.0 * done));
    let report = if let Some((sessions, folder)) = args.sessions.zip(args.source.trace.as_ref()) {
        if sessions.0 > MAX_SESSIONS || args.duration.0 > MAX_DURATION {
            return Err(format!("at most {MAX_SESSIONS} --sessions and a --duration of 24h can be simulated").into());
        }
        let traces = Arc::new(AgentTraces::read(folder, args.replay)?);
        let users =
            ClosedLoop { traces, sessions: sessions.0 as usize, duration: args.duration.0, seed: args.source.seed };
        simulation.compare_closed(&users, progress).map(|report| report.render(args.format))
    } else {
        let workload = args.source.workload(simulation.pool.backends.len(), &args.capacity)?;
        simulation.compare(&workload, progress).map(|report| report.render(args.format))
    };
    show_progress("");
    print(&report?)
}

/// The unified pool to simulate, and each split of it. Backends get synthetic addresses, because those taken from unset
/// variables would all be equal.
fn fleets(
    settings: Option<&Settings>,
    args: &SimulateArgs,
) -> Result<(policy::PoolConfig, Vec<policy::PoolConfig>), String> {
    let mut pools = settings.into_iter().flat_map(|settings| &settings.pools);
    let pool = match &args.pool {
        Some(wanted) => {
            Some(pools.find(|(name, _)| ***name == **wanted).ok_or(format!("the policy has no pool `{wanted}`"))?)
        }
        None => pools.next(),
    };
    let pool = pool.map(|(_, pool)| (**pool).clone()).unwrap_or_default();
    let prefill = pool.prefill.clone().unwrap_or_default();
    let weights = match args.engines {
        None if !pool.backends.is_empty() => {
            pool.backends.iter().chain(&prefill.backends).map(|member| member.weight).collect()
        }
        count => vec![policy::units::Weight::default(); count.map_or(DEFAULT_ENGINES, |count| count.0) as usize],
    };
    let member =
        |(index, weight)| Ok(BackendConfig { url: format!("engine-{index}").parse::<Endpoint>()?, weight }.into());
    let backends: Vec<_> = weights.into_iter().enumerate().map(member).collect::<Result<_, String>>()?;
    let mut counts: Vec<_> = args.prefill_engines.iter().map(|count| count.0 as usize).collect();
    if counts.is_empty() && !prefill.backends.is_empty() && args.sessions.is_none() {
        counts.push(prefill.backends.len());
    }
    counts.sort_unstable();
    counts.dedup();
    if counts.len() > MAX_SPLITS {
        return Err(format!("at most {MAX_SPLITS} numbers of --prefill-engines can be compared"));
    }
    let split = |count: usize| {
        let decoders = backends.len().checked_sub(count).filter(|decoders| *decoders > 0);
        let decoders = decoders
            .ok_or(format!("{count} prefill engines would leave none of the {} --engines to decode", backends.len()))?;
        let prefill = PrefillConfig { backends: backends[decoders..].to_vec(), ..prefill.clone() };
        Ok(policy::PoolConfig { backends: backends[..decoders].to_vec(), prefill: Some(prefill), ..pool.clone() })
    };
    let splits = counts.into_iter().map(split).collect::<Result<_, String>>()?;
    Ok((policy::PoolConfig { backends, prefill: None, ..pool }, splits))
}
