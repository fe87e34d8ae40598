//! The trainer's own log. Each entry belongs to the checkpoint that brought it, and leaves the curve with it.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};

use super::{Change, History};
use crate::record::{CheckpointId, Logged};

impl History {
    /// That of the curve, by step.
    pub fn log(&self) -> &BTreeMap<u64, Logged> {
        &self.log
    }

    /// The entries that this checkpoint brought.
    pub fn log_of(&self, checkpoint: CheckpointId) -> &[Logged] {
        self.logs.get(&checkpoint).map_or(&[], Vec::as_slice)
    }

    /// What the entries since the checkpoint before come to.
    pub fn logged_up_to(&self, step: u64) -> Logged {
        let previous = self.order[..self.position(step)].last().map_or(Unbounded, |&(step, _)| Excluded(step));
        Logged::summary(step, self.log.range((previous, Included(step))).map(|(_, entry)| entry))
    }

    /// Takes from a checkpoint's log whatever the curve's lacks; from a superseded one's, also what differs from it.
    pub fn add_log(&mut self, checkpoint: CheckpointId, whole: &[Logged]) {
        let (step, superseded) = (self[checkpoint].step, self[checkpoint].superseded);
        let is_new = |entry: &&Logged| self.log.get(&entry.step).is_none_or(|known| superseded && known != *entry);
        let Some(first) = whole.iter().find(is_new).map(|entry| entry.step) else { return };
        let mut own = self.logs.remove(&checkpoint).unwrap_or_default();
        let known = own.len();
        own.extend(whole.iter().filter(is_new));
        own.shrink_to_fit();
        if !superseded {
            self.log.extend(own[known..].iter().map(|entry| (entry.step, *entry)));
        }
        if !own.is_sorted_by_key(|entry| entry.step) {
            own.sort_by_key(|entry| entry.step);
        }
        self.changes.push(Change::Log(checkpoint, own.clone()));
        self.logs.insert(checkpoint, own);
        if !superseded {
            self.note_change_at(first);
            self.update_trainer_figures(first, step);
        }
    }

    /// For a checkpoint that turns out to have come with another's log.
    pub fn clear_log(&mut self, checkpoint: CheckpointId) {
        if self.logs.remove(&checkpoint).is_some() {
            self.changes.push(Change::Log(checkpoint, Vec::new()));
            self.rebuild_log();
        }
    }

    pub(super) fn join_logs(&mut self) {
        self.log.clear();
        for (_, checkpoint) in &self.order {
            for entry in self.logs.get(checkpoint).into_iter().flatten() {
                self.log.entry(entry.step).or_insert(*entry);
            }
        }
    }

    pub(super) fn rebuild_log(&mut self) {
        self.join_logs();
        self.note_change_at(0);
        self.update_trainer_figures(0, u64::MAX);
    }

    /// For the checkpoints between these steps, and the next.
    pub(super) fn update_trainer_figures(&mut self, from: u64, to: u64) {
        let end = self.order.len().min(self.position(to) + 2);
        for index in self.position(from)..end {
            let (step, id) = self.order[index];
            let number = |value: Option<f64>| value.filter(|value| !value.is_nan());
            // A validation figure is the checkpoint's own only if it was taken at its step.
            let at_step = self.log.get(&step).copied().unwrap_or_default();
            let trainer = Logged {
                step,
                train_loss: number(self.logged_up_to(step).train_loss),
                val_loss: number(at_step.val_loss),
                val_bpb: number(at_step.val_bpb),
            };
            if self[id].trainer != trainer {
                self.edit(id, |checkpoint| checkpoint.trainer = trainer);
            }
        }
    }
}
