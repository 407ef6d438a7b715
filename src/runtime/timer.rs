//! Timers for a deadline that keeps moving, and for a process that may have been paused.

use std::{
    pin::{Pin, pin},
    task::{Context, Poll, Waker, ready},
};

use tokio::{
    select,
    task::yield_now,
    time::{Instant, Sleep, sleep_until, timeout_at},
};

/// Ready once `due` has come. The timer is reset only if it would fire late or has fired early, so postponing `due`
/// again and again costs nothing.
pub fn poll_until(mut timer: Pin<&mut Sleep>, due: Instant, cx: &mut Context<'_>) -> Poll<()> {
    if due < timer.deadline() {
        timer.as_mut().reset(due);
    }
    loop {
        ready!(timer.as_mut().poll(cx));
        if timer.deadline() >= due {
            return Poll::Ready(());
        }
        timer.as_mut().reset(due);
    }
}

/// A timer for a stream, which is polled after every event and seldom fires. Until it is due it does not touch the runtime's
/// timer, whose memory is rarely in the CPU's cache.
#[derive(Default)]
pub struct StreamTimer(Option<ArmedTimer>);

struct ArmedTimer {
    sleep: Pin<Box<Sleep>>,
    /// When `sleep` will wake the task, and which task.
    wakes_at: Instant,
    waker: Waker,
}

impl StreamTimer {
    /// Like [`poll_until`].
    pub fn poll_until(&mut self, due: Instant, now: Instant, cx: &mut Context<'_>) -> Poll<()> {
        if self
            .0
            .as_ref()
            .is_some_and(|timer| now < timer.wakes_at && timer.wakes_at <= due && timer.waker.will_wake(cx.waker()))
        {
            return Poll::Pending;
        }
        let timer = self.0.get_or_insert_with(|| ArmedTimer {
            sleep: Box::pin(sleep_until(due)),
            wakes_at: due,
            waker: cx.waker().clone(),
        });
        let result = poll_until(timer.sleep.as_mut(), due, cx);
        timer.wakes_at = timer.sleep.deadline();
        timer.waker.clone_from(cx.waker());
        result
    }
}

/// Like [`tokio::time::timeout_at`], but reads what has arrived before it believes the timer.
///
/// When a process continues after a pause, its timers fire before the runtime has looked at its sockets.
pub async fn timeout_unless_arrived<F: Future>(due: Instant, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    if let Ok(output) = timeout_at(due, &mut future).await {
        return Some(output);
    }
    select! {
        biased;
        output = future => Some(output),
        () = poll_sockets() => None,
    }
}

/// Resolves once the runtime has looked at its sockets, and the tasks that this woke have run.
pub async fn poll_sockets() {
    /// Each turn takes in up to 1,024 sockets' events.
    const TURNS: usize = 16;
    for _ in 0..TURNS {
        yield_now().await;
    }
}
