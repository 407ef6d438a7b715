//! Large, slow, broken and binary bodies.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

fn of_size(bytes: usize) -> String {
    let overhead = chat("").to_string().len();
    chat(&"x".repeat(bytes - overhead)).to_string()
}

#[tokio::test(start_paused = true)]
async fn a_ten_megabyte_image_passes_on_each_route() {
    let (gate, mock) = one("", [Script::ok()]).await;
    let body = of_size(10_000_000);
    for path in [CHAT, "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages", "/v1/images/edits"] {
        assert_eq!(gate.post(path, &body).await.status, 200, "{path}");
        assert!(mock.last().body == body.as_bytes(), "{path}");
    }
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn the_limit_is_exact_with_and_without_a_content_length() {
    let net = Net::default();
    net.mock("a", [Script::ok()]);
    let gate = net.gate("{server: {max_body: 300kB}, pools: {p: {backends: a}}}").await;
    for send in [std::convert::identity, Ask::chunked] {
        assert_eq!(send(gate.post(CHAT, &of_size(300_000))).await.status, 200);
        send(gate.post(CHAT, &of_size(300_001))).await.assert_error(413, "body_too_large", "server.max_body");
    }
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn all_bodies_together_are_bounded_until_their_replies_begin() {
    let net = Net::default();
    net.mock("a", [Script::events().sleep(secs(1)).send(delta("a")).hang()]);
    // A stream that may be resumed would keep its request.
    let gate = net.gate("{server: {max_buffered: 25kB}, pools: {p: {backends: a, retry: {resume: false}}}}").await;
    let _held = [(); 2].map(|()| gate.post(CHAT, &of_size(10_000)).spawn());
    settle().await;
    assert_eq!(gate.status().await["buffered_bytes"], 20_000);
    for send in [std::convert::identity, Ask::chunked] {
        let refused = send(gate.post(CHAT, &of_size(10_000))).await;
        refused.assert_error(503, "overloaded", "server.max_buffered");
        assert!(refused.header("retry-after").is_some());
    }
    sleep(secs(2)).await;
    assert_eq!(gate.status().await["buffered_bytes"], 0);
}

#[tokio::test(start_paused = true)]
async fn a_bad_body_is_named_and_never_sent() {
    let (gate, mock) = one("", [Script::ok()]).await;
    let deep = format!("{{\"x\":{}}}", "[".repeat(100_000));
    let long = json!({"model": "m".repeat(300)}).to_string();
    for (body, saying) in [
        (&br#"{"model":"m","#[..], "unexpected end at byte 13"),
        (b"", "unexpected end at byte 0"),
        (b"[]", "must be a JSON object"),
        (b"{\"model\":\"\xff\"}", "not UTF-8 at byte 10"),
        (br#"{"model":"a","model":"b"}"#, "`model` appears more than once"),
        (br#"{"stream":false,"stream":true}"#, "`stream` appears more than once"),
        (br#"{"model":7}"#, "`model` must be a string"),
        (br#"{"stream":"yes"}"#, "`stream` must be true or false"),
        (deep.as_bytes(), "nesting more than 128 levels"),
        (long.as_bytes(), "longer than 256 bytes"),
    ] {
        gate.ask("POST", CHAT).body(body.to_vec()).await.assert_error(400, "invalid_request", saying);
    }
    gate.chat().header("content-encoding", "gzip").await.assert_error(400, "invalid_request", "Content-Encoding");
    assert_eq!(mock.calls(), 0);
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_stalls_or_trickles_is_refused() {
    let (gate, _mock) = one("", [Script::ok()]).await;
    for pause in [secs(1), secs(3600)] {
        let (mut reader, mut writer) = tokio::io::split(gate.net().open("gateway").await);
        let started = Instant::now();
        writer.write_all(b"POST /v1/chat/completions HTTP/1.1\r\ncontent-length: 1000\r\n\r\n").await.unwrap();
        tokio::spawn(async move {
            while writer.write_all(b" ").await.is_ok() {
                sleep(pause).await;
            }
        });
        let mut response = String::new();
        reader.read_to_string(&mut response).await.unwrap();
        assert!(response.starts_with("HTTP/1.1 408") && response.contains("upload_timeout"), "{response}");
        assert_eq!(started.elapsed().as_secs(), 10);
        gate.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_connection_that_says_too_little_is_closed() {
    let (gate, _mock) = one("", [Script::ok()]).await;
    for (sent, seconds) in [("POST /v1/chat", 10), ("", 120)] {
        let (mut stream, started) = (gate.net().open("gateway").await, Instant::now());
        stream.write_all(sent.as_bytes()).await.unwrap();
        assert_eq!((stream.read(&mut [0]).await.unwrap(), started.elapsed().as_secs()), (0, seconds));
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_before_the_body_keeps_the_connection() {
    let (gate, _mock) = one("", [Script::ok()]).await;
    let mut stream = gate.net().open("gateway").await;
    for piece in [
        "POST /nowhere HTTP/1.1\r\ncontent-length: 2\r\n\r\n",
        "{}",
        "GET /health HTTP/1.1\r\nconnection: close\r\n\r\n",
    ] {
        stream.write_all(piece.as_bytes()).await.unwrap();
        sleep(secs(8)).await;
    }
    let mut responses = String::new();
    stream.read_to_string(&mut responses).await.unwrap();
    assert!(responses.starts_with("HTTP/1.1 404") && responses.contains("HTTP/1.1 200"), "{responses}");
}

#[tokio::test(start_paused = true)]
async fn multipart_audio_is_routed_by_its_model_and_relayed_untouched() {
    const KIND: &str = "multipart/form-data; boundary=\"b 1\"";
    let form = |model: &str| {
        let part = |name: &str| format!("--b 1\r\nContent-Disposition: form-data; {name}\r\n\r\n").into_bytes();
        let file = [part("name=\"file\"; filename=\"model\""), b"\xff\x00{\r\n\r\n\r\n".to_vec()].concat();
        [
            file,
            part("name=\"model\""),
            format!("{model}\r\n").into(),
            part("name=\"response_format\""),
            b"srt\r\n--b 1--\r\n".into(),
        ]
        .concat()
    };
    let subtitles = "1\r\n00:00:00,000 --> 00:00:01,000\r\nHello\r\n";
    let net = Net::default();
    net.mock("text", [Script::ok()]);
    let audio = net.mock("audio", [Script::bare(200).header("content-type", "text/plain").send(subtitles)]);
    let gate = net
        .gate("{pools: {p: {backends: text}, q: {backends: audio, models: whisper}}, aliases: {ears: whisper}}")
        .await;
    for model in ["whisper", "ears"] {
        let answer = gate.ask("POST", "/v1/audio/translations").header("content-type", KIND).body(form(model)).await;
        assert_eq!((answer.text(), answer.header("content-type")), (subtitles, Some("text/plain")));
        assert_eq!((audio.last().body, audio.last().header("content-type")), (form("whisper").into(), Some(KIND)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_relayed_reply_that_breaks_does_not_look_whole() {
    let (gate, _mock) = one("", [Script::bare(200).send("RIFF").reset()]).await;
    assert!(!gate.post("/v1/audio/speech", &chat("hi")).await.intact);
    assert_eq!(gate.last_record()["outcome"], "backend_failed");
}

#[tokio::test(start_paused = true)]
async fn an_answer_too_large_to_hold_is_relayed() {
    let body = format!("{{\"data\":\"{}\"}}", "x".repeat(33 << 20));
    let (gate, _mock) = one("", [Script::json(200, body.clone())]).await;
    assert!(gate.post("/v1/embeddings", &chat("hi")).await.body == body.as_bytes());
    assert_eq!(gate.last_record()["outcome"], "ok");
}

fn answer_of(bytes: usize) -> Script {
    let choice = json!({"message": {"content": "x".repeat(bytes)}, "finish_reason": "stop"});
    Script::json(200, json!({"choices": [choice], "usage": {"prompt_tokens": 7, "completion_tokens": 3}}).to_string())
}

#[tokio::test(start_paused = true)]
async fn a_large_answer_counts_against_the_buffers_until_it_is_read() {
    let (gate, _mock) = one("", [answer_of(4 << 20)]).await;
    let unread = gate.chat().open().await;
    settle().await;
    assert!(gate.status().await["buffered_bytes"].as_u64() > Some(3 << 20));
    assert_eq!(unread.finish().await.content().len(), 4 << 20);
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn an_answer_for_which_memory_is_short_is_relayed_and_not_cached() {
    let (gate, mock) = under("server: {max_buffered: 1MiB}, cache: {exact: {}}", [answer_of(2 << 20)]).await;
    for _ in 0..2 {
        assert_eq!(gate.post(CHAT, &cold("hi")).await.content().len(), 2 << 20);
    }
    let record = gate.last_record();
    assert_eq!((mock.calls(), &record["outcome"], &record["unread"]), (2, &json!("ok"), &json!(true)));
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn an_answer_that_is_still_being_read_keeps_its_place_among_the_keys() {
    let (gate, mock) = under("idempotency: {max_size: 4MiB}", [answer_of(900 << 10)]).await;
    let keyed = |key: usize| gate.chat().header("idempotency-key", &key.to_string());
    let unread = keyed(0).open().await;
    for key in 1..10 {
        assert_eq!(keyed(key).await.status, 200);
    }
    assert_eq!([keyed(0).await, keyed(1).await].map(|it| it.header("idempotent-replayed").is_some()), [true, false]);
    assert_eq!((unread.finish().await.content().len(), mock.calls()), (900 << 10, 11));
}

#[tokio::test(start_paused = true)]
async fn a_stored_response_that_is_relayed_unread_is_still_its_owners() {
    let stored = json!({"id": "resp_1", "output": [{"text": "é".repeat(1 << 20)}]}).to_string();
    let sections = "server: {max_buffered: 1MiB}, tenants: {a: {api_keys: a}, b: {api_keys: b}}";
    let (gate, _mock) = under(sections, [Script::json(200, stored)]).await;
    assert_eq!(gate.post("/v1/responses", &json!({"model": "m", "input": "hi"})).key("a").await.status, 200);
    assert_eq!(gate.ask("GET", "/v1/responses/resp_1").key("a").await.status, 200);
    assert_eq!(gate.ask("GET", "/v1/responses/resp_1").key("b").await.status, 404);
}

#[tokio::test(start_paused = true)]
async fn a_large_event_counts_against_the_buffers_until_it_is_read() {
    let script = Script::events().send(": soon\n\n").send(delta(&"x".repeat(3 << 20))).send(STOP).send(DONE);
    let (gate, _mock) = under("server: {max_buffered: 4MiB}", [script]).await;
    let unread = gate.stream().open().await;
    settle().await;
    assert!(gate.status().await["buffered_bytes"].as_u64() > Some(3 << 20));
    gate.stream().await.assert_error(503, "overloaded", "no room for an event");

    assert_eq!(unread.finish().await.content().len(), 3 << 20);
    assert_eq!(gate.stream().await.content().len(), 3 << 20);
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn an_event_that_could_never_fit_is_not_tried_again() {
    let (gate, mock) =
        under("server: {max_buffered: 1MiB}", [Script::events().send(delta(&"x".repeat(2 << 20)))]).await;
    gate.stream().await.assert_error(502, "backend_failed", "larger than `server.max_buffered`");
    assert_eq!(mock.calls(), 1);
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_large_event_counts_in_a_resumed_stream_too() {
    let rest = Script::events().send(delta(&"x".repeat(3 << 20))).send(STOP).send(DONE);
    let (gate, _mock) = one("engine: vllm", [Script::events().send(delta("a")).reset(), rest]).await;
    let unread = gate.stream().open().await;
    sleep(secs(2)).await;
    assert!(gate.status().await["buffered_bytes"].as_u64() > Some(3 << 20));
    assert_eq!(unread.finish().await.content().len(), 1 + (3 << 20));
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_relayed_reply_that_breaks_at_once_still_has_its_head() {
    let net = Net::default();
    net.host("a", |mut stream| async move {
        let mut request = [0; 4096];
        let read = stream.read(&mut request).await.unwrap();
        let length = if request[..read].starts_with(b"POST") { 9 } else { 4 };
        stream.write_all(format!("HTTP/1.1 200 OK\r\ncontent-length: {length}\r\n\r\nRIFF").as_bytes()).await.unwrap();
    });
    let gate = net.gate("{pools: {p: {backends: a}}}").await;
    let cut = gate.post("/v1/audio/speech", &chat("hi")).await;
    assert_eq!((cut.status.as_u16(), cut.text(), cut.intact), (200, "RIFF", false));
}
