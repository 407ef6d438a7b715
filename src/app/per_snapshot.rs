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
        tokio::spawn(app.supervisor.supervise("stack rebuilder", async move {
            while reloads.changed().await.is_ok() {
                let Some(this) = weak.upgrade() else { return };
                this.get();
            }
        }));
        this
    }

    /// The value for the newest snapshot.
    pub fn get(&self) -> T {
        let (snapshots, value) = &mut *self.current.lock();
        if snapshots.has_changed().unwrap_or(false) {
            // The snapshot counts as seen only once it is built, so a panic cannot leave the old policy in force.
            let mut newest = snapshots.clone();
            let snapshot = newest.borrow_and_update().clone();
            let old = std::mem::replace(value, (self.build)(&snapshot));
            *snapshots = newest;
            // It may be the last to hold a large cache.
            tokio::task::spawn_blocking(|| drop(old));
        }
        value.clone()
    }
}
