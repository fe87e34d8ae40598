//! A run's task results. Only those on the same items as the latest are shown.

use super::{Change, History};
use crate::job::Setup;
use crate::record::{Baseline, CheckpointId, TaskFigures, TaskResult};
use crate::stats;

/// A task that a run is scored on.
#[derive(Clone, Debug, PartialEq)]
pub struct TaskKey {
    pub name: String,
    pub recipe: String,
}

/// One task on one checkpoint, without its items.
#[derive(Clone, Debug, PartialEq)]
pub struct TaskScore {
    pub checkpoint: CheckpointId,
    pub task: TaskKey,
    pub protocol: String,
    pub figures: TaskFigures,
    pub baseline: Option<Baseline>,
}

/// The results of the run's present tasks.
pub struct TaskScores<'a> {
    history: &'a History,
    /// For each task that has a result, that of the highest step.
    latest: Vec<&'a TaskScore>,
}

impl<'a> TaskScores<'a> {
    pub fn latest(&self) -> &[&'a TaskScore] {
        &self.latest
    }

    /// Those that can be compared with the latest, in the order of the tasks.
    pub fn of(&self, checkpoint: CheckpointId) -> Vec<&'a TaskScore> {
        self.pairs(checkpoint).filter(|(score, latest)| score.protocol == latest.protocol).map(|pair| pair.0).collect()
    }

    /// How many results are on other items, as when a task's data was edited.
    pub fn left_off(&self) -> usize {
        let tested = self.history.task_scores.keys().filter(|&&id| !self.history[id].superseded);
        tested.flat_map(|&id| self.pairs(id)).filter(|(score, latest)| score.protocol != latest.protocol).count()
    }

    fn pairs(&self, checkpoint: CheckpointId) -> impl Iterator<Item = (&'a TaskScore, &'a TaskScore)> {
        let history = self.history;
        self.latest
            .iter()
            .filter_map(move |&latest| Some((history.task_score(checkpoint, &latest.task.recipe)?, latest)))
    }
}

impl History {
    pub fn task_score(&self, checkpoint: CheckpointId, recipe: &str) -> Option<&TaskScore> {
        self.task_scores.get(&checkpoint)?.iter().find(|score| score.task.recipe == recipe)
    }

    pub fn task_scores(&self) -> TaskScores<'_> {
        let latest = |task: &TaskKey| self.order.iter().rev().find_map(|&(_, id)| self.task_score(id, &task.recipe));
        TaskScores { history: self, latest: self.tasks.iter().filter_map(latest).collect() }
    }

    pub fn set_tasks(&mut self, tasks: Vec<TaskKey>) {
        if tasks != self.tasks {
            self.changes.push(Change::Tasks(tasks.clone()));
            self.tasks = tasks;
            self.touch_all();
        }
    }

    pub fn add_task_result(&mut self, checkpoint: CheckpointId, result: TaskResult, setup: &Setup) -> TaskScore {
        let score = TaskScore {
            checkpoint,
            task: TaskKey { name: result.name.clone(), recipe: result.key.clone() },
            protocol: result.protocol.clone(),
            figures: stats::tasks::figures(&result),
            baseline: result.baseline,
        };
        if self.task_score(checkpoint, &result.key).is_none() {
            self.task_scores.entry(checkpoint).or_default().push(score.clone());
            self.changes.push(Change::TaskResult { score: score.clone(), result, computed: setup.into() });
            self.touched.insert(checkpoint);
        }
        score
    }
}
