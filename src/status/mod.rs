//! The one view of a run that the metrics, the page and the commands all show.

mod board;
pub mod compare;
mod cross_check;
mod curves;
mod judging;
mod scores;
pub mod sheet;

use anyhow::{Context, Result};
use rayon::prelude::*;
use serde::{Serialize, Serializer};

pub use board::{Activity, Board, Entry, Histogram};
pub use cross_check::cross_check;
pub use curves::{Curve, Curves};
pub use judging::{PairedErrors, judge};
pub use scores::{Scores, with_core};

use crate::fault::{Cause, fault};
use crate::files;
use crate::record::{Figures, Logged, SheetHealth, State, TaskFigures};
use crate::stats;
use crate::store::{CheckpointRow, Progress, RunRow, Store};

/// Values by name, in order; a JSON object.
#[derive(Clone, Debug)]
pub struct Named<T>(pub Vec<(String, T)>);

impl<T> Named<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, name: &str) -> Option<&T> {
        self.0.iter().find(|(known, _)| known == name).map(|(_, value)| value)
    }
}

impl<T: Serialize> Serialize for Named<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Run {
    #[serde(flatten)]
    pub summary: Summary,
    /// The validation sets, of which the first decides, then the training set.
    pub sets: Vec<Set>,
    /// In step order.
    pub checkpoints: Vec<Checkpoint>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    #[serde(skip)]
    pub id: i64,
    pub name: String,
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    pub verdict: State,
    pub reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_step: Option<u64>,
    /// The kept copy of the best checkpoint, else the trainer's own while it is there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_path: Option<String>,
    /// Where the present alert began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alert_step: Option<u64>,
    pub finished: bool,
    pub backlog: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_checkpoint_step: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_checkpoint_at: Option<f64>,
    pub watched_since: f64,
    /// The silence between saves that counts as a stall.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stall_seconds: Option<f64>,
    /// Whether the newest checkpoint is refused for a reason that no retry will mend.
    pub unsupported: bool,
    /// What is wrong with a checkpoint whose step is not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Set {
    pub name: String,
    pub path: String,
    /// Bits per byte can be compared between two sets whose `text_hash` is the same; losses, only if `protocol` is too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub text_hash: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub protocol: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub documents_in_training: Option<u64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Checkpoint {
    pub id: i64,
    pub step: u64,
    pub state: Progress,
    pub saved_at: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verdict: Option<State>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub precision: Option<String>,
    pub splits: Named<Figures>,
    /// What the trainer itself logged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trainer: Option<Logged>,
    /// Present once the prompt sheet has run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sheet: Option<SheetHealth>,
    #[serde(skip_serializing_if = "Named::is_empty")]
    pub tasks: Named<TaskFigures>,
}

impl Run {
    pub fn load(store: &Store, run: &RunRow) -> Result<Self> {
        Self::new(store, run, &store.checkpoints(run.id)?, &Curves::load(store, run.id)?)
    }

    /// The runs with these names or folders; with none given, all. Each is read in a transaction of its own, so the
    /// caller must hold none.
    pub fn load_all(store: &Store, wanted: &[String]) -> Result<Vec<Self>> {
        let named = wanted.iter().map(|name| find_run(store, Some(name)));
        let rows = if wanted.is_empty() { store.runs()? } else { named.collect::<Result<_>>()? };
        let state = files::parent(&store.path);
        let load = |rows: &[RunRow]| {
            let store = Store::read(state)?.context("the database is gone")?;
            rows.iter()
                .map(|row| store.transaction(|| Self::load(&store, &store.run(row.id)?)))
                .collect::<Result<Vec<_>>>()
        };
        let parts = rows.par_chunks(rows.len().div_ceil(rayon::current_num_threads()).max(1)).map(load);
        Ok(parts.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }

    pub fn new(store: &Store, run: &RunRow, all: &[CheckpointRow], curves: &Curves) -> Result<Self> {
        let rows: Vec<_> = all.iter().filter(|row| !row.superseded).collect();
        let (conditions, checkpoints) =
            (&run.conditions, rows.iter().map(|row| Checkpoint::new(row, curves)).collect::<Vec<_>>());
        let mut notes = conditions.waiting.iter().map(|why| format!("Waiting: {why}.")).collect::<Vec<_>>();
        notes.extend(
            [
                conditions.pace_note.as_ref().filter(|_| rows.iter().any(|row| row.state == Progress::Pending)),
                conditions.keep_note.as_ref(),
            ]
            .into_iter()
            .flatten()
            .chain(&conditions.data_notes)
            .chain(&conditions.notes)
            .cloned(),
        );
        if conditions.counted {
            notes.push("These checkpoints record no step, so each save counts as one.".into());
        }
        if rows.len() < all.len() {
            notes.push(format!(
                "Checkpoints replaced by a resume or a new run, whose results are kept off the curve: {}.",
                all.len() - rows.len()
            ));
        }

        notes.extend(curves.tasks.note());

        let mut sets = Vec::new();
        for (index, curve) in curves.sets.iter().enumerate() {
            let (name, protocol) =
                (&curve.split.name, curve.protocol.as_deref().map(|protocol| store.protocol(protocol)).transpose()?);
            let in_training = store.sample_row(run.id, &curve.split.sample_key)?.and_then(|sample| sample.in_training);
            let latest = checkpoints
                .iter()
                .rev()
                .find_map(|checkpoint| Some((checkpoint.splits.get(name)?, checkpoint.trainer)));
            if let Some((protocol, (figures, trainer))) = protocol.as_ref().zip(latest) {
                notes.extend(overlap_note(name, in_training, figures.documents));
                notes.extend(
                    trainer
                        .filter(|_| index == 0)
                        .and_then(|trainer| cross_check(name, figures, &trainer, protocol.chance_loss)),
                );
            }
            if !curve.left_off.is_empty() {
                notes.push(format!("{} results on {name} used another tokenizer, template or context than the latest, and are kept off the curve.", curve.left_off.len()));
            }
            sets.push(Set {
                name: name.clone(),
                path: curve.split.path.display().to_string(),
                context: protocol.as_ref().map(|protocol| protocol.context),
                text_hash: protocol.map(|protocol| protocol.text_hash),
                protocol: curve.protocol.clone(),
                documents_in_training: in_training,
            });
        }

        let last_saved = rows.iter().max_by(|a, b| a.saved_at.total_cmp(&b.saved_at));
        let best = rows.iter().find(|row| Some(row.step) == run.best_step);
        let kept =
            conditions.kept.as_ref().filter(|(_, id)| best.is_some_and(|best| best.id == *id)).map(|(path, _)| path);
        // A file that is overwritten in place holds only the last checkpoint that was saved to it.
        let original = best
            .filter(|best| rows.iter().all(|row| row.step <= best.step || row.path != best.path))
            .map(|best| &best.path);
        let refused = rows.last().and_then(|row| row.fault.as_ref()).into_iter().chain(&conditions.problem);
        let summary = Summary {
            id: run.id,
            name: run.name.clone(),
            path: run.path.display().to_string(),
            group: conditions.group.clone(),
            verdict: run.verdict,
            reason: run.reason.clone(),
            best_step: run.best_step,
            best_path: kept
                .into_iter()
                .chain(original)
                .find(|path| path.exists())
                .map(|path| path.display().to_string()),
            alert_step: rows
                .iter()
                .rev()
                .filter(|row| row.verdict.is_some())
                .take_while(|row| row.verdict.is_some_and(State::alerts))
                .last()
                .map(|row| row.step),
            finished: rows.last().zip(run.facts.last_step).is_some_and(|(row, last)| row.step >= last)
                || conditions.final_saved_at.is_some_and(|at| last_saved.is_none_or(|row| row.saved_at <= at)),
            backlog: rows.iter().filter(|row| row.state == Progress::Pending).count(),
            last_checkpoint_step: last_saved.map(|row| row.step),
            last_checkpoint_at: last_saved.map(|row| row.saved_at),
            watched_since: run.watched_since,
            stall_seconds: conditions
                .stall_seconds
                .map(|seconds| seconds as f64)
                .or(median_gap(&rows).filter(|_| run.facts.hides_overfitting.is_none()).map(|gap| 3.0 * gap)),
            unsupported: refused.into_iter().any(|fault| matches!(fault.cause, Cause::Unsupported | Cause::Usage)),
            error: conditions.problem.as_ref().map(|fault| fault.to_string()),
            notes,
        };
        Ok(Self { summary, sets, checkpoints })
    }

    pub fn checkpoint(&self, step: Option<u64>) -> Option<&Checkpoint> {
        self.checkpoints.iter().find(|checkpoint| Some(checkpoint.step) == step)
    }

    /// The highest step that has been scored.
    pub fn latest(&self) -> Option<&Checkpoint> {
        self.checkpoints.iter().rfind(|checkpoint| checkpoint.state == Progress::Evaluated)
    }

    /// Each task's figures at the highest step that has them.
    pub fn latest_tasks(&self) -> Vec<(&str, u64, &TaskFigures)> {
        let mut latest = Vec::<(&str, _, _)>::new();
        for checkpoint in &self.checkpoints {
            for (name, figures) in &checkpoint.tasks.0 {
                match latest.iter_mut().find(|(known, ..)| known == name) {
                    Some(entry) => *entry = (name, checkpoint.step, figures),
                    None => latest.push((name, checkpoint.step, figures)),
                }
            }
        }
        latest
    }

    /// The loss that decides the verdict: ours, else the trainer's.
    pub fn deciding_loss(&self, checkpoint: &Checkpoint) -> Option<f64> {
        match self.sets.first().filter(|set| set.name != crate::record::TRAIN) {
            Some(set) => checkpoint.splits.get(&set.name).map(|figures| figures.loss),
            None => checkpoint.trainer?.val_loss,
        }
    }
}

impl Checkpoint {
    fn new(row: &CheckpointRow, curves: &Curves) -> Self {
        let losses = || curves.sets.iter().filter_map(|curve| Some((&curve.split.name, curve.losses.get(&row.id)?)));
        let first = losses().next().map(|(_, loss)| loss);
        Self {
            id: row.id,
            step: row.step,
            state: row.state,
            saved_at: row.saved_at,
            verdict: row.verdict,
            error: row.fault.as_ref().map(|fault| fault.to_string()),
            device: first.map(|loss| loss.device.clone()),
            precision: first.map(|loss| loss.precision.clone()),
            splits: Named(losses().map(|(name, loss)| (name.clone(), loss.figures.clone())).collect()),
            trainer: Some(row.trainer)
                .filter(|logged| logged.train_loss.or(logged.val_loss).or(logged.val_bpb).is_some()),
            sheet: row.sheet_key.as_ref().map(|_| row.sheet),
            tasks: curves.tasks.figures(row.id),
        }
    }
}

/// The usual time between saves, once there have been three.
pub fn median_gap(rows: &[&CheckpointRow]) -> Option<f64> {
    let mut times: Vec<_> = rows.iter().map(|row| row.saved_at).collect();
    times.sort_by(f64::total_cmp);
    stats::median(times.windows(2).map(|pair| pair[1] - pair[0]).collect()).filter(|_| times.len() >= 3)
}

pub fn overlap_note(set: &str, in_training: Option<u64>, documents: u64) -> Option<String> {
    let count = in_training.filter(|&count| count > 0)?;
    Some(format!(
        "{count} of the {documents} documents of {set} are also in the training data, where they hide overfitting."
    ))
}

/// The run with this name or folder; with neither given, the only one.
pub fn find_run(store: &Store, wanted: Option<&str>) -> Result<RunRow> {
    let mut runs = store.runs()?;
    let names = runs.iter().map(|run| run.name.as_str()).collect::<Vec<_>>().join(", ");
    let Some(wanted) = wanted else {
        return runs
            .pop()
            .filter(|_| runs.is_empty())
            .ok_or_else(|| fault!(Usage, "say which run", advice = "{} has: {names}", store.path.display()));
    };
    let path = files::canonical(&std::path::absolute(wanted).unwrap_or_default());
    let found =
        runs.iter().position(|run| run.name == wanted).or_else(|| runs.iter().position(|run| run.path.0 == path));
    found.map(|index| runs.swap_remove(index)).ok_or_else(|| {
        fault!(Other, "there is no run named {wanted}", advice = "{} has: {names}", store.path.display())
    })
}
