//! `sluicegate bench`: load-tests one endpoint, or compares two.

mod agents;

use std::{fs, path::PathBuf, sync::Arc};

use self::agents::AgentArgs;
use super::{CommandResult, print, show_progress, stop_signal};
use crate::{
    lab::bench::{BenchClient, BenchClientState, Benchmark, LoadLevel, PromptSource},
    policy::{
        ClientTls, Credential, Endpoint, Slo,
        units::{Count, Rate, Time},
    },
    stats::output::{OutputFormat, Render},
    upstream::net::Tcp,
};

const MAX_USERS: u32 = 10_000;
const MAX_REQUESTS: u32 = 1_000_000;
const MAX_TOKENS: u32 = 2_000_000;

#[derive(clap::Args)]
pub struct BenchArgs {
    /// An OpenAI-compatible endpoint, with or without /v1
    url: Endpoint,
    /// A second endpoint, to compare with the first
    second: Option<Endpoint>,
    /// Closed-loop load levels: concurrent users, each of whom waits for a response before sending again
    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "1,4,16", value_parser = |text: &str| parse_count(text, MAX_USERS))]
    concurrency: Vec<u32>,
    /// Open-loop load levels: requests per second, with Poisson arrivals
    #[arg(long, value_name = "RATE,…", value_delimiter = ',', conflicts_with = "concurrency", value_parser = parse_rate)]
    rate: Vec<f64>,
    /// Requests, or turns, at each level [default: 5 per user, or 20 s at the rate; at least 10]
    #[arg(long, value_name = "N", value_parser = |text: &str| parse_count(text, MAX_REQUESTS))]
    requests: Option<u32>,
    /// A file of prompts, in text, JSON Lines or CSV [default: synthetic prompts]
    #[arg(long, value_name = "FILE")]
    prompts: Option<PathBuf>,
    /// The CSV column or JSON member that holds the prompt [default: `prompt`, `messages` or similar]
    #[arg(long, value_name = "NAME", requires = "prompts")]
    column: Option<String>,
    /// The approximate length of a synthetic prompt, in tokens
    #[arg(long, value_name = "N", default_value = "128", conflicts_with = "prompts", value_parser = |text: &str| parse_count(text, MAX_TOKENS))]
    input_tokens: u32,
    /// The maximum tokens in a response
    #[arg(long, value_name = "N", default_value = "64", alias = "max-tokens", value_parser = |text: &str| parse_count(text, MAX_TOKENS))]
    output_tokens: u32,
    /// The model to request [default: the first that the endpoint lists]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// The API key, which is sent to both endpoints
    #[arg(long, value_name = "KEY", env = "SLUICEGATE_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// CA certificates to trust, instead of the system's
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// The timeout for one request
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    timeout: Time,
    /// The p95 target for time to first token
    #[arg(long, value_name = "DURATION")]
    slo_ttft: Option<Time>,
    /// The p95 target for a response's mean time per output token
    #[arg(long, value_name = "DURATION")]
    slo_itl: Option<Time>,
    /// The p95 target for total request time
    #[arg(long, value_name = "DURATION")]
    slo_total: Option<Time>,
    /// Also write an HTML report with plots
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// The output format
    #[arg(long, default_value = "text", ignore_case = true)]
    format: OutputFormat,
    #[command(flatten)]
    agents: AgentArgs,
}

fn parse_count(text: &str, max: u32) -> Result<u32, String> {
    let count = text.trim().parse::<Count>().ok().map(|count| count.0).filter(|count| *count <= max);
    count.ok_or(format!("expected a whole number from 1 to {max}"))
}

fn parse_rate(text: &str) -> Result<f64, String> {
    let rate = text.parse().or_else(|_| format!("{text}/s").parse()).ok().map(Rate::per_second);
    rate.filter(|rate| (1e-3..=1e5).contains(rate))
        .ok_or_else(|| "expected from 0.001 to 100000 a second, as in `5` or `300/min`".to_owned())
}

pub async fn run(args: BenchArgs) -> CommandResult {
    let prompts = args.prompts.as_ref().map(|path| PromptSource::read(path, args.column.as_deref())).transpose()?;
    let agents = args.agents.loads(args.output_tokens, args.requests.is_some())?;
    // The baseline for conversations is an uncached prompt as long as their first.
    let input_tokens = agents.first().map_or(args.input_tokens, |load| load.shape.first_prompt_tokens());
    let prompts = Arc::new(prompts.unwrap_or(PromptSource::Synthetic(input_tokens)));
    let key = args.api_key.as_deref().map(|key| key.parse().map(|Credential(value)| value)).transpose();
    let key = key.map_err(|_| "--api-key contains a control character")?;
    let tls = args.ca.clone().map(|ca| ClientTls { ca: Some(ca), ..ClientTls::default() }.loaded()).transpose()?;
    let loads: Vec<_> = if !agents.is_empty() {
        agents.into_iter().map(LoadLevel::Agents).collect()
    } else if args.rate.is_empty() {
        args.concurrency.into_iter().map(LoadLevel::Concurrency).collect()
    } else {
        args.rate.into_iter().map(LoadLevel::Rate).collect()
    };
    let most_users = loads.iter().filter_map(LoadLevel::users).max();
    if let Some(users) = most_users.filter(|users| args.requests.is_some_and(|it| it < *users)) {
        eprintln!("warning: each of {users} users needs a request, so that level sends more than --requests");
    }
    let mut clients = Vec::new();
    for endpoint in std::iter::once(args.url).chain(args.second) {
        let client = BenchClient {
            network: Arc::new(Tcp),
            endpoint,
            model: args.model.clone().unwrap_or_default(),
            tls: tls.clone(),
            key: key.clone(),
            prompts: prompts.clone(),
            output_tokens: args.output_tokens,
            timeout: args.timeout,
            state: BenchClientState::default(),
        };
        clients.push(client.discover_model().await?);
    }
    let unwritable = |path: &PathBuf, error| format!("cannot write {}: {error}", path.display());
    if let Some(path) = &args.html {
        // Fail now if the report cannot be written, rather than after a long benchmark.
        fs::File::options().append(true).create(true).open(path).map_err(|error| unwritable(path, error))?;
    }

    let slo = Slo { ttft: args.slo_ttft, itl: args.slo_itl, total: args.slo_total };
    let report = Benchmark { clients, loads, requests: args.requests.map(|count| count as usize), slo }
        .run(show_progress, stop_signal()?)
        .await;
    show_progress("");
    let report = report?;
    print(&report.render(args.format))?;
    Ok(args.html.map_or(Ok(()), |path| fs::write(&path, report.html()).map_err(|error| unwritable(&path, error)))?)
}
