//! `prefix_affinity` on one gateway.

use futures_util::future::try_join_all;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn conversations_under_one_system_prompt_spread_and_each_stays_where_it_began() {
    let gate = fleet("", "").await;
    let mut chats: Vec<_> = (0..40).map(|topic| (vec![text("system", 300), text(topic, 300)], String::new())).collect();
    for turn in 0..3 {
        for (messages, backend) in &mut chats {
            let before = std::mem::replace(backend, gate.route(&talk(messages)).await);
            assert!(turn == 0 || before == *backend);
            messages.extend([text("answer", 100), text("question", 100)]);
        }
    }
    assert!(tally(chats.into_iter().map(|chat| chat.1)).values().all(|count| *count <= 25));

    let predicted = gate.metric("sluicegate_prefix_predicted_tokens_total").await;
    let delivered = gate.metric("sluicegate_prefix_delivered_tokens_total").await;
    assert!(delivered > 60_000.0 && (predicted / delivered - 1.0).abs() < 0.05, "{predicted}, {delivered}");
    let metrics = gate.admin("/metrics").await;
    let for_prefix = metrics.text().lines().filter(|line| line.contains(r#"reason="prefix""#));
    assert!(for_prefix.map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()).sum::<u32>() >= 80);
}

#[tokio::test(start_paused = true)]
async fn a_popular_prefix_does_not_pin_a_replica_and_a_burst_does_not_herd() {
    for (warm, endings) in [(0, 40), (3, 40), (0, 1)] {
        let gate = fleet("--seats 64", "").await;
        let ask = |ending| gate.post(CHAT, &with(talk(&[text("system", 8000), text(ending, 10)]), "max_tokens", 100));
        for ending in 100..100 + warm {
            ask(ending).await;
        }
        let answers = try_join_all((0..40).map(|number| ask(number % endings).spawn())).await.unwrap();
        let counts = tally(answers.iter().map(Answer::backend));
        assert!(counts.len() == 4 && counts.values().all(|count| *count <= 20), "{counts:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_keeps_its_affinity_at_saturation() {
    let gate = fleet("--prefill-rate 2000", "concurrency: 1").await;
    let ask = |document, question| with(talk(&[text(document, 2000), text(question, 10)]), "stream", true);
    let first = try_join_all((0..8).map(|document| gate.post(CHAT, &ask(document, 0)).spawn())).await.unwrap();
    let again = (1..4).flat_map(|question| (0..8).rev().map(move |document| (document, question)));
    for (document, caller) in again
        .map(|(document, question)| (document, gate.post(CHAT, &ask(document, question)).spawn()))
        .collect::<Vec<_>>()
    {
        assert_eq!(caller.await.unwrap().backend(), first[document].backend());
    }
}

#[tokio::test(start_paused = true)]
async fn a_request_does_not_wait_long_beside_a_free_backend() {
    for (settings, within) in [("", 6500), ("queue: {max_wait: 100ms}", 1200), ("queue: {max_requests: 0}", 1100)] {
        let gate = fleet("", &format!("concurrency: 1, {settings}")).await;
        let ask = talk(&[text("document", 10_000), text("question", 10)]);
        gate.post(CHAT, &ask).await;
        let endless = gate.post(CHAT, &with(with(ask.clone(), "max_tokens", 100_000), "stream", true)).open().await;
        let started = Instant::now();
        assert_ne!(gate.route(&ask).await, endless.answer.backend());
        assert!(started.elapsed() < ms(within), "{:?} with {settings}", started.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn short_prefills_pass_a_long_one_but_not_for_ever() {
    let (gate, _engine) = simulated("--decode-rate 10", "pools: {p: {backends: a, concurrency: 1}}").await;
    let ask = |topic, tokens| gate.post(CHAT, &talk(&[text(topic, tokens)])).spawn();
    let mut callers = vec![ask(0, 10)];
    settle().await;
    callers.push(ask(1, 2000));
    for topic in 2..40 {
        callers.push(ask(topic, 10));
        sleep(ms(50)).await;
    }
    try_join_all(callers).await.unwrap();
    let place = gate.log().iter().position(|record| record["input_tokens"].as_u64() > Some(1000)).unwrap();
    assert!((5..25).contains(&place), "{place}");
}

#[tokio::test(start_paused = true)]
async fn a_higher_class_goes_first_whoever_holds_the_prefix() {
    let gate = fleet("", "concurrency: 1").await;
    let ask = |document, length| gate.post(CHAT, &with(talk(&[text(document, 200)]), "max_tokens", length));
    let running = [100, 500, 500, 500].into_iter().zip(0..).map(|(length, document)| ask(document, length).spawn());
    let _running: Vec<_> = running.collect();
    settle().await;
    let (_batch, _interactive) = (ask(0, 2).priority("batch").spawn(), ask(1, 2).priority("interactive").spawn());
    sleep(secs(5)).await;
    assert_eq!(
        gate.log().iter().map(|record| record["priority"].as_str().unwrap()).collect::<Vec<_>>(),
        ["standard", "interactive", "batch"]
    );
}

#[tokio::test(start_paused = true)]
async fn a_session_stays_together_until_its_backend_is_too_busy() {
    let gate = fleet("", "").await;
    let mut homes = Vec::new();
    for session in 0..12 {
        let (name, ask) = (format!("session-{session}"), |topic| talk(&[text(topic, 500)]));
        let home = gate.post(CHAT, &ask(0)).header("x-sluicegate-session", &name).await.backend().to_owned();
        for topic in 1..4 {
            assert_eq!(gate.route(&with(ask(topic), "prompt_cache_key", name.as_str())).await, home);
        }
        homes.push(home);
    }
    assert!(tally(homes).len() >= 3);

    let crowd =
        (0..40).map(|topic| gate.post(CHAT, &chat(&text(topic, 500))).header("x-sluicegate-session", "crowd").spawn());
    assert_eq!(tally(try_join_all(crowd).await.unwrap().iter().map(Answer::backend)).len(), 4);
}

/// What the gateway expects to be cached, as it sends this request.
async fn predicted(gate: &Gate, topic: usize) -> f64 {
    let before = gate.metric("sluicegate_prefix_predicted_tokens_total").await;
    gate.post(CHAT, &talk(&[text(topic, 1000)])).await;
    gate.metric("sluicegate_prefix_predicted_tokens_total").await - before
}

#[tokio::test(start_paused = true)]
async fn the_index_learns_how_much_an_engine_keeps() {
    let (gate, _engine) = simulated("--cache-tokens 10000", "pools: {p: {backends: a}}").await;
    let mut expected = Vec::new();
    for topic in (0..30).chain([14, 15, 16, 28]) {
        expected.push(predicted(&gate, topic).await > 900.0);
    }
    assert_eq!(expected[30..], [true, true, false, true]);
}

#[tokio::test(start_paused = true)]
async fn an_engine_that_has_restarted_is_forgotten_whether_or_not_it_was_seen_to() {
    for (away, at_first) in [(5, false), (0, true)] {
        let (gate, _engine) = simulated("", "pools: {p: {backends: a}}").await;
        for topic in 0..5 {
            predicted(&gate, topic).await;
        }
        gate.net().kill("a");
        if away > 0 {
            sleep(secs(away)).await;
        }
        gate.net().engine("a", "");
        sleep(secs(5)).await;
        for (topic, expected) in [(4, at_first), (3, at_first), (2, false)] {
            assert_eq!(predicted(&gate, topic).await > 900.0, expected);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn requests_that_were_given_up_do_not_make_the_index_forget_others() {
    let (gate, _engine) = simulated("--seats 1", "pools: {p: {backends: a}}").await;
    predicted(&gate, 0).await;
    for topic in 1..4 {
        let ahead = gate.chat().spawn();
        settle().await;
        drop(tokio::time::timeout(ms(10), gate.post(CHAT, &talk(&[text(topic, 1000)]))).await);
        ahead.await.unwrap();
        gate.chat().await;
        predicted(&gate, topic).await;
    }
    assert!(predicted(&gate, 0).await > 900.0);
}
