//! `sluicegate simulate`: compares routing strategies in a discrete-event simulation.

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
        BackendConfig, CliOverrides, Endpoint, OnMissing, Settings,
        units::{Count, Time},
    },
    stats::output::{OutputFormat, Render},
};

const DEFAULT_ENGINES: u32 = 8;
const MAX_ENGINES: u32 = 1024;
const MAX_SIDECARS: u32 = 256;
const MAX_SESSIONS: u32 = 16_384;
const MAX_DURATION: Duration = Duration::from_hours(24);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("closed_loop")
    .args(["sessions", "duration", "max_pause", "shared_tokens", "max_context"])
    .multiple(true)
    .requires_all(["sessions", "trace"])
    .conflicts_with_all(["workload", "requests", "load", "poisson", "block_tokens", "output_tokens"]))]
pub struct SimulateArgs {
    /// The policy to simulate. Its pool settings and slo apply; its environment variables need not be set
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// The policy's pool to simulate [default: the first]
    #[arg(long, value_name = "NAME", requires = "policy")]
    pool: Option<String>,
    /// The number of engines [default: the pool's backends, or 8]
    #[arg(long, value_name = "N")]
    engines: Option<Count>,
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
    let pool = pool(settings, args)?;
    let slo = settings.map(|settings| settings.slo).unwrap_or_default();
    let simulation = Simulation { pool, slo, sidecars: args.sidecars.0 as usize, capacity: args.capacity };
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

/// The pool to simulate. Backends get synthetic addresses, because those taken from unset variables would all be equal.
fn pool(settings: Option<&Settings>, args: &SimulateArgs) -> Result<policy::PoolConfig, String> {
    let mut pools = settings.into_iter().flat_map(|settings| &settings.pools);
    let pool = match &args.pool {
        Some(wanted) => {
            Some(pools.find(|(name, _)| ***name == **wanted).ok_or(format!("the policy has no pool `{wanted}`"))?)
        }
        None => pools.next(),
    };
    let pool = pool.map(|(_, pool)| (**pool).clone()).unwrap_or_default();
    let weights = match args.engines {
        None if !pool.backends.is_empty() => pool.backends.iter().map(|member| member.weight).collect(),
        count => vec![policy::units::Weight::default(); count.map_or(DEFAULT_ENGINES, |count| count.0) as usize],
    };
    let member =
        |(index, weight)| Ok(BackendConfig { url: format!("engine-{index}").parse::<Endpoint>()?, weight }.into());
    Ok(policy::PoolConfig {
        backends: weights.into_iter().enumerate().map(member).collect::<Result<_, String>>()?,
        ..pool
    })
}
