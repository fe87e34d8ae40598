//! Frozen samples, and the losses scored on them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rusqlite::params;

use super::Store;
use super::columns::{Columns, Json, Named, Reals};
use super::stages::StageRow;
use crate::history::{Loss, ProtocolRecord, SampleRecord, SetKey};
use crate::record::{
    CheckpointId, Document, Figures, Overlap, Protocol, RunId, Sample, SampleKey, Sliced, Slicing, Stage, Unit, now,
};

const FIGURES: &str = "protocol, documents, tokens, bytes, characters, loss, perplexity, bpb, bpc,
                       loss_margin, perplexity_margin, bpb_margin, bpc_margin, device, precision";

impl Store {
    pub(super) fn samples(&self, run: RunId) -> Result<Vec<(SampleKey, SampleRecord)>> {
        let sql = "SELECT sample_key, source_stamp, in_training, training_searched FROM samples WHERE run_id = ? AND sample_key IS NOT NULL";
        self.rows(sql, [run], |row| {
            let mut next = Columns::of(row);
            let (key, source_stamp) = (next.get()?, next.get()?);
            let (documents, searched) = (next.optional_count()?, next.get()?);
            let in_training = documents.map(|documents| Overlap { documents, searched });
            Ok((key, SampleRecord { source_stamp, in_training }))
        })
    }

    pub(super) fn add_sample(&self, run: RunId, key: SampleKey, sample: &Sample) -> Result<()> {
        let sql = "INSERT INTO samples (run_id, sample_key, source_stamp, in_training, training_searched, documents) VALUES (?, ?, ?, ?, ?, ?)";
        let in_training = sample.in_training.map(|overlap| overlap.documents as i64);
        let searched = sample.in_training.and_then(|overlap| overlap.searched);
        self.execute(sql, params![run, key, sample.source_stamp, in_training, searched, Json(&sample.documents)])
            .map(drop)
    }

    pub(super) fn add_protocol(
        &self,
        run: RunId,
        sample: SampleKey,
        protocol: Protocol,
        about: &ProtocolRecord,
        slicing: &Slicing,
    ) -> Result<()> {
        let sql = "SELECT 1 FROM protocols WHERE protocol = ? AND slicing IS NOT NULL";
        if !self.rows(sql, [protocol], |_| Ok(()))?.is_empty() {
            return Ok(());
        }
        let units = slicing.units(std::iter::repeat(0.0));
        let shape: Vec<_> =
            units.iter().map(|unit| (unit.document, unit.tokens, unit.bytes, unit.characters)).collect();
        let sql =
            "INSERT INTO protocols SELECT ?1, id, ?2, ?3, ?4, ?5, ?6, ?9 FROM samples WHERE run_id = ?7 AND sample_key = ?8
                   ON CONFLICT DO UPDATE SET slicing = ?6";
        let (context, chance_loss) = (about.context as i64, about.chance_loss);
        let (shape, slicing, quantity) = (Json(shape), Json(slicing), Named(about.quantity));
        let values = params![protocol, about.text_hash, context, chance_loss, shape, slicing, run, sample, quantity];
        self.execute(sql, values).map(drop)
    }

    pub(super) fn add_loss(&self, checkpoint: CheckpointId, set: &SetKey, loss: &Loss, sliced: &Sliced) -> Result<()> {
        self.set_stages(checkpoint, set, loss, sliced)?;
        if loss.part.is_some() {
            return Ok(());
        }
        let figures = &loss.figures;
        let values = params![
            checkpoint,
            set.name,
            set.recipe,
            loss.protocol,
            figures.documents as i64,
            figures.tokens as i64,
            figures.bytes as i64,
            figures.characters as i64,
            figures.loss,
            figures.perplexity,
            figures.bpb,
            figures.bpc,
            figures.loss_margin,
            figures.perplexity_margin,
            figures.bpb_margin,
            figures.bpc_margin,
            loss.device,
            loss.precision,
            now()
        ];
        let id = self.insert(
            "INSERT INTO losses VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            values,
        )?;
        let nats = Reals(sliced.units(Stage::WHOLE).iter().map(|unit| unit.nats).collect());
        self.execute("INSERT INTO unit_nats VALUES (?, ?)", params![id, nats]).map(drop)
    }

    pub(super) fn carry_loss(&self, checkpoint: CheckpointId, from: &SetKey, to: &SetKey) -> Result<()> {
        self.carry_stages(checkpoint, from, to)?;
        const ORIGINAL: &str = "checkpoint_id = ?1 AND split = ?2 AND recipe = ?3";
        let sql = format!(
            "INSERT INTO losses SELECT NULL, ?1, ?4, ?5, {FIGURES}, evaluated_at FROM losses WHERE {ORIGINAL} RETURNING id"
        );
        let values = params![checkpoint, from.name, from.recipe, to.name, to.recipe];
        // A part-scored loss has no row here.
        let Some(id) = self.rows(&sql, values, |row| row.get::<_, i64>(0))?.pop() else { return Ok(()) };
        let sql = format!(
            "INSERT INTO unit_nats SELECT ?4, nats FROM losses JOIN unit_nats ON loss_id = id WHERE {ORIGINAL}"
        );
        self.execute(&sql, params![checkpoint, from.name, from.recipe, id]).map(drop)
    }

    /// Under every key, present or past.
    pub(super) fn losses(&self, run: RunId) -> Result<BTreeMap<SetKey, BTreeMap<CheckpointId, Loss>>> {
        let sql = format!(
            "SELECT split, recipe, checkpoint_id, {FIGURES}
             FROM checkpoints CROSS JOIN losses ON checkpoint_id = checkpoints.id WHERE run_id = ?"
        );
        let mut filed = BTreeMap::<SetKey, BTreeMap<_, _>>::new();
        self.rows(&sql, [run], |row| {
            let mut next = Columns::of(row);
            let key = SetKey { name: next.get()?, recipe: next.get()? };
            let checkpoint = next.get()?;
            let loss = Loss {
                protocol: next.get()?,
                part: None,
                stage_losses: Vec::new(),
                stage_preferences: Vec::new(),
                figures: Figures {
                    share: 1.0,
                    documents: next.count()?,
                    tokens: next.count()?,
                    bytes: next.count()?,
                    characters: next.count()?,
                    loss: next.real()?,
                    perplexity: next.real()?,
                    bpb: next.real()?,
                    bpc: next.real()?,
                    loss_margin: next.get()?,
                    perplexity_margin: next.get()?,
                    bpb_margin: next.get()?,
                    bpc_margin: next.get()?,
                    preference: None,
                },
                device: next.get()?,
                precision: next.get()?,
            };
            filed.entry(key).or_default().insert(checkpoint, loss);
            Ok(())
        })?;
        for StageRow { key, checkpoint, stage_losses, stage_preferences, part } in self.stages(run)? {
            let losses = filed.entry(key).or_default();
            if let Some((figures, protocol, device, precision)) = part {
                let part = Some(figures.clone().into());
                losses.insert(
                    checkpoint,
                    Loss { protocol, figures, part, stage_losses, stage_preferences, device, precision },
                );
            } else if let Some(whole) = losses.get_mut(&checkpoint) {
                whole.figures.preference = stage_preferences.last().copied();
                whole.stage_losses = stage_losses;
                whole.stage_preferences = stage_preferences;
            }
        }
        Ok(filed)
    }

    pub(super) fn protocols(&self, run: RunId) -> Result<Vec<(Protocol, ProtocolRecord)>> {
        let sql = "SELECT protocol, text_hash, context, chance_loss, quantity FROM protocols WHERE protocol IN (
                       SELECT protocol FROM checkpoints CROSS JOIN losses ON checkpoint_id = checkpoints.id WHERE run_id = ?1
                       UNION
                       SELECT protocol FROM checkpoints CROSS JOIN stages ON checkpoint_id = checkpoints.id WHERE run_id = ?1)";
        self.rows(sql, [run], |row| {
            let mut next = Columns::of(row);
            Ok((
                next.get()?,
                ProtocolRecord {
                    text_hash: next.get()?,
                    context: next.count()?,
                    chance_loss: next.get()?,
                    quantity: next.named()?,
                },
            ))
        })
    }

    /// The documents that a protocol's units index.
    pub fn documents(&self, protocol: Protocol) -> Result<Vec<Document>> {
        let sql = "SELECT documents FROM protocols JOIN samples ON samples.id = sample_id WHERE protocol = ?";
        self.rows(sql, [protocol], |row| Columns::of(row).json())?.pop().context("a protocol has no sample")
    }

    pub(super) fn loss_units(&self, checkpoint: CheckpointId, set: &SetKey) -> Result<Vec<Unit>> {
        let sql = "SELECT units, nats FROM losses JOIN protocols USING (protocol) JOIN unit_nats ON loss_id = losses.id
                   WHERE checkpoint_id = ? AND split = ? AND recipe = ?";
        let mut rows = self.rows(sql, params![checkpoint, set.name, set.recipe], |row| {
            let shape: Vec<(usize, u64, u64, u64)> = Columns::of(row).json()?;
            let Reals(nats) = row.get(1)?;
            let unit =
                |((document, tokens, bytes, characters), nats)| Unit { document, nats, tokens, bytes, characters };
            Ok(shape.into_iter().zip(nats).map(unit).collect())
        })?;
        rows.pop().context("a loss has no units")
    }
}
