//! The live page: its static files and its data routes. The data's format is private to the page, and may change.

use std::time::Duration;

use http::{StatusCode, Uri};
use serde_json::json;
use tokio::{sync::Mutex, task::spawn_blocking, time::Instant};

use super::{AdminError, JSON};
use crate::{
    app::App,
    planner::{InputField, PlanBuilder},
    policy::units::round_to_u64,
    stats::{mean, output::STYLE},
    telemetry::HistoryQuery,
};

/// Forbids inline scripts, `eval` and resources from other origins.
pub const CONTENT_SECURITY_POLICY: &str =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Path, content type and content.
const FILES: [(&str, &str, &str); 9] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", STYLE),
    ("/page/main.js", SCRIPT, include_str!("page/main.js")),
    ("/page/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/page/charts.js", SCRIPT, include_str!("page/charts.js")),
    ("/page/latency.js", SCRIPT, include_str!("page/latency.js")),
    ("/page/fleet.js", SCRIPT, include_str!("page/fleet.js")),
    ("/page/usage.js", SCRIPT, include_str!("page/usage.js")),
    ("/page/planner.js", SCRIPT, include_str!("page/planner.js")),
];

/// Returns the content type and the body.
pub async fn get(app: &App, uri: &Uri) -> Result<(&'static str, String), AdminError> {
    let query: Vec<(String, String)> =
        form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
    let data = match uri.path() {
        "/page/live" => live(app, &query).await?,
        "/page/fields" => json!(InputField::all()).to_string(),
        "/page/plan" => run_blocking(move || plan(&query)).await?,
        path => {
            let file =
                FILES.iter().find(|file| file.0 == path).ok_or_else(|| (StatusCode::NOT_FOUND, super::help()))?;
            return Ok((file.1, file.2.to_owned()));
        }
    };
    Ok((JSON, data))
}

/// Runs slow work on a blocking thread, since this one also answers probes and checks backends. Only one job runs at a
/// time, so that many viewers cannot take more than one core.
pub async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, AdminError> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::const_new(());
    let permit = ONE_AT_A_TIME.lock().await;
    spawn_blocking(move || (work(), permit).0).await.map_err(|error| super::internal_error(&error))
}

/// `/page/live`: the history's report, with the pool's current size for the planner.
async fn live(app: &App, query: &[(String, String)]) -> Result<String, AdminError> {
    let parameter = |name: &str| query.iter().find(|(key, _)| key == name).map(|(_, value)| value.clone());
    let window = Duration::from_secs(parameter("window").and_then(|seconds| seconds.parse().ok()).unwrap_or(300));
    let (selection, telemetry, current) = (
        HistoryQuery { window, pool: parameter("pool"), tenant: parameter("tenant") },
        app.telemetry.clone(),
        app.current(),
    );
    let (policy, now) = (current.policy.clone(), Instant::now());
    let mut report = run_blocking(move || telemetry.history_report(&selection, &policy, now)).await?;

    let pool = report.measured_pool.as_ref().and_then(|name| current.pools.get(name).ok());
    if let Some((measured, pool)) = report.measured.as_mut().zip(pool) {
        let limits: Vec<f64> =
            pool.status().backends.iter().filter(|it| it.health == "up").map(|it| it.load.limit.into()).collect();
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

/// `/page/plan`: runs the planner on the form's fields. Invalid input gets a 200 with an `error` member.
fn plan(query: &[(String, String)]) -> String {
    let mut builder = PlanBuilder::default();
    query.iter().filter(|(_, value)| !value.trim().is_empty()).for_each(|(name, value)| builder.set(name, value));
    builder
        .estimate()
        .map_or_else(|error| json!({"error": error}), |plan| json!({"findings": plan.findings(), "plan": plan}))
        .to_string()
}
