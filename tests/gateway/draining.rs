//! Leaving service without losing a request.

use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

fn slow(seconds: u64) -> Script {
    Script::events().send(delta("a")).sleep(secs(seconds)).send(STOP).send(DONE)
}

#[tokio::test(start_paused = true)]
async fn it_goes_unready_accepts_for_a_moment_and_finishes_streams_and_queued_work() {
    let (gate, _mock) = one("concurrency: 1", [slow(8)]).await;
    let (running, queued) = (gate.stream().spawn(), gate.stream().spawn());
    settle().await;
    let began = Instant::now();
    assert_eq!(gate.admin_post("/drain").await.status, 200);
    let drained = gate.admin("/drained").spawn();
    assert_eq!(gate.admin("/readyz").await.status, 503);
    assert_eq!(gate.ask("GET", "/health").await.error(), (503, "draining".into()));
    assert_eq!((gate.admin("/livez").await.status.as_u16(), gate.metric("sluicegate_draining").await), (200, 1.0));

    sleep(secs(1)).await;
    let late = gate.stream().spawn();
    sleep(secs(4)).await;
    let refused = gate.stream().await;
    refused.assert_error(503, "draining", "another");
    assert_eq!((refused.header("x-should-retry"), refused.header("connection")), (Some("true"), Some("close")));
    for stream in [running, queued, late] {
        assert!(stream.await.unwrap().text().ends_with(DONE));
    }
    assert_eq!(drained.await.unwrap().text(), "drained\n");
    assert_eq!(began.elapsed().as_secs(), 24);
    assert_eq!(gate.status().await["stage"], "drained");
}

#[tokio::test(start_paused = true)]
async fn what_is_left_at_the_timeout_ends_with_an_error() {
    let net = Net::default();
    let mock = net.mock("a", [Script::events().forever(secs(1), delta("a"))]);
    let policy = "{server: {drain_timeout: 10s}, pools: {p: {backends: a, concurrency: 3}}, cache: {exact: {}}}";
    let gate = net.gate(policy).await;
    let streams = [
        gate.stream(),
        gate.stream().header("idempotency-key", "k"),
        gate.post(CHAT, &with(cold("hi"), "stream", true)),
    ]
    .map(Ask::spawn);
    settle().await;
    let (queued, began) = (gate.stream().spawn(), Instant::now());
    gate.admin_post("/drain").await;
    for stream in streams {
        assert_eq!(stream.await.unwrap().stream_error(), "draining");
    }
    let queued = queued.await.unwrap();
    assert!(queued.text().contains(r#""code":"draining""#), "{}", queued.text());
    gate.admin("/drained").await;
    assert!((10..=11).contains(&began.elapsed().as_secs()));
    gate.assert_idle().await;
    assert_eq!(mock.working(), 0);
}

#[tokio::test(start_paused = true)]
async fn drained_answers_after_five_seconds_if_no_drain_begins() {
    let ((gate, _mock), began) = (one("", [Script::ok()]).await, Instant::now());
    assert_eq!(gate.admin("/drained").await.status, 200);
    assert_eq!((began.elapsed().as_secs(), gate.admin("/readyz").await.status.as_u16()), (5, 200));
}

#[tokio::test(start_paused = true)]
async fn a_drain_needs_the_token() {
    let (gate, _mock) = under("server: {admin_token: secret}", [Script::ok()]).await;
    assert_eq!(gate.admin_post("/drain").await.status, 401);
    assert_eq!(gate.admin("/drain").await.status, 405);
    assert_eq!(gate.status().await["stage"], "serving");
}

#[tokio::test(start_paused = true)]
async fn a_gateway_in_front_moves_on_and_resumes_what_a_drain_cuts() {
    let net = Net::default();
    let mut sidecars = Vec::new();
    for name in ["a", "b"] {
        net.engine(name, "--decode-rate 10 --seats 100");
        let policy = format!("{{server: {{drain_timeout: 4s}}, pools: {{p: {{backends: {name}, concurrency: 100}}}}}}");
        sidecars.push(net.named_gate(&format!("{name}-sidecar"), &policy).await);
    }
    let pool = "backends: [a-sidecar, b-sidecar], routing: round_robin, concurrency: 100, health: {interval: 1h}";
    let (gate, request) =
        (net.gate(&format!("pools: {{p: {{{pool}}}}}")).await, with(streamed("hi"), "max_tokens", 60));
    let whole = net.ask("b", "POST", CHAT).body(request.to_string()).await.content();
    // More than the retry budget would allow.
    let mut streams: Vec<_> = (0..60).map(|_| gate.post(CHAT, &request).spawn()).collect();
    settle().await;
    sidecars[0].admin_post("/drain").await;
    sleep(ms(3500)).await;
    streams.extend((0..30).map(|_| gate.post(CHAT, &request).spawn()));
    for stream in streams {
        let answer = stream.await.unwrap();
        assert!(answer.content() == whole && answer.text().ends_with(DONE), "{}", answer.text());
    }
}

#[tokio::test]
async fn the_command_returns_when_nothing_is_in_flight_and_only_sigterm_exits() {
    let mock = Mock::new([slow(4)]);
    let policy = format!("{{server: {{admin_token: secret}}, pools: {{p: {{backends: '{}'}}}}}}", mock.listen().await);
    let mut gateway = Process::gateway(&policy);
    let drain = |token: &str| {
        let mut command = sluicegate(&["drain", "--admin", &gateway.admin_address().to_string()]);
        command.env("SLUICEGATE_ADMIN_TOKEN", token);
        tokio::task::spawn_blocking(move || command.output().unwrap())
    };
    let refused = drain("wrong").await.unwrap();
    assert!(!refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("admin_token"));

    let stream = gateway.chat(&streamed("hi")).open().await;
    assert!(drain("secret").await.unwrap().status.success());
    assert_eq!((mock.working(), gateway.admin("/status").await.json()["stage"].take()), (0, "drained".into()));
    assert!(stream.finish().await.text().ends_with(DONE));
    gateway.signal("TERM");
    assert!(gateway.child.wait().unwrap().success());
}

#[tokio::test]
async fn sigterm_lets_a_stream_finish_and_then_flushes_its_spans() {
    let (mock, collector) = (Mock::new([slow(1)]), Mock::new([Script::bare(200)]));
    let (engine, otlp) = (mock.listen().await, collector.listen().await);
    let mut gateway = Process::gateway(&format!(
        "{{pools: {{p: {{backends: '{engine}'}}}}, telemetry: {{otlp_endpoint: '{otlp}'}}}}"
    ));
    let stream = gateway.chat(&streamed("hi")).open().await;
    gateway.signal("TERM");
    eventually(async || gateway.admin("/readyz").await.status == 503).await;
    assert!(gateway.chat(&streamed("later")).await.text().ends_with(DONE));
    assert!(stream.finish().await.text().ends_with(DONE));
    assert!(tokio::task::spawn_blocking(move || gateway.child.wait()).await.unwrap().unwrap().success());
    let spans: Vec<u8> = collector.seen().iter().flat_map(|seen| seen.body.to_vec()).collect();
    assert_eq!(memchr::memmem::find_iter(&spans, "chat m").count(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_kept_connection_is_closed_and_an_answer_that_is_read_slowly_gets_out_whole() {
    let (gate, _mock) = one("", [Script::ok()]).await;
    let mut kept = gate.net().open("gateway").await;
    kept.write_all(b"GET /health HTTP/1.1\r\n\r\n").await.unwrap();
    let mut unread = gate.net().open("gateway").await;
    let body = chat("hi").to_string();
    gate.net()
        .mock("a", [Script::json(200, format!(r#"{{"choices":[],"padding":"{}"}}"#, "x".repeat(PIPE_BYTES * 2)))]);
    unread
        .write_all(format!("POST {CHAT} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .await
        .unwrap();
    settle().await;

    let (began, mut received) = (Instant::now(), String::new());
    gate.admin_post("/drain").await;
    kept.read_to_string(&mut received).await.unwrap();
    assert_eq!(began.elapsed().as_secs(), 3);
    sleep(secs(10)).await;
    assert_eq!(gate.status().await["stage"], "finishing");
    unread.read_to_string(&mut received).await.unwrap();
    assert!(received.ends_with(r#"xx"}"#));
    sleep(secs(1)).await;
    assert_eq!(gate.status().await["stage"], "drained");
}
