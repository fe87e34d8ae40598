//! Where a run's weights are, by what is recorded.

use std::path::{Path, PathBuf};

use serde::Serialize;

use crate::history::{CheckpointKind, CopyRole, History};
use crate::layout::Stamped;

/// A copy of a checkpoint.
#[derive(Clone, Debug, Serialize)]
pub struct Kept {
    pub step: u64,
    pub path: String,
    pub bytes: u64,
    pub role: CopyRole,
}

fn folder(history: &History, state: &Path) -> Option<PathBuf> {
    history.run.conditions.keeping.folder.as_ref().map(|folder| state.join(&folder.0))
}

pub(super) fn copies(history: &History, state: &Path) -> Vec<Kept> {
    let Some(folder) = folder(history, state) else { return Vec::new() };
    let copies = history.run.conditions.keeping.copies.iter();
    let mut copies: Vec<_> = copies
        .map(|copy| Kept {
            step: copy.step,
            path: folder.join(&copy.name).display().to_string(),
            bytes: copy.bytes,
            role: copy.role,
        })
        .collect();
    copies.sort_by_key(|copy| (copy.role as u8, copy.step));
    copies
}

/// The place of a best checkpoint that is likeliest to last: `best`, else another copy of its own, else the trainer's.
pub fn path_of_step(history: &History, state: &Path, step: u64) -> Option<PathBuf> {
    let checkpoint = history.at_step(step)?;
    let conditions = &history.run.conditions;
    let copy = |role: CopyRole| {
        let copy = conditions
            .keeping
            .copies
            .iter()
            .find(|copy| copy.checkpoint == Some(checkpoint.id) && copy.role == role)?;
        Some(folder(history, state)?.join(&copy.name))
    };
    let original =
        (conditions.trainer_has_best && history.run.best_step == Some(step)).then(|| checkpoint.path.0.clone());
    // One that has no loss yet is held until it has, and no better copy of it is on its way.
    let unscored =
        || copy(CopyRole::Held).filter(|_| conditions.log_stands_in && history.stage(checkpoint.id).is_none());
    copy(CopyRole::Best)
        .or_else(|| copy(CopyRole::FormerBest))
        .or_else(unscored)
        .or(original)
        .or_else(|| copy(CopyRole::Held))
}

/// Takes off the record, in memory, whatever has gone since a daemon last looked. A disk that does not answer is believed.
pub(super) fn drop_what_is_gone(history: &mut History, state: &Path) {
    let folder = folder(history, state).unwrap_or_default();
    let copies: Vec<_> = history.run.conditions.keeping.copies.iter().map(|copy| folder.join(&copy.name)).collect();
    let best = history.run.best_step.and_then(|step| history.at_step(step)).cloned();
    let best = best.filter(|_| history.run.conditions.trainer_has_best);
    if copies.is_empty() && best.is_none() {
        return;
    }
    let look = move || {
        // One file may be written over and over.
        let is_there = best.is_some_and(|best| match best.kind {
            CheckpointKind::Base => best.path.exists(),
            _ => Stamped::checkpoint(&best.path).stamp == best.stamp,
        });
        (copies.iter().map(|copy| copy.exists()).collect::<Vec<_>>(), is_there)
    };
    let Some((exist, trainer_has_best)) = crate::files::unless_stuck(look) else { return };
    let mut exist = exist.into_iter();
    history.run.conditions.keeping.copies.retain(|_| exist.next() == Some(true));
    history.run.conditions.trainer_has_best = trainer_has_best;
}
