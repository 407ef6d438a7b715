//! Spans, metrics and the access log.

use std::io::{self, Write};

use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::any_value::Value as Any,
    trace::v1::{Span, span::SpanKind},
};
use prost::Message;
use tokio::io::AsyncWriteExt;

use crate::support::*;

const PARENT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

struct Traced {
    gate: Gate,
    engine: Mock,
    collector: Mock,
}

fn policy(backend: &str, telemetry: &str) -> String {
    format!("{{pools: {{p: {{backends: {backend}}}}}, telemetry: {{otlp_endpoint: jaeger, {telemetry}}}}}")
}

async fn traced(telemetry: &str, scripts: impl IntoIterator<Item = Script>) -> Traced {
    let net = Net::default();
    let (engine, collector) = (net.mock("a", scripts), net.mock("jaeger", [Script::bare(200)]));
    Traced { gate: net.gate(&policy("a", telemetry)).await, engine, collector }
}

impl Traced {
    async fn spans(&self) -> Vec<Span> {
        sleep(secs(1)).await;
        let exports = self.collector.seen().into_iter().inspect(|seen| assert_eq!(seen.uri, "/v1/traces"));
        let exports = exports.flat_map(|seen| ExportTraceServiceRequest::decode(seen.body).unwrap().resource_spans);
        exports.flat_map(|resource| resource.scope_spans).flat_map(|scope| scope.spans).collect()
    }
}

/// The children of `parent` with their milliseconds, having checked that they fill it exactly.
fn children<'a>(spans: &'a [Span], parent: &Span) -> Vec<(&'a str, u64)> {
    let mut at = parent.start_time_unix_nano;
    let children = spans.iter().filter(|span| span.parent_span_id == parent.span_id).map(|span| {
        assert_eq!(
            std::mem::replace(&mut at, span.end_time_unix_nano),
            span.start_time_unix_nano,
            "a gap before {}",
            span.name
        );
        (span.name.as_str(), (span.end_time_unix_nano - span.start_time_unix_nano) / 1_000_000)
    });
    let children = children.collect();
    assert_eq!(at, parent.end_time_unix_nano, "a gap at the end of {}", parent.name);
    children
}

fn named<'a>(spans: &'a [Span], name: &str) -> &'a Span {
    spans.iter().rfind(|span| span.name == name).unwrap()
}

fn attribute(span: &Span, key: &str) -> Value {
    match span.attributes.iter().find(|pair| pair.key == key).and_then(|pair| pair.value.clone()?.value) {
        Some(Any::StringValue(text)) => text.into(),
        Some(Any::IntValue(number)) => number.into(),
        Some(Any::DoubleValue(number)) => number.into(),
        Some(Any::BoolValue(flag)) => flag.into(),
        _ => Value::Null,
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .map(|digit| char::from_digit(digit.into(), 16).unwrap())
        .collect()
}

#[tokio::test(start_paused = true)]
async fn the_phases_fill_the_request_from_its_first_byte_to_its_last() {
    let stream = Script::events()
        .send(ROLE)
        .sleep(ms(400))
        .send(delta("a"))
        .sleep(secs(1))
        .send(delta("b"))
        .sleep(secs(2))
        .send(delta("c") + STOP + USAGE + DONE);
    let traced = traced("", [Script::error(500).after(ms(100)), stream]).await;
    let body = with(streamed("hi"), "max_tokens", 9).to_string();
    let mut connection = traced.gate.net().open("gateway").await;
    for piece in ["POST /v1/chat/completions HTTP/1.1\r\n", &format!("content-length: {}\r\n\r\n", body.len()), &body] {
        connection.write_all(piece.as_bytes()).await.unwrap();
        sleep(ms(250)).await;
    }
    sleep(secs(5)).await;

    let spans = traced.spans().await;
    let (root, attempt) = (named(&spans, "chat m"), named(&spans, "attempt"));
    let mut phases = children(&spans, root);
    assert_eq!(phases.remove(4).0, "backoff");
    assert_eq!(
        phases,
        [("receive", 500), ("admit", 0), ("queue", 0), ("attempt", 100), ("queue", 0), ("attempt", 3400)]
    );
    assert_eq!(children(&spans, attempt), [("prefill", 400), ("decode", 3000)]);
    let failed = spans.iter().find(|span| span.name == "attempt").unwrap();
    assert_eq!(children(&spans, failed), [("connect", 0), ("prefill", 100)]);

    assert_eq!((root.kind(), attempt.kind()), (SpanKind::Server, SpanKind::Client));
    for (span, key, expected) in [
        (root, "gen_ai.operation.name", json!("chat")),
        (root, "gen_ai.provider.name", json!("llama.cpp")),
        (root, "gen_ai.request.max_tokens", json!(9)),
        (root, "gen_ai.usage.input_tokens", json!(7)),
        (root, "error.type", Value::Null),
        (failed, "error.type", json!("backend_failed")),
        (attempt, "error.type", Value::Null),
        (attempt, "http.request.resend_count", json!(1)),
        (named(&spans, "queue"), "sluicegate.reason", json!("home")),
        (named(&spans, "decode"), "sluicegate.decode.mean_gap_ms", json!(1500.0)),
        (named(&spans, "decode"), "sluicegate.decode.longest_gap_ms", json!(2000.0)),
    ] {
        assert_eq!(attribute(span, key), expected, "{key}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_plain_reply_is_split_only_as_far_as_its_engine_reports() {
    let vllm =
        r#"{"choices":[],"metrics":{"time_to_first_token_ms":200,"generation_time_ms":500,"queue_time_ms":290}}"#;
    for (script, expected, timing) in [
        (Script::ok(), &[("generate", 1000)][..], "generate;dur=1000.000"),
        (Script::json(200, vllm), &[("engine_queue", 300), ("prefill", 200), ("decode", 500)], "decode;dur=500.000"),
        (
            Script::json(200, capture("chat.json")),
            &[("engine_queue", 676), ("prefill", 38), ("decode", 284)],
            "prefill;dur=38.649",
        ),
    ] {
        let traced = traced("", [script.after(secs(1))]).await;
        let answer = traced.gate.chat().await;
        let header = answer.header("server-timing").unwrap();
        assert!(
            header.starts_with("receive;dur=0.000, admit;dur=0.000, queue;dur=0.000, ") && header.contains(timing),
            "{header}"
        );
        let spans = traced.spans().await;
        assert_eq!(children(&spans, named(&spans, "attempt"))[1..], *expected);
    }
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_stream_has_its_span_up_to_the_hang_up() {
    let traced = traced("", [Script::events().send(delta("a")).hang()]).await;
    let stream = traced.gate.stream().open().await;
    sleep(secs(3)).await;
    drop(stream);
    let spans = traced.spans().await;
    assert_eq!(children(&spans, named(&spans, "chat m")).last(), Some(&("attempt", 3000)));
    assert_eq!(attribute(named(&spans, "chat m"), "sluicegate.outcome"), "client_gone");
}

#[tokio::test(start_paused = true)]
async fn only_a_server_error_marks_the_server_span() {
    for (status, code) in [(400, 0), (500, 2)] {
        let traced = traced("", [Script::error(status)]).await;
        traced.gate.chat().await;
        assert_eq!(named(&traced.spans().await, "chat m").status.as_ref().unwrap().code, code);
    }
}

#[tokio::test(start_paused = true)]
async fn two_gateways_and_their_caller_join_one_trace() {
    let traced = traced("sample: 0", [Script::ok()]).await;
    let outer = traced.gate.net().named_gate("outer", &policy("gateway", "sample: 0")).await;
    let answer = outer.chat().header("traceparent", PARENT).header("tracestate", "a=b").await;
    assert_eq!(answer.header("x-sluicegate-trace-id"), Some(&PARENT[3..35]));

    let spans = traced.spans().await;
    assert!(spans.iter().all(|span| hex(&span.trace_id) == PARENT[3..35]));
    let seen = traced.engine.last();
    let (mut id, mut ancestors) = (seen.header("traceparent").unwrap()[36..52].to_owned(), Vec::new());
    while let Some(span) = spans.iter().find(|span| hex(&span.span_id) == id) {
        ancestors.push(span.name.as_str());
        id = hex(&span.parent_span_id);
    }
    assert_eq!((ancestors, id.as_str()), (vec!["attempt", "chat m", "attempt", "chat m"], &PARENT[36..52]));
    assert_eq!(seen.header("tracestate"), Some("a=b"));
}

#[tokio::test(start_paused = true)]
async fn what_is_not_sampled_is_not_sent() {
    for (telemetry, parent) in [("sample: 0", "nonsense"), ("sample: 1", &PARENT.replace("-01", "-00"))] {
        let traced = traced(telemetry, [Script::ok()]).await;
        traced.gate.chat().header("traceparent", parent).await;
        assert!(
            traced.spans().await.is_empty() && traced.engine.last().header("traceparent").unwrap().ends_with("-00")
        );
    }
    let (gate, mock) = one("", [Script::ok()]).await;
    gate.chat().header("traceparent", PARENT).await;
    assert_eq!(mock.last().header("traceparent"), Some(PARENT));
}

#[tokio::test(start_paused = true)]
async fn metrics_count_what_happened() {
    let stream = Script::events().sleep(ms(500)).send(delta("a")).sleep(ms(250)).send(delta("b") + STOP + USAGE + DONE);
    let (gate, _mock) = one("", [stream]).await;
    gate.stream().await;
    gate.post(CHAT, "{").await;
    let metrics = gate.admin("/metrics").await;
    for (series, expected) in [
        (r#"sluicegate_requests_total{operation="chat",outcome="ok",pool="p",tenant=""}"#, 1.0),
        (r#"sluicegate_requests_total{operation="chat",outcome="invalid_request",pool="",tenant=""}"#, 1.0),
        (r#"sluicegate_tokens_total{kind="input""#, 7.0),
        (r#"sluicegate_tokens_total{kind="output""#, 3.0),
        ("sluicegate_queue_wait_seconds_count", 1.0),
        ("sluicegate_time_to_first_token_seconds_sum", 0.5),
        ("sluicegate_time_per_output_token_seconds_sum", 0.125),
        ("sluicegate_request_duration_seconds_sum", 0.75),
        ("sluicegate_backend_attempts_total", 1.0),
    ] {
        assert!((metrics.metric(series) - expected).abs() < 1e-9, "{series} in {}", metrics.text());
    }
}

struct Stuck;

impl Write for Stuck {
    fn write(&mut self, _: &[u8]) -> io::Result<usize> {
        loop {
            std::thread::park();
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_names_makes_no_series_and_waits_for_no_log_or_collector() {
    let net = Net::default();
    net.mock("a", [Script::ok()]);
    net.black_hole("jaeger");
    let gate = net.logging_gate("gateway", &policy("a", ""), Stuck).await;
    let started = Instant::now();
    let mut series = Vec::new();
    for round in [0..1, 1..10_000] {
        for index in round {
            assert_eq!(
                gate.post(CHAT, &json!({"model": format!("m{index}")}))
                    .header("x-tenant", &index.to_string())
                    .await
                    .status,
                200
            );
            assert_eq!(gate.ask("GET", &format!("/path/{index}")).await.status, 404);
        }
        series.push(gate.admin("/metrics").await.text().lines().count());
    }
    assert_eq!((started.elapsed(), series[0]), (Duration::ZERO, series[1]));

    sleep(secs(11)).await;
    let telemetry = gate.status().await["telemetry"].take();
    assert!(
        telemetry["dropped_traces"].as_u64() > Some(0) && telemetry["dropped_log_lines"].as_u64() > Some(0),
        "{telemetry}"
    );
    assert_eq!(telemetry["collector_problem"], "the collector did not answer in time");
}

#[tokio::test(start_paused = true)]
async fn prompts_answers_and_keys_are_recorded_nowhere() {
    let quoting = r#"{"error":{"message":"cannot read: SECRET","code":500}}"#;
    let broken = Script::events().send(delta("SECRET")).send(format!("data: {quoting}\n\n"));
    let traced = traced("", [Script::json(500, quoting), broken]).await;
    let gate = &traced.gate;
    let model = "m\"\n{\"forged\":1}";
    gate.post("/v1/chat/completions?key=SECRET", &with(streamed("SECRET"), "model", model))
        .header("authorization", "Bearer SECRET")
        .await;
    gate.post(CHAT, "{\"SECRET").await;

    let spans = format!("{:?}", traced.spans().await);
    for text in [&spans, &gate.log_text(), gate.admin("/status").await.text(), gate.admin("/metrics").await.text()] {
        assert!(!text.is_empty() && !text.contains("SECRET"), "{text}");
    }
    assert_eq!((gate.log().len(), &gate.log()[0]["model"]), (2, &json!(model)));
}

#[tokio::test(start_paused = true)]
async fn the_queue_span_shows_session_admission() {
    let net = Net::default();
    net.engine("a", "--cache-tokens 2000 --prefill-rate 1000 --decode-rate 1");
    let (engine, collector) = (Mock::new([]), net.mock("jaeger", [Script::bare(200)]));
    let traced = Traced { gate: net.gate(&policy("a", "")).await, engine, collector };
    let turn =
        |topic| with(talk(&[text("system", 20), text(topic, 1500), "a".to_owned(), "b".to_owned()]), "stream", true);
    traced.gate.post(CHAT, &turn("resident")).await;
    let resident = traced.gate.post(CHAT, &turn("resident")).open().await;
    tokio::join!(traced.gate.post(CHAT, &turn("held")).into_future(), resident.finish());

    let spans = traced.spans().await;
    let names = ["session.resident", "session.held", "resident_sessions", "held_sessions"];
    let queues: Vec<_> = spans.iter().filter(|span| span.name == "queue").collect();
    let seen = |span| json!(names.map(|name| attribute(span, &format!("sluicegate.{name}"))));
    assert_eq!([seen(queues[1]), seen(queues[2])], [json!([true, null, 1, 0]), json!([false, true, 2, 0])]);
    assert!((1500..1600).contains(&attribute(queues[1], "sluicegate.working_set_tokens").as_u64().unwrap()));
}

#[tokio::test(start_paused = true)]
async fn each_leg_of_a_handoff_is_a_span_and_the_phases_add_up() {
    for protocol in Protocol::ALL {
        let policy =
            json!({"pools": {"p": {"prefill": {"routing": "round_robin"}}}, "telemetry": {"otlp_endpoint": "jaeger"}});
        let SplitFleet { gate, .. } =
            SplitFleet::start(protocol, &["--fault status=500", "--ranks 2"], &[""], policy).await;
        let collector = gate.net().mock("jaeger", [Script::bare(200)]);
        gate.post(CHAT, &streamed(&text("long", 2000))).await;
        let spans = Traced { gate, engine: collector.clone(), collector }.spans().await;
        assert_eq!(children(&spans, named(&spans, "chat m")).last().unwrap().0, "attempt");
        let attempt = named(&spans, "attempt");
        let phases: Vec<_> = children(&spans, attempt).into_iter().filter(|(name, _)| *name != "connect").collect();
        let names: Vec<_> = phases.iter().map(|(name, _)| *name).collect();
        assert_eq!(names, ["prefill_queue", "remote_prefill", "prefill_queue", "remote_prefill", "prefill", "decode"]);
        assert!((200..210).contains(&phases[3].1) && (10..20).contains(&phases[4].1), "{phases:?}");
        assert_eq!(
            [attribute(attempt, "sluicegate.handoff"), attribute(attempt, "server.address")],
            ["handed_off", "d0"]
        );
        let legs: Vec<_> = spans.iter().filter(|span| span.name == "remote_prefill").collect();
        let described = legs.iter().map(|leg| json!([attribute(leg, "server.address"), attribute(leg, "error.type")]));
        assert_eq!(described.collect::<Value>(), json!([["p0", "backend_failed"], ["p1", null]]));
        assert!(legs.iter().all(|leg| leg.kind() == SpanKind::Client));
        assert_eq!(attribute(named(&spans, "prefill_queue"), "sluicegate.rank"), 0);
    }
}
