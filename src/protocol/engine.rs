//! What differs between kinds of engine: one [`EngineProfile`] for each.
//!
//! Other code asks a profile and never matches on [`Engine`], so a new kind of engine, or a new fact about one, is added
//! here alone. The free functions apply whatever a backend's engine is: it may be undetected, or be a proxy in front of
//! another kind.

use std::time::Duration;

use http::{HeaderName, StatusCode};

use super::{route::Route, stream_options::UsageRequest};
use crate::policy::{Engine, HandoffProtocol};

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
    /// `None` if it has no data-parallel ranks that a request can choose among.
    pub ranks: Option<RankSource>,
    /// What `prefill.protocol: auto` stands for. `None` if it cannot hand a request over.
    pub handoff: Option<HandoffProtocol>,
    pub continuation: ContinuationProfile,
    pub usage: UsageProfile,
    /// Its health check generates a token. So one that passes shows progress, and costs a prefill.
    pub health_generates: bool,
    /// It sends a chat's or a completion's first event only when prefill is over.
    pub opens_stream_after_prefill: bool,
    /// See [`is_control_header`]. A name that ends in `-` is a prefix.
    control_headers: &'static [&'static str],
}

/// An engine's Prometheus gauges. Their names are given without the engine's prefix.
pub struct MetricsProfile {
    pub running: &'static str,
    pub waiting: &'static str,
    /// The share of the KV cache in use, under each name that it has had.
    pub kv_use: &'static [&'static str],
    pub kv_capacity: Option<CapacityMetric>,
    /// The label that names a series' data-parallel rank.
    pub rank_label: Option<&'static str>,
    /// A counter that rises while the engine is generating.
    pub progress: &'static str,
    /// A gauge, with a label, that is 0 while the engine is asleep or paused and its health check still passes.
    pub awake: Option<(&'static str, &'static str)>,
    pub adapters: Option<AdapterMetric>,
    pub min_scrape_interval: Duration,
}

/// Where an engine reports how many tokens its KV memory holds.
#[derive(Clone, Copy)]
pub enum CapacityMetric {
    /// In the value of a gauge.
    Gauge(&'static str),
    /// In the labels of an info metric, as vLLM does.
    CacheConfig(&'static str),
}

/// Where an engine reports how many data-parallel ranks it has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RankSource {
    /// Each has its own series in the metrics.
    Metrics,
    /// In its [`ServerInfo`](super::server_info::ServerInfo). The metrics lack the ranks that run on other hosts.
    ServerInfo,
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
    pub final_assistant_message: FinalAssistantMessage,
    pub tokenizer: Option<TokenizerApi>,
    /// A limit of its own, which overrides the API's.
    pub own_limit_member: Option<&'static str>,
}

/// What an engine does with a chat that ends in an assistant's message, and does not set `continue_final_message`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FinalAssistantMessage {
    /// It closes that turn, and begins another.
    Closed,
    Continued,
    /// It takes the message for the user's.
    BecomesUsers,
}

/// The form of an engine's `POST /tokenize`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TokenizerApi {
    /// It takes `prompt` or `messages`.
    Vllm,
    /// It takes `content`.
    LlamaCpp,
}

impl TokenizerApi {
    /// Whether it takes `messages`, so that the chat template can be checked.
    pub fn applies_chat_template(self) -> bool {
        self == Self::Vllm
    }

    /// Whether its engine streams `text` as one event for each token. llama.cpp joins tokens only to complete a character.
    pub fn streams_token_by_token(self, text: &str) -> bool {
        self == Self::LlamaCpp && text.is_ascii()
    }
}

/// How an engine reports token counts.
pub struct UsageProfile {
    /// The most that it is known to accept in `stream_options`. `None` if that has to be found out.
    pub accepts: Option<UsageRequest>,
    /// Its output count is that of one choice, however many there are.
    pub counts_one_choice: bool,
}

/// What becomes of an engine control in the body of a caller that is not trusted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ControlAction {
    /// It only steers the request, which works without it.
    Remove,
    /// It names a host to connect to, or the id under which to store a response.
    Refuse,
}

const VLLM: EngineProfile = EngineProfile {
    kind: Engine::Vllm,
    provider_name: "vllm",
    identifier: Some("vllm"),
    metrics: Some(MetricsProfile {
        running: "num_requests_running",
        waiting: "num_requests_waiting",
        kv_use: &["kv_cache_usage_perc", "gpu_cache_usage_perc"],
        kv_capacity: Some(CapacityMetric::CacheConfig("cache_config_info")),
        rank_label: Some("engine"),
        progress: "generation_tokens_total",
        awake: Some(("engine_sleep_state", r#"sleep_state="awake""#)),
        adapters: Some(AdapterMetric {
            name: "lora_requests_info",
            labels: &["running_lora_adapters", "waiting_lora_adapters"],
        }),
        min_scrape_interval: Duration::ZERO,
    }),
    slots: None,
    ranks: Some(RankSource::Metrics),
    handoff: Some(HandoffProtocol::Nixl),
    continuation: ContinuationProfile {
        routes: &[Route::Chat, Route::Completions, Route::Responses],
        default_completion_tokens: Some(16),
        final_assistant_message: FinalAssistantMessage::Closed,
        tokenizer: Some(TokenizerApi::Vllm),
        own_limit_member: None,
    },
    usage: UsageProfile { accepts: Some(UsageRequest::Running), counts_one_choice: false },
    health_generates: false,
    opens_stream_after_prefill: true,
    // The last four are those of llm-d's routing sidecar, which may stand in front of it.
    control_headers: &[
        "x-vllm-priority",
        "x-data-parallel-rank",
        "x-prefiller-",
        "x-encoder-",
        "x-decoder-",
        "x-data-parallel-host-port",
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
        kv_capacity: Some(CapacityMetric::Gauge("max_total_num_tokens")),
        rank_label: Some("dp_rank"),
        progress: "realtime_tokens_total",
        awake: None,
        adapters: None,
        min_scrape_interval: Duration::ZERO,
    }),
    slots: None,
    ranks: Some(RankSource::ServerInfo),
    handoff: Some(HandoffProtocol::Sglang),
    continuation: ContinuationProfile {
        routes: &[Route::Chat, Route::Completions],
        default_completion_tokens: Some(16),
        final_assistant_message: FinalAssistantMessage::BecomesUsers,
        tokenizer: Some(TokenizerApi::Vllm),
        own_limit_member: None,
    },
    usage: UsageProfile { accepts: Some(UsageRequest::Running), counts_one_choice: false },
    health_generates: true,
    opens_stream_after_prefill: true,
    // `x-body-compressed` would have it read a body that the gateway could not.
    control_headers: &["x-data-parallel-rank", "x-override-", "x-sgl-supernode-peer", "x-body-compressed"],
};

const LLAMA_CPP: EngineProfile = EngineProfile {
    kind: Engine::LlamaCpp,
    provider_name: "llama.cpp",
    identifier: Some("llamacpp"),
    metrics: Some(MetricsProfile {
        running: "requests_processing",
        waiting: "requests_deferred",
        kv_use: &[],
        kv_capacity: None,
        rank_label: None,
        progress: "n_decode_total",
        awake: None,
        adapters: None,
        // It does not cancel abandoned requests if it is scraped more often than about once a second.
        min_scrape_interval: Duration::from_secs(2),
    }),
    slots: Some(SlotsEndpoint { path: "/props", member: "total_slots" }),
    ranks: None,
    handoff: None,
    continuation: ContinuationProfile {
        routes: &[Route::Chat, Route::Completions, Route::Messages],
        default_completion_tokens: None,
        final_assistant_message: FinalAssistantMessage::Continued,
        tokenizer: Some(TokenizerApi::LlamaCpp),
        own_limit_member: Some("n_predict"),
    },
    usage: UsageProfile { accepts: Some(UsageRequest::Final), counts_one_choice: true },
    health_generates: false,
    opens_stream_after_prefill: false,
    control_headers: &[],
};

/// Any other server with OpenAI's API. Nothing beyond that API is assumed.
const GENERIC_OPENAI: EngineProfile = EngineProfile {
    kind: Engine::OpenAi,
    provider_name: "openai",
    identifier: None,
    metrics: None,
    slots: None,
    ranks: None,
    handoff: None,
    continuation: ContinuationProfile {
        routes: &[],
        default_completion_tokens: Some(16),
        final_assistant_message: FinalAssistantMessage::Closed,
        tokenizer: None,
        own_limit_member: None,
    },
    usage: UsageProfile { accepts: None, counts_one_choice: false },
    health_generates: false,
    opens_stream_after_prefill: false,
    control_headers: &[],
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

/// Whether a header lets a caller jump some engine's queue, pick its data-parallel rank or have it connect to another host.
/// Only a trusted caller's is forwarded.
pub fn is_control_header(name: &HeaderName) -> bool {
    let name = name.as_str();
    let mut controls = EngineProfile::ALL.iter().flat_map(|profile| profile.control_headers);
    name.starts_with("x-")
        && controls.any(|control| name == *control || control.ends_with('-') && name.starts_with(control))
}

/// What to do with a top-level member of a body, if it is some engine's control and the caller is not trusted.
pub fn control_member(route: Route, name: &str) -> Option<ControlAction> {
    match name {
        // A place in the queue, a rank, or llama.cpp's slot.
        "priority" | "routed_dp_rank" | "data_parallel_rank" | "disagg_prefill_dp_rank" | "id_slot" => {
            Some(ControlAction::Remove)
        }
        "kv_transfer_params" | "ec_transfer_params" => Some(ControlAction::Refuse),
        "request_id" if route == Route::Responses => Some(ControlAction::Refuse),
        _ => name.starts_with("bootstrap_").then_some(ControlAction::Refuse),
    }
}

/// Whether an error says that the prompt, or the prompt with its output limit, does not fit in the model's context.
pub fn is_context_overflow(error_body: &[u8]) -> bool {
    const PHRASES: [&str; 7] = [
        "context length",
        "context_length_exceeded",
        "context size",
        "context window",
        "maximum model length",
        "prompt is too long",
        "maximum number of tokens allowed",
    ];
    PHRASES.iter().any(|phrase| memchr::memmem::find(error_body, phrase.as_bytes()).is_some())
}

/// Whether an engine's error says that it has no data-parallel rank of this number.
pub fn is_rank_refusal(error_body: &[u8], rank: u32) -> bool {
    let phrases = [format!("data_parallel_rank {rank} is out of range"), format!("dp_rank={rank} out of range")];
    phrases.iter().any(|phrase| memchr::memmem::find(error_body, phrase.as_bytes()).is_some())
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
            assert_eq!(control_member(route, name) == Some(ControlAction::Refuse), is_control, "{name}");
        }
        for (name, is_control) in [("x-vllm-priority", true), ("x-data-parallel-rank", true), ("accept", false)] {
            assert_eq!(is_control_header(&HeaderName::from_static(name)), is_control, "{name}");
        }
    }
}
