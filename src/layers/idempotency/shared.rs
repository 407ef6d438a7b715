//! A key that is new to this gateway, but that another may have.

use std::time::Duration;

use http::HeaderValue;
use tokio::time::{sleep, timeout_at};

use super::{
    ledger,
    ledger::{Claim, Keep},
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

const FIRST_LOOK: Duration = Duration::from_millis(10);
const LONGEST_LOOK: Duration = Duration::from_millis(250);

pub async fn generate(claim: Claim, shared: SharedClaim, next: impl Handler, call: Call) {
    let late = |_| {
        Error::new(Code::BackendTimeout, "the request that this one repeats was not answered in time")
            .blaming(Fault::Caller)
    };
    let found = tokio::select! {
        found = timeout_at(call.deadline.at, wait(&shared)) => found.map_err(late).flatten().transpose(),
        () = claim.unwanted(None) => return,
    };
    if let Some(answer) = found {
        if answer.is_ok() {
            call.timeline.replayed();
        }
        // The store has it, and knows when it expires.
        return claim.record(answer, Keep::Nowhere).await;
    }
    let recording = async { claim.record(next.handle(call).await, Keep::Shared(&shared)).await };
    tokio::select! {
        () = recording => {}
        () = shared.keep_renewing() => {}
        () = claim.unwanted(Some(&shared)) => {}
    }
}

/// Another gateway's answer, once it has one. `None` if the generation falls to this one.
async fn wait(shared: &SharedClaim) -> Result<Option<Reply>, Error> {
    let (mut pause, mut misses) = (FIRST_LOOK, None);
    loop {
        match shared.try_acquire().await {
            Ok(ClaimResult::Acquired) => return Ok(None),
            Ok(ClaimResult::KeyReused) => return Err(ledger::reused()),
            Ok(ClaimResult::InProgress) => misses = Some(0),
            Ok(ClaimResult::Completed(answer)) => {
                let mut reply = answer.map(|body| ReplyBody::whole(body, Progress::default()));
                headers::strip_per_request(reply.headers_mut());
                reply.headers_mut().insert(headers::REPLAYED, HeaderValue::from_static("true"));
                return Ok(Some(reply));
            }
            // A generation is known to be running, so a moment's silence is no reason to pay for another.
            Err(_) if misses.is_some_and(|misses| misses < 8) => misses = misses.map(|misses: u8| misses + 1),
            Err(away) => return shared.store().or_local(Err(away)),
        }
        sleep(pause).await;
        pause = LONGEST_LOOK.min(2 * pause);
    }
}
