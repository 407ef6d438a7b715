//! A handoff between vLLM engines, whose legs are sequential, and whose decoders can do it all.
//!
//! ```text
//! weigh ──▶ prefill leg ──▶ decode leg
//!   └────────────┴───────────────┴──▶ a plain request to the same decoder, if any of them says no or fails
//! ```

use std::time::Duration;

use tokio::time::Instant;

use super::{Handoff, failed_transfer, may_be_failed_transfer, result_of};
use crate::{
    balance::{Lease, TransferOutcome},
    call::{
        Attempt, Handler,
        error::{Code, Error},
        reply::Reply,
        timeline::HandoffResult,
    },
    layers::dispatch::{
        attempt,
        prefill_leg::{self, PrefillLeg, Prefilled},
    },
    policy::HandoffProtocol,
    protocol::handoff,
};

impl<H: Handler<Attempt>> Handoff<'_, H> {
    pub(super) async fn serve_by_nixl(&mut self, decoder: &mut Lease) -> Result<Reply, Error> {
        let Prefilled { engine, request, usage, transfer_params } = match self.prefill(decoder).await {
            Ok(prefilled) => prefilled,
            Err(why) => return self.serve_plainly(decoder, why).await,
        };
        let Some(body) = self.derive(move |body| handoff::nixl_decode(body, &transfer_params?)).await else {
            return self.serve_plainly(decoder, HandoffResult::Unsupported).await;
        };
        attempt::record_sent(&self.plain.call, &self.plain.backend, Instant::now());
        // Some versions leave out a count of zero.
        match self.send_decode_leg(body, Some(usage.cached.unwrap_or(0)), decoder).await {
            Err(error) if may_be_failed_transfer(&error) => {
                // Without a body, the error is the gateway's own, and says what is wrong with the decoder's sidecar.
                let is_sidecars = self.plain.backend.is_gateway() && error.engine_body.is_none();
                let cause = if is_sidecars { error } else { failed_transfer() };
                self.timeline.legs.attempt(|leg| leg.failure = Some((&cause).into()));
                let reply = self.serve_plainly(decoder, HandoffResult::Failed).await?;
                if !is_sidecars {
                    self.record_failed_transfer(engine, decoder);
                }
                Ok(reply)
            }
            // The plain request shows whether the mistake is the caller's.
            Err(error) if error.code == Code::EngineRefused => {
                self.serve_plainly(decoder, HandoffResult::Unsupported).await
            }
            result => {
                self.conclude(HandoffResult::HandedOff);
                result.inspect(|_| self.engines.record_transfer(engine, TransferOutcome::Succeeded(request)))
            }
        }
    }

    /// Has a prefill engine do its part, if that pays.
    async fn prefill(&self, decoder: &mut Lease) -> Result<Prefilled, HandoffResult> {
        let (plain, route) = (&self.plain.call, self.plain.call.route);
        // One transfer serves one sequence, only the decoder has the stored responses, and each leg has a copy of the body.
        let scan = &plain.scan;
        if scan.choices > 1 || scan.is_follow_up() || scan.is_background || !plain.buffers.can_spare(plain.body.len()) {
            return Err(HandoffResult::Unsupported);
        }
        let call = prefill_leg::call_for(plain, self.engines, &self.timeline.legs);
        let request = prefill_leg::pick_request(&call);
        let wait = self.engines.weigh_handoff(&request, &decoder.grant, self.config.min_tokens)? - Instant::now();
        let body = self.derive(move |body| handoff::nixl_prefill(route, body)).await;
        let body = self.reserve(body.ok_or(HandoffResult::Unsupported)?);
        decoder.record_handoff();
        // Half of the request's time is always kept for the decoder to do it all.
        let within = |limit: Duration| Instant::now() + limit.min((call.deadline.at - Instant::now()) / 2);
        loop {
            let leg =
                PrefillLeg::acquire(&call, self.engines, within(wait)).await.map_err(|error| result_of(&error))?;
            attempt::record_sent(plain, &leg.attempt.backend, Instant::now());
            let until = within(call.target.pool.timeouts.first_token.0);
            match leg.send(HandoffProtocol::Nixl, body.clone(), until, self.next.clone()).await {
                Err(error) if prefill_leg::may_try_another(&call, &error) => {}
                result => return result.map_err(|error| result_of(&error)),
            }
        }
    }
}
