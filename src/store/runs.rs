//! Runs, and the splits that each is scored on.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::Store;
use super::columns::{Columns, Json, Named};
use crate::config::Split;
use crate::fault::Fault;
use crate::record::{AnyPath, Facts, State, now};

#[derive(Clone, Debug)]
pub struct RunRow {
    pub id: i64,
    pub name: String,
    pub path: AnyPath,
    pub watched_since: f64,
    pub verdict: State,
    pub reason: String,
    pub best_step: Option<u64>,
    pub facts: Facts,
    pub conditions: Conditions,
}

/// What the daemon last knew of a run, besides its results.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Conditions {
    pub group: Option<String>,
    pub stall_seconds: Option<u64>,
    /// When the trainer saved its final model.
    pub final_saved_at: Option<f64>,
    /// Why the daemon is waiting, one entry a cause.
    pub waiting: Vec<String>,
    /// What is wrong with a checkpoint whose step is not known.
    pub problem: Option<Fault>,
    /// What the latest worker had to say.
    pub notes: Vec<String>,
    /// What the daemon has to say: about the pace, about edited data, about the disk.
    pub pace_note: Option<String>,
    pub data_notes: Vec<String>,
    pub keep_note: Option<String>,
    /// Whether the checkpoints record no steps, and are counted instead.
    pub counted: bool,
    /// The kept copy of the best checkpoint, and that checkpoint's id.
    pub kept: Option<(AnyPath, i64)>,
    /// The verdict and checkpoint for which `on_verdict` last fired, while the run is still in one of its states.
    pub acted_on: Option<(State, i64)>,
}

#[derive(Clone, Debug)]
pub struct SplitRow {
    pub name: String,
    pub path: AnyPath,
    pub sample_key: String,
    pub recipe: String,
}

impl Store {
    pub fn runs(&self) -> Result<Vec<RunRow>> {
        self.runs_where(None)
    }

    pub fn run(&self, id: i64) -> Result<RunRow> {
        self.runs_where(Some(id))?.pop().ok_or_else(|| anyhow::anyhow!("run {id} is not in the database"))
    }

    fn runs_where(&self, id: Option<i64>) -> Result<Vec<RunRow>> {
        let sql = "SELECT id, name, path, watched_since, verdict, reason, best_step, facts, conditions FROM runs WHERE ?1 IS NULL OR id = ?1 ORDER BY name";
        self.rows(sql, [id], |row| {
            let mut next = Columns::of(row);
            Ok(RunRow {
                id: next.get()?,
                name: next.get()?,
                path: next.get()?,
                watched_since: next.get()?,
                verdict: next.named()?,
                reason: next.get()?,
                best_step: next.optional_count()?,
                facts: next.json()?,
                conditions: next.json()?,
            })
        })
    }

    /// The run at this canonical path, added if it is new. Its name must tell it from `others` too, and never changes.
    pub fn run_at(&self, path: &Path, others: &[PathBuf]) -> Result<RunRow> {
        let known = self.runs()?;
        if let Some(run) = known.iter().find(|run| *run.path == *path) {
            return Ok(run.clone());
        }
        let rivals: Vec<&Path> = known
            .iter()
            .map(|run| &*run.path)
            .chain(others.iter().map(PathBuf::as_path))
            .filter(|other| *other != path)
            .collect();
        let endings = path.ancestors().skip(1).filter_map(|above| path.strip_prefix(above).ok());
        let names = endings
            .filter(|ending| !rivals.iter().any(|other| other.ends_with(ending)))
            .chain([path])
            .map(|name| name.to_string_lossy().into_owned());
        // Two paths that are not UTF-8 can read the same.
        let numbered = (2..).map(|number| format!("{} ({number})", path.display()));
        let name = names.chain(numbered).find(|name| known.iter().all(|run| run.name != *name));
        self.run(self.insert(
            "INSERT INTO runs (name, path, watched_since) VALUES (?, ?, ?)",
            params![name, AnyPath(path.to_owned()), now()],
        )?)
    }

    pub fn save_run(&self, run: &RunRow) -> Result<()> {
        let sql = "UPDATE runs SET (verdict, reason, best_step, facts, conditions) = (?2, ?3, ?4, ?5, ?6)
                   WHERE id = ?1 AND (verdict, reason, best_step, facts, conditions) IS NOT (?2, ?3, ?4, ?5, ?6)";
        let best_step = run.best_step.map(|step| step as i64);
        self.execute(
            sql,
            params![run.id, Named(run.verdict), run.reason, best_step, Json(&run.facts), Json(&run.conditions)],
        )
        .map(drop)
    }

    /// Removes a run under which nothing was ever found, such as a folder that turned out to hold several runs.
    pub fn drop_run_if_empty(&self, id: i64) -> Result<bool> {
        if !self.checkpoints(id)?.is_empty() {
            return Ok(false);
        }
        self.set_splits(id, &[])?;
        self.set_tasks(id, &[])?;
        self.execute("DELETE FROM runs WHERE id = ?", [id]).map(|count| count > 0)
    }

    /// The validation sets in order, then the training set.
    pub fn splits(&self, run: i64) -> Result<Vec<SplitRow>> {
        self.rows(
            "SELECT name, path, sample_key, recipe FROM splits WHERE run_id = ? ORDER BY position",
            [run],
            |row| Ok(SplitRow { name: row.get(0)?, path: row.get(1)?, sample_key: row.get(2)?, recipe: row.get(3)? }),
        )
    }

    pub fn set_splits(&self, run: i64, splits: &[Split]) -> Result<()> {
        let stored = self.splits(run)?;
        if stored
            .iter()
            .map(|split| (&split.name, &split.recipe))
            .eq(splits.iter().map(|split| (&split.name, &split.recipe)))
        {
            return Ok(());
        }
        self.execute("DELETE FROM splits WHERE run_id = ?", [run])?;
        for (split, position) in splits.iter().zip(0..) {
            self.execute(
                "INSERT INTO splits VALUES (?, ?, ?, ?, ?, ?)",
                params![run, position, split.name, split.path, split.sample_key, split.recipe],
            )?;
        }
        Ok(())
    }
}
