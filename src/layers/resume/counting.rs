//! Counts the tokens in the text that a caller has been sent, so that a continuation has the right limit and usage.
//!
//! One event may hold several tokens. The stream's running count is used if it had one, and otherwise an engine's tokenizer.

use http::header;
use serde_json::Value;
use tokio::time::{Instant, sleep, timeout};

use super::{POLL_INTERVAL, Resume, splice::SentText};
use crate::{
    call::{Call, RoutingHints, backend::Backend},
    protocol::{
        engine::{EngineProfile, TokenizerApi},
        route::Route,
        tokenize,
    },
    upstream::net,
};

/// How many backends are asked in each round.
const MAX_BACKENDS_ASKED: usize = 8;

/// What a backend made of a text.
enum TokenizerReply {
    Count(u64),
    /// It serves no tokenizer, as a gateway does not unless `server.passthrough` lists the route.
    Unsupported,
    /// Its chat template would not go on from the text.
    ClosesTheTurn,
    Unreachable,
}

/// `None` if the text cannot be continued exactly. If no backend is up, it waits for one `until` then.
pub async fn count(
    layer: &Resume,
    call: &Call,
    engine: &EngineProfile,
    sent: &SentText,
    until: Instant,
) -> Option<u64> {
    if let Some(tokens) = sent.answer.tokens {
        return Some(tokens);
    }
    let text = sent.answer.unescaped()?;
    let api = engine.continuation.tokenizer?;
    if api.streams_token_by_token(&text) {
        return Some(sent.events);
    }
    let hints = RoutingHints { continues: Some(call.route), ..(*call.target.hints).clone() };
    loop {
        let backends = layer.pools.get(&call.target.pool_name).ok()?.up_for(&hints);
        for backend in backends.iter().take(MAX_BACKENDS_ASKED) {
            match ask(layer, call, backend, api, &text).await {
                TokenizerReply::Count(tokens) => return Some(tokens),
                TokenizerReply::Unsupported => {
                    // What is left is one token for each event. A response would then have no check at all.
                    return (call.route != Route::Responses).then_some(sent.events);
                }
                TokenizerReply::ClosesTheTurn => return None,
                TokenizerReply::Unreachable => {}
            }
        }
        (Instant::now() + POLL_INTERVAL < until).then(|| sleep(POLL_INTERVAL))?.await;
    }
}

async fn ask(layer: &Resume, call: &Call, backend: &Backend, api: TokenizerApi, text: &str) -> TokenizerReply {
    let model = call.target.model.as_deref();
    let count = async |request: Value| {
        let credential = backend.credential.as_ref().or(call.headers.get(header::AUTHORIZATION));
        let request = net::post(&backend.endpoint, tokenize::PATH, credential, request.to_string().into());
        let response = net::fetch(&*layer.network, &backend.endpoint, backend.tls.as_ref(), request);
        match timeout(call.target.pool.health.timeout.0, response).await {
            Ok(Ok(response)) if !matches!(response.status().as_u16(), 429 | 502..) => {
                tokenize::count(response.body()).ok_or(TokenizerReply::Unsupported)
            }
            _ => Err(TokenizerReply::Unreachable),
        }
    };
    let tokens = match count(tokenize::text_request(api, model, text)).await {
        Ok(tokens) => tokens,
        Err(reply) => return reply,
    };
    if !api.applies_chat_template() || call.route == Route::Completions {
        return TokenizerReply::Count(tokens);
    }
    // Without a running count, the continuation's prompt cannot be checked. So the template is, beforehand.
    let [before, after] = tokenize::template_requests(model, text);
    match (count(before).await, count(after).await) {
        (Ok(before), Ok(after)) if before.saturating_add(tokens) != after => TokenizerReply::ClosesTheTurn,
        (Err(TokenizerReply::Unreachable), _) | (_, Err(TokenizerReply::Unreachable)) => TokenizerReply::Unreachable,
        _ => TokenizerReply::Count(tokens),
    }
}
