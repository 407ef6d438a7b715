//! Traffic that needs no file. Its size follows that of the fleet.

use std::ops::RangeInclusive;

use fastrand::Rng;

use super::Row;

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Kind {
    /// Growing histories under three long system messages, one of which has most of the traffic
    Agents,
    /// Long documents, each asked about several times
    Documents,
    /// Prompts that share nothing
    Unshared,
    /// Short prompts and long answers
    Decode,
}

const SYSTEM_BLOCKS: u64 = 12;
const HISTORIES_FOR_EACH_ENGINE: usize = 15;
/// A history ends after one turn in this many.
const TURNS: u8 = 10;
const DOCUMENTS_FOR_EACH_ENGINE: usize = 8;
const QUESTIONS: u8 = 5;

impl Kind {
    pub fn rows(self, count: usize, engines: usize, random: &mut Rng) -> Vec<Row> {
        let mut live = vec![Row::default(); engines * HISTORIES_FOR_EACH_ENGINE];
        let row = |_| {
            let row = match self {
                Self::Agents => turn(&mut live, random),
                Self::Documents => question(&mut live[..engines * DOCUMENTS_FOR_EACH_ENGINE], random),
                Self::Unshared => Row { blocks: fresh(1..=24, random), ..Row::default() },
                Self::Decode => Row { blocks: fresh(1..=1, random), ..Row::default() },
            };
            Row { output_tokens: random.u32(if matches!(self, Self::Decode) { 100..=900 } else { 20..=140 }), ..row }
        };
        (0..count).map(row).collect()
    }
}

fn fresh(blocks: RangeInclusive<usize>, random: &mut Rng) -> Vec<u64> {
    (0..random.usize(blocks)).map(|_| random.u64(..)).collect()
}

fn turn(histories: &mut [Row], random: &mut Rng) -> Row {
    let history = &mut histories[random.usize(..histories.len())];
    let messages = if history.turns.is_empty() || random.u8(..TURNS) == 0 {
        let system = match random.u8(..100) {
            0..80 => 0,
            80..95 => 1,
            _ => 2,
        };
        let blocks: Vec<u64> = (0..SYSTEM_BLOCKS).map(|block| system * SYSTEM_BLOCKS + block).collect();
        *history = Row { turns: vec![blocks.len()], blocks, ..Row::default() };
        vec![fresh(2..=4, random)]
    } else {
        vec![fresh(1..=1, random), fresh(1..=3, random)]
    };
    history.turns.extend(messages.iter().map(Vec::len));
    history.blocks.extend(messages.concat());
    history.clone()
}

fn question(documents: &mut [Row], random: &mut Rng) -> Row {
    let document = &mut documents[random.usize(..documents.len())];
    if document.blocks.is_empty() || random.u8(..QUESTIONS) == 0 {
        document.blocks = fresh(10..=120, random);
    }
    Row { blocks: [document.blocks.clone(), fresh(1..=1, random)].concat(), ..Row::default() }
}
