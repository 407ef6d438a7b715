//! What browsers, SDKs, proxies and collectors expect of HTTP.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use futures_util::FutureExt;
use opentelemetry_proto::tonic::collector::trace::v1::{
    ExportTracePartialSuccess, ExportTraceServiceRequest, ExportTraceServiceResponse,
};
use prost::Message;

use crate::support::*;

const ORIGIN: &str = "https://chat.example.com";

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_page_of_an_allowed_origin_may_read_every_response() {
    let sections =
        "server: {cors: {origins: ['https://Chat.example.com:443/']}}, tenants: {t: {api_keys: k}}, cache: {exact: {}}";
    let (gate, _mock) = under(sections, [Script::ok().header("access-control-allow-origin", "*")]).await;
    let preflight = gate
        .ask("OPTIONS", CHAT)
        .header("origin", ORIGIN)
        .header("access-control-request-method", "POST")
        .header("access-control-request-headers", "authorization")
        .await;
    assert_eq!(
        (preflight.status.as_u16(), preflight.header("access-control-allow-headers")),
        (200, Some("authorization"))
    );

    let ask = |key: &str, origin: &str| gate.post(CHAT, &cold("hi")).key(key).header("origin", origin);
    assert_eq!(ask("k", "https://other.example.com").await.header("access-control-allow-origin"), None);
    for answer in
        [ask("wrong", ORIGIN).await, ask("k", ORIGIN).await, gate.chat().key("k").header("origin", ORIGIN).await]
    {
        assert_eq!(answer.header("access-control-allow-origin"), Some(ORIGIN));
        let exposed = answer.header("access-control-expose-headers").unwrap();
        assert!(
            answer
                .headers
                .keys()
                .filter(|name| name.as_str().starts_with("x-"))
                .all(|name| exposed.contains(name.as_str()))
        );
    }

    let (gate, _mock) = under("server: {cors: {origins: '*'}}", [Script::ok()]).await;
    assert_eq!(gate.chat().header("origin", ORIGIN).await.header("access-control-allow-origin"), Some("*"));
}

#[tokio::test(start_paused = true)]
async fn a_compressed_body_is_decoded_within_the_bounds() {
    let (gate, mock) = under("server: {max_body: 1MiB}", [Script::ok()]).await;
    let (small, large) = (chat("hi").to_string(), chat(&"a".repeat(2 << 20)).to_string());
    let zstd = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    for (name, compress) in [("gzip", gzip as fn(&[u8]) -> Vec<u8>), ("zstd", zstd), ("GZIP", gzip)] {
        let send = |body: Vec<u8>| gate.ask("POST", CHAT).header("content-encoding", name).body(body);
        assert_eq!(send(compress(small.as_bytes())).await.status, 200);
        assert_eq!((mock.last().text(), mock.last().header("content-encoding")), (&*small, None));
        send(compress(large.as_bytes())).await.assert_error(413, "body_too_large", "max_body");
        send(compress(small.as_bytes())[..20].to_vec()).await.assert_error(400, "invalid_request", "Content-Encoding");
    }
    gate.chat().header("content-encoding", "br").await.assert_error(400, "invalid_request", "`gzip` or `zstd`");
    gate.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn cancelling_many_new_streams_leaves_the_connections_others_alone() {
    let (gate, _mock) = one("", [Script::events().send(delta("a")).sleep(secs(1)).send(STOP.to_owned() + DONE)]).await;
    let (sender, connection) = h2::client::handshake(gate.net().open("gateway").await).await.unwrap();
    tokio::spawn(connection);
    let mut sender = sender.ready().await.unwrap();
    let mut begin =
        || sender.send_request(http::Request::post(format!("http://gateway{CHAT}")).body(()).unwrap(), false).unwrap();

    let (response, mut upload) = begin();
    upload.send_data(streamed("hi").to_string().into(), true).unwrap();
    let mut body = response.await.unwrap().into_body();
    for _ in 0..100 {
        begin().1.send_reset(h2::Reason::CANCEL);
    }
    let mut text = Vec::new();
    while let Some(data) = body.data().await {
        text.extend(data.unwrap());
    }
    assert!(text.ends_with(DONE.as_bytes()));
}

#[tokio::test(start_paused = true)]
async fn a_websocket_for_responses_gets_426() {
    let (gate, _mock) = under("tenants: {t: {api_keys: k}}", [Script::ok()]).await;
    let ask = gate.ask("GET", "/v1/responses").key("k").header("connection", "upgrade").header("upgrade", "websocket");
    ask.await.assert_error(426, "upgrade_not_served", "POST");
}

#[tokio::test(start_paused = true)]
async fn anthropics_clients_get_their_members_in_the_list_of_models() {
    let net = Net::default();
    net.mock("a", [Script::ok()]).lists("vllm", &["m"]);
    let gate = net.gate("pools: {p: {backends: a}}").await;
    let ask = |path| {
        gate.ask("GET", path).header("anthropic-version", "2023-06-01").into_future().map(|answer| answer.json())
    };
    let (list, model) = (ask("/v1/models").await, ask("/v1/models/m").await);
    assert_eq!(
        json!([list["has_more"], list["first_id"], list["last_id"], list["data"][0]]),
        json!([false, "m", "m", model])
    );
    assert_eq!(
        json!([model["type"], model["display_name"], model["created_at"], model["object"]]),
        json!(["model", "m", "1970-01-01T00:00:01Z", "model"])
    );
}

#[tokio::test(start_paused = true)]
async fn a_loop_of_gateways_is_refused() {
    let net = Net::default();
    let mock = net.mock("a", [Script::ok()]);
    let (one, other) =
        (net.gate("pools: {p: {backends: a}}").await, net.named_gate("other", "pools: {p: {backends: gateway}}").await);
    other.chat().header("via", "1.1 ingress").await;
    assert_eq!(mock.last().headers.get_all("via").iter().count(), 3);

    one.core.reload("pools: {p: {backends: other}}");
    sleep(secs(3)).await;
    one.chat().await.assert_error(508, "loop_detected", "backends");
    assert!(other.log().len() < 20, "{}", other.log_text());
    one.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn an_export_is_retried_and_rejections_are_counted() {
    let partial_success = Some(ExportTracePartialSuccess { rejected_spans: 2, error_message: "too old".to_owned() });
    let partly = Script::bare(200).send(ExportTraceServiceResponse { partial_success }.encode_to_vec());
    let (gate, _mock) = under("telemetry: {otlp_endpoint: collector}", [Script::ok()]).await;
    let collector = gate.net().mock(
        "collector",
        [Script::bare(503).header("retry-after", "2"), Script::bare(200), partly, Script::bare(400)],
    );
    gate.post(&format!("{CHAT}?key=secret"), &chat("hi")).await;
    sleep(secs(5)).await;
    let [first, second] = &collector.seen()[..] else { panic!("{} exports", collector.calls()) };
    assert!(first.body == second.body && second.at - first.at >= secs(2));
    assert_eq!(gate.status().await["telemetry"]["dropped_traces"], 0);

    let request = ExportTraceServiceRequest::decode(first.body.clone()).unwrap();
    let attributes = |name: &str| {
        let span = request.resource_spans[0].scope_spans[0].spans.iter().find(|span| span.name == name).unwrap();
        format!("{:?}", span.attributes)
    };
    for (span, keys) in [
        ("chat m", &["url.scheme", "url.path", "http.request.method", "gen_ai.provider.name"][..]),
        ("attempt", &["http.request.method", "url.full", "http://a/v1/chat/completions\"", "server.port"]),
    ] {
        assert!(keys.iter().all(|key| attributes(span).contains(key)), "{}", attributes(span));
    }

    for (calls, dropped) in [(3, 1), (4, 2)] {
        gate.chat().await;
        sleep(secs(5)).await;
        let status = &gate.status().await["telemetry"];
        assert_eq!(
            json!([collector.calls(), status["dropped_traces"], status["rejected_spans"]]),
            json!([calls, dropped, 2])
        );
    }
}

#[test]
fn a_byte_that_is_not_utf8_is_tolerated_only_in_a_comment() {
    let check = |line: &[u8]| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, [b"# caf\xe9\npools:\n  p:\n    backends: a\n", line].concat()).unwrap();
        sluicegate::Policy::from_file(file.path()).map(drop).map_err(|error| error.to_string())
    };
    assert_eq!(check(b"    api_key: 'a#b' # caf\xe9\n"), Ok(()));
    for line in [&b"    api_key: 'a #\xe9'\n"[..], b"    api_key: a#\xe9\n"] {
        assert!(check(line).unwrap_err().contains("line 5 is not UTF-8"));
    }
}
