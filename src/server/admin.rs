//! The admin port. Nothing on it shows a prompt, an answer or a key.

mod guard;
mod page;
mod purge;

use std::{convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;
use tokio::time::timeout;

use super::{acceptor::ConnectionSlot, connection, gauges, status::Status};
use crate::{
    app::App,
    call::{RequestBody, drain::Stage},
    upstream::net::Io,
};

/// The hooks of a Pod's containers start together, but in no order.
const DRAIN_EXPECTED: Duration = Duration::from_secs(5);
const TEXT: &str = "text/plain; charset=utf-8";
const JSON: &str = "application/json";
const ROUTES: [(&str, &str, &str); 8] = [
    ("GET", "/", "the live page"),
    ("GET", "/status", "pools, backends and queues, as JSON"),
    ("GET", "/metrics", "for Prometheus"),
    ("GET", "/livez", "the process is running"),
    ("GET", "/readyz", "it should be sent traffic"),
    ("GET", "/drained", "answers once a drain has finished, or after 5 s if none has begun"),
    ("POST", "/drain", "starts draining"),
    ("POST", "/cache/purge", "drops cached answers: all, or ?tenant=NAME, or ?model=NAME"),
];

type Page = Response<Full<Bytes>>;
/// With a sentence that says why.
type Refusal = (StatusCode, String);

pub async fn serve(stream: impl Io + 'static, peer: IpAddr, place: ConnectionSlot, app: Arc<App>) {
    let service = tower::service_fn(move |request| {
        let app = app.clone();
        async move {
            let refuse = |(status, why): Refusal| respond(status, TEXT, why + "\n");
            Ok::<_, Infallible>(answer(&app, request).await.unwrap_or_else(refuse))
        }
    });
    connection::serve(stream, peer, place, service, None).await;
}

async fn answer(app: &App, request: Request<RequestBody>) -> Result<Page, Refusal> {
    let method = if request.method() == Method::HEAD { "GET" } else { request.method().as_str() };
    let (kind, body) = match (method, request.uri().path()) {
        ("GET", path) if path == "/" || path.starts_with("/page/") => page::get(app, &request.uri().clone()).await?,
        ("GET", "/livez") => (TEXT, "ok\n".to_owned()),
        ("GET", "/readyz") => {
            app.readiness().map_err(|reason| (StatusCode::SERVICE_UNAVAILABLE, reason.to_owned()))?;
            (TEXT, "ok\n".to_owned())
        }
        ("GET", "/status") => {
            (JSON, serde_json::to_string_pretty(&Status::of(app)).map_err(|error| broken(&error))? + "\n")
        }
        ("GET", "/metrics") => (prometheus::TEXT_FORMAT, gauges::render(app).map_err(|error| broken(&error))?),
        ("GET", "/drained") => {
            if timeout(DRAIN_EXPECTED, app.drain.reaches(Stage::Leaving)).await.is_err() {
                return Ok(respond(StatusCode::OK, TEXT, "no drain has begun\n"));
            }
            app.drain.reaches(Stage::Drained).await;
            (TEXT, "drained\n".to_owned())
        }
        ("POST", "/drain") => {
            guard::permit(&request, &app.current().policy.server)?;
            app.drain.advance(Stage::Leaving);
            (TEXT, "draining\n".to_owned())
        }
        ("POST", "/cache/purge") => {
            guard::permit(&request, &app.current().policy.server)?;
            (JSON, purge::run(app, request).await?)
        }
        (_, path) if ROUTES.iter().any(|route| route.1 == path) => {
            return Err((StatusCode::METHOD_NOT_ALLOWED, help()));
        }
        _ => return Err((StatusCode::NOT_FOUND, help())),
    };
    Ok(respond(StatusCode::OK, kind, body))
}

fn broken(error: &dyn std::error::Error) -> Refusal {
    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
}

fn help() -> String {
    let lines = ROUTES.map(|(method, path, answer)| format!("{method:4} {path:13} {answer}"));
    format!("Sluicegate's admin port\n\n{}", lines.join("\n"))
}

fn respond(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Page {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    let headers = [
        (header::CONTENT_TYPE, kind),
        (header::CONTENT_SECURITY_POLICY, page::CONTENT_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::CACHE_CONTROL, "no-store"),
    ];
    response.headers_mut().extend(headers.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}
