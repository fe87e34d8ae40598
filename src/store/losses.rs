//! Frozen samples, and the losses scored on them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use rusqlite::params;

use super::Store;
use super::columns::{Columns, Json};
use crate::history::{Loss, ProtocolRecord, SampleRecord, SetKey};
use crate::record::{CheckpointId, Document, Figures, Protocol, RunId, Sample, SampleKey, Unit, now};

const FIGURES: &str = "protocol, documents, tokens, bytes, characters, loss, perplexity, bpb, bpc,
                       loss_margin, perplexity_margin, bpb_margin, bpc_margin, device, precision";

impl Store {
    pub(super) fn samples(&self, run: RunId) -> Result<Vec<(SampleKey, SampleRecord)>> {
        let sql =
            "SELECT sample_key, source_stamp, in_training FROM samples WHERE run_id = ? AND sample_key IS NOT NULL";
        self.rows(sql, [run], |row| {
            let mut next = Columns::of(row);
            Ok((next.get()?, SampleRecord { source_stamp: next.get()?, in_training: next.optional_count()? }))
        })
    }

    pub(super) fn add_sample(&self, run: RunId, key: SampleKey, sample: &Sample) -> Result<()> {
        let sql =
            "INSERT INTO samples (run_id, sample_key, source_stamp, in_training, documents) VALUES (?, ?, ?, ?, ?)";
        let in_training = sample.in_training.map(|count| count as i64);
        self.execute(sql, params![run, key, sample.source_stamp, in_training, Json(&sample.documents)]).map(drop)
    }

    pub(super) fn add_protocol(
        &self,
        run: RunId,
        sample: SampleKey,
        protocol: Protocol,
        about: &ProtocolRecord,
        units: &[Unit],
    ) -> Result<()> {
        let shape: Vec<_> =
            units.iter().map(|unit| (unit.document, unit.tokens, unit.bytes, unit.characters)).collect();
        let sql =
            "INSERT OR IGNORE INTO protocols SELECT ?, id, ?, ?, ?, ? FROM samples WHERE run_id = ? AND sample_key = ?";
        let values =
            params![protocol, about.text_hash, about.context as i64, about.chance_loss, Json(shape), run, sample];
        self.execute(sql, values).map(drop)
    }

    pub(super) fn add_loss(&self, checkpoint: CheckpointId, set: &SetKey, loss: &Loss, units: &[Unit]) -> Result<()> {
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
        let nats: Vec<u8> = units.iter().flat_map(|unit| unit.nats.to_le_bytes()).collect();
        self.execute("INSERT INTO unit_nats VALUES (?, ?)", params![id, nats]).map(drop)
    }

    pub(super) fn carry_loss(&self, checkpoint: CheckpointId, from: &SetKey, to: &SetKey) -> Result<()> {
        const ORIGINAL: &str = "checkpoint_id = ?1 AND split = ?2 AND recipe = ?3";
        let sql =
            format!("INSERT INTO losses SELECT NULL, ?1, ?4, ?5, {FIGURES}, evaluated_at FROM losses WHERE {ORIGINAL}");
        let id = self.insert(&sql, params![checkpoint, from.name, from.recipe, to.name, to.recipe])?;
        let sql = format!(
            "INSERT INTO unit_nats SELECT ?4, nats FROM losses JOIN unit_nats ON loss_id = id WHERE {ORIGINAL}"
        );
        self.execute(&sql, params![checkpoint, from.name, from.recipe, id]).map(drop)
    }

    /// Under every key, present or past.
    pub(super) fn losses(&self, run: RunId) -> Result<BTreeMap<SetKey, Vec<(CheckpointId, Loss)>>> {
        let sql = format!(
            "SELECT split, recipe, checkpoint_id, {FIGURES}
             FROM checkpoints CROSS JOIN losses ON checkpoint_id = checkpoints.id WHERE run_id = ?"
        );
        let mut filed = BTreeMap::<SetKey, Vec<_>>::new();
        self.rows(&sql, [run], |row| {
            let mut next = Columns::of(row);
            let key = SetKey { name: next.get()?, recipe: next.get()? };
            let checkpoint = next.get()?;
            let loss = Loss {
                protocol: next.get()?,
                figures: Figures {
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
                },
                device: next.get()?,
                precision: next.get()?,
            };
            filed.entry(key).or_default().push((checkpoint, loss));
            Ok(())
        })?;
        Ok(filed)
    }

    pub(super) fn protocols(&self, run: RunId) -> Result<Vec<(Protocol, ProtocolRecord)>> {
        let sql = "SELECT protocol, text_hash, context, chance_loss FROM protocols WHERE protocol IN (
                       SELECT protocol FROM checkpoints CROSS JOIN losses ON checkpoint_id = checkpoints.id WHERE run_id = ?)";
        self.rows(sql, [run], |row| {
            let mut next = Columns::of(row);
            Ok((
                next.get()?,
                ProtocolRecord { text_hash: next.get()?, context: next.count()?, chance_loss: next.get()? },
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
            let nats: Vec<u8> = row.get(1)?;
            let unit = |((document, tokens, bytes, characters), nats): (_, &[u8; 8])| Unit {
                document,
                nats: f64::from_le_bytes(*nats),
                tokens,
                bytes,
                characters,
            };
            Ok(shape.into_iter().zip(nats.as_chunks().0).map(unit).collect())
        })?;
        rows.pop().context("a loss has no units")
    }
}
