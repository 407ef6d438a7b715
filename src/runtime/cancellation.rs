//! A cancellation signal, given once to any number of tasks.
//!
//! A stream polls its token for every event. Unlike tokio-util's token, that reads one flag and takes no lock.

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
    /// Set while `wakers` is locked, so that no waker is missed.
    is_cancelled: AtomicBool,
    wakers: Mutex<Slab<Waker>>,
}

impl CancellationSource {
    pub fn token(self: &Arc<Self>) -> CancellationToken {
        CancellationToken { source: self.clone(), registered: None }
    }

    pub fn cancel(&self) {
        let wakers = self.wakers.lock();
        self.is_cancelled.store(true, Relaxed);
        wakers.iter().for_each(|(_, waker)| waker.wake_by_ref());
    }
}

/// A future that resolves once its source is cancelled.
pub struct CancellationToken {
    source: Arc<CancellationSource>,
    /// Its key among the source's wakers, and the waker that is there.
    registered: Option<(usize, Waker)>,
}

impl Future for CancellationToken {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let Self { source, registered } = &mut *self;
        if !registered.as_ref().is_some_and(|(_, known)| known.will_wake(cx.waker())) {
            let mut wakers = source.wakers.lock();
            let before = registered.replace((wakers.insert(cx.waker().clone()), cx.waker().clone()));
            drop(before.map(|(key, _)| wakers.remove(key)));
        }
        if source.is_cancelled.load(Relaxed) { Poll::Ready(()) } else { Poll::Pending }
    }
}

impl Drop for CancellationToken {
    fn drop(&mut self) {
        if let Some((key, _)) = self.registered {
            self.source.wakers.lock().remove(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn cancelling_wakes_the_task_that_holds_a_token_and_resolves_later_tokens() {
        let source = Arc::<CancellationSource>::default();
        let mut moved = source.token();
        assert_eq!((&mut moved).now_or_never(), None);
        let task = tokio::spawn(moved);
        tokio::task::yield_now().await;
        assert_eq!(source.wakers.lock().len(), 1);

        source.cancel();
        task.await.unwrap();
        assert_eq!(source.token().now_or_never(), Some(()));
        assert!(source.wakers.lock().is_empty());
    }
}
