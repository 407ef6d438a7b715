//! What differs between kinds of engine: one [`EngineProfile`] for each.
//!
//! Other code asks a profile and never matches on [`Engine`], so a new kind of engine, or a new fact about one, is added
//! here alone. The free functions apply whatever a backend's engine is: it may be undetected, or be a proxy in front of
//! another kind.

use std::time::Duration;

use http::{HeaderName, StatusCode};

use super::route::Route;
use crate::policy::Engine;

/// How one kind of engine identifies itself, reports its load, continues an answer and can be steered by a caller.
pub struct EngineProfile {
    pub kind: Engine,
    /// The value of `gen_ai.provider.name` in spans.
    pub provider_name: &'static str,
    /// Its `owned_by` in `GET /v1/models`, which is also the prefix of its metrics' names.
    identifier: Option<&'static str>,
    /// `None` if it has no metrics that we can read, and so is never scraped.
    pub metrics: Option<MetricsProfile>,
    /// `None` if it does not report how many requests it runs at once.
    pub slots: Option<SlotsEndpoint>,
    pub continuation: ContinuationProfile,
    /// See [`is_control_header`].
    control_headers: &'static [&'static str],
    /// See [`is_control_member`].
    control_members: &'static [MemberPattern],
}

/// An engine's Prometheus gauges. Their names are given without the engine's prefix.
pub struct MetricsProfile {
    pub running: &'static str,
    pub waiting: &'static str,
    /// The share of the KV cache in use, under each name that it has had.
    pub kv_use: &'static [&'static str],
    pub adapters: Option<AdapterMetric>,
    pub min_scrape_interval: Duration,
}

/// An info metric that names the LoRA adapters which are on the GPU or being loaded.
pub struct AdapterMetric {
    pub name: &'static str,
    /// The value of each is a comma-separated list of adapters.
    pub labels: &'static [&'static str],
}

/// Where an engine reports how many requests it runs at once: a member of the JSON object at a path.
pub struct SlotsEndpoint {
    pub path: &'static str,
    pub member: &'static str,
}

/// How an engine continues a partial answer, which is how a broken stream is resumed.
pub struct ContinuationProfile {
    /// The routes on which it is known to continue the answer, and not to begin another.
    pub routes: &'static [Route],
    /// The output limit that it gives a completion which has no `max_tokens`. `None` if there is no limit.
    pub default_completion_tokens: Option<u64>,
    /// Whether it treats a final assistant message as a prefill even without `continue_final_message`.
    pub prefills_by_default: bool,
}

/// Selects top-level members of a request body by name.
enum MemberPattern {
    Exact(&'static str),
    StartsWith(&'static str),
    OnRoute(Route, &'static str),
}

const VLLM: EngineProfile = EngineProfile {
    kind: Engine::Vllm,
    provider_name: "vllm",
    identifier: Some("vllm"),
    metrics: Some(MetricsProfile {
        running: "num_requests_running",
        waiting: "num_requests_waiting",
        kv_use: &["kv_cache_usage_perc", "gpu_cache_usage_perc"],
        adapters: Some(AdapterMetric {
            name: "lora_requests_info",
            labels: &["running_lora_adapters", "waiting_lora_adapters"],
        }),
        min_scrape_interval: Duration::ZERO,
    }),
    slots: None,
    continuation: ContinuationProfile {
        routes: &[Route::Chat, Route::Completions],
        default_completion_tokens: Some(16),
        prefills_by_default: false,
    },
    control_headers: &["x-vllm-priority", "x-data-parallel-rank"],
    control_members: &[
        MemberPattern::Exact("kv_transfer_params"),
        MemberPattern::OnRoute(Route::Responses, "request_id"),
    ],
};

const SGLANG: EngineProfile = EngineProfile {
    kind: Engine::Sglang,
    provider_name: "sglang",
    identifier: Some("sglang"),
    metrics: Some(MetricsProfile {
        running: "num_running_reqs",
        waiting: "num_queue_reqs",
        kv_use: &["token_usage"],
        adapters: None,
        min_scrape_interval: Duration::ZERO,
    }),
    slots: None,
    continuation: ContinuationProfile {
        routes: &[Route::Chat, Route::Completions],
        default_completion_tokens: Some(16),
        prefills_by_default: false,
    },
    control_headers: &["x-data-parallel-rank"],
    control_members: &[MemberPattern::StartsWith("bootstrap_")],
};

const LLAMA_CPP: EngineProfile = EngineProfile {
    kind: Engine::LlamaCpp,
    provider_name: "llama.cpp",
    identifier: Some("llamacpp"),
    metrics: Some(MetricsProfile {
        running: "requests_processing",
        waiting: "requests_deferred",
        kv_use: &[],
        adapters: None,
        // It does not cancel abandoned requests if it is scraped more often than about once a second.
        min_scrape_interval: Duration::from_secs(2),
    }),
    slots: Some(SlotsEndpoint { path: "/props", member: "total_slots" }),
    continuation: ContinuationProfile {
        routes: &[Route::Chat, Route::Completions, Route::Messages],
        default_completion_tokens: None,
        prefills_by_default: true,
    },
    control_headers: &[],
    control_members: &[],
};

/// Any other server with OpenAI's API. Nothing beyond that API is assumed.
const GENERIC_OPENAI: EngineProfile = EngineProfile {
    kind: Engine::OpenAi,
    provider_name: "openai",
    identifier: None,
    metrics: None,
    slots: None,
    continuation: ContinuationProfile { routes: &[], default_completion_tokens: Some(16), prefills_by_default: false },
    control_headers: &[],
    control_members: &[],
};

impl EngineProfile {
    pub const ALL: [&Self; 4] = [&VLLM, &SGLANG, &LLAMA_CPP, &GENERIC_OPENAI];

    /// An engine that is not yet detected (`Auto`) gets the generic profile.
    pub fn of(kind: Engine) -> &'static Self {
        Self::ALL.into_iter().find(|profile| profile.kind == kind).unwrap_or(&GENERIC_OPENAI)
    }

    /// Finds the engine that has this `owned_by`, or this prefix on its metrics.
    pub fn by_identifier(identifier: &str) -> Option<&'static Self> {
        Self::ALL.into_iter().find(|profile| profile.identifier == Some(identifier))
    }

    /// Detects an engine from the text of its `/metrics`. Without a known prefix there, it is generic.
    pub fn from_metrics(text: &str) -> &'static Self {
        text.lines().find_map(|line| Self::by_identifier(line.split_once(':')?.0)).unwrap_or(&GENERIC_OPENAI)
    }
}

/// Whether a header lets a caller jump some engine's queue or pick its data-parallel rank. Only a trusted caller's is
/// forwarded.
pub fn is_control_header(name: &HeaderName) -> bool {
    let name = name.as_str();
    EngineProfile::ALL.iter().any(|profile| profile.control_headers.contains(&name))
}

/// Whether a top-level body member makes some engine connect to another host, or store a response under an id of the
/// caller's choosing. Only a trusted caller may send one.
pub fn is_control_member(route: Route, name: &str) -> bool {
    EngineProfile::ALL.iter().flat_map(|profile| profile.control_members).any(|pattern| match *pattern {
        MemberPattern::Exact(exact) => name == exact,
        MemberPattern::StartsWith(start) => name.starts_with(start),
        MemberPattern::OnRoute(only, exact) => route == only && name == exact,
    })
}

/// What an engine's error status means.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EngineErrorClass {
    /// The engine is healthy, but has no capacity.
    Busy,
    /// The engine failed.
    Failed,
    /// The engine rejected the request, and would reject it again.
    Refused,
}

/// Classifies the status of an engine's error reply or error event.
pub fn classify_error(status: StatusCode) -> EngineErrorClass {
    match status.as_u16() {
        429 | 503 | 529 => EngineErrorClass::Busy,
        // TGI reports a failed generation as 424. 501 is left out: llama.cpp sends it for what its model does not support.
        408 | 424 | 500 | 502.. => EngineErrorClass::Failed,
        _ => EngineErrorClass::Refused,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_engine_is_detected_by_the_prefix_of_its_metrics() {
        for (text, kind) in [
            ("# HELP x: y\nvllm:num_requests_running 1", Engine::Vllm),
            ("sglang:token_usage 0", Engine::Sglang),
            ("llamacpp:requests_deferred 0", Engine::LlamaCpp),
            ("process_cpu_seconds_total 1", Engine::OpenAi),
        ] {
            assert_eq!(EngineProfile::from_metrics(text).kind, kind);
            assert_eq!(EngineProfile::of(kind).kind, kind);
        }
        assert_eq!(EngineProfile::of(Engine::Auto).kind, Engine::OpenAi);
    }

    #[test]
    fn every_engines_controls_are_recognised() {
        for (route, name, is_control) in [
            (Route::Chat, "kv_transfer_params", true),
            (Route::Relayed, "bootstrap_host", true),
            (Route::Responses, "request_id", true),
            (Route::Chat, "request_id", false),
            (Route::Chat, "messages", false),
        ] {
            assert_eq!(is_control_member(route, name), is_control, "{name}");
        }
        for (name, is_control) in [("x-vllm-priority", true), ("x-data-parallel-rank", true), ("accept", false)] {
            assert_eq!(is_control_header(&HeaderName::from_static(name)), is_control, "{name}");
        }
    }
}
