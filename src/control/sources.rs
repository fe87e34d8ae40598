//! Where each checkpoint's weights can be read now: in the trainer's folder, or in a copy.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::{Completion, KeptCopy, Soundness, Stock};
use crate::history::{CheckpointKind, CheckpointRecord, History};
use crate::record::{CheckpointId, Series, Stamp};

#[derive(Default)]
pub struct Sources {
    /// A checkpoint may be there under several names, as Lightning's `last.ckpt` is.
    originals: BTreeMap<CheckpointId, Vec<Original>>,
    /// None until the keeper has first answered.
    pub stock: Option<Stock>,
}

/// A checkpoint in the trainer's folder.
#[derive(Clone, Debug)]
pub struct Original {
    pub path: PathBuf,
    pub stamp: Stamp,
    pub series: Series,
    pub completion: Completion,
    pub changed_at: f64,
    /// Whether the trainer leaves its files alone once they are written.
    pub written_once: bool,
    pub model_bytes: u64,
}

/// What to give a worker.
#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub path: PathBuf,
    pub stamp: Stamp,
    /// For a copy, the stamp of what it was made from.
    pub copied_from: Option<Stamp>,
}

impl Source {
    /// That of the trainer's files.
    pub fn original_stamp(&self) -> Stamp {
        self.copied_from.unwrap_or(self.stamp)
    }
}

impl Sources {
    pub fn add_original(&mut self, checkpoint: CheckpointId, original: Original) {
        self.originals.entry(checkpoint).or_default().push(original);
    }

    /// Returns the checkpoint that it was filed under, which is not `likely` if that has since been replaced.
    pub fn remove_original(&mut self, likely: CheckpointId, path: &Path) -> CheckpointId {
        let has_it = |originals: &Vec<Original>| originals.iter().any(|original| original.path == path);
        let Some((&id, _)) = self.originals.range(likely..).find(|(_, originals)| has_it(originals)) else {
            return likely;
        };
        let originals = self.originals.get_mut(&id).expect("it was just found");
        originals.retain(|original| original.path != path);
        if originals.is_empty() {
            self.originals.remove(&id);
        }
        id
    }

    pub fn take_originals(&mut self, checkpoint: CheckpointId) -> Vec<Original> {
        self.originals.remove(&checkpoint).unwrap_or_default()
    }

    pub fn clear_originals(&mut self) {
        self.originals.clear();
    }

    pub fn original(&self, checkpoint: CheckpointId) -> Option<&Original> {
        self.originals.get(&checkpoint)?.first()
    }

    pub fn trainer_has(&self, checkpoint: CheckpointId) -> bool {
        self.originals.contains_key(&checkpoint)
    }

    pub fn trainer_has_any(&self) -> bool {
        !self.originals.is_empty()
    }

    /// The checkpoints that the trainer has, the latest found last.
    pub fn with_originals(&self) -> impl DoubleEndedIterator<Item = CheckpointId> {
        self.originals.keys().copied()
    }

    pub fn copies(&self) -> &[KeptCopy] {
        self.stock.as_ref().map_or(&[], |stock| &stock.copies)
    }

    pub fn best_copy(&self) -> Option<&KeptCopy> {
        self.copies().iter().find(|copy| copy.is_best())
    }

    /// A copy that has this checkpoint's weights; `best` rather than another.
    pub fn copy_of(&self, checkpoint: &CheckpointRecord) -> Option<&KeptCopy> {
        self.copies().iter().filter(|copy| has_weights_of(copy, checkpoint)).max_by_key(|copy| copy.is_best())
    }

    pub fn source(&self, history: &History, checkpoint: &CheckpointRecord) -> Option<Source> {
        if checkpoint.kind == CheckpointKind::Base {
            // The base is reached through any of its adapters.
            let adapters = self.with_originals().rev().chain(self.copies().iter().map(|copy| copy.checkpoint));
            let mut adapters = adapters.filter_map(|id| history.get(id)).filter(|adapter| adapter.is_known_save());
            return adapters.find_map(|adapter| self.source(history, adapter));
        }
        if let Some(original) = self.original(checkpoint.id) {
            return Some(Source { path: original.path.clone(), stamp: original.stamp, copied_from: None });
        }
        self.copy_as_source(checkpoint)
    }

    pub fn copy_as_source(&self, checkpoint: &CheckpointRecord) -> Option<Source> {
        let copy = self.copy_of(checkpoint).filter(|copy| copy.soundness == Soundness::Intact)?;
        Some(Source { path: copy.model.clone(), stamp: copy.stamp, copied_from: Some(copy.source_stamp) })
    }
}

/// The checkpoint that a copy was made for, if that is one of this run's.
pub fn made_for<'a>(history: &'a History, copy: &KeptCopy) -> Option<&'a CheckpointRecord> {
    history.get(copy.checkpoint).filter(|checkpoint| checkpoint.fingerprint.is_none_or(|own| own == copy.fingerprint))
}

/// Whether the copy holds the very weights that the checkpoint was, or will be, scored on.
pub fn has_weights_of(copy: &KeptCopy, checkpoint: &CheckpointRecord) -> bool {
    if copy.checkpoint != checkpoint.id || copy.soundness == Soundness::Damaged {
        return false;
    }
    match (checkpoint.content, copy.content) {
        (Some(scored), Some(copied)) => scored == copied,
        (Some(_), None) => checkpoint.read_stamp == Some(copy.source_stamp),
        (None, _) => checkpoint.stamp == copy.source_stamp,
    }
}
