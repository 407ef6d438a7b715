//! Reads a recording, or a trace in Mooncake's format: a JSON object on each line.

use std::path::Path;

use serde_json::Value;

use super::{MAX_REQUESTS, WorkloadRequest, recording};
use crate::{
    policy::{read_text, units::round_to_u64},
    runtime::hash::xxh3_64,
};

const MAX_FILE_MIB: usize = 1024;
pub const MAX_BLOCKS: usize = 16 << 10;
const MAX_OUTPUT_TOKENS: f64 = 1e6;

/// Reads the first `count` requests, sorted by arrival time and shifted to start at zero. A recording sets `block_tokens`, if
/// that is unset.
pub fn read(path: &Path, count: usize, block_tokens: &mut Option<u32>) -> Result<Vec<WorkloadRequest>, String> {
    let name = path.display();
    if path.is_dir() {
        return Err(format!("{name}: is a folder; to replay a folder of agent sessions, add --sessions N"));
    }
    let text = read_text(path, MAX_FILE_MIB).map_err(|problem| format!("{name}: cannot be read: {problem}"))?;
    // Concatenated files may each start with a byte-order mark.
    let lines = text.lines().map(|line| line.trim_start_matches('\u{feff}').trim()).zip(1..);
    let (mut requests, mut recorded) = (Vec::new(), Vec::new());
    for (line, number) in lines.filter(|(line, _)| !line.is_empty()).take(count.min(MAX_REQUESTS as usize + 1)) {
        let result = match serde_json::from_str::<Value>(line).ok().filter(Value::is_object) {
            Some(row) if row.get("version").is_some() && row.get("hash_ids").is_none() => {
                recording::parse_row(row).map(|row| recorded.push(row))
            }
            Some(row) if row.get("block_size").is_some() && row.get("requests").is_some() => {
                Err("this is an agent session; give its folder as --trace, and add --sessions N".to_owned())
            }
            None if line.starts_with(r#"{"version":"#) => {
                Err("this row of a recording is cut off; delete the line".to_owned())
            }
            Some(row) => parse_row(&row).map(|request| requests.push(request)),
            None => Err(
                r#"this line is not a JSON object such as {"timestamp": 0, "output_length": 80, "hash_ids": [0, 1]}"#
                    .to_owned(),
            ),
        };
        result.map_err(|problem| format!("{name}:{number}: {problem}"))?;
    }
    if !recorded.is_empty() {
        requests
            .extend(recording::into_requests(&recorded, *block_tokens.get_or_insert(recording::DEFAULT_BLOCK_TOKENS)));
    }
    if requests.len() > MAX_REQUESTS as usize {
        return Err(format!("{name}: has more than {MAX_REQUESTS} requests; take fewer with --requests"));
    }
    requests.sort_by(|a, b| a.at.total_cmp(&b.at));
    let start = requests.first().ok_or_else(|| format!("{name}: has no requests"))?.at;
    for row in &mut requests {
        row.at -= start;
    }
    Ok(requests)
}

fn parse_row(row: &Value) -> Result<WorkloadRequest, String> {
    let number = |name: &str, max: f64| {
        let value = row.get(name).ok_or(format!("`{name}` is missing"))?;
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
        number.filter(|number| (0.0..=max).contains(number)).ok_or(format!("`{name}` must be a number from 0 to {max}"))
    };
    let id = |id: &Value| match id {
        Value::Number(number) => Some(xxh3_64(number.to_string().trim_end_matches(".0").as_bytes())),
        Value::String(text) => Some(xxh3_64(text.as_bytes())),
        _ => None,
    };
    let ids = row.get("hash_ids").ok_or("`hash_ids` is missing")?.as_array();
    let blocks = ids.filter(|ids| (1..=MAX_BLOCKS).contains(&ids.len())).and_then(|ids| ids.iter().map(id).collect());
    Ok(WorkloadRequest {
        at: number("timestamp", 1e15)? / 1e3,
        output_tokens: u32::try_from(round_to_u64(number("output_length", MAX_OUTPUT_TOKENS)?))
            .unwrap_or(u32::MAX)
            .max(1),
        blocks: blocks.ok_or(format!("`hash_ids` must be a list of 1 to {MAX_BLOCKS} numbers or strings"))?,
        ..WorkloadRequest::default()
    })
}
