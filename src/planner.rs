//! The capacity planner: an analytical model of latency, memory, cost and replica count. It measures nothing.
//!
//! `replica` derives token rates from the hardware with a roofline model, `phases` turns rates into one request's
//! service time, `erlang` adds the queueing delay, and `report` combines them into a [`Plan`].

pub mod bottleneck;
mod erlang;
mod inputs;
pub mod measurements;
mod phases;
mod presets;
mod replica;
mod report;
mod values;

use std::path::Path;

pub use self::{inputs::InputField, report::Plan};
use self::{inputs::PlanInputs, measurements::Measurements};
use crate::{
    policy::{PolicyError, decode, read_text, yaml, yaml::YamlNode},
    stats::output,
};

/// Merges planner inputs from several sources. A later value overrides an earlier one.
#[derive(Default)]
pub struct PlanBuilder(YamlNode);

impl PlanBuilder {
    pub fn set(&mut self, name: &str, value: &str) {
        self.0.set(&[name], YamlNode::text(value));
    }

    /// Sets each input for which there is a measurement.
    pub fn calibrate(&mut self, measured: &Measurements) {
        let measured = serde_json::json!(measured);
        for (name, value) in measured.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            self.set(name, &output::cell(value));
        }
    }

    /// Sets the inputs in a YAML file. Its keys may use hyphens, as the flags do, or underscores.
    pub fn read(&mut self, path: &Path) -> Result<(), String> {
        let text = read_text(path, 16).map_err(|problem| format!("cannot read {}: {problem}", path.display()))?;
        let read = yaml::parse(&text).and_then(|mut root| {
            if let yaml::YamlValue::Map(entries) = &mut root.value {
                for entry in entries {
                    entry.key = entry.key.replace('-', "_");
                }
            }
            decode::<PlanInputs>(&root).map(|_| root)
        });
        let root = read.map_err(|error| PolicyError::new(Some(path), error).to_string())?;
        root.entries().iter().for_each(|entry| self.0.set(&[&entry.key], entry.node.clone()));
        Ok(())
    }

    /// Validates the inputs and computes the plan. An error starts with the offending input's name and a colon.
    pub fn estimate(&self) -> Result<Plan, String> {
        Plan::of(&decode::<PlanInputs>(&self.0).map_err(|error| error.to_string())?)
    }
}
