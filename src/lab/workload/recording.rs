//! Turns the rows of a recording (`telemetry.record`) into requests, whose prompts are blocks of equal size.

use super::{WorkloadRequest, trace::MAX_BLOCKS};
use crate::{policy::units::round_to_u64, runtime::hash::xxh3_64_with_seed, telemetry::RecordedRequest};

/// As fine as a prompt's first chunks.
pub const DEFAULT_BLOCK_TOKENS: u32 = 64;
const MAX_OUTPUT_TOKENS: u32 = 1_000_000;
const MAX_PROMPT_BYTES: u64 = 1 << 32;

/// Parses a row that has a `version`.
pub fn parse_row(row: serde_json::Value) -> Result<RecordedRequest, String> {
    if row["version"] != RecordedRequest::VERSION {
        return Err(format!("`version` must be {}, and is {}", RecordedRequest::VERSION, row["version"]));
    }
    let row: RecordedRequest = serde_json::from_value(row).map_err(|error| error.to_string())?;
    let ends = || row.chunks.iter().map(|(end, _)| *end);
    if !ends().is_sorted() || !ends().next_back().is_some_and(|bytes| (1..=MAX_PROMPT_BYTES).contains(&bytes)) {
        return Err("`chunks` must be a list of one or more [offset, hash] pairs, in order of offset".to_owned());
    }
    Ok(row)
}

/// Blocks are cut at the same offsets in every prompt, by the whole recording's bytes per token. Each prompt's own ratio
/// would cut two turns of a conversation differently, and they would no longer share a prefix.
pub fn into_requests(rows: &[RecordedRequest], block_tokens: u32) -> Vec<WorkloadRequest> {
    let bytes = |row: &RecordedRequest| row.chunks.last().map_or(0, |(end, _)| *end);
    let counted = || rows.iter().filter(|row| row.input_length.is_some_and(|tokens| tokens > 0));
    let tokens: f64 = counted().filter_map(|row| row.input_length).map(|tokens| tokens as f64).sum();
    let bytes_per_token = if tokens > 0.0 { counted().map(|row| bytes(row) as f64).sum::<f64>() / tokens } else { 4.0 };
    let block_bytes = round_to_u64(bytes_per_token * f64::from(block_tokens)).max(1);
    let request = |row: &RecordedRequest| {
        let count = round_to_u64(bytes(row) as f64 / block_bytes as f64).clamp(1, MAX_BLOCKS as u64);
        // A chunk's hash covers all that precedes it, so a block is identified by the chunk in which it ends.
        let block = |number: u64| {
            let chunk = row.chunks.partition_point(|(end, _)| *end < number.saturating_mul(block_bytes));
            xxh3_64_with_seed(&number.to_le_bytes(), row.chunks[chunk.min(row.chunks.len() - 1)].1)
        };
        WorkloadRequest {
            at: row.timestamp as f64 / 1e3,
            blocks: (1..=count).map(block).collect(),
            output_tokens: u32::try_from(row.output_length).unwrap_or(u32::MAX).clamp(1, MAX_OUTPUT_TOKENS),
            ..WorkloadRequest::default()
        }
    };
    rows.iter().map(request).collect()
}
