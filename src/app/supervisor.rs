//! Supervision of background tasks.
//!
//! Tokio confines a panic to its task. A pool's timer or an accept loop could therefore die while the process looks
//! healthy. A supervised task that panics fails `/livez` instead, so that Kubernetes restarts the container. The task
//! itself is not restarted, since the panic may have left its state inconsistent.

use std::{
    future::poll_fn,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::{Arc, OnceLock},
    task::Poll,
};

use tokio::{
    runtime::Handle,
    task::{AbortHandle, JoinSet},
};

/// Remembers the first background task that panicked. A task that finishes, or is aborted, has not failed.
#[derive(Clone, Default)]
pub struct Supervisor {
    panicked_task: Arc<OnceLock<String>>,
}

impl Supervisor {
    /// Wraps `task` so that a panic in it is logged and fails [`liveness`](Self::liveness).
    pub fn supervise<F: Future<Output = ()>>(&self, name: &str, task: F) -> impl Future<Output = ()> + use<F> {
        let (panicked_task, name) = (self.panicked_task.clone(), name.to_owned());
        async move {
            let mut task = pin!(task);
            // Unwind safety holds because a task that has panicked is never polled again.
            let panicked = poll_fn(|cx| {
                catch_unwind(AssertUnwindSafe(|| task.as_mut().poll(cx)))
                    .map_or(Poll::Ready(true), |poll| poll.map(|()| false))
            });
            if panicked.await {
                // The panic hook has already printed the panic's message and location.
                tracing::error!(task = name, "a background task panicked; /livez fails until the gateway is restarted");
                panicked_task.get_or_init(|| name);
            }
        }
    }

    /// `Err` says why the process should be restarted.
    pub fn liveness(&self) -> Result<(), String> {
        self.panicked_task.get().map_or(Ok(()), |name| Err(format!("the background task `{name}` panicked")))
    }

    pub fn task_set(&self) -> SupervisedTasks {
        SupervisedTasks { supervisor: self.clone(), tasks: JoinSet::new() }
    }
}

/// A set of supervised tasks, which are aborted when it is dropped.
pub struct SupervisedTasks {
    supervisor: Supervisor,
    tasks: JoinSet<()>,
}

impl SupervisedTasks {
    /// Spawns on the current runtime.
    pub fn spawn(&mut self, name: &str, task: impl Future<Output = ()> + Send + 'static) -> AbortHandle {
        self.spawn_on(&Handle::current(), name, task)
    }

    pub fn spawn_on(
        &mut self,
        runtime: &Handle,
        name: &str,
        task: impl Future<Output = ()> + Send + 'static,
    ) -> AbortHandle {
        // Ended tasks stay in a `JoinSet` until they are joined, so reloads would grow it without bound.
        while self.tasks.try_join_next().is_some() {}
        self.tasks.spawn_on(self.supervisor.supervise(name, task), runtime)
    }
}

#[cfg(test)]
mod tests {
    use std::{future::pending, time::Duration};

    use tokio::time::sleep;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_a_panic_fails_liveness_and_the_first_is_named() {
        let supervisor = Supervisor::default();
        let (mut tasks, mut dropped) = (supervisor.task_set(), supervisor.task_set());
        tasks.spawn("finishes", async {});
        let aborted = tasks.spawn("is aborted", pending());
        dropped.spawn("is dropped", pending());
        for (name, seconds) in [("panics first", 3), ("panics later", 4)] {
            tasks.spawn(name, async move {
                sleep(Duration::from_secs(seconds)).await;
                panic!("on purpose");
            });
        }
        sleep(Duration::from_secs(1)).await;
        aborted.abort();
        drop(dropped);
        sleep(Duration::from_secs(1)).await;
        assert_eq!(supervisor.liveness(), Ok(()));
        sleep(Duration::from_secs(5)).await;
        assert_eq!(supervisor.liveness().unwrap_err(), "the background task `panics first` panicked");
    }
}
