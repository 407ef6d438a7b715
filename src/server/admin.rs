//! The admin port. Nothing on it shows a prompt, an answer or a key.

mod guard;
mod purge;

use std::{convert::Infallible, net::IpAddr, sync::Arc};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;

use super::{connection, gauges, status::Status};
use crate::{app::App, client::Upload, net::Io};

const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
const ROUTES: &str = "\
Sluicegate's admin port

GET  /status       pools, backends and queues, as JSON
GET  /metrics      for Prometheus
GET  /livez        the process is running
GET  /readyz       it should be sent traffic
POST /cache/purge  drops cached answers: all, or ?tenant=NAME, or ?model=NAME
";

type Page = Response<Full<Bytes>>;
/// With a sentence that says why.
type Refusal = (StatusCode, String);

pub async fn serve(stream: impl Io, peer: IpAddr, app: Arc<App>) {
    let service = tower::service_fn(move |request| {
        let app = app.clone();
        async move {
            let refuse = |(status, why): Refusal| respond(status, TEXT, why + "\n");
            Ok::<_, Infallible>(answer(&app, request).await.unwrap_or_else(refuse))
        }
    });
    connection::serve(stream, peer, service).await;
}

async fn answer(app: &App, request: Request<Upload>) -> Result<Page, Refusal> {
    let broken = |error: &dyn std::error::Error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string());
    let method = if request.method() == Method::HEAD { "GET" } else { request.method().as_str() };
    let (kind, body) = match (method, request.uri().path()) {
        ("GET", "/") => (TEXT, ROUTES.to_owned()),
        ("GET", "/livez") => (TEXT, "ok\n".to_owned()),
        ("GET", "/readyz") => {
            app.readiness().map_err(|reason| (StatusCode::SERVICE_UNAVAILABLE, reason.to_owned()))?;
            (TEXT, "ok\n".to_owned())
        }
        ("GET", "/status") => {
            (JSON, serde_json::to_string_pretty(&Status::of(app)).map_err(|error| broken(&error))? + "\n")
        }
        ("GET", "/metrics") => (prometheus::TEXT_FORMAT, gauges::render(app).map_err(|error| broken(&error))?),
        ("POST", "/cache/purge") => {
            guard::permit(&request, &app.current().policy.server)?;
            (JSON, purge::run(app, request).await?)
        }
        (method, path) => {
            let is_known = method != "GET" || ROUTES.contains(&format!(" {path} "));
            return Ok(respond(
                if is_known { StatusCode::METHOD_NOT_ALLOWED } else { StatusCode::NOT_FOUND },
                TEXT,
                ROUTES,
            ));
        }
    };
    Ok(respond(StatusCode::OK, kind, body))
}

fn respond(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Page {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
