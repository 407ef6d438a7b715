//! A value that is built from the policy, and again after each reload.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use super::{App, Snapshot};

/// One worker's copy of a value that depends on the [`Snapshot`]. Reading it writes no memory that other workers use.
pub struct PerSnapshot<T, F> {
    current: Mutex<(watch::Receiver<Arc<Snapshot>>, T)>,
    build: F,
}

impl<T, F> PerSnapshot<T, F>
where
    T: Clone + Send + 'static,
    F: Fn(&Snapshot) -> T + Send + Sync + 'static,
{
    /// Call it on the worker's runtime.
    pub fn new(app: &App, build: F) -> Arc<Self> {
        let (mut reloads, snapshots) = (app.current.subscribe(), app.current.subscribe());
        let value = build(&snapshots.borrow());
        let this = Arc::new(Self { current: Mutex::new((snapshots, value)), build });
        // Without this, an idle worker would keep an old snapshot alive, with its caches and its store connection.
        let weak = Arc::downgrade(&this);
        tokio::spawn(
            async move { while reloads.changed().await.is_ok() && weak.upgrade().map(|it| it.get()).is_some() {} },
        );
        this
    }

    /// The value for the newest snapshot.
    pub fn get(&self) -> T {
        let (snapshots, value) = &mut *self.current.lock();
        if snapshots.has_changed().unwrap_or(false) {
            let snapshot = snapshots.borrow_and_update().clone();
            *value = (self.build)(&snapshot);
        }
        value.clone()
    }
}
