//! One watched folder: what is in it, and what has not yet been given to a run.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::kinship::Continuity;
use super::{Activity, Completion, FolderIdentity, Mode, Orders, Sighting, Snapshot, patience};
use crate::fault::{Cause, Fault};
use crate::history::{CheckpointRecord, CheckpointState};
use crate::record::{CheckpointId, RunId};

/// No more causes of waiting than this are spelt out.
const MAX_WAITS: usize = 5;

/// Seconds for which a folder must be missing to have been deleted by the user. A script that clears it before each
/// save makes it again at once.
const DELETED_AFTER: f64 = 3.0;

/// Seconds without a write after which a half-written checkpoint that a later one has overtaken will not be finished.
const ABANDONED_AFTER: f64 = 60.0;

pub struct Folder {
    pub orders: Arc<Orders>,
    /// The experiment that is using it now.
    pub current: Option<RunId>,
    pub sight: Sight,
    /// Whether a look at it has stopped making progress.
    pub stuck: bool,
    pub identity: Option<FolderIdentity>,
    missing_since: Option<f64>,
    pub continuity: Continuity,
    /// Whether what is in it is left from a run that has just been forgotten.
    pub was_forgotten: bool,
    pub placed: BTreeMap<PathBuf, (RunId, CheckpointId)>,
    pub arrivals: BTreeMap<PathBuf, Arrival>,
    pub placing: Placing,
    /// What is wrong with a checkpoint that has no record to say it on.
    pub problem: Option<Fault>,
    pub activity: Activity,
    /// When anything last changed in it.
    pub changed_at: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sight {
    /// Its run has to be loaded, and the folder looked at afresh.
    Waking,
    /// That look has been asked for.
    Awaited,
    /// It has come, and what it found is being placed.
    First,
    Following,
    /// Its run has ended, and only its own record is in memory until the folder changes.
    Resting,
}

/// What is known towards placing the present arrivals.
#[derive(Default)]
pub struct Placing {
    /// When they are next to be tried; none while there is nothing to place.
    pub due: Option<f64>,
    /// For each run of another folder that they belong to: whether it has left that folder, once that is known.
    pub has_left: BTreeMap<RunId, (PathBuf, Option<bool>)>,
    /// The runs whose checkpoints have come back.
    pub returned: BTreeSet<RunId>,
}

pub struct Arrival {
    pub sighting: Sighting,
    pub changed_at: f64,
    /// Whether the hash of all its weights has been asked for.
    pub hashing: bool,
}

impl Arrival {
    /// Whether more of it may come, though a later checkpoint was written at `later`. rsync fills folders in any order.
    fn may_be_finished(&self, later: Option<f64>, now: f64) -> bool {
        let is_overtaken = self.sighting.completion != Completion::Empty && Some(self.changed_at) < later;
        now - self.changed_at < if is_overtaken { ABANDONED_AFTER } else { patience::OPEN }
    }

    /// What it is waited for, if it is.
    pub fn awaited(&self, now: f64, mode: Mode) -> Option<String> {
        let (sighting, quiet) = (&self.sighting, now - self.changed_at);
        let path = sighting.path.display();
        match (&sighting.contents, sighting.completion) {
            (Err(fault), Completion::Empty) if fault.cause == Cause::Incomplete => {
                Some(format!("{path} holds no model weights yet"))
            }
            (Err(fault), completion) if quiet < patience::with_fault(fault, completion, mode) => {
                Some(fault.message.clone())
            }
            (Ok(_), Completion::AwaitsState) if quiet < patience::OPEN => {
                Some(format!("{path} has no trainer_state.json yet"))
            }
            (Ok(_), Completion::OpenFolder) if mode == Mode::Watch && quiet < patience::SMALL_FILES => {
                Some(format!("{path} has only just been written"))
            }
            _ => None,
        }
    }
}

impl Folder {
    pub fn new(orders: Arc<Orders>, now: f64) -> Self {
        Self {
            orders,
            current: None,
            sight: Sight::Waking,
            stuck: false,
            identity: None,
            missing_since: None,
            continuity: Continuity::Unknown,
            was_forgotten: false,
            placed: BTreeMap::new(),
            arrivals: BTreeMap::new(),
            placing: Placing::default(),
            problem: None,
            activity: Activity::default(),
            changed_at: now,
        }
    }

    /// Returns the paths that no longer hold what they did, each with the checkpoint that it held.
    pub fn take(&mut self, snapshot: Snapshot, now: f64) -> Vec<(PathBuf, RunId, CheckpointId)> {
        if self.identity != snapshot.folder || !snapshot.changed.is_empty() || !snapshot.gone.is_empty() {
            self.changed_at = now;
        }
        self.note_identity(snapshot.folder, now);
        self.placing.due = Some(now);

        let mut vacated = Vec::new();
        for path in snapshot.gone.iter().chain(snapshot.changed.iter().map(|sighting| &sighting.path)) {
            vacated.extend(self.placed.remove_entry(path).map(|(path, (run, checkpoint))| (path, run, checkpoint)));
        }
        let abandoned = snapshot.gone.iter().filter_map(|path| self.arrivals.remove(path));
        self.activity
            .skip("incomplete", abandoned.filter(|arrival| arrival.sighting.completion != Completion::Sealed).count());
        for sighting in snapshot.changed {
            let changed_at = now - sighting.quiet_seconds;
            self.arrivals.insert(sighting.path.clone(), Arrival { sighting, changed_at, hashing: false });
        }
        vacated
    }

    pub fn note_identity(&mut self, found: Option<FolderIdentity>, now: f64) {
        if self.identity.is_some_and(|before| found.is_none_or(|found| found.birth != before.birth)) {
            self.continuity = Continuity::Replaced;
            self.missing_since = Some(now);
        }
        if found.is_some() && self.missing_since.take().is_some_and(|since| now - since >= DELETED_AFTER) {
            self.continuity = Continuity::Deleted;
        }
        self.identity = found;
    }

    /// Whether its runs know which of their checkpoints are in it.
    pub fn has_been_placed(&self) -> bool {
        self.sight == Sight::Following
    }

    /// Whether runs of other folders have been loaded for it, and are still needed.
    pub fn is_placing(&self) -> bool {
        !self.placing.has_left.is_empty()
    }

    /// Forgets what is in it.
    pub fn clear(&mut self, sight: Sight) {
        self.sight = sight;
        self.placed.clear();
        self.arrivals.clear();
        self.placing = Placing::default();
    }

    /// Whether all that is in it, or on its way, is known up to this step, which was written at `saved_at`.
    pub fn is_known_through(&self, step: u64, saved_at: Option<f64>, now: f64) -> bool {
        let may_matter = |arrival: &Arrival| {
            let is_below =
                !arrival.sighting.is_final && arrival.sighting.step().is_some_and(|arriving| arriving <= step);
            is_below && arrival.may_be_finished(saved_at, now)
        };
        self.has_been_placed() && !self.is_placing() && !self.stuck && !self.arrivals.values().any(may_matter)
    }

    /// Whether an unscored checkpoint's own files are being written again, which makes any copy of it premature.
    pub fn is_rewriting(&self, checkpoint: &CheckpointRecord) -> bool {
        let arrival = self.arrivals.get(&checkpoint.path.0).filter(|_| checkpoint.state != CheckpointState::Evaluated);
        arrival.is_some_and(|arrival| arrival.sighting.named_step.is_some())
    }

    /// Whether the trainer seems to be in the middle of a save.
    pub fn is_being_written(&self, now: f64) -> bool {
        self.arrivals.values().any(|arrival| now - arrival.changed_at < patience::OPEN)
    }

    pub fn waits(&self, path: &Path, now: f64, mode: Mode) -> Vec<String> {
        if self.identity.is_none() {
            return vec![format!("{} does not exist yet", path.display())];
        }
        self.arrivals.values().filter_map(|arrival| arrival.awaited(now, mode)).take(MAX_WAITS).collect()
    }

    pub fn first_problem(&self, now: f64, mode: Mode) -> Option<Fault> {
        let mut given_up = self.arrivals.values().filter(|arrival| arrival.awaited(now, mode).is_none());
        given_up.find_map(|arrival| arrival.sighting.contents.as_ref().err()).cloned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::{Series, Stamp};

    #[test]
    fn a_half_written_checkpoint_is_given_up_sooner_once_a_later_one_is_whole() {
        let written_at_100 = |completion| {
            let sighting = Sighting {
                path: "out/checkpoint-40".into(),
                stamp: Stamp(1),
                saved_at: 0.0,
                quiet_seconds: 0.0,
                named_step: Some(40),
                series: Series(1),
                is_final: false,
                completion,
                disk_bytes: 0,
                contents: Err(Fault::new(Cause::Incomplete, "it is cut short")),
            };
            Arrival { sighting, changed_at: 100.0, hashing: false }
        };
        let half = written_at_100(Completion::AwaitsState);
        assert!(half.may_be_finished(Some(110.0), 159.0) && !half.may_be_finished(Some(110.0), 161.0));
        assert!(half.may_be_finished(Some(90.0), 699.0) && !half.may_be_finished(Some(90.0), 701.0));
        assert!(written_at_100(Completion::Empty).may_be_finished(Some(110.0), 699.0));
    }
}
