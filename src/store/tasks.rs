//! The tasks that a run is scored on, and each checkpoint's results, item by item.

use anyhow::{Context, Result};
use rusqlite::params;

use super::Store;
use super::columns::{Columns, Json};
use crate::job::{Setup, TaskOrder};
use crate::record::{Baseline, Outcome, Question, TaskFigures, TaskResult, now};
use crate::stats;

/// A result of one of the run's present tasks.
#[derive(Clone, Debug)]
pub struct TaskRow {
    pub id: i64,
    pub checkpoint: i64,
    pub name: String,
    pub protocol: String,
    pub figures: TaskFigures,
    pub baseline: Option<Baseline>,
}

impl Store {
    pub fn set_tasks(&self, run: i64, orders: &[TaskOrder]) -> Result<()> {
        let stored: Vec<String> =
            self.rows("SELECT recipe FROM tasks WHERE run_id = ? ORDER BY position", [run], |row| row.get(0))?;
        if stored.iter().ne(orders.iter().map(|order| &order.key)) {
            self.execute("DELETE FROM tasks WHERE run_id = ?", [run])?;
            for (order, position) in orders.iter().zip(0..) {
                self.execute("INSERT INTO tasks VALUES (?, ?, ?, ?)", params![run, position, order.name, order.key])?;
            }
        }
        Ok(())
    }

    pub fn add_task_result(&self, checkpoint: i64, result: &TaskResult, setup: &Setup) -> Result<()> {
        self.execute(
            "INSERT OR IGNORE INTO task_items VALUES (?, ?)",
            params![result.protocol, Json(&result.questions)],
        )?;
        let figures = stats::tasks::figures(result);
        let values = params![
            checkpoint,
            result.name,
            result.key,
            result.protocol,
            figures.n as i64,
            result.shots as i64,
            figures.settings,
            Json(figures.measures),
            result.baseline.map(Json),
            setup.device_name(),
            setup.precision,
            now()
        ];
        let id = self.insert("INSERT INTO task_results VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)?;
        self.execute("INSERT INTO task_outcomes VALUES (?, ?)", params![id, Json(&result.outcomes)]).map(drop)
    }

    /// Of the checkpoints on the curve, in order of step and then of task.
    pub fn task_results(&self, run: i64) -> Result<Vec<TaskRow>> {
        let sql = "SELECT task_results.id, checkpoint_id, task, protocol, n, shots, settings, measures, baseline
                   FROM tasks CROSS JOIN checkpoints ON checkpoints.run_id = ?1 AND NOT superseded
                   CROSS JOIN task_results ON checkpoint_id = checkpoints.id AND task_results.recipe = tasks.recipe
                   WHERE tasks.run_id = ?1 ORDER BY step, position";
        self.rows(sql, [run], |row| {
            let mut next = Columns::of(row);
            Ok(TaskRow {
                id: next.get()?,
                checkpoint: next.get()?,
                name: next.get()?,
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

    pub fn outcomes(&self, result: i64) -> Result<Vec<Outcome>> {
        let sql = "SELECT outcomes FROM task_outcomes WHERE result_id = ?";
        self.rows(sql, [result], |row| Columns::of(row).json())?.pop().context("a task's result has no outcomes")
    }
}
