//! Takes a batch from wherever the disk says that it had got to, to its end.

use std::{
    collections::HashSet,
    fs::File,
    io::{BufReader, Seek},
    os::unix::fs::FileExt,
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::{BodyExt, Limited};
use serde_json::json;
use tokio::{
    select,
    sync::{OwnedMutexGuard, OwnedSemaphorePermit},
    task::JoinSet,
    time::Instant,
};

use super::{
    input::{self, BatchInputError, LineOrder, LineSpan},
    results::{LineResult, ResultFiles, ResultIds},
    set_status,
};
use crate::{
    call::{
        drain::Stage,
        error::{Code, Error},
        offload,
    },
    layers::jobs::{
        JobClient, Jobs,
        client::Lane,
        files, now,
        open_job::{EarlyEnd, OpenJob, RequestCounts},
        runner::RunOutcome,
        storage::{Part, SizeLimit, blocking},
    },
    protocol::headers,
    store::{JobKind, JobRecord},
};

/// The most lines of one batch that are under way at once.
const MAX_IN_FLIGHT: usize = 4096;
const MAX_ANSWER_BYTES: usize = 64 << 20;
/// How often results are flushed to the device, and counted in the record.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(2);
/// How many lines that were not run get their results in one write.
const UNRUN_LINES_PER_WRITE: usize = 1000;

pub async fn run(jobs: &Arc<Jobs>, job: &Arc<OpenJob>, client: &JobClient) -> Result<RunOutcome, Error> {
    let id = job.id.clone();
    let record = jobs.storage.exclusively(move |storage| storage.record(&id)).await?;
    match run_from(record, jobs, job, client).await {
        // Waiting would not bring it back.
        Err(error) if error.code == Code::NotFound => {
            end(jobs, job, "failed", None, vec![BatchInputError::new("input_lost", None, error.message.clone())]).await
        }
        result => result,
    }
}

async fn run_from(
    mut record: JobRecord,
    jobs: &Arc<Jobs>,
    job: &Arc<OpenJob>,
    client: &JobClient,
) -> Result<RunOutcome, Error> {
    if record.object["in_progress_at"].is_null() {
        let turn = select! {
        biased;
        early = job.until_early_end() => return end(jobs, job, status_of(early), None, Vec::new()).await,
        () = jobs.drain.reaches(Stage::Leaving) => return Ok(RunOutcome::Suspended),
        turn = jobs.validating.clone().lock_owned() => turn,
        };
        match validate(jobs, job, &record, turn).await? {
            Ok(started) => record = started,
            Err(mistakes) => return end(jobs, job, "failed", None, mistakes).await,
        }
    }
    let turn = jobs.turn(job).await;
    if turn.is_none() && job.early_end().is_none() {
        return Ok(RunOutcome::Suspended);
    }
    let (storage, id) = (jobs.storage.clone(), job.id.clone());
    let paths = [storage.path(&id, Part::Transcoded), storage.path(text_of(&record, "input_file_id"), Part::Content)];
    let (input, plan, (results, done)) = blocking(move || {
        let input = File::open(&paths[0]).or_else(|_| File::open(&paths[1]))?;
        let plan = serde_json::from_slice::<LineOrder>(&std::fs::read(storage.path(&id, Part::Plan))?);
        Ok((input, plan.map_err(|_| damaged())?, ResultFiles::open(&storage, &id)?))
    })
    .await?;
    let source = LineSource { input: Arc::new(input), ids: ResultIds::of(&job.id) };
    let mut batch = RunningBatch { jobs, job, source, results, done, total: plan.iter().map(Vec::len).sum() };
    batch.publish_counts();
    let early = batch.run_lines(&plan, client, text_of(&record, "endpoint")).await?;
    match early {
        Some(early) => batch.give_up_on_the_rest(&plan, early).await?,
        None if batch.done.len() < batch.total => return batch.checkpoint().await.map(|()| RunOutcome::Suspended),
        None => {}
    }
    batch.results.sync().await?;
    end(jobs, job, early.map_or("completed", status_of), Some(batch.results), Vec::new()).await
}

/// Saves the batch's plan and returns its record, or else returns what is wrong with its input.
async fn validate(
    jobs: &Jobs,
    job: &OpenJob,
    record: &JobRecord,
    turn: OwnedMutexGuard<()>,
) -> Result<Result<JobRecord, Vec<BatchInputError>>, Error> {
    let (storage, id, endpoint) = (jobs.storage.clone(), job.id.clone(), text_of(record, "endpoint").to_owned());
    let (path, max_body) =
        (storage.path(text_of(record, "input_file_id"), Part::Content), jobs.policy.lock().server.max_body.0);
    let limit = SizeLimit::for_results(&jobs.config());
    let planned = blocking(move || {
        let _turn = turn;
        let (mut input, mut copy) = (File::open(path)?, storage.appender(&id, Part::Transcoded, |_| Ok(0))?);
        if input::transcode(&input, |text| copy.append_now(text, limit))? {
            input = File::open(storage.path(&id, Part::Transcoded))?;
            input.sync_data()?;
        } else {
            storage.remove(&id, &[Part::Transcoded])?;
            input.rewind()?;
        }
        Ok(input::plan(BufReader::with_capacity(1 << 18, input), &endpoint, max_body)?)
    });
    let plan = match planned.await? {
        Ok(plan) => plan,
        Err(mistakes) => return Ok(Err(mistakes)),
    };
    jobs.storage.write(&job.id, Part::Plan, serde_json::to_vec(&plan).unwrap_or_default().into(), limit).await?;
    let total = u32::try_from(plan.iter().map(Vec::len).sum::<usize>()).unwrap_or(u32::MAX);
    job.progress.send_modify(|progress| progress.counts.total = total);
    let started = jobs.storage.update(&job.id, move |record| {
        record.object["request_counts"]["total"] = total.into();
        if record.object["status"] == "validating" {
            set_status(record, "in_progress");
        } else {
            record.object["in_progress_at"] = now().into();
        }
    });
    started.await.map(Ok)
}

/// Ends the batch, and makes its results files that its caller can read.
async fn end(
    jobs: &Arc<Jobs>,
    job: &OpenJob,
    status: &'static str,
    results: Option<ResultFiles>,
    mistakes: Vec<BatchInputError>,
) -> Result<RunOutcome, Error> {
    let (shared, id) = (jobs.clone(), job.id.clone());
    let ended = jobs.storage.exclusively(move |storage| {
        let (mut record, mut files) = (storage.record(&id)?, Vec::new());
        let bytes_before = record.stored_bytes();
        let results =
            results.map_or_else(|| ResultFiles::open(&shared.storage, &id).map(|(results, _)| results), Ok)?;
        for (result, member, count) in
            [(results.output, "output_file_id", "completed"), (results.errors, "error_file_id", "failed")]
        {
            record.object["request_counts"][count] = result.lines.into();
            if result.lines == 0 {
                storage.remove(&result.id, &[Part::Content])?;
                continue;
            }
            record.object[member] = result.id.as_str().into();
            let name = format!("{id}_{}.jsonl", member.trim_end_matches("_file_id"));
            let mut file = JobRecord { id: result.id, kind: JobKind::File, ..record.clone() };
            files::describe(&mut file, &name, "batch_output", result.file.len, shared.expiry(record.output_retention));
            files.push(file);
        }
        if !mistakes.is_empty() {
            record.object["errors"] = json!({"object": "list", "data": mistakes});
        }
        // Its caller has been told that it will be cancelled, though it may have finished meanwhile.
        let status = if record.object["status"] == "cancelling" { "cancelled" } else { status };
        if status == "completed" {
            set_status(&mut record, "finalizing");
        }
        set_status(&mut record, status);
        shared.close(&mut record, &files)?;
        storage.count_records(
            files.iter().chain([&record]).map(JobRecord::stored_bytes).sum::<u64>().saturating_sub(bytes_before),
        );
        // What is left is deleted with the record.
        drop(storage.remove(&id, &[Part::Plan, Part::Transcoded]));
        Ok(RunOutcome::Ended)
    });
    ended.await
}

struct RunningBatch<'a> {
    jobs: &'a Arc<Jobs>,
    job: &'a Arc<OpenJob>,
    source: LineSource,
    results: ResultFiles,
    /// The offsets of the lines that have a result.
    done: HashSet<u32>,
    total: usize,
}

impl RunningBatch<'_> {
    /// Runs the lines that have no result, until there are none, the batch ends early, or a drain has stopped them all.
    ///
    /// Each line is a task, so that none holds a slot for longer because results are slow to write.
    async fn run_lines(
        &mut self,
        plan: &LineOrder,
        client: &JobClient,
        endpoint: &str,
    ) -> Result<Option<EarlyEnd>, Error> {
        let (jobs, job) = (self.jobs, self.job);
        let lanes = plan.iter().map(|lines| {
            let lines: Vec<_> = lines.iter().copied().filter(|line| !self.done.contains(&line.offset)).collect();
            stream::unfold((lines.into_iter(), Lane::new(client, jobs, job, endpoint)), async |(mut lines, lane)| {
                let line = lines.next()?;
                Some(((lane.clone(), line, lane.acquire_window(line.length as usize).await?), (lines, lane)))
            })
            .boxed()
        });
        let mut ready =
            stream::select_all(lanes.collect::<Vec<_>>()).take_until(jobs.drain.reaches(Stage::Leaving)).boxed();
        let (mut tasks, mut has_more, mut next_checkpoint) =
            (JoinSet::new(), true, Instant::now() + CHECKPOINT_INTERVAL);
        let (mut early_end, mut early, mut unreadable) = (Box::pin(job.until_early_end()), None, None);
        while has_more || !tasks.is_empty() {
            select! {
                            biased;
                            end = &mut early_end, if early.is_none() && self.done.len() < self.total => {
                                (early, has_more) = (Some(end), false);
                                tasks.abort_all();
                            }
                            next = ready.next(), if has_more && tasks.len() < MAX_IN_FLIGHT => match next {
                                Some((sender, line, permit)) => drop(tasks.spawn(self.source.clone().run_line(sender, line, permit))),
                                None => has_more = false,
                            },
                            Some(first) = tasks.join_next() => {
                                let mut finished = Vec::new();
                                for joined in [first].into_iter().chain(std::iter::from_fn(|| tasks.try_join_next())) {
                                    match joined {
                                        Ok(Ok(result)) => finished.extend(result),
            // The lines that are under way are still worth finishing.
            Ok(Err(error)) => (unreadable, has_more) = (Some(error), false),
                                        Err(failure) if failure.is_panic() => std::panic::resume_unwind(failure.into_panic()),
                                        Err(_aborted) => {}
                                    }
                                }
                                self.save(finished).await?;
                            }
                        }
            if next_checkpoint <= Instant::now() {
                // The next write reports a disk that has failed.
                drop(self.checkpoint().await);
                next_checkpoint = Instant::now() + CHECKPOINT_INTERVAL;
            }
        }
        unreadable.map_or(Ok(early), Err)
    }

    /// Waits for room if need be, since the results have been paid for.
    async fn save(&mut self, finished: Vec<(LineSpan, LineResult)>) -> Result<(), Error> {
        let ((lines, mut results), before): ((Vec<_>, Vec<_>), _) =
            (finished.into_iter().unzip(), self.results.counts());
        loop {
            let limit = if self.job.early_end().is_some() {
                SizeLimit::NONE
            } else {
                SizeLimit::for_results(&self.jobs.config())
            };
            match self.results.append(&mut results, limit).await {
                Ok(()) => break,
                Err(error) if self.jobs.drain.stage() > Stage::Serving => return Err(error),
                Err(error) => {
                    self.publish_counts();
                    self.jobs.wait_for_disk(self.job, &error).await;
                }
            }
        }
        self.done.extend(lines.iter().map(|line| line.offset));
        let [completed, failed] = self.results.counts();
        self.jobs.counters.count_lines(self.job.origin.tenant_label(), completed - before[0], failed - before[1]);
        self.publish_counts();
        Ok(())
    }

    fn publish_counts(&self) {
        let ([completed, failed], total) = (self.results.counts(), u32::try_from(self.total).unwrap_or(u32::MAX));
        self.job.progress.send_modify(|progress| progress.counts = RequestCounts { total, completed, failed });
    }

    async fn checkpoint(&self) -> Result<(), Error> {
        self.results.sync().await?;
        let counts = json!(self.job.progress.borrow().counts);
        self.jobs.storage.update(&self.job.id, |record| record.object["request_counts"] = counts).await.map(drop)
    }

    /// Gives each line that has no result one that says why.
    async fn give_up_on_the_rest(&mut self, plan: &LineOrder, early: EarlyEnd) -> Result<(), Error> {
        let (code, message) = match early {
            EarlyEnd::Cancelled => ("batch_cancelled", "the batch was cancelled before this line was answered"),
            EarlyEnd::Expired => {
                ("batch_expired", "the batch's `completion_window` ended before this line was answered")
            }
        };
        let mut rest: Vec<_> =
            plan.iter().flatten().copied().filter(|line| !self.done.contains(&line.offset)).collect();
        rest.sort_unstable_by_key(|line| line.offset);
        for lines in rest.chunks(UNRUN_LINES_PER_WRITE) {
            let (source, lines) = (self.source.clone(), lines.to_vec());
            let result = move |line| Ok((line, source.ids.error((line, &source.read(line)?.0), code, message)));
            self.save(blocking(move || lines.into_iter().map(result).collect()).await?).await?;
        }
        Ok(())
    }
}

#[derive(Clone)]
struct LineSource {
    input: Arc<File>,
    ids: ResultIds,
}

impl LineSource {
    /// A line's `custom_id` and its body. It blocks.
    fn read(&self, LineSpan { offset, length }: LineSpan) -> Result<(String, Bytes), Error> {
        let mut text = vec![0; length as usize];
        self.input.read_exact_at(&mut text, offset.into())?;
        let text = Bytes::from(text);
        let line = input::parse(&text).map_err(|_| damaged())?;
        Ok((line.custom_id, text.slice_ref(line.body.get().as_bytes())))
    }

    /// `None` if a drain stopped it.
    async fn run_line(
        self,
        sender: Arc<Lane>,
        line: LineSpan,
        permit: OwnedSemaphorePermit,
    ) -> Result<Option<(LineSpan, LineResult)>, Error> {
        let custom_id = std::sync::OnceLock::new();
        let load = || {
            let (source, custom_id) = (self.clone(), &custom_id);
            async move {
                let (id, body) = blocking(move || source.read(line)).await?;
                custom_id.get_or_init(|| id);
                Ok(body)
            }
        };
        let Some(answered) = sender.send(permit, line.length as usize, load).await? else { return Ok(None) };
        let (custom_id, (head, body)) = (custom_id.into_inner().unwrap_or_default(), answered.reply.into_parts());
        let result = match Limited::new(body, MAX_ANSWER_BYTES).collect().await.map(http_body_util::Collected::to_bytes)
        {
            Ok(body) => {
                let request_id = headers::text(&head.headers, &headers::REQUEST_ID).unwrap_or_default().to_owned();
                offload::if_large(body.len(), move || {
                    self.ids.response((line, &custom_id), head.status, &request_id, &body)
                })
                .await?
            }
            Err(error) => match error.downcast_ref::<Error>() {
                Some(error) if error.code == Code::Draining => return Ok(None),
                Some(error) => self.ids.error((line, &custom_id), error.code.name(), &error.message),
                None => self.ids.error((line, &custom_id), "answer_too_large", "the answer is larger than 64 MiB"),
            },
        };
        Ok(Some((line, result)))
    }
}

fn text_of<'a>(record: &'a JobRecord, member: &str) -> &'a str {
    record.object[member].as_str().unwrap_or_default()
}

fn status_of(early: EarlyEnd) -> &'static str {
    match early {
        EarlyEnd::Cancelled => "cancelled",
        EarlyEnd::Expired => "expired",
    }
}

fn damaged() -> Error {
    Error::new(Code::NotFound, "the batch's files in `server.data_dir` have been changed")
}
