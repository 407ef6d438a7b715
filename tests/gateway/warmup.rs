//! A backend that is new, or has recovered.

use futures_util::future::try_join_all;

use crate::support::*;

/// The share of a second's requests that `d` takes. They come one by one, or eight at once.
async fn share(gate: &Gate, at_once: usize) -> f64 {
    let (mut random, mut answers) = (fastrand::Rng::with_seed(gate.log().len() as u64), Vec::new());
    for _ in 0..160 / at_once {
        let callers = (0..at_once).map(|_| gate.post(CHAT, &sized(&mut random, 20, 2, false)).spawn());
        answers.extend(try_join_all(callers).await.unwrap());
    }
    answers.iter().filter(|answer| answer.backend() == "d").count() as f64 / 160.0
}

#[tokio::test(start_paused = true)]
async fn a_recovered_backend_ramps_up_and_a_first_one_does_not() {
    for routing in ["prefix_affinity", "least_loaded", "round_robin"] {
        for at_once in [1, 8] {
            let gate = fleet("--decode-rate 500", &format!("routing: {routing}")).await;
            let first = share(&gate, at_once).await;
            gate.net().kill("d");
            sleep(secs(3)).await;
            gate.net().engine("d", "--decode-rate 500");
            sleep(secs(1)).await;
            let early = share(&gate, at_once).await;
            sleep(secs(30)).await;
            let late = share(&gate, at_once).await;
            assert!(first > 0.18 && early < 0.13 && late > 0.18, "{first}, {early}, {late} by {routing}, {at_once}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_is_slow_to_start_does_not_ramp() {
    let gate = fleet("--startup-delay 10s", "").await;
    sleep(secs(11)).await;
    assert_eq!(gate.backend(0).await["ramp"], 1.0);
}

#[tokio::test(start_paused = true)]
async fn a_new_backend_is_first_sent_the_hottest_shared_prefixes_if_that_is_asked_for() {
    for (prefixes, expected) in [(0, &[][..]), (2, &["hot", "warm"])] {
        let policy =
            |backends| format!("pools: {{p: {{backends: {backends}, api_key: k, warmup: {{prefixes: {prefixes}}}}}}}");
        let (gate, _engine) = simulated("", &policy("a")).await;
        let systems = ["hot", "warm", "hot", "warm", "hot", "cool"];
        for (number, system) in systems.into_iter().cycle().take(120).enumerate() {
            gate.post(CHAT, &talk(&[text(system, 500), format!("secret {number}")])).await;
        }
        let newcomer = gate.net().mock("b", [Script::ok().after(secs(1))]);
        gate.core.reload(&policy("[a, b]"));
        sleep(ms(1500)).await;
        assert_eq!(gate.backend(1).await["health"] == "up", prefixes == 0);
        sleep(secs(1)).await;

        let primers: Vec<Value> =
            newcomer.seen().iter().map(|seen| serde_json::from_slice(&seen.body).unwrap()).collect();
        let expected = expected.iter().map(|system| with(talk(&[text(system, 500), ".".to_owned()]), "max_tokens", 1));
        assert_eq!(primers, expected.collect::<Vec<_>>());
        assert!(newcomer.seen().iter().all(|seen| seen.header("authorization") == Some("Bearer k")));
        assert!(gate.backend(1).await["ramp"].as_f64().unwrap() < 0.2);
    }
}
