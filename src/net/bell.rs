//! A waker for a future that is driven by whoever waits for its results.
//!
//! hyper's connection and its bodies wake each other at every step. Within one task, each of those wake-ups would
//! have the whole task polled again, to no end.

use std::{
    sync::{
        Arc,
        atomic::{
            AtomicU8,
            Ordering::{AcqRel, Acquire},
        },
    },
    task::{Wake, Waker},
};

use parking_lot::Mutex;

const RUNG: u8 = 0;
/// Its owner is at work, and will look at it again without being woken.
const ATTENDED: u8 = 1;
const AWAITED: u8 = 2;

pub struct Bell {
    state: AtomicU8,
    owner: Mutex<Waker>,
}

impl Bell {
    /// It has rung, since a future must be polled once before it can ask to be.
    pub fn new() -> Arc<Self> {
        Arc::new(Self { state: AtomicU8::new(RUNG), owner: Mutex::new(Waker::noop().clone()) })
    }

    /// Whether it has rung since this was last asked. From now on, it wakes nobody.
    pub fn attend(&self) -> bool {
        self.state.swap(ATTENDED, AcqRel) == RUNG
    }

    /// Has the next ring wake `owner`. `false` if it has rung already.
    pub fn leave(&self, owner: &Waker) -> bool {
        self.owner.lock().clone_from(owner);
        self.state.compare_exchange(ATTENDED, AWAITED, AcqRel, Acquire).is_ok()
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(RUNG, AcqRel) == AWAITED {
            self.owner.lock().wake_by_ref();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_wakes_only_an_owner_who_has_left() {
        // Another bell shows whether it was woken.
        let (bell, owner) = (Bell::new(), Bell::new());
        let waker = Waker::from(owner.clone());
        assert!(bell.attend() && owner.attend());

        bell.wake_by_ref();
        assert!(!bell.leave(&waker) && bell.attend() && !owner.attend());

        assert!(bell.leave(&waker));
        bell.wake_by_ref();
        assert!(owner.attend() && bell.attend());
    }
}
