//! Identical requests in flight share one generation.

use futures_util::future::try_join_all;

use crate::support::*;

const EXACT: &str = "cache: {exact: {}}";

fn ask(gate: &Gate) -> Ask {
    gate.post(CHAT, &with(with(cold("hi"), "stream", true), "max_tokens", 50))
}

fn slow() -> Script {
    Script::events().send(delta("a")).sleep(secs(5)).send(delta("b")).sleep(secs(5)).send(STOP).send(DONE)
}

#[tokio::test(start_paused = true)]
async fn fifty_streams_cost_one_generation() {
    let (gate, engine) =
        simulated("", "{pools: {p: {backends: a}}, cache: {exact: {}}, limits: {tokens: {rate: 1/day, burst: 100}}}")
            .await;
    let answers = try_join_all((0..50).map(|_| ask(&gate).spawn())).await.unwrap();
    assert!(answers.iter().all(|answer| answer.body == answers[0].body && answer.content().len() == 200));
    assert_eq!(
        tally(answers.iter().map(Answer::cached)),
        [("fwd=miss".into(), 1), ("fwd=miss; collapsed".into(), 49)].into()
    );
    let status = gate.status().await;
    assert_eq!((engine.counts().requests, &status["limits"]["tokens_remaining"]), (1, &json!(44.0)));
    assert_eq!(
        (&status["cache"]["saved_tokens"]["collapsed"], &status["cache"]["in_flight"]),
        (&json!(49 * 56), &json!(0))
    );
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn it_is_live_and_survives_its_first_caller() {
    let (gate, mock) = under(EXACT, [slow()]).await;
    let first = ask(&gate).open().await;
    let (mut second, started) = (ask(&gate).open().await, Instant::now());
    drop(first);
    assert_eq!((second.next().await, started.elapsed()), (Some(delta("a")), secs(0)));
    assert_eq!((second.next().await, started.elapsed()), (Some(delta("b")), secs(5)));
    assert!(second.finish().await.text().ends_with(DONE));
    assert_eq!((ask(&gate).await.cached(), mock.calls()), ("hit", 1));
}

#[tokio::test(start_paused = true)]
async fn it_stops_when_its_last_caller_leaves() {
    for script in [slow(), slow().after(secs(30))] {
        let (gate, mock) = under(EXACT, [script]).await;
        let callers = [ask(&gate).spawn(), ask(&gate).spawn()];
        for (caller, left) in callers.into_iter().zip([1, 0]) {
            sleep(secs(1)).await;
            caller.abort();
            settle().await;
            assert_eq!(mock.working(), left);
        }
        gate.assert_idle().await;
        assert_eq!(
            (gate.status().await["cache"]["in_flight"].take(), ask(&gate).await.cached()),
            (json!(0), "fwd=miss")
        );
    }
}

#[tokio::test(start_paused = true)]
async fn each_caller_has_its_own_deadline_and_class() {
    let (gate, mock) = under(EXACT, [slow()]).await;
    let hasty = || ask(&gate).header("x-sluicegate-timeout", "2s");
    let mut callers = Vec::new();
    for ask in [hasty(), ask(&gate), hasty(), ask(&gate).priority("interactive")] {
        callers.push(ask.spawn());
        settle().await;
    }
    let answers = try_join_all(callers).await.unwrap();
    assert_eq!([&answers[0], &answers[2]].map(Answer::stream_error), ["backend_timeout"; 2]);
    assert_eq!((answers[1].content(), answers[2].cached(), mock.calls()), ("ab".to_owned(), "fwd=miss; collapsed", 3));
}

#[tokio::test(start_paused = true)]
async fn a_failure_is_shared_and_is_not_kept() {
    let (gate, mock) = under(EXACT, [Script::error(400).after(secs(1)), slow()]).await;
    let answers = try_join_all([ask(&gate).spawn(), ask(&gate).spawn()]).await.unwrap();
    assert!(answers.iter().all(|answer| answer.status == 400) && mock.calls() == 1);
    assert_eq!(ask(&gate).await.content(), "ab");
}

#[tokio::test(start_paused = true)]
async fn a_keyed_request_may_share_too() {
    let (gate, mock) = under(EXACT, [slow()]).await;
    let answers =
        try_join_all(["k", "k", "l"].map(|key| ask(&gate).header("idempotency-key", key).spawn())).await.unwrap();
    assert!(answers.iter().all(|answer| answer.content() == "ab") && mock.calls() == 1);
    gate.assert_idle().await;
}
