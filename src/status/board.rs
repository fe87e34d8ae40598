//! What the daemon has last published of each watched run, for the metrics to show without waiting for anything.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, RwLock};

use super::Run;
use crate::control::Activity;
use crate::history::{CheckpointRecord, CheckpointState, History};
use crate::record::{RunId, now};

/// Each step of a curve is a series of its own.
const MAX_CURVE_STEPS: usize = 200;

/// Its size does not grow with the run's length.
pub struct Entry {
    /// With only the checkpoints that the latest figures, the best and the backlog's age come from.
    pub run: Run,
    pub curve: Vec<CurvePoint>,
    pub activity: Activity,
    /// Changes whenever the entry does.
    pub revision: f64,
}

pub struct CurvePoint {
    pub step: u64,
    /// Among the run's sets.
    pub set: usize,
    pub loss: f64,
    pub bpb: f64,
    pub preference_loss: Option<f64>,
    pub share: f64,
}

impl Entry {
    pub fn new(history: &History, state: &Path, activity: &Activity) -> Self {
        let latest = history.on_curve().rfind(|checkpoint| checkpoint.state == CheckpointState::Evaluated);
        let mut unscored = history.from_step(latest.map_or(0, |latest| latest.step + 1));
        let landmarks = [
            latest,
            history.run.best_step.and_then(|step| history.at_step(step)),
            history.on_curve().rfind(|checkpoint| checkpoint.sheet_key.is_some()),
            unscored.find(|checkpoint| checkpoint.state != CheckpointState::Failed),
        ];
        let mut steps: BTreeSet<_> = landmarks.into_iter().flatten().map(|checkpoint| checkpoint.step).collect();
        steps.extend(history.task_scores().latest().iter().map(|score| history[score.checkpoint].step));
        let run = Run::new(history, state, steps.into_iter().filter_map(|step| history.at_step(step)));
        Self { run, curve: thinned(history), activity: activity.clone(), revision: now() }
    }
}

/// The first, best and latest checkpoints and every 2^k-th, so that the steps kept rarely change.
fn thinned(history: &History) -> Vec<CurvePoint> {
    let curves = history.curves();
    let is_scored = |checkpoint: &&CheckpointRecord| curves.iter().any(|curve| curve.get(checkpoint.id).is_some());
    let count = history.on_curve().len();
    let stride = count.div_ceil(MAX_CURVE_STEPS - 3).next_power_of_two();
    let best = history.run.best_step.and_then(|step| history.at_step(step));
    let landmarks = [history.on_curve().find(is_scored), best, history.on_curve().rfind(is_scored)];
    let regular = (0..count).step_by(stride).map(|position| history.nth(position));
    let kept: BTreeSet<_> = regular.chain(landmarks.into_iter().flatten()).map(|one| (one.step, one.id)).collect();
    let mut points = Vec::new();
    for (step, id) in kept {
        for (set, curve) in curves.iter().enumerate() {
            let figures = curve.get(id).map(|loss| &loss.figures).filter(|figures| figures.loss.is_finite());
            points.extend(figures.map(|figures| CurvePoint {
                step,
                set,
                loss: figures.loss,
                bpb: figures.bpb,
                preference_loss: figures.preference.map(|preference| preference.loss),
                share: figures.share,
            }));
        }
    }
    points.shrink_to_fit();
    points
}

#[derive(Clone, Default)]
pub struct Board(Arc<RwLock<BTreeMap<RunId, Arc<Entry>>>>);

impl Board {
    /// All at one moment, since two runs may be swapping names. None takes a run off.
    pub fn publish(&self, entries: Vec<(RunId, Option<Entry>)>) {
        let mut board = self.0.write().expect("no writer panics");
        for (run, entry) in entries {
            match entry {
                Some(entry) => board.insert(run, Arc::new(entry)),
                None => board.remove(&run),
            };
        }
    }

    pub fn get(&self, run: RunId) -> Option<Arc<Entry>> {
        self.0.read().expect("no writer panics").get(&run).cloned()
    }

    /// In name order.
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        let mut entries: Vec<_> = self.0.read().expect("no writer panics").values().cloned().collect();
        entries.sort_by(|a, b| a.run.summary.name.cmp(&b.run.summary.name));
        entries
    }
}
