//! The simulated engine, asked directly.

use crate::support::*;

fn engine(flags: &str) -> impl Fn(&Value) -> Ask + use<> {
    let net = Net::default();
    net.engine("e", flags);
    move |body| net.ask("e", "POST", CHAT).body(body.to_string())
}

#[tokio::test(start_paused = true)]
async fn it_takes_its_set_times_and_skips_what_is_cached() {
    let ask = engine("--prefill-rate 1000 --decode-rate 10");
    // With its template, the prompt is 1,024 tokens.
    let request = with(chat(&"x".repeat(4096 - 19)), "max_tokens", 11);
    for (cached, millis) in [(0, 2024), (1024, 1000)] {
        let started = Instant::now();
        let answer = ask(&request).await;
        assert_eq!(started.elapsed(), ms(millis));
        let usage = json!({"prompt_tokens": 1024, "completion_tokens": 11, "total_tokens": 1035, "prompt_tokens_details": {"cached_tokens": cached}});
        assert_eq!((&answer.json()["usage"], answer.header("x-simulated")), (&usage, Some("true")));
    }
}

#[tokio::test(start_paused = true)]
async fn requests_wait_for_a_seat_and_show_in_its_metrics() {
    let net = Net::default();
    net.engine("e", "--seats 2 --max-queue 3 --prefill-rate inf");
    let callers: Vec<_> = (0..6).map(|_| net.ask("e", "POST", CHAT).body(chat("hi").to_string()).spawn()).collect();
    settle().await;
    let metrics = net.ask("e", "GET", "/metrics").await;
    assert_eq!((metrics.metric("vllm:num_requests_running"), metrics.metric("vllm:num_requests_waiting")), (2.0, 3.0));
    let answers = futures_util::future::try_join_all(callers).await.unwrap();
    assert_eq!(answers.iter().filter(|answer| answer.status == 503).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_continued_answer_equals_an_unbroken_one() {
    let ask = engine("");
    let whole = ask(&chat("hi")).await.content();
    assert_eq!(ask(&streamed("hi")).await.content(), whole);
    assert_ne!(ask(&chat("ho")).await.content(), whole);

    let mut request = with(chat("hi"), "continue_final_message", true);
    request["messages"].as_array_mut().unwrap().push(json!({"role": "assistant", "content": whole[..40]}));
    assert_eq!(ask(&request).await.status, 400);
    assert_eq!(ask(&with(request, "add_generation_prompt", false)).await.content(), whole[40..]);
}

#[tokio::test(start_paused = true)]
async fn faults_follow_their_script() {
    let ask = engine(
        "--fault status=429,first=1,retry-after=3s --fault error,after=2,first=2 --fault reset,after=3,every=3 --fault close,every=4",
    );
    assert_eq!(ask(&streamed("hi")).await.header("retry-after"), Some("3"));
    let errored = ask(&streamed("hi")).await;
    assert!(errored.content().len() == 8 && errored.text().ends_with(&format!("\"code\":500}}}}\n\n{DONE}")));
    let reset = ask(&streamed("hi")).await;
    assert_eq!((reset.content().len(), reset.intact), (12, false));
    assert_eq!(ask(&streamed("hi")).await.text(), "");
    assert!(ask(&streamed("hi")).await.text().ends_with(DONE));
}

#[tokio::test(start_paused = true)]
async fn the_gateway_understands_it_on_every_route() {
    let net = Net::default();
    net.engine("a", "--output-tokens 5");
    let gate = net.gate("pools: {p: {backends: a}}").await;
    for (path, output) in
        [(CHAT, 5), ("/v1/completions", 5), ("/v1/responses", 5), ("/v1/messages", 5), ("/v1/embeddings", 0)]
    {
        for stream in [false, true] {
            gate.post(path, &json!({"messages": [], "prompt": [1, 2], "input": "hi", "stream": stream})).await;
            let record = gate.last_record();
            assert!(
                record["outcome"] == "ok" && record["output_tokens"] == output && record["input_tokens"].is_u64(),
                "{record}"
            );
        }
    }
}
