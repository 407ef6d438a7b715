//! What marks a request that the gateway sends to itself, for a batch or a background response.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedSemaphorePermit;

use super::tenant::{CredentialName, Owner, TenantName};
use crate::policy::Priority;

/// Who submitted a job. It stands in for their credential, which is never stored.
///
/// The field names are part of the data folder's format.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobOrigin {
    pub owner: Owner,
    pub tenant: Option<TenantName>,
    pub credential: Option<CredentialName>,
    pub priority: Priority,
    /// The headers of the submitting request that routing goes by.
    pub headers: Vec<(String, String)>,
}

impl JobOrigin {
    /// The name of the tenant's entry in the policy. Empty if there is no tenant.
    pub fn tenant_label(&self) -> &str {
        self.tenant.as_ref().map_or("", |name| &name.listed)
    }
}

/// Goes with one request of a job. No caller can supply one.
#[derive(Debug)]
pub struct JobTicket {
    pub job_id: Arc<str>,
    pub origin: Arc<JobOrigin>,
    /// A line of a batch, which takes only the capacity that other requests leave.
    pub is_batch_line: bool,
    /// Counts it among the job's requests that have not reached an engine. Dropping it lets the next one start.
    window_permit: Mutex<Option<OwnedSemaphorePermit>>,
}

impl JobTicket {
    pub fn new(
        job_id: Arc<str>,
        origin: Arc<JobOrigin>,
        is_batch_line: bool,
        window_permit: OwnedSemaphorePermit,
    ) -> Self {
        Self { job_id, origin, is_batch_line, window_permit: Mutex::new(Some(window_permit)) }
    }

    /// `None` once the request has reached an engine.
    pub fn take_window_permit(&self) -> Option<OwnedSemaphorePermit> {
        self.window_permit.lock().take()
    }
}
