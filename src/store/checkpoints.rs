//! Checkpoints, and what the trainer logged up to each.

use std::collections::BTreeMap;

use anyhow::Result;
use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::Store;
use super::columns::{Columns, Named};
use crate::fault::Fault;
use crate::record::{AnyPath, Logged, SheetHealth, State};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Progress {
    Pending,
    Evaluated,
    Failed,
    /// It vanished before it was scored.
    Missed,
}

impl Progress {
    pub fn name(self) -> &'static str {
        ["pending", "evaluated", "failed", "missed"][self as usize]
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct CheckpointRow {
    pub id: i64,
    pub step: u64,
    pub path: AnyPath,
    pub saved_at: f64,
    /// The stamp last seen on disk, and the one under which `content` was last confirmed.
    pub stamp: String,
    pub read_stamp: Option<String>,
    pub content: Option<String>,
    pub state: Progress,
    /// The last failure. An evaluated checkpoint has one if later work on it failed.
    pub fault: Option<Fault>,
    /// Whether a resume has taken it off the curve.
    pub superseded: bool,
    pub verdict: Option<State>,
    /// The trainer's own figures for this checkpoint, where finite.
    pub trainer: Logged,
    /// The sheet that was last run in full.
    pub sheet_key: Option<String>,
    pub sheet: SheetHealth,
}

impl Store {
    /// In step order, superseded ones included.
    pub fn checkpoints(&self, run: i64) -> Result<Vec<CheckpointRow>> {
        self.checkpoints_where("run_id", run)
    }

    fn checkpoints_where(&self, column: &str, value: i64) -> Result<Vec<CheckpointRow>> {
        let sql = format!(
            "SELECT step, id, path, saved_at, stamp, read_stamp, content, state, cause, error, superseded, verdict,
                    trainer_train_loss, trainer_val_loss, trainer_val_bpb, sheet_key, repetition, copied, pass_rate
             FROM checkpoints WHERE {column} = ? ORDER BY step, id"
        );
        self.rows(&sql, [value], |row| {
            let mut next = Columns::of(row);
            let step = next.count()?;
            Ok(CheckpointRow {
                step,
                id: next.get()?,
                path: next.get()?,
                saved_at: next.get()?,
                stamp: next.get()?,
                read_stamp: next.get()?,
                content: next.get()?,
                state: next.named()?,
                fault: next.optional_named()?.zip(next.get()?).map(|(cause, message)| Fault {
                    cause,
                    message,
                    advice: None,
                }),
                superseded: next.get()?,
                verdict: next.optional_named()?,
                trainer: Logged { step, train_loss: next.get()?, val_loss: next.get()?, val_bpb: next.get()? },
                sheet_key: next.get()?,
                sheet: SheetHealth { repetition: next.get()?, copied: next.get()?, pass_rate: next.get()? },
            })
        })
    }

    pub fn add_checkpoint(
        &self,
        run: i64,
        step: u64,
        path: &AnyPath,
        stamp: &str,
        saved_at: f64,
    ) -> Result<CheckpointRow> {
        let sql = "INSERT INTO checkpoints (run_id, step, path, stamp, saved_at) VALUES (?, ?, ?, ?, ?)";
        let id = self.insert(sql, params![run, step as i64, path, stamp, saved_at])?;
        Ok(self.checkpoints_where("id", id)?.remove(0))
    }

    pub fn save_checkpoint(&self, row: &CheckpointRow) -> Result<()> {
        let sql = "UPDATE checkpoints SET (path, saved_at, stamp, read_stamp, content, state, cause, error, superseded, verdict,
                                           trainer_train_loss, trainer_val_loss, trainer_val_bpb, sheet_key, repetition, copied, pass_rate)
                   = (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) WHERE id = ?";
        let (fault, trainer, sheet) = (row.fault.as_ref(), row.trainer, row.sheet);
        let values = params![
            row.path,
            row.saved_at,
            row.stamp,
            row.read_stamp,
            row.content,
            Named(row.state),
            fault.map(|fault| Named(fault.cause)),
            fault.map(Fault::to_string),
            row.superseded,
            row.verdict.map(Named),
            trainer.train_loss,
            trainer.val_loss,
            trainer.val_bpb,
            row.sheet_key,
            sheet.repetition,
            sheet.copied,
            sheet.pass_rate,
            row.id
        ];
        self.execute(sql, values).map(drop)
    }

    /// Removes a row that turned out to be another's double before anything was recorded for it.
    pub fn drop_checkpoint(&self, id: i64) -> Result<()> {
        self.set_trainer_log(id, &[])?;
        self.execute("DELETE FROM checkpoints WHERE id = ?", [id]).map(drop)
    }

    /// Each row belongs to the checkpoint that brought it, and leaves the curve with it.
    pub fn set_trainer_log(&self, checkpoint: i64, rows: &[Logged]) -> Result<()> {
        self.execute("DELETE FROM trainer_log WHERE checkpoint_id = ?", [checkpoint])?;
        for row in rows {
            for (metric, value) in
                [("train_loss", row.train_loss), ("val_loss", row.val_loss), ("val_bpb", row.val_bpb)]
            {
                if let Some(value) = value {
                    self.execute(
                        "INSERT OR IGNORE INTO trainer_log VALUES (?, ?, ?, ?)",
                        params![checkpoint, row.step as i64, metric, value],
                    )?;
                }
            }
        }
        Ok(())
    }

    /// One entry a step, in order.
    pub fn trainer_log(&self, run: i64) -> Result<Vec<Logged>> {
        let sql = "SELECT log.step, value, metric FROM checkpoints JOIN trainer_log log ON checkpoint_id = id WHERE run_id = ? AND NOT superseded ORDER BY checkpoints.step";
        let mut steps = BTreeMap::new();
        self.rows(sql, [run], |row| {
            let mut next = Columns::of(row);
            let (step, value) = (next.count()?, Some(next.real()?));
            let entry = steps.entry(step).or_insert(Logged { step, ..Logged::default() });
            match row.get_ref(2)?.as_str()? {
                "train_loss" => entry.train_loss = value,
                "val_loss" => entry.val_loss = value,
                _ => entry.val_bpb = value,
            }
            Ok(())
        })?;
        Ok(steps.into_values().collect())
    }
}
