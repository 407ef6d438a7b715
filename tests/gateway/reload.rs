//! A policy that changes while the gateway runs.

use std::{fs, os::unix::fs::symlink, path::Path};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_hundred_reloads_under_load_lose_nothing() {
    let policy = |round: usize| {
        let (backends, pool) = (["[a, b]", "[b, c]", "[c, a, b]"][round % 3], ["p", "q"][round / 10 % 2]);
        let concurrency = ["auto", "2"][round % 2];
        format!(
            "{{pools: {{{pool}: {{backends: {backends}, concurrency: {concurrency}}}}},
               tenants: {{t: {{api_keys: [k, key-{round}], weight: {}, limits: {{tokens: {{rate: 1/day, burst: 1M}}}}}}}}}}",
            1 + round % 4
        )
    };
    let net = Net::default();
    let engines = ["a", "b", "c"].map(|name| net.engine(name, "--seats 4 --decode-rate 5"));
    let gate = std::sync::Arc::new(net.gate(&policy(0)).await);
    let traffic = offer(&gate, 10.0, 30.0, |gate, random| {
        let stream = random.bool();
        gate.post(CHAT, &sized(random, 20, 5, stream)).key("k")
    });
    for round in 1..=100 {
        sleep(ms(300)).await;
        gate.core.reload(&policy(round));
    }
    let fates = traffic.await.unwrap();
    assert!(fates.len() > 250 && fates.iter().all(|fate| fate.status == 200 && fate.tokens > 0), "{fates:?}");
    assert_eq!(engines.iter().map(|engine| engine.counts().requests).sum::<u64>(), fates.len() as u64);

    gate.assert_idle().await;
    let (status, spent) = (gate.status().await, fates.iter().map(|fate| fate.tokens).sum::<u64>());
    assert_eq!(status["tenants"]["t"]["tokens_remaining"], json!(1e6 - spent as f64));
    assert_eq!(status["reloads"]["applied"], 100);
}

#[tokio::test(start_paused = true)]
async fn balances_breakers_and_counts_survive() {
    let policy = |more: &str| {
        format!(
            "{{pools: {{p: {{backends: [a, b], routing: round_robin, breaker: {{failures: 1, cooldown: 1h}}}}}}, limits: {{requests: 2/day}}, {more}}}"
        )
    };
    let net = Net::default();
    net.mock("a", [Script::error(500)]);
    net.mock("b", [Script::events().send(delta("a")).sleep(secs(5)).send([STOP, DONE].concat())]);
    let gate = net.gate(&policy("")).await;
    let open = gate.stream().open().await;
    let before = gate.status().await;
    assert_eq!(before["pools"]["p"]["backends"][0]["breaker"], "open");

    gate.core.reload(&policy("aliases: {x: y}"));
    let after = gate.status().await;
    assert_eq!([&before["pools"], &before["limits"]], [&after["pools"], &after["limits"]]);
    assert!(open.finish().await.text().ends_with(DONE));
    assert_eq!([gate.stream().await.status, gate.stream().await.status], [200, 429]);
}

#[tokio::test(start_paused = true)]
async fn a_bad_file_leaves_the_old_policy_in_force_and_shows() {
    let (gate, _mock) = under("tenants: {a: {api_keys: old}}", [Script::ok()]).await;
    gate.core.reload("{pools: {p: {backends: a}}, tenant: {a: {api_keys: new}}}");
    assert_eq!([gate.chat().key("old").await.status, gate.chat().key("new").await.status], [200, 401]);
    assert!(gate.status().await["reloads"]["problem"].as_str().unwrap().contains("did you mean `tenants`?"));
    assert_eq!(gate.metric("sluicegate_policy_stale").await, 1.0);

    gate.core.reload("{pools: {p: {backends: a}}, tenants: {a: {api_keys: new}}, server: {workers: 2}}");
    assert_eq!([gate.chat().key("old").await.status, gate.chat().key("new").await.status], [401, 200]);
    let reloads = json!({"applied": 1, "failed": 1, "problem": null, "needs_restart": ["server.workers"]});
    assert_eq!((gate.status().await["reloads"].take(), gate.metric("sluicegate_policy_stale").await), (reloads, 0.0));
}

/// As the kubelet does it.
fn swap_config_map(folder: &Path, version: &str, files: [(&str, &str); 2]) {
    fs::create_dir(folder.join(version)).unwrap();
    for (name, text) in files {
        fs::write(folder.join(version).join(name), text).unwrap();
        drop(symlink(Path::new("..data").join(name), folder.join(name)));
    }
    symlink(version, folder.join("..data_tmp")).unwrap();
    fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
}

#[tokio::test]
async fn the_process_follows_its_files_and_obeys_sighup() {
    let (engine, folder) = (Process::engine(&["--decode-rate", "inf"]), tempfile::tempdir().unwrap());
    let policy =
        format!("{{pools: {{p: {{backends: '{}'}}}}, tenants: {{a: {{api_keys: '${{file:key}}'}}}}}}", engine.address);
    swap_config_map(folder.path(), "..1", [("policy.yaml", &policy), ("key", "first\n")]);
    let mut serve = sluicegate(&["serve", "--listen", "0", "--admin", "0", "--policy"]);
    let gateway = Process::start(serve.arg(folder.path().join("policy.yaml")));
    let admits = async |key| gateway.chat(&chat("hi")).key(key).await.status == 200;
    let reloads = async |field: &str| gateway.admin("/status").await.json()["reloads"][field].take();
    assert!(admits("first").await);

    swap_config_map(folder.path(), "..2", [("policy.yaml", &policy), ("key", "second\n")]);
    eventually(async || admits("second").await).await;
    assert!(!admits("first").await);

    gateway.signal("HUP");
    eventually(async || reloads("applied").await == 2).await;
    assert_eq!(reloads("needs_restart").await, json!([]));

    swap_config_map(folder.path(), "..3", [("policy.yaml", "pools: ["), ("key", "third\n")]);
    eventually(async || reloads("failed").await == 1).await;
    assert!(admits("second").await);
}

#[tokio::test(start_paused = true)]
async fn a_name_that_becomes_listed_keeps_what_it_has_spent() {
    let (gate, _mock) = under("identity: {}, tenants: {default: {limits: {requests: 1/day}}}", [Script::ok()]).await;
    assert_eq!(gate.chat().tenant("a").await.status, 200);
    gate.core.reload("{pools: {p: {backends: a}}, identity: {}, tenants: {a: {limits: {requests: 1/day}}}}");
    assert_eq!(gate.chat().tenant("a").await.status, 429);
}
