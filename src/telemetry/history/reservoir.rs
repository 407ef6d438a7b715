//! Reservoir sampling by random keys (the basis of Li's Algorithm L).
//!
//! Each item draws a key uniformly from `[0, 1)`, and the sample is the `k` items with the smallest keys. The keys are
//! not stored: the largest of `k` keys below `t` is distributed as `t × U^(1/k)`, and is equally likely to be any item's.
//!
//! The threshold only falls. So a worker can reject most items against a stale copy of it, with no lock and no bias.

use std::sync::Arc;

/// A uniform random sample of at most `capacity` items.
#[derive(Clone)]
pub struct Reservoir<T> {
    /// Copy-on-write, so that a reader clones only a pointer under the history's lock.
    items: Arc<Vec<T>>,
    capacity: usize,
    threshold: f64,
}

impl<T: Clone> Reservoir<T> {
    pub fn new(capacity: usize) -> Self {
        Self { items: Arc::default(), capacity, threshold: 1.0 }
    }

    pub fn items(&self) -> &[T] {
        &self.items
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// An item is kept only if its key is below this.
    pub fn threshold(&self) -> f64 {
        self.threshold
    }

    /// Offers an item, which is built only if it is kept.
    pub fn offer(&mut self, key: f64, item: impl FnOnce() -> T) {
        if key >= self.threshold {
            return;
        }
        let items = Arc::make_mut(&mut self.items);
        if items.len() < self.capacity {
            items.push(item());
        } else {
            items[fastrand::usize(..self.capacity)] = item();
        }
        if items.len() == self.capacity {
            self.threshold *= fastrand::f64().powf(1.0 / self.capacity as f64);
        }
    }

    pub fn shrink_to_fit(&mut self) {
        if let Some(items) = Arc::get_mut(&mut self.items) {
            items.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_is_equally_likely_to_be_kept_although_workers_filter_by_stale_thresholds() {
        fastrand::seed(1);
        let mut times_kept = [0; 40];
        for _ in 0..5000 {
            let (mut reservoir, mut thresholds) = (Reservoir::new(8), [1.0; 2]);
            for item in 0..times_kept.len() {
                // One worker sees a fifth of the items.
                let (key, threshold) = (fastrand::f64(), &mut thresholds[usize::from(item % 5 == 0)]);
                if key < *threshold {
                    reservoir.offer(key, || item);
                    *threshold = reservoir.threshold();
                }
            }
            reservoir.items().iter().for_each(|item| times_kept[*item] += 1);
        }
        // The mean is 5000 × 8 / 40, and this allows four standard deviations.
        assert!(times_kept.iter().all(|times| (887..1113).contains(times)), "{times_kept:?}");
    }
}
