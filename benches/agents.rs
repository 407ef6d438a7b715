//! Agent sessions in a closed loop over real HTTP, against four simulated engines, beside SMG and nginx.
//!
//! `FOLDER` holds the sessions. `smg` and `nginx` must be on the path. It prints CSV, with the median of the runs in each
//! cell, and takes five minutes for each run.
//!
//!     cargo bench --bench agents -- FOLDER [--runs 3] [--sessions 64,160]
//!
//! Time runs ten times faster than in the traces, and token counts are eight times smaller. The figures are scaled back.

mod rig;

use std::{
    cell::{Cell, RefCell},
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use clap::Parser;
use futures_util::future::{join_all, try_join_all};
use http::Request;
use sluicegate::testing::{AgentTraces, AgentUser, ReplayArgs};
use tokio::time::{Instant, sleep, timeout_at};

use self::rig::{Ask, Peer, Result, Server, call, quantile, serving};

const ENGINES: usize = 4;
const TIME_SCALE: f64 = 10.0;
const TOKEN_SCALE: u32 = 8;
/// In the traces' seconds, as are the next two.
const SECONDS: f64 = 1500.0;
const WARMUP: f64 = 400.0;
const RETRY_DELAY: f64 = 10.0;
const CLIENT_SIDECARS: usize = 16;
/// The number of sessions at which the sidecar deployments are measured too.
const SIDECAR_SESSIONS: usize = 160;
/// All the contenders at this many numbers of sessions run at the same time, each on engines of its own.
const LEVELS_AT_ONCE: usize = 3;

#[derive(Parser)]
struct Flags {
    folder: PathBuf,
    #[arg(long, default_value = "3")]
    runs: u64,
    #[arg(long, value_delimiter = ',', default_value = "32,64,160,96,128,256")]
    sessions: Vec<usize>,
    #[command(flatten)]
    replay: ReplayArgs,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Contender {
    Sluicegate,
    SessionsOff,
    Smg,
    RoundRobin,
    ClientAndEngineSidecars,
    ClientSidecars,
}

const COLUMNS: &str = "turns_per_min,output_tokens_per_s,cached_percent,refused,ttft_p50_s,ttft_p99_s,ttft_max_s";
type Figures = [f64; 7];

/// What one contender's users have seen. Times are in the traces' seconds.
#[derive(Default)]
struct Tally {
    /// From each turn's first sending, so its refusals count.
    ttfts: Vec<f64>,
    /// This covers the warm-up too, and the turns that were still open at the end.
    longest_wait: f64,
    refused: u32,
    input: f64,
    cached: f64,
    output: f64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    rlimit::increase_nofile_limit(u64::MAX)?;
    let flags = Flags::parse();
    let traces = Arc::new(AgentTraces::read(&flags.folder, flags.replay)?);
    println!("sessions,contender,{COLUMNS}");
    for levels in flags.sessions.chunks(LEVELS_AT_ONCE) {
        let cells: Vec<_> =
            levels.iter().flat_map(|sessions| contenders(*sessions).map(move |it| (*sessions, it))).collect();
        let mut runs = Vec::new();
        for seed in 1..=flags.runs {
            let deployments = try_join_all(cells.iter().map(|(_, contender)| Deployment::start(*contender))).await?;
            let loads = cells.iter().zip(&deployments).map(|((sessions, _), it)| it.run(&traces, *sessions, seed));
            let figures = join_all(loads).await;
            cells.iter().zip(&figures).for_each(|(cell, figures)| eprintln!("run {seed}: {cell:?} {figures:.1?}"));
            runs.push(figures);
        }
        for (index, (sessions, contender)) in cells.iter().enumerate() {
            let median = |column: usize| format!("{:.2}", quantile(runs.iter().map(|run| run[index][column]), 0.5));
            println!("{sessions},{contender:?},{}", std::array::from_fn::<_, 7, _>(median).join(","));
        }
    }
    Ok(())
}

fn contenders(sessions: usize) -> impl Iterator<Item = Contender> {
    let sidecars = [Contender::ClientAndEngineSidecars, Contender::ClientSidecars];
    [Contender::Sluicegate, Contender::SessionsOff, Contender::Smg, Contender::RoundRobin]
        .into_iter()
        .chain(sidecars.into_iter().filter(move |_| sessions == SIDECAR_SESSIONS))
}

struct Deployment {
    /// Each user calls one of these.
    fronts: Vec<Server>,
    _behind: Vec<Server>,
}

impl Deployment {
    async fn start(contender: Contender) -> Result<Self> {
        let addresses = |servers: &[Server]| servers.iter().map(|server| server.address).collect::<Vec<_>>();
        let mut behind = (0..ENGINES).map(|_| Server::engine(&engine_flags())).collect::<Result<Vec<_>>>()?;
        let mut backends = addresses(&behind);
        if contender == Contender::ClientAndEngineSidecars {
            let sidecars = backends.iter().map(|engine| gateway(&[*engine], "auto")).collect::<Result<Vec<_>>>()?;
            backends = addresses(&sidecars);
            behind.extend(sidecars);
        }
        let fronts = match contender {
            Contender::Sluicegate => vec![gateway(&backends, "auto")?],
            Contender::SessionsOff => vec![gateway(&backends, "off")?],
            Contender::Smg => vec![Peer::Smg.start(&backends).await?],
            Contender::RoundRobin => vec![Peer::Nginx.start(&backends).await?],
            Contender::ClientAndEngineSidecars | Contender::ClientSidecars => {
                (0..CLIENT_SIDECARS).map(|_| gateway(&backends, "auto")).collect::<Result<_>>()?
            }
        };
        try_join_all(fronts.iter().map(|front| serving(front.address))).await?;
        sleep(Duration::from_secs(3)).await;
        Ok(Self { fronts, _behind: behind })
    }

    async fn run(&self, traces: &Arc<AgentTraces>, sessions: usize, seed: u64) -> Figures {
        let (mut random, tally, began) = (fastrand::Rng::with_seed(seed), RefCell::default(), Instant::now());
        let users = self
            .fronts
            .iter()
            .cycle()
            .take(sessions)
            .map(|front| replay(traces.user(random.fork()), traces.block_tokens, front.address, began, &tally));
        join_all(users).await;
        let (tally, seconds): (Tally, _) = (tally.into_inner(), SECONDS - WARMUP);
        let ttft = |share| quantile(tally.ttfts.iter().copied(), share);
        [
            60.0 * tally.ttfts.len() as f64 / seconds,
            f64::from(TOKEN_SCALE) * tally.output / seconds,
            100.0 * tally.cached / tally.input,
            tally.refused.into(),
            ttft(0.5),
            ttft(0.99),
            tally.longest_wait,
        ]
    }
}

/// Each engine has 1.5M tokens of KV memory, and prefills 20,000 a second. A step takes 12 ms, and 10 ms more for each
/// million tokens of context.
fn engine_flags() -> String {
    let tokens = f64::from(TOKEN_SCALE);
    let speed = TIME_SCALE / tokens;
    format!(
        "--seats 256 --block-tokens 8 --cache-tokens {} --prefill-rate {} --decode-rate {} --context-rate {}",
        1.5e6 / tokens,
        20e3 * speed,
        speed / 0.012,
        100e6 * speed / tokens,
    )
}

fn gateway(backends: &[SocketAddr], sessions: &str) -> Result<Server> {
    let list: Vec<_> = backends.iter().map(ToString::to_string).collect();
    Server::gateway(&format!("pools: {{p: {{backends: {list:?}, sessions: {sessions}}}}}"))
}

/// Sends one user's turns until the run ends.
async fn replay(mut user: AgentUser, block_tokens: u32, to: SocketAddr, began: Instant, tally: &RefCell<Tally>) {
    let (scaled, now) =
        (|seconds: f64| Duration::from_secs_f64(seconds / TIME_SCALE), || TIME_SCALE * began.elapsed().as_secs_f64());
    let waiting_since = Cell::new(None);
    let end_wait = |at: f64| {
        let tally = &mut *tally.borrow_mut();
        tally.longest_wait = tally.longest_wait.max(at - waiting_since.take().unwrap_or(at));
    };
    let turns = async {
        loop {
            let mut turn = user.next_turn();
            turn.output_tokens = ((turn.output_tokens + TOKEN_SCALE / 2) / TOKEN_SCALE).max(1);
            sleep(scaled(turn.at)).await;
            let ((path, body), first_sent) = (turn.render(block_tokens / TOKEN_SCALE), now());
            waiting_since.set(Some(first_sent));
            let (fate, last_sent) = loop {
                let (request, sent) = (Request::post(path).body(body.clone().into()), now());
                match async { call(Ask { at: 0.0, to, request: request? }, || end_wait(now())).await }.await {
                    Ok(fate) if fate.is_served => break (fate, sent),
                    _ => tally.borrow_mut().refused += u32::from(now() >= WARMUP),
                }
                sleep(scaled(RETRY_DELAY)).await;
            };
            let (ttft, tally) = (last_sent - first_sent + TIME_SCALE * fate.first, &mut *tally.borrow_mut());

            if now() >= WARMUP {
                tally.ttfts.push(ttft);
                tally.input += fate.tokens("/prompt_tokens");
                tally.cached += fate.tokens("/prompt_tokens_details/cached_tokens");
                tally.output += fate.tokens("/completion_tokens");
            }
        }
    };
    drop::<Result<(), _>>(timeout_at(began + scaled(SECONDS), turns).await);
    end_wait(SECONDS);
}
