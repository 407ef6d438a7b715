//! Open-loop traffic in virtual time, and what became of it.

use std::sync::Arc;

use tokio::task::JoinHandle;

use super::*;

/// What became of one request. Times are in seconds.
#[derive(Debug)]
pub struct Fate {
    /// Since the traffic began.
    pub sent: f64,
    pub status: u16,
    /// To the response's headers, which a stream sends with its first token.
    pub first: f64,
    pub tokens: u64,
}

/// Sends what `ask` makes at Poisson intervals, and waits for every answer.
pub fn offer(
    gate: &Arc<Gate>,
    per_second: f64,
    seconds: f64,
    mut ask: impl FnMut(&Gate, &mut fastrand::Rng) -> Ask + Send + 'static,
) -> JoinHandle<Vec<Fate>> {
    let (gate, mut random) = (gate.clone(), fastrand::Rng::with_seed(per_second.to_bits()));
    tokio::spawn(async move {
        let (began, mut sent, mut callers) = (Instant::now(), 0.0, Vec::new());
        loop {
            sent -= (1.0 - random.f64()).ln() / per_second;
            if sent >= seconds {
                break futures_util::future::try_join_all(callers).await.unwrap();
            }
            tokio::time::sleep_until(began + Duration::from_secs_f64(sent)).await;
            let (ask, at) = (ask(&gate, &mut random), Instant::now());
            callers.push(tokio::spawn(async move {
                let open = ask.open().await;
                let first = at.elapsed().as_secs_f64();
                let answer = open.finish().await;
                let usage = answer
                    .text()
                    .split_once("\"total_tokens\":")
                    .and_then(|(_, rest)| rest.split([',', '}']).next()?.parse().ok());
                Fate { sent, status: answer.status.as_u16(), first, tokens: usage.unwrap_or(0) }
            }));
        }
    })
}

/// A chat request of about this many tokens, which shares no prefix with another.
pub fn sized(random: &mut fastrand::Rng, prompt: usize, output: u32, stream: bool) -> Value {
    let text = format!("{:016x}{}", random.u64(..), "word".repeat(prompt.saturating_sub(9)));
    let body = with(chat(&text), "max_tokens", output);
    if stream { with(with(body, "stream", true), "stream_options", json!({"include_usage": true})) } else { body }
}

pub fn quantile(values: impl IntoIterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let wanted = share * values.len() as f64;
    values.iter().enumerate().find(|(rank, _)| (rank + 1) as f64 >= wanted).map_or(0.0, |(_, value)| *value)
}
