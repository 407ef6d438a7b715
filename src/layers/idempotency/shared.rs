//! Idempotency across gateways: a key that is new here is claimed in the shared store before anything is generated.

use std::time::Duration;

use http::HeaderValue;
use tokio::time::{sleep, timeout_at};

use super::{
    table,
    table::{KeyClaim, Retention},
};
use crate::{
    call::{
        Call, Handler,
        error::{Code, Error, Fault},
        reply::{Progress, Reply, ReplyBody},
    },
    protocol::headers,
    store::{ClaimResult, SharedClaim},
};

/// The store is polled for another gateway's reply, with exponential backoff between these two intervals.
const INITIAL_POLL_INTERVAL: Duration = Duration::from_millis(10);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How many polls in a row may fail, once another gateway is known to be generating, before the store counts as down.
const MAX_POLL_FAILURES: u8 = 8;

/// The generation's task. It replays another gateway's reply if there is or will be one, and otherwise generates the
/// reply while renewing the claim in the store.
pub async fn generate(claim: KeyClaim, shared: SharedClaim, next: impl Handler, call: Call) {
    let deadline_error = |_| {
        Error::new(Code::BackendTimeout, "the request that this one repeats was not answered in time")
            .blaming(Fault::Caller)
    };
    let acquiring = timeout_at(call.deadline.at, acquire_or_wait(&shared));
    let found = tokio::select! {
        found = acquiring => found.map_err(deadline_error).flatten().transpose(),
        () = claim.abandoned(None) => return,
    };
    if let Some(result) = found {
        if result.is_ok() {
            call.timeline.replayed();
        }
        // It is not kept here too, since only the store knows when it expires.
        return claim.record(result, Retention::Discard).await;
    }
    let recording = async { claim.record(next.handle(call).await, Retention::LocalAndShared(&shared)).await };
    tokio::select! {
        () = recording => {}
        () = shared.keep_renewing() => {}
        () = claim.abandoned(Some(&shared)) => {}
    }
}

/// Waits for another gateway's reply. `None` means that this gateway must generate it: the claim was acquired, or the
/// store is down and the policy allows going on locally.
async fn acquire_or_wait(shared: &SharedClaim) -> Result<Option<Reply>, Error> {
    let (mut interval, mut failures) = (INITIAL_POLL_INTERVAL, None);
    loop {
        match shared.try_acquire().await {
            Ok(ClaimResult::Acquired) => return Ok(None),
            Ok(ClaimResult::KeyReused) => return Err(table::key_reused()),
            Ok(ClaimResult::InProgress) => failures = Some(0),
            Ok(ClaimResult::Completed(stored)) => {
                let mut reply = stored.map(|body| ReplyBody::whole(body, Progress::default()));
                headers::strip_per_request(reply.headers_mut());
                reply.headers_mut().insert(headers::REPLAYED, HeaderValue::from_static("true"));
                return Ok(Some(reply));
            }
            // A generation is known to be running, so a brief store outage is no reason to pay for a second one.
            Err(_) if failures.is_some_and(|failures| failures < MAX_POLL_FAILURES) => {
                failures = failures.map(|failures: u8| failures + 1);
            }
            Err(unavailable) => return shared.store().or_local(Err(unavailable)),
        }
        sleep(interval).await;
        interval = MAX_POLL_INTERVAL.min(2 * interval);
    }
}
