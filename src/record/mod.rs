//! The results that workers produce and the store keeps.

mod document;
mod generation;
mod identity;
mod objective;
mod preference;
mod quantisation;
mod sample;
mod stages;
mod task;

use std::ops::Deref;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use document::*;
pub use generation::*;
pub use identity::{
    Architecture, ContentHash, Fingerprint, Protocol, Recipe, SampleKey, Series, Stamp, TrainerSettings, digest,
};
pub use objective::{Caveat, Method, Objective, Quantity};
pub use preference::{Divergence, DpoLoss, LossType, PairNats, PairScore, Preference, ReferenceScores};
pub use quantisation::{FourBit, FourBitKind, QuantisedBase};
pub use sample::*;
pub use stages::{Slice, Sliced, Slicing, Stage, reals};
pub use task::{Baseline, Measure, Measures, Outcome, Question, TaskFigures, TaskResult};

/// The name of the training split, which no validation set may take.
pub const TRAIN: &str = "train";

/// The precision of a loss whose weights were multiplied in 16 bits.
pub const BF16: &str = "bf16";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunId(pub i64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CheckpointId(pub i64);

/// Unix time in seconds.
pub fn now() -> f64 {
    chrono::Utc::now().timestamp_micros() as f64 / 1e6
}

/// Reads back a number that JSON may have written as `null` because it was not finite.
fn real<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(f64::NAN))
}

/// A path that survives JSON even when it is not UTF-8.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AnyPath(pub PathBuf);

impl Deref for AnyPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

impl Serialize for AnyPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.to_str() {
            Some(text) => text.serialize(serializer),
            None => self.as_os_str().as_bytes().serialize(serializer),
        }
    }
}

impl<'de> Deserialize<'de> for AnyPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a path")]
        enum Written {
            Text(PathBuf),
            Number(u64),
            Bytes(Vec<u8>),
        }
        Ok(Self(match Written::deserialize(deserializer)? {
            Written::Text(path) => path,
            Written::Number(number) => number.to_string().into(),
            Written::Bytes(bytes) => std::ffi::OsString::from_vec(bytes).into(),
        }))
    }
}

/// The unit of sampling error: a piece, or one window of a document that is scored whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Unit {
    /// Index into the sample's documents.
    pub document: usize,
    #[serde(deserialize_with = "real")]
    pub nats: f64,
    pub tokens: u64,
    pub bytes: u64,
    pub characters: u64,
}

/// One split of one checkpoint, as far as it has been scored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scored {
    pub split: String,
    /// Equal for two results exactly when the same tokens were scored in the same windows.
    pub protocol: Protocol,
    /// Equal for two results exactly when the text was the same, whatever the tokenizer.
    pub text_hash: String,
    pub context: usize,
    pub quantity: Quantity,
    pub precision: String,
    pub sliced: Sliced,
}

/// The figures shown for a split. Margins are 95% half-widths.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    /// How much of the sample has been scored, which is what the four counts are of; 1 when whole.
    pub share: f64,
    pub documents: u64,
    pub tokens: u64,
    pub bytes: u64,
    pub characters: u64,
    #[serde(deserialize_with = "real")]
    pub loss: f64,
    #[serde(deserialize_with = "real")]
    pub perplexity: f64,
    #[serde(deserialize_with = "real")]
    pub bpb: f64,
    #[serde(deserialize_with = "real")]
    pub bpc: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_margin: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub perplexity_margin: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bpb_margin: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bpc_margin: Option<f64>,
    /// For pairs that have a reference. The other figures are then those of the chosen replies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub preference: Option<Preference>,
}

impl Figures {
    /// The loss by which checkpoints are judged and ranked.
    pub fn deciding_loss(&self) -> f64 {
        self.preference.map_or(self.loss, |preference| preference.loss)
    }
}

/// A share as a percentage that is never 0 or 100 unless it is.
pub fn percent_scored(share: f64) -> String {
    match 100.0 * share {
        percent if percent < 0.95 => format!("{:.1}%", percent.max(0.1)),
        percent if percent < 100.0 => format!("{:.0}%", percent.min(99.0)),
        _ => "100%".into(),
    }
}

/// What the trainer itself logged at one step.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Logged {
    pub step: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub train_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_loss: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub val_bpb: Option<f64>,
}

impl Logged {
    /// Takes the figures that it lacks from a later entry for the same step.
    pub fn fill_from(&mut self, later: &Self) {
        self.train_loss = self.train_loss.or(later.train_loss);
        self.val_loss = self.val_loss.or(later.val_loss);
        self.val_bpb = self.val_bpb.or(later.val_bpb);
    }

    /// The validation figure, in whichever unit the trainer logs it.
    pub fn validation(&self) -> Option<f64> {
        self.val_loss.or(self.val_bpb)
    }

    /// What the rows since the previous checkpoint come to: the mean training loss and the latest validation figures.
    pub fn summary<'a>(
        step: u64,
        rows: impl IntoIterator<Item = &'a Self, IntoIter: DoubleEndedIterator + Clone>,
    ) -> Self {
        let rows = rows.into_iter();
        let (sum, count) =
            rows.clone().filter_map(|row| row.train_loss).fold((0.0, 0), |(sum, count), loss| (sum + loss, count + 1));
        let latest = |figure: fn(&Self) -> Option<f64>| rows.clone().rev().find_map(figure);
        Self {
            step,
            train_loss: (count > 0).then(|| sum / f64::from(count)),
            val_loss: latest(|row| row.val_loss),
            val_bpb: latest(|row| row.val_bpb),
        }
    }
}

/// What a checkpoint says about the run that it belongs to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    /// The step at which the trainer means to stop.
    pub last_step: Option<u64>,
    /// The steps between its saves, if it says.
    pub save_steps: Option<u64>,
    /// How the trainer's way of saving hides overfitting, and the setting to change.
    pub hides_overfitting: Option<String>,
    pub own_train: Option<AnyPath>,
    pub own_val: Option<AnyPath>,
    /// Whether the checkpoints are adapters, whose base is scored as step 0.
    pub adapter: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantised_base: Option<QuantisedBase>,
    /// Whether the trainer says that this stage tunes for chat.
    pub chat_tuned: bool,
    pub objective: Objective,
}

/// How the trainer that saved a checkpoint had been started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Unknown,
    /// From scratch, with these settings.
    Fresh(TrainerSettings),
    Resumed,
}

impl Start {
    pub fn settings(self) -> Option<TrainerSettings> {
        if let Self::Fresh(settings) = self { Some(settings) } else { None }
    }
}

/// What a run's losses say about it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Diverged,
    Overfitting,
    ValRising,
    AboveBest,
    #[default]
    Unknown,
    TooEarly,
    GapWidening,
    Plateau,
    Improving,
}

impl State {
    pub const NAMES: [(Self, &str); 9] = [
        (Self::Diverged, "diverged"),
        (Self::Overfitting, "overfitting"),
        (Self::ValRising, "val_rising"),
        (Self::AboveBest, "above_best"),
        (Self::Unknown, "unknown"),
        (Self::TooEarly, "too_early"),
        (Self::GapWidening, "gap_widening"),
        (Self::Plateau, "plateau"),
        (Self::Improving, "improving"),
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize].1
    }

    pub fn alerts(self) -> bool {
        matches!(self, Self::Diverged | Self::Overfitting | Self::ValRising)
    }
}

/// How likely the model finds one document.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TextScore {
    pub unit: Unit,
    /// Its first characters.
    pub excerpt: String,
    /// The means of its least likely tokens' log-probabilities and standard scores, if they were asked for and exist.
    pub min_k: Option<f64>,
    pub min_k_plus: Option<f64>,
}
