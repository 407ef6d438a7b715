//! Generates a background response. One that is interrupted is generated again from its start.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use http_body_util::{BodyExt, Limited};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::select;

use super::events::{EventLog, OPENING_EVENTS};
use crate::{
    call::{
        drain::Stage,
        error::{Code, Error},
        reply::{End, Reply},
    },
    layers::jobs::{
        JobClient, Jobs,
        client::{Lane, is_worth_waiting},
        now,
        open_job::{EarlyEnd, OpenJob},
        runner::RunOutcome,
        storage::{Part, SizeLimit},
    },
    protocol::{convert, envelope, headers, route::Route, sse},
    store::JobRecord,
};

const MAX_ANSWER_BYTES: usize = 32 << 20;
const LAST_EVENTS: [&str; 4] = ["response.completed", "response.incomplete", "response.failed", "response.cancelled"];

pub async fn run(jobs: &Arc<Jobs>, job: &Arc<OpenJob>, client: &JobClient) -> Result<RunOutcome, Error> {
    let turn = jobs.turn(job).await;
    if turn.is_none() && job.early_end().is_none() {
        return Ok(RunOutcome::Suspended);
    }
    let id = job.id.clone();
    let record = jobs.storage.exclusively(move |storage| storage.record(&id)).await?;
    let mut generation = Generation { jobs, job, record, log: None };
    let generated = select! {
        biased;
        early = job.until_early_end() => Err(early),
        generated = generation.generate(client) => Ok(generated),
    };
    let answer = match generated {
        Ok(Ok(Some(answer))) => answer,
        Ok(Ok(None)) => return Ok(RunOutcome::Suspended),
        // The disk is at fault, and the runner waits for it.
        Ok(Err(error)) if matches!(error.code, Code::StorageFull | Code::Internal) => return Err(error),
        // Running it again would be paid for again, and fail in the same way.
        Ok(Err(error)) => generation.failed(error.code.name(), &error.message),
        Err(EarlyEnd::Expired) => generation.failed("expired", "the response had not ended after 24 hours"),
        Err(EarlyEnd::Cancelled) => generation.with_status("cancelled"),
    };
    while let Err(error) = generation.end(answer.clone()).await {
        if jobs.drain.stage() > Stage::Serving {
            return Err(error);
        }
        jobs.wait_for_disk(job, &error).await;
    }
    Ok(RunOutcome::Ended)
}

struct Generation<'a> {
    jobs: &'a Arc<Jobs>,
    job: &'a Arc<OpenJob>,
    record: JobRecord,
    /// Set while a stream is being written.
    log: Option<EventLog>,
}

impl Generation<'_> {
    /// The response as the engine ended it. `None` if a drain stopped it.
    async fn generate(&mut self, client: &JobClient) -> Result<Option<Value>, Error> {
        let (jobs, job) = (self.jobs, self.job);
        let bytes = usize::try_from(jobs.storage.path(&job.id, Part::Content).metadata()?.len()).unwrap_or(usize::MAX);
        let (lane, mut rounds) = (Lane::new(client, jobs, job, "/v1/responses"), 0);
        loop {
            self.begin().await?;
            let load = || async { jobs.storage.read(&job.id, Part::Content).await.map(Bytes::from) };
            let Some(permit) = lane.acquire_window(bytes).await else { return Ok(None) };
            let Some(answered) = lane.send(permit, bytes, load).await? else { return Ok(None) };
            let result = if headers::is_event_stream(answered.reply.headers()) {
                self.follow(answered.reply).await
            } else {
                self.read_whole(answered.reply).await
            };
            match result {
                Err(error) if error.code == Code::Draining => return Ok(None),
                Err(error) if error.is_disconnect && is_worth_waiting(&error, &mut rounds) => {}
                result => return result.map(Some),
            }
        }
    }

    /// A stream that has had output already begins again, with `response.created`.
    async fn begin(&mut self) -> Result<(), Error> {
        let mut first_event = self.record.first_event;
        self.record.object["status"] = "in_progress".into();
        if let Some(first) = &mut first_event {
            let log = self.log.insert(EventLog::open(self.jobs, self.job).await?);
            if log.next > *first + if *first == 0 { OPENING_EVENTS } else { 1 } {
                *first = log.next;
                let created = json!({"type": "response.created", "sequence_number": 0, "response": self.record.object});
                log.append(self.job, &mut [created], SizeLimit::NONE).await?;
            }
        }
        let object = self.record.object.clone();
        let begun = self
            .jobs
            .storage
            .update(&self.job.id, move |record| (record.object, record.first_event) = (object, first_event));
        self.record = begun.await?;
        Ok(())
    }

    async fn read_whole(&mut self, reply: Reply) -> Result<Value, Error> {
        let (status, body) = (reply.status(), Limited::new(reply.into_body(), MAX_ANSWER_BYTES).collect().await);
        let too_large = |_| Error::new(Code::BackendFailed, "the answer is larger than 32 MiB");
        let body = body.map_err(|error| error.downcast::<Error>().map_or_else(too_large, |error| *error))?.to_bytes();
        let Some(answer) =
            serde_json::from_slice::<Value>(&body).ok().filter(|answer| status.is_success() && answer.is_object())
        else {
            let code = envelope::error_code(&body).unwrap_or_else(|| {
                if status.is_client_error() { "invalid_request" } else { "server_error" }.to_owned()
            });
            return Ok(self.failed(
                &code,
                &envelope::error_message(&body).unwrap_or_else(|| format!("the engine answered {status}")),
            ));
        };
        // A cache, or an engine that ignores `stream`, may answer whole.
        let events = self.log.as_ref().and_then(|_| convert::to_stream(Route::Responses, &answer));
        Ok(self.add_events(events.unwrap_or_default().as_bytes()).await?.unwrap_or(answer))
    }

    async fn follow(&mut self, reply: Reply) -> Result<Value, Error> {
        let (mut body, failure) = (reply.into_body(), Arc::new(Mutex::new(None)));
        let seen = failure.clone();
        body.on_end(move |outcome| {
            if let End::Failed(error) = &outcome.end {
                *seen.lock() = Some(error.clone());
            }
        });
        let (mut unread, mut answer) = (BytesMut::new(), None);
        while let Some(frame) = body.frame().await {
            unread.extend_from_slice(&frame?.into_data().unwrap_or_default());
            let whole =
                std::iter::successors(Some(0), |start| Some(start + sse::frame_len(&unread[*start..], 0)?)).last();
            answer = self.add_events(&unread.split_to(whole.unwrap_or(0))).await?.or(answer);
        }
        let failure = failure.lock().take();
        match (failure, answer) {
            (Some(error), _) if error.is_disconnect || error.code == Code::Draining => Err(error),
            (_, Some(answer)) => Ok(answer),
            (failure, None) => Err(failure
                .unwrap_or_else(|| Error::new(Code::BackendFailed, "the engine's stream ended with no response"))),
        }
    }

    /// Writes an engine's events, but for its first and its last. Returns the response in the last.
    async fn add_events(&mut self, stream: &[u8]) -> Result<Option<Value>, Error> {
        let (mut events, mut answer) = (Vec::new(), None);
        for mut event in sse::events(stream).filter_map(|(_, event)| serde_json::from_slice::<Value>(&event.data).ok())
        {
            match event["type"].as_str() {
                None | Some("error" | "response.created" | "response.queued") => {}
                Some(kind) if LAST_EVENTS.contains(&kind) => {
                    answer = Some(event["response"].take()).filter(Value::is_object);
                }
                Some(_) => {
                    event
                        .get_mut("response")
                        .filter(|it| it.is_object())
                        .into_iter()
                        .for_each(|response| self.adopt(response));
                    events.push(event);
                }
            }
        }
        if let Some(log) = self.log.as_mut().filter(|_| !events.is_empty()) {
            log.append(self.job, &mut events, SizeLimit::NONE).await?;
        }
        Ok(answer)
    }

    /// Makes an engine's response the one that the caller was promised.
    fn adopt(&self, response: &mut Value) {
        for member in ["id", "background", "created_at", "metadata"] {
            response[member] = self.record.object[member].clone();
        }
    }

    fn with_status(&self, status: &str) -> Value {
        let mut response = self.record.object.clone();
        response["status"] = status.into();
        response
    }

    fn failed(&self, code: &str, message: &str) -> Value {
        let mut response = self.with_status("failed");
        response["error"] = json!({"code": code, "message": message});
        response
    }

    /// It may be called again after a failure.
    async fn end(&mut self, mut answer: Value) -> Result<(), Error> {
        let (jobs, job) = (self.jobs, self.job);
        let known = LAST_EVENTS.into_iter().find(|kind| answer["status"] == kind["response.".len()..]);
        let kind = known.unwrap_or("response.completed");
        let engine_id = answer["id"]
            .as_str()
            .filter(|id| *id != &*job.id && matches!(kind, "response.completed" | "response.incomplete"))
            .map(str::to_owned);
        self.adopt(&mut answer);
        answer["status"] = kind["response.".len()..].into();
        if kind == "response.completed" {
            answer["completed_at"] = now().into();
        }
        if let Some(log) = &self.log {
            log.sync().await?;
        }
        jobs.storage.write(&job.id, Part::Answer, answer.to_string().into(), SizeLimit::NONE).await?;
        let (shared, id, status) = (jobs.clone(), job.id.clone(), answer["status"].clone());
        let closed = jobs.storage.exclusively(move |storage| {
            let mut record = storage.record(&id)?;
            (record.object["status"], record.engine_id) = (status, engine_id);
            shared.close(&mut record, &[])?;
            // If this fails, it is deleted with the record.
            drop(storage.remove(&id, &[Part::Content]));
            Ok(())
        });
        closed.await
    }
}
