use proptest::prelude::*;

use super::*;
use crate::{
    Policy,
    balance::{BackendHealth, QueueClaim, RequestFingerprint, picker::RoutingReason},
    call::{
        RoutingHints,
        error::Fault,
        tenant::{SpentTokens, TenantId},
        timeline::Purpose,
    },
    protocol::{
        prefix::{PrefixChunk, PromptPrefix},
        reply::Usage,
        route::Route,
    },
};

fn pool(backends: &str) -> Arc<policy::PoolConfig> {
    let settings = "concurrency: 2, queue: {max_requests: 4, max_wait: 3s}, breaker: {failures: 2}";
    let policy: Policy = format!("pools: {{p: {{backends: {backends}, {settings}}}}}").parse().unwrap();
    policy.settings.pools[0].clone()
}

fn request(pick: usize, now: Instant) -> PickRequest {
    let claim = QueueClaim {
        tenant: TenantId(pick as u64 % 4),
        class: Priority::ALL[pick % 3],
        weight: 1.0,
        tokens: 10.0,
        bytes: 1,
    };
    let deadline = now + Duration::from_mins(1);
    PickRequest {
        ttft_target: None,
        is_batch_line: pick % 7 == 6,
        claim,
        hints: Arc::new(RoutingHints {
            session: pick.is_multiple_of(2).then_some(pick as u64),
            ..RoutingHints::default()
        }),
        output_tokens: 5.0,
        route: Route::Chat,
        prompt_tokens: 5.0,
        is_stream: pick > 30,
        tried: Vec::new(),
        purpose: Purpose::First,
        fingerprint: RequestFingerprint::default(),
        started: now,
        deadline,
    }
}

#[test]
fn absurd_counts_from_an_engine_do_not_overflow_its_counters() {
    let now = Instant::now();
    let mut scheduler = Scheduler::new(pool("a:1"), Slo::default(), now);
    for _ in 0..2 {
        let Arrival::Decided(Ok(mut grant)) = scheduler.arrive(request(0, now), || (), now, &mut Vec::new()) else {
            panic!("there was room");
        };
        grant.prediction.share = 1.0;
        let usage = Usage { input: Some(u64::MAX), output: None, cached: Some(1) };
        scheduler.release(&grant, LeaseOutcome::complete(SpentTokens::default(), usage), now);
    }
    assert_eq!(scheduler.backends.states()[0].counters.cache_usage.predicted_cached_tokens, u64::MAX);
}

#[test]
fn a_sole_backend_is_indexed_and_the_index_outlasts_a_change_of_routing() {
    let now = Instant::now();
    let mut scheduler = Scheduler::new(pool("a:1"), Slo::default(), now);
    let chunks = vec![PrefixChunk { hash: 1, end: 256 }, PrefixChunk { hash: 2, end: 512 }];
    let hints =
        Arc::new(RoutingHints { prefix: PromptPrefix { chunks, first_user_message: None }, ..RoutingHints::default() });
    let mut send = |backends: &str| {
        scheduler.reconfigure(pool(backends), Slo::default(), now);
        let request = PickRequest { hints: hints.clone(), ..request(1, now) };
        let Arrival::Decided(Ok(grant)) = scheduler.arrive(request, || (), now, &mut Vec::new()) else {
            panic!("there was room");
        };
        scheduler.release(&grant, LeaseOutcome::complete(SpentTokens::default(), Usage::default()), now);
        (grant.reason, grant.prediction.share)
    };
    assert_eq!(send("a:1"), (RoutingReason::Home, 0.0));
    assert_eq!(send("a:1"), (RoutingReason::Home, 1.0));
    assert_eq!(send("a:1, routing: round_robin"), (RoutingReason::RoundRobin, 0.0));
    assert_eq!(send("[a:1, b:1]"), (RoutingReason::Prefix, 1.0));
}

proptest! {
    #![proptest_config(crate::seeded(200))]

    #[test]
    fn slots_are_conserved_and_nobody_waits_long_beside_a_free_one(steps in prop::collection::vec((0..10u8, 0..64usize), 1..200)) {
        let pools = [pool("[a:1, b:1, c:1]"), pool("[c:1, d:1]")];
        let (mut now, slo) = (Instant::now(), Slo { ttft: Some(policy::units::Time::secs(2)), ..Slo::default() });
        let mut scheduler = Scheduler::new(pools[0].clone(), slo, now);
        let (mut grants, mut waiting) = (Vec::new(), BTreeMap::new());

        for (id, (action, pick)) in steps.into_iter().enumerate() {
            let mut decided = Vec::new();
            match action {
                0..=3 => match scheduler.arrive(request(pick, now), || id, now, &mut decided) {
                    Arrival::Decided(decision) => grants.extend(decision),
                    Arrival::Queued(ticket) => drop(waiting.insert(id, ticket)),
                },
                4 | 5 if !grants.is_empty() => {
                    let outcome = [LeaseOutcome::complete(SpentTokens::default(), Usage::default()), LeaseOutcome::failed(Fault::Backend), LeaseOutcome::ABANDONED][pick % 3];
                    scheduler.release(&grants.swap_remove(pick % grants.len()), outcome, now);
                }
                6 => waiting.pop_last().into_iter().for_each(|(_, ticket)| scheduler.cancel(ticket, now)),
                7 => {
                    let health = if pick % 2 == 0 { BackendHealth::Up } else { BackendHealth::Down(String::new()) };
                    let backend = scheduler.backends.states()[pick / 2 % 2].backend.id;
                    scheduler.backends.state_mut(backend).unwrap().set_health(health, now);
                }
                8 => scheduler.reconfigure(pools[pick % 2].clone(), slo, now),
                _ => {
                    now += Duration::from_secs(2);
                    scheduler.tick(now, &mut decided);
                }
            }
            scheduler.dispatch_waiters(now, &mut decided);
            for (id, decision) in decided {
                prop_assert!(waiting.remove(&id).is_some(), "decided twice");
                grants.extend(decision);
            }

            prop_assert_eq!(scheduler.queued() + scheduler.waiting_batch_lines(), waiting.len());
            prop_assert!(scheduler.queued() <= 4);
            prop_assert_eq!(scheduler.backends.in_flight() as usize, grants.len());
            for state in scheduler.backends.states() {
                let held = grants.iter().filter(|grant| grant.backend.id == state.backend.id).count();
                prop_assert_eq!(scheduler.backends.ranks_of(state)[0].in_flight() as usize, held);
                prop_assert!(held <= 2);
                let all_selective = scheduler.waiters().all(|(_, waiter)| now < waiter.selective_until);
                prop_assert!(all_selective || held == 2 || !state.is_usable(now));
            }
        }
    }
}
