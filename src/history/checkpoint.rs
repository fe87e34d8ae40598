//! What is recorded of one checkpoint.

use serde::{Deserialize, Serialize};

use crate::fault::Fault;
use crate::record::{AnyPath, CheckpointId, ContentHash, Fingerprint, Logged, Protocol, SheetHealth, Stamp, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckpointKind {
    /// It records its step.
    Numbered,
    /// It records none, and its place among the run's saves stands in.
    Counted,
    /// The model that the trainer saved at the end, beside its checkpoints.
    Final,
    /// The model that the run's adapters apply to, as step 0.
    Base,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckpointState {
    Pending,
    Evaluated,
    Failed,
    /// It vanished before it was scored.
    Missed,
}

impl CheckpointState {
    pub fn name(self) -> &'static str {
        ["pending", "evaluated", "failed", "missed"][self as usize]
    }
}

/// A measure on which a checkpoint was once named best. It protects the checkpoint's copy until that is beaten on it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Title {
    /// Our loss on these very tokens.
    Scored { protocol: Protocol },
    /// Our loss on a part of them. The rest may show that it never was the best.
    Leading { protocol: Protocol },
    /// The trainer's own validation loss, which was this.
    Logged { loss: f64 },
    /// It was found kept as the best, with no record of why.
    Unexplained,
}

#[derive(Clone, Debug, PartialEq)]
pub struct CheckpointRecord {
    /// Ids rise in the order in which checkpoints were found.
    pub id: CheckpointId,
    pub step: u64,
    pub kind: CheckpointKind,
    /// Where it was last seen.
    pub path: AnyPath,
    /// By the file system's clock, so it is only ever shown.
    pub saved_at: f64,
    /// The stamp last seen on disk, and the one under which `content` was last confirmed.
    pub stamp: Stamp,
    pub read_stamp: Option<Stamp>,
    /// None for files that could not be read, and for a checkpoint of format 1 that has not been seen since.
    pub fingerprint: Option<Fingerprint>,
    pub content: Option<ContentHash>,
    pub state: CheckpointState,
    /// The last failure. An evaluated checkpoint has one if later work on it failed.
    pub fault: Option<Fault>,
    /// Whether a resume has taken it off the curve.
    pub superseded: bool,
    pub verdict: Option<State>,
    /// The trainer's own figures for this checkpoint, where they are numbers.
    pub trainer: Logged,
    /// The sheet that was last run in full.
    pub sheet_key: Option<String>,
    pub sheet: SheetHealth,
    pub titles: Vec<Title>,
}

impl CheckpointRecord {
    pub fn new(id: CheckpointId, step: u64, kind: CheckpointKind, path: AnyPath, stamp: Stamp, saved_at: f64) -> Self {
        Self {
            id,
            step,
            kind,
            path,
            saved_at,
            stamp,
            read_stamp: None,
            fingerprint: None,
            content: None,
            state: CheckpointState::Pending,
            fault: None,
            superseded: false,
            verdict: None,
            trainer: Logged { step, ..Logged::default() },
            sheet_key: None,
            sheet: SheetHealth::default(),
            titles: Vec::new(),
        }
    }

    /// Whether it was ever named best on more than a part of the sample.
    pub fn has_full_title(&self) -> bool {
        self.titles.iter().any(|title| !matches!(title, Title::Leading { .. }))
    }

    /// Whether other weights have been seen in its place since it was.
    pub fn was_overwritten(&self) -> bool {
        self.superseded && self.stamp == Stamp::default()
    }

    /// Whether it is one of the trainer's periodic saves, and its weights were ever read.
    pub fn is_known_save(&self) -> bool {
        let is_save = matches!(self.kind, CheckpointKind::Numbered | CheckpointKind::Counted);
        is_save && (self.fingerprint.is_some() || self.content.is_some())
    }
}
