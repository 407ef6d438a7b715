//! A fleet of simulated engines that is split into prefill engines and decoders.

use std::sync::Arc;

use sluicegate::testing::SimulatedEngine;

use super::*;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Protocol {
    Nixl,
    Sglang,
}

impl Protocol {
    pub const ALL: [Self; 2] = [Self::Nixl, Self::Sglang];

    /// The engine's flags for `role`, which is `prefill` or `decode`.
    pub fn flags(self, role: &str) -> String {
        if self == Self::Nixl { "--kv-transfer nixl".to_owned() } else { format!("--kv-transfer sglang-{role}") }
    }
}

/// Prefill engines `p0`, `p1` and so on, and decoders `d0`, `d1` and so on, behind a pool `p`.
pub struct SplitFleet {
    pub gate: Gate,
    pub prefills: Vec<Arc<SimulatedEngine>>,
    pub decoders: Vec<Arc<SimulatedEngine>>,
}

impl SplitFleet {
    /// Starts an engine with each of these flags. `policy` is given all but the pool's two lists of `backends`.
    pub async fn start(protocol: Protocol, prefills: &[&str], decoders: &[&str], mut policy: Value) -> Self {
        let (net, pool) = (Net::default(), &mut policy["pools"]["p"]);
        net.engine("reference", "--prefill-rate inf --decode-rate inf");
        let start = |role: &str, all_flags: &[&str], section: &mut Value| {
            let names: Vec<_> = (0..all_flags.len()).map(|number| format!("{}{number}", &role[..1])).collect();
            section["backends"] = json!(names);
            let engine =
                |(name, flags): (&String, &&str)| net.engine(name, &format!("{} {flags}", protocol.flags(role)));
            names.iter().zip(all_flags).map(engine).collect()
        };
        let (decoders, prefills) = (start("decode", decoders, pool), start("prefill", prefills, &mut pool["prefill"]));
        Self { gate: net.gate(&policy.to_string()).await, prefills, decoders }
    }

    /// The answer of an engine that does it all.
    pub async fn plain(&self, path: &str, body: &Value) -> Answer {
        self.gate.net().ask("reference", "POST", path).body(body.to_string()).await
    }

    pub async fn prefill_status(&self) -> Value {
        self.gate.status().await["pools"]["p"]["prefill"].take()
    }

    /// The counts that are not zero.
    pub async fn handoffs(&self) -> Value {
        let mut counts = self.prefill_status().await["handoffs"].take();
        counts.as_object_mut().unwrap().retain(|_, count| count != 0);
        counts
    }

    /// No slot is held at the gateway, and no engine is working or waiting for another.
    pub async fn assert_idle(&self) {
        self.gate.assert_idle().await;
        for counts in self.prefills.iter().chain(&self.decoders).map(|engine| engine.counts()) {
            assert_eq!((counts.running, counts.waiting, counts.transfers), (0, 0, 0));
        }
    }
}
