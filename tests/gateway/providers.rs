//! Pools that are hosted APIs. The mocks answer as the providers' SDKs expect.

use std::sync::Arc;

use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpListener,
};

use crate::support::*;

async fn hosted(provider: &str, script: Script) -> (Gate, Mock) {
    let net = Net::default();
    let mock = net.mock("api", [script]);
    (net.gate(&format!("pools: {{p: {{provider: {{{provider}}}}}}}")).await, mock)
}

fn header_names(seen: &Seen) -> Vec<&str> {
    let mut names: Vec<_> = seen.headers.keys().map(http::HeaderName::as_str).collect();
    names.sort_unstable();
    names
}

fn with_private_headers(ask: Ask) -> Ask {
    let private = [
        ("cookie", "session=1"),
        ("x-api-key", "mine"),
        ("user-agent", "app"),
        ("x-forwarded-for", "192.0.2.1"),
        ("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"),
        ("anthropic-beta", "tools"),
    ];
    private.into_iter().fold(ask, |ask, (name, value)| ask.header(name, value))
}

#[tokio::test(start_paused = true)]
async fn a_provider_is_sent_only_what_is_listed_and_is_never_probed() {
    let settings = "url: 'http://api/openai/v1', headers: {api-key: ours}, query: {api-version: preview}, forward_headers: anthropic-beta,
        drop: chat_template_kwargs, rename: {max_tokens: max_completion_tokens}";
    let (gate, mock) =
        hosted(settings, Script::ok().header("set-cookie", "a=1").header("openai-organization", "us")).await;
    sleep(secs(60)).await;
    let body = with(with(chat("hi"), "max_tokens", 5), "chat_template_kwargs", json!({}));
    let answer = with_private_headers(gate.post(&format!("{CHAT}?key=mine"), &body).key("mine")).await;
    let seen = mock.last();
    assert_eq!(header_names(&seen), ["anthropic-beta", "api-key", "content-length", "content-type", "host"]);
    assert_eq!(seen.uri, "/openai/v1/chat/completions?api-version=preview");
    assert_eq!(seen.json(), with(chat("hi"), "max_completion_tokens", 5));
    assert_eq!(
        (answer.content().as_str(), answer.header("set-cookie"), answer.header("openai-organization")),
        ("hi", None, None)
    );
    assert_eq!((seen.connection, mock.calls()), (1, 1));
    assert!(!gate.admin("/status").await.text().contains("ours"));
}

#[tokio::test(start_paused = true)]
async fn the_base_is_as_each_sdk_takes_it() {
    for (base, path, sent) in [
        ("http://api/v1/", CHAT, CHAT),
        ("http://api/v1beta/openai", "/v1/embeddings", "/v1beta/openai/embeddings"),
        ("http://api", "/v1/messages", "/v1/messages"),
        ("http://api/v1", "/v1/messages", "/v1/messages"),
    ] {
        let (gate, mock) = hosted(&format!("url: '{base}'"), Script::ok()).await;
        gate.post(path, &with(chat("hi"), "input", "hi")).await;
        assert_eq!(mock.last().uri, sent);
    }
}

#[tokio::test(start_paused = true)]
async fn a_lookup_keeps_only_its_own_parameters() {
    let (gate, mock) = hosted("url: 'http://api/v1', query: {v: 1}", Script::ok()).await;
    gate.ask("GET", "/v1/responses/resp_1/input_items?after=z&key=mine").await;
    assert_eq!(mock.last().uri, "/v1/responses/resp_1/input_items?v=1&after=z");
}

#[tokio::test(start_paused = true)]
async fn a_provider_is_spared_what_it_does_not_serve() {
    let (gate, mock) = hosted("url: 'http://api/v1', apis: embeddings", Script::ok()).await;
    gate.chat().await.assert_error(400, "invalid_request", "provider.apis");
    gate.net().mock("a", [Script::error(500)]);
    gate.core.reload("pools: {p: {backends: a, fallback: {pool: h}}, h: {models: h, provider: {url: 'http://api/v1', apis: embeddings}}}");
    settle().await;
    assert_eq!((gate.chat().await.status.as_u16(), mock.calls()), (500, 0));
}

#[tokio::test(start_paused = true)]
async fn a_provider_that_asks_for_a_pause_is_sent_nothing_meanwhile() {
    let body = r#"{"error": {"message": "about the prompt", "type": "tokens", "code": "rate_limit_exceeded"}}"#;
    let used_up =
        Script::ok().header("x-ratelimit-remaining-requests", "0").header("x-ratelimit-reset-requests", "3m20s");
    for script in [Script::json(429, body).header("retry-after", "20"), used_up] {
        let (gate, mock) = hosted("url: 'http://api/v1'", script).await;
        let is_refused = gate.chat().await.status == 429;
        let status = gate.backend(0).await.to_string();
        assert!(status.contains("rate_limit_exceeded") == is_refused && !status.contains("the prompt"), "{status}");
        mock.answer([Script::ok()]);
        drop(tokio::time::timeout(secs(5), gate.chat()).await);
        assert_eq!(mock.calls(), 1);
        sleep(secs(21)).await;
        assert_eq!(gate.chat().await.status, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn a_provider_that_keeps_failing_opens_its_breaker() {
    let (gate, mock) = hosted("url: 'http://api/v1'", Script::error(500)).await;
    for question in 0..20 {
        gate.post(CHAT, &chat(&question.to_string())).await;
    }
    let backend = gate.backend(0).await;
    assert!(backend["breaker"] == "open" && backend["last_error"].to_string().contains("500"), "{backend}");
    mock.answer([Script::ok()]);
    sleep(secs(120)).await;
    assert_eq!(gate.chat().await.status, 200);
}

#[tokio::test(start_paused = true)]
async fn interactive_requests_overflow_until_the_providers_budget_is_spent() {
    set_time("2027-01-10T00:00:00Z");
    let net = Net::default();
    net.engine("a", "--seats 2 --decode-rate 20");
    let provider = net.mock("api", [using(1000, 0, 100).after(secs(1))]);
    let policy = "{pools: {p: {backends: a, models: m, concurrency: 2, queue: {max_wait: {interactive: 1s, batch: 5s}},
            fallback: {pool: hosted, model: big, priorities: interactive}}, hosted: {models: big, api_key: ours, provider: {url: 'http://api/v1'}}},
        prices: {big: {input: 50, output: 500}}, limits: {pools: {hosted: {cost: 3/month}}}, tenants: {t: {api_keys: k, priority: interactive}}}";
    let gate = Arc::new(net.gate(policy).await);
    let traffic = [("interactive", 4.0), ("batch", 3.0)].map(|(class, rate)| {
        offer(&gate, rate, 60.0, move |gate, random| {
            with_private_headers(
                gate.post(CHAT, &with(sized(random, 1000, 100, false), "user", class)).key("k").priority(class),
            )
        })
    });
    let [interactive, batch] = <[_; 2]>::try_from(futures_util::future::try_join_all(traffic).await.unwrap()).unwrap();
    assert!((30..=31).contains(&provider.calls()), "{}", provider.calls());
    for seen in provider.seen() {
        assert_eq!(header_names(&seen), ["authorization", "content-length", "content-type", "host"]);
        assert_eq!(
            (seen.header("authorization"), seen.json()["user"].as_str()),
            (Some("Bearer ours"), Some("interactive"))
        );
    }
    assert!(
        interactive.iter().all(|fate| fate.status == 200 || fate.status == 503 && fate.sent > 5.0),
        "{interactive:?}"
    );
    assert!([interactive, batch].iter().all(|fates| fates.iter().any(|fate| fate.status == 503)));
    let row = gate.admin("/usage?by=pool,model").await.json()["rows"][0].take();
    assert_eq!(
        [&row["pool"], &row["model"], &row["requests"]],
        [&json!("hosted"), &json!("big"), &json!(provider.calls())]
    );
    assert_eq!(row["cost"], gate.status().await["limits"]["pools"]["hosted"]["cost"]["month"]["spent"]);
}

#[tokio::test]
async fn https_proxy_is_honoured() {
    let (net, ca) = (Net::default(), Authority::new("ours"));
    let provider = net.tls_mock("api.invalid", &ca.issue("api.invalid"), None);
    let proxy = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(
        &file,
        format!("pools: {{p: {{tls: {{ca: '{}'}}, provider: {{url: 'https://api.invalid/v1'}}}}}}", ca.file()),
    )
    .unwrap();
    let mut serve = sluicegate(&["serve", "--listen", "0", "--admin", "0", "--policy"]);
    let gateway = Process::start(
        serve.arg(file.path()).env("HTTPS_PROXY", format!("http://me:secret@{}", proxy.local_addr().unwrap())),
    );
    let answer = gateway.chat(&chat("hi")).spawn();
    let (mut near, mut head) = (BufReader::new(proxy.accept().await.unwrap().0), String::new());
    while near.read_line(&mut head).await.unwrap() > 2 {}
    assert!(head.starts_with("CONNECT api.invalid:443 ") && head.contains("Basic bWU6c2VjcmV0"), "{head}");
    near.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
    tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut net.open("api.invalid").await).await });
    assert_eq!((answer.await.unwrap().content().as_str(), provider.last().header("proxy-authorization")), ("hi", None));
}

#[test]
fn mistakes_are_named() {
    for (pool, message) in [
        ("backends: a, provider: {url: 'https://api'}", "is for a pool of engines"),
        ("provider: {url: 'https://api', forward_headers: Cookie}", "holds callers' credentials"),
        ("provider: {url: 'https://api', forward_headers: authorization}", "holds callers' credentials"),
        ("provider: {url: 'https://api', headers: {host: other}}", "belongs to the connection"),
        ("provider: {url: 'https://api', rename: {engine: model}}", "the name `model`"),
        ("provider: {}", "url"),
    ] {
        let error = mistake(&format!("pools: {{p: {{{pool}}}}}"));
        assert!(error.contains(message), "{error}");
    }
}
