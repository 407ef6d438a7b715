//! Resumes a stream that breaks: another attempt continues from the text that the caller has been sent.
//!
//! This file decides which streams can be resumed, and makes the next attempt. [`stream`] joins the attempts' bodies
//! into one, and [`splice`] makes their events and token counts read as one answer.

mod counting;
mod splice;
mod stream;

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};

use self::{splice::SentText, stream::ResumableStream};
use crate::{
    balance::{Pools, retry_budget::RetryBudgets, retry_policy},
    call::{
        Call, Handler,
        error::{Error, Fault},
        reply::{Reply, ReplyBody},
        timeline::Purpose,
    },
    layers::Middleware,
    protocol::{
        continuation::{self, Continuation},
        stream_options::UsageRequest,
    },
    upstream::net::{self, Network},
};

/// With no usable backend, a broken stream waits this long for one to come back.
const BACKEND_WAIT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Resume {
    pub budgets: Arc<RetryBudgets>,
    pub pools: Arc<Pools>,
    pub network: Arc<dyn Network>,
}

impl Middleware for Resume {
    async fn call(&self, mut call: Call, next: &impl Handler) -> Result<Reply, Error> {
        let mut reply = attempt(&call, next).await?;
        if reply.body_mut().partial_answer_mut().is_none_or(|partial_answer| partial_answer.is_none()) {
            return Ok(reply);
        }
        Arc::make_mut(&mut call.request).detach();
        let resumer = Resumer { layer: self.clone(), next: next.clone(), call };
        Ok(reply.map(|body| body.wrap(|first| Box::new(ResumableStream::new(first, resumer)))))
    }
}

/// Makes an attempt, and keeps the text of its stream if another attempt could continue from it.
async fn attempt(call: &Call, next: &impl Handler) -> Result<Reply, Error> {
    let keeps_text = call.target.pool.retry.resume
        && call.attempts.remaining() > 1
        && call.scan.stream && call.scan.choices == 1 && !call.scan.is_background
        && call.buffers.can_spare(0)
        // A gateway in front of this one does the resuming.
        && !call.is_from_gateway();
    let mut reply = next.handle(Call { keeps_text, ..call.clone() }).await?;
    let body = reply.body_mut();
    // A gateway behind this one that fell back may have changed the model.
    let can_continue = body.is_stream() && body.served().is_some_and(|served| !served.is_fallback);
    if let Some(partial_answer) = body.partial_answer_mut().filter(|_| !can_continue) {
        *partial_answer = None;
    }
    // Any engine can begin again while there is no text, but only some can go on from one.
    let is_supported =
        body.served().is_some_and(|served| continuation::is_supported(served.backend.engine(), call.route));
    let has_output = body.progress().tokens.is_some();
    match body.partial_answer_mut().filter(|_| !is_supported) {
        Some(partial_answer) if has_output => *partial_answer = None,
        Some(Some(partial_answer)) => partial_answer.must_stay_empty = true,
        _ => {}
    }
    Ok(reply)
}

/// All that is needed to make another attempt at a request, after its reply has left the stack.
struct Resumer<H> {
    layer: Resume,
    next: H,
    /// With the request as it first was.
    call: Call,
}

/// What follows a break.
enum Resumption {
    /// The body of the attempt that continues the answer, after this many `tokens`.
    Continued { body: ReplyBody, tokens: u64 },
    /// The caller has all of the answer's text, and lacks only the closing events.
    Complete { tokens: Option<u64> },
}

impl<H: Handler> Resumer<H> {
    async fn resume(&self, mut error: Error, sent: SentText) -> Option<Resumption> {
        let backend = error.served.as_ref()?.backend.clone();
        let mut call = Call { purpose: Purpose::Resume, ..self.call.clone() };
        let until = (Instant::now() + BACKEND_WAIT.max(call.target.pool.queue.cold_start_wait.0)).min(call.deadline.at);
        error.has_alternative = true;
        if net::is_dead(&*self.layer.network, &backend, &call.target.pool).await {
            error.fault = Fault::Gone;
            backend.activity.check_now.notify_one();
        }

        let mut tokens = 0;
        if !sent.answer.text.is_empty() {
            let request = call.outgoing_body(UsageRequest::AsSent).into_vec();
            let build = |tokens| continuation::build(call.route, backend.engine(), &request, &sent.answer.text, tokens);
            // Nothing is counted for a request that cannot be continued at all.
            build(0)?;
            tokens = counting::count(&self.layer, &call, backend.profile(), &sent, until).await?;
            match build(tokens)? {
                Continuation::Body(body) => call.target = Arc::new(call.target.continuing(&call, body)),
                Continuation::AtLimit => return Some(Resumption::Complete { tokens: Some(tokens) }),
            }
        }

        let mut body = self.retry(&call, error, until).await.map(Reply::into_body).filter(ReplyBody::is_stream)?;
        let first_token = body.progress().tokens.map_or_else(Instant::now, |tokens| tokens.first);
        call.timeline.attempt(|attempt| attempt.first_token = Some(first_token));
        if !sent.is_continued_by(&body.progress().summary) {
            let mismatch = splice::mismatch_error();
            call.timeline.attempt(|attempt| attempt.failure = Some((&mismatch).into()));
            return None;
        }
        body.served_mut().iter_mut().for_each(|served| served.is_resumed = true);
        Some(Resumption::Continued { body, tokens })
    }

    /// Unlike an ordinary retry, it waits for a backend to come back, since the caller cannot start over unnoticed.
    async fn retry(&self, call: &Call, mut error: Error, until: Instant) -> Option<Reply> {
        while retry_policy::back_off(&self.layer.budgets, call, &mut error).await {
            error = loop {
                match attempt(call, &self.next).await {
                    Ok(reply) => return Some(reply),
                    // No engine was reached, so this is waiting and not an attempt.
                    Err(error) if error.served.is_none() || error.fault == Fault::Gone && !error.has_alternative => {
                        call.timeline.discard_attempt(Instant::now());
                        (Instant::now() + POLL_INTERVAL < until).then(|| sleep(POLL_INTERVAL))?.await;
                    }
                    Err(error) => break error,
                }
            };
        }
        None
    }
}
