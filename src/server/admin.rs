//! The admin port: probes, metrics, status, the live page and operator actions. No route shows a prompt, an answer or a key.

mod authorize;
mod page;
mod purge;
mod usage;

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use tokio::time::timeout;

use super::{acceptor::ConnectionSlot, connection, metrics, status::GatewayStatus};
use crate::{
    app::App,
    call::{RequestBody, drain::Stage},
    upstream::net::Io,
};

/// How long `/drained` waits for a drain to begin. The `preStop` hooks of a Pod's containers run in no fixed order.
const DRAIN_START_TIMEOUT: Duration = Duration::from_secs(5);
const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
/// Method, path and description, for the help text.
const ROUTES: [(&str, &str, &str); 9] = [
    ("GET", "/", "the live page"),
    ("GET", "/status", "pools, backends and queues, as JSON"),
    ("GET", "/metrics", "for Prometheus"),
    ("GET", "/usage", "tokens and cost: ?from=DAY&to=DAY&by=tenant,model&format=json"),
    ("GET", "/livez", "the process is running, and no background task has panicked"),
    ("GET", "/readyz", "it should be sent traffic"),
    ("GET", "/drained", "answers once a drain has finished, or after 5 s if none has begun"),
    ("POST", "/drain", "starts draining"),
    ("POST", "/cache/purge", "drops cached answers: all, or ?tenant=NAME, or ?model=NAME"),
];

type AdminResponse = Response<Full<Bytes>>;
/// An error status, and a message for the response body.
type AdminError = (StatusCode, String);

/// Serves one connection to the admin port.
pub async fn serve(stream: impl Io + 'static, peer: IpAddr, slot: ConnectionSlot, app: Arc<App>) {
    let service = tower::service_fn(move |request| {
        let app = app.clone();
        async move {
            let respond_with_error = |(status, message): AdminError| respond(status, TEXT, message + "\n");
            Ok::<_, Infallible>(route(&app, request).await.unwrap_or_else(respond_with_error))
        }
    });
    connection::serve(stream, peer.into(), slot, service, None).await;
}

async fn route(app: &App, request: Request<RequestBody>) -> Result<AdminResponse, AdminError> {
    let method = if request.method() == Method::HEAD { "GET" } else { request.method().as_str() };
    let (content_type, body) = match (method, request.uri().path()) {
        ("GET", path) if path == "/" || path.starts_with("/page/") => page::get(app, &request.uri().clone()).await?,
        ("GET", "/livez") => {
            app.supervisor.liveness().map_err(|reason| (StatusCode::SERVICE_UNAVAILABLE, reason))?;
            (TEXT, "ok\n".to_owned())
        }
        ("GET", "/readyz") => {
            app.readiness().map_err(|reason| (StatusCode::SERVICE_UNAVAILABLE, reason.to_owned()))?;
            (TEXT, "ok\n".to_owned())
        }
        ("GET", "/status") => (
            JSON,
            serde_json::to_string_pretty(&GatewayStatus::of(app)).map_err(|error| internal_error(&error))? + "\n",
        ),
        ("GET", "/metrics") => (prometheus::TEXT_FORMAT, metrics::render(app).map_err(|error| internal_error(&error))?),
        ("GET", "/usage") => {
            authorize::check(&request, &app.current().policy.server)?;
            usage::get(app, &request.uri().clone()).await?
        }
        ("GET", "/drained") => {
            if timeout(DRAIN_START_TIMEOUT, app.drain.reaches(Stage::Leaving)).await.is_err() {
                return Ok(respond(StatusCode::OK, TEXT, "no drain has begun\n"));
            }
            app.drain.reaches(Stage::Drained).await;
            (TEXT, "drained\n".to_owned())
        }
        ("POST", "/drain") => {
            authorize::check(&request, &app.current().policy.server)?;
            app.drain.advance(Stage::Leaving);
            (TEXT, "draining\n".to_owned())
        }
        ("POST", "/cache/purge") => {
            authorize::check(&request, &app.current().policy.server)?;
            (JSON, purge::run(app, request).await?)
        }
        (_, path) if ROUTES.iter().any(|route| route.1 == path) => {
            return Err((StatusCode::METHOD_NOT_ALLOWED, help()));
        }
        _ => return Err((StatusCode::NOT_FOUND, help())),
    };
    Ok(respond(StatusCode::OK, content_type, body))
}

fn internal_error(error: &dyn std::error::Error) -> AdminError {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}

fn help() -> String {
    let lines = ROUTES.map(|(method, path, description)| format!("{method:4} {path:13} {description}"));
    format!("Sluicegate's admin port\n\n{}", lines.join("\n"))
}

fn respond(status: StatusCode, content_type: &'static str, body: impl Into<Bytes>) -> AdminResponse {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CONTENT_SECURITY_POLICY, page::CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
