//! A model on its GPUs: what memory it takes, and the rates that a roofline allows it.

use serde::Serialize;

use super::{inputs::PlanInputs, presets::bytes_per_value};
use crate::stats::round_significant;

/// Of one replica, in units of 10⁹ bytes.
#[derive(Debug, Serialize)]
pub struct MemoryEstimate {
    pub weights_gb: f64,
    /// With every slot at its last token. `None` if the model's shape is not known.
    pub kv_cache_gb: Option<f64>,
    pub activations_gb: f64,
    pub overhead_gb: f64,
    pub total_gb: f64,
    pub available_gb: Option<f64>,
    pub fits: Option<bool>,
    /// The most for which it would fit.
    #[serde(rename = "most_slots")]
    pub max_slots: Option<f64>,
}

/// Tokens a second.
#[derive(Clone, Copy)]
pub struct TokenRates {
    pub prefill: f64,
    pub decode: f64,
}

/// The model and the GPUs of one replica.
pub struct Replica<'a> {
    inputs: &'a PlanInputs,
    parameters: f64,
    active: f64,
    /// Bytes for each token.
    kv: Option<f64>,
}

impl<'a> Replica<'a> {
    /// `None` if no model is described.
    pub fn of(inputs: &'a PlanInputs) -> Result<Option<Self>, String> {
        let preset = |at: usize| inputs.model.map(|model| model.shape()[at]);
        let Some(parameters) = inputs.parameters.map(|it| it.0).or(preset(0)) else { return Ok(None) };
        let active = inputs.active_parameters.map(|it| it.0).or(preset(1).filter(|_| inputs.parameters.is_none()));
        let bare = [
            ("parameters", Some(parameters), "70B"),
            ("active_parameters", active, "3B"),
            ("memory", inputs.memory.map(|it| it.0 as f64), "80GB"),
            ("activations", inputs.activations.map(|it| it.0 as f64), "2GB"),
            ("memory_overhead", inputs.memory_overhead.map(|it| it.0 as f64), "2GB"),
        ];
        if let Some((name, _, example)) = bare.into_iter().find(|(_, given, _)| given.is_some_and(|it| it < 1e4)) {
            return Err(format!("{name}: is too small to be meant; give it a unit, as in `{example}`"));
        }
        if active > Some(parameters) {
            return Err("active_parameters: cannot be more than `parameters`".to_owned());
        }
        let (layers, heads) =
            (inputs.layers.map(|it| it.0.into()).or(preset(2)), inputs.kv_heads.map(|it| it.0.into()).or(preset(3)));
        let head = f64::from(inputs.head_size.map_or(128, |it| it.0)) * bytes_per_value(inputs.kv_precision);
        let kv = layers.zip(heads).map(|(layers, heads)| 2.0 * layers * heads * head);
        Ok(Some(Self { inputs, parameters, active: active.unwrap_or(parameters), kv }))
    }

    /// Prefill is bound by compute. A step of decoding also reads the weights that it uses, and every slot's KV cache.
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
        // The slots share one GPU, so each answer stands still while the others' prompts are read.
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
        let (weights, kv) = (self.parameters * bytes_per_value(inputs.precision), slot.map(|slot| slot * self.slots()));
        let (fixed, available) =
            (weights + activations + overhead, self.all_gpus(inputs.memory.map(|it| it.0 as f64), 0));
        let (total, gb) = (fixed + kv.unwrap_or(0.0), |bytes: f64| round_significant(bytes / 1e9));
        MemoryEstimate {
            weights_gb: gb(weights),
            kv_cache_gb: kv.map(gb),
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

    /// When this share of the answer is made. Beams share their prompt.
    fn kv_bytes_per_slot(&self, progress: f64) -> Option<f64> {
        let [input, output] = [self.inputs.input_tokens, self.inputs.output_tokens].map(|it| it.map_or(0.0, |it| it.0));
        Some(self.kv? * (input + output * progress * f64::from(self.inputs.beams.map_or(1, |it| it.0))))
    }

    fn slots(&self) -> f64 {
        self.inputs.slots.map_or(1, |it| it.0).into()
    }

    fn all_gpus(&self, given: Option<f64>, limit: usize) -> Option<f64> {
        let each = given.or(self.inputs.hardware.map(|gpu| gpu.limits()[limit]))?;
        Some(each * f64::from(self.inputs.gpus.map_or(1, |it| it.0)))
    }
}
