//! The `sluicegate` command.

mod bench;
mod check;
mod demo;
mod drain;
mod engine;
mod plan;
mod serve;
mod simulate;

use std::{
    error::Error,
    io::{self, IsTerminal, Write},
    process::ExitCode,
};

use clap::{Parser, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

use crate::{call::drain::Stage, policy, runtime::descriptors, telemetry::LogWriter};

type Outcome = Result<(), Box<dyn Error>>;

/// An inference gateway for vLLM, SGLang and llama.cpp
#[derive(Parser)]
#[command(name = "sluicegate", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Serve(serve::Args),
    /// Run the gateway on four simulated engines, with a little traffic
    Demo(demo::Args),
    /// Start draining a running gateway, and return when no request is in flight
    Drain(drain::Args),
    /// Validate policy files
    Check(check::Args),
    /// Print the policy's JSON Schema
    Schema,
    /// Run one simulated engine
    Engine(engine::Args),
    /// Compare routing strategies on a trace, in virtual time
    Simulate(simulate::Args),
    /// Measure an OpenAI-compatible endpoint under more and more load
    Bench(Box<bench::Args>),
    /// Estimate latency, memory, cost and replicas, by formula
    Plan(plan::Args),
}

/// Runs the command that the process's arguments name.
#[must_use]
pub fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Serve(args) => run_server(serve::run(args)),
        Command::Demo(args) => run_server(demo::run(args)),
        Command::Engine(args) => run_server(engine::run(args)),
        Command::Drain(args) => run_server(drain::run(args)),
        Command::Bench(args) => run_server(bench::run(*args)),
        Command::Plan(args) => run_server(plan::run(args)),
        Command::Check(args) => check::run(&args),
        Command::Simulate(args) => simulate::run(&args),
        Command::Schema => print(&format!("{:#}", policy::json_schema().as_value())),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Gives a long-running command its runtime, its log and as many descriptors as it may have.
fn run_server(command: impl Future<Output = Outcome>) -> Outcome {
    let log = LogWriter::start(Box::new(io::stderr()))?;
    let writer = log.clone();
    tracing_subscriber::fmt().with_target(false).with_writer(move || writer.clone()).init();
    descriptors::raise_limit();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(command);
    // A name lookup that hangs must not keep the process alive.
    runtime.shutdown_background();
    log.wait_until_written();
    outcome
}

/// Resolves at SIGTERM, with the drain's first stage, or at Ctrl-C, with its second. Another signal ends the process at once.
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

/// Rewrites the last line of a terminal. No text clears it.
fn show_progress(text: &str) {
    if io::stderr().is_terminal() {
        eprint!("\r{text:40}\r");
    }
}

/// Prints a line. A reader that has stopped, as `head` does, is no error.
fn print(text: &str) -> Outcome {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
