//! Announces the end of a job, as the Standard Webhooks specification has it.
//!
//! An event is saved in the transaction that ends its job, and is sent until it is accepted. So it arrives at least once.
//! Its URL and its secret are those of the policy at the time of sending.

use std::time::Duration;

use futures_util::future::join_all;
use http::HeaderName;
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::{Jobs, now, storage::new_id};
use crate::{
    call::error::Error,
    policy::WebhookConfig,
    protocol::headers,
    store::{JobRecord, PendingWebhook},
    upstream::net::{self, Network, ThroughProxy},
};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_AT_ONCE: u32 = 32;
/// The pause after a failure starts at a second, and doubles up to this.
const MAX_PAUSE_SECONDS: i64 = 3600;
const GIVE_UP_SECONDS: i64 = 3 * 86_400;

pub fn event_of(record: &JobRecord) -> PendingWebhook {
    let (id, created) = (new_id("evt_"), now());
    let kind = format!("{}.{}", record.kind.name(), record.object["status"].as_str().unwrap_or_default());
    let body = json!({"id": id, "object": "event", "created_at": created, "type": kind, "data": {"id": record.id}})
        .to_string();
    PendingWebhook { id, tenant: record.origin.tenant_label().to_owned(), body, created, attempts: 0, due: created }
}

impl Jobs {
    pub(super) async fn deliver_webhooks(&self, network: &dyn Network) {
        loop {
            match self.deliver_due(network).await {
                Ok(Some(due)) => drop(
                    timeout(Duration::from_secs((due - now()).try_into().unwrap_or(0)), self.webhook_added.notified())
                        .await,
                ),
                Ok(None) => self.webhook_added.notified().await,
                // What could not be marked as sent is sent again, so this is not done often.
                Err(_) => sleep(Duration::from_mins(1)).await,
            }
        }
    }

    /// Returns when the next is due.
    async fn deliver_due(&self, network: &dyn Network) -> Result<Option<i64>, Error> {
        let due = self.storage.exclusively(|storage| Ok(storage.folder.due_webhooks(now(), MAX_AT_ONCE)?)).await?;
        let policy = self.policy.lock().clone();
        let attempt = async |event: &PendingWebhook| match policy.webhook_of(&event.tenant) {
            Some(webhook) => send(network, webhook, event).await,
            None => Err("the policy has no `webhook` for its tenant".to_owned()),
        };
        let (results, mut finished, mut again) = (join_all(due.iter().map(attempt)).await, Vec::new(), Vec::new());
        for (event, result) in due.into_iter().zip(results) {
            let is_too_old = now() - event.created >= GIVE_UP_SECONDS;
            self.counters.count_webhook(&event, &result, is_too_old);
            if result.is_ok() || is_too_old {
                finished.push(event.id);
            } else {
                let due = now() + MAX_PAUSE_SECONDS.min(1 << event.attempts.min(20));
                again.push(PendingWebhook { attempts: event.attempts + 1, due, ..event });
            }
        }
        let record = self.storage.exclusively(move |storage| {
            if !finished.is_empty() {
                storage.folder.delete_webhooks(&finished.iter().map(String::as_str).collect::<Vec<_>>())?;
            }
            storage.folder.save_jobs(&[], &again)?;
            Ok(storage.folder.pending_webhooks()?)
        });
        let (pending, next_due) = record.await?;
        self.counters.set_pending_webhooks(pending);
        Ok(next_due)
    }
}

/// A redirect is a failure: the policy's URL is the only one that is called.
async fn send(
    network: &dyn Network,
    WebhookConfig { url, secret, tls }: &WebhookConfig,
    event: &PendingWebhook,
) -> Result<(), String> {
    let (server, timestamp) = (&url.server, now());
    let mut request = net::post(server, &url.path_and_query, None, event.body.clone().into());
    let signed = [
        ("webhook-id", event.id.clone()),
        ("webhook-timestamp", timestamp.to_string()),
        ("webhook-signature", secret.sign(&event.id, timestamp, &event.body)),
    ];
    request.headers_mut().extend(signed.map(|(name, value)| (HeaderName::from_static(name), headers::value(value))));
    match timeout(TIMEOUT, net::fetch(&ThroughProxy::to(server, network), server, tls.as_ref(), request)).await {
        Ok(Ok(response)) if response.status().is_success() => Ok(()),
        Ok(Ok(response)) => Err(format!("{server} answered {}", response.status())),
        Ok(Err(error)) => Err(format!("cannot reach {server}: {}", net::root_cause(&error))),
        Err(_) => Err(format!("{server} did not answer within {TIMEOUT:?}")),
    }
}
