//! A key and a TLS identity belong to the backend that is called, whichever policy a request began under.

use crate::support::*;

fn policy(backend: &str, key: &str) -> String {
    format!("pools: {{p: {{backends: {backend}, api_key: {key}, engine: vllm, concurrency: 1}}}}")
}

/// The `Authorization` of every request that the mock has had, health checks included.
fn keys(mock: &Mock) -> Vec<String> {
    tally(mock.credentials()).into_keys().collect()
}

#[tokio::test(start_paused = true)]
async fn queued_retried_and_resumed_requests_carry_the_new_backends_key() {
    let rest = || Script::events().send([delta("b").as_str(), STOP, DONE].concat());
    for (first, requests, calls) in [
        (rest().after(secs(5)), 2, 1),
        (Script::error(500).after(secs(2)), 1, 1),
        (Script::events().send(delta("a")).sleep(secs(2)).reset(), 1, 1),
    ] {
        let net = Net::default();
        let (old, new) = (net.mock("old", [first]), net.mock("new", [rest()]));
        let gate = net.gate(&policy("old", "old-key")).await;
        let callers: Vec<_> = (0..requests).map(|_| gate.stream().spawn()).collect();
        sleep(secs(1)).await;
        gate.core.reload(&policy("new", "new-key"));
        for caller in callers {
            assert!(caller.await.unwrap().text().ends_with(DONE));
        }
        assert_eq!((old.calls(), new.calls()), (1, calls));
        assert_eq!([keys(&old), keys(&new)], [["Bearer old-key"], ["Bearer new-key"]]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_backend_that_stays_is_sent_its_new_key_and_keeps_its_state() {
    let (gate, mock) = one("api_key: old-key, concurrency: 1", [Script::ok().after(secs(2))]).await;
    let callers = [gate.chat().spawn(), gate.chat().spawn()];
    sleep(secs(1)).await;
    let before = gate.backend(0).await;
    gate.core.reload("pools: {p: {backends: a, api_key: new-key, concurrency: 1}}");
    assert_eq!(gate.backend(0).await, before);
    for caller in callers {
        assert_eq!(caller.await.unwrap().status, 200);
    }
    let sent = mock.seen().iter().map(|seen| seen.header("authorization").unwrap().to_owned()).collect::<Vec<_>>();
    assert_eq!(sent, ["Bearer old-key", "Bearer new-key"]);
    sleep(secs(30)).await;
    assert_eq!(mock.credentials().last().unwrap(), "Bearer new-key");
}

#[tokio::test(start_paused = true)]
async fn backends_of_a_replaced_discovery_source_never_see_the_new_key() {
    let policy = |name: &str| format!("pools: {{p: {{discover: {{dns: '{name}:8000'}}, api_key: {name}-key}}}}");
    let net = Net::default();
    let old = net.mock("10.0.0.1", [Script::ok()]);
    net.name("old", &["10.0.0.1"]);
    net.stall_lookups("new");
    let gate = net.gate(&policy("old")).await;
    gate.core.reload(&policy("new"));
    assert_eq!(gate.chat().await.status, 200);
    assert_eq!(gate.ask("GET", "/v1/models").await.status, 200);
    sleep(secs(30)).await;
    assert_eq!(keys(&old), ["Bearer old-key"]);
}

#[tokio::test(start_paused = true)]
async fn pools_on_one_url_share_connections_only_under_one_tls_identity() {
    let (net, ca) = (Net::default(), Authority::new("ours"));
    let engine = net.tls_mock("a", &ca.issue("a"), Some(&ca));
    let [first, second] = ["first", "second"].map(|name| ca.issue(name).keys());
    let pool = |name: &str, tls: &str| {
        format!("{name}: {{models: {name}, backends: 'https://a', tls: {{ca: '{}', {tls}}}}}", ca.file())
    };
    let policy = |q: &str| format!("pools: {{{}, {}, {}}}", pool("p", &first), pool("q", q), pool("r", &first));
    let gate = net.gate(&policy(&second)).await;
    let connection = async |model: &str| {
        assert_eq!(gate.post(CHAT, &with(chat("hi"), "model", model)).await.status, 200);
        engine.last().connection
    };
    let (p, q) = (connection("p").await, connection("q").await);
    assert_ne!(p, q);
    assert_eq!([connection("p").await, connection("q").await, connection("r").await], [p, q, p]);

    // A reload keeps the connections of an unchanged identity, and only those.
    gate.core.reload(&policy(&ca.issue("third").keys()));
    assert_eq!(connection("p").await, p);
    assert!(![p, q].contains(&connection("q").await));
}

#[tokio::test(start_paused = true)]
async fn another_pools_connection_does_not_bypass_ca_or_server_name() {
    let (ca, stranger) = (Authority::new("ours"), Authority::new("theirs"));
    for strict in [format!("ca: '{}'", stranger.file()), format!("ca: '{}', server_name: b", ca.file())] {
        let net = Net::default();
        let engine = net.tls_mock("a", &ca.issue("a"), None);
        let policy = |q: &str| {
            let pool = |tls: &str| format!("backends: 'https://a', health: {{interval: 1h}}, tls: {{{tls}}}");
            format!("pools: {{p: {{{}}}, q: {{models: q, {}}}}}", pool(&format!("ca: '{}'", ca.file())), pool(q))
        };
        let gate = net.gate(&policy(&format!("ca: '{}'", ca.file()))).await;
        assert_eq!(gate.chat().await.status, 200);
        gate.core.reload(&policy(&strict));
        assert!(gate.post(CHAT, &with(chat("hi"), "model", "q")).await.status.is_server_error());
        assert_eq!(engine.calls(), 1);
    }
}
