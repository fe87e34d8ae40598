//! All that passes between the controller and the world.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

use super::{KeepOrder, Listing, Orders, Snapshot, Stock};
use crate::config::Hook;
use crate::fault::Fault;
use crate::history::{Change, Leftover, Notice, SetKey, Stored};
use crate::job::{Event, Job};
use crate::record::{
    CheckpointId, Continuation, Fingerprint, Logged, Recipe, ReferenceScores, RunId, Sample, SampleKey, Sliced, Stage,
    Stamp, TrainerSettings, Unit,
};

/// Seconds by two clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// Unix time, which may jump.
    pub wall: f64,
    /// From any starting point. All waiting goes by it.
    pub steady: f64,
}

/// Never used twice by one process, so that a stopped worker's last words are not taken for another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AttemptId(pub u64);

#[derive(Clone, Copy, Debug)]
pub struct Workers {
    pub count: usize,
    /// Whether a launcher starts them, perhaps after a queue and on another machine.
    pub are_launched: bool,
}

#[derive(Debug)]
pub enum Input {
    /// The folders to watch, in place of those before.
    Watch(Vec<(PathBuf, Arc<Orders>)>),
    Workers(Workers),
    Snapshot(PathBuf, Snapshot),
    /// A look at this folder has stopped making progress.
    FolderStuck(PathBuf),
    /// What [`Effect::LookElsewhere`] found; nothing if that folder did not answer.
    Elsewhere {
        folder: PathBuf,
        run: RunId,
        found: Option<Snapshot>,
    },
    Event(AttemptId, Box<Event>),
    /// With a fault unless the job was done.
    Ended(AttemptId, Option<Fault>),
    Stock(RunId, Stock),
    /// The keeper has stopped making progress on this run's chore.
    KeeperStuck(RunId),
    Delivered {
        run: RunId,
        notice: String,
        delivery: Delivery,
        failure: Option<String>,
    },
    Forget(RunId),
}

#[derive(Debug)]
pub enum Effect {
    Look(PathBuf, Look),
    /// Finds out what is in `other`, where a run was that may have moved to `folder`.
    LookElsewhere {
        folder: PathBuf,
        run: RunId,
        other: PathBuf,
    },
    Start(AttemptId, Box<Job>),
    Stop(AttemptId),
    Keep(RunId, Box<KeepOrder>),
    /// A command that has been started for this notice before is not started again.
    Deliver {
        run: RunId,
        delivery: Delivery,
        notice: Box<Notice>,
        hook: Hook,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Look {
    /// Now, and not at the usual time.
    Again,
    /// As if for the first time.
    Afresh,
    /// At these again, with the hash of all their weights.
    Hashing(Vec<PathBuf>),
    /// Only for whether anything changes, and afresh once it has.
    Rest,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    Webhook,
    Command,
}

/// Where histories are stored.
pub trait Records {
    /// The highest ids in use.
    fn last_ids(&self) -> Result<(RunId, CheckpointId)>;
    fn listings(&self) -> Result<Vec<Listing>>;
    fn load(&self, run: RunId) -> Result<Option<Stored>>;
    /// Those with a checkpoint that has this fingerprint, or has none and has this stamp.
    fn runs_with_weights(&self, fingerprint: Fingerprint, stamp: Stamp) -> Result<Vec<RunId>>;
    /// Those that logged this entry, or were started with these settings.
    fn runs_that_began(&self, entry: Option<Logged>, settings: Option<TrainerSettings>) -> Result<Vec<RunId>>;
    fn dismissed(&self, folder: &Path) -> Result<Vec<Leftover>>;
    fn sample(&self, run: RunId, key: SampleKey) -> Result<Option<Sample>>;
    fn reference(&self, run: RunId, recipe: Recipe) -> Result<Option<ReferenceScores>>;
    /// Each with the protocol of its prompt.
    fn generations(&self, checkpoint: CheckpointId) -> Result<Vec<(String, Continuation)>>;
    /// Those of a stage that it has reached.
    fn units(&self, checkpoint: CheckpointId, set: &SetKey, stage: Stage) -> Result<Vec<Unit>>;
    fn slices(&self, checkpoint: CheckpointId, set: &SetKey) -> Result<Option<Sliced>>;
    /// Stores all of them or none.
    fn commit(&self, changes: &[(RunId, Vec<Change>)]) -> Result<()>;
}
