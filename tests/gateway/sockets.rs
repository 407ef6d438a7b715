//! What in-memory pipes would hide: resets, full socket buffers, threads and signals.

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::support::*;

async fn before(mock: &Mock, server: &str, pool: &str) -> Process {
    Process::gateway(&format!(
        "{{server: {{{server}}}, pools: {{p: {{backends: '{}', {pool}}}}}}}",
        mock.listen().await
    ))
}

async fn send(gateway: &Process, body: &str) -> TcpStream {
    let mut stream = TcpStream::connect(gateway.address).await.unwrap();
    stream
        .write_all(format!("POST {CHAT} HTTP/1.1\r\ncontent-length: {}\r\n\r\n{body}", body.len()).as_bytes())
        .await
        .unwrap();
    stream
}

#[tokio::test]
async fn a_hang_up_closes_the_engines_socket() {
    let mock = Mock::new([Script::ok().after(secs(600)), Script::events().send(delta("a")).hang()]);
    let gateway = before(&mock, "", "").await;
    for request in [chat("hi"), streamed("hi")] {
        let caller = send(&gateway, &request.to_string()).await;
        eventually(async || mock.working() == 1).await;
        drop(caller);
        eventually(async || mock.working() == 0).await;
        gateway.becomes_idle().await;
    }
}

#[tokio::test]
async fn a_stalled_reader_loses_its_slot() {
    let mock = Mock::new([Script::events().forever(ms(1), delta(&"x".repeat(200_000)))]);
    let gateway = before(&mock, "", "timeouts: {idle: 500ms}").await;
    let _stalled = send(&gateway, &streamed("hi").to_string()).await;
    eventually(async || mock.calls() == 1 && mock.working() == 0).await;
    gateway.becomes_idle().await;
}

#[tokio::test]
async fn a_caller_that_uploads_before_it_reads_still_gets_its_413() {
    let gateway = before(&Mock::new([Script::ok()]), "max_body: 1MiB", "").await;
    let mut response = String::new();
    send(&gateway, &" ".repeat(20 << 20)).await.read_to_string(&mut response).await.unwrap();
    assert!(response.starts_with("HTTP/1.1 413") && response.contains("connection: close"), "{response}");
}

#[tokio::test]
async fn a_stale_keep_alive_is_replaced() {
    let mock = Mock::new([Script::ok(), Script::dropped(), Script::ok()]);
    let gateway = before(&mock, "", "retry: {attempts: 1}").await;
    for _ in 0..2 {
        assert_eq!(gateway.chat(&chat("hi")).await.status, 200);
    }
}

#[tokio::test]
async fn killing_an_engine_loses_no_request_that_had_not_begun() {
    let (doomed, survivor) = (Process::engine(&["--fault", "stall"]), Process::engine(&["--decode-rate", "inf"]));
    let backends = format!("['{}', '{}']", doomed.address, survivor.address);
    let gateway = Process::gateway(&format!(
        "{{server: {{workers: 3}}, pools: {{p: {{backends: {backends}, routing: round_robin, concurrency: 100}}}}}}"
    ));
    let callers: Vec<_> = (0..60).map(|_| gateway.chat(&streamed("hi")).spawn()).collect();
    eventually(async || over_tcp(doomed.address, "GET", "/metrics").await.metric("simulated:requests_total") >= 30.0)
        .await;
    drop(doomed);
    for caller in callers {
        let answer = caller.await.unwrap();
        assert!(answer.text().ends_with(DONE), "{}", answer.text());
    }
    gateway.becomes_idle().await;
}

#[tokio::test]
async fn an_access_log_that_nobody_reads_stops_nothing() {
    let gateway = before(&Mock::new([Script::ok()]), "", "").await;
    // Far more than a pipe holds.
    for _ in 0..500 {
        assert_eq!(gateway.chat(&chat("hi")).await.status, 200);
    }
}

#[tokio::test]
async fn a_connection_beyond_the_limit_is_refused_while_all_are_busy() {
    let mock = Mock::new([Script::events().send(delta("a")).hang()]);
    let gateway = before(&mock, "max_connections: 2", "").await;
    let held = [gateway.chat(&streamed("hi")).open().await, gateway.chat(&streamed("hi")).open().await];
    let refused = gateway.chat(&chat("hi")).await;
    refused.assert_error(503, "overloaded", "server.max_connections");
    assert_eq!((refused.header("retry-after"), mock.working()), (Some("1"), 2));
    assert!(gateway.admin("/metrics").await.text().contains("sluicegate_connections_refused_total 1\n"));
    let anthropic = over_tcp(gateway.address, "POST", "/v1/messages").await.json();
    assert_eq!((&anthropic["type"], &anthropic["error"]["type"]), (&json!("error"), &json!("overloaded_error")));

    mock.answer([Script::ok()]);
    drop(held);
    eventually(async || gateway.chat(&chat("hi")).await.status == 200).await;
}

#[tokio::test]
async fn the_connection_that_has_been_idle_longest_makes_way() {
    let gateway = before(&Mock::new([Script::ok()]), "max_connections: 2", "").await;
    let mut older = send(&gateway, "{}").await;
    assert!(older.read(&mut [0; 4096]).await.unwrap() > 0);
    let mut newer = send(&gateway, "{}").await;
    assert!(newer.read(&mut [0; 4096]).await.unwrap() > 0);
    // Neither may go until it has been idle for a while.
    sleep(ms(600)).await;
    assert_eq!(gateway.chat(&chat("hi")).await.status, 200);
    assert_eq!(older.read(&mut [0]).await.unwrap(), 0);

    let mut response = String::new();
    newer.write_all(b"GET /health HTTP/1.1\r\nconnection: close\r\n\r\n").await.unwrap();
    newer.read_to_string(&mut response).await.unwrap();
    assert!(response.contains("HTTP/1.1 200"), "{response}");
}

#[tokio::test]
async fn a_new_connection_that_has_made_way_is_told_why() {
    let gateway = before(&Mock::new([Script::ok()]), "max_connections: 1", "").await;
    let mut silent = TcpStream::connect(gateway.address).await.unwrap();
    eventually(async || gateway.chat(&chat("hi")).await.status == 200).await;

    let mut response = String::new();
    silent.write_all(b"GET /health HTTP/1.1\r\n\r\n").await.unwrap();
    silent.read_to_string(&mut response).await.unwrap();
    assert!(response.starts_with("HTTP/1.1 503") && response.contains("server.max_connections"), "{response}");
}

#[tokio::test]
async fn a_queue_times_out_while_the_main_runtime_is_blocked() {
    use std::io::{Read, Write};

    let mock = Mock::new([Script::ok().after(secs(600))]);
    let policy = format!(
        "{{server: {{listen: '127.0.0.1:0', admin: '127.0.0.1:0'}}, telemetry: {{access_log: false}},
          pools: {{p: {{backends: '{}', concurrency: 1, queue: {{max_wait: 200ms}}}}}}}}",
        mock.listen().await
    );
    let gateway = sluicegate::Gateway::bind(policy.parse().unwrap()).unwrap();
    let (address, body) = (gateway.address(), chat("hi").to_string());
    tokio::spawn(gateway.run(std::future::pending()));
    let _ahead = over_tcp(address, "POST", CHAT).body(body.clone()).spawn();
    eventually(async || mock.working() == 1).await;

    // Blocking I/O stops this runtime, which is the one that awaits `run`.
    let (mut caller, mut response) = (std::net::TcpStream::connect(address).unwrap(), String::new());
    caller.set_read_timeout(Some(secs(20))).unwrap();
    write!(caller, "POST {CHAT} HTTP/1.1\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
        .unwrap();
    caller.read_to_string(&mut response).unwrap();
    assert!(response.contains("queue_timeout"), "{response}");
}

#[tokio::test]
async fn a_scrape_and_the_page_count_every_workers_requests() {
    let gateway = before(&Mock::new([Script::ok()]), "workers: 3", "").await;
    eventually(async || gateway.admin("/readyz").await.status == 200).await;
    for _ in 0..30 {
        assert_eq!(gateway.chat(&chat("hi")).await.status, 200);
    }
    gateway.becomes_idle().await;
    let metrics = gateway.admin("/metrics").await;
    assert_eq!(
        [metrics.metric("sluicegate_requests_total"), metrics.metric("sluicegate_request_duration_seconds_count")],
        [30.0; 2]
    );
    assert_eq!(gateway.admin("/page/live").await.json()["requests"], 30);
}
