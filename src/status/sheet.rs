//! Generations side by side: prompts down, checkpoints across.

use std::collections::HashMap;

use anyhow::Result;

use super::{Checkpoint, Run};
use crate::control::Records;
use crate::record::{CheckpointId, Continuation};
use crate::store::{PromptRow, Store};

/// What one checkpoint wrote for each of `prompts`.
pub fn column(store: &Store, prompts: &[PromptRow], checkpoint: CheckpointId) -> Result<Vec<Option<Continuation>>> {
    let mut written: HashMap<_, _> = store.generations(checkpoint)?.into_iter().collect();
    Ok(prompts.iter().map(|prompt| written.remove(&prompt.protocol)).collect())
}

/// The first, best and latest checkpoints that have generations.
pub fn default_columns(run: &Run) -> Vec<&Checkpoint> {
    let written: Vec<_> = run.checkpoints.iter().filter(|checkpoint| checkpoint.sheet.is_some()).collect();
    let wanted = |(index, checkpoint): &(usize, &&Checkpoint)| {
        *index == 0 || index + 1 == written.len() || Some(checkpoint.step) == run.summary.best_step
    };
    written.iter().enumerate().filter(wanted).map(|(_, checkpoint)| *checkpoint).collect()
}
