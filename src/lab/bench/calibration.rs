//! Derives the planner's inputs from a benchmark, so that the planner's capacity is the throughput that was measured.

use super::report::{EndpointResults, LevelResult};
use crate::{
    planner::measurements::Measurements,
    policy::{Slo, units::round_to_u64},
    stats::round_significant,
};

/// The prefill rate is that of the single user. The slots and the decode rate are those of the level with the most throughput.
pub fn measure(results: &EndpointResults, slo: Slo) -> Option<Measurements> {
    // This assumes that every prompt is prefilled in full, which those of conversations are not.
    if results.has_agents() {
        return None;
    }
    let (baseline, levels) = (&results.baseline, || results.levels.iter().chain([&results.baseline]));
    let busiest = levels().max_by(|a, b| a.output_tokens_per_s.total_cmp(&b.output_tokens_per_s))?;
    let (throughput, output) = (busiest.requests_per_s, busiest.output_tokens?);
    // A short prompt's first token is mostly overhead, so an engine may read many faster than the single user's suggests.
    let prefill_seconds = (baseline.ttft_ms?.p50 / 1e3).min(1.0 / throughput);

    // While the engine is not reading prompts, each step gives a token to every request that is running.
    let (step_seconds, decoding_share) = (busiest.itl_ms?.p50 / 1e3, 1.0 - throughput * prefill_seconds);
    let by_steps = throughput * output * step_seconds / decoding_share.max(f64::EPSILON);
    let by_littles_law = throughput * (prefill_seconds + output * busiest.tpot_ms?.p50 / 1e3);
    let slots = round_to_u64(by_steps.max(by_littles_law).min(concurrency(busiest))).max(1) as f64;
    let decode_seconds = Some(slots / throughput - prefill_seconds).filter(|seconds| *seconds > 0.0)?;

    // With half as many users it was nearly as fast, or with more users no more requests ran at once.
    let is_as_fast = |level: &&LevelResult| level.output_tokens_per_s >= 0.8 * busiest.output_tokens_per_s;
    let highest = levels().map(concurrency).fold(0.0, f64::max);
    let is_saturated =
        slots < 0.8 * highest || levels().filter(is_as_fast).any(|level| concurrency(level) <= highest / 2.0);
    let [failed, sent] = levels().fold([0, 0], |[failed, sent], level| [failed + level.errors, sent + level.requests]);
    Some(Measurements {
        input_tokens: busiest.input_tokens,
        output_tokens: Some(output),
        prefill_rate: baseline.input_tokens.map(|tokens| round_significant(tokens / prefill_seconds)),
        decode_rate: Some(round_significant(output / decode_seconds)),
        slots: Some(round_to_u64(slots)),
        kv_tokens: results.kv_tokens,
        single_decode_rate: baseline
            .tpot_ms
            .map(|times| round_significant(1e3 / times.p50))
            .filter(|rate| rate.is_normal()),
        saturated: Some(is_saturated),
        failed_share: Some(round_significant(failed as f64 / sent.max(1) as f64)),
        ..Measurements::with_slo(slo)
    })
}

fn concurrency(level: &LevelResult) -> f64 {
    level.concurrency.as_f64().unwrap_or(1.0)
}
