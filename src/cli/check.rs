//! `sluicegate check`: validates policy files.

use std::path::PathBuf;

use super::{CommandResult, print};
use crate::{
    Policy,
    policy::{CliOverrides, OnMissing},
};

#[derive(clap::Args)]
pub struct CheckArgs {
    /// Accept unset environment variables and missing files
    #[arg(long)]
    no_env: bool,
    /// The policy files to validate
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
}

pub fn run(args: &CheckArgs) -> CommandResult {
    let missing = if args.no_env { OnMissing::Accept } else { OnMissing::Reject };
    let mut problems = Vec::new();
    for file in &args.files {
        match Policy::load(file, CliOverrides::default(), missing) {
            Ok(Policy { settings: policy, .. }) => {
                policy.warnings.iter().for_each(|warning| eprintln!("warning: {}: {warning}", file.display()));
                let backends = policy
                    .pools
                    .values()
                    .map(|pool| pool.backends.len() + pool.prefill.as_ref().map_or(0, |prefill| prefill.backends.len()))
                    .sum();
                print(&format!(
                    "{}: ok ({}, {})",
                    file.display(),
                    pluralize(policy.pools.len(), "pool"),
                    pluralize(backends, "backend")
                ))?;
            }
            Err(error) => problems.extend(error.to_string().lines().map(str::to_owned)),
        }
    }
    if problems.is_empty() { Ok(()) } else { Err(problems.join("\nerror: ").into()) }
}

fn pluralize(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
