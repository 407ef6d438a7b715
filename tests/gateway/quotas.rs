//! Several rates at once, limits on cost and for a model or a pool, and what agents reserve.

use futures_util::future::try_join_all;

use crate::support::*;

/// With it, `using(100, 0, 100)` costs 1.
const PRICES: &str = "prices: {'*': {input: 2000, cached_input: 200, output: 8000}}";

fn hundred() -> Value {
    with(chat(&"word".repeat(96)), "max_tokens", 100)
}

async fn admitted(gate: &Gate, body: &Value, tries: usize) -> usize {
    let answers = try_join_all((0..tries).map(|_| gate.post(CHAT, body).key("k").spawn())).await.unwrap();
    answers.iter().filter(|answer| answer.status == 200).count()
}

#[tokio::test(start_paused = true)]
async fn a_rate_and_a_quota_both_hold_and_the_refusal_names_the_longer_wait() {
    for (limits, code, quota) in [
        ("requests: [2/s, 5/day]", "rate_limited", "5/day"),
        ("tokens: [400/s, 1000/day]", "token_limited", "1000/day"),
    ] {
        let (gate, _mock) = under(&format!("limits: {{{limits}}}"), [using(100, 0, 100)]).await;
        for expected in [2, 2, 1, 0] {
            sleep(secs(1)).await;
            assert_eq!(admitted(&gate, &hundred(), 9).await, expected, "{limits}");
        }
        gate.post(CHAT, &hundred()).await.assert_error(429, code, quota);
        gate.core.reload(&format!(
            "{{pools: {{p: {{backends: a}}}}, limits: {{{}: {quota}}}}}",
            limits.split(':').next().unwrap()
        ));
        assert_eq!(admitted(&gate, &hundred(), 1).await, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_monthly_budget_resets_when_the_month_ends() {
    set_time("2027-02-27T23:59:00Z");
    let policy = format!("{PRICES}, tenants: {{t: {{api_keys: k, limits: {{cost: [2/day, 3/month]}}}}}}");
    let (gate, _mock) = under(&policy, [using(100, 0, 100).after(secs(1))]).await;
    let refusal = async || gate.post(CHAT, &hundred()).key("k").await;
    assert_eq!(admitted(&gate, &hundred(), 9).await, 2);
    refusal().await.assert_error(
        429,
        "cost_limited",
        "(`tenants.t.limits.cost`, 2/day); it resets at 2027-02-28T00:00:00Z",
    );
    sleep(secs(60)).await;
    assert_eq!(admitted(&gate, &hundred(), 9).await, 1);
    let refused = refusal().await;
    refused.assert_error(429, "cost_limited", "3/month); it resets at 2027-03-01T00:00:00Z");
    assert_eq!(refused.header("x-should-retry"), Some("false"));
    assert_eq!(
        gate.metric("sluicegate_cost_limit_used_ratio{limits=\"tenants.t.limits\",period=\"month").await.to_string(),
        "1"
    );
    gate.net().kill("a");
    sleep(secs(86_400 - 30)).await;
    gate.net().mock("a", [using(100, 0, 100).after(secs(1))]);
    assert_eq!(refusal().await.status, 429);
    sleep(secs(40)).await;
    assert_eq!(admitted(&gate, &hundred(), 9).await, 2);
    for (query, cost) in [("", 2), ("from=2027-02&to=2027-02", 3), ("from=2027-02-28", 3)] {
        assert_eq!(gate.admin(&format!("/usage?{query}")).await.json()["total"]["cost"], cost, "{query}");
    }
}

#[tokio::test(start_paused = true)]
async fn what_requests_in_flight_hold_comes_back_when_they_end() {
    let (gate, mock) = under(&format!("{PRICES}, limits: {{cost: 1/year}}"), [Script::error(400).after(secs(5))]).await;
    let failing = gate.post(CHAT, &hundred()).spawn();
    settle().await;
    let refused = gate.post(CHAT, &hundred()).await;
    refused.assert_error(429, "cost_limited", "under way");
    assert_eq!(refused.header("x-should-retry"), Some("true"));
    mock.answer([using(100, 50, 10)]);
    assert_eq!((failing.await.unwrap().status.as_u16(), admitted(&gate, &hundred(), 1).await), (400, 1));
    assert_eq!(gate.status().await["limits"]["cost"]["year"]["spent"], 0.19);
    assert_eq!(gate.last_record()["cost"], 0.19);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_any_limit_refuses_spends_none_of_the_others() {
    set_time("2027-01-10T00:00:00Z");
    let wide =
        ["requests: [8/day, 9/30d]", "tokens: {rate: 1/day, burst: 9000}", "concurrent: 9", "cost: [8/day, 9/month]"];
    let narrow =
        ["requests: [8/day, 1/30d]", "tokens: {rate: 1/day, burst: 300}", "concurrent: 1", "cost: [8/day, 1/month]"];
    let sections =
        ["tenants.t.limits", "tenants.t.limits.models.m*", "tenants.t.limits.pools.p", "limits", "limits.pools.p"];
    for (kind, code) in ["rate_limited", "token_limited", "too_many_concurrent", "cost_limited"].into_iter().enumerate()
    {
        for (section, name) in sections.into_iter().enumerate() {
            let mut limits = [wide; 5];
            limits[section][kind] = narrow[kind];
            let [own, model, pool, all, all_pool] = limits.map(|limits| limits.join(", "));
            let tenant =
                format!("api_keys: k, limits: {{{own}, models: {{'m*': {{{model}}}}}, pools: {{p: {{{pool}}}}}}}");
            let policy =
                format!("{PRICES}, tenants: {{t: {{{tenant}}}}}, limits: {{{all}, pools: {{p: {{{all_pool}}}}}}}");
            let (gate, _mock) = under(&policy, [using(100, 0, 100).after(secs(10))]).await;
            let ahead = gate.post(CHAT, &hundred()).key("k").spawn();
            settle().await;
            let before = gate.status().await;
            gate.post(CHAT, &hundred()).key("k").await.assert_error(429, code, &format!("`{name}."));
            let after = gate.status().await;
            assert_eq!([&before["limits"], &before["tenants"]], [&after["limits"], &after["tenants"]], "{policy}");
            assert_eq!(ahead.await.unwrap().status, 200);
            assert_eq!(gate.status().await["tenants"]["t"]["models"]["m*"]["cost"]["day"]["spent"], 1);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_models_limit_spares_other_models_and_is_not_evaded_by_an_alias_or_a_fallback() {
    let (gate, _mock) = under("", [Script::ok()]).await;
    gate.core.reload(
        "{pools: {p: {backends: a, fallback: {pool: p, model: other}}}, aliases: {big: m}, limits: {models: {m: {requests: 1/day}}}}",
    );
    for (model, count) in [("m", 1), ("big", 0), ("other", 3)] {
        assert_eq!(admitted(&gate, &with(chat("hi"), "model", model), 3).await, count, "{model}");
    }
}

#[tokio::test(start_paused = true)]
async fn under_a_limit_on_cost_a_free_model_passes_and_one_with_no_price_does_not() {
    let (gate, _mock) =
        under("prices: {m: {input: 1}, free: {input: 0}}, limits: {cost: 0/month}", [Script::ok()]).await;
    let ask = |model| gate.post(CHAT, &with(chat("hi"), "model", model));
    ask("m").await.assert_error(429, "cost_limited", "0/month");
    ask("other").await.assert_error(403, "model_not_allowed", "`other` has no price");
    assert_eq!(ask("free").await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn eight_agent_turns_pass_when_what_is_expected_is_reserved() {
    let turn = with(chat(&text("turn", 12_000)), "max_tokens", 32_000);
    for (own, overall, count) in [("", "", 4), ("reserve: expected", "", 8), ("", "reserve: expected", 8)] {
        let policy =
            format!("tenants: {{t: {{api_keys: k, limits: {{tokens: 200k/min, {own}}}}}}}, limits: {{{overall}}}");
        let (gate, _mock) = under(&policy, [using(12_000, 0, 400).after(secs(1))]).await;
        assert_eq!(admitted(&gate, &turn, 8).await, count);
    }
}

#[tokio::test(start_paused = true)]
async fn cached_tokens_count_by_their_weight_and_come_to_be_expected() {
    let policy = "limits: {tokens: {rate: 1/day, burst: 1M}, reserve: expected, cached_weight: 0.1}";
    let (gate, _mock) = under(policy, [using(10_000, 9000, 100)]).await;
    let mut reserved = 0.0;
    for turn in 0..40 {
        let answer = gate.post(CHAT, &chat(&text("turn", 9996))).await;
        reserved = 1e6
            - 2000.0 * f64::from(turn)
            - answer.header("x-ratelimit-remaining-tokens").unwrap().parse::<f64>().unwrap();
    }
    assert_eq!(gate.status().await["limits"]["tokens_remaining"], 920_000.0);
    assert!((2000.0..2100.0).contains(&reserved), "{reserved}");
}

#[tokio::test(start_paused = true)]
async fn each_class_waits_as_long_as_it_may() {
    let settings = "concurrency: 1, queue: {max_wait: {interactive: 5s, batch: 1m}}";
    let (gate, _mock) = one(settings, [Script::ok().after(secs(100))]).await;
    let _ahead = gate.chat().spawn();
    settle().await;
    let began = Instant::now();
    let waiters = [("interactive", 5), ("standard", 30), ("batch", 60)]
        .map(|(class, wait)| (gate.chat().priority(class).spawn(), wait));
    for (waiter, wait) in waiters {
        assert_eq!((waiter.await.unwrap().error().1.as_str(), began.elapsed().as_secs()), ("queue_timeout", wait));
    }
}

#[tokio::test(start_paused = true)]
async fn a_tenants_slo_takes_the_place_of_its_pools_and_that_of_the_policys() {
    let net = Net::default();
    net.mock("a", [Script::ok().after(secs(50))]);
    let policy = "{slo: {ttft: 10s, total: 1h}, pools: {p: {backends: a, concurrency: 1, slo: {ttft: 4s}}},
        tenants: {quick: {api_keys: quick, slo: {ttft: 1s, total: 10s}}, other: {api_keys: other}}}";
    let gate = net.gate(policy).await;
    let ahead = gate.chat().key("quick").spawn();
    settle().await;
    for (key, target) in [("quick", 1), ("other", 4)] {
        let began = Instant::now();
        gate.chat().key(key).await.assert_error(503, "overloaded", "slo.ttft");
        assert!((secs(target)..=secs(2 * target)).contains(&began.elapsed()), "{:?}", began.elapsed());
    }
    assert_eq!([ahead.await.unwrap().status, gate.chat().key("other").await.status], [200, 200]);
    for result in ["met", "missed"] {
        let series = format!("sluicegate_slo_requests_total{{pool=\"p\",result=\"{result}\",target=\"total\"}}");
        assert_eq!(gate.metric(&series).await.to_string(), "1");
    }
}

#[test]
fn mistakes_are_named() {
    let policy = |sections| {
        format!("{{pools: {{p: {{backends: a, models: [m, 'l-*']}}, h: {{backends: b, models: big}}}}, {sections}}}")
    };
    for (sections, message) in [
        ("limits: {cost: 5/month}", "limits.cost: pool `p` serves `m`, which has no price"),
        ("prices: {m: {input: 1}, big: {input: 1}}, limits: {cost: 5/month}", "`l-*`, which has no price"),
        (
            "prices: {m: {input: 1}}, tenants: {t: {limits: {pools: {h: {cost: 5/day}}}}}",
            "pools.h.cost: pool `h` serves `big`",
        ),
        ("prices: {l-1: {input: 1}}, limits: {models: {l-2: {cost: 5/day}}}", "`l-2`, which has no price"),
        ("limits: {cost: 5/30d}", "an hour, day, week, month or year"),
        ("limits: {cost: $5/month}", "no currency sign"),
        ("limits: {tokens: [1/min, 2/60s]}", "two limits for the same period"),
        ("limits: {pools: {q: {}}}", "unknown pool"),
        ("limits: {models: {n: {}}}", "not among the `models`"),
        ("aliases: {n: m}, limits: {models: {n: {}}}", "is an alias"),
        ("limits: {pools: {p: {models: {m: {}}}}}", "of its own"),
        ("prices: {m: {input: 0.0000006}}", "for a million tokens"),
        ("prices: {m: {output: 1}}", "input"),
    ] {
        let error = mistake(&policy(sections));
        assert!(error.contains(message), "{error}");
    }
    for sections in [
        "prices: {big: {input: 1}}, tenants: {t: {models: big, limits: {cost: 1/day}}}",
        "limits: {tokens: '', requests: }",
    ] {
        policy(sections).parse::<sluicegate::Policy>().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn no_way_of_asking_evades_a_limit_on_cost() {
    set_time("2027-01-10T00:00:00Z");
    let policy = "prices: {'*': {input: 0}, m: {input: 2000, output: 8000}}, limits: {cost: 2/month, models: {m: {cost: 1/month}}}";
    let (gate, mock) = under(policy, [using(100, 0, 100).after(secs(1))]).await;
    // With no `max_tokens`, and under an adapter's name.
    assert_eq!(admitted(&gate, &with(chat("hi"), "model", "m:adapter"), 9).await, 1);
    assert_eq!(admitted(&gate, &chat("hi"), 1).await, 0);
    // For a free model, which a gateway behind this one replaces.
    mock.answer([using(100, 0, 100).header("x-sluicegate-model", "m")]);
    let free = with(with(streamed("hi"), "model", "free"), "stream_options", json!({"include_usage": 0}));
    assert_eq!(admitted(&gate, &free, 1).await, 1);
    assert_eq!(gate.status().await["limits"]["cost"]["month"]["spent"], 2);
    assert_eq!(mock.last().json()["stream_options"]["include_usage"], true);
}

#[test]
fn check_warns_of_what_cannot_be_meant() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let policy = "{pools: {p: {backends: a, models: m, fallback: {pool: q}}, q: {backends: b, models: s}}, aliases: {big: m},
        prices: {big: {input: 1}, n: {input: 1}, s: {input: 1, cached_input: 2}},
        routes: [{model: m, to: s}, {model: m, when: {tools: true}, to: m}], tenants: {t: {api_keys: {key: k, name: ci, expires: 2020-01-01}}}}";
    std::fs::write(&file, policy).unwrap();
    let warnings = String::from_utf8(sluicegate(&["check"]).arg(file.path()).output().unwrap().stderr).unwrap();
    let expected = [
        "`big` is an alias",
        "no pool serves `n`",
        "above its `input`",
        "`m` has no price",
        "does not list",
        "route 2 follows",
        "`ci` is refused",
    ];
    assert!(
        warnings.lines().count() == expected.len() && expected.iter().all(|part| warnings.contains(part)),
        "{warnings}"
    );
}
