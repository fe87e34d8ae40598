//! What goes between a [`History`](super::History) and wherever it is stored.

use std::collections::BTreeMap;

use super::{CheckpointRecord, Loss, ProtocolRecord, RunRecord, SampleRecord, SetKey, SetRecord, TaskKey, TaskScore};
use crate::job::Setup;
use crate::record::{
    AnyPath, CheckpointId, Continuation, Decoding, Fingerprint, Logged, Prompt, Protocol, Recipe, ReferenceScores,
    Sample, SampleKey, Sliced, Stamp, TaskResult,
};

/// All that a history is made from.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub run: RunRecord,
    pub checkpoints: Vec<CheckpointRecord>,
    pub logs: Vec<(CheckpointId, Vec<Logged>)>,
    pub sets: Vec<SetRecord>,
    pub samples: Vec<(SampleKey, SampleRecord)>,
    pub protocols: Vec<(Protocol, ProtocolRecord)>,
    pub losses: BTreeMap<SetKey, BTreeMap<CheckpointId, Loss>>,
    pub tasks: Vec<TaskKey>,
    pub task_scores: Vec<TaskScore>,
}

impl Stored {
    pub fn new(run: RunRecord) -> Self {
        Self {
            run,
            checkpoints: Vec::new(),
            logs: Vec::new(),
            sets: Vec::new(),
            samples: Vec::new(),
            protocols: Vec::new(),
            losses: BTreeMap::new(),
            tasks: Vec::new(),
            task_scores: Vec::new(),
        }
    }
}

/// One thing to record of a run. Changes are stored in the order in which they were made.
#[derive(Clone, Debug)]
pub enum Change {
    /// All but `forgetting`, which a command may set at any moment.
    Run(Box<RunRecord>),
    Checkpoint(Box<CheckpointRecord>),
    Log(CheckpointId, Vec<Logged>),
    Sets(Vec<SetRecord>),
    Tasks(Vec<TaskKey>),
    Sample(SampleKey, Sample),
    /// In place of any that are shorter, or of another model or other tokens.
    Reference(Recipe, ReferenceScores),
    /// In place of an earlier part.
    Loss {
        checkpoint: CheckpointId,
        set: SetRecord,
        loss: Loss,
        about: ProtocolRecord,
        sliced: Sliced,
    },
    CarriedLoss {
        checkpoint: CheckpointId,
        from: SetKey,
        to: SetKey,
    },
    /// Makes these prompts the run's sheet, and adds the continuations that are given.
    Generations {
        checkpoint: CheckpointId,
        decoding: Decoding,
        entries: Vec<(Prompt, Option<Continuation>)>,
        computed: Computed,
    },
    TaskResult {
        score: TaskScore,
        result: TaskResult,
        computed: Computed,
    },
    /// These are not to be taken for a new experiment in this folder.
    Dismiss(AnyPath, Vec<Leftover>),
    /// The run could not be forgotten.
    KeepRun,
    /// With all its results.
    DropRun,
}

/// Where and how a result was computed.
#[derive(Clone, Debug)]
pub struct Computed {
    pub device: String,
    pub precision: String,
}

impl From<&Setup> for Computed {
    fn from(setup: &Setup) -> Self {
        Self { device: setup.device_name(), precision: setup.precision.clone() }
    }
}

/// A checkpoint of a forgotten run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Leftover {
    pub fingerprint: Fingerprint,
    pub stamp: Stamp,
    pub saved_at: f64,
}

impl Leftover {
    /// False for the same weights saved again by a rerun. A `chmod` alters only the stamp, a copy only the time.
    pub fn is_same_as(&self, found: &Self) -> bool {
        self.fingerprint == found.fingerprint && (self.stamp == found.stamp || self.saved_at == found.saved_at)
    }
}
