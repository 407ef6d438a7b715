//! Combines the service time, queueing and memory models into a [`Plan`].

mod text;

use indexmap::IndexMap;
use serde::Serialize;

use super::{
    erlang::ErlangQueue,
    inputs::{PlanInputs, WorkMode},
    phases::{PlanPhase, RequestWork},
    replica::{MemoryEstimate, Replica},
};
use crate::{
    planner::bottleneck::LatencyCause,
    policy::units::Time,
    stats::{Percentiles, millis, round_significant, rounded, with_commas},
};

const MAX_TOTAL_SLOTS: f64 = 1e8;

/// The planner's estimate. The serialized field names are those of `plan --format json`.
///
/// If the queue is unstable, the times that include queueing are unbounded, and are `None`.
#[derive(Debug, Serialize)]
pub struct Plan {
    estimated: bool,
    mode: WorkMode,
    prefill_ms: f64,
    decode_ms: f64,
    queue_ms: Option<f64>,
    ttft_ms: Option<f64>,
    total_ms: Option<f64>,
    itl_ms: Option<f64>,
    utilization: f64,
    /// The utilization from prefill alone, if each replica prefilled one prompt at a time.
    #[serde(skip)]
    prefill_utilization: f64,
    wait_probability: f64,
    stable: bool,
    bottleneck: String,
    advice: &'static str,
    /// The load and fleet size that were used, after calibration and defaults.
    assumed: PlanAssumptions,
    prefill_rate: Option<f64>,
    decode_rate: Option<f64>,
    /// The maximum throughput in requests per second, with every slot busy.
    capacity: f64,
    phases: Vec<ReportedPhase>,
    percentiles: IndexMap<&'static str, Percentiles>,
    slo: IndexMap<&'static str, SloVerdict>,
    /// The replicas for the peak rate, including one spare. `None` if no number of replicas meets the targets.
    replicas_needed: Option<u64>,
    memory: Option<MemoryEstimate>,
    cost: Option<CostEstimate>,
    /// Where the estimate extrapolates, or an input does not have the effect that one might expect.
    cautions: Vec<String>,
}

#[derive(Debug, Serialize)]
struct PlanAssumptions {
    arrival_rate: f64,
    peak_rate: f64,
    replicas: u64,
    slots: f64,
    slot_ms: f64,
}

#[derive(Debug, Serialize)]
struct ReportedPhase {
    name: String,
    cause: LatencyCause,
    ms: f64,
}

/// One SLO target, and whether the estimate meets it.
#[derive(Debug, Serialize)]
struct SloVerdict {
    #[serde(rename = "target_ms")]
    limit_ms: f64,
    expected_ms: Option<f64>,
    met: bool,
}

/// The cost at the arrival rate, or at full capacity if that rate is zero or above capacity.
#[derive(Debug, Serialize)]
#[expect(clippy::struct_field_names)]
struct CostEstimate {
    per_hour: f64,
    per_request: f64,
    per_million_tokens: Option<f64>,
}

impl Plan {
    pub(super) fn of(inputs: &PlanInputs, mut cautions: Vec<String>) -> Result<Self, String> {
        let replica = Replica::of(inputs)?;
        let work = RequestWork::of(inputs, replica.as_ref().map(Replica::roofline).transpose()?.flatten())?;
        let (model, replicas) = (QueueingModel { inputs, work: &work }, inputs.replicas.map_or(1, |it| it.0).into());
        let (rate, slots) = (inputs.arrival_rate.map_or(0.0, |it| it.0), model.slots(replicas));
        if slots > MAX_TOTAL_SLOTS {
            return Err("slots: there may be at most 100 million, over all replicas".to_owned());
        }
        let (mut queue, capacity) = (model.queue(replicas, rate), 1e3 * slots / work.service_ms());
        if let Some(measured_ms) = inputs.measured_wait.map(|wait| millis(wait.0)) {
            cautions.extend(disagreement(queue, measured_ms));
            queue = Some(ErlangQueue::with_p95(queue, measured_ms));
        }
        cautions.extend(unused_presets(inputs));
        let peak_rate = inputs.peak_rate.map_or(rate, |it| it.0);
        let cold = model.cold_start().0 * model.cold_start().1;
        let waits = [
            PlanPhase::new(LatencyCause::ColdStart, cold),
            PlanPhase::new(LatencyCause::Queue, queue.map_or(f64::INFINITY, |it| it.mean_ms)),
        ];
        let phases = || waits.iter().chain(&work.phases).filter(|phase| phase.ms > 0.0);
        let slowest = phases().max_by(|a, b| a.ms.total_cmp(&b.ms)).unwrap_or(&waits[1]);
        let after_waits = |ms: f64| queue.map(|queue| round_significant(ms + cold + queue.mean_ms));
        let shown = phases().filter(|phase| phase.ms.is_finite() && round_significant(phase.ms) > 0.0);
        Ok(Self {
            estimated: true,
            mode: inputs.mode.unwrap_or_default(),
            prefill_ms: round_significant(work.sum(|phase| phase.cause == LatencyCause::Prefill)),
            decode_ms: round_significant(model.decode_ms()),
            queue_ms: queue.map(|queue| rounded(round_significant(queue.mean_ms), 6)),
            ttft_ms: after_waits(model.first_token_ms()),
            total_ms: after_waits(work.sum(|_| true)),
            itl_ms: model.itl_ms().map(round_significant),
            utilization: rounded(rate / capacity, 6),
            prefill_utilization: rate * work.sum(|phase| phase.cause == LatencyCause::Prefill) / 1e3 / replicas as f64,
            wait_probability: queue.map_or(1.0, |queue| rounded(queue.probability, 6)),
            stable: queue.is_some(),
            bottleneck: slowest.name.clone(),
            advice: slowest.cause.advice(),
            assumed: PlanAssumptions {
                arrival_rate: rate,
                peak_rate,
                replicas,
                slots: model.slots(1),
                slot_ms: round_significant(work.service_ms()),
            },
            prefill_rate: work.input.1.map(round_significant),
            decode_rate: work.output.1.map(round_significant),
            capacity: round_significant(capacity),
            phases: shown
                .map(|phase| ReportedPhase {
                    name: phase.name.clone(),
                    cause: phase.cause,
                    ms: round_significant(phase.ms),
                })
                .collect(),
            percentiles: queue.map(|queue| model.percentiles(queue)).unwrap_or_default(),
            slo: model.targets(queue),
            replicas_needed: model.replicas_for(peak_rate)?.map(|needed| needed + 1),
            memory: replica.as_ref().map(Replica::memory),
            cost: inputs.price.map(|price| {
                let per_hour = price.0 * replicas as f64 * f64::from(inputs.gpus.map_or(1, |it| it.0));
                let per_request = per_hour / 3600.0 / if rate > 0.0 { rate.min(capacity) } else { capacity };
                let tokens = Some(work.input.0 + work.output.0).filter(|tokens| *tokens > 0.0);
                let per_million_tokens = tokens.map(|tokens| round_significant(1e6 * per_request / tokens));
                CostEstimate {
                    per_hour: rounded(per_hour, 4),
                    per_request: round_significant(per_request),
                    per_million_tokens,
                }
            }),
            cautions,
        })
    }
}

/// Explains a measured p95 wait that is far below the `modelled` one.
fn disagreement(modelled: Option<ErlangQueue>, measured_ms: f64) -> Option<String> {
    let wait = match modelled.map(|queue| queue.percentile(&[0.0], (0.0, 0.0), 0.95)) {
        Some(ms) if ms <= 2.0 * measured_ms + 50.0 => return None,
        Some(ms) => format!("{} ms at p95", with_commas(ms, 0)),
        None => "without bound".to_owned(),
    };
    Some(format!(
        "The wait is the measured one. Requests that arrived independently at this rate would wait {wait}, and the replicas \
         are counted for those. Callers that await each answer slow down as a pool fills, which hides their demand."
    ))
}

/// Says why a model or a GPU has no effect on the times, if it has none.
fn unused_presets(inputs: &PlanInputs) -> Option<String> {
    let has_model = inputs.model.is_some() || inputs.parameters.is_some();
    let has_hardware = inputs.hardware.is_some() || inputs.tflops.is_some() || inputs.memory_bandwidth.is_some();
    let given = match (inputs.prefill_rate, inputs.decode_rate) {
        _ if !has_model && !has_hardware => return None,
        (Some(_), Some(_)) => {
            "`prefill_rate` and `decode_rate` are given, so the model and the hardware change no time"
        }
        (Some(_), None) => "`prefill_rate` is given, so the model and the hardware do not change the prefill time",
        (None, Some(_)) => "`decode_rate` is given, so the model and the hardware do not change the decode time",
        (None, None) => return None,
    };
    Some(format!("{given}. To estimate a rate, leave it out, and give both `model` and `hardware`."))
}

/// Evaluates one kind of request at any replica count and arrival rate.
struct QueueingModel<'a> {
    inputs: &'a PlanInputs,
    work: &'a RequestWork,
}

impl QueueingModel<'_> {
    fn slots(&self, replicas: u64) -> f64 {
        replicas as f64 * f64::from(self.inputs.slots.map_or(1, |it| it.0))
    }

    fn queue(&self, replicas: u64, rate: f64) -> Option<ErlangQueue> {
        let service = self.work.service_ms();
        ErlangQueue::of(self.slots(replicas), rate * service / 1e3, service, self.work.squared_cv)
    }

    /// A cold start's duration in milliseconds, and its probability.
    fn cold_start(&self) -> (f64, f64) {
        (
            self.inputs.cold_start.map_or(0.0, |it| millis(it.0)),
            self.inputs.cold_start_probability.map_or(0.0, |it| it.0),
        )
    }

    fn decode_ms(&self) -> f64 {
        self.work.sum(|phase| phase.cause == LatencyCause::Decode)
    }

    fn first_token_ms(&self) -> f64 {
        self.work.sum(|phase| phase.cause != LatencyCause::Decode)
    }

    fn itl_ms(&self) -> Option<f64> {
        (self.work.output.0 > 0.0).then(|| self.decode_ms() / self.work.output.0)
    }

    fn percentiles(&self, queue: ErlangQueue) -> IndexMap<&'static str, Percentiles> {
        let (service, outside) = (self.work.service_ms(), self.work.sum(|_| true) - self.work.service_ms());
        let of = |share_of_service: f64| {
            let times: Vec<_> = self.work.service_times.iter().map(|time| outside + time * share_of_service).collect();
            Percentiles::by(|share| queue.percentile(&times, self.cold_start(), share))
        };
        let waits = Percentiles::by(|share| rounded(queue.percentile(&[0.0], (0.0, 0.0), share), 6));
        [("queue_ms", waits), ("ttft_ms", of(1.0 - self.decode_ms() / service)), ("total_ms", of(1.0))].into()
    }

    fn targets(&self, queue: Option<ErlangQueue>) -> IndexMap<&'static str, SloVerdict> {
        let percentiles = queue.map(|queue| self.percentiles(queue)).unwrap_or_default();
        let p95 = |name| percentiles.get(name).map(|percentiles| percentiles.p95);
        let all = [
            ("ttft", self.inputs.slo_ttft, p95("ttft_ms")),
            ("itl", self.inputs.slo_itl.filter(|_| self.itl_ms().is_some()), self.itl_ms().map(round_significant)),
            ("total", self.inputs.slo_total, p95("total_ms")),
        ];
        let judged = |(name, target, expected_ms): (_, Option<Time>, Option<f64>)| {
            let limit_ms = millis(target?.0);
            Some((name, SloVerdict { limit_ms, expected_ms, met: expected_ms.is_some_and(|ms| ms <= limit_ms) }))
        };
        all.into_iter().filter_map(judged).collect()
    }

    /// The fewest replicas that meet the targets at `rate`, found by exponential search and then bisection.
    fn replicas_for(&self, rate: f64) -> Result<Option<u64>, String> {
        let default = if self.inputs.slo_ttft.or(self.inputs.slo_total).is_some() { 1.0 } else { 0.8 };
        let max_utilization = Some(self.inputs.max_utilization.map_or(default, |it| it.0))
            .filter(|max_utilization| *max_utilization > 0.0);
        let min_slots =
            rate * self.work.service_ms() / 1e3 / max_utilization.ok_or("max_utilization: must be above 0")?;
        let is_enough = |replicas: u64| {
            let queue = (self.slots(replicas) >= min_slots - 1e-9).then(|| self.queue(replicas, rate)).flatten();
            queue.is_some() && self.targets(queue).values().all(|target| target.met)
        };
        let doubled =
            (0..).map(|power| 1u64 << power).take_while(|replicas| self.slots(*replicas) <= 4.0 * MAX_TOTAL_SLOTS);
        let Some(mut enough) = doubled.into_iter().find(|replicas| is_enough(*replicas)) else { return Ok(None) };
        let mut too_few = enough / 2;
        while enough - too_few > 1 {
            let middle = too_few.midpoint(enough);
            *(if is_enough(middle) { &mut enough } else { &mut too_few }) = middle;
        }
        Ok(Some(enough))
    }
}
