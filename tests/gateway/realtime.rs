//! The WebSocket at `/v1/realtime`. It is relayed as bytes, so most of these send no frames.

use std::sync::Arc;

use parking_lot::Mutex;
use sluicegate::testing::Io;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

async fn head(stream: &mut Box<dyn Io>) -> String {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(stream.read_u8().await.unwrap().into());
    }
    head
}

/// Before an engine that echoes, with the heads of the handshakes that it has had.
async fn echoing(pool: &str, sections: &str) -> (Gate, Arc<Mutex<Vec<String>>>) {
    let (net, heads) = (Net::default(), Arc::<Mutex<Vec<String>>>::default());
    let seen = heads.clone();
    net.host("a", move |mut stream| {
        let seen = seen.clone();
        async move {
            let head = head(&mut stream).await;
            if !head.contains("upgrade: websocket") {
                return stream.write_all(b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n").await.unwrap();
            }
            seen.lock().push(head);
            let switch = "HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: websocket\r\nsec-websocket-accept: yes\r\n\r\nhello";
            stream.write_all(switch.as_bytes()).await.unwrap();
            let (mut from, mut to) = tokio::io::split(stream);
            drop(tokio::io::copy(&mut from, &mut to).await);
        }
    });
    (net.gate(&format!("{{pools: {{p: {{backends: a, engine: openai, {pool}}}}}, {sections}}}")).await, heads)
}

async fn dial(gate: &Gate, query: &str) -> (Box<dyn Io>, String) {
    let mut stream = gate.net().open("gateway").await;
    let headers = "connection: Upgrade\r\nupgrade: WebSocket\r\nsec-websocket-key: abc\r\nauthorization: Bearer key";
    stream.write_all(format!("GET /v1/realtime{query} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()).await.unwrap();
    let head = head(&mut stream).await;
    (stream, head)
}

#[tokio::test(start_paused = true)]
async fn a_socket_is_relayed_and_holds_one_slot_until_it_closes() {
    let (gate, heads) = echoing("concurrency: 1, queue: {max_wait: 1s}", "aliases: {voice: real}").await;
    let (mut socket, head) = dial(&gate, "?model=voice&intent=talk").await;
    assert!(head.starts_with("HTTP/1.1 101") && head.contains("sec-websocket-accept: yes"), "{head}");
    assert!(
        heads.lock()[0].starts_with("GET /v1/realtime?model=real&intent=talk ") && heads.lock()[0].contains("key: abc")
    );
    assert!(dial(&gate, "").await.1.starts_with("HTTP/1.1 503"));

    sleep(secs(600)).await;
    socket.write_all(b" again").await.unwrap();
    let mut echo = [0; 11];
    socket.read_exact(&mut echo).await.unwrap();
    assert_eq!(&echo, b"hello again");
    drop(socket);
    gate.assert_idle().await;
    assert_eq!((gate.last_record()["status"].take(), gate.last_record()["outcome"].take()), (101.into(), "ok".into()));
}

#[tokio::test(start_paused = true)]
async fn a_socket_is_admitted_as_any_request_is() {
    let (gate, heads) = echoing("", "tenants: {t: {api_keys: key, models: voice, limits: {concurrent: 1}}}").await;
    for (query, status) in [("?model=other", 403), ("", 403), ("?model=voice&model=other", 400)] {
        let head = dial(&gate, query).await.1;
        assert!(head.starts_with(&format!("HTTP/1.1 {status}")), "{query}: {head}");
    }
    let ((_open, first), (_, second)) = (dial(&gate, "?model=voice").await, dial(&gate, "?model=voice").await);
    assert!(first.starts_with("HTTP/1.1 101") && second.starts_with("HTTP/1.1 429"), "{first}{second}");
    assert!(heads.lock().len() == 1 && !heads.lock()[0].contains("Bearer"));
}

#[tokio::test(start_paused = true)]
async fn a_socket_ends_with_its_engine_its_deadline_or_the_drain() {
    for (cause, seconds) in [("engine", 0), ("deadline", 60), ("drain", 10)] {
        let (gate, _) = echoing("timeouts: {total: 1m}", "server: {drain_timeout: 10s}").await;
        let (mut socket, began) = (dial(&gate, "").await.0, Instant::now());
        match cause {
            "engine" => gate.net().kill("a"),
            "drain" => drop(gate.admin_post("/drain").await),
            _ => {}
        }
        socket.read_to_end(&mut Vec::new()).await.unwrap();
        assert_eq!(began.elapsed().as_secs(), seconds, "{cause}");
        gate.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_engine_that_switches_unasked_has_failed() {
    let (gate, _mock) = one("", [Script::bare(101)]).await;
    gate.chat().await.assert_error(502, "backend_failed", "switched protocols");
}

/// A caller's text frame, masked.
fn frame(text: &str, first_byte: u8) -> Vec<u8> {
    let header = [first_byte, 0x80 | u8::try_from(text.len()).unwrap(), 1, 2, 3, 4];
    header
        .into_iter()
        .chain(text.bytes().zip([1, 2, 3, 4].into_iter().cycle()).map(|(byte, mask)| byte ^ mask))
        .collect()
}

#[tokio::test(start_paused = true)]
async fn a_tenants_models_bind_the_messages_too() {
    let allowed = frame(r#"{"type":"session.update","model":"voice"}"#, 0x81);
    let in_two_frames = [frame(r#"{"mo"#, 0x01), frame("", 0x89), frame(r#"del":"other"}"#, 0x80)].concat();
    for refused in
        [frame(r#"{"session":{"model":"other"}}"#, 0x81), in_two_frames, frame(r#"{"a":NaN,"model":"other"}"#, 0x81)]
    {
        let (gate, _) = echoing("", "tenants: {t: {api_keys: key, models: voice}}").await;
        let mut socket = dial(&gate, "?model=voice").await.0;
        socket.write_all(&allowed).await.unwrap();
        settle().await;
        socket.write_all(&refused).await.unwrap();
        let mut echo = Vec::new();
        socket.read_to_end(&mut echo).await.unwrap();
        assert_eq!(echo, [b"hello", &allowed[..], &[0x88, 2, 0x03, 0xf0]].concat());
        gate.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_browsers_key_is_accepted_as_a_subprotocol_and_not_passed_on() {
    let (gate, heads) = echoing("", "tenants: {t: {api_keys: secret}}").await;
    for (key, status) in [("wrong", 401), ("secret", 101)] {
        let mut stream = gate.net().open("gateway").await;
        let headers = format!(
            "connection: Upgrade\r\nupgrade: websocket\r\nsec-websocket-key: abc\r\nsec-websocket-protocol: realtime, openai-insecure-api-key.{key}"
        );
        stream.write_all(format!("GET /v1/realtime HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()).await.unwrap();
        assert!(head(&mut stream).await.starts_with(&format!("HTTP/1.1 {status}")));
    }
    assert!(heads.lock()[0].contains("sec-websocket-protocol: realtime\r\n") && !heads.lock()[0].contains("secret"));
}
