//! All that is recorded of one run, in memory. Each edit also leaves a [`Change`], for the store to make the same one.

mod change;
mod checkpoint;
mod estimates;
mod log;
mod losses;
mod run;
mod tasks;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

pub use change::{Change, Computed, Leftover, Stored};
pub use checkpoint::{CheckpointKind, CheckpointRecord, CheckpointState, Title};
pub use losses::{Curve, Loss, ProtocolRecord, SampleRecord, SetKey, SetRecord};
pub use run::{
    Acted, Alerts, Conditions, CopyRecord, CopyRole, FinalModel, Keeping, Lineage, NOTHING_SCORED, Notice, RunRecord,
    Slowness, Underway, WITHHELD,
};
pub use tasks::{TaskKey, TaskScore, TaskScores};

use crate::record::{CheckpointId, Fingerprint, Logged, Protocol, SampleKey};

/// The spacing of saves is taken from this many of the latest.
const RECENT_SAVES: usize = 16;

/// The time between saves is taken from this many of the latest.
const TIMED_SAVES: usize = 200;

pub struct History {
    /// Edited directly. Whether it changed is found by comparing it with what was last stored.
    pub run: RunRecord,
    stored_run: Option<RunRecord>,
    checkpoints: BTreeMap<CheckpointId, CheckpointRecord>,
    /// The checkpoints that are on the curve, in step order.
    order: Vec<(u64, CheckpointId)>,
    by_fingerprint: BTreeSet<(Option<Fingerprint>, CheckpointId)>,
    logs: BTreeMap<CheckpointId, Vec<Logged>>,
    log: BTreeMap<u64, Logged>,
    sets: Vec<SetRecord>,
    samples: BTreeMap<SampleKey, SampleRecord>,
    protocols: BTreeMap<Protocol, ProtocolRecord>,
    losses: BTreeMap<SetKey, losses::Filed>,
    tasks: Vec<TaskKey>,
    task_scores: BTreeMap<CheckpointId, Vec<TaskScore>>,
    changes: Vec<Change>,
    /// What has been edited, so that what follows from it need not be worked out for the whole run.
    touched: BTreeSet<CheckpointId>,
    earliest_changed_step: Option<u64>,
}

impl Index<CheckpointId> for History {
    type Output = CheckpointRecord;

    fn index(&self, id: CheckpointId) -> &CheckpointRecord {
        &self.checkpoints[&id]
    }
}

impl From<Stored> for History {
    fn from(stored: Stored) -> Self {
        let mut history = Self::new(stored.run.clone());
        history.stored_run = Some(stored.run);
        for checkpoint in stored.checkpoints {
            if !checkpoint.superseded {
                history.order.push((checkpoint.step, checkpoint.id));
            }
            history.by_fingerprint.insert((checkpoint.fingerprint, checkpoint.id));
            history.checkpoints.insert(checkpoint.id, checkpoint);
        }
        history.order.sort_unstable();
        history.logs = stored.logs.into_iter().collect();
        history.join_logs();
        history.sets = stored.sets;
        history.samples = stored.samples.into_iter().collect();
        history.protocols = stored.protocols.into_iter().collect();
        for (key, losses) in stored.losses {
            let filed = history.losses.entry(key).or_default();
            for (checkpoint, loss) in losses {
                filed.insert(checkpoint, loss);
            }
        }
        history.estimate();
        history.tasks = stored.tasks;
        for score in stored.task_scores {
            history.task_scores.entry(score.checkpoint).or_default().push(score);
        }
        history
    }
}

impl History {
    /// Of a run that is not stored yet.
    pub fn new(run: RunRecord) -> Self {
        Self {
            run,
            stored_run: None,
            checkpoints: BTreeMap::new(),
            order: Vec::new(),
            by_fingerprint: BTreeSet::new(),
            logs: BTreeMap::new(),
            log: BTreeMap::new(),
            sets: Vec::new(),
            samples: BTreeMap::new(),
            protocols: BTreeMap::new(),
            losses: BTreeMap::new(),
            tasks: Vec::new(),
            task_scores: BTreeMap::new(),
            changes: Vec::new(),
            touched: BTreeSet::new(),
            earliest_changed_step: None,
        }
    }

    pub fn get(&self, id: CheckpointId) -> Option<&CheckpointRecord> {
        self.checkpoints.get(&id)
    }

    /// In the order in which they were found, superseded ones included.
    pub fn all(&self) -> impl DoubleEndedIterator<Item = &CheckpointRecord> + ExactSizeIterator {
        self.checkpoints.values()
    }

    pub fn superseded(&self) -> impl DoubleEndedIterator<Item = &CheckpointRecord> {
        let has_any = self.checkpoints.len() > self.order.len();
        has_any.then(|| self.all().filter(|checkpoint| checkpoint.superseded)).into_iter().flatten()
    }

    /// The checkpoints on the curve, in step order.
    pub fn on_curve(&self) -> impl DoubleEndedIterator<Item = &CheckpointRecord> + ExactSizeIterator + Clone {
        self.from_step(0)
    }

    pub fn from_step(
        &self,
        step: u64,
    ) -> impl DoubleEndedIterator<Item = &CheckpointRecord> + ExactSizeIterator + Clone {
        self.order[self.position(step)..].iter().map(|&(_, id)| &self[id])
    }

    pub fn below_step(&self, step: u64) -> impl DoubleEndedIterator<Item = &CheckpointRecord> {
        self.order[..self.position(step)].iter().map(|&(_, id)| &self[id])
    }

    /// How many checkpoints on the curve are below this step.
    pub fn position(&self, step: u64) -> usize {
        self.order.partition_point(|&(other, _)| other < step)
    }

    pub fn nth(&self, position: usize) -> &CheckpointRecord {
        &self[self.order[position].1]
    }

    pub fn at_step(&self, step: u64) -> Option<&CheckpointRecord> {
        self.from_step(step).next().filter(|checkpoint| checkpoint.step == step)
    }

    pub fn with_fingerprint(&self, fingerprint: Fingerprint) -> impl Iterator<Item = &CheckpointRecord> {
        self.filed_under(Some(fingerprint))
    }

    pub fn without_fingerprint(&self) -> impl DoubleEndedIterator<Item = &CheckpointRecord> {
        self.filed_under(None).filter(|checkpoint| checkpoint.kind != CheckpointKind::Base)
    }

    fn filed_under(&self, fingerprint: Option<Fingerprint>) -> impl DoubleEndedIterator<Item = &CheckpointRecord> {
        let all = (fingerprint, CheckpointId(i64::MIN))..=(fingerprint, CheckpointId(i64::MAX));
        self.by_fingerprint.range(all).map(|&(_, id)| &self[id])
    }

    /// The highest of the trainer's saves whose weights are known.
    pub fn last_save(&self) -> Option<&CheckpointRecord> {
        self.on_curve().rfind(|checkpoint| checkpoint.is_known_save())
    }

    /// The usual number of steps between saves.
    pub fn spacing(&self) -> Option<u64> {
        self.spacing_through(u64::MAX)
    }

    /// The same, as it stood at this step.
    pub fn spacing_through(&self, step: u64) -> Option<u64> {
        let saves = self
            .below_step(step.saturating_add(1))
            .rev()
            .take(RECENT_SAVES)
            .filter(|one| one.kind == CheckpointKind::Numbered);
        let steps: Vec<_> = saves.map(|checkpoint| checkpoint.step).collect();
        let mut gaps: Vec<_> = steps.windows(2).map(|pair| pair[0] - pair[1]).collect();
        gaps.sort_unstable();
        gaps.get(gaps.len().saturating_sub(1) / 2).copied().or(self.run.facts.save_steps)
    }

    /// The usual seconds between saves by their files' times, once there have been three.
    pub fn usual_gap(&self) -> Option<f64> {
        let saves = self.on_curve().rev().take(TIMED_SAVES).filter(|one| one.kind != CheckpointKind::Base);
        let mut times: Vec<_> = saves.map(|checkpoint| checkpoint.saved_at).collect();
        times.sort_by(f64::total_cmp);
        crate::stats::median(times.windows(2).map(|pair| pair[1] - pair[0]).collect()).filter(|_| times.len() >= 3)
    }

    /// Whether the trainer's last step or its final model has been seen.
    pub fn is_finished(&self) -> bool {
        let highest = self.order.last().map(|&(step, _)| step);
        let reached_last_step = highest.zip(self.run.facts.last_step).is_some_and(|(highest, last)| highest >= last);
        reached_last_step || self.run.conditions.lineage.final_model.is_some_and(|model| model.ends_the_run)
    }

    /// The loss that decides the verdict: ours, else the trainer's.
    pub fn deciding_loss(&self, checkpoint: CheckpointId) -> Option<f64> {
        match self.deciding_curve() {
            Some(curve) => curve.get(checkpoint).map(Loss::deciding),
            None if self[checkpoint].superseded => None,
            None => self.logged_up_to(self[checkpoint].step).validation(),
        }
    }

    /// There may be no other on the curve at its step, unless it is superseded.
    pub fn add_checkpoint(&mut self, checkpoint: CheckpointRecord) {
        let (id, step, superseded) = (checkpoint.id, checkpoint.step, checkpoint.superseded);
        self.by_fingerprint.insert((checkpoint.fingerprint, id));
        self.changes.push(Change::Checkpoint(checkpoint.clone().into()));
        self.checkpoints.insert(id, checkpoint);
        self.touch_point(id);
        if !superseded {
            self.order.insert(self.position(step), (step, id));
            self.update_trainer_figures(step, step);
        }
    }

    /// For all but its step and whether it is superseded.
    pub fn edit(&mut self, id: CheckpointId, edit: impl FnOnce(&mut CheckpointRecord)) {
        let checkpoint = self.checkpoints.get_mut(&id).expect("the checkpoint is of this run");
        let before = checkpoint.clone();
        edit(checkpoint);
        if *checkpoint == before {
            return;
        }
        self.by_fingerprint.remove(&(before.fingerprint, id));
        self.by_fingerprint.insert((checkpoint.fingerprint, id));
        self.changes.push(Change::Checkpoint(checkpoint.clone().into()));
        self.touched.insert(id);
        if checkpoint.state != before.state {
            self.note_change_at(before.step);
        }
    }

    /// Takes checkpoints off the curve, and then puts others back on it, wherever their steps are free.
    pub fn switch_branch(&mut self, off: &[CheckpointId], on: &[CheckpointId]) {
        if off.is_empty() && on.is_empty() {
            return;
        }
        for &id in off {
            self.edit(id, |checkpoint| checkpoint.superseded = true);
        }
        self.order.retain(|(_, id)| !self.checkpoints[id].superseded);
        for &id in on {
            let step = self[id].step;
            if self.at_step(step).is_none() {
                self.edit(id, |checkpoint| checkpoint.superseded = false);
                self.order.insert(self.position(step), (step, id));
            }
        }
        self.rebuild_log();
        self.estimate();
        self.touch_all();
    }

    /// For a change that leaves nothing in memory.
    pub fn record(&mut self, change: Change) {
        self.changes.push(change);
    }

    /// Those that are not stored yet, without any to the run's own record.
    pub fn unstored_changes(&self) -> &[Change] {
        &self.changes
    }

    pub fn is_stored(&self) -> bool {
        self.changes.is_empty() && self.stored_run.as_ref() == Some(&self.run)
    }

    /// Hands over what there is to store.
    pub fn take_changes(&mut self) -> Vec<Change> {
        let mut changes = std::mem::take(&mut self.changes);
        if self.stored_run.as_ref() != Some(&self.run) {
            self.stored_run = Some(self.run.clone());
            changes.insert(0, Change::Run(self.run.clone().into()));
        }
        changes
    }

    /// Takes back changes that could not be stored.
    pub fn return_changes(&mut self, mut changes: Vec<Change>) {
        changes.retain(|change| !matches!(change, Change::Run(_)));
        changes.append(&mut self.changes);
        self.changes = changes;
        self.stored_run = None;
    }

    /// The checkpoints that were edited or added since the last call.
    pub fn take_touched(&mut self) -> BTreeSet<CheckpointId> {
        std::mem::take(&mut self.touched)
    }

    /// The lowest step at which anything that a verdict rests on has changed since the last call.
    pub fn take_earliest_changed_step(&mut self) -> Option<u64> {
        self.earliest_changed_step.take()
    }

    pub fn touch(&mut self, id: CheckpointId) {
        self.touched.insert(id);
    }

    pub fn touch_all(&mut self) {
        self.touched.extend(self.checkpoints.keys());
        self.note_change_at(0);
    }

    fn touch_point(&mut self, id: CheckpointId) {
        self.touched.insert(id);
        self.note_change_at(self[id].step);
    }

    fn note_change_at(&mut self, step: u64) {
        self.earliest_changed_step = Some(self.earliest_changed_step.map_or(step, |earlier| earlier.min(step)));
    }
}
