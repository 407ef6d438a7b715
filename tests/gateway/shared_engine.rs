//! `slo.ttft` on an engine that has other callers, of whom a gateway knows only through the engine's metrics.

use std::sync::Arc;

use futures_util::future::try_join_all;

use crate::support::*;

const POLICY: &str = "{slo: {ttft: 1s}, pools: {p: {backends: a}}, telemetry: {access_log: false}}";
const SECONDS: f64 = 60.0;

/// Each request holds one of the engine's `seats` for about a second, and the gateways are offered `load` times that
/// capacity between them.
async fn share(seats: u32, gateways: u32, load: f64) -> Vec<Fate> {
    let net = Net::default();
    net.engine("a", &format!("--seats {seats} --decode-rate 4"));
    let (mut gates, mut traffic) = (Vec::new(), Vec::new());
    for number in 0..gateways {
        gates.push(Arc::new(net.named_gate(&format!("gateway-{number}"), POLICY).await));
    }
    for (number, gate) in (0..).zip(&gates) {
        // The rate is also the seed.
        let rate = load * f64::from(seats) / f64::from(gateways) + f64::from(number) * 1e-6;
        traffic.push(offer(gate, rate, SECONDS, |gate, random| gate.post(CHAT, &sized(random, 20, 5, true))));
    }
    try_join_all(traffic).await.unwrap().into_iter().flatten().collect()
}

#[tokio::test(start_paused = true)]
async fn under_overload_most_of_the_capacity_is_served_in_time_by_any_number_of_gateways() {
    let mut shares = Vec::new();
    for (seats, gateways) in [(4, 1), (4, 4), (4, 8), (4, 16), (24, 4), (24, 16)] {
        let fates = share(seats, gateways, 2.5).await;
        let in_time = fates.iter().filter(|fate| fate.status == 200 && fate.first <= 1.0).count();
        shares.push((seats, gateways, in_time as f64 / (f64::from(seats) * SECONDS)));
    }
    println!("{shares:.2?}");
    assert!(shares.iter().all(|(.., share)| *share >= 0.8), "{shares:.2?}");
}

#[tokio::test(start_paused = true)]
async fn below_capacity_nothing_is_refused() {
    for (seats, gateways) in [(4, 16), (24, 4)] {
        let fates = share(seats, gateways, 0.6).await;
        assert_eq!(fates.iter().filter(|fate| fate.status != 200).count(), 0, "{seats} {gateways}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_gateway_is_not_shut_out_by_callers_whose_queue_fits_in_the_target() {
    let (gate, _engine) = simulated("--seats 20 --decode-rate 4", POLICY).await;
    let mut others = tokio::task::JoinSet::new();
    for seed in 0..32 {
        let (net, mut random) = (gate.net().clone(), fastrand::Rng::with_seed(seed));
        others.spawn(async move {
            sleep(ms(seed * 50)).await;
            loop {
                net.ask("a", "POST", CHAT).body(sized(&mut random, 20, 5, false).to_string()).await;
            }
        });
    }
    let fates = offer(&gate, 1.0, SECONDS, |gate, random| gate.post(CHAT, &sized(random, 20, 5, true))).await.unwrap();
    let refused: Vec<_> = fates.iter().filter(|fate| fate.status != 200 && fate.sent > 15.0).collect();
    assert!(refused.len() <= 2, "{refused:?}");
}
