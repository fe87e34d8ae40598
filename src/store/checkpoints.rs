//! Checkpoints, and what the trainer logged up to each.

use anyhow::Result;
use rusqlite::params;

use super::Store;
use super::columns::{Columns, Json, Named};
use crate::fault::Fault;
use crate::history::CheckpointRecord;
use crate::record::{CheckpointId, Logged, RunId, SheetHealth};

/// All but the run, the id and the step, which never change.
const COLUMNS: &str = "kind, path, saved_at, stamp, read_stamp, fingerprint, content, state, cause, error, superseded, verdict,
                       trainer_train_loss, trainer_val_loss, trainer_val_bpb, sheet_key, repetition, copied, copied_gap, pass_rate, titles";

impl Store {
    /// In the order of their ids.
    pub(super) fn checkpoints(&self, run: RunId) -> Result<Vec<CheckpointRecord>> {
        let sql = format!("SELECT step, id, {COLUMNS} FROM checkpoints WHERE run_id = ?");
        let mut all = self.rows(&sql, [run], |row| {
            let mut next = Columns::of(row);
            let step = next.count()?;
            Ok(CheckpointRecord {
                step,
                id: next.get()?,
                kind: next.named()?,
                path: next.get()?,
                saved_at: next.get()?,
                stamp: next.get()?,
                read_stamp: next.get()?,
                fingerprint: next.get()?,
                content: next.get()?,
                state: next.named()?,
                fault: next
                    .optional_named()?
                    .zip(next.get::<Option<String>>()?)
                    .map(|(cause, line)| Fault::new(cause, line)),
                superseded: next.get()?,
                verdict: next.optional_named()?,
                trainer: Logged { step, train_loss: next.get()?, val_loss: next.get()?, val_bpb: next.get()? },
                sheet_key: next.get()?,
                sheet: SheetHealth {
                    repetition: next.get()?,
                    copied: next.get()?,
                    copied_gap: next.optional_json()?,
                    pass_rate: next.get()?,
                },
                titles: next.optional_json()?.unwrap_or_default(),
            })
        })?;
        all.sort_by_key(|checkpoint| checkpoint.id);
        Ok(all)
    }

    pub(super) fn save_checkpoint(&self, run: RunId, checkpoint: &CheckpointRecord) -> Result<()> {
        const VALUES: &str =
            "?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11, ?12, ?13, ?14, ?15, ?16, ?17, ?18, ?19, ?20, ?21, ?22, ?23, ?24";
        let sql = format!(
            "INSERT INTO checkpoints (id, run_id, step, {COLUMNS}) VALUES (?1, ?2, ?3, {VALUES})
             ON CONFLICT (id) DO UPDATE SET ({COLUMNS}) = ({VALUES})"
        );
        let (fault, trainer, sheet) = (checkpoint.fault.as_ref(), checkpoint.trainer, checkpoint.sheet);
        let values = params![
            checkpoint.id,
            run,
            checkpoint.step as i64,
            Named(checkpoint.kind),
            checkpoint.path,
            checkpoint.saved_at,
            checkpoint.stamp,
            checkpoint.read_stamp,
            checkpoint.fingerprint,
            checkpoint.content,
            Named(checkpoint.state),
            fault.map(|fault| Named(fault.cause)),
            fault.map(Fault::to_string),
            checkpoint.superseded,
            checkpoint.verdict.map(Named),
            trainer.train_loss,
            trainer.val_loss,
            trainer.val_bpb,
            checkpoint.sheet_key,
            sheet.repetition,
            sheet.copied,
            sheet.copied_gap.map(Json),
            sheet.pass_rate,
            (!checkpoint.titles.is_empty()).then_some(Json(&checkpoint.titles))
        ];
        self.execute(&sql, values).map(drop)
    }

    pub(super) fn set_log(&self, checkpoint: CheckpointId, entries: &[Logged]) -> Result<()> {
        self.execute("DELETE FROM trainer_log WHERE checkpoint_id = ?", [checkpoint])?;
        for entry in entries {
            let figures = [("train_loss", entry.train_loss), ("val_loss", entry.val_loss), ("val_bpb", entry.val_bpb)];
            for (metric, value) in figures {
                let Some(value) = value else { continue };
                let sql = "INSERT OR IGNORE INTO trainer_log VALUES (?, ?, ?, ?)";
                self.execute(sql, params![checkpoint, entry.step as i64, metric, value])?;
            }
        }
        Ok(())
    }

    /// For each checkpoint that brought any, one entry a step, in order.
    pub(super) fn logs(&self, run: RunId) -> Result<Vec<(CheckpointId, Vec<Logged>)>> {
        let sql = "SELECT checkpoint_id, log.step, value, metric FROM checkpoints CROSS JOIN trainer_log log ON checkpoint_id = id
                   WHERE run_id = ? ORDER BY checkpoints.step, id, log.step";
        let mut logs = Vec::<(CheckpointId, Vec<Logged>)>::new();
        self.rows(sql, [run], |row| {
            let mut next = Columns::of(row);
            let (checkpoint, step, value) = (next.get()?, next.count()?, Some(next.real()?));
            if logs.last().is_none_or(|(last, _)| *last != checkpoint) {
                logs.push((checkpoint, Vec::new()));
            }
            let entries = &mut logs.last_mut().expect("there is one").1;
            if entries.last().is_none_or(|last| last.step != step) {
                entries.push(Logged { step, ..Logged::default() });
            }
            let entry = entries.last_mut().expect("there is one");
            match row.get_ref(3)?.as_str()? {
                "train_loss" => entry.train_loss = value,
                "val_loss" => entry.val_loss = value,
                _ => entry.val_bpb = value,
            }
            Ok(())
        })?;
        Ok(logs)
    }
}
