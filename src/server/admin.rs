//! The admin port. Nothing on it shows a prompt, an answer or a key.

use std::{convert::Infallible, future::ready, net::IpAddr, sync::Arc};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use http_body_util::Full;

use super::{connection, gauges, status::Status};
use crate::{app::App, client::Upload, net::Io};

const TEXT: &str = "text/plain; charset=utf-8";
const ROUTES: &str = "\
Sluicegate's admin port

/status   pools, backends and queues, as JSON
/metrics  for Prometheus
/livez    the process is running
/readyz   it should be sent traffic
";

pub async fn serve(stream: impl Io, peer: IpAddr, app: Arc<App>) {
    let service = tower::service_fn(move |request: Request<Upload>| ready(Ok::<_, Infallible>(answer(&app, &request))));
    connection::serve(stream, peer, service).await;
}

fn answer(app: &App, request: &Request<Upload>) -> Response<Full<Bytes>> {
    if !matches!(*request.method(), Method::GET | Method::HEAD) {
        return respond(StatusCode::METHOD_NOT_ALLOWED, TEXT, ROUTES);
    }
    let rendered = |kind, body: Result<String, String>| match body {
        Ok(body) => respond(StatusCode::OK, kind, body),
        Err(problem) => respond(StatusCode::INTERNAL_SERVER_ERROR, TEXT, problem),
    };
    match request.uri().path() {
        "/" => respond(StatusCode::OK, TEXT, ROUTES),
        "/livez" => respond(StatusCode::OK, TEXT, "ok\n"),
        "/readyz" => match app.readiness() {
            Ok(()) => respond(StatusCode::OK, TEXT, "ok\n"),
            Err(reason) => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{reason}\n")),
        },
        "/status" => rendered(
            "application/json",
            serde_json::to_string_pretty(&Status::of(app)).map(|json| json + "\n").map_err(|error| error.to_string()),
        ),
        "/metrics" => rendered(prometheus::TEXT_FORMAT, gauges::render(app).map_err(|error| error.to_string())),
        _ => respond(StatusCode::NOT_FOUND, TEXT, ROUTES),
    }
}

fn respond(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response<Full<Bytes>> {
    let mut response = Response::new(Full::new(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
