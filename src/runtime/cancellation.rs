//! A signal that is given once, to any number of tasks.
//!
//! A stream looks at it for every event. That reads one flag, which all streams share, and takes no lock.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;
use slab::Slab;

#[derive(Default)]
pub struct CancellationSource {
    /// It is set under the lock.
    is_pulled: AtomicBool,
    waiting: Mutex<Slab<Waker>>,
}

impl CancellationSource {
    pub fn token(self: &Arc<Self>) -> CancellationToken {
        CancellationToken { all: self.clone(), place: None }
    }

    pub fn cancel(&self) {
        let waiting = self.waiting.lock();
        self.is_pulled.store(true, Relaxed);
        waiting.iter().for_each(|(_, waker)| waker.wake_by_ref());
    }
}

/// Resolves once the cords have been pulled.
pub struct CancellationToken {
    all: Arc<CancellationSource>,
    place: Option<(usize, Waker)>,
}

impl Future for CancellationToken {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { all, place } = &mut *self;
        if !place.as_ref().is_some_and(|(_, known)| known.will_wake(cx.waker())) {
            let mut waiting = all.waiting.lock();
            let before = place.replace((waiting.insert(cx.waker().clone()), cx.waker().clone()));
            drop(before.map(|(key, _)| waiting.remove(key)));
        }
        if all.is_pulled.load(Relaxed) { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for CancellationToken {
    fn drop(&mut self) {
        if let Some((key, _)) = self.place {
            self.all.waiting.lock().remove(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_pull_reaches_the_task_that_holds_a_cord_now_and_those_that_come_later() {
        let cords = Arc::<CancellationSource>::default();
        let mut moved = cords.token();
        assert_eq!((&mut moved).now_or_never(), None);
        let task = tokio::spawn(moved);
        tokio::task::yield_now().await;
        assert_eq!(cords.waiting.lock().len(), 1);

        cords.cancel();
        task.await.unwrap();
        assert_eq!(cords.token().now_or_never(), Some(()));
        assert!(cords.waiting.lock().is_empty());
    }
}
