//! Announces the end of a job, as the Standard Webhooks specification has it.
//!
//! An event is saved in the transaction that ends its job, and is sent until it is accepted. So it arrives at least once.
//! Its URL and its secret are those of the policy at the time of sending.

use std::{collections::HashSet, time::Duration};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use http::HeaderName;
use serde_json::json;
use tokio::{
    select,
    time::{sleep, timeout},
};

use super::{
    Jobs, now,
    storage::{blocking, new_id},
};
use crate::{
    call::error::Error,
    policy::WebhookConfig,
    protocol::headers,
    store::{JobRecord, PendingWebhook},
    upstream::net::{self, Network, ThroughProxy},
};

const TIMEOUT: Duration = Duration::from_secs(10);
/// For each tenant.
const MAX_AT_ONCE: u32 = 16;
const MAX_PENDING_PER_TENANT: u32 = 10_000;
const DISK_RETRY_INTERVAL: Duration = Duration::from_mins(1);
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
    /// Each tenant's events go in rounds of their own, so that a receiver which hangs delays no other.
    pub(super) async fn deliver_webhooks(&self, network: &dyn Network) {
        let (mut rounds, mut busy) = (FuturesUnordered::new(), HashSet::new());
        loop {
            let folder = self.storage.folder.clone();
            // Not `exclusively`: a round may be next in line for that, and rounds are not polled meanwhile.
            let pending = blocking(move || Ok(folder.pending_webhooks()?));
            let (pending, mut next_due) = (pending.await.unwrap_or_default(), now() + MAX_PAUSE_SECONDS);
            self.counters.set_pending_webhooks(pending.iter().map(|(_, count, _)| count).sum());
            for (tenant, _, due) in pending {
                if due > now() {
                    next_due = next_due.min(due);
                } else if busy.insert(tenant.clone()) {
                    rounds.push(async move {
                        // What could not be marked as sent is sent again, so that is not tried often.
                        if self.deliver_round(network, &tenant).await.is_err() {
                            sleep(DISK_RETRY_INTERVAL).await;
                        }
                        tenant
                    });
                }
            }
            select! {
            Some(tenant) = rounds.next() => drop(busy.take(&tenant)),
            () = self.webhook_added.notified() => {}
            () = sleep(Duration::from_secs((next_due - now()).try_into().unwrap_or(0))) => {}
            }
        }
    }

    async fn deliver_round(&self, network: &dyn Network, tenant: &str) -> Result<(), Error> {
        let name = tenant.to_owned();
        let due = self
            .storage
            .exclusively(move |storage| Ok(storage.folder.due_webhooks(&name, now(), MAX_AT_ONCE)?))
            .await?;
        let policy = self.policy.lock().clone();
        let attempt = async |event: &PendingWebhook| match policy.webhook_of(tenant) {
            Some(webhook) => send(network, webhook, event).await,
            None => Err("the policy has no `webhook` for its tenant".to_owned()),
        };
        let (results, mut delivered, mut again) = (join_all(due.iter().map(attempt)).await, Vec::new(), Vec::new());
        for (event, result) in due.into_iter().zip(results) {
            self.counters.count_webhook(&event, &result);
            let due = now() + MAX_PAUSE_SECONDS.min(1 << event.attempts.min(20));
            match result {
                Ok(()) => delivered.push(event.id),
                Err(_) => again.push(PendingWebhook { attempts: event.attempts + 1, due, ..event }),
            }
        }
        let name = tenant.to_owned();
        let abandoned = self.storage.exclusively(move |storage| {
            storage.folder.delete_webhooks(&delivered)?;
            storage.folder.save_jobs(&[], &again)?;
            Ok(storage.folder.abandon_webhooks(&name, now() - GIVE_UP_SECONDS, MAX_PENDING_PER_TENANT)?)
        });
        self.counters.count_abandoned_webhooks(tenant, abandoned.await?);
        Ok(())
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
