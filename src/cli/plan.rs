//! `sluicegate plan`: prints a capacity estimate.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Arg, ArgMatches, Command, FromArgMatches};
use serde::Deserialize;
use tokio::time::timeout;

use super::{CommandResult, print};
use crate::{
    planner::{InputField, MAX_FILE_MIB, PlanBuilder, measurements::Measurements},
    policy::{Endpoint, read_text},
    stats::output::{OutputFormat, Render},
    upstream::{net, net::Tcp},
};

#[derive(clap::Args)]
pub struct PlanArgs {
    /// A YAML file of inputs, named as the flags are. Flags override it
    file: Option<PathBuf>,
    /// Calibrate from the JSON output of `bench`, or from a running gateway's admin port. The file and the flags
    /// override it
    #[arg(long, value_name = "FILE|URL")]
    from: Option<String>,
    /// The gateway's pool to calibrate from [default: the busiest]
    #[arg(long, value_name = "NAME", requires = "from")]
    pool: Option<String>,
    /// The output format
    #[arg(long, default_value = "text", ignore_case = true)]
    format: OutputFormat,
    #[command(flatten)]
    inputs: InputFlags,
}

/// The planner inputs that were given as flags, as `(name, value)` pairs. Each input has a generated flag.
struct InputFlags(Vec<(String, String)>);

impl clap::Args for InputFlags {
    fn augment_args(command: Command) -> Command {
        // Deferred, because the flags are generated from a JSON Schema, which would cost every other command time and
        // memory.
        command.defer(|command| {
            command.args(InputField::all().into_iter().map(|InputField { name, group, help, choices, .. }| {
                let choices =
                    if choices.is_empty() { String::new() } else { format!(" [one of: {}]", choices.join(", ")) };
                let file = if name == "samples" { ", or a file of them" } else { "" };
                let flag = Arg::new(&name).long(name.replace('_', "-")).value_name("VALUE").allow_hyphen_values(true);
                flag.help(help + file + &choices).help_heading(group)
            }))
        })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for InputFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |field: InputField| Some((matches.get_one::<String>(&field.name)?.clone(), field.name));
        Ok(Self(InputField::all().into_iter().filter_map(given).map(|(value, name)| (name, value)).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|given| *self = given)
    }
}

pub async fn run(args: PlanArgs) -> CommandResult {
    let mut builder = PlanBuilder::default();
    if let Some(source) = &args.from {
        builder.calibrate(
            load_measurements(source, args.pool.as_deref())
                .await
                .map_err(|problem| format!("--from {source}: {problem}"))?,
        );
    }
    if let Some(file) = &args.file {
        builder.read(file)?;
    }
    for (name, value) in &args.inputs.0 {
        if name == "samples" && Path::new(value).exists() {
            builder.set(
                name,
                &read_text(Path::new(value), MAX_FILE_MIB)
                    .map_err(|problem| format!("cannot read {value}: {problem}"))?,
            );
        } else {
            builder.set(name, value);
        }
    }
    let with_flag =
        |error: String| format!("{error} (--{})", error.split(':').next().unwrap_or_default().replace('_', "-"));
    print(&builder.estimate().map_err(with_flag)?.render(args.format))
}

/// Loads the value of `--from`: a file of `bench` output, or the address of a gateway's admin port.
async fn load_measurements(source: &str, pool: Option<&str>) -> Result<Measurements, String> {
    #[derive(Deserialize)]
    struct MeasuredJson {
        measured: Option<Measurements>,
    }
    let json = if source.contains(':') && !Path::new(source).exists() {
        let query =
            form_urlencoded::Serializer::new(String::new()).extend_pairs(pool.map(|pool| ("pool", pool))).finish();
        let admin: Endpoint = source.parse()?;
        let fetch = net::fetch(&Tcp, &admin, None, net::get(&admin, &format!("/page/live?{query}"), None));
        let response = timeout(Duration::from_secs(10), fetch).await.map_err(|_| "no response within 10 s")?;
        let response = response.map_err(|error| net::root_cause(&error))?;
        response
            .status()
            .is_success()
            .then(|| response.into_body().to_vec())
            .ok_or("this is not a gateway's admin port")?
    } else {
        read_text(Path::new(source), MAX_FILE_MIB)?.into_bytes()
    };
    let parsed: MeasuredJson =
        serde_json::from_slice(&json).map_err(|error| format!("not the JSON output of `bench`: {error}"))?;
    parsed.measured.ok_or_else(|| "no measurements found: no request has been served by an engine".to_owned())
}
