//! Runs, and the sets that each is scored on.

use anyhow::Result;
use rusqlite::{Params, params};

use super::Store;
use super::columns::{Columns, Json, Named};
use crate::history::{RunRecord, SetKey, SetRecord};
use crate::record::RunId;

impl Store {
    /// In name order.
    pub fn runs(&self) -> Result<Vec<RunRecord>> {
        self.runs_where("true", [])
    }

    pub fn run(&self, id: RunId) -> Result<Option<RunRecord>> {
        Ok(self.runs_where("id = ?", [id])?.pop())
    }

    pub fn runs_to_forget(&self) -> Result<Vec<RunId>> {
        self.rows("SELECT id FROM runs WHERE forgetting", [], |row| row.get(0))
    }

    /// Those whose copies are still laid out as format 1 had them.
    pub fn runs_with_old_copies(&self) -> Result<Vec<RunId>> {
        let sql = "SELECT id FROM runs WHERE json_extract(conditions, '$.keeping.format_1')
                   AND json_extract(conditions, '$.keeping.folder') IS NOT NULL";
        self.rows(sql, [], |row| row.get(0))
    }

    fn runs_where(&self, condition: &str, parameters: impl Params) -> Result<Vec<RunRecord>> {
        let sql = format!(
            "SELECT id, name, path, watched_since, displaced, watched, forgetting, verdict, reason, best_step, facts, conditions
             FROM runs WHERE {condition} ORDER BY name"
        );
        self.rows(&sql, parameters, |row| {
            let mut next = Columns::of(row);
            Ok(RunRecord {
                id: next.get()?,
                name: next.get()?,
                folder: next.get()?,
                watched_since: next.get()?,
                displaced: next.get()?,
                watched: next.get()?,
                forgetting: next.get()?,
                verdict: next.named()?,
                reason: next.get()?,
                best_step: next.optional_count()?,
                facts: next.json()?,
                conditions: next.json()?,
            })
        })
    }

    pub(super) fn save_run(&self, run: &RunRecord) -> Result<()> {
        let sql = "INSERT INTO runs (id, name, path, watched_since, displaced, watched, verdict, reason, best_step, facts, conditions)
                   VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11)
                   ON CONFLICT (id) DO UPDATE SET (name, path, displaced, watched, verdict, reason, best_step, facts, conditions)
                   = (?2, ?3, ?5, ?6, ?7, ?8, ?9, ?10, ?11)";
        let values = params![
            run.id,
            run.name,
            run.folder,
            run.watched_since,
            run.displaced,
            run.watched,
            Named(run.verdict),
            run.reason,
            run.best_step.map(|step| step as i64),
            Json(&run.facts),
            Json(&run.conditions)
        ];
        self.execute(sql, values).map(drop)
    }

    /// With all that belongs to it alone.
    pub(super) fn drop_run(&self, run: RunId) -> Result<()> {
        const ITS_CHECKPOINTS: &str = "checkpoint_id IN (SELECT id FROM checkpoints WHERE run_id = ?1)";
        let statements = [
            format!("DELETE FROM unit_nats WHERE loss_id IN (SELECT id FROM losses WHERE {ITS_CHECKPOINTS})"),
            format!(
                "DELETE FROM task_outcomes WHERE result_id IN (SELECT id FROM task_results WHERE {ITS_CHECKPOINTS})"
            ),
            format!("DELETE FROM slice_nats WHERE stage_id IN (SELECT id FROM stages WHERE {ITS_CHECKPOINTS})"),
            format!("DELETE FROM stages WHERE {ITS_CHECKPOINTS}"),
            format!("DELETE FROM losses WHERE {ITS_CHECKPOINTS}"),
            format!("DELETE FROM task_results WHERE {ITS_CHECKPOINTS}"),
            format!("DELETE FROM generations WHERE {ITS_CHECKPOINTS}"),
            format!("DELETE FROM trainer_log WHERE {ITS_CHECKPOINTS}"),
            "DELETE FROM protocols WHERE sample_id IN (SELECT id FROM samples WHERE run_id = ?1)
             AND protocol NOT IN (SELECT protocol FROM losses UNION SELECT protocol FROM stages)"
                .into(),
            // Runs that were scored on the same tokens share the sample of the first of them.
            "UPDATE samples SET sample_key = NULL, run_id = (
                 SELECT checkpoints.run_id FROM protocols
                 JOIN (SELECT protocol, checkpoint_id FROM losses UNION SELECT protocol, checkpoint_id FROM stages) USING (protocol)
                 JOIN checkpoints ON checkpoints.id = checkpoint_id WHERE sample_id = samples.id)
             WHERE run_id = ?1 AND id IN (SELECT sample_id FROM protocols)"
                .into(),
        ];
        for sql in statements {
            self.execute(&sql, [run])?;
        }
        for table in ["samples", "reference_scores", "checkpoints", "prompts", "splits", "tasks"] {
            self.execute(&format!("DELETE FROM {table} WHERE run_id = ?"), [run])?;
        }
        self.execute("DELETE FROM task_items WHERE protocol NOT IN (SELECT protocol FROM task_results)", [])?;
        self.execute("DELETE FROM runs WHERE id = ?", [run]).map(drop)
    }

    /// The validation sets in order, then the training set.
    pub(super) fn sets(&self, run: RunId) -> Result<Vec<SetRecord>> {
        self.rows(
            "SELECT name, recipe, path, sample_key FROM splits WHERE run_id = ? ORDER BY position",
            [run],
            |row| {
                let mut next = Columns::of(row);
                Ok(SetRecord {
                    key: SetKey { name: next.get()?, recipe: next.get()? },
                    path: next.get()?,
                    sample_key: next.get()?,
                })
            },
        )
    }

    pub(super) fn set_sets(&self, run: RunId, sets: &[SetRecord]) -> Result<()> {
        self.execute("DELETE FROM splits WHERE run_id = ?", [run])?;
        for (set, position) in sets.iter().zip(0..) {
            self.execute(
                "INSERT INTO splits VALUES (?, ?, ?, ?, ?, ?)",
                params![run, position, set.key.name, set.path, set.sample_key, set.key.recipe],
            )?;
        }
        Ok(())
    }
}
