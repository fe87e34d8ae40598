//! A run's task results. Only those on the same items as the latest are shown.

use std::collections::{HashMap, HashSet};

use anyhow::Result;

use super::Named;
use crate::record::{Baseline, TaskFigures};
use crate::stats;
use crate::store::{Store, TaskRow};

#[derive(Default)]
pub struct Scores {
    /// By checkpoint id, in the order of the tasks.
    rows: HashMap<i64, Vec<TaskRow>>,
    /// By checkpoint and task: results on other items, as when a task's data was edited.
    left_off: HashSet<(i64, String)>,
}

impl Scores {
    pub fn load(store: &Store, run: i64) -> Result<Self> {
        let (all, mut scores) = (store.task_results(run)?, Self::default());
        let latest: HashMap<_, _> = all.iter().map(|row| (row.name.clone(), row.protocol.clone())).collect();
        for row in all {
            if latest[&row.name] == row.protocol {
                scores.rows.entry(row.checkpoint).or_default().push(row);
            } else {
                scores.left_off.insert((row.checkpoint, row.name));
            }
        }
        Ok(scores)
    }

    pub fn of(&self, checkpoint: i64) -> &[TaskRow] {
        self.rows.get(&checkpoint).map_or(&[], Vec::as_slice)
    }

    /// Whether the task has been run on the checkpoint, on any items.
    pub fn has(&self, checkpoint: i64, task: &str) -> bool {
        self.of(checkpoint).iter().any(|row| row.name == task) || self.left_off.contains(&(checkpoint, task.to_owned()))
    }

    pub fn figures(&self, checkpoint: i64) -> Named<TaskFigures> {
        with_core(self.of(checkpoint).iter().map(|row| (row.name.clone(), row.baseline, row.figures.clone())).collect())
    }

    pub fn note(&self) -> Option<String> {
        let count = Some(self.left_off.len()).filter(|&count| count > 0)?;
        Some(format!("{count} task results are on other items than the latest, and are not shown."))
    }
}

/// The tasks' figures, and CORE's if its tasks are among them.
pub fn with_core(tasks: Vec<(String, Option<Baseline>, TaskFigures)>) -> Named<TaskFigures> {
    let core = stats::tasks::core(tasks.iter().map(|(_, baseline, figures)| (*baseline, figures)));
    Named(tasks.into_iter().map(|(name, _, figures)| (name, figures)).chain(core).collect())
}
