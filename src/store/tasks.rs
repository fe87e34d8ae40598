//! The tasks that a run is scored on, and each checkpoint's results, item by item.

use anyhow::{Context, Result};
use rusqlite::params;

use super::Store;
use super::columns::{Columns, Json};
use crate::history::{Computed, TaskKey, TaskScore};
use crate::record::{Outcome, Question, RunId, TaskFigures, TaskResult, now};

impl Store {
    pub(super) fn tasks(&self, run: RunId) -> Result<Vec<TaskKey>> {
        let sql = "SELECT name, recipe FROM tasks WHERE run_id = ? ORDER BY position";
        self.rows(sql, [run], |row| Ok(TaskKey { name: row.get(0)?, recipe: row.get(1)? }))
    }

    pub(super) fn set_tasks(&self, run: RunId, tasks: &[TaskKey]) -> Result<()> {
        self.execute("DELETE FROM tasks WHERE run_id = ?", [run])?;
        for (task, position) in tasks.iter().zip(0..) {
            self.execute("INSERT INTO tasks VALUES (?, ?, ?, ?)", params![run, position, task.name, task.recipe])?;
        }
        Ok(())
    }

    pub(super) fn add_task_result(&self, score: &TaskScore, result: &TaskResult, computed: &Computed) -> Result<()> {
        self.execute(
            "INSERT OR IGNORE INTO task_items VALUES (?, ?)",
            params![result.protocol, Json(&result.questions)],
        )?;
        let figures = &score.figures;
        let values = params![
            score.checkpoint,
            result.name,
            result.key,
            result.protocol,
            figures.n as i64,
            result.shots as i64,
            figures.settings,
            Json(&figures.measures),
            result.baseline.map(Json),
            computed.device,
            computed.precision,
            now()
        ];
        let id = self.insert("INSERT INTO task_results VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)?;
        self.execute("INSERT INTO task_outcomes VALUES (?, ?)", params![id, Json(&result.outcomes)]).map(drop)
    }

    /// Of every task, present or past.
    pub(super) fn task_scores(&self, run: RunId) -> Result<Vec<TaskScore>> {
        let sql = "SELECT checkpoint_id, task, recipe, protocol, n, shots, settings, measures, baseline
                   FROM checkpoints CROSS JOIN task_results ON checkpoint_id = checkpoints.id WHERE run_id = ?";
        self.rows(sql, [run], |row| {
            let mut next = Columns::of(row);
            Ok(TaskScore {
                checkpoint: next.get()?,
                task: TaskKey { name: next.get()?, recipe: next.get()? },
                protocol: next.get()?,
                figures: TaskFigures {
                    n: next.count()? as usize,
                    shots: Some(next.count()? as usize),
                    settings: next.get()?,
                    measures: next.json()?,
                },
                baseline: next.optional_json()?,
            })
        })
    }

    pub fn questions(&self, protocol: &str) -> Result<Vec<Question>> {
        let sql = "SELECT items FROM task_items WHERE protocol = ?";
        self.rows(sql, [protocol], |row| Columns::of(row).json())?.pop().context("a task has no items")
    }

    pub fn outcomes(&self, score: &TaskScore) -> Result<Vec<Outcome>> {
        let sql = "SELECT outcomes FROM task_results JOIN task_outcomes ON result_id = id WHERE checkpoint_id = ? AND recipe = ?";
        let mut rows = self.rows(sql, params![score.checkpoint, score.task.recipe], |row| Columns::of(row).json())?;
        rows.pop().context("a task's result has no outcomes")
    }
}
