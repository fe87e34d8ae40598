//! What the daemon has last published of each run, for the server to show without waiting for anything.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock};

use super::Run;

/// What has happened to a run since the daemon started.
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

#[derive(Clone, Debug, Default)]
pub struct Histogram {
    pub count: u64,
    pub sum: f64,
    /// How many were at most each bound.
    pub at_most: [u64; Self::BOUNDS.len()],
}

impl Histogram {
    pub const BOUNDS: [f64; 7] = [1.0, 5.0, 15.0, 60.0, 300.0, 900.0, 3600.0];

    pub fn observe(&mut self, seconds: f64) {
        (self.count, self.sum) = (self.count + 1, self.sum + seconds);
        self.at_most.iter_mut().zip(Self::BOUNDS).for_each(|(count, bound)| *count += u64::from(seconds <= bound));
    }
}

pub struct Entry {
    pub run: Run,
    /// None for a run that is recorded but no longer watched.
    pub activity: Option<Activity>,
    /// Changes whenever the entry does.
    pub revision: f64,
}

#[derive(Clone, Default)]
pub struct Board(Arc<RwLock<BTreeMap<String, Arc<Entry>>>>);

impl Board {
    pub fn publish(&self, run: Run, activity: Option<Activity>) {
        let entry = Arc::new(Entry { run, activity, revision: crate::record::now() });
        self.0.write().expect("no writer panics").insert(entry.run.summary.name.clone(), entry);
    }

    pub fn remove(&self, name: &str) {
        self.0.write().expect("no writer panics").remove(name);
    }

    pub fn get(&self, name: &str) -> Option<Arc<Entry>> {
        self.0.read().expect("no writer panics").get(name).cloned()
    }

    /// In name order.
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.0.read().expect("no writer panics").values().cloned().collect()
    }

    pub fn watched(&self) -> Vec<Arc<Entry>> {
        self.entries().into_iter().filter(|entry| entry.activity.is_some()).collect()
    }
}
