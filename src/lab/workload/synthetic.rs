//! Synthetic workloads, whose working set scales with the number of engines.

use std::ops::RangeInclusive;

use fastrand::Rng;

use super::WorkloadRequest;

/// The value of `--workload`.
#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum SyntheticWorkload {
    /// Multi-turn conversations under three long system prompts, one of which has most of the traffic
    Agents,
    /// Long documents, with several questions about each
    Documents,
    /// Prompts with no shared prefix
    Unshared,
    /// Short prompts and long responses
    Decode,
}

const SYSTEM_BLOCKS: u64 = 12;
const CONVERSATIONS_PER_ENGINE: usize = 15;
/// Each turn starts a new conversation with probability `1 / MEAN_TURNS`.
const MEAN_TURNS: u8 = 10;
const DOCUMENTS_PER_ENGINE: usize = 8;
/// Each question replaces its document with probability `1 / MEAN_QUESTIONS`.
const MEAN_QUESTIONS: u8 = 5;

impl SyntheticWorkload {
    /// Generates `count` requests. Their arrival times are left at zero.
    pub fn requests(self, count: usize, engines: usize, random: &mut Rng) -> Vec<WorkloadRequest> {
        let mut live = vec![WorkloadRequest::default(); engines * CONVERSATIONS_PER_ENGINE];
        let request = |_| {
            let request = match self {
                Self::Agents => next_turn(&mut live, random),
                Self::Documents => next_question(&mut live[..engines * DOCUMENTS_PER_ENGINE], random),
                Self::Unshared => {
                    WorkloadRequest { blocks: random_blocks(1..=24, random), ..WorkloadRequest::default() }
                }
                Self::Decode => WorkloadRequest { blocks: random_blocks(1..=1, random), ..WorkloadRequest::default() },
            };
            WorkloadRequest {
                output_tokens: random.u32(if matches!(self, Self::Decode) { 100..=900 } else { 20..=140 }),
                ..request
            }
        };
        (0..count).map(request).collect()
    }
}

fn random_blocks(blocks: RangeInclusive<usize>, random: &mut Rng) -> Vec<u64> {
    (0..random.usize(blocks)).map(|_| random.u64(..)).collect()
}

/// Extends or restarts a random conversation, and returns it as a request.
fn next_turn(conversations: &mut [WorkloadRequest], random: &mut Rng) -> WorkloadRequest {
    let conversation = &mut conversations[random.usize(..conversations.len())];
    let messages = if conversation.turns.is_empty() || random.u8(..MEAN_TURNS) == 0 {
        let system = match random.u8(..100) {
            0..80 => 0,
            80..95 => 1,
            _ => 2,
        };
        let blocks: Vec<u64> = (0..SYSTEM_BLOCKS).map(|block| system * SYSTEM_BLOCKS + block).collect();
        *conversation = WorkloadRequest { turns: vec![blocks.len()], blocks, ..WorkloadRequest::default() };
        vec![random_blocks(2..=4, random)]
    } else {
        vec![random_blocks(1..=1, random), random_blocks(1..=3, random)]
    };
    conversation.turns.extend(messages.iter().map(Vec::len));
    conversation.blocks.extend(messages.concat());
    conversation.clone()
}

/// Returns a request with a random document followed by a new question.
fn next_question(documents: &mut [WorkloadRequest], random: &mut Rng) -> WorkloadRequest {
    let document = &mut documents[random.usize(..documents.len())];
    if document.blocks.is_empty() || random.u8(..MEAN_QUESTIONS) == 0 {
        document.blocks = random_blocks(10..=120, random);
    }
    WorkloadRequest {
        blocks: [document.blocks.clone(), random_blocks(1..=1, random)].concat(),
        ..WorkloadRequest::default()
    }
}
