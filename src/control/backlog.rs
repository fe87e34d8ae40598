//! Work is what is wanted minus what is recorded. This keeps that difference, and says what to do next.

use std::collections::{BTreeMap, BTreeSet};

use super::sources::Sources;
use super::{Mode, Prepared};
use crate::history::{CheckpointKind, CheckpointRecord, CheckpointState, History};
use crate::job::TaskOrder;
use crate::record::{CheckpointId, Stage};

/// The first thing that a checkpoint lacks. They are done in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    Loss,
    /// A loss for a former best that a resume has taken off the curve, so that it can be compared.
    FormerLoss,
    Sheet,
    /// Its files have been touched since it was scored, and may no longer hold the same weights.
    Check,
    /// The rest of the sample.
    Deeper,
    Tasks,
}

/// Only checkpoints whose weights can still be read are in it.
#[derive(Default)]
pub struct Backlog {
    needs: BTreeMap<CheckpointId, (Need, u64)>,
    by_step: BTreeSet<(Need, u64, CheckpointId)>,
    /// Ids rise with steps. With their bits reversed, they sort so that any first few are spread over the whole run.
    spread: BTreeSet<(Need, u64, CheckpointId)>,
}

impl Backlog {
    pub fn set(&mut self, id: CheckpointId, need: Option<(Need, u64)>) {
        let scattered = (id.0 as u64).wrapping_sub(1).reverse_bits();
        if let Some((need, step)) = self.needs.remove(&id) {
            self.by_step.remove(&(need, step, id));
            self.spread.remove(&(need, scattered, id));
        }
        if let Some((need, step)) = need {
            self.needs.insert(id, (need, step));
            self.by_step.insert((need, step, id));
            self.spread.insert((need, scattered, id));
        }
    }

    pub fn need(&self, id: CheckpointId) -> Option<Need> {
        self.needs.get(&id).map(|(need, _)| *need)
    }

    pub fn lacks_loss(&self, id: CheckpointId) -> bool {
        matches!(self.need(id), Some(Need::Loss | Need::FormerLoss))
    }

    pub fn all(&self) -> impl Iterator<Item = CheckpointId> {
        self.needs.keys().copied()
    }

    /// Each with its step, the lowest first.
    pub fn in_step_order(&self, need: Need) -> impl DoubleEndedIterator<Item = (u64, CheckpointId)> {
        self.by_step.range(all_with(need)).map(|&(_, step, id)| (step, id))
    }

    /// In an order that draws the whole curve coarsely first.
    pub fn spread_out(&self, need: Need) -> impl Iterator<Item = CheckpointId> {
        self.spread.range(all_with(need)).map(|&(_, _, id)| id)
    }
}

fn all_with(need: Need) -> std::ops::RangeInclusive<(Need, u64, CheckpointId)> {
    (need, 0, CheckpointId(i64::MIN))..=(need, u64::MAX, CheckpointId(i64::MAX))
}

pub fn need(
    history: &History,
    sources: &Sources,
    wanted: &Prepared,
    checkpoint: &CheckpointRecord,
    mode: Mode,
) -> Option<Need> {
    let stage = history.stage(checkpoint.id).filter(|_| checkpoint.state == CheckpointState::Evaluated);
    let is_whole = stage == Some(Stage::WHOLE);
    let lacks_loss = stage.is_none() || mode == Mode::Once && !is_whole;
    let is_touched = match checkpoint.kind {
        CheckpointKind::Base => checkpoint.read_stamp.is_none(),
        _ => sources.original(checkpoint.id).is_some_and(|original| checkpoint.read_stamp != Some(original.stamp)),
    };
    let need = if checkpoint.superseded {
        let is_kept_former_best = !checkpoint.titles.is_empty() && sources.copy_of(checkpoint).is_some();
        (!is_whole && is_kept_former_best).then_some(if lacks_loss { Need::FormerLoss } else { Need::Deeper })?
    } else if lacks_loss {
        Need::Loss
    } else if wanted.sheet_key.is_some() && checkpoint.sheet_key != wanted.generations_key(&history.run.facts) {
        Need::Sheet
    } else if is_touched {
        Need::Check
    } else if !is_whole {
        Need::Deeper
    } else {
        missing_tasks(history, wanted, checkpoint).next().map(|_| Need::Tasks)?
    };
    sources.source(history, checkpoint).map(|_| need)
}

/// The tasks that are due at this checkpoint and not recorded.
pub fn missing_tasks<'a>(
    history: &'a History,
    wanted: &'a Prepared,
    checkpoint: &'a CheckpointRecord,
) -> impl Iterator<Item = &'a TaskOrder> {
    // An adapter's base is the 0th.
    let has_base = history.on_curve().next().is_some_and(|first| first.kind == CheckpointKind::Base);
    let number = history.position(checkpoint.step) + usize::from(!has_base);
    let is_last = history.run.facts.last_step.is_some_and(|last| checkpoint.step >= last);
    let due = wanted.tasks.iter().filter(move |task| is_last || number.is_multiple_of(task.every));
    due.filter(|task| history.task_score(checkpoint.id, &wanted.sets.task_key(&task.key, &history.run.facts)).is_none())
}
