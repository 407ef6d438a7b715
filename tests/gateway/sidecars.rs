//! Several gateways in front of one fleet, sharing nothing.

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_conversation_stays_on_one_backend_on_every_route_and_gateway() {
    let gate = fleet("", "").await;
    let other = gate.net().named_gate("other", "pools: {p: {backends: [d, c, b, a]}}").await;
    for (path, member) in [
        (CHAT, "messages"),
        ("/v1/messages", "messages"),
        ("/v1/responses", "input"),
        ("/v1/completions", "prompt"),
        ("/v1/completions", "ids"),
    ] {
        let mut homes = Vec::new();
        for topic in 0..24 {
            let body = |turns: &[String]| match member {
                "prompt" => json!({member: turns.concat()}),
                "ids" => json!({"prompt": turns.concat().into_bytes()}),
                _ => json!({member: talk(turns)["messages"]}),
            };
            let mut turns = vec!["Be brief.".to_owned(), text(format!("{topic}{path}"), 300)];
            let first = gate.post(path, &body(&turns)).await;
            turns.extend(["No.".to_owned(), "Please.".to_owned()]);
            assert_eq!(first.backend(), other.post(path, &body(&turns)).await.backend(), "{path}");
            assert!(other.last_record()["cached_tokens"].as_u64().unwrap() > 200, "{path}");
            homes.push(first.backend().to_owned());
        }
        assert!(tally(homes).len() >= 3, "{path}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_change_in_the_fleet_moves_only_its_share_of_the_homes() {
    let gate = fleet("", "").await;
    let fewer = gate.net().named_gate("fewer", "pools: {p: {backends: [a, b, c]}}").await;
    let mut moved = 0;
    for topic in 0..200 {
        let ask = talk(&[String::new(), text(topic, 20)]);
        let (home, other) = (gate.route(&ask).await, fewer.route(&ask).await);
        assert_eq!(home == other, home != "d");
        moved += usize::from(home == "d");
    }
    assert!((30..70).contains(&moved), "{moved}");
}

#[tokio::test(start_paused = true)]
async fn load_from_others_is_seen_in_an_engines_metrics_or_its_sidecars_header() {
    for (flags, has_sidecars) in [("", false), ("--no-metrics", true)] {
        let (net, mut sidecars) = (Net::default(), Vec::new());
        for name in ["a", "b"] {
            net.engine(&if has_sidecars { format!("{name}-engine") } else { name.to_owned() }, flags);
            if has_sidecars {
                sidecars.push(net.named_gate(name, &format!("pools: {{p: {{backends: {name}-engine}}}}")).await);
            }
        }
        let (gate, long) = (net.gate("pools: {p: {backends: [a, b]}}").await, with(chat("hi"), "max_tokens", 10_000));
        let _others: Vec<_> = (0..10).map(|_| net.ask("a", "POST", CHAT).body(long.to_string()).spawn()).collect();
        gate.chat().await;
        sleep(secs(2)).await;
        assert_eq!(gate.backend(0).await["others_in_flight"], 10.0);
        for topic in 0..10 {
            let answer = gate.post(CHAT, &chat(&text(topic, 50))).await;
            assert_eq!((answer.backend(), answer.header("x-sluicegate-load")), ("b", None));
        }
    }
}
