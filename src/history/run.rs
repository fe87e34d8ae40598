//! What is recorded of a run, apart from its checkpoints and results.

use serde::{Deserialize, Serialize};

use super::SetRecord;
use crate::fault::Fault;
use crate::record::{
    AnyPath, Architecture, CheckpointId, Facts, Fingerprint, Preference, RunId, State, TrainerSettings, digest,
};

pub const NOTHING_SCORED: &str = "no checkpoint has been scored yet";

pub const WITHHELD: &str = "on_verdict waits for the next save, since these checkpoints are old or copied, and any job there now may be another.";

#[derive(Clone, Debug, PartialEq)]
pub struct RunRecord {
    pub id: RunId,
    pub name: String,
    /// Where its checkpoints were last seen.
    pub folder: AnyPath,
    pub watched_since: f64,
    /// Whether another experiment has taken its folder.
    pub displaced: bool,
    /// Whether the last daemon to run was watching it.
    pub watched: bool,
    /// Whether the user has asked for it to be forgotten, and that is not yet done.
    pub forgetting: bool,
    pub verdict: State,
    pub reason: String,
    pub best_step: Option<u64>,
    pub facts: Facts,
    pub conditions: Conditions,
}

impl RunRecord {
    pub fn new(id: RunId, name: String, folder: AnyPath, watched_since: f64) -> Self {
        let keeping = Keeping { owner: digest(&(id, &folder, watched_since)), ..Keeping::default() };
        Self {
            id,
            name,
            folder,
            watched_since,
            displaced: false,
            watched: false,
            forgetting: false,
            verdict: State::Unknown,
            reason: NOTHING_SCORED.into(),
            best_step: None,
            facts: Facts::default(),
            conditions: Conditions { keeping, ..Conditions::default() },
        }
    }
}

/// What the daemon last knew of a run, besides its results.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conditions {
    pub group: Option<String>,
    pub stall_seconds: Option<u64>,
    /// Why the daemon is waiting, one entry a cause.
    pub waiting: Vec<String>,
    /// What has stopped answering, if the run cannot go on without it.
    pub stuck: Option<String>,
    /// What is wrong with the run's settings, or with a checkpoint whose step is not known.
    pub problem: Option<Fault>,
    /// What the latest worker had to say.
    pub notes: Vec<String>,
    /// What the daemon has to say: about the pace, and about edited data.
    pub pace_note: Option<String>,
    pub data_notes: Vec<String>,
    /// What workers have been at for more than a moment.
    pub underway: Vec<Underway>,
    /// Whether the trainer's own validation losses are standing in for ours.
    pub log_stands_in: bool,
    /// Whether the trainer still has the best checkpoint.
    pub trainer_has_best: bool,
    pub lineage: Lineage,
    pub keeping: Keeping,
    pub alerts: Alerts,
}

/// What one worker is doing.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Underway {
    pub step: u64,
    /// `queued`, `loading`, `sampling`, `referencing`, `scoring`, `deepening`, `generating` or a task's name.
    pub doing: String,
    /// How far it is to the next result, as a share of 1, and the Unix time at which that is expected.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub due_at: Option<f64>,
    pub slow: Vec<Slowness>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Slowness {
    Starved,
    Streamed,
    GpuTaken,
}

impl Slowness {
    pub const ALL: [Self; 3] = [Self::Starved, Self::Streamed, Self::GpuTaken];

    pub fn name(self) -> &'static str {
        ["starved", "streamed", "gpu_taken"][self as usize]
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Starved => "starved, since no core is idle",
            Self::Streamed => "streamed, since the model does not fit in the memory that it may use",
            Self::GpuTaken => "on the CPU, since the GPU is taken",
        }
    }
}

/// What tells this experiment from another, besides its checkpoints and its log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lineage {
    pub architecture: Option<Architecture>,
    /// Those of its start from scratch, if the trainer records them.
    pub settings: Option<TrainerSettings>,
    /// Whether a checkpoint has been seen to repeat the log of the ones before it.
    pub log_carries_over: bool,
    /// The checkpoints that joined with nothing to show that they continue those found earlier.
    pub doubted: Vec<CheckpointId>,
    pub final_model: Option<FinalModel>,
    /// The sets that it was scored on when it last saved, to go back to if later ones were meant for its successor.
    pub sets_at_last_save: Vec<SetRecord>,
}

impl Lineage {
    /// Whether two checkpoints might be of different experiments.
    pub fn is_in_doubt(&self, a: CheckpointId, b: CheckpointId) -> bool {
        self.doubted.iter().any(|&doubted| a.min(b) < doubted && doubted <= a.max(b))
    }
}

/// The model in the run folder itself.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FinalModel {
    pub fingerprint: Option<Fingerprint>,
    /// False for one that is left from an earlier experiment, or that training has since gone on from.
    pub ends_the_run: bool,
}

/// The run's kept copies, as they were last found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Keeping {
    /// Written in the folder, since several databases may share a `keep_dir`.
    pub owner: String,
    /// It starts from the state folder if it is inside that, so that the two move together.
    pub folder: Option<AnyPath>,
    /// Whether the folder may still be laid out as format 1 had it.
    pub format_1: bool,
    pub copies: Vec<CopyRecord>,
    pub notes: Vec<String>,
    /// The steps of best checkpoints whose copies made way for the trainer.
    pub given_up: Vec<u64>,
    /// How many later saves each of the last few deleted checkpoints had lived to see.
    pub lifespans: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CopyRecord {
    /// Its path within the folder.
    pub name: String,
    pub step: u64,
    /// None if it does not hold the weights of any recorded checkpoint, as when it was edited.
    pub checkpoint: Option<CheckpointId>,
    pub bytes: u64,
    pub role: CopyRole,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CopyRole {
    /// The folder `best`.
    Best,
    /// It was once named best, and nothing that is kept is known to beat it.
    FormerBest,
    /// It is held for the time being, perhaps as hard links to the trainer's files.
    Held,
}

/// What `on_verdict` has done, and has still to do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Alerts {
    /// Since the run last entered one of the hook's states.
    pub acted: Option<Acted>,
    /// How often it has fired, which makes each notice's id a new one.
    pub fired: u32,
    pub outbox: Vec<Notice>,
    /// The checkpoints up to this one were not left by a job that is running, so there is none for them to stop.
    pub lifeless_through: Option<CheckpointId>,
    /// Whether that is all that keeps the hook from firing.
    pub is_withheld: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Acted {
    pub states: Vec<State>,
    /// The latest checkpoint whose verdict was acted on.
    pub checkpoint: CheckpointId,
    /// The highest step that had been saved by then.
    pub saved_through: u64,
}

/// One firing of `on_verdict`. The run's name and paths are left out, since they may change before it is delivered.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub id: String,
    pub verdict: State,
    pub reason: String,
    pub step: u64,
    pub val_loss: Option<f64>,
    pub best_step: Option<u64>,
    pub best_loss: Option<f64>,
    /// Of the two checkpoints, if those losses are our preference losses.
    pub preference: Option<Preference>,
    pub best_preference: Option<Preference>,
    /// How much of the sample both of those losses rest on.
    pub share: Option<f64>,
    /// The steps that the rest of the sample may yet show to be better than the best.
    #[serde(default)]
    pub tied_steps: Vec<u64>,
    pub command_due: bool,
    pub webhook_due: bool,
    pub webhook_failures: u32,
}
