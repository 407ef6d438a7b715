//! Prefill/decode disaggregation.

use futures_util::future::try_join_all;

use crate::support::{Protocol::*, *};

fn pool(settings: Value) -> Value {
    with(json!({}), "pools", with(json!({}), "p", settings))
}

fn long(topic: impl std::fmt::Display) -> Value {
    with(chat(&text(topic, 2000)), "max_tokens", 8)
}

/// The last usage in an answer of any dialect: the prompt's tokens, and the cached ones among them.
fn usage(answer: &Answer) -> (u64, u64) {
    let payloads = if answer.body.starts_with(b"{") { vec![answer.json()] } else { answer.events() };
    let mut usages = payloads.iter().flat_map(|it| [&it["usage"], &it["response"]["usage"]]);
    let usage = usages.rfind(|usage| usage.is_object()).unwrap();
    let count = |pointers: &[&str]| pointers.iter().filter_map(|pointer| usage.pointer(pointer)?.as_u64()).sum();
    let details =
        ["/prompt_tokens_details/cached_tokens", "/input_tokens_details/cached_tokens", "/cache_read_input_tokens"];
    (count(&["/prompt_tokens", "/input_tokens", "/cache_read_input_tokens"]), count(&details))
}

#[tokio::test(start_paused = true)]
async fn every_route_is_handed_off_and_reports_the_prefill_engines_cached_tokens() {
    for (protocol, stream) in [(Nixl, false), (Nixl, true), (Sglang, false), (Sglang, true)] {
        let policy = pool(json!({"prefill": {"min_tokens": 0}}));
        let fleet = SplitFleet::start(protocol, &["--ranks 2"], &["--ranks 2"], policy).await;
        for (path, body) in [
            (CHAT, long("chat")),
            ("/v1/messages", long("messages")),
            ("/v1/completions", json!({"model": "m", "prompt": text("complete", 2000), "max_tokens": 8})),
            ("/v1/responses", json!({"model": "m", "input": text("respond", 2000), "max_output_tokens": 8})),
        ] {
            let mut body = with(body, "stream", stream);
            if stream && path.ends_with("completions") {
                body["stream_options"] = json!({"include_usage": true});
            }
            // The second time, the prefill engine has the prompt cached.
            for _ in 0..2 {
                let (answer, plain) = (fleet.gate.post(path, &body).await, fleet.plain(path, &body).await);
                assert_eq!(usage(&answer), usage(&plain), "{protocol:?} {path}");
                assert_eq!(fleet.gate.last_record()["cached_tokens"], usage(&plain).1);
                assert!(path != CHAT || answer.content() == plain.content());
            }
        }
        assert_eq!((fleet.handoffs().await, fleet.decoders[0].counts().imported), (json!({"handed_off": 8}), 8));
        assert_eq!(fleet.prefill_status().await["backends"][0]["delivered_cached_tokens"], 8000);
        assert_eq!(fleet.gate.backend(0).await["delivered_cached_tokens"], 0);
        assert_eq!(fleet.gate.metric(r#"sluicegate_handoffs_total{pool="p",result="handed_off"}"#).await, 8.0);
        assert_eq!(fleet.gate.metric(r#"sluicegate_backend_up{backend="http://p0",pool="p/prefill"}"#).await, 1.0);
        fleet.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn only_what_the_decoder_lacks_counts_towards_a_handoff() {
    for (min_tokens, first) in [(json!("auto"), "handed_off"), (json!(1000), "handed_off"), (json!("3k"), "short")] {
        let fleet = SplitFleet::start(Nixl, &[""], &[""], pool(json!({"prefill": {"min_tokens": min_tokens}}))).await;
        let turns = [text("system", 10), text("user", 2000), text("answer", 50), text("again", 50)];
        for body in [chat("hi"), talk(&turns[..2]), talk(&turns)] {
            assert_eq!(fleet.gate.post(CHAT, &body).await.status, 200);
        }
        let results: Vec<_> = fleet.gate.log().iter().map(|record| record["handoff"].clone()).collect();
        assert_eq!(results, ["short", first, "short"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_prefill_engine_is_not_made_to_redo_what_the_decoder_has() {
    let fleet = SplitFleet::start(Nixl, &[""], &[""], json!({})).await;
    let mut turns = vec![text("system", 10), text("user", 200)];
    for size in [200; 60].into_iter().chain([1500]) {
        turns.extend([text("answer", 10), text("again", size)]);
        fleet.gate.post(CHAT, &talk(&turns)).await;
    }
    assert_eq!((&fleet.gate.last_record()["handoff"], fleet.prefills[0].counts().requests), (&json!("slower"), 0));
}

#[tokio::test(start_paused = true)]
async fn decoders_take_what_the_prefill_engines_have_no_time_for() {
    let fleet = SplitFleet::start(Nixl, &[""], &["", "", "", ""], json!({})).await;
    let answers = try_join_all((0..40).map(|user| fleet.gate.post(CHAT, &long(user)).spawn())).await.unwrap();
    assert!(answers.iter().all(|answer| answer.status == 200));
    let handoffs = fleet.handoffs().await;
    assert!(handoffs["handed_off"].as_u64() > Some(4) && handoffs["slower"].as_u64() > Some(10), "{handoffs}");
    fleet.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn what_one_transfer_cannot_serve_is_left_to_the_decoder() {
    let fleet = SplitFleet::start(Nixl, &[""], &[""], json!({})).await;
    for (name, value) in [("n", json!(2)), ("prompt_logprobs", json!(0)), ("use_beam_search", json!(true))] {
        assert_eq!(fleet.gate.post(CHAT, &with(long(name), name, value)).await.status, 200);
    }
    assert_eq!(fleet.gate.post("/v1/embeddings", &json!({"model": "m", "input": text("e", 2000)})).await.status, 200);
    assert_eq!((fleet.handoffs().await, fleet.prefills[0].counts().requests), (json!({"unsupported": 3}), 0));
}

#[tokio::test(start_paused = true)]
async fn callers_cannot_supply_transfer_parameters() {
    for (protocol, name) in [(Nixl, "kv_transfer_params"), (Sglang, "bootstrap_host"), (Sglang, "bootstrap_room")] {
        let fleet = SplitFleet::start(protocol, &[""], &[""], json!({})).await;
        fleet.gate.post(CHAT, &with(long(1), name, "x")).await.assert_error(400, "invalid_request", name);
        let nested = with(long(1), "vllm_xargs", json!({"kv_transfer_params": "x"}));
        fleet.gate.post(CHAT, &nested).await.assert_error(400, "invalid_request", "vllm_xargs");
        let harmless = with(with(long(1), name, Value::Null), "disagg_prefill_dp_rank", 5);
        assert_eq!(fleet.gate.post(CHAT, &harmless).await.status, 200);
        assert_eq!(fleet.decoders[0].counts().imported, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_prefill_engine_that_fails_is_replaced_by_another() {
    for protocol in Protocol::ALL {
        for fault in ["status=500", "status=503", "reset", "close", "stall"] {
            let policy = pool(json!({"prefill": {"routing": "round_robin"}, "timeouts": {"first_token": "5s"}}));
            let fleet = SplitFleet::start(protocol, &[&format!("--fault {fault}"), ""], &[""], policy).await;
            let body = with(long(1), "stream", true);
            assert_eq!(fleet.gate.post(CHAT, &body).await.content(), fleet.plain(CHAT, &body).await.content());
            let record = fleet.gate.last_record();
            assert_eq!(
                [&record["handoff"], &record["prefill_backend"]],
                ["handed_off", "http://p1"],
                "{protocol:?} {fault}"
            );
            assert_eq!(
                [&record["failures"][0]["backend"], &record["failures"][0]["purpose"]],
                ["http://p0", "prefill"]
            );
            assert_eq!([&record["attempts"], &fleet.gate.backend(0).await["failures"]], [1, 0]);
            fleet.assert_idle().await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn without_a_working_prefill_engine_a_nixl_decoder_does_it_all() {
    let fleet = SplitFleet::start(Nixl, &[""], &[""], pool(json!({"retry": {"attempts": 1}}))).await;
    // It has lost its connector, then fails, and then is dead.
    for (round, flags) in [Some(""), Some("--kv-transfer nixl --fault status=500"), None].into_iter().enumerate() {
        flags.map_or_else(|| fleet.gate.net().kill("p0"), |flags| drop(fleet.gate.net().engine("p0", flags)));
        assert_eq!(
            fleet.gate.post(CHAT, &long(round)).await.content(),
            fleet.plain(CHAT, &long(round)).await.content()
        );
    }
    assert!(fleet.gate.log()[0]["failures"][0]["error"].as_str().unwrap().contains("--kv-transfer-config"));
    assert_eq!(fleet.gate.post(CHAT, &long("down")).await.status, 200);
    assert_eq!(fleet.handoffs().await, json!({"failed": 3, "unavailable": 1}));
    assert_eq!(fleet.gate.admin("/readyz").await.status, 200);
    assert!(fleet.prefill_status().await["demand"].as_f64() > Some(0.0));
    fleet.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_prefill_engine_that_hangs_leaves_time_for_the_decoder() {
    let fleet = SplitFleet::start(Nixl, &["--fault stall"], &[""], json!({})).await;
    assert_eq!(fleet.gate.post(CHAT, &long(1)).header("x-sluicegate-timeout", "4s").await.status, 200);
    fleet.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn failed_transfers_open_the_prefill_engines_breaker_and_not_the_decoders() {
    let fleet = SplitFleet::start(Nixl, &[""], &[""], pool(json!({"breaker": {"failures": 3}}))).await;
    let mock = fleet.gate.net().mock("p0", []);
    let params =
        json!({"do_remote_prefill": true, "remote_host": "nowhere", "remote_port": 80, "remote_block_ids": [1]});
    mock.answer([Script::json(200, json!({"choices": [], "kv_transfer_params": params}).to_string()).after(ms(200))]);
    for user in 0..5 {
        assert_eq!(fleet.gate.post(CHAT, &with(long(user), "stream", user % 2 == 0)).await.status, 200);
    }
    assert_eq!(fleet.handoffs().await, json!({"failed": 3, "unavailable": 2}));
    assert_eq!(fleet.prefill_status().await["backends"][0]["breaker"], "open");
    assert_eq!(fleet.gate.backend(0).await["failures"], 0);
}

#[tokio::test(start_paused = true)]
async fn sglang_without_a_prefill_engine_is_refused_at_once_and_may_fall_back() {
    let fleet = SplitFleet::start(Sglang, &[""], &[""], json!({})).await;
    fleet.gate.net().kill("p0");
    sleep(secs(3)).await;
    fleet.gate.chat().await.assert_error(503, "no_backend", "pool `p/prefill`");
    assert_eq!(fleet.gate.ask("GET", "/health").await.status, 503);
    assert_eq!((fleet.decoders[0].counts().requests, &fleet.gate.backend(0).await["failures"]), (0, &json!(0)));
    let split = "{backends: d0, prefill: {backends: p0}, fallback: [{pool: q}]}";
    fleet.gate.core.reload(&format!("pools: {{p: {split}, q: {{backends: reference, models: other}}}}"));
    assert_eq!(fleet.gate.chat().await.backend(), "reference");
    fleet.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_decoder_that_fails_cancels_sglangs_prefill_and_is_retried() {
    let fleet =
        SplitFleet::start(Sglang, &[""], &["--fault status=500", ""], pool(json!({"routing": "round_robin"}))).await;
    assert_eq!(fleet.gate.post(CHAT, &long(1)).await.backend(), "d1");
    assert_eq!(
        [&fleet.gate.backend(0).await["failures"], &fleet.prefill_status().await["backends"][0]["failures"]],
        [1, 0]
    );
    fleet.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn sglangs_prefill_is_left_to_end_after_the_decoder_has_answered() {
    let net = Net::default();
    let (prefill, decoder) = (net.mock("p0", [Script::ok().after(secs(1))]), net.mock("d0", [Script::ok()]));
    let gate =
        net.gate("pools: {p: {backends: d0, prefill: {backends: p0, protocol: sglang, bootstrap_port: 9000}}}").await;
    assert_eq!(gate.chat().await.status, 200);
    sleep(ms(900)).await;
    assert_eq!(prefill.working(), 1);
    let sent = prefill.last().json();
    assert_eq!(
        (&sent, &sent["bootstrap_host"], &sent["bootstrap_port"]),
        (&decoder.last().json(), &json!("p0"), &json!(9000))
    );
    sleep(ms(200)).await;
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_rank_that_either_engine_lacks_costs_no_request() {
    for protocol in Protocol::ALL {
        let settings = json!({"ranks": 3, "routing": "round_robin", "retry": {"attempts": 1}});
        let policy = pool(with(settings, "prefill", json!({"ranks": 3, "routing": "round_robin"})));
        let fleet = SplitFleet::start(protocol, &["--ranks 2"], &["--ranks 2"], policy).await;
        for user in 0..4 {
            assert_eq!(fleet.gate.post(CHAT, &long(user)).await.status, 200, "{protocol:?}");
        }
        assert_eq!(fleet.handoffs().await, json!({"handed_off": 4}));
        assert_eq!(fleet.prefill_status().await["backends"][0]["ranks"].as_array().unwrap().len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_broken_stream_is_handed_off_again_and_paid_for_once() {
    for protocol in Protocol::ALL {
        let mut policy = pool(json!({"routing": "round_robin"}));
        (policy["limits"], policy["cache"]) =
            (json!({"tokens": {"rate": "1/day", "burst": 10_000}}), json!({"exact": {}}));
        let fleet = SplitFleet::start(protocol, &[""], &["--fault reset,after=3", ""], policy).await;
        let body = with(
            with(with(long(1), "stream", true), "temperature", 0),
            "stream_options",
            json!({"include_usage": true}),
        );
        let plain = fleet.plain(CHAT, &body).await;
        // The second is a replay.
        for _ in 0..2 {
            let answer = fleet.gate.post(CHAT, &body).header("idempotency-key", "once").await;
            assert_eq!((answer.content(), usage(&answer).0), (plain.content(), usage(&plain).0));
        }
        assert_eq!(fleet.handoffs().await, json!({"handed_off": 2}));
        assert_eq!(fleet.gate.status().await["limits"]["tokens_remaining"], (10_000 - usage(&plain).0 - 8) as f64);
        assert_eq!(fleet.gate.post(CHAT, &with(long(2), "temperature", 0)).await.status, 200);
        assert!(fleet.gate.post(CHAT, &with(long(2), "temperature", 0)).await.cached().starts_with("hit"));
        fleet.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn prefill_engines_are_discovered_and_keep_their_own_affinity_across_reloads() {
    let net = Net::default();
    for name in ["10.0.0.1", "10.0.0.2", "d0"] {
        net.engine(name, "--kv-transfer nixl");
    }
    net.name("prefill", &["10.0.0.1", "10.0.0.2"]);
    let policy = "pools: {p: {backends: d0, prefill: {discover: {dns: 'prefill:80'}, min_tokens: 0}}}";
    let gate = net.gate(policy).await;
    for round in 0..2 {
        for answer in try_join_all((0..6).map(|user| gate.post(CHAT, &long(user)).spawn())).await.unwrap() {
            assert_eq!(usage(&answer).1, 2000 * round);
        }
        gate.core.reload(policy);
    }
    assert_eq!(tally(gate.log().iter().map(|record| record["prefill_backend"].as_str().unwrap())).len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_prefill_engine_that_dies_with_many_legs_costs_no_request_and_no_decoder() {
    for protocol in Protocol::ALL {
        let policy = pool(json!({"retry": {"attempts": 2}, "prefill": {"min_tokens": 0}}));
        let fleet = SplitFleet::start(protocol, &["--prefill-rate 2000", ""], &[""], policy).await;
        let callers: Vec<_> =
            (0..12).map(|user| fleet.gate.post(CHAT, &with(long(user), "stream", true)).spawn()).collect();
        sleep(ms(100)).await;
        fleet.gate.net().kill("p0");
        assert!(try_join_all(callers).await.unwrap().iter().all(|answer| answer.text().ends_with(DONE)));
        assert_eq!(fleet.gate.backend(0).await["failures"], 0, "{protocol:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn sglang_tries_another_prefill_engine_if_the_decoder_cannot_reach_one() {
    let policy = pool(json!({"breaker": {"failures": 2}, "prefill": {"routing": "round_robin"}}));
    let fleet = SplitFleet::start(Sglang, &["", ""], &[""], policy).await;
    // It answers neither its leg in time, nor a decoder properly.
    fleet.gate.net().mock(
        "p0",
        [Script::ok().after(secs(300)), Script::bare(404), Script::ok().after(secs(300)), Script::bare(404)],
    );
    for user in 0..6 {
        assert_eq!(fleet.gate.post(CHAT, &long(user)).await.status, 200);
    }
    let engine = fleet.prefill_status().await["backends"][0].take();
    assert_eq!(
        [&engine["failures"], &engine["breaker"], &fleet.gate.backend(0).await["failures"]],
        [&json!(2), &json!("open"), &json!(0)]
    );
    fleet.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn one_decoder_that_cannot_fetch_does_not_shut_the_prefill_engine_out() {
    let policy = pool(json!({"routing": "round_robin", "breaker": {"failures": 1}}));
    let fleet = SplitFleet::start(Nixl, &[""], &["--fault status=500,every=2", ""], policy).await;
    fleet.gate.net().ask("d0", "POST", CHAT).body(chat("hi").to_string()).await;
    for user in 0..6 {
        assert_eq!(fleet.gate.post(CHAT, &long(user)).await.status, 200);
    }
    assert_eq!(fleet.handoffs().await, json!({"handed_off": 3, "failed": 3}));
}

#[tokio::test(start_paused = true)]
async fn a_prefill_that_falls_back_is_booked_on_its_decoder_and_a_refused_one_is_not() {
    let fleet = SplitFleet::start(Nixl, &["--fault status=500"], &[""], json!({})).await;
    let caller = fleet.gate.post(CHAT, &with(long(1), "stream", true)).spawn();
    sleep(ms(100)).await;
    assert_eq!(fleet.gate.backend(0).await["awaiting_first_token"], 1);
    caller.await.unwrap();

    let fleet = SplitFleet::start(Nixl, &[""], &["--fault status=503,first=1"], json!({})).await;
    assert_eq!(fleet.gate.post(CHAT, &long(1)).await.status, 200);
    assert_eq!(fleet.handoffs().await, json!({"handed_off": 2}));
}

#[tokio::test(start_paused = true)]
async fn a_hedge_avoids_the_slow_prefill_engine() {
    for protocol in Protocol::ALL {
        let policy = pool(json!({"retry": {"hedge_after": "500ms"}, "prefill": {"routing": "round_robin"}}));
        let fleet = SplitFleet::start(protocol, &["--fault stall", ""], &["", ""], policy).await;
        assert!(fleet.gate.post(CHAT, &with(long(1), "stream", true)).await.text().ends_with(DONE));
        let record = fleet.gate.last_record();
        assert!(record["prefill_backend"] != "http://p0" && record["ttft_ms"].as_f64() < Some(800.0), "{record}");
        fleet.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_sidecar_that_refuses_a_leg_is_named_as_the_cause() {
    for (decoder, prefill, blamed) in [("sidecar", "b", 0), ("b", "sidecar", 1)] {
        let net = Net::default();
        drop(["a", "b"].map(|name| net.engine(name, "--kv-transfer nixl")));
        let _sidecar = net.named_gate("sidecar", "pools: {p: {backends: a}}").await;
        let gate = net.gate(&format!("pools: {{p: {{backends: {decoder}, prefill: {{backends: {prefill}}}}}}}")).await;
        assert_eq!(gate.post(CHAT, &long(1)).await.status, 200);
        assert!(gate.last_record()["failures"][0]["error"].as_str().unwrap().contains("sidecar's own policy"));
        assert_eq!(gate.status().await["pools"]["p"]["prefill"]["backends"][0]["failures"], blamed);
    }
}

#[test]
fn mistakes_in_the_section_are_named() {
    for (prefill, message) in [
        ("{}", "prefill.backends: needs at least one address"),
        ("{backends: [b, b]}", "listed twice"),
        ("{backends: a}", "cannot hand over to itself"),
        ("{discover: {}}", "either `kubernetes` or `dns`"),
        ("{backends: b, protocol: mooncake}", "nixl"),
        ("{backends: b, min_tokens: -1}", "`auto` or a number of tokens"),
        ("{backends: b, bootstrap_port: 0}", "from 1 to 65535"),
        ("{backends: b, ranks: 0}", "from 1 to 1024"),
        ("{backends: b, protocol: nixl, bootstrap_port: 1}", "only SGLang uses"),
    ] {
        let error =
            format!("pools: {{p: {{backends: a, prefill: {prefill}}}}}").parse::<sluicegate::Policy>().unwrap_err();
        assert!(error.to_string().contains(message), "{error}");
    }
}
