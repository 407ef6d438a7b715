//! One replica of a model on its GPUs: its memory use, and its token rates under a roofline model.

use serde::Serialize;

use super::{inputs::PlanInputs, presets::bytes_per_value};
use crate::stats::round_significant;

/// The memory use of one replica, in units of 10⁹ bytes.
#[derive(Debug, Serialize)]
pub struct MemoryEstimate {
    pub weights_gb: f64,
    /// The peak, with every slot at its last token. `None` if the layers or KV heads are unknown.
    pub kv_cache_gb: Option<f64>,
    pub activations_gb: f64,
    pub overhead_gb: f64,
    pub total_gb: f64,
    pub available_gb: Option<f64>,
    pub fits: Option<bool>,
    /// The largest number of slots that would fit.
    #[serde(rename = "most_slots")]
    pub max_slots: Option<f64>,
}

/// One request's prefill and decode rates, in tokens per second.
#[derive(Clone, Copy)]
pub struct TokenRates {
    pub prefill: f64,
    pub decode: f64,
}

/// The model and the GPUs of one replica.
pub struct Replica<'a> {
    inputs: &'a PlanInputs,
    parameters: f64,
    /// The parameters that are active for each token.
    active: f64,
    /// KV cache bytes per token: `2 * layers * KV heads * head size * bytes per value`.
    kv_bytes: Option<f64>,
}

impl<'a> Replica<'a> {
    /// Returns `None` if the inputs describe no model.
    pub fn of(inputs: &'a PlanInputs) -> Result<Option<Self>, String> {
        let preset = |at: usize| inputs.model.map(|model| model.shape()[at]);
        let Some(parameters) = inputs.parameters.map(|it| it.0).or(preset(0)) else { return Ok(None) };
        let active = inputs.active_parameters.map(|it| it.0).or(preset(1).filter(|_| inputs.parameters.is_none()));
        let needing_units = [
            ("parameters", Some(parameters), "70B"),
            ("active_parameters", active, "3B"),
            ("memory", inputs.memory.map(|it| it.0 as f64), "80GB"),
            ("activations", inputs.activations.map(|it| it.0 as f64), "2GB"),
            ("memory_overhead", inputs.memory_overhead.map(|it| it.0 as f64), "2GB"),
        ];
        if let Some((name, _, example)) =
            needing_units.into_iter().find(|(_, given, _)| given.is_some_and(|it| it < 1e4))
        {
            return Err(format!("{name}: is implausibly small; add a unit, as in `{example}`"));
        }
        if active > Some(parameters) {
            return Err("active_parameters: cannot be more than `parameters`".to_owned());
        }
        let (layers, heads) =
            (inputs.layers.map(|it| it.0.into()).or(preset(2)), inputs.kv_heads.map(|it| it.0.into()).or(preset(3)));
        let head = f64::from(inputs.head_size.map_or(128, |it| it.0)) * bytes_per_value(inputs.kv_precision);
        let kv_bytes = layers.zip(heads).map(|(layers, heads)| 2.0 * layers * heads * head);
        Ok(Some(Self { inputs, parameters, active: active.unwrap_or(parameters), kv_bytes }))
    }

    /// Estimates the token rates with every slot busy. Returns `None` if the inputs describe no GPU.
    ///
    /// Prefill is compute-bound, at `FLOPS / (2 * active parameters)` tokens per second. A decode step takes the longer
    /// of its compute time, and the time to read the active weights and every slot's KV cache.
    pub fn roofline(&self) -> Result<Option<TokenRates>, String> {
        let inputs = self.inputs;
        let (bandwidth, tflops) =
            (self.all_gpus(inputs.memory_bandwidth.map(|it| it.0), 1), self.all_gpus(inputs.tflops.map(|it| it.0), 2));
        let Some((bandwidth, tflops)) = bandwidth.zip(tflops) else { return Ok(None) };
        let efficiency = |name, share: Option<f64>, default| {
            Some(share.unwrap_or(default)).filter(|share| *share > 1e-6).ok_or(format!("{name}: must be above 0"))
        };
        let prefill = 1e12 * tflops * efficiency("compute_efficiency", inputs.compute_efficiency.map(|it| it.0), 0.5)?
            / (2.0 * self.active);
        let bandwidth =
            bandwidth * efficiency("bandwidth_efficiency", inputs.bandwidth_efficiency.map(|it| it.0), 0.7)?;
        let weights = self.parameters.min(self.active * self.slots()) * bytes_per_value(inputs.precision);
        let read = weights + self.slots() * self.kv_bytes_per_slot(0.5).unwrap_or(0.0);
        let [input, output] = [inputs.input_tokens, inputs.output_tokens].map(|it| it.map_or(0.0, |it| it.0));
        // The slots share the GPU, so each request's decoding stalls while the other slots' prompts are prefilled.
        let stalls = (self.slots() - 1.0) * input * (1.0 - inputs.cached.map_or(0.0, |it| it.0)) / prefill;
        let step = (read / bandwidth).max(self.slots() / prefill);
        Ok(Some(if output > 0.0 {
            TokenRates { prefill, decode: 1.0 / (step + stalls / output) }
        } else {
            TokenRates { prefill: prefill / self.slots(), decode: 1.0 / step }
        }))
    }

    pub fn memory(&self) -> MemoryEstimate {
        let (inputs, slot) = (self.inputs, self.kv_bytes_per_slot(1.0));
        let [activations, overhead] =
            [inputs.activations, inputs.memory_overhead].map(|size| size.map_or(0.0, |it| it.0 as f64));
        let (weights, kv_bytes) =
            (self.parameters * bytes_per_value(inputs.precision), slot.map(|slot| slot * self.slots()));
        let (fixed, available) =
            (weights + activations + overhead, self.all_gpus(inputs.memory.map(|it| it.0 as f64), 0));
        let (total, gb) = (fixed + kv_bytes.unwrap_or(0.0), |bytes: f64| round_significant(bytes / 1e9));
        MemoryEstimate {
            weights_gb: gb(weights),
            kv_cache_gb: kv_bytes.map(gb),
            activations_gb: gb(activations),
            overhead_gb: gb(overhead),
            total_gb: gb(total),
            available_gb: available.map(gb),
            fits: available.map(|available| total <= available),
            max_slots: available
                .zip(slot.filter(|slot| *slot > 0.0))
                .map(|(all, slot)| ((all - fixed) / slot).floor().max(0.0)),
        }
    }

    /// One slot's KV cache size, once the fraction `progress` of its output is generated. Beams share the prompt's
    /// cache.
    fn kv_bytes_per_slot(&self, progress: f64) -> Option<f64> {
        let [input, output] = [self.inputs.input_tokens, self.inputs.output_tokens].map(|it| it.map_or(0.0, |it| it.0));
        Some(self.kv_bytes? * (input + output * progress * f64::from(self.inputs.beams.map_or(1, |it| it.0))))
    }

    fn slots(&self) -> f64 {
        self.inputs.slots.map_or(1, |it| it.0).into()
    }

    /// A per-GPU quantity times the number of GPUs. It defaults to the preset's `limits()[limit]`.
    fn all_gpus(&self, given: Option<f64>, limit: usize) -> Option<f64> {
        let each = given.or(self.inputs.hardware.map(|gpu| gpu.limits()[limit]))?;
        Some(each * f64::from(self.inputs.gpus.map_or(1, |it| it.0)))
    }
}
