//! The routes that the gateway serves, and the dialect that each speaks.

use std::borrow::Cow;

use http::Method;
use percent_encoding::percent_decode_str;

pub const REALTIME: &str = "/v1/realtime";

/// What a request asks for, judged by its method and path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Chat,
    Completions,
    Embeddings,
    Responses,
    Messages,
    Models,
    /// Reranking, scoring, classifying, pooling and compacting, of which only the input's size and the usage are read.
    Scoring,
    /// Proxied without parsing the prompt or the reply.
    Relayed,
    /// The Files and Batch APIs, which the gateway serves itself if the policy has `batches`.
    Jobs,
    /// Served only if `server.passthrough` lists it.
    Unknown,
}

/// The API family of a route, which decides the format of its errors and events.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    OpenAi,
    Responses,
    Anthropic,
}

impl Route {
    pub fn of(method: &Method, path: &str) -> Self {
        const RELAYED_PREFIXES: [&str; 3] = ["/v1/audio/", "/v1/images/", "/v1/responses/"];
        match (method, path) {
            (&Method::POST, "/v1/chat/completions") => Self::Chat,
            (&Method::POST, "/v1/completions") => Self::Completions,
            (&Method::POST, "/v1/embeddings") => Self::Embeddings,
            (&Method::POST, "/v1/responses") => Self::Responses,
            (&Method::POST, "/v1/messages") => Self::Messages,
            (
                &Method::POST,
                "/v1/rerank"
                | "/v2/rerank"
                | "/rerank"
                | "/v1/score"
                | "/score"
                | "/v2/embed"
                | "/pooling"
                | "/classify"
                | "/v1/responses/compact",
            ) => Self::Scoring,
            (&Method::POST, "/v1/messages/count_tokens") | (&Method::GET, REALTIME) => Self::Relayed,
            (&Method::GET, _) if path == "/v1/models" || path.starts_with("/v1/models/") => Self::Models,
            _ if RELAYED_PREFIXES.iter().any(|prefix| path.starts_with(prefix)) && is_normalized(path) => Self::Relayed,
            _ => Self::Unknown,
        }
    }

    /// Whether the gateway parses this route's prompts and replies.
    pub fn is_parsed(self) -> bool {
        !matches!(self, Self::Models | Self::Scoring | Self::Relayed | Self::Jobs | Self::Unknown)
    }

    /// Whether this route's requests count against token budgets.
    pub fn is_charged(self) -> bool {
        self.is_parsed() || self == Self::Scoring
    }

    /// Whether the engine generates tokens for this route.
    pub fn generates(self) -> bool {
        matches!(self, Self::Chat | Self::Completions | Self::Responses | Self::Messages)
    }

    /// The operation's name in spans, metrics and logs. Those of the parsed routes are OpenTelemetry's.
    pub fn operation(self) -> &'static str {
        match self {
            Self::Chat | Self::Responses | Self::Messages => "chat",
            Self::Completions => "text_completion",
            Self::Embeddings => "embeddings",
            Self::Models => "models",
            Self::Scoring | Self::Relayed => "relay",
            Self::Jobs => "jobs",
            Self::Unknown => "unknown",
        }
    }
}

impl Dialect {
    pub fn of(path: &str) -> Self {
        if path.starts_with("/v1/messages") {
            Self::Anthropic
        } else if path.starts_with("/v1/responses") {
            Self::Responses
        } else {
            Self::OpenAi
        }
    }
}

pub fn is_files_or_batches(path: &str) -> bool {
    matches!(path.strip_prefix("/v1/").and_then(|rest| rest.split('/').next()), Some("files" | "batches"))
}

/// The id in a path under `/v1/responses/`, as an engine would decode it.
pub fn response_id(path: &str) -> Option<Cow<'_, str>> {
    let id = path.strip_prefix("/v1/responses/")?.split('/').next()?;
    (!matches!(id, "input_tokens" | "compact")).then(|| percent_decode_str(id).decode_utf8_lossy())
}

/// Whether a path has no dot segments, empty segments, backslashes or percent-encoded `.`, `/`, `\` or `%`.
///
/// This prevents path traversal: a backend that decodes or normalises `/v1/audio/../../invocations` would serve a path
/// outside the allowed prefix.
pub fn is_normalized(path: &str) -> bool {
    let is_encoded_separator = |escape: &str| {
        ["2e", "2f", "5c", "25"].iter().any(|code| escape.get(..2).is_some_and(|hex| hex.eq_ignore_ascii_case(code)))
    };
    !path.contains('\\')
        && !path.split('%').skip(1).any(is_encoded_separator)
        && path.split('/').skip(1).all(|segment| !segment.is_empty() && !segment.starts_with('.'))
}
