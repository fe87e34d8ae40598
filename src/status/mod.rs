//! The one view of a run that the metrics, the page and the commands all show.

mod board;
pub mod compare;
mod cross_check;
mod kept;
mod loading;
mod notes;
mod overlap;
pub mod sheet;

use std::path::Path;

use serde::{Serialize, Serializer};

pub use board::{Board, CurvePoint, Entry};
pub use cross_check::cross_check;
pub use kept::{Kept, path_of_step};
pub use loading::{find_run, run_at};
pub use overlap::overlap_note;

use crate::fault::Cause;
use crate::history::{CheckpointRecord, CheckpointState, Curve, History, TaskScores, Underway};
use crate::record::{Baseline, CheckpointId, Figures, Logged, Protocol, RunId, SheetHealth, State, TaskFigures};
use crate::stats;

/// A trainer that does not say when it will stop is taken to have finished this many seconds into a stall.
const LONGEST_STALL: f64 = 1800.0;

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
    pub id: RunId,
    pub name: String,
    pub path: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// `cross_entropy`, `dpo` or `other`, which is what the trainer's own losses are of.
    pub objective: &'static str,
    pub verdict: State,
    pub reason: String,
    /// Whether the verdict is that of the trainer's own validation losses, since ours lag or are missing.
    pub by_trainer_log: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_step: Option<u64>,
    /// The kept copy of the best checkpoint, else the trainer's own while it is there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best_path: Option<String>,
    pub kept: Vec<Kept>,
    /// Where the present alert began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alert_step: Option<u64>,
    pub finished: bool,
    /// When it will be taken to have finished, if it saves nothing more.
    #[serde(skip)]
    presumed_over_at: Option<f64>,
    /// Whether a daemon is watching it now.
    pub watched: bool,
    /// Whether another experiment has taken its folder.
    pub displaced: bool,
    /// What has stopped answering, if it is waiting for that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stuck: Option<String>,
    pub backlog: usize,
    /// How many checkpoints have a loss on only part of the sample.
    pub part_scored: usize,
    pub underway: Vec<Underway>,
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
    pub protocol: Option<Protocol>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub documents_in_training: Option<u64>,
    /// The share of the training data that was searched for them, unless all of it was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub training_searched: Option<f64>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Checkpoint {
    pub id: CheckpointId,
    pub step: u64,
    pub state: CheckpointState,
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

impl Summary {
    pub fn is_finished_at(&self, now: f64) -> bool {
        self.finished || self.presumed_over_at.is_some_and(|over| now >= over)
    }

    pub fn as_of(mut self, now: f64) -> Self {
        if !self.finished && self.is_finished_at(now) {
            self.finished = true;
            self.notes.push("Its trainer does not record its end, and has saved nothing for so long that it is taken to have finished.".into());
        }
        self
    }

    fn new(history: &History, state: &Path) -> Self {
        let (run, conditions) = (&history.run, &history.run.conditions);
        let judged = history.on_curve().rev().filter_map(|checkpoint| Some((checkpoint.step, checkpoint.verdict?)));
        let last_saved = history.on_curve().next_back();
        let (gap, first_curve) = (history.usual_gap(), history.sets().first().map(|set| history.curve(set)));
        let learnt_stall = gap.filter(|_| run.facts.hides_overfitting.is_none()).map(|gap| 3.0 * gap);
        let stall_seconds = conditions.stall_seconds.map(|seconds| seconds as f64).or(learnt_stall);
        let stall_ends = last_saved.zip(stall_seconds).map(|(last, stall)| last.saved_at + stall + LONGEST_STALL);
        let mut faults = last_saved.and_then(|last| last.fault.as_ref()).into_iter().chain(&conditions.problem);
        Self {
            id: run.id,
            name: run.name.clone(),
            path: run.folder.display().to_string(),
            group: conditions.group.clone(),
            objective: run.facts.objective.label(),
            verdict: run.verdict,
            reason: run.reason.clone(),
            by_trainer_log: conditions.log_stands_in
                || history.deciding_curve().is_none() && run.verdict != State::Unknown,
            best_step: run.best_step,
            best_path: run
                .best_step
                .and_then(|step| path_of_step(history, state, step))
                .map(|path| path.display().to_string()),
            kept: kept::copies(history, state),
            alert_step: judged.take_while(|(_, verdict)| verdict.alerts()).last().map(|(step, _)| step),
            finished: history.is_finished(),
            presumed_over_at: stall_ends.filter(|_| run.facts.last_step.is_none()),
            watched: run.watched,
            displaced: run.displaced,
            stuck: conditions.stuck.clone().filter(|_| run.watched),
            backlog: history.all().filter(|one| one.state == CheckpointState::Pending && !one.superseded).count(),
            part_scored: first_curve.iter().flat_map(Curve::parts).filter(|&id| !history[id].superseded).count(),
            underway: if run.watched { conditions.underway.clone() } else { Vec::new() },
            last_checkpoint_step: last_saved.map(|last| last.step),
            last_checkpoint_at: last_saved.map(|last| last.saved_at),
            watched_since: run.watched_since,
            stall_seconds,
            unsupported: faults.any(|fault| matches!(fault.cause, Cause::Unsupported | Cause::Usage)),
            error: conditions.problem.as_ref().map(|fault| fault.to_string()),
            notes: Vec::new(),
        }
    }
}

impl Run {
    pub fn whole(history: &History, state: &Path) -> Self {
        Self::new(history, state, history.on_curve())
    }

    /// With these of its checkpoints, which must be in step order. It reads no disk.
    pub fn new<'a>(history: &History, state: &Path, shown: impl Iterator<Item = &'a CheckpointRecord>) -> Self {
        let (curves, tasks) = (history.curves(), history.task_scores());
        let mut summary = Summary::new(history, state);
        summary.notes = notes::about(history, &summary, &curves, &tasks);
        Self {
            summary,
            sets: curves.iter().map(|curve| Set::new(history, curve)).collect(),
            checkpoints: shown.map(|checkpoint| Checkpoint::new(history, checkpoint, &curves, &tasks)).collect(),
        }
    }

    pub fn checkpoint(&self, step: Option<u64>) -> Option<&Checkpoint> {
        self.checkpoints.iter().find(|checkpoint| Some(checkpoint.step) == step)
    }

    /// The highest step that has been scored.
    pub fn latest(&self) -> Option<&Checkpoint> {
        self.checkpoints.iter().rfind(|checkpoint| checkpoint.state == CheckpointState::Evaluated)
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
            Some(set) => checkpoint.splits.get(&set.name).map(Figures::deciding_loss),
            None => checkpoint.trainer?.val_loss,
        }
    }
}

impl Set {
    fn new(history: &History, curve: &Curve) -> Self {
        let about = curve.protocol.and_then(|protocol| history.protocol(protocol));
        let overlap = history.samples().get(&curve.set.sample_key).and_then(|sample| sample.in_training);
        Self {
            name: curve.set.key.name.clone(),
            path: curve.set.path.display().to_string(),
            text_hash: about.map(|about| about.text_hash.clone()),
            protocol: curve.protocol,
            context: about.map(|about| about.context),
            documents_in_training: overlap.and_then(|overlap| overlap.count()),
            training_searched: overlap.and_then(|overlap| overlap.searched),
        }
    }
}

impl Checkpoint {
    fn new(history: &History, record: &CheckpointRecord, curves: &[Curve], tasks: &TaskScores) -> Self {
        let losses = || curves.iter().filter_map(|curve| Some((&curve.set.key.name, curve.get(record.id)?)));
        let first = losses().next().map(|(_, loss)| loss);
        let scores = tasks.of(record.id).into_iter();
        Self {
            id: record.id,
            step: record.step,
            state: record.state,
            saved_at: record.saved_at,
            verdict: record.verdict,
            error: record.fault.as_ref().map(|fault| fault.to_string()),
            device: first.map(|loss| loss.device.clone()),
            precision: first.map(|loss| loss.precision.clone()),
            splits: Named(losses().map(|(name, loss)| (name.clone(), loss.figures.clone())).collect()),
            trainer: Some(record.trainer).filter(|logged| logged.train_loss.or(logged.validation()).is_some()),
            sheet: sheet::health(history, record),
            tasks: with_core(
                scores.map(|score| (score.task.name.clone(), score.baseline, score.figures.clone())).collect(),
            ),
        }
    }
}

/// The tasks' figures, and CORE's if its tasks are among them.
pub fn with_core(tasks: Vec<(String, Option<Baseline>, TaskFigures)>) -> Named<TaskFigures> {
    let core = stats::tasks::core(tasks.iter().map(|(_, baseline, figures)| (*baseline, figures)));
    Named(tasks.into_iter().map(|(name, _, figures)| (name, figures)).chain(core).collect())
}
