//! Named presets for generic models, GPUs and numeric precisions.

use schemars::JsonSchema;
use serde::Deserialize;

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
pub enum ModelPreset {
    #[serde(rename = "1b")]
    Dense1,
    #[serde(rename = "8b")]
    Dense8,
    #[serde(rename = "32b")]
    Dense32,
    #[serde(rename = "70b")]
    Dense70,
    #[serde(rename = "moe-30b")]
    Sparse30,
    #[serde(rename = "moe-235b")]
    Sparse235,
}

impl ModelPreset {
    /// `[parameters, active parameters, layers, KV heads]`.
    pub fn shape(self) -> [f64; 4] {
        match self {
            Self::Dense1 => [1e9, 1e9, 16.0, 4.0],
            Self::Dense8 => [8e9, 8e9, 32.0, 8.0],
            Self::Dense32 => [32e9, 32e9, 64.0, 8.0],
            Self::Dense70 => [70e9, 70e9, 80.0, 8.0],
            Self::Sparse30 => [30e9, 3e9, 48.0, 4.0],
            Self::Sparse235 => [235e9, 22e9, 94.0, 4.0],
        }
    }
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
pub enum GpuPreset {
    #[serde(rename = "24gb")]
    Small,
    #[serde(rename = "48gb")]
    Medium,
    #[serde(rename = "80gb")]
    Large,
    #[serde(rename = "80gb-fast")]
    Fast,
    #[serde(rename = "140gb")]
    Huge,
}

impl GpuPreset {
    /// `[memory in bytes, memory bandwidth in bytes per second, TFLOPS]`.
    pub fn limits(self) -> [f64; 3] {
        match self {
            Self::Small => [24e9, 0.3e12, 120.0],
            Self::Medium => [48e9, 0.85e12, 360.0],
            Self::Large => [80e9, 2e12, 310.0],
            Self::Fast => [80e9, 3.3e12, 990.0],
            Self::Huge => [140e9, 4.8e12, 990.0],
        }
    }
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    Fp32,
    Fp16,
    Bf16,
    Fp8,
    Int8,
    Fp4,
    Int4,
}

/// The size of one weight or KV cache value. The default precision is 16 bits.
pub fn bytes_per_value(precision: Option<Precision>) -> f64 {
    match precision {
        Some(Precision::Fp32) => 4.0,
        Some(Precision::Fp16 | Precision::Bf16) | None => 2.0,
        Some(Precision::Fp8 | Precision::Int8) => 1.0,
        Some(Precision::Fp4 | Precision::Int4) => 0.5,
    }
}
