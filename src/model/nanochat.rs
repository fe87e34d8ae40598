//! What nanochat adds around the common layers: embeddings that are mixed into the stream again and again.

use anyhow::Result;
use burn::tensor::{Tensor, activation};

use super::Model;
use super::batch::Batch;
use super::params::Params;
use crate::family::spec::{Gate, NanochatInput, TableId};

/// Multipliers of the bigram hash.
const CURRENT_FACTOR: u64 = 36_313;
const PREVIOUS_FACTOR: u64 = 27_191;

/// What later layers need from the input.
pub struct Carried {
    first: Tensor<2>,
    bigrams: Option<Tensor<2>>,
}

/// `values`, with each equal run of its columns scaled by one output of the gate on `x`.
pub fn gated(params: &Params, gate: Gate, x: Tensor<2>, values: Tensor<2>) -> Tensor<2> {
    let openings = activation::sigmoid(params.dense(gate.dense, x.narrow(1, 0, gate.columns))) * gate.gain;
    let ([rows, runs], [_, width]) = (openings.dims(), values.dims());
    (values.reshape([rows, runs, width / runs]) * openings.unsqueeze_dim(2)).reshape([rows, width])
}

pub fn embed(model: &Model, spec: &NanochatInput, params: &Params, batch: &Batch) -> Result<(Tensor<2>, Carried)> {
    let embedding = |tokens: &[u32]| anyhow::Ok(params.norm(Some(spec.norm), model.lookup(TableId(0), tokens)?));
    let mut x = embedding(&batch.tokens)?;
    if let Some(gate) = spec.smear {
        let previous: Vec<_> = batch.previous.iter().map(|token| token.unwrap_or(0)).collect();
        let exists = model.engine.matrix(batch.previous.iter().map(|token| f32::from(token.is_some())).collect(), 1);
        x = x.clone() + gated(params, gate, x, embedding(&previous)? * exists);
    }
    let bigrams = spec.bigrams.map(|table| {
        let last = model.spec.tables[table.0].shape[0] as u64 - 1;
        let hash = |(&token, previous): (&u32, &Option<u32>)| {
            previous.map_or(last, |previous| {
                ((CURRENT_FACTOR * u64::from(token)) ^ (PREVIOUS_FACTOR * u64::from(previous))) % last
            }) as u32
        };
        model.lookup(table, &batch.tokens.iter().zip(&batch.previous).map(hash).collect::<Vec<_>>())
    });
    Ok((x.clone(), Carried { first: x, bigrams: bigrams.transpose()? }))
}

impl Carried {
    pub fn mix(&self, x: Tensor<2>, [stream, first, bigram]: [f32; 3]) -> Tensor<2> {
        let x = x * stream + self.first.clone() * first;
        self.bigrams.iter().fold(x, |x, bigrams| x + bigrams.clone() * bigram)
    }
}
