//! The live page: its files, and the data that it asks for. That data's shape is the page's own, and may change with it.

use std::time::Duration;

use http::{StatusCode, Uri};
use serde_json::json;
use tokio::{sync::Mutex, task::spawn_blocking, time::Instant};

use super::{JSON, Refusal};
use crate::{
    app::App,
    planner::{InputField, PlanBuilder},
    policy::units::round_to_u64,
    stats::{mean, output::STYLE},
    telemetry::HistoryQuery,
};

/// It may load nothing from elsewhere, and run no text as script.
pub const CONTENT_POLICY: &str =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const FILES: [(&str, &str, &str); 8] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", STYLE),
    ("/page/main.js", SCRIPT, include_str!("page/main.js")),
    ("/page/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/page/charts.js", SCRIPT, include_str!("page/charts.js")),
    ("/page/latency.js", SCRIPT, include_str!("page/latency.js")),
    ("/page/fleet.js", SCRIPT, include_str!("page/fleet.js")),
    ("/page/planner.js", SCRIPT, include_str!("page/planner.js")),
];

/// With its content type.
pub async fn get(app: &App, uri: &Uri) -> Result<(&'static str, String), Refusal> {
    let query: Vec<(String, String)> =
        form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
    let data = match uri.path() {
        "/page/live" => live(app, &query).await?,
        "/page/fields" => json!(InputField::all()).to_string(),
        "/page/plan" => aside(move || plan(&query)).await?,
        path => {
            let file =
                FILES.iter().find(|file| file.0 == path).ok_or_else(|| (StatusCode::NOT_FOUND, super::help()))?;
            return Ok((file.1, file.2.to_owned()));
        }
    };
    Ok((JSON, data))
}

/// The admin port's thread also answers probes and checks backends. One job runs at a time, whoever asks and however often.
async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, Refusal> {
    static TURN: Mutex<()> = Mutex::const_new(());
    let turn = TURN.lock().await;
    spawn_blocking(move || (work(), turn).0).await.map_err(|error| super::broken(&error))
}

async fn live(app: &App, query: &[(String, String)]) -> Result<String, Refusal> {
    let given = |name: &str| query.iter().find(|(key, _)| key == name).map(|(_, value)| value.clone());
    let window = Duration::from_secs(given("window").and_then(|seconds| seconds.parse().ok()).unwrap_or(300));
    let (selection, telemetry, current) =
        (HistoryQuery { window, pool: given("pool"), tenant: given("tenant") }, app.telemetry.clone(), app.current());
    let (slo, now) = (current.policy.slo, Instant::now());
    let mut report = aside(move || telemetry.history_report(&selection, slo, now)).await?;

    let pool = report.measured_pool.as_ref().and_then(|name| current.pools.get(name).ok());
    if let Some((measured, pool)) = report.measured.as_mut().zip(pool) {
        let limits: Vec<f64> =
            pool.status().backends.iter().filter(|it| it.health == "up").map(|it| it.limit.into()).collect();
        measured.slots = mean(limits.iter().copied()).map(round_to_u64);
        measured.replicas = measured.slots.map(|_| limits.len() as u64);
    }
    let mut data = json!(report);
    data["jaeger_url"] = current
        .policy
        .telemetry
        .jaeger_url
        .as_ref()
        .map_or("http://127.0.0.1:16686".to_owned(), ToString::to_string)
        .into();
    Ok(data.to_string())
}

/// A mistake in the form is an ordinary answer.
fn plan(query: &[(String, String)]) -> String {
    let mut builder = PlanBuilder::default();
    query.iter().filter(|(_, value)| !value.trim().is_empty()).for_each(|(name, value)| builder.set(name, value));
    builder
        .estimate()
        .map_or_else(|error| json!({"error": error}), |plan| json!({"findings": plan.findings(), "plan": plan}))
        .to_string()
}
