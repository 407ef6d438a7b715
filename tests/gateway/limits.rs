//! The request token bucket.

use crate::support::*;

async fn limited(requests: &str) -> (Gate, Mock) {
    under(&format!("limits: {{requests: {requests}}}"), [Script::ok()]).await
}

fn level(answer: &Answer) -> [&str; 3] {
    ["limit", "remaining", "reset"].map(|name| answer.header(&format!("x-ratelimit-{name}-requests")).unwrap())
}

#[tokio::test(start_paused = true)]
async fn a_burst_is_admitted_and_then_the_rate() {
    let (gate, mock) = limited("{rate: 2/s, burst: 3}").await;
    for expected in [["3", "2", "500ms"], ["3", "1", "1s"], ["3", "0", "1.5s"]] {
        assert_eq!(level(&gate.chat().await), expected);
    }
    let refused = gate.chat().await;
    refused.assert_error(429, "rate_limited", "limits.requests");
    assert_eq!(level(&refused), ["3", "0", "1.5s"]);
    assert_eq!(
        ["retry-after", "retry-after-ms", "x-should-retry"].map(|name| refused.header(name).unwrap()),
        ["1", "500", "true"]
    );
    assert_eq!(gate.ask("GET", "/health").await.status, 200);

    sleep(ms(500)).await;
    assert_eq!((gate.chat().await.status.as_u16(), mock.calls()), (200, 4));
}

#[tokio::test(start_paused = true)]
async fn the_burst_is_one_periods_allowance_and_a_long_wait_is_not_worth_a_retry() {
    let (gate, _mock) = limited("10/h").await;
    assert_eq!(level(&gate.post(CHAT, "{").await), ["10", "9", "6m0s"]);
    for _ in 0..9 {
        assert_eq!(gate.chat().await.status, 200);
    }
    let refused = gate.chat().await;
    assert_eq!((refused.header("retry-after"), refused.header("x-should-retry")), (Some("60"), Some("false")));
}
