//! What the keeper of a run's copies is asked to do, and what it answers.

use std::path::PathBuf;

use crate::config::Settings;
use crate::fault::Fault;
use crate::record::{CheckpointId, ContentHash, Fingerprint, Stamp};

/// The name of the folder that holds the best checkpoint.
pub const BEST: &str = "best";

/// The name of the folder that holds all other copies.
pub const COPIES: &str = "copies";

/// The keeper first brings the run's folder to where it is wanted, then does the chore, and then takes stock.
#[derive(Clone, Debug)]
pub struct KeepOrder {
    pub owner: String,
    /// Where the folder last was, and where it should be. With nothing wanted, it stays.
    pub recorded: Option<PathBuf>,
    pub wanted: Option<PathBuf>,
    /// Whether to look among its neighbours if it is in neither place, as it may be after a crash.
    pub search: bool,
    /// Nothing may be written inside these.
    pub run_folders: Vec<PathBuf>,
    /// If the folder may be of format 1: the stamps by which that named the copies of each checkpoint.
    pub format_1: Option<Vec<(CheckpointId, Stamp)>>,
    pub chore: Chore,
}

/// Copies are named by their path within the run's folder.
#[derive(Clone, Debug, PartialEq)]
pub enum Chore {
    TakeStock,
    /// Makes a copy, stopping if less than `leave_free` bytes would be left.
    Copy {
        original: Box<CopySource>,
        leave_free: u64,
    },
    /// Makes one at no cost: as a clone, else with hard links to the trainer's weights.
    Link {
        original: Box<CopySource>,
    },
    /// Replaces a copy's hard links by files of its own.
    Detach {
        copy: String,
        leave_free: u64,
    },
    /// Notes the hash of a copy's weights, by which it can be checked when its files' times have changed.
    Label {
        copy: String,
        content: ContentHash,
    },
    /// Makes a copy `best`, and puts the one that was among the others.
    Promote {
        copy: String,
    },
    /// Puts `best` among the others.
    Demote,
    Discard {
        copy: String,
        condition: Condition,
    },
    DiscardAll,
}

/// What must still be true at the moment when a copy is deleted.
#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    None,
    /// `best` is an unchanged copy of this checkpoint, with files of its own.
    BestIs(CheckpointId),
    /// The trainer still has the same files.
    StillLinked,
    /// Fewer bytes than this are free.
    FreeBelow(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub struct CopySource {
    pub checkpoint: CheckpointId,
    pub step: u64,
    pub fingerprint: Fingerprint,
    pub content: Option<ContentHash>,
    pub path: PathBuf,
    pub stamp: Stamp,
    /// They may name a tokenizer or a config that the checkpoint lacks.
    pub settings: Settings,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stock {
    /// None until there has been something to keep.
    pub folder: Option<PathBuf>,
    pub copies: Vec<KeptCopy>,
    /// The names of what is there and is not known for a copy.
    pub strays: Vec<String>,
    pub space: Option<Space>,
    /// Why the order was not carried out.
    pub failure: Option<Fault>,
}

/// The file system that holds the copies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Space {
    pub device: u64,
    pub free: u64,
    pub total: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct KeptCopy {
    pub name: String,
    /// What it was made from.
    pub checkpoint: CheckpointId,
    pub step: u64,
    pub fingerprint: Fingerprint,
    pub content: Option<ContentHash>,
    pub source_stamp: Stamp,
    /// What to give a worker, and its stamp.
    pub model: PathBuf,
    pub stamp: Stamp,
    pub bytes: u64,
    pub sharing: Sharing,
    pub soundness: Soundness,
}

/// What a copy has in common with other files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sharing {
    Nothing,
    /// Its blocks, until either side is written. Deleting it frees nothing while the original is there.
    Cloned,
    /// The files themselves: a write to one is a write to the other.
    Linked,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Soundness {
    Intact,
    /// Its weights are as they were, and another of its files is not.
    Edited,
    Damaged,
}

impl KeptCopy {
    pub fn is_best(&self) -> bool {
        self.name == BEST
    }

    pub fn is_linked(&self) -> bool {
        self.sharing == Sharing::Linked
    }
}
