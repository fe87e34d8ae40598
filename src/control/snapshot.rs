//! What a look at a run folder found.

use std::ops::Deref;
use std::path::PathBuf;
use std::sync::Arc;

use crate::fault::Fault;
use crate::record::{Architecture, ContentHash, Facts, Fingerprint, Logged, Series, Stamp, Start};

/// What has changed since the look before.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// Whether it was taken with no memory of earlier looks, so that `changed` is all that there is.
    pub whole: bool,
    /// None if the folder is not there, or cannot be listed.
    pub folder: Option<FolderIdentity>,
    pub changed: Vec<Sighting>,
    pub gone: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FolderIdentity {
    pub device: u64,
    /// Differs once the folder has been deleted and made again, on a file system that can tell.
    pub birth: Option<u128>,
}

/// Something that may be a checkpoint.
#[derive(Clone, Debug)]
pub struct Sighting {
    pub path: PathBuf,
    pub stamp: Stamp,
    pub saved_at: f64,
    /// For how long nothing in it had changed, as far as can be told.
    pub quiet_seconds: f64,
    /// The step in its name. Such files are written once, and not over and over.
    pub named_step: Option<u64>,
    pub series: Series,
    /// A model beside the numbered checkpoints, as saved at the end of training.
    pub is_final: bool,
    pub completion: Completion,
    /// As the trainer writes it, optimizer included.
    pub disk_bytes: u64,
    pub contents: Result<Contents, Fault>,
}

/// What the files say about whether the save is over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Completion {
    /// A folder with no model file in it yet.
    Empty,
    /// The Trainer writes its state last, and that is not there yet.
    AwaitsState,
    /// A numbered folder, to which more files may be added.
    OpenFolder,
    /// Only reading it can tell.
    Unmarked,
    /// The trainer has marked it complete.
    Sealed,
}

/// What was read from a checkpoint whose weights are whole.
#[derive(Clone, Debug)]
pub struct Contents {
    pub step: Option<u64>,
    pub fingerprint: Fingerprint,
    /// Only if it was asked for.
    pub content: Option<ContentHash>,
    pub architecture: Architecture,
    pub start: Start,
    /// One entry a step, in order, and none beyond the checkpoint's own.
    pub log: Log,
    /// Whether the trainer saves its log so far, and not just the latest figures.
    pub log_is_whole: bool,
    /// Whether the log's file is older than the weights, as it is while an earlier checkpoint is being overwritten.
    pub log_predates_weights: bool,
    /// The step that the trainer holds to be its best, and so spares in its rotation.
    pub spared_step: Option<u64>,
    pub facts: Facts,
    /// Of the files that a copy needs.
    pub model_bytes: u64,
}

impl Sighting {
    pub fn step(&self) -> Option<u64> {
        self.contents.as_ref().map_or(self.named_step, |contents| contents.step)
    }
}

/// A trainer's log. Each checkpoint repeats that of the ones before it, so the logs of one look share their entries.
#[derive(Clone, Debug, Default)]
pub struct Log {
    entries: Arc<[Logged]>,
    length: usize,
}

impl Log {
    /// Takes no more memory if `entries` are how `longer` starts.
    pub fn new(entries: Vec<Logged>, longer: Option<&Self>) -> Self {
        let length = entries.len();
        match longer.filter(|longer| longer.starts_with(&entries)) {
            Some(longer) => Self { entries: longer.entries.clone(), length },
            None => Self { entries: entries.into(), length },
        }
    }
}

impl Deref for Log {
    type Target = [Logged];

    fn deref(&self) -> &[Logged] {
        &self.entries[..self.length]
    }
}
