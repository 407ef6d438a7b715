//! TLS to backends and the collector, and on the listener.

use std::fs;

use sluicegate::{Policy, testing::Io};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_backend_and_a_collector_are_reached_with_a_client_certificate() {
    let (net, ca) = (Net::default(), Authority::new("ours"));
    let engine = net.tls_mock("a", &ca.issue("engines"), Some(&ca));
    let collector = net.tls_mock("jaeger", &ca.issue("jaeger"), Some(&ca));
    let tls = format!("ca: '{}', {}", ca.file(), ca.issue("gateway").keys());
    let gate = net
        .gate(&format!(
            "{{pools: {{p: {{backends: 'https://a', tls: {{{tls}, server_name: engines}}}}}},
              telemetry: {{otlp_endpoint: 'https://jaeger:4318', tls: {{{tls}}}}}}}"
        ))
        .await;
    for _ in 0..2 {
        assert_eq!(gate.chat().await.content(), "hi");
    }
    assert_eq!(engine.seen()[0].connection, engine.seen()[1].connection);
    sleep(secs(10)).await;
    assert_eq!(collector.last().uri, "/v1/traces");
}

#[tokio::test(start_paused = true)]
async fn a_wrong_certificate_is_named_as_the_cause() {
    let (ca, stranger) = (Authority::new("ours"), Authority::new("theirs"));
    let own = |papers: Papers| format!(", {}", papers.keys());
    for (theirs, callers, ours, cause) in [
        (stranger.issue("a"), None, String::new(), "unknown issuer; its authority belongs in `tls.ca`"),
        (ca.issue_until("a", 2020), None, String::new(), "expired on Wed, 01 Jan 2020"),
        (ca.issue("b"), None, String::new(), r#"not valid for name "a""#),
        (ca.issue("a"), Some(&ca), String::new(), "requires a client certificate"),
        (ca.issue("a"), Some(&ca), own(ca.issue_until("us", 2020)), "our certificate has expired"),
        (ca.issue("a"), Some(&ca), own(stranger.issue("us")), "does not trust our certificate"),
    ] {
        let net = Net::default();
        let engine = net.tls_mock("a", &theirs, callers);
        let gate =
            net.gate(&format!("pools: {{p: {{backends: 'https://a', tls: {{ca: '{}'{ours}}}}}}}", ca.file())).await;
        let problem = gate.backend(0).await["problem"].take();
        assert!(problem.as_str().unwrap().contains(cause), "{problem}");
        assert_eq!((gate.chat().await.status.as_u16(), engine.calls()), (503, 0));
    }
}

#[test]
fn a_mistake_in_a_tls_section_names_its_key() {
    let ca = Authority::new("ours");
    let (Papers { cert, key }, other) = (ca.issue("a"), ca.issue("b").key);
    for (section, expected) in [
        (format!("server: {{tls: {{cert: '{cert}', key: '{other}'}}}}"), "server.tls.key: the key does not belong"),
        (format!("server: {{tls: {{cert: '{key}', key: '{cert}'}}}}"), "holds no certificate in PEM"),
        (format!("server: {{tls: {{cert: absent.crt, key: '{key}'}}}}"), "server.tls.cert: cannot use"),
        (
            format!("server: {{tls: {{cert: '{cert}', key: '${{file:{key}}}'}}}}"),
            "server.tls.key: takes the path of a file",
        ),
        (format!("telemetry: {{tls: {{cert: '{cert}'}}}}"), "telemetry.tls.cert: needs `key` too"),
        ("telemetry: {tls: {server_name: 'a b'}}".to_owned(), "telemetry.tls.server_name: "),
        ("store: {url: 'redis://a', tls: {}}".to_owned(), "store.url: must be `rediss://`"),
    ] {
        let error = format!("{{pools: {{p: {{backends: a}}}}, {section}}}").parse::<Policy>().unwrap_err().to_string();
        assert!(error.contains(expected) && !error.contains("PRIVATE"), "{error}");
    }
    let error = "pools: {p: {backends: a, tls: {}}}".parse::<Policy>().unwrap_err().to_string();
    assert!(error.contains("http://a is not `https://`"), "{error}");
}

#[tokio::test(start_paused = true)]
async fn our_own_expired_certificate_is_a_warning() {
    let ca = Authority::new("ours");
    let (gate, _mock) =
        under(&format!("server: {{tls: {{{}}}}}", ca.issue_until("a", 2020).keys()), [Script::ok()]).await;
    assert!(gate.status().await["warnings"][0].as_str().unwrap().contains("a-2020.crt expired on Wed, 01 Jan 2020"));
}

/// The folder holds its policy.
async fn listening(tls: &str, mock: &Mock) -> (Process, tempfile::TempDir) {
    let (folder, engine) = (tempfile::tempdir().unwrap(), mock.listen().await);
    let file = folder.path().join("policy.yaml");
    fs::write(&file, format!("{{server: {{tls: {{{tls}}}}}, pools: {{p: {{backends: '{engine}'}}}}}}")).unwrap();
    (Process::start(sluicegate(&["serve", "--listen", "0", "--admin", "0", "--policy"]).arg(file)), folder)
}

fn chat_over(stream: impl Io + 'static) -> Ask {
    Ask::new(async { Box::new(stream) as Box<dyn Io> }, "POST", CHAT).body(streamed("hi").to_string())
}

#[tokio::test]
async fn a_certificate_is_replaced_under_a_stream() {
    let (old, new) = (Authority::new("old"), Authority::new("new"));
    let (papers, mock) = (old.issue("localhost"), Mock::new([Script::events().forever(ms(10), delta("a"))]));
    let (gateway, _folder) = listening(&papers.keys(), &mock).await;
    let connection = old.connect(gateway.address, None, "h2").await.unwrap();
    assert_eq!(connection.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
    let mut stream = Multiplexed::over(connection).await.post(&streamed("hi")).await;

    let renewed = new.issue("localhost");
    fs::rename(renewed.cert, &papers.cert).unwrap();
    fs::rename(renewed.key, &papers.key).unwrap();
    eventually(async || new.connect(gateway.address, None, "h2").await.is_ok()).await;
    let connection = new.connect(gateway.address, None, "http/1.1").await.unwrap();
    assert_eq!(chat_over(connection).open().await.next().await, Some(delta("a")));
    mock.answer([Script::ok()]);
    for _ in 0..200 {
        assert!(stream.next().await.is_some_and(|events| !events.contains("error")));
    }
}

#[tokio::test]
async fn with_a_client_ca_only_its_callers_are_served() {
    let (ca, stranger, mock) = (Authority::new("ours"), Authority::new("theirs"), Mock::new([Script::ok()]));
    let (gateway, _folder) =
        listening(&format!("{}, client_ca: '{}'", ca.issue("localhost").keys(), ca.file()), &mock).await;
    for (papers, alert) in [
        (None, "CertificateRequired"),
        (Some(stranger.issue("caller")), "UnknownCA"),
        (Some(ca.issue_until("caller", 2020)), "CertificateExpired"),
    ] {
        let mut connection = ca.connect(gateway.address, papers.as_ref(), "http/1.1").await.unwrap();
        drop(connection.write_all(b"GET /health HTTP/1.1\r\n\r\n").await);
        let refusal = connection.read(&mut [0; 64]).await.unwrap_err().to_string();
        assert!(refusal.contains(alert), "{refusal}");
    }
    let plain = gateway.chat(&chat("hi")).await;
    assert!(plain.status == 400 && plain.text().contains("https://"));
    let connection = ca.connect(gateway.address, Some(&ca.issue("caller")), "http/1.1").await.unwrap();
    assert_eq!((chat_over(connection).await.status.as_u16(), mock.calls()), (200, 1));
}
