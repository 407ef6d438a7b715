//! The latency of one request without queueing, broken down into phases.

use super::{
    inputs::{PlanInputs, WorkMode},
    replica::TokenRates,
    values::PerSecond,
};
use crate::{
    planner::bottleneck::LatencyCause,
    policy::units::Fraction,
    stats::{mean, millis, printable},
};

const MAX_STAGES: usize = 1000;
/// Latency samples are reduced to at most this many evenly spaced quantiles.
const MAX_DISTRIBUTION_POINTS: usize = 200;

/// One part of a request's latency.
pub struct PlanPhase {
    pub name: String,
    pub cause: LatencyCause,
    pub ms: f64,
}

impl PlanPhase {
    pub fn new(cause: LatencyCause, ms: f64) -> Self {
        Self { name: cause.name().to_owned(), cause, ms }
    }

    fn holds_a_slot(&self) -> bool {
        matches!(self.cause, LatencyCause::Compute | LatencyCause::Prefill | LatencyCause::Decode | LatencyCause::Stage)
    }
}

/// The phases of one request, and the distribution of its service time: the time for which it holds a slot.
pub struct RequestWork {
    pub phases: Vec<PlanPhase>,
    /// The number of prompt tokens, and the prefill rate in tokens per second.
    pub input: (f64, Option<f64>),
    /// The number of output tokens, and the decode rate in tokens per second.
    pub output: (f64, Option<f64>),
    /// The service time's distribution, as equally likely values in milliseconds.
    pub service_times: Vec<f64>,
    /// The service time's squared coefficient of variation. Without samples it is 1, as for an exponential
    /// distribution.
    pub squared_cv: f64,
}

impl RequestWork {
    /// Computes the phases. `roofline` supplies any token rate that the inputs leave out.
    pub fn of(inputs: &PlanInputs, roofline: Option<TokenRates>) -> Result<Self, String> {
        reject_unused(inputs)?;
        let (mode, items) = (inputs.mode.unwrap_or_default(), inputs.items.map_or(1.0, |it| it.0));
        let rate = |given: Option<PerSecond>| given.map(|rate| rate.0);
        let repeats = if matches!(mode, WorkMode::Embedding | WorkMode::Batch) { items } else { 1.0 };
        let [input, output] = [inputs.input_tokens, inputs.output_tokens].map(|it| repeats * it.map_or(0.0, |it| it.0));
        let input = (input, rate(inputs.prefill_rate).or(roofline.map(|rates| rates.prefill)));
        let output = (
            output * (1.0 - fraction_or_zero(inputs.early_stop)),
            rate(inputs.decode_rate).or(roofline.map(|rates| rates.decode)),
        );

        let waits = [
            (LatencyCause::Network, inputs.network),
            (LatencyCause::Tokenize, inputs.tokenize),
            (LatencyCause::Batching, inputs.batch_wait),
        ];
        let mut phases =
            Vec::from(waits.map(|(cause, wait)| PlanPhase::new(cause, wait.map_or(0.0, |wait| millis(wait.0)))));
        let bytes = items * inputs.item_size.map_or(0.0, |size| size.0 as f64);
        phases.push(PlanPhase::new(
            LatencyCause::Transfer,
            duration_ms("bandwidth", bytes, inputs.bandwidth.map(|it| it.0))?,
        ));
        if inputs.item_rate.is_some() {
            phases
                .push(PlanPhase::new(LatencyCause::Compute, duration_ms("item_rate", items, rate(inputs.item_rate))?));
        }
        for stage in &inputs.stages {
            let steps = stage.steps()?.into_iter();
            phases.extend(steps.map(|(name, time)| PlanPhase {
                name: printable(&name),
                cause: LatencyCause::Stage,
                ms: millis(time),
            }));
        }
        if phases.len() > MAX_STAGES {
            return Err(format!("stages: there may be at most {MAX_STAGES}"));
        }
        phases.push(PlanPhase::new(
            LatencyCause::Prefill,
            duration_ms("prefill_rate", input.0 * (1.0 - fraction_or_zero(inputs.cached)), input.1)?,
        ));
        phases.push(PlanPhase::new(
            LatencyCause::Decode,
            duration_ms("decode_rate", output.0, output.1)? * decode_factor(inputs)?,
        ));

        let mut work = Self { phases, input, output, service_times: Vec::new(), squared_cv: 1.0 };
        work.calibrate(inputs.samples.iter().flat_map(|samples| &samples.0).copied().collect());
        if work.service_ms() > 0.0 {
            return Ok(work);
        }
        Err(match mode {
            WorkMode::Language => {
                "input_tokens: there is no work to estimate; give `input_tokens` and `output_tokens`, or `samples`"
            }
            WorkMode::Pipeline => "stages: a pipeline needs at least one stage, as in `search=40ms, answer=2s`",
            _ => "item_rate: this mode needs `item_rate`, token counts or `samples`",
        }
        .to_owned())
    }

    /// Scales the service time to the samples' mean, and takes its distribution from them.
    fn calibrate(&mut self, mut samples: Vec<f64>) {
        let estimate = self.service_ms();
        let Some(measured) = mean(samples.iter().copied()) else { return self.service_times = vec![estimate] };
        if estimate > 0.0 {
            self.phases
                .iter_mut()
                .filter(|phase| phase.holds_a_slot())
                .for_each(|phase| phase.ms *= measured / estimate);
            for rate in [&mut self.input.1, &mut self.output.1].into_iter().flatten() {
                *rate *= estimate / measured;
            }
        } else {
            self.phases.push(PlanPhase::new(LatencyCause::Compute, measured));
        }
        if samples.len() > 1 {
            self.squared_cv = mean(samples.iter().map(|time| (time / measured - 1.0).powi(2))).unwrap_or(1.0);
        }
        samples.sort_by(f64::total_cmp);
        let points = samples.len().min(MAX_DISTRIBUTION_POINTS);
        self.service_times = (0..points).map(|point| samples[(2 * point + 1) * samples.len() / (2 * points)]).collect();
    }

    /// The mean time for which a request holds a slot.
    pub fn service_ms(&self) -> f64 {
        self.sum(PlanPhase::holds_a_slot)
    }

    /// The total milliseconds of the phases that match a predicate.
    pub fn sum(&self, predicate: impl Fn(&PlanPhase) -> bool) -> f64 {
        self.phases.iter().filter(|phase| predicate(phase)).fold(0.0, |sum, phase| sum + phase.ms)
    }
}

fn fraction_or_zero(given: Option<Fraction>) -> f64 {
    given.map_or(0.0, |fraction| fraction.0)
}

/// `amount / per_second` in milliseconds. `name` is the input that gives the rate, for error messages.
fn duration_ms(name: &str, amount: f64, per_second: Option<f64>) -> Result<f64, String> {
    match per_second {
        Some(rate) if rate > 0.0 => Ok(1e3 * amount / rate),
        Some(_) => Err(format!("{name}: must be above 0")),
        None if amount == 0.0 => Ok(0.0),
        None if name == "bandwidth" => Err("bandwidth: is needed with `item_size`".to_owned()),
        None => Err(format!("{name}: is needed, unless `model` and `hardware` are given to estimate it from")),
    }
}

/// The multiplier on decode time from beam search, structured output and speculative decoding.
fn decode_factor(inputs: &PlanInputs) -> Result<f64, String> {
    let drafted = f64::from(inputs.draft_length.map_or(0, |it| it.0));
    let accepted = match (inputs.draft_length, inputs.acceptance) {
        (Some(_), None) if drafted > 0.0 => return Err("acceptance: is needed with `draft_length`".to_owned()),
        (None, Some(_)) => return Err("draft_length: is needed with `acceptance`".to_owned()),
        (_, accepted) => fraction_or_zero(accepted),
    };
    // A step yields the draft tokens before the first rejected one, plus one: `(1 - a^(k+1)) / (1 - a)` on average, for
    // acceptance `a` and draft length `k`.
    let per_step = if accepted < 1.0 { (1.0 - accepted.powf(drafted + 1.0)) / (1.0 - accepted) } else { drafted + 1.0 };
    let beams = 1.0 + f64::from(inputs.beams.map_or(0, |it| it.0 - 1)) * inputs.beam_cost.map_or(1.0, |it| it.0);
    Ok(beams * (1.0 + fraction_or_zero(inputs.structured_cost)) * (1.0 + drafted * fraction_or_zero(inputs.draft_cost))
        / per_step)
}

/// Rejects inputs that would have no effect, since ignoring one would make a wrong estimate look right.
fn reject_unused(inputs: &PlanInputs) -> Result<(), String> {
    let mode = inputs.mode.unwrap_or_default();
    let has_items = !matches!(mode, WorkMode::Language | WorkMode::Pipeline);
    let unused = [
        ("stages", !inputs.stages.is_empty() && mode != WorkMode::Pipeline, "needs `mode` pipeline"),
        ("items", inputs.items.is_some() && !has_items, "needs `mode` vision, speech, embedding or batch"),
        ("item_rate", inputs.item_rate.is_some() && !has_items, "needs `mode` vision, speech, embedding or batch"),
        (
            "output_tokens",
            inputs.output_tokens.is_some_and(|it| it.0 > 0.0) && mode == WorkMode::Embedding,
            "an embedding has no output tokens",
        ),
        (
            "peak_rate",
            inputs.peak_rate.zip(inputs.arrival_rate).is_some_and(|(peak, default)| peak.0 < default.0),
            "cannot be below `arrival_rate`",
        ),
        ("item_size", inputs.item_size.is_none() && inputs.bandwidth.is_some(), "is needed with `bandwidth`"),
        (
            "cold_start",
            inputs.cold_start.is_none() && inputs.cold_start_probability.is_some(),
            "is needed with `cold_start_probability`",
        ),
        (
            "cold_start_probability",
            inputs.cold_start.is_some() && inputs.cold_start_probability.is_none(),
            "is needed with `cold_start`",
        ),
    ];
    unused.into_iter().find(|(_, is_wrong, _)| *is_wrong).map_or(Ok(()), |(name, _, why)| Err(format!("{name}: {why}")))
}
