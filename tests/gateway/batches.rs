//! Running a batch.

use std::{fs, io::Write};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn each_line_goes_through_the_stack_as_its_tenant_in_the_batch_class() {
    let net = Net::default();
    let pretty = "{\r\n  \"choices\": [{\"message\": {\"content\": \"hi\"}, \"finish_reason\": \"stop\"}],\n  \"usage\": {\"prompt_tokens\": 1000, \"completion_tokens\": 0}\n}";
    let (engine, _other) = (net.mock("a", [Script::json(200, pretty)]), net.mock("b", [Script::error(400)]));
    let policy = json!({
        "pools": {"p": {"backends": "a", "models": ["m", "secret"]}, "q": {"backends": "b", "models": "picky"}},
        "routes": {"model": "auto", "when": {"headers": {"x-team": "red"}, "priorities": "batch"}, "to": "m"},
        "tenants": {"t": {"api_keys": {"key": "k", "name": "ci"}, "priority": "interactive", "models": ["m", "picky"]}},
        "prices": {"*": {"input": 1000}}, "cache": {"exact": {}},
    });
    let site = JobSite::start(&net, policy).await;
    let models = ["auto", "m", "picky", "secret", "absent"];
    let file = site
        .upload(
            models.map(|model| line(model, &with(cold("hi"), "model", model))).concat() + &line("again", &cold("hi")),
        )
        .await
        .json();
    let batch = json!({"input_file_id": file["id"], "endpoint": CHAT, "metadata": {"night": "1"}});
    let created =
        site.post("/v1/batches", &batch).key("k").header("x-team", "red").header("cookie", "private").await.json();
    let ended = site.ended(&format!("/v1/batches/{}", created["id"].as_str().unwrap())).await;
    assert_eq!([&created["status"], &ended["status"], &ended["metadata"]["night"]], ["validating", "completed", "1"]);
    let results = site.results(&ended).await;
    assert_eq!(models.map(|model| results[model]["response"]["status_code"].clone()), [200, 200, 400, 403, 404]);
    assert_eq!(results["m"]["response"]["body"], serde_json::from_str::<Value>(pretty).unwrap());
    let sent = engine.last();
    let headers = ["x-sluicegate-priority", "x-tenant", "authorization", "cookie"].map(|name| sent.header(name));
    assert_eq!((engine.calls(), headers), (1, [Some("batch"), Some("t"), None, None]));
    let logged = site
        .log()
        .into_iter()
        .find(|record| record["request_id"] == results["picky"]["response"]["request_id"])
        .unwrap();
    assert_eq!([&logged["job"], &logged["key"]], [&created["id"], &json!("ci")]);
    let usage = site.admin("/usage?by=key").await.json()["rows"][0].take();
    assert_eq!([&usage["key"], &usage["cost"], &usage["cache_hits"]], [&json!("ci"), &json!(1), &json!(2)]);
    for (series, value) in [
        ("batch_lines_total{result=\"failed\",tenant=\"t\"}", "3"),
        ("jobs_total{kind=\"batch\",status=\"completed\"}", "1"),
        ("request_duration_seconds_count", "0"),
    ] {
        assert_eq!(site.metric(&format!("sluicegate_{series}")).await.abs().to_string(), value, "{series}");
    }
    site.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn every_endpoint_is_served() {
    let net = Net::default();
    net.engine("a", "");
    let site = JobSite::start(&net, json!({})).await;
    let body =
        json!({"model": "m", "prompt": "hi", "input": "hi", "messages": chat("hi")["messages"], "max_tokens": 2});
    for endpoint in [CHAT, "/v1/completions", "/v1/embeddings", "/v1/responses", "/v1/messages"] {
        let batch = site.submit_with(line(0, &body).replace(CHAT, endpoint), json!({"endpoint": endpoint})).await;
        assert_eq!(summary(&site.ended(&batch).await), json!(["completed", 1, 0]), "{endpoint}");
    }
    for (name, value, cause) in [
        ("endpoint", json!("/v1/images"), "`endpoint` must"),
        ("completion_window", json!("soon"), "duration"),
        ("metadata", json!({"a": 1}), "`metadata`"),
    ] {
        let batch = with(json!({"input_file_id": "f", "endpoint": CHAT}), name, value);
        site.post("/v1/batches", &batch).await.assert_error(400, "invalid_request", cause);
    }
}

#[tokio::test(start_paused = true)]
async fn a_file_as_people_save_it_gives_the_same_results() {
    let net = Net::default();
    net.engine("a", "");
    let site = JobSite::start(&net, json!({})).await;
    let clean = line("é😀", &chat("naïve 😀")) + &lines(2);
    let utf16 =
        |encode: fn(u16) -> [u8; 2]| format!("\u{feff}{clean}").encode_utf16().flat_map(encode).collect::<Vec<_>>();
    let texts = [
        clean.clone(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n")),
        clean.replace('\n', "\n \n\n\u{feff}"),
        clean.replace('\n', "\r"),
        clean.trim_end().to_owned(),
    ];
    let mut answers = Vec::new();
    for content in texts.map(String::into_bytes).into_iter().chain([utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]) {
        let results = site.results(&site.ended(&site.submit(content).await).await).await;
        answers.push(
            results
                .into_iter()
                .map(|(id, result)| (id, result["response"]["body"]["choices"].clone()))
                .collect::<Vec<_>>(),
        );
    }
    assert!(
        answers[0].len() == 3 && answers[0][2].0 == "é😀" && answers.iter().all(|answer| *answer == answers[0]),
        "{answers:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn each_mistake_is_named_by_its_line_and_nothing_is_run() {
    let net = Net::default();
    let engine = net.mock("a", [Script::ok()]);
    let site = JobSite::start(&net, json!({"server": {"max_body": "10KiB"}})).await;
    let good = |id| line(id, &chat("hi"));
    let mistakes = [
        (good("0"), "duplicate_custom_id", "line 1 has"),
        (good("a").replace(CHAT, "/v1/embeddings"), "mismatched_url", "/v1/embeddings"),
        (good("b").replace("POST", "GET"), "invalid_method", "POST"),
        (good("c").replace("\"c\"", "7"), "invalid_custom_id", "must be a string"),
        (good("h").replace("body", "params"), "invalid_json_line", "and `body`"),
        (good("i").replace("\"m\"", "NaN"), "invalid_json_line", "near `NaN"),
        (good("d")[..30].to_owned() + "\n", "invalid_json_line", "on one line"),
        ("[1]\n".to_owned(), "invalid_json_line", "one JSON object"),
        (line("e", &json!("text")), "invalid_body", "object"),
        (line("f", &streamed("hi")), "invalid_body", "`stream`"),
        (line("g", &chat(&text(0, 5000))), "line_too_long", "server.max_body"),
        (good(""), "invalid_custom_id", "from 1 to 512"),
    ];
    let content = format!("{}\r\n{}", lines(1), mistakes.iter().map(|mistake| &*mistake.0).collect::<String>());
    let batch = site.ended(&site.submit([content.as_bytes(), b"{\"caf\xe9\": 1}"].concat()).await).await;
    let expected =
        mistakes.into_iter().map(|(_, code, message)| (code, message)).chain([("invalid_json_line", "not UTF-8")]);
    for ((line, (code, message)), at) in (3..).zip(expected).zip(0..) {
        let error = &batch["errors"]["data"][at];
        assert!(
            error["line"] == line && error["code"] == code && error["message"].as_str().unwrap().contains(message),
            "{error}"
        );
    }
    assert_eq!((summary(&batch), engine.calls()), (json!(["failed", 0, 0]), 0));
    let too_many: String = (0..50_001).map(|id| line(id, &json!({}))).collect();
    for (content, code) in [("\n\n".to_owned(), "empty_file"), (too_many, "too_many_lines")] {
        assert_eq!(site.ended(&site.submit(content).await).await["errors"]["data"][0]["code"], code);
    }
}

#[tokio::test(start_paused = true)]
async fn it_waits_out_a_full_queue_an_empty_budget_and_a_pool_that_is_down() {
    let no_queue = json!({"p": {"backends": "a", "concurrency": 2, "queue": {"max_requests": 0}, "fallback": {"pool": "q"}}, "q": {"backends": "b"}});
    let limits = [
        json!({"tokens": "300/min"}),
        json!({"requests": "5/s"}),
        json!({"concurrent": 2}),
        json!({"cost": "600/hour"}),
    ];
    for policy in limits
        .into_iter()
        .map(|limits| json!({"limits": limits, "prices": {"*": {"input": "1M"}}}))
        .chain([json!({"pools": no_queue})])
    {
        let net = Net::default();
        let fallback = net.mock("b", [Script::ok()]);
        let site = JobSite::start(&net, policy.clone()).await;
        let batch = site.submit(lines(100)).await;
        sleep(secs(150)).await;
        assert!(site.metric("sluicegate_demand{pool=\"p\"}").await >= 1.0, "{policy}");
        assert!(site.status().await["batches"]["open"][0]["waiting_for"].is_string());
        let engine = net.engine("a", "");
        sleep(secs(if policy["limits"]["cost"].is_null() { 0 } else { 3000 })).await;
        assert_eq!(summary(&site.ended(&batch).await), json!(["completed", 100, 0]), "{policy}");
        assert_eq!((engine.counts().requests, fallback.calls()), (100, 0));
        site.assert_idle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn it_leaves_slots_and_budgets_for_those_who_are_waiting() {
    for limits in [json!({}), json!({"concurrent": 12}), json!({"requests": "8/s"}), json!({"tokens": "1000/s"})] {
        let net = Net::default();
        net.engine("a", "--seats 16 --decode-rate 10");
        let site = JobSite::start(&net, json!({"limits": limits})).await;
        site.submit((0..2000).map(|id| line(id, &with(chat(&text(id, 50)), "max_tokens", 30))).collect::<String>())
            .await;
        sleep(secs(5)).await;
        for turn in 0..20 {
            let began = Instant::now();
            let open = site.post(CHAT, &with(streamed("hi"), "max_tokens", 5)).open().await;
            assert!(
                open.answer.status == 200 && (turn < 5 || began.elapsed() < ms(50)),
                "{limits} {turn} {:?}",
                began.elapsed()
            );
            open.finish().await;
            sleep(secs(1)).await;
        }
        assert!(site.status().await["batches"]["open"][0]["completed"].as_u64() > Some(50), "{limits}");
    }
}

#[tokio::test(start_paused = true)]
async fn lines_with_a_common_prefix_run_together() {
    let net = Net::default();
    let _engines = ["a", "b"].map(|name| net.engine(name, "--seats 4 --cache-tokens 8000"));
    let site = JobSite::start(&net, json!({"pools": {"p": {"backends": ["a", "b"]}}})).await;
    let about = |id| line(id, &talk(&[text(id % 30, 1000), format!("question {id}")]));
    site.ended(&site.submit((0..300).map(about).collect::<String>()).await).await;
    let total = site.admin("/usage").await.json()["total"].take();
    assert!(total["cached_tokens"].as_f64().unwrap() > 0.75 * total["input_tokens"].as_f64().unwrap(), "{total}");
}

#[tokio::test(start_paused = true)]
async fn a_pool_that_is_down_holds_up_only_its_own_lines() {
    let net = Net::default();
    net.engine("a", "");
    let site =
        JobSite::start(&net, json!({"pools": {"p": {"backends": "a"}, "q": {"backends": "b", "models": "cold"}}}))
            .await;
    let cold: String = (1000..1200).map(|id| line(id, &with(chat("hi"), "model", "cold"))).collect();
    let batch = site.submit_with(cold + &lines(100), json!({"endpoint": CHAT, "completion_window": "5m"})).await;
    let ended = site.ended(&batch).await;
    assert_eq!(
        (summary(&ended), site.results(&ended).await["1000"]["error"]["code"].clone()),
        (json!(["expired", 100, 200]), json!("batch_expired"))
    );
    site.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn cancelling_stops_the_engines_and_keeps_what_is_done() {
    let net = Net::default();
    let engine = net.engine("a", "--seats 4 --decode-rate 8");
    let site = JobSite::start(&net, json!({})).await;
    let mut batches = Vec::new();
    for _ in 0..5 {
        batches.push(site.submit(lines(200)).await);
    }
    sleep(secs(20)).await;
    assert_eq!(summary(&site.get(&batches[4]).await.json()), json!(["in_progress", 0, 0]));
    for path in batches.iter().rev() {
        assert_eq!(site.ask("POST", &format!("{path}/cancel")).key("k").await.json()["status"], "cancelling");
        let ended = site.ended(path).await;
        assert_eq!((&ended["status"], site.results(&ended).await.len()), (&json!("cancelled"), 200));
        assert_eq!(site.ask("POST", &format!("{path}/cancel")).key("k").await.json(), ended);
    }
    assert!(site.get(&batches[0]).await.json()["request_counts"]["completed"].as_u64() > Some(0));
    assert_eq!((engine.counts().running, engine.counts().waiting), (0, 0));
    site.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn after_a_crash_only_the_lines_in_flight_are_run_again() {
    let net = Net::default();
    let engine = net.engine("a", "--seats 4 --decode-rate 8");
    let mut site = JobSite::start(&net, json!({"pools": {"p": {"backends": "a", "concurrency": 4}}})).await;
    let batch = site.submit(lines(200)).await;
    for torn in [&b"{\"id\":\"batch_req_"[..], &[0; 4096], b""] {
        sleep(ms(7300)).await;
        let files = fs::read_dir(site.folder.path().join("jobs")).unwrap().map(|entry| entry.unwrap().path());
        for output in files.filter(|path| path.to_string_lossy().contains("output")) {
            fs::File::options().append(true).open(output).unwrap().write_all(torn).unwrap();
        }
        site = site.crash().await;
    }
    let results = site.results(&site.ended(&batch).await).await;
    assert!(results.len() == 200 && (200..=212).contains(&engine.counts().requests), "{}", engine.counts().requests);
    for (id, result) in results {
        let direct =
            net.ask("a", "POST", CHAT).body(with(chat(&format!("question {id}")), "max_tokens", 8).to_string()).await;
        assert_eq!(result["response"]["body"]["choices"], direct.json()["choices"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_drain_finishes_the_lines_in_flight_and_starts_no_more() {
    let net = Net::default();
    let engine = net.engine("a", "--seats 4 --decode-rate 1");
    let site = JobSite::start(&net, json!({"pools": {"p": {"backends": "a", "concurrency": 4}}})).await;
    let batch = site.submit(lines(20)).await;
    sleep(secs(9)).await;
    site.admin_post("/drain").await;
    assert_eq!((site.admin("/drained").await.text(), engine.counts().completed), ("drained\n", 8));
    let site = site.crash().await;
    assert_eq!((summary(&site.ended(&batch).await), engine.counts().requests), (json!(["completed", 20, 0]), 20));
}

#[tokio::test(start_paused = true)]
async fn engines_that_die_cost_no_line_and_a_line_that_kills_them_is_given_up() {
    let net = Net::default();
    let site = JobSite::start(&net, json!({})).await;
    let batch = site.submit(lines(100)).await;
    for _ in 0..2 {
        net.engine("a", "--seats 4 --decode-rate 8");
        sleep(secs(9)).await;
        net.kill("a");
        sleep(secs(20)).await;
    }
    net.engine("a", "");
    assert_eq!(summary(&site.ended(&batch).await), json!(["completed", 100, 0]));
    let broken = net.mock("a", [Script::dropped()]);
    let ended = site.ended(&site.submit(lines(1)).await).await;
    assert!(
        site.results(&ended).await["0"]["response"]["status_code"] == 502 && broken.calls() <= 9,
        "{}",
        broken.calls()
    );
}

#[tokio::test(start_paused = true)]
async fn a_batch_waits_for_its_tenant_to_come_back_and_fails_if_its_input_is_lost() {
    let net = Net::default();
    let mut site = JobSite::start(&net, json!({"tenants": {"t": {"api_keys": "k"}}})).await;
    let batch = site.submit(lines(200)).await;
    site.reload("tenants", json!({}));
    sleep(secs(70)).await;
    let engine = net.engine("a", "");
    sleep(secs(70)).await;
    assert_eq!(engine.counts().requests, 0);
    site.reload("tenants", json!({"t": {"api_keys": "k"}}));
    assert_eq!(summary(&site.ended(&batch).await), json!(["completed", 200, 0]));
    net.kill("a");
    let batch = site.submit(lines(3)).await;
    sleep(secs(5)).await;
    fs::remove_dir_all(site.folder.path().join("jobs")).unwrap();
    assert_eq!(site.crash().await.ended(&batch).await["errors"]["data"][0]["code"], "input_lost");
}

#[tokio::test(start_paused = true)]
async fn a_batch_whose_pool_is_down_takes_nothing_from_anyone() {
    let net = Net::default();
    net.engine("a", "");
    let pools = json!({"p": {"backends": "a"}, "q": {"backends": "b", "models": "cold"}});
    let limits = json!({"requests": "100/day", "concurrent": 1, "pools": {"q": {"requests": "10/day"}}});
    let site =
        JobSite::start(&net, json!({"pools": pools, "limits": limits, "server": {"max_buffered": "1MiB"}})).await;
    site.submit((0..40).map(|id| line(id, &with(chat(&text(id, 15_000)), "model", "cold"))).collect::<String>()).await;
    sleep(secs(600)).await;
    let status = site.status().await;
    assert!(
        status["limits"]["requests_remaining"] == 98.0 && status["limits"]["pools"]["q"]["requests_remaining"] == 10.0,
        "{status}"
    );
    assert!(
        status["batches"]["open"][0]["waiting_for"].to_string().contains("no backend of pool `q` is up"),
        "{status}"
    );
    site.submit(lines(5)).await;
    sleep(secs(20)).await;
    assert_eq!(site.status().await["batches"]["ended"]["batch"]["completed"], 1);
    let outcomes = site
        .log()
        .into_iter()
        .filter(|record| record["job"].is_string())
        .map(|record| record["outcome"].as_str().unwrap().to_owned());
    assert_eq!(tally(outcomes).into_keys().collect::<Vec<_>>(), ["deferred", "ok"]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_can_be_watched_and_cancelled_whatever_it_has_spent() {
    let net = Net::default();
    net.engine("a", "");
    let site = JobSite::start(&net, json!({"limits": {"requests": "20/h"}})).await;
    let batch = site.submit(lines(40)).await;
    sleep(secs(30)).await;
    let mut polls = 0;
    while site.get(&batch).await.status == 200 {
        polls += 1;
    }
    assert_eq!(
        (polls, site.ask("POST", &format!("{batch}/cancel")).key("k").await.json()["status"].take()),
        (5, json!("cancelling"))
    );
}
