//! The four timeouts, each in its own phase.

use crate::support::*;

const SETTINGS: &str = "timeouts: {connect: 1s, first_token: 5s, idle: 3s, total: 60s}, retry: {attempts: 1}";

/// The answer to `request`, and the seconds that it took.
async fn timed(request: Ask) -> (Answer, u64) {
    let started = Instant::now();
    (request.await, started.elapsed().as_secs())
}

#[tokio::test(start_paused = true)]
async fn connect() {
    let (gate, _mock) = one(SETTINGS, [Script::ok()]).await;
    gate.net().black_hole("a");
    let (answer, seconds) = timed(gate.chat()).await;
    answer.assert_error(504, "backend_timeout", "timeouts.connect");
    assert_eq!(seconds, 1);
}

#[tokio::test(start_paused = true)]
async fn first_token_is_not_put_off_by_headers_comments_or_a_role() {
    for script in [
        Script::events().after(secs(30)),
        Script::events().after(secs(4)).hang(),
        Script::events().forever(secs(1), ":\n\n"),
        Script::events().sleep(secs(4)).send(ROLE).hang(),
    ] {
        let (gate, _mock) = one(SETTINGS, [script]).await;
        let (answer, seconds) = timed(gate.stream()).await;
        assert!(answer.text().contains("timeouts.first_token") && seconds == 5, "{seconds} s: {}", answer.text());
    }
}

#[tokio::test(start_paused = true)]
async fn a_plain_reply_may_take_longer_than_a_first_token() {
    let early_headers = Script::bare(200).sleep(secs(50)).send(capture("chat.json"));
    let (gate, _mock) =
        one(SETTINGS, [Script::ok().after(secs(50)), early_headers, Script::ok().after(secs(70))]).await;
    assert_eq!(gate.chat().await.status, 200);
    assert_eq!(gate.chat().await.status, 200);
    gate.chat().await.assert_error(504, "backend_timeout", "timeouts.total");
}

#[tokio::test(start_paused = true)]
async fn idle_is_not_put_off_by_heartbeats() {
    for heartbeat in [": ping\n\n", "event: ping\ndata: {\"type\":\"ping\"}\n\n"] {
        let script = Script::events().send(delta("a")).sleep(secs(2)).send(delta("b")).forever(ms(700), heartbeat);
        let (gate, _mock) = one(SETTINGS, [script]).await;
        let (answer, seconds) = timed(gate.stream()).await;
        assert_eq!((answer.stream_error(), seconds), (json!("backend_timeout"), 5));
        assert!(answer.text().contains("timeouts.idle") && answer.text().contains(heartbeat));
    }
}

#[tokio::test(start_paused = true)]
async fn total_ends_a_stream_that_is_still_flowing() {
    let (gate, _mock) = one(SETTINGS, [Script::events().forever(ms(700), delta("a"))]).await;
    let (answer, seconds) = timed(gate.stream()).await;
    assert_eq!((answer.stream_error(), seconds), (json!("backend_timeout"), 60));
    assert_eq!(gate.backend(0).await["failures"], 0);
}

#[tokio::test(start_paused = true)]
async fn a_caller_may_shorten_the_total_and_what_remains_is_passed_on() {
    let (gate, mock) = one("timeouts: {total: 60s}, concurrency: 1", [Script::ok().after(secs(2))]).await;
    let first = gate.chat().header("x-sluicegate-timeout", "1h").spawn();
    settle().await;
    gate.chat().header("x-sluicegate-timeout", "10s").await;
    first.await.unwrap();
    let passed: Vec<_> =
        mock.seen().iter().map(|seen| seen.header("x-sluicegate-timeout").unwrap().to_owned()).collect();
    assert_eq!(passed, ["60000ms", "8001ms"]);
    gate.chat().header("x-sluicegate-timeout", "10").await.assert_error(400, "invalid_request", "needs a unit");
}
