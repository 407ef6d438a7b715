//! Light synthetic traffic, so that the demo's live page has something to show.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Uri, header};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    policy::Endpoint,
    protocol::headers,
    upstream::{net, net::Tcp},
};

const TURNS_PER_CONVERSATION: usize = 6;

/// A kind of simulated user.
#[derive(Debug, Clone, Copy)]
pub enum DemoUser {
    /// Holds short multi-turn conversations, which hit the prefix cache.
    Chat,
    /// Repeats a few questions at temperature 0, which hit the response cache.
    Help,
    /// Sends long documents.
    Reports,
    /// Holds conversations with a long context, of which only a few fit in its engine's KV memory.
    Agent,
}

impl DemoUser {
    pub fn tenant(self) -> &'static str {
        match self {
            Self::Chat => "support",
            Self::Help => "helpdesk",
            Self::Reports => "reports",
            Self::Agent => "coding-agents",
        }
    }

    /// Sends requests forever, with a random pause before each.
    pub async fn run(self, gateway: Endpoint, model: &str) {
        let instructions =
            "You are the assistant of a canal company. Answer questions about locks, weirs and water levels. "
                .repeat(20);
        let message = |role: &str, content: String| json!({"role": role, "content": content});
        loop {
            let (lock, mut messages) = (fastrand::u32(1..10_000), vec![message("system", instructions.clone())]);
            for turn in 1..=TURNS_PER_CONVERSATION {
                sleep(Duration::from_millis(fastrand::u64(200..1500))).await;
                let (question, tokens) = match self {
                    Self::Chat => {
                        (format!("What is the water level at lock {lock} on day {turn}?"), fastrand::u32(20..120))
                    }
                    Self::Help => (format!("When is lock {} open?", lock % 7 + fastrand::u32(..7)), 30),
                    Self::Reports => {
                        (format!("Sum up day {turn} at lock {lock}. ").repeat(fastrand::usize(200..700)), 60)
                    }
                    Self::Agent => {
                        let lines = if turn == 1 { fastrand::usize(1000..1400) } else { 30 };
                        (format!("open_gate(lock={lock}, step={turn}); // ok\n").repeat(lines), 40)
                    }
                };
                messages.truncate(if matches!(self, Self::Chat | Self::Agent) { usize::MAX } else { 1 });
                messages.push(message("user", question));
                let temperature = u8::from(!matches!(self, Self::Help));
                let body = json!({"model": model, "messages": messages, "stream": true, "max_tokens": tokens, "temperature": temperature});
                drop(net::fetch(&Tcp, &gateway, None, request(&body, self.tenant())).await);
                messages.push(message("assistant", "The level is normal.".to_owned()));
            }
        }
    }
}

fn request(body: &Value, tenant: &'static str) -> Request<Bytes> {
    let mut request = Request::new(Bytes::from(body.to_string()));
    (*request.method_mut(), *request.uri_mut()) = (Method::POST, Uri::from_static("/v1/chat/completions"));
    request.headers_mut().insert(header::CONTENT_TYPE, headers::JSON);
    request.headers_mut().insert(headers::TENANT, HeaderValue::from_static(tenant));
    request
}
