//! The live page: its static files and its data routes. The data's format is private to the page, and may change.

mod live;

use http::{StatusCode, Uri};
use serde_json::json;
use tokio::{sync::Mutex, task::spawn_blocking};

use super::{AdminError, JSON};
use crate::{
    app::App,
    planner::{InputField, PlanBuilder},
    stats::output::{OutputFormat, Render, STYLE},
};

/// Forbids inline scripts, `eval` and resources from other origins.
pub const CONTENT_SECURITY_POLICY: &str =
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; base-uri 'none'";
const SCRIPT: &str = "text/javascript; charset=utf-8";
/// Path, content type and content.
const FILES: [(&str, &str, &str); 12] = [
    ("/", "text/html; charset=utf-8", include_str!("page/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", STYLE),
    ("/page/main.js", SCRIPT, include_str!("page/main.js")),
    ("/page/dom.js", SCRIPT, include_str!("page/dom.js")),
    ("/page/address.js", SCRIPT, include_str!("page/address.js")),
    ("/page/problems.js", SCRIPT, include_str!("page/problems.js")),
    ("/page/requests.js", SCRIPT, include_str!("page/requests.js")),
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
        "/page/live" => live::get(app, &query).await?,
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

/// `/page/plan`: runs the planner on the form's fields. Invalid input gets a 200 with an `error` member.
fn plan(query: &[(String, String)]) -> String {
    let mut builder = PlanBuilder::default();
    query.iter().filter(|(_, value)| !value.trim().is_empty()).for_each(|(name, value)| builder.set(name, value));
    builder
        .estimate()
        .map_or_else(|error| json!({"error": error}), |plan| json!({"findings": plan.findings(), "text": plan.text(), "csv": plan.render(OutputFormat::Csv), "plan": plan}))
        .to_string()
}
