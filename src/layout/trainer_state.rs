//! The Trainer's `trainer_state.json`: where a run stands, and its log. It is read a row at a time, since it may be long.

use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};

use super::MAX_STEP;
use super::objective::Keys;
use super::python_json::Strict;
use crate::fault::fault;
use crate::files;
use crate::record::{Logged, Objective};

const VAL_KEY: &str = "eval_loss";

/// What trainers call the parts of a loss that they log beside it, as in `eval_aux_loss`.
const LOSS_PARTS: [&str; 14] = [
    "aux",
    "auxiliary",
    "z",
    "router",
    "balance",
    "balancing",
    "moe",
    "mtp",
    "nll",
    "sft",
    "kl",
    "policy",
    "ratio",
    "distillation",
];

type Row = Map<String, Value>;

pub struct TrainerState {
    pub step: Option<u64>,
    pub last_step: Option<u64>,
    pub save_steps: Option<u64>,
    pub best_step: Option<u64>,
    pub logged: Vec<Logged>,
    /// As far as the log shows it.
    pub objective: Objective,
}

pub fn read_trainer_state(path: &Path) -> Result<TrainerState> {
    #[derive(Deserialize)]
    struct Written {
        global_step: Option<u64>,
        max_steps: Option<i64>,
        /// It may be a share of the run.
        save_steps: Option<f64>,
        best_model_checkpoint: Option<PathBuf>,
        #[serde(default)]
        log_history: LogHistory,
    }
    let strict = Strict::new(BufReader::new(files::decoded(files::open(path)?)));
    let written: Written = serde_json::from_reader(BufReader::new(strict))
        .map_err(|error| fault!(Incomplete, "{} is cut short or is not a Trainer state: {error}", path.display()))?;
    let LogHistory { logged, keys, .. } = written.log_history;
    Ok(TrainerState {
        step: written.global_step,
        last_step: written.max_steps.filter(|&steps| steps > 0).map(|steps| steps as u64),
        save_steps: written.save_steps.filter(|&steps| steps >= 1.0).map(|steps| steps as u64),
        best_step: written.best_model_checkpoint.and_then(|path| super::labelled_step(&files::name(&path))),
        objective: keys.objective(&logged),
        logged,
    })
}

#[derive(Default)]
struct LogHistory {
    logged: Vec<Logged>,
    keys: Keys,
    /// `eval_loss` if there is one. With several validation sets the keys are `eval_NAME_loss`, and the first set decides.
    val_key: Option<String>,
}

impl LogHistory {
    fn take(&mut self, row: &Row) {
        for key in row.keys() {
            self.keys.note(key);
        }
        if row.contains_key(VAL_KEY) && self.val_key.as_deref() != Some(VAL_KEY) {
            self.val_key = Some(VAL_KEY.into());
            self.logged.retain_mut(|earlier| {
                earlier.val_loss = None;
                earlier.train_loss.is_some()
            });
        } else if self.val_key.is_none() {
            self.val_key = set_evaluated_in(row).map(|set| format!("{set}_loss"));
        }
        let number = |key: &str| row.get(key).and_then(|value| value.as_f64().or_else(|| value.as_str()?.parse().ok()));
        let (train_loss, val_loss) = (number("loss"), self.val_key.as_deref().and_then(number));
        let step = row.get("step").and_then(Value::as_u64).filter(|&step| step <= MAX_STEP);
        if let Some(step) = step.filter(|_| train_loss.or(val_loss).is_some()) {
            self.logged.push(Logged { step, train_loss, val_loss, val_bpb: None });
        }
    }
}

/// The `eval_NAME` of the first set whose loss is in this row. The Trainer times each set, which gives its very name.
fn set_evaluated_in(row: &Row) -> Option<&str> {
    let before = |ending: &str| -> Vec<&str> {
        row.keys().filter(|key| key.starts_with("eval_")).filter_map(|key| key.strip_suffix(ending)).collect()
    };
    let (with_loss, timed) = (before("_loss"), before("_runtime"));
    if !timed.is_empty() {
        return with_loss.into_iter().find(|set| timed.contains(set));
    }
    let is_a_part = |set: &str| {
        let extends = |other: &&str| set.strip_prefix(*other).is_some_and(|rest| rest.starts_with('_'));
        with_loss.iter().any(extends) || set.rsplit(['_', '/']).next().is_some_and(|last| LOSS_PARTS.contains(&last))
    };
    with_loss.iter().copied().find(|set| !is_a_part(set))
}

impl<'de> Deserialize<'de> for LogHistory {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for LogHistory {
    type Value = Self;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a list of logged figures")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut rows: A) -> Result<Self, A::Error> {
        while let Some(row) = rows.next_element()? {
            self.take(&row);
        }
        Ok(self)
    }
}
