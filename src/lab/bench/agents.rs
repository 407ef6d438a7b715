//! The `agents` workload: a closed loop of sessions, each of which runs one multi-turn conversation after another.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use tokio::{
    sync::mpsc,
    task::JoinSet,
    time::{Instant, sleep},
};

use super::{
    client::{BenchClient, BenchFailure, StreamTimings},
    conversation::{Conversation, ConversationShape, StreamedAnswer},
    prompts::random_text,
};
use crate::{lab::clock::wait_until, runtime::hash::xxh3_64_with_seed};

/// The wait after a failure, and after a refusal without `Retry-After`.
const DEFAULT_BACKOFF: Duration = Duration::from_secs(1);
/// The shortest wait after a refusal, so that `Retry-After: 0` does not cause a busy loop.
const MIN_BACKOFF: Duration = Duration::from_millis(10);

/// One level of the workload.
#[derive(Debug, Clone, Copy)]
pub struct AgentLoad {
    /// The number of conversations that are under way at any time.
    pub sessions: u32,
    pub shape: ConversationShape,
    /// The mean time from an answer to the next turn.
    pub pause: Duration,
    /// No turn begins after this long. `None` if only the number of turns ends the level.
    pub duration: Option<Duration>,
    pub seed: u64,
}

/// What a level measured.
pub struct AgentResults {
    /// Each turn's result, in order of completion.
    pub turns: Vec<Result<StreamTimings, String>>,
    /// The refusals that turns met on their way.
    pub refusals: usize,
    /// The rate of answered turns while all the sessions were running. This leaves out the level's tail after its
    /// `duration`, in which the load falls away.
    pub turns_per_min: f64,
}

/// The state that a level's sessions share.
struct SharedLevel {
    load: AgentLoad,
    client: Arc<BenchClient>,
    system_prompt: String,
    deadline: Option<Instant>,
    max_turns: usize,
    claimed_turns: AtomicUsize,
    refusals: AtomicUsize,
}

impl AgentLoad {
    /// Runs at most `max_turns` turns. `progress` gets the number completed.
    ///
    /// The pauses depend only on the seed. The text depends on `run` too, so that no level or endpoint finds its prompts
    /// in a cache that an earlier one filled.
    pub(super) async fn run(
        self,
        client: &Arc<BenchClient>,
        max_turns: usize,
        run: usize,
        progress: impl Fn(usize),
    ) -> AgentResults {
        let mut text = fastrand::Rng::with_seed(xxh3_64_with_seed(&(run as u64).to_le_bytes(), self.seed));
        let (mut pauses, began) = (fastrand::Rng::with_seed(self.seed), Instant::now());
        let level = Arc::new(SharedLevel {
            load: self,
            client: client.clone(),
            system_prompt: random_text(self.shape.system_tokens, &mut text),
            deadline: self.duration.map(|duration| began + duration),
            max_turns,
            claimed_turns: AtomicUsize::new(0),
            refusals: AtomicUsize::new(0),
        });
        let (sender, mut finished) = mpsc::channel(self.sessions as usize);
        // Dropping the set stops the sessions, if the benchmark is interrupted.
        let mut sessions = JoinSet::new();
        for index in 0..self.sessions {
            sessions.spawn(level.clone().run_session(index, text.fork(), pauses.fork(), sender.clone()));
        }
        drop(sender);

        let (mut turns, mut answered_in_time) = (Vec::new(), 0);
        while let Some(turn) = finished.recv().await {
            answered_in_time += u32::from(turn.is_ok() && level.deadline.is_none_or(|end| Instant::now() <= end));
            turns.push(turn);
            progress(turns.len());
        }
        let window = match self.duration {
            Some(duration) if turns.len() < max_turns => duration,
            duration => began.elapsed().min(duration.unwrap_or(Duration::MAX)),
        };
        AgentResults {
            turns,
            refusals: level.refusals.load(Relaxed),
            turns_per_min: 60.0 * f64::from(answered_in_time) / window.as_secs_f64(),
        }
    }
}

impl SharedLevel {
    /// Runs conversations until the level is over. One whose turn fails is replaced, like one that ends.
    async fn run_session(
        self: Arc<Self>,
        index: u32,
        mut text: fastrand::Rng,
        mut pauses: fastrand::Rng,
        finished: mpsc::Sender<Result<StreamTimings, String>>,
    ) {
        let AgentLoad { sessions, shape, pause, .. } = self.load;
        // The sessions' first conversations are cut short by different amounts, so that they do not all end together.
        let mut turns = shape.turns - index * shape.turns / sessions;
        let mut due = Instant::now();
        loop {
            let mut conversation = Conversation::new(shape, &self.system_prompt, text.fork());
            for _ in 0..std::mem::replace(&mut turns, shape.turns) {
                if self.deadline.is_some_and(|deadline| due >= deadline)
                    || self.claimed_turns.fetch_add(1, Relaxed) >= self.max_turns
                {
                    return;
                }
                wait_until(due).await;
                let mut answer = StreamedAnswer::default();
                let turn = self.run_turn(&conversation, &mut answer).await;
                let has_failed = turn.is_err();
                due = Instant::now() + pause.mul_f64(0.5 + pauses.f64());
                drop(finished.send(turn).await);
                if has_failed {
                    due += DEFAULT_BACKOFF;
                    break;
                }
                conversation.advance(answer.text());
            }
        }
    }

    /// Sends a turn until it is no longer refused. Its times, and its timeout, count from the first try.
    async fn run_turn(
        &self,
        conversation: &Conversation,
        answer: &mut StreamedAnswer,
    ) -> Result<StreamTimings, String> {
        let (body, began) = (self.client.chat_body(&conversation.messages), Instant::now());
        let tries = async {
            loop {
                match self.client.exchange(&body, began, Some(answer)).await {
                    Err(BenchFailure::Refused { retry_after, .. }) => {
                        self.refusals.fetch_add(1, Relaxed);
                        sleep(retry_after.unwrap_or(DEFAULT_BACKOFF).max(MIN_BACKOFF)).await;
                    }
                    result => return result,
                }
            }
        };
        self.client.with_timeout(tries).await
    }
}
