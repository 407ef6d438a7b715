//! Usage totals, and the data folder that keeps them and the budgets.

use futures_util::future::try_join_all;
use tempfile::TempDir;

use crate::support::*;

const PRICES: &str = "prices: {m: {input: 0.6, cached_input: 0.06, output: 2.4}, s: {input: 0.1, output: 0.2}}";

async fn csv(gate: &Gate, by: &str) -> Vec<String> {
    gate.admin(&format!("/usage?format=csv&by={by}")).await.text().lines().skip(1).map(str::to_owned).collect()
}

#[tokio::test(start_paused = true)]
async fn usage_is_priced_by_the_model_that_answered() {
    set_time("2027-01-31T12:00:00Z");
    let net = Net::default();
    let (first, _second) = (net.mock("a", [using(1000, 600, 50)]), net.mock("b", [using(1000, 0, 10)]));
    let pools = "pools: {p: {backends: a, models: m, fallback: {pool: q, model: s}}, q: {backends: b, models: s}}";
    let tenants = "tenants: {t: {api_keys: [{key: k, name: ci}, bare]}}, telemetry: {access_log: false}";
    let gate = net.gate(&format!("{{{pools}, {PRICES}, {tenants}}}")).await;
    for key in ["k", "k", "bare"] {
        gate.chat().key(key).await;
    }
    for status in [400, 500] {
        first.answer([Script::error(status)]);
        gate.chat().key("k").await;
    }
    let rows = [
        "2027-01-31,t,,m,p,1,1000,600,50,0.000396,0,0,0.000324",
        "2027-01-31,t,ci,m,p,2,2000,1200,100,0.000792,0,0,0.000648",
        "2027-01-31,t,ci,s,q,1,1000,0,10,0.000102,0,0,0",
    ];
    assert_eq!(csv(&gate, "day,tenant,key,model,pool").await, rows);
    let row = json!({"tenant": "t", "model": "s", "requests": 1, "input_tokens": 1000, "cached_tokens": 0, "output_tokens": 10,
        "cost": 0.000_102, "cache_hits": 0, "saved_tokens": 0, "saved_cost": 0});
    assert_eq!(gate.admin("/usage?from=&to=").await.json()["rows"][1], row);
    assert_eq!(csv(&gate, "month&tenant=t").await, ["2027-01,4,4000,1800,160,0.00129,0,0,0.000972"]);
    assert!(csv(&gate, "month&tenant=u").await.is_empty());
    for (series, value) in [
        ("usage_cost_total{model=\"m\",tenant=\"t\"}", "0.001188"),
        ("usage_tokens_total{kind=\"output\",model=\"s\"", "10"),
        ("model_request_duration_seconds_count{model=\"s\",tenant=\"t\"}", "1"),
    ] {
        assert_eq!(gate.metric(&format!("sluicegate_{series}")).await.to_string(), value);
    }
}

#[tokio::test(start_paused = true)]
async fn a_gateway_behind_that_falls_back_names_the_model_to_price() {
    let (gate, _mock) = under(PRICES, [using(1000, 0, 0).header("x-sluicegate-model", "s")]).await;
    gate.chat().await;
    assert_eq!(csv(&gate, "model").await, ["s,1,1000,0,0,0.0001,0,0,0"]);
}

#[tokio::test(start_paused = true)]
async fn hits_and_replays_cost_nothing_and_hits_count_as_saved() {
    let (gate, _mock) = under(&format!("{PRICES}, cache: {{exact: {{}}}}"), [using(1000, 0, 100).after(secs(1))]).await;
    try_join_all((0..3).map(|_| gate.post(CHAT, &cold("hi")).spawn())).await.unwrap();
    gate.post(CHAT, &cold("hi")).await;
    for _ in 0..2 {
        gate.chat().header("idempotency-key", "once").await;
    }
    assert_eq!(csv(&gate, "model").await, ["m,5,2000,0,200,0.00168,3,3300,0.00252"]);
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_leaves_pays_for_what_was_done() {
    let (gate, _mock) = under(PRICES, [Script::events().send(delta("a") + &delta("b")).hang()]).await;
    drop(tokio::time::timeout(secs(5), gate.post(CHAT, &streamed(&"word".repeat(96)))).await);
    settle().await;
    assert_eq!(csv(&gate, "pool").await, ["p,1,100,0,2,0.0000648,0,0,0"]);
}

#[tokio::test(start_paused = true)]
async fn names_from_callers_stay_text_and_are_bounded() {
    let (gate, _mock) =
        under("prices: {}, identity: {}, tenants: {default: {}}, telemetry: {access_log: false}", [Script::ok()]).await;
    for model in 0..1100 {
        gate.post(CHAT, &with(chat("hi"), "model", model.to_string())).tenant("noisy").await;
    }
    gate.post(CHAT, &with(chat("hi"), "model", "@a,\"b\"")).tenant("=1+1").await;
    let rows = csv(&gate, "tenant,model").await;
    assert_eq!(rows[..2], ["'=1+1,\"'@a,\"\"b\"\"\",1,7,0,3,0,0,0,0", "noisy,(other),50,350,0,150,0,0,0,0"]);
    let metrics = gate.admin("/metrics").await;
    let series = metrics.text().lines().filter(|line| line.starts_with("sluicegate_usage_requests_total")).count();
    assert_eq!(
        (rows.len(), series, metrics.metric("sluicegate_usage_requests_total").to_string()),
        (1052, 33, "1101".to_owned())
    );
}

#[tokio::test(start_paused = true)]
async fn tenants_beyond_a_days_bound_are_counted_under_their_entry() {
    let (gate, _mock) = under("prices: {}, identity: {max_tenants: 2}, tenants: {default: {}}", [Script::ok()]).await;
    for number in (0..20).chain([0]) {
        assert_eq!(gate.chat().tenant(&format!("t{number}")).await.status, 200);
        sleep(secs(1)).await;
    }
    let rows = csv(&gate, "tenant").await;
    assert!(rows.len() == 10 && rows[0].starts_with("default,11,") && rows[1].starts_with("t0,2,"), "{rows:?}");
}

#[tokio::test(start_paused = true)]
async fn the_route_needs_what_a_post_needs_and_names_a_wrong_parameter() {
    let (gate, _mock) = under("prices: {}, server: {admin_token: secret}", [Script::ok()]).await;
    assert_eq!(gate.admin("/usage").await.status, 401);
    for (query, message) in [
        ("by=team", "`by` takes month, day"),
        ("from=01/02/2027", "not a day"),
        ("from=2027-02-30", "not a day"),
        ("from=2027-02&to=2027-01", "is after"),
        ("form=2027-02", "`form` is unknown"),
        ("format=xml", "`format` is"),
    ] {
        let answer = gate.admin(&format!("/usage?{query}")).key("secret").await;
        assert!(answer.status == 400 && answer.text().contains(message), "{}", answer.text());
    }
    assert_eq!(gate.admin("/usage?from=1970-01&to=9999-12").key("secret").await.json()["rows"], json!([]));
    gate.core.reload("pools: {p: {backends: a}}");
    assert!(gate.admin("/usage").await.text().contains("usage is not counted"));
    assert!(!gate.admin("/metrics").await.text().contains("sluicegate_usage"));
}

fn keeping(folder: &TempDir, backend: impl std::fmt::Display) -> String {
    let limits =
        "requests: [100/s, 10/day], tokens: {rate: 1/day, burst: 9000}, cost: 5/year, models: {m: {requests: 7/day}}";
    let tenants = format!("identity: {{}}, tenants: {{default: {{limits: {{{limits}}}}}}}");
    format!(
        "{{server: {{data_dir: '{}'}}, pools: {{p: {{backends: '{backend}'}}}}, {PRICES}, {tenants}}}",
        folder.path().display()
    )
}

#[tokio::test]
async fn quotas_and_usage_survive_a_kill_and_a_drain() {
    let folder = TempDir::new().unwrap();
    let policy = keeping(&folder, Mock::new([using(1000, 0, 0)]).listen().await);
    let mut gateway = Process::gateway(&policy);
    for (signal, sent) in [("KILL", 3), ("INT", 6)] {
        for _ in 0..3 {
            assert_eq!(gateway.chat(&chat("hi")).tenant("default").await.status, 200);
        }
        let before = gateway.admin("/status").await.json()["tenants"].take();
        if signal == "KILL" {
            let saved = rusqlite::Connection::open(folder.path().join("sluicegate.db")).unwrap();
            let count = |query| saved.query_row(query, [], |row| row.get::<_, i64>(0)).unwrap_or(0);
            eventually(async || count("SELECT sum(requests) FROM usage") == sent).await;
            // The balances of the last request may be in the write after that of its usage.
            eventually(async || count("SELECT count(*) FROM balances WHERE json LIKE '%\"0.0018\"%'") == 1).await;
        }
        gateway.signal(signal);
        gateway.child.wait().unwrap();
        gateway = Process::gateway(&policy);
        assert_eq!(gateway.admin("/status").await.json()["tenants"], before);
        let usage = sluicegate(&[
            "usage",
            "--format",
            "json",
            "--from",
            "2020-01",
            "--admin",
            &gateway.admin_address().to_string(),
        ])
        .output();
        let usage: Value = serde_json::from_str(&outcome(&usage.unwrap()).unwrap()).unwrap();
        assert_eq!([&usage["rows"][0]["requests"], &usage["kept_in"]], [&json!(sent), &json!("data_dir")]);
    }
    assert_eq!(gateway.chat(&chat("hi")).tenant("default").await.status, 200);
    gateway.chat(&chat("hi")).tenant("default").await.assert_error(429, "rate_limited", "models.m.requests");
}

#[tokio::test(start_paused = true)]
async fn a_restart_refills_buckets_only_for_the_time_that_has_passed() {
    let folder = TempDir::new().unwrap();
    for (time, expected) in [("2027-01-01T00:00:00Z", 7), ("2027-01-01T01:00:00Z", 0), ("2027-01-01T12:00:00Z", 3)] {
        set_time(time);
        let net = Net::default();
        net.mock("a", [Script::ok()]);
        let gate = net.gate(&keeping(&folder, "a")).await;
        let answers = try_join_all((0..9).map(|_| gate.chat().tenant("unlisted").spawn())).await.unwrap();
        assert_eq!(answers.iter().filter(|answer| answer.status == 200).count(), expected, "{time}");
        sleep(secs(1)).await;
        for host in ["gateway", "gateway-admin"] {
            net.kill(host);
        }
        drop(gate);
        settle().await;
    }
}

#[tokio::test(start_paused = true)]
async fn the_balances_of_tenants_that_callers_name_do_not_pile_up() {
    let (folder, net) = (TempDir::new().unwrap(), Net::default());
    set_time("2027-01-01T00:00:00Z");
    net.mock("a", [Script::ok()]);
    let (server, tenants) = (json!({"data_dir": folder.path()}), json!({"default": {"limits": {"requests": "1/s"}}}));
    let policy = json!({"server": server, "pools": {"p": {"backends": "a"}}, "identity": {}, "tenants": tenants});
    let gate = net.gate(&policy.to_string()).await;
    for number in 0..50 {
        assert_eq!(gate.chat().tenant(&format!("t{number}")).await.status, 200);
    }
    let saved = rusqlite::Connection::open(folder.path().join("sluicegate.db")).unwrap();
    for (wait, expected) in [(1, 50), (30, 0)] {
        sleep(secs(wait)).await;
        let count = saved.query_row("SELECT count(*) FROM balances", [], |row| row.get::<_, i64>(0));
        assert_eq!(count.unwrap(), expected);
    }
}

#[test]
fn a_folder_that_is_in_use_damaged_or_too_new_is_refused_with_the_cause() {
    let folder = TempDir::new().unwrap();
    let (file, database) = (folder.path().join("policy.yaml"), folder.path().join("sluicegate.db"));
    std::fs::write(&file, "{server: {data_dir: .}, pools: {p: {backends: '127.0.0.1:1'}}}").unwrap();
    let serve = || {
        let mut command = sluicegate(&["serve", "--listen", "0", "--admin", "0", "--policy"]);
        command.arg(&file);
        command
    };
    let problem = || outcome(&serve().output().unwrap()).unwrap_err();
    let first = Process::start(&mut serve());
    assert!(problem().contains("another gateway is using it"));
    drop(first);
    rusqlite::Connection::open(&database).unwrap().pragma_update(None, "user_version", 99).unwrap();
    assert!(problem().contains("needs a later release"));
    std::fs::write(&database, "something else, of some length").unwrap();
    assert!(problem().contains("not a database"));
}
