//! The capacity planner: an analytical model of latency, memory, cost and replica count. It measures nothing.
//!
//! `calibration` fills in inputs from measurements, `replica` derives token rates from the hardware with a roofline model,
//! `phases` turns rates into one request's service time, `erlang` adds the queueing delay, and `report` combines them into
//! a [`Plan`].

pub mod bottleneck;
mod calibration;
mod erlang;
mod inputs;
pub mod measurements;
mod phases;
mod presets;
mod replica;
mod report;
mod samples;
mod values;

use std::path::Path;

pub use self::{inputs::InputField, report::Plan};
use self::{inputs::PlanInputs, measurements::Measurements, values::without_thousands_separators};
use crate::policy::{
    PolicyError, decode, read_text, yaml,
    yaml::{YamlNode, YamlValue},
};

/// The largest file of inputs, samples or measurements.
pub const MAX_FILE_MIB: usize = 16;

/// Merges planner inputs from several sources. A later value overrides an earlier one, and any overrides a measurement.
#[derive(Default)]
pub struct PlanBuilder {
    given: YamlNode,
    measured: Option<Measurements>,
}

impl PlanBuilder {
    pub fn set(&mut self, name: &str, value: &str) {
        self.given.set(&[name], YamlNode::text(value));
        normalize(&mut self.given);
    }

    /// Uses the measurements for the inputs that are not given.
    pub fn calibrate(&mut self, measured: Measurements) {
        self.measured = Some(measured);
    }

    /// Sets the inputs in a YAML file. Its keys may use hyphens, as the flags do, or underscores.
    pub fn read(&mut self, path: &Path) -> Result<(), String> {
        let text =
            read_text(path, MAX_FILE_MIB).map_err(|problem| format!("cannot read {}: {problem}", path.display()))?;
        let read = yaml::parse(&text).and_then(|mut root| {
            normalize(&mut root);
            decode::<PlanInputs>(&root).map(|_| root)
        });
        let root = read.map_err(|error| PolicyError::new(Some(path), error).to_string())?;
        root.entries().iter().for_each(|entry| self.given.set(&[&entry.key], entry.node.clone()));
        Ok(())
    }

    /// Validates the inputs and computes the plan. An error starts with the offending input's name and a colon.
    pub fn estimate(&self) -> Result<Plan, String> {
        let (inputs, cautions) = calibration::combine(&self.given, self.measured.as_ref())?;
        Plan::of(&inputs, cautions)
    }
}

/// Rewrites keys with underscores, and numbers without thousands separators.
fn normalize(inputs: &mut YamlNode) {
    let YamlValue::Map(entries) = &mut inputs.value else { return };
    for entry in entries {
        entry.key = entry.key.replace('-', "_");
        // In a list of samples, a comma or a space may also separate two numbers.
        if let YamlValue::Text(text) = &mut entry.node.value
            && entry.key != "samples"
            && let Some(plain) = without_thousands_separators(text.trim(), &[',', ' '])
        {
            *text = plain;
        }
    }
}
