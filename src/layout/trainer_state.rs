//! The Trainer's `trainer_state.json`: where a run stands, and its log.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::MAX_STEP;
use crate::fault::fault;
use crate::files;
use crate::record::Logged;

pub struct TrainerState {
    pub step: Option<u64>,
    pub last_step: Option<u64>,
    pub save_steps: Option<u64>,
    pub best_step: Option<u64>,
    pub logged: Vec<Logged>,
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
        log_history: Vec<Map<String, Value>>,
    }
    let written: Written = files::parse_json(&files::read_text(path)?)
        .map_err(|error| fault!(Incomplete, "{} is cut short or is not a Trainer state: {error}", path.display()))?;
    let rows = &written.log_history;
    // With several validation sets the keys are `eval_NAME_loss`, and the first set decides.
    let mut keys = rows.iter().flat_map(Map::keys).filter(|key| key.starts_with("eval_") && key.ends_with("_loss"));
    let val_key = keys.clone().find(|key| *key == "eval_loss").or_else(|| keys.next());
    let number = |value: &Value| value.as_f64().or_else(|| value.as_str()?.parse().ok());
    let logged = rows.iter().filter_map(|row| {
        let train_loss = row.get("loss").and_then(number);
        let val_loss = val_key.and_then(|key| number(row.get(key)?));
        let step = row.get("step")?.as_u64().filter(|&step| step <= MAX_STEP)?;
        train_loss.or(val_loss).map(|_| Logged { step, train_loss, val_loss, val_bpb: None })
    });
    Ok(TrainerState {
        step: written.global_step,
        last_step: written.max_steps.filter(|&steps| steps > 0).map(|steps| steps as u64),
        save_steps: written.save_steps.filter(|&steps| steps >= 1.0).map(|steps| steps as u64),
        best_step: written.best_model_checkpoint.and_then(|path| super::labelled_step(&files::name(&path))),
        logged: logged.collect(),
    })
}
