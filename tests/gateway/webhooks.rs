//! Announcing the end of a job.

use base64::{Engine, prelude::BASE64_STANDARD};
use hmac::{Hmac, KeyInit, Mac};

use crate::support::*;

fn is_signed(seen: &Seen, key: &[u8]) -> bool {
    let content =
        [seen.header("webhook-id"), seen.header("webhook-timestamp"), Some(seen.text())].map(Option::unwrap).join(".");
    let digest = Hmac::<sha2::Sha256>::new_from_slice(key).unwrap().chain_update(content).finalize().into_bytes();
    seen.header("webhook-signature") == Some(&format!("v1,{}", BASE64_STANDARD.encode(digest)))
}

#[tokio::test(start_paused = true)]
async fn each_end_is_announced_to_its_tenants_own_url() {
    let net = Net::default();
    let (_engine, ours, theirs) =
        (net.engine("a", ""), net.mock("ours", [Script::bare(204)]), net.mock("theirs", [Script::bare(204)]));
    let tenants = json!({"t": {"api_keys": "k", "webhook": {"url": "http://ours/hook/?team=t", "secret": "whsec_a2V5"}},
        "u": {"api_keys": "u", "webhook": {"url": "http://theirs", "secret": "other"}}});
    let site = JobSite::start(&net, json!({"tenants": tenants})).await;
    let asking_for_theirs =
        json!({"endpoint": CHAT, "metadata": {"webhook": "http://theirs"}, "webhook_url": "http://theirs"});
    let mut ended = vec![
        site.ended(&site.submit_with(lines(1), asking_for_theirs).await).await,
        site.ended(&site.submit("?").await).await,
    ];
    ended.push(site.post("/v1/responses", &json!({"input": "hi", "background": true})).key("k").await.json());
    sleep(secs(5)).await;
    assert_eq!((ours.calls(), theirs.calls()), (3, 0));
    for ((seen, job), kind) in
        ours.seen().iter().zip(ended).zip(["batch.completed", "batch.failed", "response.completed"])
    {
        let event = json!({"id": seen.header("webhook-id"), "object": "event", "created_at": seen.json()["created_at"], "type": kind, "data": {"id": job["id"]}});
        assert!(seen.json() == event && seen.uri == "/hook/?team=t" && is_signed(seen, b"key"), "{seen:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_event_is_sent_again_with_backoff_and_across_a_restart_until_it_is_accepted() {
    let net = Net::default();
    let (_engine, elsewhere) = (net.engine("a", ""), net.mock("elsewhere", [Script::bare(200)]));
    let hook = net.mock("hook", [Script::bare(500), Script::bare(307).header("location", "http://elsewhere/")]);
    let site = JobSite::start(&net, json!({"batches": {"webhook": {"url": "http://hook", "secret": "key"}}})).await;
    site.submit(lines(1)).await;
    sleep(secs(100)).await;
    let status = site.status().await["batches"]["webhooks"].take();
    assert!(hook.calls() == 7 && status["pending"] == 1 && status["problem"].to_string().contains("307"), "{status}");
    let site = site.crash().await;
    hook.answer([Script::bare(200)]);
    sleep(secs(600)).await;
    let seen = hook.seen();
    assert_eq!(
        (seen.len(), elsewhere.calls(), site.metric("sluicegate_webhooks_pending").await.to_string()),
        (8, 0, "0".to_owned())
    );
    assert!(seen.iter().all(|attempt| attempt.body == seen[0].body && is_signed(attempt, b"key")));
    assert_ne!(seen[0].header("webhook-timestamp"), seen[7].header("webhook-timestamp"));
}

#[tokio::test(start_paused = true)]
async fn a_receiver_that_hangs_delays_no_other_and_is_given_up() {
    let net = Net::default();
    let (_engine, _hung, hook) =
        (net.engine("a", ""), net.mock("hung", [Script::ok().after(secs(60))]), net.mock("hook", [Script::bare(200)]));
    let tenant = |key, host| json!({"api_keys": key, "webhook": {"url": format!("http://{host}"), "secret": "s"}});
    let site = JobSite::start(&net, json!({"tenants": {"t": tenant("k", "hung"), "u": tenant("u", "hook")}})).await;
    for key in std::iter::repeat_n("k", 100).chain(["u"]) {
        site.post("/v1/responses", &json!({"input": "hi", "max_output_tokens": 1, "background": true})).key(key).await;
    }
    sleep(secs(3)).await;
    assert_eq!(hook.calls(), 1);
    set_time("2027-01-14T00:00:00Z");
    sleep(secs(120)).await;
    let webhooks = site.status().await["batches"]["webhooks"].take();
    assert_eq!([&webhooks["pending"], &webhooks["abandoned"]], [0, 100]);
}
