//! A data folder in format 1 still opens, whole. See `tests/fixtures/README.md`.

use std::{path::Path, process::Command};

use crate::support::*;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/data-folder-v1");

fn policy() -> Value {
    let tenant = json!({"api_keys": {"key": "k", "name": "ci"}, "webhook": {"url": "http://hook", "secret": "key"},
        "limits": {"requests": "1000/day", "tokens": "1M/day", "cost": "500/month"}});
    json!({"pools": {"p": {"backends": "a", "concurrency": 1}}, "batches": {}, "tenants": {"t": tenant}, "prices": {"*": {"input": 1000, "output": 2000}}})
}

fn copy(from: &Path, to: &Path) {
    assert!(Command::new("cp").arg("-R").arg(from.join(".")).arg(to).status().unwrap().success());
}

/// What a caller and an operator can see of the folder's contents.
async fn contents(site: &JobSite, response: &str) -> Value {
    let (batches, status) = (site.get("/v1/batches").await.json()["data"].take(), site.status().await);
    json!({
        "finished_batch": batches[1],
        "results": site.results(&batches[1]).await,
        "files": site.get("/v1/files?purpose=batch").await.json(),
        "response": site.get(response).await.json(),
        "usage": site.admin("/usage?by=day,tenant,key,model,pool").await.json()["rows"],
        "cost": status["tenants"]["t"]["cost"],
        "pending_webhooks": status["batches"]["webhooks"]["pending"],
    })
}

#[tokio::test(start_paused = true)]
#[ignore = "records the fixture"]
async fn record() {
    let net = Net::default();
    let (_engine, _hook) = (net.engine("a", ""), net.mock("hook", [Script::bare(500)]));
    let site = JobSite::start(&net, policy()).await;
    site.ended(&site.submit(lines(2) + &line("bad", &json!({"model": "m", "messages": 1}))).await).await;
    let request = json!({"model": "m", "input": "hi", "max_output_tokens": 4, "background": true});
    let response =
        format!("/v1/responses/{}", site.post("/v1/responses", &request).key("k").await.json()["id"].as_str().unwrap());
    site.ended(&response).await;
    let open = site.submit(lines(20)).await;
    while site.get(&open).await.json()["request_counts"]["completed"].as_u64() < Some(5) {
        sleep(ms(50)).await;
    }
    net.kill("a");
    sleep(secs(5)).await;
    let expected = json!({"response": response, "open_batch": open, "contents": contents(&site, &response).await});
    std::fs::create_dir(FIXTURE).expect("a fixture is never recorded again");
    copy(site.folder.path(), Path::new(FIXTURE));
    std::fs::write(format!("{FIXTURE}.json"), format!("{expected:#}\n")).unwrap();
}

#[tokio::test(start_paused = true)]
async fn its_budgets_usage_files_jobs_and_webhooks_are_all_there() {
    let expected: Value = serde_json::from_slice(&std::fs::read(format!("{FIXTURE}.json")).unwrap()).unwrap();
    let (net, folder) = (Net::default(), tempfile::TempDir::new().unwrap());
    copy(Path::new(FIXTURE), folder.path());
    let site = JobSite::start_in(folder, &net, policy(), "2027-01-10T01:00:00Z").await;
    assert_eq!(contents(&site, expected["response"].as_str().unwrap()).await, expected["contents"]);

    let (engine, hook) = (net.mock("a", [Script::ok()]), net.mock("hook", [Script::bare(200)]));
    let open = expected["open_batch"].as_str().unwrap();
    let left = 20 - site.get(open).await.json()["request_counts"]["completed"].as_u64().unwrap();
    let ended = site.ended(open).await;
    sleep(secs(600)).await;
    assert_eq!((site.results(&ended).await.len(), &ended["request_counts"]["completed"]), (20, &json!(20)));
    assert!(
        left <= 15 && engine.calls() as u64 == left && hook.calls() == 3,
        "{left} {} {}",
        engine.calls(),
        hook.calls()
    );
}
