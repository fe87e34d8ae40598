//! How far a worker has got, and when its next result is due.

use super::Now;
use crate::history::{Slowness, Underway};

pub struct Meter {
    doing: String,
    /// The first report of this kind of work, with its time, and the latest, with the amount at the next result.
    first: Option<(u64, f64)>,
    latest: Option<(u64, u64)>,
}

impl Meter {
    pub fn new(doing: &str) -> Self {
        Self { doing: doing.into(), first: None, latest: None }
    }

    pub fn note(&mut self, doing: &str, done: u64, total: u64, now: f64) {
        if doing != self.doing || self.latest.is_some_and(|(before, _)| done < before) {
            *self = Self::new(doing);
        }
        self.first.get_or_insert((done, now));
        self.latest = Some((done, total));
    }

    pub fn read(&self, step: u64, slow: Vec<Slowness>, now: Now) -> Underway {
        let seconds_left = self.first.zip(self.latest).and_then(|((first, since), (done, total))| {
            (done > first).then(|| total.saturating_sub(done) as f64 * (now.steady - since) / (done - first) as f64)
        });
        Underway {
            step,
            doing: self.doing.clone(),
            progress: self.latest.map(|(done, total)| (done as f64 / total.max(1) as f64).min(1.0)),
            due_at: seconds_left.map(|seconds| now.wall + seconds),
            slow,
        }
    }
}
