//! Continues a stream that has broken, from the text that its caller has been sent.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep};
use tower::{Service, ServiceExt};

use crate::{
    call::{
        Answer, Call, Request, RoutingHints,
        backend::Backend,
        error::{Error, Fault, Origin},
        reply::{Break, Mending, Reply, Resume, Sent, Sequel},
        timeline::Purpose,
    },
    layers::retry::Retry,
    policy::units::round_to_u64,
    protocol::{continuation, continuation::Continuation},
    upstream::net,
};

/// With no backend to be had, a stream waits this long for one to come back, and looks this often.
const PATIENCE: Duration = Duration::from_secs(10);
const LOOK: Duration = Duration::from_millis(250);

pub struct Resumer<S> {
    pub retry: Retry<S>,
    /// With the request as it first was.
    pub call: Call,
}

impl<S> Resume for Resumer<S>
where
    S: Service<Call, Response = Reply, Error = Error, Future = Answer> + Send + 'static,
{
    fn resume(mut self: Box<Self>, broke: Break) -> Mending {
        Box::pin(async move {
            let Break { error, tokens, sent } = broke;
            self.call.timeline.attempt(|attempt| {
                (attempt.failure, attempt.first_token) = (Some((&error).into()), tokens.map(|tokens| tokens.first));
            });
            let whole = Sequel::Whole {
                input: round_to_u64(self.call.estimate.input),
                shows_usage: self.call.scan.include_usage.is_none(),
            };
            let backend = self.call.timeline.record().grants().next_back().map(|grant| grant.backend.clone());
            let (text, tokens, backend) = match (sent, backend) {
                (Sent::Everything, _) => return whole,
                (Sent::Text(text, tokens), Some(backend)) if error.fault != Fault::Caller => (text, tokens, backend),
                _ => return Sequel::None,
            };
            let mut rest = Call { purpose: Purpose::Resume, ..self.call.clone() };
            if !text.is_empty() {
                match continuation::build(rest.route, backend.engine(), &rest.outgoing_body().into_vec(), &text, tokens)
                {
                    Some(Continuation::Body(body)) => {
                        let hints = Arc::new(RoutingHints { continues: Some(rest.route), ..(*rest.hints).clone() });
                        rest.request = Arc::new(Request {
                            body: body.into(),
                            edits: Vec::new(),
                            hints,
                            ..(*rest.request).clone()
                        });
                    }
                    Some(Continuation::AtLimit) => return whole,
                    None => return Sequel::None,
                }
            }
            let Some(reply) = self.find(&mut rest, error, &backend).await else { return Sequel::None };
            let first_token = reply.body().progress().tokens.map_or_else(Instant::now, |tokens| tokens.first);
            rest.timeline.attempt(|attempt| attempt.first_token = Some(first_token));

            Sequel::Rest(reply.into_body(), self)
        })
    }
}

impl<S: Service<Call, Response = Reply, Error = Error>> Resumer<S> {
    async fn find(&mut self, call: &mut Call, mut error: Error, backend: &Backend) -> Option<Reply> {
        error.origin = Some(Origin { backend: backend.id, has_alternative: true });
        if net::is_dead(&*self.retry.network, backend, &call.pool).await {
            error.fault = Fault::Gone;
        }
        let until = (Instant::now() + PATIENCE.max(call.pool.queue.cold_start_wait.0)).min(call.deadline.at);
        loop {
            self.retry.prepare(call, &mut error).await?;
            error = loop {
                match self.retry.inner.ready().await.ok()?.call(call.clone()).await {
                    Ok(reply) => return reply.body().is_stream().then_some(reply),
                    // No engine was reached, so this is waiting and not an attempt.
                    Err(away)
                        if away.origin.is_none_or(|origin| away.fault == Fault::Gone && !origin.has_alternative) =>
                    {
                        call.timeline.record().attempts.pop();
                        call.timeline.attempt(|attempt| _ = attempt.backoff.get_or_insert_with(Instant::now));
                        (Instant::now() + LOOK < until).then(|| sleep(LOOK))?.await;
                    }
                    Err(error) => break error,
                }
            };
        }
    }
}
