//! The flags of `sluicegate bench --workload agents`.

use std::time::Duration;

use super::{MAX_TOKENS, MAX_USERS, parse_count};
use crate::{
    lab::bench::{AgentLoad, ConversationShape},
    policy::units::{CountOrZero, Time, TimeOrZero},
};

/// The flags that describe independent requests, and so cannot go with conversations.
const SINGLE_TURN_FLAGS: [&str; 5] = ["concurrency", "rate", "prompts", "column", "input_tokens"];
const MAX_TURNS: u32 = 10_000;
/// The most tokens in all the sessions' prompts together, which bounds the benchmark's memory.
const MAX_TOTAL_TOKENS: u64 = 250_000_000;
const DEFAULT_DURATION: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, clap::ValueEnum)]
enum BenchWorkload {
    /// Multi-turn conversations with long contexts, in a closed loop
    Agents,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Agents")]
pub struct AgentArgs {
    /// Run conversations, instead of independent requests
    #[arg(long, value_name = "NAME", ignore_case = true, conflicts_with_all = SINGLE_TURN_FLAGS)]
    workload: Option<BenchWorkload>,
    /// Load levels: conversations that are under way at once. One that ends is replaced
    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "8", requires = "workload", conflicts_with_all = SINGLE_TURN_FLAGS, value_parser = |text: &str| parse_count(text, MAX_USERS))]
    sessions: Vec<u32>,
    /// The approximate length of each conversation's own context at its first turn
    #[arg(long, value_name = "N", default_value = "8000", requires = "workload", conflicts_with_all = SINGLE_TURN_FLAGS, value_parser = |text: &str| parse_count(text, MAX_TOKENS))]
    context_tokens: u32,
    /// The approximate length of the system prompt that they all share [default: a quarter of the context]
    #[arg(long, value_name = "N", requires = "workload", conflicts_with_all = SINGLE_TURN_FLAGS, value_parser = parse_tokens_or_zero)]
    system_tokens: Option<u32>,
    /// The approximate length of the tool result after each answer [default: 1/32 of the context]
    #[arg(long, value_name = "N", requires = "workload", conflicts_with_all = SINGLE_TURN_FLAGS, value_parser = |text: &str| parse_count(text, MAX_TOKENS))]
    tool_tokens: Option<u32>,
    /// The turns in a conversation
    #[arg(long, value_name = "N", default_value = "10", requires = "workload", conflicts_with_all = SINGLE_TURN_FLAGS, value_parser = |text: &str| parse_count(text, MAX_TURNS))]
    turns: u32,
    /// The mean pause between an answer and the next turn
    #[arg(long, value_name = "DURATION", default_value = "1s", requires = "workload", conflicts_with_all = SINGLE_TURN_FLAGS)]
    pause: TimeOrZero,
    /// How long each level begins new turns [default: 1m, unless --requests gives the number of turns]
    #[arg(long, value_name = "DURATION", requires = "workload", conflicts_with_all = SINGLE_TURN_FLAGS)]
    duration: Option<Time>,
    /// The random seed for the text and the pauses
    #[arg(long, value_name = "N", default_value = "1", requires = "workload", conflicts_with_all = SINGLE_TURN_FLAGS)]
    seed: u64,
}

fn parse_tokens_or_zero(text: &str) -> Result<u32, String> {
    let count = text.trim().parse::<CountOrZero>().ok().map(|count| count.0).filter(|count| *count <= MAX_TOKENS);
    count.ok_or(format!("expected a whole number from 0 to {MAX_TOKENS}"))
}

impl AgentArgs {
    /// The load levels. There are none without `--workload`.
    pub fn loads(&self, output_tokens: u32, has_request_limit: bool) -> Result<Vec<AgentLoad>, String> {
        let Some(BenchWorkload::Agents) = self.workload else { return Ok(Vec::new()) };
        let shape = ConversationShape {
            system_tokens: self.system_tokens.unwrap_or(self.context_tokens / 4),
            context_tokens: self.context_tokens,
            tool_tokens: self.tool_tokens.unwrap_or(self.context_tokens.div_ceil(32)),
            turns: self.turns,
        };
        let duration = self.duration.map(|time| time.0).or((!has_request_limit).then_some(DEFAULT_DURATION));
        let longest = shape.last_prompt_tokens(output_tokens);
        let level = |&sessions: &u32| {
            if u64::from(sessions) * longest > MAX_TOTAL_TOKENS {
                return Err(format!(
                    "{sessions} sessions of up to {longest} tokens are more than {MAX_TOTAL_TOKENS} tokens in all; \
                     lower --sessions, --context-tokens or --turns"
                ));
            }
            Ok(AgentLoad { sessions, shape, pause: self.pause.0, duration, seed: self.seed })
        };
        self.sessions.iter().map(level).collect()
    }
}
