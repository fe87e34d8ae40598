//! Frozen samples, and the losses scored on them.

use anyhow::{Context, Result};
use rusqlite::params;

use super::Store;
use super::columns::{Columns, Json};
use crate::config::Split;
use crate::job::Setup;
use crate::record::{Document, Figures, Sample, Scored, Unit, now};
use crate::stats;

/// A loss under one of the run's present recipes.
#[derive(Clone, Debug)]
pub struct LossRow {
    pub id: i64,
    pub checkpoint: i64,
    /// The index of its split.
    pub split: usize,
    pub protocol: String,
    pub figures: Figures,
    pub device: String,
    pub precision: String,
}

#[derive(Clone, Debug)]
pub struct ProtocolRow {
    pub text_hash: String,
    pub context: u64,
    pub chance_loss: f64,
}

/// What is known of a sample without its text.
#[derive(Clone, Debug)]
pub struct SampleRow {
    pub source_stamp: String,
    pub in_training: Option<u64>,
}

impl Store {
    pub fn sample_row(&self, run: i64, key: &str) -> Result<Option<SampleRow>> {
        let sql = "SELECT source_stamp, in_training FROM samples WHERE run_id = ? AND sample_key = ?";
        let mut rows = self.rows(sql, params![run, key], |row| {
            let mut next = Columns::of(row);
            Ok(SampleRow { source_stamp: next.get()?, in_training: next.optional_count()? })
        })?;
        Ok(rows.pop())
    }

    pub fn sample(&self, run: i64, key: &str) -> Result<Option<Sample>> {
        let sql = "SELECT documents, source_stamp FROM samples WHERE run_id = ? AND sample_key = ?";
        let read = |row: &rusqlite::Row| {
            Ok(Sample { documents: Columns::of(row).json()?, source_stamp: row.get(1)?, in_training: None })
        };
        Ok(self.rows(sql, params![run, key], read)?.pop())
    }

    /// The first sample for a key stands. Returns whether `sample` is that one, or equal to it.
    pub fn add_sample(&self, run: i64, key: &str, sample: &Sample) -> Result<bool> {
        if let Some(first) = self.sample(run, key)? {
            return Ok(first.documents == sample.documents);
        }
        let sql =
            "INSERT INTO samples (run_id, sample_key, source_stamp, in_training, documents) VALUES (?, ?, ?, ?, ?)";
        let in_training = sample.in_training.map(|count| count as i64);
        self.execute(sql, params![run, key, sample.source_stamp, in_training, Json(&sample.documents)]).map(|_| true)
    }

    /// Keeps the run's samples for the losses that used them, and has new ones taken from now on.
    pub fn retire_samples(&self, run: i64) -> Result<()> {
        self.execute("UPDATE samples SET sample_key = NULL WHERE run_id = ?", [run]).map(drop)
    }

    pub fn add_loss(&self, run: i64, checkpoint: i64, split: &Split, scored: &Scored, setup: &Setup) -> Result<()> {
        let shape: Vec<_> =
            scored.units.iter().map(|unit| (unit.document, unit.tokens, unit.bytes, unit.characters)).collect();
        let sql =
            "INSERT OR IGNORE INTO protocols SELECT ?, id, ?, ?, ?, ? FROM samples WHERE run_id = ? AND sample_key = ?";
        self.execute(
            sql,
            params![
                scored.protocol,
                scored.text_hash,
                scored.context as i64,
                setup.chance_loss,
                Json(shape),
                run,
                split.sample_key
            ],
        )?;

        let figures = stats::figures(&scored.units);
        let [documents, tokens, bytes, characters] =
            [figures.documents, figures.tokens, figures.bytes, figures.characters].map(|count| count as i64);
        let values = params![
            checkpoint,
            split.name,
            split.recipe,
            scored.protocol,
            documents,
            tokens,
            bytes,
            characters,
            figures.loss,
            figures.perplexity,
            figures.bpb,
            figures.bpc,
            figures.loss_margin,
            figures.perplexity_margin,
            figures.bpb_margin,
            figures.bpc_margin,
            setup.device_name(),
            scored.precision,
            now()
        ];
        let id = self.insert(
            "INSERT INTO losses VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            values,
        )?;
        let nats: Vec<u8> = scored.units.iter().flat_map(|unit| unit.nats.to_le_bytes()).collect();
        self.execute("INSERT INTO unit_nats VALUES (?, ?)", params![id, nats]).map(drop)
    }

    /// Of the checkpoints on the curve, in step order.
    pub fn losses(&self, run: i64) -> Result<Vec<LossRow>> {
        let sql = "SELECT losses.id, checkpoint_id, position, protocol, documents, tokens, bytes, characters, loss, perplexity, bpb, bpc,
                          loss_margin, perplexity_margin, bpb_margin, bpc_margin, device, precision
                   FROM checkpoints CROSS JOIN losses ON checkpoint_id = checkpoints.id
                   CROSS JOIN splits ON splits.run_id = ?1 AND splits.name = split AND splits.recipe = losses.recipe
                   WHERE checkpoints.run_id = ?1 AND NOT superseded ORDER BY step";
        self.rows(sql, [run], |row| {
            let mut next = Columns::of(row);
            Ok(LossRow {
                id: next.get()?,
                checkpoint: next.get()?,
                split: next.count()? as usize,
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
            })
        })
    }

    pub fn protocol(&self, protocol: &str) -> Result<ProtocolRow> {
        let mut rows =
            self.rows("SELECT text_hash, context, chance_loss FROM protocols WHERE protocol = ?", [protocol], |row| {
                let mut next = Columns::of(row);
                Ok(ProtocolRow { text_hash: next.get()?, context: next.count()?, chance_loss: next.get()? })
            })?;
        rows.pop().context("a loss has no protocol")
    }

    /// The documents that a protocol's units index.
    pub fn documents(&self, protocol: &str) -> Result<Vec<Document>> {
        let sql = "SELECT documents FROM protocols JOIN samples ON samples.id = sample_id WHERE protocol = ?";
        self.rows(sql, [protocol], |row| Columns::of(row).json())?.pop().context("a protocol has no sample")
    }

    pub fn units(&self, loss: i64) -> Result<Vec<Unit>> {
        let sql = "SELECT units, nats FROM losses JOIN protocols USING (protocol) JOIN unit_nats ON loss_id = losses.id WHERE losses.id = ?";
        let mut rows = self.rows(sql, [loss], |row| {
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
