//! Keeping a run's record in step with its folder: new checkpoints, rewritten ones, resumes, and those that vanish.

use std::collections::HashSet;
use std::path::Path;

use anyhow::Result;

use super::run::Run;
use crate::fault::{Cause, Fault};
use crate::layout::{self, Candidate, Checkpoint};
use crate::record::{AnyPath, now};
use crate::store::{CheckpointRow, Progress, Store};

/// Seconds without a write after which a checkpoint that cannot be read is damaged, not unfinished:
/// one whose trainer has marked it complete, and one that may be in a long pause.
const SEALED_PATIENCE: f64 = 10.0;
const OPEN_PATIENCE: f64 = 600.0;

/// The stamp of the row that stands for an adapter's base model.
pub const BASE_STAMP: &str = "base";

/// What is on disk at one path.
pub struct Sighting {
    pub candidate: Candidate,
    /// When the files last changed. A copy may keep old times, so a change seen while watching counts from then.
    pub changed_at: f64,
    /// Whether it only repeats a checkpoint that is recorded from elsewhere.
    ignored: bool,
}

impl Sighting {
    /// Whether this fault may only mean that the trainer is not done. `--once` cannot wait for a sealed checkpoint to mend.
    pub fn excuses(&self, fault: &Fault, once: bool) -> bool {
        let unfinished = !self.candidate.sealed
            && (fault.cause == Cause::Incomplete
                || !once && self.candidate.step.is_some() && self.candidate.path.is_dir());
        let patience = if unfinished {
            OPEN_PATIENCE
        } else if once {
            0.0
        } else {
            SEALED_PATIENCE
        };
        matches!(fault.cause, Cause::Incomplete | Cause::Corrupt | Cause::Unreadable)
            && (now() - self.changed_at).abs() < patience
    }
}

impl Run {
    /// Looks at the folder and records what is new. Returns whether anything may have changed.
    pub(super) fn scan(&mut self, store: &Store) -> Result<bool> {
        let dir = self.row.path.0.clone();
        let mut earlier = std::mem::take(&mut self.sightings);
        let mut changed = std::mem::take(&mut self.stale);
        let mut order = Vec::new();
        for candidate in layout::candidates(&dir) {
            let same = earlier.remove(&candidate.path).filter(|sighting| sighting.candidate.stamp == candidate.stamp);
            changed |= same.is_none();
            let first_seen = if self.scanned { now() } else { candidate.stamp.modified };
            let (changed_at, ignored) =
                same.map_or((first_seen, false), |sighting| (sighting.changed_at, sighting.ignored));
            order.push(candidate.path.clone());
            self.sightings.insert(candidate.path.clone(), Sighting { candidate, changed_at, ignored });
        }
        self.scanned = true;
        let absent = (!dir.is_dir()).then(|| format!("{} does not exist yet", dir.display()));
        if !changed
            && earlier.is_empty()
            && self.unfinished.is_empty()
            && self.row.conditions.waiting.first() == absent.as_ref()
        {
            return Ok(false);
        }

        let before = self.row.conditions.clone();
        let (was_unfinished, conditions) = (std::mem::take(&mut self.unfinished), &mut self.row.conditions);
        (conditions.waiting, conditions.problem) = (absent.into_iter().collect(), None);
        let recorded: HashSet<_> = self.rows.iter().map(|row| (row.path.0.clone(), row.stamp.clone())).collect();
        for path in order {
            let sighting = &self.sightings[&path];
            if sighting.candidate.is_final {
                self.row.conditions.final_saved_at = Some(sighting.candidate.stamp.modified);
            }
            if !sighting.ignored && !recorded.contains(&(path.clone(), sighting.candidate.stamp.digest.clone())) {
                changed |= self.consider(store, &path)?;
            }
        }
        let abandoned = was_unfinished.iter().filter(|path| !self.sightings.contains_key(*path)).count();
        *self.activity.skipped.entry("incomplete").or_default() += abandoned as u64;
        self.add_base(store)?;
        self.note_missing(store)?;
        Ok(changed || !earlier.is_empty() || self.row.conditions != before)
    }

    /// Records a checkpoint whose path or stamp is new, once it is complete. Returns whether a row changed.
    fn consider(&mut self, store: &Store, path: &Path) -> Result<bool> {
        let sighting = &self.sightings[path];
        let candidate = sighting.candidate.clone();
        let awaited = Fault::new(Cause::Incomplete, format!("{} has no trainer_state.json yet", path.display()));
        let inspected = if candidate.awaits_state && sighting.excuses(&awaited, self.once) {
            Err(awaited)
        } else {
            Checkpoint::inspect(path).map_err(|error| Fault::of(&error))
        };
        let found = match inspected {
            Ok(found) => Some(found),
            Err(fault) if sighting.excuses(&fault, self.once) => {
                self.row.conditions.waiting.push(fault.message);
                self.unfinished.insert(path.to_owned());
                return Ok(false);
            }
            // A worker will fail on it in the same way, and that is recorded at its step.
            Err(_) if candidate.step.is_some() => None,
            Err(fault) => {
                self.row.conditions.problem = Some(fault);
                return Ok(false);
            }
        };
        let recorded_step = found.as_ref().and_then(|found| found.step).filter(|&step| step <= layout::MAX_STEP);
        let step = match candidate.step {
            Some(named) => recorded_step.or(Some(named)),
            // The number in a run folder's own name is not a step.
            None if path.is_dir() && found.as_ref().is_none_or(|found| found.logged.is_empty()) => None,
            None => recorded_step,
        };
        let highest = self.current().map(|row| row.step).max();
        let step = match step {
            None if candidate.is_final => self.row.facts.last_step.or(highest.map(|step| step + 1)),
            step => step,
        };
        let existing = match step {
            Some(step) => self.rows.iter().position(|row| !row.superseded && row.step == step),
            None => self.rows.iter().rposition(|row| !row.superseded && row.path.0 == *path),
        };
        self.row.conditions.counted = step.is_none();
        if let Some(step) = step
            .filter(|&step| self.current().any(|row| row.path.0 == *path && row.step > step && row.stamp != BASE_STAMP))
        {
            self.rewind(store, step, f64::INFINITY)?;
        }
        if let Some((step, found)) = step
            .zip(found.as_ref())
            .filter(|(step, _)| existing.is_none() && self.current().any(|row| row.step > *step))
            && let Some(from) = self.parting_step(store, step, found)?
        {
            self.rewind(store, from, candidate.stamp.modified)?;
        }
        let index = match existing.filter(|&index| !self.rows[index].superseded) {
            None => self.add(store, step.unwrap_or(highest.map_or(1, |step| step + 1)), &candidate)?,
            Some(index) => {
                let row = &self.rows[index];
                let rival = self
                    .sightings
                    .get(&row.path.0)
                    .filter(|_| row.path.0 != *path)
                    .map(|other| other.candidate.stamp.modified);
                // The Trainer's final model may be an earlier checkpoint that it loaded as the best.
                if candidate.is_final && row.path.0 != *path
                    || rival.is_some_and(|saved| saved >= candidate.stamp.modified)
                {
                    self.ignore(path);
                    return Ok(false);
                }
                let row = &mut self.rows[index];
                (row.path, row.stamp, row.fault) = (AnyPath(path.to_owned()), candidate.stamp.digest.clone(), None);
                if row.state != Progress::Evaluated {
                    (row.state, row.saved_at, row.content) = (Progress::Pending, candidate.stamp.modified, None);
                }
                store.save_checkpoint(row)?;
                index
            }
        };
        // The log of a checkpoint that has results is taken only once its weights are known to be the same.
        if let Some(found) = found.filter(|_| self.rows[index].content.is_none()) {
            self.absorb(store, index, found)?;
        }
        Ok(true)
    }

    /// For a new step below the highest: where its history parts from the recorded one. None for a mere late arrival.
    fn parting_step(&self, store: &Store, step: u64, found: &Checkpoint) -> Result<Option<u64>> {
        let recorded = store.trainer_log(self.row.id)?;
        let compared = found.logged.iter().filter_map(|row| {
            let old = recorded[recorded.binary_search_by_key(&row.step, |old| old.step).ok()?].train_loss?;
            let new = row.train_loss?;
            Some((row.step, old == new || old.is_nan() && new.is_nan()))
        });
        let compared: Vec<_> = compared.collect();
        // No trainer deletes all its checkpoints, so with nothing to show that this is the same run, it is another.
        let wiped = compared.is_empty() && self.current().all(|row| !self.sightings.contains_key(&row.path.0));
        Ok(compared.iter().find(|(_, same)| !same).map(|(differs, _)| step.min(*differs)).or(wiped.then_some(0)))
    }

    fn ignore(&mut self, path: &Path) {
        self.sightings.entry(path.to_owned()).and_modify(|sighting| sighting.ignored = true);
    }

    /// Returns the new row's index.
    fn add(&mut self, store: &Store, step: u64, candidate: &Candidate) -> Result<usize> {
        let row = store.add_checkpoint(
            self.row.id,
            step,
            &AnyPath(candidate.path.clone()),
            &candidate.stamp.digest,
            candidate.stamp.modified,
        )?;
        let index = self.rows.partition_point(|other| other.step <= step);
        self.rows.insert(index, row);
        Ok(index)
    }

    /// Takes the trainer's log since the checkpoint before and, from the newest, what it says of the run.
    fn absorb(&mut self, store: &Store, index: usize, mut found: Checkpoint) -> Result<()> {
        let row = &self.rows[index];
        let previous =
            self.current().rfind(|other| other.step < row.step && other.stamp != BASE_STAMP).map(|other| other.step);
        found.logged.retain(|entry| Some(entry.step) > previous);
        store.set_trainer_log(row.id, &found.logged)?;
        if !self.sightings.get(&row.path.0).is_some_and(|sighting| sighting.candidate.is_final)
            && self.current().all(|other| other.step <= row.step)
        {
            self.row.facts = found.facts;
        }
        Ok(())
    }

    /// An adapter's base is scored once, as step 0, through any of the run's adapters.
    fn add_base(&mut self, store: &Store) -> Result<()> {
        let first = self.current().next().filter(|row| self.row.facts.adapter && row.step > 0);
        if let Some(first) = first {
            let row = store.add_checkpoint(self.row.id, 0, &self.row.path, BASE_STAMP, first.saved_at)?;
            self.rows.insert(0, row);
        }
        Ok(())
    }

    /// Marks the checkpoints that vanished unscored, and takes back those that have returned.
    pub(super) fn note_missing(&mut self, store: &Store) -> Result<()> {
        for index in 0..self.rows.len() {
            let row = &self.rows[index];
            let is_there = self.source(row).is_some()
                || self.busy.contains(&row.id)
                || self.unfinished.contains(&row.path.0) && row.path.is_dir();
            let state = match row.state {
                _ if row.superseded => continue,
                Progress::Pending if !is_there => Progress::Missed,
                Progress::Missed if is_there => Progress::Pending,
                _ => continue,
            };
            if state == Progress::Missed {
                tracing::warn!(
                    "{} step {}: missed, since it was gone before it could be scored",
                    self.row.name,
                    row.step
                );
                *self.activity.skipped.entry("vanished").or_default() += 1;
            }
            self.rows[index].state = state;
            store.save_checkpoint(&self.rows[index])?;
        }
        Ok(())
    }

    /// Takes off the curve what was saved, from `step` up, before `resumed_at`.
    fn rewind(&mut self, store: &Store, step: u64, resumed_at: f64) -> Result<()> {
        let mut count = 0;
        for row in self.rows.iter_mut().filter(|row| !row.superseded && row.step >= step && row.saved_at <= resumed_at)
        {
            // If its files are already those of the resumed run, the next scan must find them unrecorded.
            if let Some(read) = &row.read_stamp {
                row.stamp.clone_from(read);
            }
            if row.state == Progress::Pending {
                *self.activity.skipped.entry("superseded").or_default() += 1;
            }
            (row.superseded, count) = (true, count + 1);
            store.save_checkpoint(row)?;
        }
        if count == 0 {
            return Ok(());
        }
        tracing::info!(
            "{}: training went back to step {step}; {count} checkpoints from there on leave the curve",
            self.row.name
        );
        // With nothing left to be comparable with, this is a new run, and its data may be new too.
        if !self.current().any(|row| row.state == Progress::Evaluated) && self.busy.len() <= 1 {
            store.retire_samples(self.row.id)?;
        }
        Ok(())
    }

    /// Takes the hash that a worker found for a row's weights. Returns whether the worker may go on with that row.
    pub(super) fn confirm(&mut self, store: &Store, id: i64, stamp: &str, content: String) -> Result<bool> {
        let Some(index) = self.rows.iter().position(|row| row.id == id && row.stamp == stamp && !row.superseded) else {
            return Ok(false);
        };
        let row = self.rows[index].clone();
        let candidate = self
            .sightings
            .get(&row.path.0)
            .map(|sighting| sighting.candidate.clone())
            .filter(|_| row.stamp != BASE_STAMP);
        let twin = |other: &&CheckpointRow| other.id != id && other.content.as_ref() == Some(&content);

        if row.content.as_ref().is_some_and(|recorded| *recorded != content) {
            if self.row.conditions.counted || row.stamp == BASE_STAMP {
                let old = &mut self.rows[index];
                (old.stamp, old.superseded) = (old.read_stamp.clone().unwrap_or_default(), old.stamp == BASE_STAMP);
                store.save_checkpoint(old)?;
                if let Some(candidate) = &candidate {
                    self.add(store, self.current().map(|row| row.step + 1).max().unwrap_or(1), candidate)?;
                }
            } else {
                // A copy may bring an older time than that of the weights it replaces.
                let saved_at = candidate.map_or(f64::INFINITY, |candidate| candidate.stamp.modified);
                self.rewind(store, row.step, saved_at.max(row.saved_at))?;
            }
            self.rescan();
            return Ok(false);
        }

        if row.content.is_none()
            && let Some(candidate) = &candidate
        {
            // Either a final model that is an earlier checkpoint again, or a folder left from before a resume, merely touched.
            let repeats_earlier = candidate.is_final && self.current().any(|other| twin(&other));
            let resumed_below = self.current().any(|other| {
                other.step < row.step && self.rows.iter().any(|old| old.superseded && old.step == other.step)
            });
            let leftover = self.rows.iter().position(|old| {
                twin(&old) && old.superseded && old.step == row.step && resumed_below && row.path.is_dir()
            });
            if repeats_earlier || leftover.is_some() {
                if let Some(old) = leftover.map(|old| &mut self.rows[old]) {
                    (old.path, old.stamp) = (row.path.clone(), row.stamp.clone());
                    store.save_checkpoint(old)?;
                }
                store.drop_checkpoint(self.rows.remove(index).id)?;
                self.ignore(&row.path.0);
                return Ok(false);
            }
        }

        let restamped = row.content.is_some() && row.read_stamp.as_ref() != Some(&row.stamp);
        (self.rows[index].content, self.rows[index].read_stamp) = (Some(content), Some(row.stamp));
        store.save_checkpoint(&self.rows[index])?;
        if let Some(found) =
            candidate.filter(|_| restamped).and_then(|candidate| Checkpoint::inspect(&candidate.path).ok())
        {
            self.absorb(store, index, found)?;
        }
        Ok(true)
    }
}
