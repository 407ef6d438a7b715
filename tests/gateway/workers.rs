//! Four worker threads of the real binary race for one pool and one budget.
//!
//! The backend answers nothing until every refusal has arrived. No budget is refunded before then, so the number of
//! admissions is exact however the threads are scheduled.

use std::{
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use bytes::Bytes;
use http::{Method, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use sluicegate::testing::Io;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::timeout,
};

use crate::support::*;

const CALLERS: u32 = 200;
const ADMITTED: u32 = 120;
const CONCURRENCY: usize = 3;
/// A prompt that is estimated at 100 tokens, and `max_tokens`.
const RESERVED_TOKENS: u32 = 100 + 400;
const INPUT_TOKENS: u32 = 7;
const OUTPUT_TOKENS: u32 = 3;
/// The size of a budget that must not be the one to refuse.
const PLENTY: u32 = 1_000_000;

/// A backend that holds its answers until it is released, and records its peak concurrency.
#[derive(Default)]
struct CountingBackend {
    is_released: watch::Sender<bool>,
    calls: AtomicUsize,
    in_flight: AtomicUsize,
    peak: AtomicUsize,
}

impl CountingBackend {
    async fn listen(self: Arc<Self>) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let backend = self.clone();
                let service = service_fn(move |request| backend.clone().answer(request));
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            }
        });
        address
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
        if request.method() == Method::POST {
            self.calls.fetch_add(1, SeqCst);
            self.peak.fetch_max(self.in_flight.fetch_add(1, SeqCst) + 1, SeqCst);
            request.into_body().collect().await.unwrap();
            self.is_released.subscribe().wait_for(|is_released| *is_released).await.unwrap();
            // Leaves time for a request beyond the limit to overlap this one.
            sleep(ms(1)).await;
            self.in_flight.fetch_sub(1, SeqCst);
        }
        let body = json!({
            "choices": [{"message": {"content": "hi"}, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS},
        });
        Ok(Response::builder().header("content-type", "application/json").body(body.to_string().into()).unwrap())
    }
}

/// Budgets that refill too slowly to matter.
fn limits(requests: u32, tokens: u32, concurrent: u32) -> Value {
    let bucket = |burst| json!({"rate": "1/day", "burst": burst});
    json!({"requests": bucket(requests), "tokens": bucket(tokens), "concurrent": concurrent})
}

/// Two tenants race for the overall `limits`, one of which has room for `ADMITTED` requests and refuses with `code`.
async fn race(limits_for_all: Value, code: &str) {
    let backend = Arc::new(CountingBackend::default());
    let pool = json!({
        "backends": backend.clone().listen().await.to_string(),
        "engine": "openai",
        "concurrency": CONCURRENCY,
        "queue": {"max_wait": "10m"},
        "health": {"timeout": "1m"},
    });
    let tenant = |key| json!({"api_keys": key, "limits": limits(PLENTY, PLENTY, PLENTY)});
    let policy = json!({
        "server": {"workers": 4},
        "pools": {"p": pool},
        "limits": limits_for_all,
        "tenants": {"a": tenant("a"), "b": tenant("b")},
        "telemetry": {"access_log": false},
    });
    let gateway = Process::gateway(&policy.to_string());
    eventually(async || gateway.admin("/readyz").await.status == 200).await;

    // Connections are dealt to the workers in turn. All are open before any request is sent.
    let (body, mut requests) = (with(chat(&"word".repeat(96)), "max_tokens", 400).to_string(), Vec::new());
    for index in 0..CALLERS {
        let stream: Box<dyn Io> = Box::new(TcpStream::connect(gateway.address).await.unwrap());
        let key = if index % 3 == 0 { "a" } else { "b" };
        requests.push(Ask::new(async { stream }, "POST", CHAT).key(key).body(body.clone()));
    }
    let mut callers: JoinSet<_> = requests.into_iter().map(IntoFuture::into_future).collect();
    let mut next_answer =
        async || timeout(secs(60), callers.join_next()).await.expect("an answer is missing").unwrap().unwrap();

    for _ in ADMITTED..CALLERS {
        assert_eq!(next_answer().await.error(), (429, code.to_owned()));
    }
    eventually(async || {
        let queued = gateway.admin("/status").await.json()["pools"]["p"]["queued"].take();
        queued == ADMITTED as usize - CONCURRENCY && backend.in_flight.load(SeqCst) == CONCURRENCY
    })
    .await;
    backend.is_released.send_replace(true);
    for _ in 0..ADMITTED {
        assert_eq!(next_answer().await.status, 200);
    }
    assert_eq!((backend.calls.load(SeqCst), backend.peak.load(SeqCst)), (ADMITTED as usize, CONCURRENCY));

    // A request is recorded just after its caller has the answer.
    eventually(async || gateway.admin("/metrics").await.metric("sluicegate_requests_total") >= CALLERS.into()).await;
    gateway.becomes_idle().await;
    let (status, metrics) = (gateway.admin("/status").await.json(), gateway.admin("/metrics").await);
    let tenants = [&status["tenants"]["a"], &status["tenants"]["b"]];
    assert!(tenants.iter().all(|tenant| tenant["in_flight"] == 0), "{status:#}");
    for (budget, spent) in [("requests", ADMITTED), ("tokens", ADMITTED * (INPUT_TOKENS + OUTPUT_TOKENS))] {
        let remaining = |account: &Value| account[format!("{budget}_remaining")].as_f64().unwrap();
        let overall = policy["limits"][budget]["burst"].as_f64().unwrap() - remaining(&status["limits"]);
        let by_tenants: f64 = tenants.iter().map(|tenant| f64::from(PLENTY) - remaining(tenant)).sum();
        assert_eq!([overall, by_tenants], [f64::from(spent); 2], "{budget}");
    }
    for (series, expected) in [
        ("requests_total{operation", CALLERS),
        ("tokens_total{kind=\"input\"", ADMITTED * INPUT_TOKENS),
        ("tokens_total{kind=\"output\"", ADMITTED * OUTPUT_TOKENS),
        ("attempts_total", ADMITTED),
        ("request_duration_seconds_count", ADMITTED),
        ("requests_in_flight", 0),
        ("queue_depth", 0),
    ] {
        assert_eq!(metrics.metric(&format!("sluicegate_{series}")), f64::from(expected), "{series}");
    }
    for (outcome, expected) in [("ok", ADMITTED), (code, CALLERS - ADMITTED)] {
        let series = metrics.text().lines().filter(|line| line.contains(&format!("outcome=\"{outcome}\"")));
        let count: u32 = series.map(|line| line.rsplit(' ').next().unwrap().parse::<u32>().unwrap()).sum();
        assert_eq!(count, expected, "{outcome}");
    }
}

#[tokio::test]
async fn a_budget_of_requests_admits_exactly_its_size() {
    race(limits(ADMITTED, PLENTY, PLENTY), "rate_limited").await;
}

#[tokio::test]
async fn a_budget_of_tokens_admits_exactly_its_size() {
    race(limits(PLENTY, ADMITTED * RESERVED_TOKENS, PLENTY), "token_limited").await;
}

#[tokio::test]
async fn a_limit_on_concurrent_requests_admits_exactly_its_size() {
    race(limits(PLENTY, PLENTY, ADMITTED), "too_many_concurrent").await;
}
