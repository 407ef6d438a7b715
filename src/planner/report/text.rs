//! A [`Plan`] as text and CSV.

use serde_json::{Value, json};

use super::{Plan, PlanAssumptions};
use crate::stats::{output, output::Render, round_significant, with_commas};

impl Render for Plan {
    fn text(&self) -> String {
        let row = |name: &str, cells: &[f64]| {
            cells.iter().fold(format!("  {name:16}"), |row, ms| format!("{row} {:>11}", with_commas(*ms, 1)))
        };
        let mut lines = vec!["An analytical estimate, not a measurement. Times are in ms.\n".to_owned()];
        lines.extend(self.phases.iter().map(|phase| row(&phase.name, &[phase.ms])));
        if self.stable {
            lines.push(format!("\n  {:16} {:>11} {:>11} {:>11} {:>11}", "", "mean", "p50", "p95", "p99"));
        }
        let means = [("queue", self.queue_ms), ("first token", self.ttft_ms), ("total", self.total_ms)];
        for ((name, mean), percentiles) in means.into_iter().zip(self.percentiles.values()) {
            lines.push(row(name, &[&[mean.unwrap_or(0.0)], &percentiles.values()[..]].concat()));
        }
        lines.push(String::new());
        lines.extend(self.findings().into_iter().map(|(topic, finding)| format!("{topic:11} {finding}")));
        lines.join("\n")
    }

    /// One row, with a column for each value in the JSON.
    fn csv(&self) -> String {
        fn flatten(name: String, value: &Value, columns: &mut (Vec<String>, Vec<String>)) {
            let within = |key: &dyn std::fmt::Display| format!("{name}.{key}").trim_start_matches('.').to_owned();
            match value {
                Value::Object(members) => members.iter().for_each(|(key, value)| flatten(within(key), value, columns)),
                Value::Array(items) => {
                    items.iter().enumerate().for_each(|(at, value)| flatten(within(&at), value, columns));
                }
                _ => columns.extend([(name, output::cell(value))]),
            }
        }
        let mut columns = Default::default();
        flatten(String::new(), &json!(self), &mut columns);
        output::csv(<[_; 2]>::from(columns))
    }
}

impl Plan {
    /// The plan's conclusions as `(topic, sentence)` pairs, for the text report and the live page.
    pub fn findings(&self) -> Vec<(&'static str, String)> {
        let (used, capacity) = (with_commas(100.0 * self.utilization, 1), self.capacity);
        let load = if self.stable {
            format!(
                "{used}% of a capacity of {capacity} requests/s. {:.1}% of requests wait.",
                100.0 * self.wait_probability
            )
        } else {
            format!("Unstable: {used}% of a capacity of {capacity} requests/s, so the queue grows without bound.")
        };
        let PlanAssumptions { arrival_rate, peak_rate, replicas, slots, slot_ms } = self.assumed;
        let assumed = format!(
            "{} requests/s on {replicas} × {slots} slots, each held for {} ms.",
            round_significant(arrival_rate),
            with_commas(slot_ms, 1)
        );
        let mut found =
            vec![("Bottleneck", format!("{}. {}", self.bottleneck, self.advice)), ("Assumed", assumed), ("Load", load)];
        found.splice(..0, self.cautions.iter().map(|caution| ("Caution", caution.clone())));
        if self.memory.as_ref().is_some_and(|memory| memory.fits == Some(false)) {
            let advice = "It does not fit in memory, so none of this holds. Try more `gpus`, a lower `precision` or fewer `slots`.";
            found.insert(0, ("Caution", advice.to_owned()));
        }
        if let Some((prefill, decode)) = self.prefill_rate.zip(self.decode_rate) {
            found.push((
                "Rates",
                format!("Prefill at {} tokens/s, and decode at {}.", with_commas(prefill, 0), with_commas(decode, 1)),
            ));
        }
        if self.stable && self.prefill_utilization > 1.0 && self.decode_ms > 0.0 {
            let caution = "This holds only if every slot gets that prefill rate at once. If it is a whole engine's, prompts alone need";
            found.push(("Caution", format!("{caution} {:.1} times these replicas.", self.prefill_utilization)));
        }
        found.extend(self.slo.iter().map(|(name, target)| {
            let expected = target.expected_ms.map_or("no bound".to_owned(), |ms| with_commas(ms, 1) + " ms");
            let verdict = if target.met { "met" } else { "missed" };
            ("Target", format!("{name} of {} ms is {verdict}, with {expected}.", with_commas(target.limit_ms, 0)))
        }));
        found.push(match self.replicas_needed {
            Some(_) if peak_rate == 0.0 => ("Replicas", "Give an `arrival_rate` to count them.".to_owned()),
            Some(needed) => ("Replicas", format!("{needed} at peak, of which one is spare.")),
            None => {
                ("Replicas", "No number of replicas is enough: a target is missed even without queueing.".to_owned())
            }
        });
        found.extend(self.memory.as_ref().map(|memory| {
            let kv = memory
                .kv_cache_gb
                .map_or("not counted without `layers` and `kv_heads`".to_owned(), |gb| gb.to_string());
            let fit = memory.available_gb.map(|gb| {
                format!(" It {} in {gb} GB.", if memory.fits == Some(true) { "fits" } else { "does not fit" })
            });
            let room = memory.max_slots.map(|slots| format!(" There is room for {} slots.", with_commas(slots, 0)));
            let parts = format!(
                "weights {}, KV cache {kv}, activations {}, overhead {}",
                memory.weights_gb, memory.activations_gb, memory.overhead_gb
            );
            (
                "Memory",
                format!(
                    "{} GB a replica: {parts}.{}{}",
                    memory.total_gb,
                    fit.unwrap_or_default(),
                    room.unwrap_or_default()
                ),
            )
        }));
        found.extend(self.cost.as_ref().map(|cost| {
            let tokens = cost.per_million_tokens.map(|cost| format!(", {cost} for a million tokens"));
            (
                "Cost",
                format!("{} an hour, {} a request{}.", cost.per_hour, cost.per_request, tokens.unwrap_or_default()),
            )
        }));
        found
    }
}
