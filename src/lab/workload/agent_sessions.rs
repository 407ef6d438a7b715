//! Traces of agent sessions in the format of kv-cache-tester, and their replay: one JSON file for each session.

use std::{fs, path::Path, sync::Arc};

use serde::Deserialize;

use super::{MAX_BLOCK_TOKENS, MIN_BLOCK_TOKENS, WorkloadRequest};
use crate::{
    policy::{
        read_text,
        units::{Count, CountOrZero, TimeOrZero, round_to_u64},
    },
    runtime::hash::xxh3_64_with_seed,
};

const MAX_FILE_MIB: usize = 256;
/// The most block ids that are kept in memory, over all the files.
const MAX_TOTAL_BLOCKS: usize = 64 << 20;
const MAX_OUTPUT_TOKENS: u32 = 1 << 20;

/// The traces do not say where messages end, so they are cut at fixed positions, which keeps equal prefixes equal. After the
/// shared system message comes the user's first, and then the assistant's and the user's in turn.
const FIRST_MESSAGE_BLOCKS: usize = 128;
const LATER_MESSAGE_BLOCKS: [usize; 2] = [4, 28];

/// The flags that say how sessions are replayed.
#[derive(Debug, Clone, Copy, clap::Args)]

pub struct ReplayArgs {
    /// Shorten a session's pauses to this
    #[arg(long, value_name = "DURATION", default_value = "120s")]
    max_pause: TimeOrZero,
    /// All sessions have this many leading tokens in common
    #[arg(long, value_name = "TOKENS", default_value = "12k")]
    shared_tokens: CountOrZero,
    /// Leave out the sessions that have a longer prompt
    #[arg(long, value_name = "TOKENS", default_value = "262144")]
    max_context: Count,
}

#[derive(Deserialize)]
struct SessionFile {
    block_size: u32,
    requests: Vec<FileEntry>,
}

/// A request, or a subagent with requests of its own.
#[derive(Deserialize)]
struct FileEntry {
    hash_ids: Option<Vec<u64>>,
    out: Option<f64>,
    think_time: Option<f64>,
    requests: Option<Vec<FileEntry>>,
}

/// A turn, as a change to the prompt before it.
#[derive(Debug)]
struct TracedTurn {
    pause: f64,
    kept_blocks: usize,
    added_blocks: Vec<u64>,
    output_tokens: u32,
}

/// A folder of sessions.
#[derive(Debug)]
pub struct AgentTraces {
    /// Never empty, and neither is any of them.
    sessions: Vec<Arc<[TracedTurn]>>,
    /// The tokens that each hash id stands for.
    pub block_tokens: u32,
    shared_blocks: usize,
    /// How many files were left out, for a prompt that is too long or for having none.
    pub left_out: usize,
}

/// One user, who replays one traced session after another.
pub struct AgentUser {
    traces: Arc<AgentTraces>,
    random: fastrand::Rng,
    turns: Arc<[TracedTurn]>,
    next: usize,
    /// Makes the blocks of this replay unlike those of any other.
    salt: u64,
    blocks: Vec<u64>,
}

impl AgentTraces {
    /// Reads the `.json` files of a folder.
    ///
    /// # Errors
    ///
    /// If a file cannot be read, or none has a session to replay.
    pub fn read(folder: &Path, args: ReplayArgs) -> Result<Self, String> {
        if folder.is_file() {
            return Err(format!("{}: is a file, and --sessions needs a folder of agent sessions", folder.display()));
        }
        let listing = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
        let mut paths: Vec<_> = listing
            .map_err(|error| format!("{}: cannot be read as a folder of sessions: {error}", folder.display()))?;
        // A name that begins with a dot is an archiver's or an editor's.
        paths.retain(|path| {
            path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"))
                && path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
        });
        paths.sort();
        let (mut sessions, mut block_tokens, mut total_blocks) = (Vec::new(), None, 0);
        for path in &paths {
            let problem = |problem: String| format!("{}: {problem}", path.display());
            let text = read_text(path, MAX_FILE_MIB).map_err(|error| problem(format!("cannot be read: {error}")))?;
            let file: SessionFile = serde_json::from_str(&text).map_err(|error| problem(error.to_string()))?;
            if !(MIN_BLOCK_TOKENS..=MAX_BLOCK_TOKENS).contains(&file.block_size) {
                return Err(problem(format!("`block_size` must be from {MIN_BLOCK_TOKENS} to {MAX_BLOCK_TOKENS}")));
            }
            if *block_tokens.get_or_insert(file.block_size) != file.block_size {
                return Err(problem("its `block_size` differs from that of the files before it".to_owned()));
            }
            let mut turns = Vec::new();
            add_turns(file.requests, args, &mut turns, &mut Vec::new()).map_err(problem)?;
            let longest = turns.iter().map(|turn| turn.kept_blocks + turn.added_blocks.len()).max();
            if longest.is_some_and(|blocks| blocks <= (args.max_context.0 / file.block_size) as usize) {
                total_blocks += turns.iter().map(|turn| turn.added_blocks.len() + 1).sum::<usize>();
                sessions.push(turns.into());
            }
            if total_blocks > MAX_TOTAL_BLOCKS {
                return Err(format!("{}: has more than {MAX_TOTAL_BLOCKS} blocks; use fewer files", folder.display()));
            }
        }
        match block_tokens {
            None => Err(format!("{}: has no .json files", folder.display())),
            Some(_) if sessions.is_empty() => {
                Err(format!("{}: no session has requests and fits in --max-context", folder.display()))
            }
            Some(block_tokens) => Ok(Self {
                left_out: paths.len() - sessions.len(),
                sessions,
                block_tokens,
                shared_blocks: (args.shared_tokens.0 / block_tokens) as usize,
            }),
        }
    }

    /// The number of sessions that can be replayed.
    #[must_use]
    pub fn session_count(&self) -> usize {
        self.sessions.len()
    }

    /// A user whose choice of sessions `random` decides.
    #[must_use]
    pub fn user(self: &Arc<Self>, random: fastrand::Rng) -> AgentUser {
        let (traces, turns) = (self.clone(), Arc::default());
        AgentUser { traces, random, turns, next: 0, salt: 0, blocks: Vec::new() }
    }
}

/// Adds the turns of `entries`. A subagent's turns are inlined at its position. `last` is the previous turn's prompt.
fn add_turns(
    entries: Vec<FileEntry>,
    args: ReplayArgs,
    turns: &mut Vec<TracedTurn>,
    last: &mut Vec<u64>,
) -> Result<(), String> {
    for (entry, number) in entries.into_iter().zip(1..) {
        let problem = |problem: &str| format!("request {number}: {problem}");
        if let Some(nested) = entry.requests {
            add_turns(nested, args, turns, last).map_err(|nested| problem(&nested))?;
            continue;
        }
        let blocks = entry.hash_ids.ok_or_else(|| problem("`hash_ids` is missing"))?;
        let output_tokens =
            entry.out.filter(|out| *out >= 0.0).ok_or_else(|| problem("`out` must be a number of tokens"))?;
        let pause = entry.think_time.unwrap_or(0.0);
        if pause < 0.0 {
            return Err(problem("`think_time` is negative"));
        }
        // A prompt that is shorter than one block has no ids.
        if !blocks.is_empty() {
            let kept_blocks = last.iter().zip(&blocks).take_while(|(before, now)| before == now).count();
            turns.push(TracedTurn {
                pause: pause.min(args.max_pause.0.as_secs_f64()),
                kept_blocks,
                added_blocks: blocks[kept_blocks..].to_vec(),
                output_tokens: u32::try_from(round_to_u64(output_tokens))
                    .unwrap_or(u32::MAX)
                    .clamp(1, MAX_OUTPUT_TOKENS),
            });
            *last = blocks;
        }
    }
    Ok(())
}

impl AgentUser {
    /// The next turn. Its `at` is the pause before it, in seconds.
    pub fn next_turn(&mut self) -> WorkloadRequest {
        if self.next == self.turns.len() {
            self.turns = self.traces.sessions[self.random.usize(..self.traces.sessions.len())].clone();
            (self.next, self.salt) = (0, self.random.u64(..));
        }
        let (turn, shared) = (&self.turns[self.next], self.traces.shared_blocks);
        self.next += 1;
        self.blocks.truncate(turn.kept_blocks);
        for id in &turn.added_blocks {
            let position = self.blocks.len();
            let (id, salt) = if position < shared { (position as u64, 0) } else { (*id, self.salt) };
            self.blocks.push(xxh3_64_with_seed(&id.to_le_bytes(), salt));
        }
        let lengths = [shared, FIRST_MESSAGE_BLOCKS].into_iter().chain(LATER_MESSAGE_BLOCKS.into_iter().cycle());
        let messages = lengths.scan(self.blocks.len(), |left, length| {
            let length = (*left > 0).then_some(length.min(*left))?;
            *left -= length;
            Some(length)
        });
        WorkloadRequest {
            at: turn.pause,
            sidecar: 0,
            turns: messages.collect(),
            blocks: self.blocks.clone(),
            output_tokens: turn.output_tokens,
        }
    }
}
