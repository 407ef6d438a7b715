//! Measurements that calibrate the planner, taken by `bench` or by a running gateway.

use serde::{Deserialize, Serialize};

use crate::policy::Slo;

/// Measured values of planner inputs. Each field but the last three has the name of the input that it sets.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Measurements {
    pub input_tokens: Option<f64>,
    pub output_tokens: Option<f64>,
    pub prefill_rate: Option<f64>,
    pub decode_rate: Option<f64>,
    pub arrival_rate: Option<f64>,
    pub replicas: Option<u64>,
    pub slots: Option<u64>,
    pub slo_ttft: Option<String>,
    pub slo_itl: Option<String>,
    pub slo_total: Option<String>,
    pub kv_tokens: Option<u64>,
    pub measured_wait: Option<String>,
    /// The decode rate of a request that runs alone.
    pub single_decode_rate: Option<f64>,
    /// Whether a trial's load was high enough for more of it to bring no more throughput.
    pub saturated: Option<bool>,
    /// The fraction of a trial's requests that failed.
    pub failed_share: Option<f64>,
}

impl Measurements {
    /// Sets only the SLO targets.
    pub fn with_slo(slo: Slo) -> Self {
        let [slo_ttft, slo_itl, slo_total] =
            [slo.ttft, slo.itl, slo.total].map(|time| time.map(|time| time.to_string()));
        Self { slo_ttft, slo_itl, slo_total, ..Self::default() }
    }
}
