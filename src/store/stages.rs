//! Losses by stage: those that are part scored, and the stages of whole ones, which those are compared with.

use anyhow::Result;
use rusqlite::params;

use super::Store;
use super::columns::{Columns, Json, Reals};
use crate::history::{Loss, SetKey};
use crate::record::{CheckpointId, Figures, PairScore, Preference, Protocol, RunId, Sliced};

pub(super) struct StageRow {
    pub key: SetKey,
    pub checkpoint: CheckpointId,
    pub stage_losses: Vec<f64>,
    pub stage_preferences: Vec<Preference>,
    /// Absent for a whole loss.
    pub part: Option<(Figures, Protocol, String, String)>,
}

impl Store {
    /// In place of any earlier ones.
    pub(super) fn set_stages(
        &self,
        checkpoint: CheckpointId,
        set: &SetKey,
        loss: &Loss,
        sliced: &Sliced,
    ) -> Result<()> {
        let sql = "INSERT INTO stages VALUES (NULL, ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) ON CONFLICT DO UPDATE
                   SET protocol = ?4, stage_losses = ?5, part = ?6, device = ?7, precision = ?8, preferences = ?9
                   RETURNING id";
        let (stage_losses, part) = (Reals(loss.stage_losses.clone()), loss.part.as_ref().map(Json));
        let preferences = (!loss.stage_preferences.is_empty()).then_some(Json(&loss.stage_preferences));
        let values = params![
            checkpoint,
            set.name,
            set.recipe,
            loss.protocol,
            stage_losses,
            part,
            loss.device,
            loss.precision,
            preferences
        ];
        let id: i64 = self.rows(sql, values, |row| row.get(0))?[0];
        let pairs = Reals(sliced.pairs.iter().flat_map(|pair| [pair.loss, pair.reward_margin]).collect());
        let values = params![id, Reals(sliced.nats.clone()), (!sliced.pairs.is_empty()).then_some(pairs)];
        self.execute("INSERT OR REPLACE INTO slice_nats VALUES (?, ?, ?)", values).map(drop)
    }

    pub(super) fn carry_stages(&self, checkpoint: CheckpointId, from: &SetKey, to: &SetKey) -> Result<()> {
        const TARGET: &str = "checkpoint_id = ?1 AND split = ?2 AND recipe = ?3";
        const ORIGINAL: &str = "checkpoint_id = ?1 AND split = ?4 AND recipe = ?5";
        let sql = format!("DELETE FROM slice_nats WHERE stage_id IN (SELECT id FROM stages WHERE {TARGET})");
        for sql in [sql, format!("DELETE FROM stages WHERE {TARGET}")] {
            self.execute(&sql, params![checkpoint, to.name, to.recipe])?;
        }
        let copies = [
            format!(
                "INSERT INTO stages SELECT NULL, ?1, ?2, ?3, protocol, stage_losses, part, device, precision, preferences
                 FROM stages WHERE {ORIGINAL}"
            ),
            format!(
                "INSERT INTO slice_nats SELECT (SELECT id FROM stages WHERE {TARGET}), nats, pairs
                 FROM stages JOIN slice_nats ON stage_id = id WHERE {ORIGINAL}"
            ),
        ];
        for sql in copies {
            self.execute(&sql, params![checkpoint, to.name, to.recipe, from.name, from.recipe])?;
        }
        Ok(())
    }

    pub(super) fn stages(&self, run: RunId) -> Result<Vec<StageRow>> {
        let sql = "SELECT split, recipe, checkpoint_id, stage_losses, preferences, part, protocol, device, precision
                   FROM checkpoints CROSS JOIN stages ON checkpoint_id = checkpoints.id WHERE run_id = ?";
        self.rows(sql, [run], |row| {
            let mut next = Columns::of(row);
            Ok(StageRow {
                key: SetKey { name: next.get()?, recipe: next.get()? },
                checkpoint: next.get()?,
                stage_losses: next.get::<Reals>()?.0,
                stage_preferences: next.optional_json()?.unwrap_or_default(),
                part: match next.optional_json()? {
                    Some(figures) => Some((figures, next.get()?, next.get()?, next.get()?)),
                    None => None,
                },
            })
        })
    }

    /// None for a loss from before there were stages.
    pub(super) fn loss_slices(&self, checkpoint: CheckpointId, set: &SetKey) -> Result<Option<Sliced>> {
        let sql = "SELECT slicing, nats, pairs
                   FROM stages JOIN protocols USING (protocol) JOIN slice_nats ON stage_id = id
                   WHERE checkpoint_id = ? AND split = ? AND recipe = ?";
        let mut rows = self.rows(sql, params![checkpoint, set.name, set.recipe], |row| {
            let mut next = Columns::of(row);
            let (slicing, Reals(nats)) = (next.json()?, next.get()?);
            let numbers = next.get::<Option<Reals>>()?.map_or(Vec::new(), |numbers| numbers.0);
            let pairs = numbers.as_chunks().0.iter().map(|&[loss, reward_margin]| PairScore { loss, reward_margin });
            Ok(Sliced { slicing, nats, pairs: pairs.collect() })
        })?;
        Ok(rows.pop())
    }
}
