//! How often a trainer saves and how soon it deletes, which says how long a copy can be put off.

use std::collections::VecDeque;

use super::sources::Sources;
use crate::history::{CheckpointKind, CheckpointRecord, History};

const REMEMBERED_GAPS: usize = 5;
const REMEMBERED_LIFESPANS: usize = 4;

/// A trainer that holds this many checkpoints is taken to hold them all.
pub const LONGEST_ROTATION: usize = 64;

/// A slow disk's rate, to start a copy in time.
const COPIED_BYTES_A_SECOND: f64 = 200e6;

/// Checkpoints that are written closer together than this many seconds are being copied.
const SHORTEST_GAP: f64 = 1.0;

/// Times are by our own steady clock, since the file system's may be anything.
#[derive(Default)]
pub struct Pace {
    last_save: Option<f64>,
    gaps: VecDeque<f64>,
    /// Of the latest checkpoint as the trainer writes it, optimizer included.
    pub checkpoint_bytes: u64,
    /// The step that the trainer spares in its rotation.
    pub spared_step: Option<u64>,
    /// For the last recorded weights to be written anew: their file's time then and now.
    last_repeat: Option<(f64, f64)>,
}

impl Pace {
    pub fn note_save(&mut self, now: f64) {
        self.gaps.extend(self.last_save.replace(now).map(|before| now - before));
        if self.gaps.len() > REMEMBERED_GAPS {
            self.gaps.pop_front();
        }
    }

    /// For weights that are on record, and have been written at `saved_at`. Returns whether they follow the ones before
    /// at something like the pace at which they were first saved, as a rerun's do and a copy's do not.
    pub fn note_repeat(&mut self, recorded: &CheckpointRecord, saved_at: f64) -> bool {
        if saved_at == recorded.saved_at {
            return false;
        }
        self.last_repeat.replace((recorded.saved_at, saved_at)).is_some_and(|(then, now)| {
            recorded.saved_at > then && saved_at - now >= SHORTEST_GAP.max((recorded.saved_at - then) / 2.0)
        })
    }

    /// A gap in which no one was looking is too long, so one alone says nothing, and of two the shorter counts.
    pub fn usual_gap(&self) -> Option<f64> {
        let mut gaps = Vec::from(self.gaps.clone());
        gaps.sort_by(f64::total_cmp);
        (gaps.len() > 1).then(|| gaps[(gaps.len() - 1) / 2])
    }

    /// The seconds from one save to the next, by as few as two saves, unless the trainer has gone quiet.
    pub fn gap_while_saving(&self, now: f64) -> Option<f64> {
        let gap = self.usual_gap().or(self.gaps.back().copied())?;
        self.silence(now).is_some_and(|silence| silence <= 3.0 * gap).then_some(gap)
    }

    /// None if no save has been seen to happen.
    pub fn silence(&self, now: f64) -> Option<f64> {
        self.last_save.map(|last| now - last)
    }

    /// Whether the next save is overdue, or there is no telling when it is due.
    pub fn has_gone_quiet(&self, now: f64) -> bool {
        self.silence(now).zip(self.usual_gap()).is_none_or(|(silence, gap)| silence > 1.5 * gap)
    }

    /// Whether a copy of this size must start now to be well done by the next save.
    pub fn is_last_moment(&self, history: &History, bytes: u64, now: f64) -> bool {
        // The save at the trainer's last step comes early.
        let steps_left =
            history.run.facts.last_step.zip(history.last_save()).map(|(end, last)| end.saturating_sub(last.step));
        if steps_left.zip(history.spacing()).is_some_and(|(left, spacing)| left < spacing) {
            return true;
        }
        let shortest = self.gaps.iter().copied().reduce(f64::min);
        let copying = bytes as f64 / COPIED_BYTES_A_SECOND;
        self.silence(now).zip(shortest).is_none_or(|(silence, shortest)| silence + copying >= shortest / 2.0)
    }

    /// At how many later saves a checkpoint is deleted, at the soonest. None if the trainer seems to delete none.
    pub fn lifespan(&self, history: &History, sources: &Sources) -> Option<usize> {
        let saves = history.on_curve().rev().filter(|one| one.kind != CheckpointKind::Base).take(LONGEST_ROTATION);
        let mut held = 0;
        for (age, checkpoint) in saves.enumerate() {
            let Some(original) = sources.original(checkpoint.id) else { break };
            if !original.written_once {
                return Some(1);
            }
            if age == 0 || self.spared_step != Some(checkpoint.step) {
                held += 1;
            }
        }
        let seen = history.run.conditions.keeping.lifespans.iter().copied();
        seen.chain((held < LONGEST_ROTATION - 1).then_some(held)).min()
    }
}

/// Remembers that a checkpoint was deleted when this many had been saved after it.
pub fn note_deletion(history: &mut History, later_saves: usize) {
    let lifespans = &mut history.run.conditions.keeping.lifespans;
    lifespans.push(later_saves);
    if lifespans.len() > REMEMBERED_LIFESPANS {
        lifespans.remove(0);
    }
}
