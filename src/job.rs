//! What a worker process is asked and what it answers: one line of JSON in, one line an event out.

use serde::{Deserialize, Serialize};

use crate::config::task::Definition;
use crate::config::{Settings, Split};
use crate::fault::Fault;
use crate::record::{
    AnyPath, Baseline, ContentHash, Continuation, Fingerprint, Outcome, PairScore, Prompt, Protocol, QuantisedBase,
    Recipe, ReferenceScores, Sample, SampleKey, Scored, Stage, Stamp, TaskResult, TextScore,
};

/// Raise it with any change to a job or an event. A launcher may start a worker from a binary that has been replaced.
pub const FORMAT: u32 = 5;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub format: u32,
    pub model: ModelSource,
    pub purpose: Purpose,
    pub settings: Settings,
    /// Searched for copied spans and for validation documents.
    pub train: Option<Split>,
    /// Losses are done first, then the sheet, then tasks, then texts.
    pub work: Vec<Work>,
    /// Without it, losses are scored whole at once.
    pub staging: Option<Staging>,
    /// What earlier workers have had a reference model score, for the splits with these recipes.
    pub references: Vec<(Recipe, ReferenceScores)>,
}

/// Losses go as far as their first stage before the sheet, and the rest of the way after it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Staging {
    pub first: Stage,
    pub stops_at_first: bool,
    /// About how often to report after that, if the worker may soon be stopped for a new save.
    pub step_seconds: Option<f64>,
}

/// What an earlier worker has scored of a split.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BegunLoss {
    pub protocol: Protocol,
    pub precision: String,
    #[serde(deserialize_with = "crate::record::reals")]
    pub nats: Vec<f64>,
    pub pairs: Vec<PairScore>,
}

/// How long the model took over this share of the job's samples.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Timing {
    pub seconds: f64,
    pub share: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModelSource {
    pub path: AnyPath,
    /// Where the trainer saved it. `path` may be a copy.
    pub origin: AnyPath,
    /// That of the files when they were found complete. Results are given only if it still holds.
    pub stamp: Stamp,
    pub part: ModelPart,
    pub chat_tuned: bool,
    /// As the run records it, which a copy of one checkpoint may not.
    pub quantised_base: Option<QuantisedBase>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ModelPart {
    Whole,
    /// The model under an adapter, without the adapter.
    Base,
    /// For a check before training: the base, or a config that has no weights yet.
    Planned,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Work {
    /// With its sample, if that is already frozen.
    Loss {
        split: Split,
        sample: Option<Sample>,
        begun: Option<BegunLoss>,
    },
    Sheet(Sheet),
    /// With what a worker that was stopped had done, of this task or another.
    Task {
        order: Box<TaskOrder>,
        begun: Option<Begun>,
    },
    Texts(Texts),
}

impl Job {
    pub fn new(
        model: ModelSource,
        purpose: Purpose,
        settings: Settings,
        train: Option<Split>,
        work: Vec<Work>,
    ) -> Self {
        Self { format: FORMAT, model, purpose, settings, train, work, staging: None, references: Vec::new() }
    }

    pub fn losses(&self) -> impl Iterator<Item = (&Split, Option<&Sample>)> {
        self.work.iter().filter_map(|work| match work {
            Work::Loss { split, sample, .. } => Some((split, sample.as_ref())),
            _ => None,
        })
    }
}

/// A task with its files found and its settings decided.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskOrder {
    pub name: String,
    /// Changes when anything does that bears on the result.
    pub key: String,
    pub definition: Definition,
    pub data: Vec<AnyPath>,
    /// Empty if the shots come from `data`.
    pub shot_data: Vec<AnyPath>,
    /// The one group to score.
    pub group: Option<String>,
    pub shots: usize,
    pub limit: Option<usize>,
    pub baseline: Option<Baseline>,
    /// `watch` scores it on every so many checkpoints.
    pub every: usize,
}

/// The outcomes of a task's items from `first` on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Begun {
    pub protocol: String,
    pub first: usize,
    pub outcomes: Vec<Outcome>,
}

/// Corpora to score document by document.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Texts {
    pub paths: Vec<AnyPath>,
    /// Whether each line of plain text is a document.
    pub lines: bool,
    /// The share of tokens that Min-K% takes, if that is wanted.
    pub min_k: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    /// A one-off command, which may take the whole machine.
    Eval,
    /// Say what would be done, and do none of it.
    Check,
    /// Beside a trainer, which comes first.
    Watch {
        content: Content,
        /// Which of the daemon's workers this is, to spread them over the GPUs.
        slot: usize,
        /// How many workers may share this machine's cores and memory.
        sharing: usize,
        /// The share of the time for which it may run on cores that are busy.
        claim: Option<f64>,
    },
}

/// What is known of the hash of a checkpoint's weights, which takes a read of all of them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Content {
    Unknown,
    /// If the weights now have another, the worker reports that and stops.
    Expected(ContentHash),
    /// These very files were found to have it, along with this fingerprint.
    Confirmed(ContentHash, Fingerprint),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sheet {
    /// None for the built-in sheet that suits the model.
    pub prompts: Option<Vec<Prompt>>,
    /// Protocols of the generations that are already recorded.
    pub done: Vec<String>,
    pub drafts: Drafts,
}

/// The tokens that have been generated so far, by the protocol of their prompt.
pub type Drafts = std::collections::BTreeMap<String, Vec<u32>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// The worker is running: any wait in a cluster's queue is over.
    Started,
    /// Whether it is waiting, for a mount or a download, and using nothing meanwhile.
    Stalled(bool),
    /// Whether the machine has no core to spare for it.
    Starved(bool),
    Weights(Weights),
    Frozen {
        sample_key: SampleKey,
        sample: Sample,
    },
    /// What the worker is about to use that may kill it, a GPU or its driver; none once it has settled on the CPU.
    Touching(Option<String>),
    Ready(Box<Setup>),
    Progress {
        stage: String,
        done: u64,
        total: u64,
    },
    /// With all that the reference model has scored so far, of the split with this recipe.
    Reference(Recipe, ReferenceScores),
    /// Each time with all that has been scored so far.
    Losses(Vec<Scored>, Timing),
    Drafts(Drafts),
    /// The whole sheet, with a continuation for each prompt that was run now.
    Generations(Vec<(Prompt, Option<Continuation>)>),
    /// The next outcomes of the task at hand.
    Outcomes(Begun),
    Task(Box<TaskResult>),
    /// The next documents of the corpus with this index.
    Texts(usize, Vec<TextScore>),
    Failed(Fault),
    Done,
}

/// What the weights under test turned out to be, and where they are.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Weights {
    pub path: AnyPath,
    pub fingerprint: Fingerprint,
    pub content: ContentHash,
}

/// The model and the means that a worker settled on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Setup {
    pub model: String,
    pub tokenizer: String,
    pub context: usize,
    /// `cpu`, `gpu` or `scorer`.
    pub device: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter: Option<String>,
    pub device_reason: String,
    /// Whether it is on the CPU only since another process may be using the GPU.
    pub gpu_is_taken: bool,
    pub precision: String,
    pub threads: usize,
    pub streamed: bool,
    pub notes: Vec<String>,
    /// For a check: one row as the model will see it, in runs of text, each with whether it is scored.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub row: Vec<(String, bool)>,
    /// The stamps that the files of frozen samples have now.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub source_stamps: Vec<(SampleKey, Stamp)>,
    /// The loss of a model that spreads its bets evenly.
    pub chance_loss: f64,
    /// Tokens to score in each split, and prompts to run.
    pub tokens: Vec<(String, usize)>,
    pub prompts: usize,
    /// Each task's name, items and shots.
    pub tasks: Vec<(String, usize, usize)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    #[serde(flatten)]
    pub estimate: Option<Estimate>,
}

/// Seconds from the start of a checkpoint's evaluation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Estimate {
    /// Until the model is ready.
    pub starting_seconds: f64,
    pub first_verdict_seconds: f64,
    /// For all of its results.
    pub estimated_seconds: f64,
    /// How many of those the tasks take.
    pub task_seconds: f64,
}

impl Setup {
    /// The device as it is recorded beside a result.
    pub fn device_name(&self) -> String {
        self.adapter.as_ref().map_or(self.device.clone(), |adapter| format!("{}: {adapter}", self.device))
    }
}
