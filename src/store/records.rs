//! Loading whole histories, and storing their changes.

use std::path::Path;

use anyhow::{Context, Result};
use rusqlite::params;

use super::Store;
use super::columns::Columns;
use crate::control::{Listing, Records};
use crate::history::{Change, History, Leftover, SetKey, Stored};
use crate::record::{
    AnyPath, CheckpointId, Continuation, Fingerprint, Logged, Recipe, ReferenceScores, RunId, Sample, SampleKey,
    Sliced, Stage, Stamp, TrainerSettings, Unit,
};

impl Store {
    pub fn history(&self, run: RunId) -> Result<History> {
        Ok(self.load(run)?.context("the run has just been forgotten")?.into())
    }

    fn apply(&self, run: RunId, change: &Change) -> Result<()> {
        match change {
            Change::Run(record) => self.save_run(record),
            Change::Checkpoint(record) => self.save_checkpoint(run, record),
            Change::Log(id, entries) => self.set_log(*id, entries),
            Change::Sets(sets) => self.set_sets(run, sets),
            Change::Tasks(tasks) => self.set_tasks(run, tasks),
            Change::Sample(key, sample) => self.add_sample(run, *key, sample),
            Change::Reference(recipe, scores) => self.set_reference(run, *recipe, scores),
            Change::Loss { checkpoint, set, loss, about, sliced } => {
                self.add_protocol(run, set.sample_key, loss.protocol, about, &sliced.slicing)?;
                self.add_loss(*checkpoint, &set.key, loss, sliced)
            }
            Change::CarriedLoss { checkpoint, from, to } => self.carry_loss(*checkpoint, from, to),
            Change::Generations { checkpoint, decoding, entries, computed } => {
                self.add_generations(run, *checkpoint, *decoding, entries, computed)
            }
            Change::TaskResult { score, result, computed } => self.add_task_result(score, result, computed),
            Change::Dismiss(folder, leftovers) => leftovers.iter().try_for_each(|leftover| {
                let values = params![folder, leftover.fingerprint, leftover.stamp, leftover.saved_at];
                self.execute("INSERT OR IGNORE INTO dismissed VALUES (?, ?, ?, ?)", values).map(drop)
            }),
            Change::KeepRun => self.execute("UPDATE runs SET forgetting = 0 WHERE id = ?", [run]).map(drop),
            Change::DropRun => self.drop_run(run),
        }
    }
}

impl Records for Store {
    fn last_ids(&self) -> Result<(RunId, CheckpointId)> {
        let sql = "SELECT (SELECT coalesce(max(id), 0) FROM runs), (SELECT coalesce(max(id), 0) FROM checkpoints)";
        Ok(self.rows(sql, [], |row| Ok((row.get(0)?, row.get(1)?)))?[0])
    }

    fn listings(&self) -> Result<Vec<Listing>> {
        self.rows("SELECT id, name, path FROM runs", [], |row| {
            let mut next = Columns::of(row);
            Ok(Listing { id: next.get()?, name: next.get()?, folder: next.get::<AnyPath>()?.0 })
        })
    }

    fn load(&self, run: RunId) -> Result<Option<Stored>> {
        let load = || {
            let Some(record) = self.run(run)? else { return Ok(None) };
            Ok(Some(Stored {
                run: record,
                checkpoints: self.checkpoints(run)?,
                logs: self.logs(run)?,
                sets: self.sets(run)?,
                samples: self.samples(run)?,
                protocols: self.protocols(run)?,
                losses: self.losses(run)?,
                tasks: self.tasks(run)?,
                task_scores: self.task_scores(run)?,
            }))
        };
        // No one else writes what the owner reads.
        if self.lock.is_some() { load() } else { self.transaction(load) }
    }

    fn runs_with_weights(&self, fingerprint: Fingerprint, stamp: Stamp) -> Result<Vec<RunId>> {
        let sql = "SELECT run_id FROM checkpoints WHERE fingerprint = ?
                   UNION SELECT run_id FROM checkpoints WHERE fingerprint IS NULL AND stamp = ?";
        self.rows(sql, params![fingerprint, stamp], |row| row.get(0))
    }

    fn runs_that_began(&self, entry: Option<Logged>, settings: Option<TrainerSettings>) -> Result<Vec<RunId>> {
        let mut runs = Vec::new();
        if let Some(entry) = entry {
            let sql = "SELECT DISTINCT run_id FROM checkpoints CROSS JOIN trainer_log log ON checkpoint_id = id
                       WHERE log.step = ? AND value IN (?, ?)";
            runs = self.rows(sql, params![entry.step as i64, entry.train_loss, entry.val_loss], |row| row.get(0))?;
        }
        if let Some(settings) = settings {
            let sql = "SELECT id FROM runs WHERE json_extract(conditions, '$.lineage.settings') = ?";
            runs.extend(self.rows(sql, [settings], |row| row.get::<_, RunId>(0))?);
        }
        Ok(runs)
    }

    fn dismissed(&self, folder: &Path) -> Result<Vec<Leftover>> {
        let query = "SELECT fingerprint, stamp, saved_at FROM dismissed WHERE path = ?";
        self.rows(query, [AnyPath(folder.to_owned())], |row| {
            Ok(Leftover { fingerprint: row.get(0)?, stamp: row.get(1)?, saved_at: row.get(2)? })
        })
    }

    fn sample(&self, run: RunId, key: SampleKey) -> Result<Option<Sample>> {
        let sql = "SELECT documents, source_stamp FROM samples WHERE run_id = ? AND sample_key = ?";
        let read = |row: &rusqlite::Row| {
            Ok(Sample { documents: Columns::of(row).json()?, source_stamp: row.get(1)?, in_training: None })
        };
        Ok(self.rows(sql, params![run, key], read)?.pop())
    }

    fn reference(&self, run: RunId, recipe: Recipe) -> Result<Option<ReferenceScores>> {
        self.reference_scores(run, recipe)
    }

    fn generations(&self, checkpoint: CheckpointId) -> Result<Vec<(String, Continuation)>> {
        self.continuations(checkpoint)
    }

    fn units(&self, checkpoint: CheckpointId, set: &SetKey, stage: Stage) -> Result<Vec<Unit>> {
        if stage == Stage::WHOLE {
            return self.loss_units(checkpoint, set);
        }
        let sliced = self.loss_slices(checkpoint, set)?.filter(|sliced| sliced.stage() >= Some(stage));
        Ok(sliced.context("a loss from an earlier version has no part in common with a part-scored one")?.units(stage))
    }

    fn slices(&self, checkpoint: CheckpointId, set: &SetKey) -> Result<Option<Sliced>> {
        self.loss_slices(checkpoint, set)
    }

    fn commit(&self, changes: &[(RunId, Vec<Change>)]) -> Result<()> {
        let apply_all = || {
            for (run, changes) in changes {
                changes.iter().try_for_each(|change| self.apply(*run, change))?;
            }
            Ok(())
        };
        self.transaction(apply_all).with_context(|| format!("cannot record results in {}", self.path.display()))
    }
}
