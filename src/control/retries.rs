//! What follows a failed attempt.

use std::collections::BTreeMap;

use super::Mode;
use crate::fault::{Cause, Fault};
use crate::record::{CheckpointId, Stamp};

/// Seconds to wait after each failure. After the last, a checkpoint is tried again only if it changes or the daemon restarts.
const BACKOFF: [f64; 4] = [2.0, 10.0, 60.0, 600.0];

/// How often files may be found changed by a worker, and unchanged by a look, before that counts as a failure.
const MAX_DISAGREEMENTS: u32 = 4;

/// The failed attempts at each checkpoint, while its files stay as they are.
#[derive(Default)]
pub struct Retries(BTreeMap<CheckpointId, Retry>);

pub struct Retry {
    stamp: Stamp,
    failures: usize,
    disagreements: u32,
    /// None once it has been given up.
    after: Option<f64>,
    /// Whether a verdict should no longer wait for it.
    is_hopeless: bool,
    pub on_cpu: bool,
}

impl Retries {
    pub fn get(&self, id: CheckpointId) -> Option<&Retry> {
        self.0.get(&id)
    }

    pub fn entry(&mut self, id: CheckpointId, stamp: Stamp) -> &mut Retry {
        self.keep_if_unchanged(id, Some(stamp));
        let fresh = Retry { stamp, failures: 0, disagreements: 0, after: None, is_hopeless: false, on_cpu: false };
        self.0.entry(id).or_insert(fresh)
    }

    /// `stamp` is that of the checkpoint's source, if it has one.
    pub fn keep_if_unchanged(&mut self, id: CheckpointId, stamp: Option<Stamp>) {
        if self.0.get(&id).is_some_and(|retry| Some(retry.stamp) != stamp) {
            self.0.remove(&id);
        }
    }

    pub fn remove(&mut self, id: CheckpointId) {
        self.0.remove(&id);
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn may_start(&self, id: CheckpointId, now: f64) -> bool {
        self.0.get(&id).is_none_or(|retry| retry.after.is_some_and(|after| after <= now))
    }

    pub fn is_given_up(&self, id: CheckpointId) -> bool {
        self.0.get(&id).is_some_and(|retry| retry.after.is_none())
    }

    pub fn is_hopeless(&self, id: CheckpointId) -> bool {
        self.0.get(&id).is_some_and(|retry| retry.is_hopeless)
    }
}

impl Retry {
    /// Without counting a failure.
    pub fn put_off(&mut self, until: f64) {
        self.after = Some(until);
    }

    /// For files that a worker found changed. A look will usually bring the new ones. Returns false once too many have not.
    pub fn await_look(&mut self, now: f64) -> bool {
        self.disagreements += 1;
        self.after = Some(now + f64::from(self.disagreements));
        self.disagreements <= MAX_DISAGREEMENTS
    }

    /// Returns the seconds until the next try, if there is to be one.
    pub fn fail(&mut self, fault: &Fault, mode: Mode, now: f64) -> Option<f64> {
        let waits: &[f64] = match (fault.cause, mode) {
            (Cause::Unsupported | Cause::Usage, _) => &[],
            (_, Mode::Watch) => &BACKOFF,
            // `--once` does not wait, but a worker that was killed or pre-empted gets one more try.
            (Cause::Oom | Cause::Other, Mode::Once) => &[0.0],
            (_, Mode::Once) => &[],
        };
        let wait = waits.get(self.failures).copied();
        self.failures += 1;
        self.after = wait.map(|wait| now + wait);
        let is_damaged = matches!(fault.cause, Cause::Corrupt | Cause::Incomplete);
        self.is_hopeless = is_damaged || wait.is_none() || self.failures >= BACKOFF.len();
        wait
    }
}
