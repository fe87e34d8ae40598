//! What a worker process is asked and what it answers: one line of JSON in, one line an event out.

use serde::{Deserialize, Serialize};

use crate::config::{Settings, Split};
use crate::fault::Fault;
use crate::record::{AnyPath, Continuation, Prompt, Sample, Scored};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub checkpoint: AnyPath,
    /// Where the trainer saved it. `checkpoint` may be a copy.
    pub origin: AnyPath,
    pub chat_tuned: bool,
    /// The checkpoint's stamp when it was found complete. Results are given only if it still holds.
    pub stamp: String,
    /// Score the model under an adapter, without the adapter.
    pub base_only: bool,
    pub purpose: Purpose,
    pub settings: Settings,
    /// The splits to score, each with its sample if that is already frozen.
    pub splits: Vec<(Split, Option<Sample>)>,
    /// Searched for copied spans and for validation documents.
    pub train: Option<Split>,
    pub sheet: Option<Sheet>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    /// A one-off command, which may take the whole machine.
    Eval,
    /// Say what would be done, and do none of it.
    Check,
    /// Beside a trainer, which comes first.
    Watch {
        /// The hash recorded for these weights. If they now have another, the worker reports it and stops.
        content: Option<String>,
        /// Which of the daemon's workers this is, to spread them over the GPUs.
        slot: usize,
        /// How many workers may share this machine's cores and memory.
        sharing: usize,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sheet {
    /// None for the built-in sheet that suits the model.
    pub prompts: Option<Vec<Prompt>>,
    /// Protocols of the generations that are already recorded.
    pub done: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Event {
    /// The worker is running: any wait in a cluster's queue is over.
    Started,
    /// The hash of the weights.
    Content(String),
    Frozen {
        sample_key: String,
        sample: Sample,
    },
    /// What the worker is about to use that may kill it, a GPU or its driver; none once it has settled on the CPU.
    Touching(Option<String>),
    Ready(Setup),
    Progress {
        stage: String,
        done: u64,
        total: u64,
    },
    Losses(Vec<Scored>),
    /// The whole sheet, with a continuation for each prompt that was run now.
    Generations(Vec<(Prompt, Option<Continuation>)>),
    Failed(Fault),
    Done,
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
    pub precision: String,
    pub threads: usize,
    pub streamed: bool,
    pub notes: Vec<String>,
    /// The loss of a model that spreads its bets evenly.
    pub chance_loss: f64,
    /// Tokens to score in each split, and prompts to run.
    pub tokens: Vec<(String, usize)>,
    pub prompts: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated_seconds: Option<f64>,
}

impl Setup {
    /// The device as it is recorded beside a result.
    pub fn device_name(&self) -> String {
        self.adapter.as_ref().map_or(self.device.clone(), |adapter| format!("{}: {adapter}", self.device))
    }
}
