//! A caller that leaves or stops reading, in every phase.

use std::{future::poll_fn, task::Poll};

use tokio::io::AsyncWriteExt;

use crate::support::*;

fn raw(body: &Value) -> String {
    let body = body.to_string();
    format!("POST {CHAT} HTTP/1.1\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len())
}

/// Drops a request after its k-th poll, for every k. It uploads, queues, fails, backs off and streams.
#[tokio::test(start_paused = true)]
async fn the_cancellation_sweep() {
    let slow = |script: Script| script.after(ms(10));
    let stream =
        Script::events().sleep(ms(5)).send(ROLE).sleep(ms(5)).send(delta("a")).sleep(ms(5)).send(STOP).send(DONE);
    for (request, last) in [(streamed("hi"), stream), (chat("hi"), Script::ok())] {
        let mut phases = std::collections::BTreeSet::new();
        for polls in 1.. {
            let (gate, mock) =
                one("concurrency: 1", [slow(Script::ok()), slow(Script::error(500)), slow(last.clone())]).await;
            let ahead = gate.chat().spawn();
            settle().await;

            let (mut near, far) = tokio::io::duplex(PIPE_BYTES);
            let request = raw(&request);
            let (head, tail) = request.split_at(request.len() - 5);
            near.write_all(head.as_bytes()).await.unwrap();
            let (tail, mut serving, mut left) = (tail.to_owned(), gate.core.serve(Box::new(far)), polls);
            let _caller = tokio::spawn(async move {
                sleep(ms(2)).await;
                drop(near.write_all(tail.as_bytes()).await);
                std::future::pending::<()>().await;
            });
            let finished = poll_fn(|cx| {
                left -= 1;
                match serving.as_mut().poll(cx) {
                    Poll::Pending if left > 0 => Poll::Pending,
                    poll => Poll::Ready(poll.is_ready()),
                }
            })
            .await;
            drop(serving);

            assert_eq!(ahead.await.unwrap().status, 200);
            gate.assert_idle().await;
            assert_eq!(mock.working(), 0, "after {polls} polls");
            let log = gate.log();
            assert_eq!(log.len(), 2, "after {polls} polls");
            for record in log.iter().filter(|record| record["outcome"] != "ok") {
                assert_eq!(record["outcome"], "client_gone");
                phases.extend(record["phases_ms"].as_object().unwrap().keys().cloned());
            }
            if finished {
                assert!(log.iter().all(|record| record["outcome"] == "ok"));
                break;
            }
        }
        let inner = if request["stream"] == true { "decode" } else { "generate" };
        assert!(["receive", "queue", "backoff", inner].iter().all(|phase| phases.contains(*phase)), "{phases:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn hanging_up_reaches_the_engine_at_once() {
    for (request, script) in [
        (chat("hi"), Script::ok().after(secs(20))),
        (streamed("hi"), Script::events().hang()),
        (streamed("hi"), Script::events().send(delta("a")).hang()),
    ] {
        let (gate, mock) = one("", [script]).await;
        let caller = gate.post(CHAT, &request).spawn();
        sleep(secs(1)).await;
        assert_eq!(mock.working(), 1);
        caller.abort();
        gate.assert_idle().await;
        assert_eq!((mock.working(), mock.calls()), (0, 1));
        assert_eq!(gate.last_record()["outcome"], "client_gone");
    }
}

#[tokio::test(start_paused = true)]
async fn hanging_up_while_connecting_frees_the_slot() {
    let (gate, _mock) = one("", [Script::ok()]).await;
    gate.net().black_hole("a");
    let caller = gate.chat().spawn();
    sleep(ms(500)).await;
    caller.abort();
    gate.assert_idle().await;
    assert_eq!(gate.last_record()["phases_ms"]["connect"], 500.0);
}

#[tokio::test(start_paused = true)]
async fn a_hundred_aborts_leave_no_count_and_no_blame() {
    let (gate, mock) = one("concurrency: 40", [Script::ok().after(secs(20))]).await;
    let callers: Vec<_> = (0..100).map(|_| gate.chat().spawn()).collect();
    settle().await;
    assert_eq!(gate.status().await["pools"]["p"]["queued"], 60);
    callers.iter().rev().for_each(tokio::task::JoinHandle::abort);
    gate.assert_idle().await;
    let backend = gate.backend(0).await;
    assert_eq!((mock.working(), &backend["failures"], &backend["breaker"]), (0, &json!(0), &json!("closed")));
}

#[tokio::test(start_paused = true)]
async fn load_is_held_to_the_end_of_the_body_across_health_checks() {
    let (gate, _mock) = one("", [Script::events().forever(secs(1), delta("a"))]).await;
    let mut streams = Vec::new();
    for _ in 0..10 {
        streams.push(gate.stream().open().await);
    }
    sleep(secs(20)).await;
    assert_eq!(gate.backend(0).await["in_flight"], 10);
    drop(streams);
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn every_way_out_frees_the_only_slot() {
    let begun = || Script::events().send(delta("a"));
    let settings = "concurrency: 1, queue: {max_requests: 0}, retry: {attempts: 1}, breaker: {failures: 100}";
    let (gate, mock) = one(settings, [begun().hang()]).await;
    drop(gate.stream().open().await);
    settle().await;
    for script in [
        begun().send(DONE),
        begun().reset(),
        begun().hang(),
        Script::events().hang(),
        Script::error(400),
        Script::error(500),
        Script::dropped(),
    ] {
        mock.answer([script]);
        let calls = mock.calls();
        gate.stream().await;
        assert!(mock.calls() > calls);
    }
    mock.answer([Script::ok()]);
    assert_eq!(gate.chat().await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_stops_reading_is_dropped_after_the_idle_timeout() {
    let large = format!("{{\"data\":\"{}\"}}", "x".repeat(4 << 20));
    for script in [Script::events().forever(Duration::ZERO, delta(&"x".repeat(4000))), Script::json(200, large)] {
        let (gate, mock) = one("timeouts: {idle: 5s}", [script]).await;
        let mut stream = gate.net().open("gateway").await;
        stream.write_all(raw(&streamed("hi")).as_bytes()).await.unwrap();
        sleep(secs(4)).await;
        assert_eq!(gate.backend(0).await["in_flight"], 1);
        sleep(secs(1)).await;
        gate.assert_idle().await;
        assert_eq!((mock.working(), &gate.backend(0).await["failures"]), (0, &json!(0)));
        assert_eq!(gate.last_record()["outcome"], "client_gone");
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_reads_a_trickle_is_dropped_at_the_deadline() {
    let large = format!("{{\"data\":\"{}\"}}", "x".repeat(16 << 20));
    let (gate, _mock) = one("timeouts: {idle: 5s, total: 20s}", [Script::json(200, large)]).await;
    let mut stream = gate.net().open("gateway").await;
    stream.write_all(raw(&chat("hi")).as_bytes()).await.unwrap();
    for _ in 0..22 {
        tokio::io::AsyncReadExt::read_exact(&mut stream, &mut [0; 100]).await.unwrap();
        sleep(secs(1)).await;
    }
    gate.assert_idle().await;
}
