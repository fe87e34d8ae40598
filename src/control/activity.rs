//! Counts of what has been done in a folder since the daemon started.

use std::collections::BTreeMap;

#[derive(Clone, Debug, Default)]
pub struct Activity {
    pub failure_streak: u64,
    /// By the value of the `reason` label.
    pub failures: BTreeMap<&'static str, u64>,
    pub skipped: BTreeMap<&'static str, u64>,
    pub generations: u64,
    /// One observation for each attempt.
    pub durations: Histogram,
}

impl Activity {
    pub(super) fn skip(&mut self, reason: &'static str, count: usize) {
        *self.skipped.entry(reason).or_default() += count as u64;
    }
}

#[derive(Clone, Debug, Default)]
pub struct Histogram {
    pub count: u64,
    pub sum: f64,
    /// How many were at most each bound.
    pub at_most: [u64; Self::BOUNDS.len()],
}

impl Histogram {
    pub const BOUNDS: [f64; 7] = [1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0];

    pub(super) fn observe(&mut self, seconds: f64) {
        self.count += 1;
        self.sum += seconds;
        for (count, bound) in self.at_most.iter_mut().zip(Self::BOUNDS) {
            *count += u64::from(seconds <= bound);
        }
    }
}
