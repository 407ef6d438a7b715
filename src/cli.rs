//! The `sluicegate` command line: argument parsing, and helpers for the subcommands, each of which has its own file.

mod admin_port;
mod bench;
mod check;
mod demo;
mod drain;
mod engine;
mod plan;
mod serve;
mod simulate;
mod usage;

use std::{
    error::Error,
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use clap::{Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    call::drain::Stage,
    policy,
    runtime::{descriptors, executor},
    telemetry::LogWriter,
};

type CommandResult = Result<(), Box<dyn Error>>;

/// An inference gateway for vLLM, SGLang and llama.cpp
#[derive(Parser)]
#[command(name = "sluicegate", version)]
struct Cli {
    #[command(subcommand)]
    command: CliCommand,
}

#[derive(Subcommand)]
enum CliCommand {
    /// Run the gateway
    Serve(serve::ServeArgs),
    /// Run the gateway in front of five simulated engines, with light simulated traffic
    Demo(demo::DemoArgs),
    /// Start draining a running gateway, and return when no request is in flight
    Drain(admin_port::AdminArgs),
    /// Print the tokens and cost that a running gateway has counted
    Usage(usage::UsageArgs),
    /// Validate policy files
    Check(check::CheckArgs),
    /// Print the policy's JSON Schema
    Schema,
    /// Run one simulated engine
    Engine(engine::EngineArgs),
    /// Compare routing strategies on a trace, in virtual time
    Simulate(simulate::SimulateArgs),
    /// Benchmark an OpenAI-compatible endpoint under increasing load
    Bench(Box<bench::BenchArgs>),
    /// Estimate latency, memory, cost and replica count with an analytical model
    Plan(plan::PlanArgs),
}

/// Parses the process's arguments and runs the subcommand.
#[must_use]
pub fn main() -> ExitCode {
    let result = match Cli::parse().command {
        CliCommand::Serve(args) => run_async(serve::run(args)),
        CliCommand::Demo(args) => run_async(demo::run(args)),
        CliCommand::Engine(args) => run_async(engine::run(args)),
        CliCommand::Drain(args) => run_async(drain::run(args)),
        CliCommand::Usage(args) => run_async(usage::run(args)),
        CliCommand::Bench(args) => run_async(bench::run(*args)),
        CliCommand::Plan(args) => run_async(plan::run(args)),
        CliCommand::Check(args) => check::run(&args),
        CliCommand::Simulate(args) => simulate::run(&args),
        CliCommand::Schema => print(&format!("{:#}", policy::json_schema().as_value())),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Runs an async command on a single-threaded runtime, with logging to stderr and the file descriptor limit raised.
fn run_async(command: impl Future<Output = CommandResult>) -> CommandResult {
    let log = LogWriter::start(Box::new(io::stderr()))?;
    let writer = log.clone();
    tracing_subscriber::fmt().with_target(false).with_writer(move || writer.clone()).init();
    descriptors::raise_limit();
    let runtime = executor::single_threaded().build()?;
    let result = runtime.block_on(command);
    // A hung DNS lookup must not keep the process alive.
    runtime.shutdown_background();
    log.wait_until_written();
    result
}

/// Resolves to the stage at which draining starts: after SIGTERM the gateway goes unready but still takes requests, and
/// after Ctrl-C it refuses new ones. A second signal exits the process immediately.
fn stop_signal() -> io::Result<impl Future<Output = Stage>> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut either = async move || {
        tokio::select! {
            _ = terminate.recv() => Stage::Leaving,
            _ = interrupt.recv() => Stage::Finishing,
        }
    };
    Ok(async move {
        let stage = either().await;
        tracing::info!("stopping");
        tokio::spawn(async move {
            either().await;
            std::process::exit(130);
        });
        stage
    })
}

/// Overwrites the progress line on stderr, if that is a terminal. Empty text clears the line.
fn show_progress(text: &str) {
    if io::stderr().is_terminal() {
        eprint!("\r{text:40}\r");
    }
}

/// Prints a line to stdout. A broken pipe, as when piped to `head`, is not an error.
fn print(text: &str) -> CommandResult {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
