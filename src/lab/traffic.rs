//! A little made-up traffic, so that the demo has something to show.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, Request, Uri, header};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    net::{self, Tcp},
    policy::Endpoint,
    wire::headers,
};

const TURNS: usize = 6;

/// Holds one short conversation after another with the gateway at `gateway`. It never returns.
pub async fn chat_forever(gateway: Endpoint, model: String) {
    let instructions =
        "You are the assistant of a canal company. Answer questions about locks, weirs and water levels. ".repeat(20);
    loop {
        let lock = fastrand::u32(1..10_000);
        let mut messages = vec![json!({"role": "system", "content": instructions})];
        for turn in 1..=TURNS {
            sleep(Duration::from_millis(fastrand::u64(500..3000))).await;
            messages.push(
                json!({"role": "user", "content": format!("What is the water level at lock {lock} on day {turn}?")}),
            );
            let body =
                json!({"model": model, "messages": messages, "stream": true, "max_tokens": fastrand::u32(20..120)});
            let mut request = Request::new(Bytes::from(body.to_string()));
            (*request.method_mut(), *request.uri_mut()) = (Method::POST, Uri::from_static("/v1/chat/completions"));
            request.headers_mut().insert(header::CONTENT_TYPE, headers::JSON);
            if net::fetch(&Tcp, &gateway, None, request).await.is_err() {
                break;
            }
            messages.push(json!({"role": "assistant", "content": "The level is normal."}));
        }
    }
}
