//! Fills in the planner's inputs from measurements, which may be of other prompts than those that are asked about.
//!
//! The requests on an engine share it. Each prompt that it reads stalls the others' decoding, so with `b` requests running:
//!
//! ```text
//! time per token = decode step + (b − 1) × input tokens ÷ prefill rate ÷ output tokens
//! ```
//!
//! The measured time per token is split in this way, and put together again for the lengths and the batch size in question.

use super::{
    inputs::{InputField, PlanInputs},
    measurements::Measurements,
    values::PerSecond,
};
use crate::{
    policy::{
        decode,
        units::{AtLeast, round_to_u64},
        yaml::YamlNode,
    },
    stats::{output, with_commas},
};

/// An input that differs from what was measured by more than this factor is an extrapolation.
const MAX_INTERPOLATION: f64 = 2.0;
/// Without a measurement of one request alone, decoding is taken to get at most this many times faster.
const MAX_SPEEDUP: f64 = 10.0;
/// A trial in which a larger share of requests failed did not measure the engine's capacity.
const MAX_FAILED_SHARE: f64 = 0.05;

/// The inputs that are `given`, with the `measured` ones for the rest, and what a reader should know of the result.
pub fn combine(given: &YamlNode, measured: Option<&Measurements>) -> Result<(PlanInputs, Vec<String>), String> {
    let mut all = given.clone();
    let is_same_load = given.entries().iter().all(|entry| !InputField::changes_load(&entry.key));
    for (name, value) in serde_json::json!(measured).as_object().into_iter().flatten() {
        let is_input = match name.as_str() {
            "single_decode_rate" | "saturated" | "failed_share" => false,
            "measured_wait" => is_same_load,
            _ => true,
        };
        if is_input && !value.is_null() && given.get(&[name]).is_none() {
            all.set(&[name], YamlNode::text(output::cell(value)));
        }
    }
    let mut inputs: PlanInputs = decode(&all).map_err(|error| error.to_string())?;
    let mut cautions = Vec::from_iter(fit_slots_in_kv_memory(&mut inputs)?);
    if let Some(measured) = measured {
        if given.get(&["decode_rate"]).is_none() {
            inputs.decode_rate = rescaled_decode_rate(measured, &inputs).map(PerSecond).or(inputs.decode_rate);
        }
        cautions.extend(measured.failed_share.filter(|share| *share > MAX_FAILED_SHARE).map(|share| {
            format!(
                "{:.0}% of the trial's requests failed, so its rates and slots may be far from the engine's. Find the cause, and run `bench` again.",
                100.0 * share
            )
        }));
        cautions.extend(extrapolations(measured, &inputs));
    }
    Ok((inputs, cautions))
}

fn lengths(inputs: &PlanInputs) -> [f64; 2] {
    [inputs.input_tokens, inputs.output_tokens].map(|tokens| tokens.map_or(0.0, |it| it.0))
}

fn slots(inputs: &PlanInputs) -> f64 {
    inputs.slots.map_or(1, |it| it.0).into()
}

/// Lowers the slots to the requests that fit in `kv_tokens`, and says so.
fn fit_slots_in_kv_memory(inputs: &mut PlanInputs) -> Result<Option<String>, String> {
    let Some(kv_tokens) = inputs.kv_tokens.map(|it| it.0) else { return Ok(None) };
    let (each, wanted) = (lengths(inputs).iter().sum::<f64>(), slots(inputs));
    let (fitting, [memory, request]) = ((kv_tokens / each).floor(), [kv_tokens, each].map(|it| with_commas(it, 0)));
    if fitting < 1.0 {
        return Err(format!("kv_tokens: a KV memory of {memory} tokens does not hold one request of {request}"));
    }
    if fitting >= wanted {
        return Ok(None);
    }
    inputs.slots = u32::try_from(round_to_u64(fitting)).ok().map(AtLeast);
    Ok(Some(format!(
        "A KV memory of {memory} tokens holds {fitting} requests of {request}, so there are that many slots and not {wanted}."
    )))
}

fn rescaled_decode_rate(measured: &Measurements, inputs: &PlanInputs) -> Option<f64> {
    let (prefill_seconds, output) = (measured.input_tokens? / measured.prefill_rate?, measured.output_tokens?);
    let (per_token, measured_slots) = (1.0 / measured.decode_rate?, measured.slots? as f64);
    // A trial's rates are those of a full engine. A gateway's are at its present load, by Little's law.
    let (batch, new_batch) = match measured.arrival_rate.zip(measured.replicas) {
        None => (measured_slots, slots(inputs)),
        Some((rate, replicas)) => {
            let running =
                (rate * (prefill_seconds + output * per_token) / replicas as f64).min(measured_slots).max(1.0);
            (running, running.min(slots(inputs)))
        }
    };
    let [new_input, new_output] = lengths(inputs);
    let new_prefill_seconds = new_input * (1.0 - inputs.cached.map_or(0.0, |it| it.0)) / inputs.prefill_rate?.0;
    let step = per_token - (batch - 1.0) * prefill_seconds / output;
    // The step grows in a straight line with the batch, from that of one request alone.
    let alone = measured.single_decode_rate.filter(|_| batch > 1.0).map(f64::recip);
    let slope = alone.map_or(0.0, |alone| (step - alone).max(0.0) / (batch - 1.0));
    let new_per_token = step + slope * (new_batch - batch) + (new_batch - 1.0) * new_prefill_seconds / new_output;
    let fastest = measured.single_decode_rate.map_or(per_token / MAX_SPEEDUP, |rate| rate.recip().min(per_token));
    Some(1.0 / new_per_token.max(fastest)).filter(|rate| rate.is_normal() && new_output > 0.0)
}

/// Where the question goes beyond what was measured.
fn extrapolations(measured: &Measurements, inputs: &PlanInputs) -> Vec<String> {
    let (mut cautions, [input, output]) = (Vec::new(), lengths(inputs));
    for (what, flag, asked, found) in
        [("prompts", "input", input, measured.input_tokens), ("answers", "output", output, measured.output_tokens)]
    {
        if let Some(found) = found.filter(|found| asked.max(*found) > MAX_INTERPOLATION * asked.min(*found)) {
            cautions.push(format!(
                "This extrapolates from {what} of {} tokens to {}. To be sure, run `bench` with `--{flag}-tokens {asked}`.",
                with_commas(found, 0),
                with_commas(asked, 0)
            ));
        }
    }
    let measured_length = measured.input_tokens.zip(measured.output_tokens).map(|(input, output)| input + output);
    if inputs.kv_tokens.is_none() && measured_length.is_some_and(|length| input + output > 1.25 * length) {
        let caution =
            "The size of the KV memory is unknown, and longer requests may not fit in every slot. Give `kv_tokens`.";
        cautions.push(caution.to_owned());
    }
    if let Some(found) = measured.slots.filter(|found| slots(inputs) > *found as f64) {
        cautions.push(format!("This extrapolates from {found} requests running at once to {}.", slots(inputs)));
    } else if measured.saturated == Some(false) {
        let caution =
            "The trial never filled the engine, so fewer replicas may do. Run `bench` with a higher `--concurrency`.";
        cautions.push(caution.to_owned());
    }
    let peak_rate = inputs.peak_rate.or(inputs.arrival_rate).map_or(0.0, |it| it.0);
    if let Some(found) = measured.arrival_rate.filter(|found| peak_rate > MAX_INTERPOLATION * found) {
        cautions.push(format!(
            "This extrapolates from rates that were measured at {found} requests/s. Fuller engines are slower."
        ));
    }
    cautions
}
