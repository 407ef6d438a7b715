//! Background responses that the gateway runs.

use crate::support::*;

const RESPONSES: &str = "/v1/responses";

fn request(stream: bool) -> Value {
    json!({"model": "m", "input": "hi", "max_output_tokens": 20, "background": true, "stream": stream, "metadata": {"a": "b"}})
}

fn path_of(response: &Value) -> String {
    format!("{RESPONSES}/{}", response["id"].as_str().unwrap())
}

fn text_of(response: &Value) -> &str {
    response["output"][0]["content"][0]["text"].as_str().unwrap()
}

/// The text of a stream's deltas. Its events must be numbered one by one, and all be of one response.
fn deltas(events: &[Value]) -> String {
    let first = events[0]["sequence_number"].as_u64().unwrap();
    assert!((first..).zip(events).all(|(number, event)| event["sequence_number"] == number), "{events:?}");
    let mut ids = events.iter().filter_map(|event| event["response"]["id"].as_str());
    assert!(ids.all(|id| events.last().unwrap()["response"]["id"] == id));
    events.iter().filter_map(|event| event["delta"].as_str()).collect()
}

#[tokio::test(start_paused = true)]
async fn a_response_is_answered_at_once_and_waits_for_its_engine() {
    let net = Net::default();
    let site = JobSite::start(&net, json!({"pools": {"p": {"backends": "a", "models": "m"}}})).await;
    site.post(RESPONSES, &with(request(false), "model", "x")).await.assert_error(404, "model_not_found", "`x`");
    site.post(RESPONSES, &with(request(false), "store", false)).await.assert_error(
        400,
        "invalid_request",
        "`store: false`",
    );
    let create = async || site.post(RESPONSES, &request(false)).key("k").header("idempotency-key", "once").await.json();
    let created = create().await;
    assert_eq!(
        [&created["status"], &created["background"], &create().await],
        [&json!("queued"), &json!(true), &created]
    );
    sleep(secs(100)).await;
    let (site, engine) = (site.crash().await, net.engine("a", ""));
    let ended = site.ended(&path_of(&created)).await;
    let plain =
        net.ask("a", "POST", RESPONSES).body(with(request(false), "background", false).to_string()).await.json();
    assert_eq!(
        [&ended["id"], &ended["metadata"], &ended["status"]],
        [&created["id"], &json!({"a": "b"}), &plain["status"]]
    );
    assert_eq!((text_of(&ended), engine.counts().requests), (text_of(&plain), 2));
    assert_eq!(site.admin("/usage").await.json()["total"]["output_tokens"], 20);
    site.get(&format!("{}?stream=true", path_of(&created))).await.assert_error(
        400,
        "invalid_request",
        "created with `stream",
    );
}

#[tokio::test(start_paused = true)]
async fn a_stream_goes_on_without_its_caller_and_is_read_again_from_any_event() {
    let net = Net::default();
    net.engine("a", "--decode-rate 2");
    let site = JobSite::start(&net, json!({})).await;
    let mut open = site.post(RESPONSES, &request(true)).key("k").open().await;
    while open.answer.events().len() < 8 {
        open.next().await.unwrap();
    }
    let mut events = open.answer.events();
    drop(open);
    let path = path_of(&events[0]["response"]);
    let after = |event: &Value| site.get(&format!("{path}?stream=true&starting_after={}", event["sequence_number"]));
    events.extend(after(events.last().unwrap()).await.events());
    let ended = site.get(&path).await.json();
    assert_eq!((&*deltas(&events), &events.last().unwrap()["response"]), (text_of(&ended), &ended));
    assert_eq!([&events[0]["type"], &events[1]["type"]], ["response.created", "response.queued"]);
    assert_eq!(site.get(&format!("{path}?stream=true")).await.events(), events);
    for (at, event) in events.iter().enumerate() {
        assert_eq!(after(event).await.events(), events[at + 1..]);
    }
    site.assert_idle().await;
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_interrupted_begins_again_with_later_numbers() {
    let net = Net::default();
    net.engine("a", "--decode-rate 2");
    let site = JobSite::start(&net, json!({})).await;
    let mut open = site.post(RESPONSES, &request(true)).key("k").open().await;
    open.next().await;
    let path = path_of(&open.answer.events()[0]["response"]);
    sleep(secs(3)).await;
    drop(open);
    let site = site.crash().await;
    sleep(secs(3)).await;
    net.engine("a", "");
    let ended = site.ended(&path).await;
    let events = site.get(&format!("{path}?stream=true&starting_after=4")).await.events();
    assert!(
        events[0]["type"] == "response.created" && events[0]["sequence_number"].as_u64() > Some(8),
        "{}",
        events[0]
    );
    assert_eq!(deltas(&events), text_of(&ended));
}

#[tokio::test(start_paused = true)]
async fn cancelling_stops_the_engine_and_ends_the_stream() {
    let net = Net::default();
    let engine = net.engine("a", "--decode-rate 1");
    let site = JobSite::start(&net, json!({})).await;
    let mut open = site.post(RESPONSES, &request(true)).key("k").open().await;
    open.next().await;
    let path = path_of(&open.answer.events()[0]["response"]);
    sleep(secs(3)).await;
    assert_eq!(site.get(&path).await.json()["status"], "in_progress");
    for _ in 0..2 {
        assert_eq!(site.ask("POST", &format!("{path}/cancel")).key("k").await.json()["status"], "cancelled");
    }
    assert_eq!(open.finish().await.events().pop().unwrap()["response"]["status"], "cancelled");
    site.assert_idle().await;
    assert_eq!(engine.counts().aborted, 1);
    assert_eq!(site.ask("DELETE", &path).key("k").await.status, 200);
    assert_eq!((site.get(&path).await.error(), site.stored_files()), ((404, "response_not_found".to_owned()), 0));
}

#[tokio::test(start_paused = true)]
async fn an_engines_refusal_fails_the_response_with_its_words() {
    for stream in [false, true] {
        let net = Net::default();
        net.mock("a", [Script::error(400)]);
        let site = JobSite::start(&net, json!({})).await;
        let answer = site.post(RESPONSES, &request(stream)).key("k").await;
        let created = if stream { answer.events().pop().unwrap()["response"].take() } else { answer.json() };
        let ended = site.ended(&path_of(&created)).await;
        assert_eq!([&ended["status"], &ended["error"]["message"]], ["failed", "the engine's words"]);
        assert!(!stream || created == ended);
    }
}

#[tokio::test(start_paused = true)]
async fn a_follow_up_reaches_the_engine_with_the_engines_own_id() {
    let net = Net::default();
    let engine = net.mock(
        "a",
        [Script::json(200, r#"{"id": "resp_1", "object": "response", "status": "completed", "output": []}"#)],
    );
    let site = JobSite::start(&net, json!({"tenants": {"t": {"api_keys": "k"}}})).await;
    let created = site.post(RESPONSES, &request(false)).key("k").await.json();
    site.ended(&path_of(&created)).await;
    assert_eq!(engine.last().json().get("background"), None);
    assert_eq!(
        site.post(RESPONSES, &json!({"input": "more", "previous_response_id": created["id"]})).key("k").await.status,
        200
    );
    assert_eq!(engine.last().json()["previous_response_id"], "resp_1");
}
