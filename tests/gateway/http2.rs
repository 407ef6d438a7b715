//! Callers that speak HTTP/2.

use crate::support::*;

async fn connect(gate: &Gate) -> Multiplexed {
    Multiplexed::over(gate.net().open("gateway").await).await
}

#[tokio::test(start_paused = true)]
async fn streams_share_a_connection_and_end_apart() {
    let (gate, mock) = one("concurrency: 4", [Script::events().send(delta("a")).sleep(secs(30)).send(DONE)]).await;
    let mut connection = connect(&gate).await;
    let (cancelled, kept) = (connection.post(&streamed("1")).await, connection.post(&streamed("2")).await);
    assert_eq!(mock.working(), 2);
    drop(cancelled);
    settle().await;
    assert_eq!((mock.working(), gate.last_record()["outcome"].take()), (1, "client_gone".into()));
    assert!(kept.finish().await.text().ends_with(DONE));
    assert_eq!((mock.last().uri, mock.last().header("host")), (CHAT.to_owned(), Some("a")));
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_not_read_loses_its_slot_and_no_other_does() {
    let flood = Script::events().forever(ms(1), delta(&"x".repeat(20_000)));
    let (gate, mock) =
        one("concurrency: 4, timeouts: {idle: 2s}", [flood, Script::events().forever(secs(1), delta("a"))]).await;
    let mut connection = connect(&gate).await;
    let (_stalled, mut read) = (connection.post(&streamed("1")).await, connection.post(&streamed("2")).await);
    for _ in 0..200 {
        assert_eq!(read.next().await, Some(delta("a")));
    }
    assert_eq!(mock.working(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_refused_upload_leaves_the_connection_open() {
    let (gate, _mock) = under("server: {max_body: 1KiB}", [Script::ok()]).await;
    let mut connection = connect(&gate).await;
    assert_eq!(connection.post(&chat(&"x".repeat(4 << 20))).await.finish().await.error().1, "body_too_large");
    assert_eq!(connection.post(&chat("hi")).await.finish().await.content(), "hi");
}

#[tokio::test(start_paused = true)]
async fn a_connection_is_closed_when_idle_or_when_the_gateway_drains() {
    let (gate, _mock) = one("", [Script::ok()]).await;
    for is_draining in [false, true] {
        let mut connection = connect(&gate).await;
        if is_draining {
            gate.admin_post("/drain").await;
        }
        assert_eq!(connection.post(&chat("hi")).await.finish().await.status, 200);
        sleep(secs(60)).await;
        assert_eq!(connection.is_closed(), is_draining);
        sleep(secs(61)).await;
        assert!(connection.is_closed());
    }
}
