//! `POST /cache/purge`, which drops cached answers.

use std::time::Duration;

use http::{Request, StatusCode};
use indexmap::IndexMap;
use serde_json::json;
use tokio::time::timeout;

use super::AdminError;
use crate::{
    app::App,
    call::{RequestBody, tenant::Owner},
    layers::cache::Purge,
};

const MAX_BODY_BYTES: usize = 4096;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns the response body.
pub async fn run(app: &App, request: Request<RequestBody>) -> Result<String, AdminError> {
    let (current, invalid) = (app.current(), |message: String| (StatusCode::BAD_REQUEST, message));
    let mut purge = Purge::default();
    // Unknown, empty and repeated parameters are errors, so that a typo cannot purge everything.
    for (name, value) in parameters(request).await.map_err(invalid)? {
        match name.as_str() {
            "tenant" | "model" if value.is_empty() => return Err(invalid(format!("`{name}` is empty"))),
            "tenant" if purge.owner.is_none() => purge.owner = Some(Owner::tenant(&value)),
            "model" if purge.model.is_none() => purge.model = Some(current.policy.resolve(&value).to_owned()),
            _ => return Err(invalid("a purge takes one `tenant`, one `model`, both or neither".to_owned())),
        }
    }
    let purged = if let Some(caches) = &current.caches { caches.purge(purge).await } else { Ok(0) };
    let local_only = "the store is not answering, so only this gateway's memory was purged; try again";
    let purged = purged.map_err(|_| (StatusCode::SERVICE_UNAVAILABLE, local_only.to_owned()))?;
    Ok(format!("{}\n", json!({"purged": purged})))
}

/// Collects parameters from the query string, and from a JSON or form body.
async fn parameters(request: Request<RequestBody>) -> Result<Vec<(String, String)>, String> {
    let ((head, mut upload), mut body) = (request.into_parts(), Vec::new());
    let read = async {
        while let Some(chunk) = upload.chunk().await.ok()? {
            body.extend(Some(chunk).filter(|chunk| body.len() + chunk.len() <= MAX_BODY_BYTES)?);
        }
        Some(())
    };
    timeout(BODY_TIMEOUT, read).await.ok().flatten().ok_or("the body is cut short, or larger than 4 KiB")?;
    let mut found: Vec<_> =
        form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes()).into_owned().collect();
    let body = crate::protocol::json::strip_bom(&body).trim_ascii();
    if body.starts_with(b"{") {
        found.extend(
            serde_json::from_slice::<IndexMap<String, String>>(body).map_err(|error| format!("the body: {error}"))?,
        );
    } else {
        found.extend(form_urlencoded::parse(body).into_owned());
    }
    Ok(found)
}
