//! Generations side by side: prompts down, checkpoints across.

use std::collections::HashMap;

use anyhow::Result;

use super::overlap::percent;
use super::{Checkpoint, Run};
use crate::control::Records;
use crate::history::{CheckpointRecord, History};
use crate::record::{CheckpointId, Continuation, Decoding, GapReason, SheetHealth};
use crate::store::{PromptRow, Store};

/// What one checkpoint wrote for each of `prompts`.
pub fn column(store: &Store, prompts: &[PromptRow], checkpoint: CheckpointId) -> Result<Vec<Option<Continuation>>> {
    let mut written: HashMap<_, _> = store.generations(checkpoint)?.into_iter().collect();
    Ok(prompts.iter().map(|prompt| written.remove(&prompt.protocol)).collect())
}

fn latest(history: &History) -> Option<&CheckpointRecord> {
    history.on_curve().rfind(|checkpoint| checkpoint.sheet_key.is_some())
}

/// A checkpoint's shares, once its sheet has run. They are left out if the latest were marked by other rules.
pub(super) fn health(history: &History, checkpoint: &CheckpointRecord) -> Option<SheetHealth> {
    let version = Decoding::sheet_version(checkpoint.sheet_key.as_ref()?);
    let latest = latest(history).and_then(|latest| latest.sheet_key.as_deref()).map(Decoding::sheet_version);
    Some(if latest.is_none_or(|latest| latest == version) { checkpoint.sheet } else { SheetHealth::default() })
}

/// That of the latest sheet, unless its texts were merely short.
pub(super) fn latest_copied_note(history: &History) -> Option<String> {
    let health = latest(history)?.sheet;
    copied_note(health).filter(|_| health.copied_gap.is_some_and(|gap| gap.reason != GapReason::TooShort))
}

/// Why `copied` is unknown, or only a lower bound.
pub fn copied_note(health: SheetHealth) -> Option<String> {
    let gap = health.copied_gap?;
    let why = match gap.reason {
        GapReason::TooShort => "the generations are too short to tell".to_owned(),
        GapReason::OutOfTime => format!("there was time to search {} of the training data", percent(gap.searched)),
        GapReason::Unreadable => format!("{} of the training data could be read", percent(gap.searched)),
    };
    Some(format!("`copied` is {}: {why}.", if health.copied.is_some() { "a lower bound" } else { "unknown" }))
}

/// The first, best and latest checkpoints that have generations.
pub fn default_columns(run: &Run) -> Vec<&Checkpoint> {
    let written: Vec<_> = run.checkpoints.iter().filter(|checkpoint| checkpoint.sheet.is_some()).collect();
    let wanted = |(index, checkpoint): &(usize, &&Checkpoint)| {
        *index == 0 || index + 1 == written.len() || Some(checkpoint.step) == run.summary.best_step
    };
    written.iter().enumerate().filter(wanted).map(|(_, checkpoint)| *checkpoint).collect()
}
