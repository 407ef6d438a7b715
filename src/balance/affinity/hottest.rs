//! The hottest shared prefixes, with their text, for `warmup.prefixes`.

use std::sync::Arc;

use super::index::Index;
use crate::balance::WarmupRequest;

/// A prefix must be this much hotter than one that is kept, to take its place.
const HYSTERESIS: f64 = 1.5;

/// By the hash of each one's last piece. One that has no primer is being made, or could not be.
#[derive(Default)]
pub struct Hottest(Vec<(u64, Option<Arc<WarmupRequest>>)>);

impl Hottest {
    /// Whether a primer is wanted for this prefix. It says so once.
    pub fn wants(&mut self, key: u64, most: usize, index: &Index) -> bool {
        if most == 0 || self.0.iter().any(|(kept, _)| *kept == key) {
            return false;
        }
        if self.0.len() >= most {
            let heats = self.0.iter().map(|(kept, _)| index.popularity(*kept).backends).enumerate();
            let coldest = heats.min_by(|a, b| a.1.total_cmp(&b.1));
            let Some((at, _)) = coldest.filter(|(_, heat)| HYSTERESIS * heat < index.popularity(key).backends) else {
                return false;
            };
            self.0.swap_remove(at);
        }
        self.0.push((key, None));
        true
    }

    pub fn keep(&mut self, primer: WarmupRequest) {
        let key = primer.prefix.chunks.last().map(|piece| piece.hash);
        if let Some((_, place)) = self.0.iter_mut().find(|(kept, _)| Some(*kept) == key) {
            *place = Some(Arc::new(primer));
        }
    }

    /// Hottest first. Those beyond `most` are dropped.
    pub fn ranked(&mut self, most: usize, index: &Index) -> Vec<Arc<WarmupRequest>> {
        self.0.sort_by(|a, b| index.popularity(b.0).backends.total_cmp(&index.popularity(a.0).backends));
        self.0.truncate(most);
        self.0.iter().filter_map(|(_, primer)| primer.clone()).collect()
    }
}
