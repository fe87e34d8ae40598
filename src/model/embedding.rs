//! From tokens to the stream, and the embeddings that enter it again at later layers.

use anyhow::Result;
use burn::tensor::Tensor;

use super::Model;
use super::batch::Batch;
use super::params::Weights;
use crate::family::spec::{Activation, Gate, Gating, LayerInput, SecondEmbedding, TableId};

/// Multipliers of the bigram hash.
const CURRENT_FACTOR: u64 = 36_313;
const PREVIOUS_FACTOR: u64 = 27_191;

/// What later layers need from the input.
pub struct Carried {
    first: Tensor<2>,
    second: Option<Tensor<2>>,
}

/// `values`, with each equal run of its columns scaled by one output of the gate on `x`.
pub fn gated(weights: Weights, gate: Gate, x: Tensor<2>, values: Tensor<2>) -> Tensor<2> {
    let openings = weights.dense(gate.dense, x.narrow(1, 0, gate.columns));
    weights.backend().gated(openings, values, Gating::By(Activation::Sigmoid)) * gate.gain
}

pub fn embed(model: &Model, weights: Weights, batch: &Batch) -> Result<(Tensor<2>, Option<Carried>)> {
    let input = &model.spec.input;
    let embedding = |tokens: &[u32]| anyhow::Ok(weights.norm(input.norm, model.lookup(TableId(0), tokens)?));
    let mut x = embedding(&batch.tokens)?;
    if let Some(gate) = input.smear {
        let previous: Vec<_> = batch.previous.iter().map(|token| token.unwrap_or(0)).collect();
        let exists = model.backend.matrix(batch.previous.iter().map(|token| f32::from(token.is_some())).collect(), 1);
        x = x.clone() + gated(weights, gate, x, embedding(&previous)? * exists);
    }
    if let Some(scale) = input.scale {
        x = x * scale;
    }
    if let Some(table) = input.positions {
        x = x + model.lookup(table, &batch.positions())?;
    }
    if !model.spec.layers.iter().any(|layer| layer.reentry.is_used()) {
        return Ok((x, None));
    }
    let second = input.second.map(|second| look_up_second(model, second, batch)).transpose()?;
    Ok((x.clone(), Some(Carried { first: x, second })))
}

fn look_up_second(model: &Model, second: SecondEmbedding, batch: &Batch) -> Result<Tensor<2>> {
    if !second.by_bigram {
        return model.lookup(second.table, &batch.tokens);
    }
    let last = model.spec.tables[second.table.0].rows.shape[0] as u64 - 1;
    let hash = |(&token, previous): (&u32, &Option<u32>)| match *previous {
        Some(previous) => {
            (((CURRENT_FACTOR * u64::from(token)) ^ (PREVIOUS_FACTOR * u64::from(previous))) % last) as u32
        }
        None => last as u32,
    };
    model.lookup(second.table, &batch.tokens.iter().zip(&batch.previous).map(hash).collect::<Vec<_>>())
}

impl Carried {
    pub fn blend(&self, x: Tensor<2>, [stream, first, second]: [f32; 3]) -> Tensor<2> {
        let x = x * stream + self.first.clone() * first;
        match &self.second {
            Some(embedding) => x + embedding.clone() * second,
            None => x,
        }
    }

    /// What a layer's own input adds to the stream `x`, which has the rows in `keep`.
    pub fn layer_input(&self, weights: Weights, spec: &LayerInput, x: Tensor<2>, keep: Option<&[usize]>) -> Tensor<2> {
        let backend = weights.backend();
        let projected = weights.dense(spec.from_first, backend.rows(self.first.clone(), keep));
        let mut input = weights.norm(Some(spec.first_norm), projected);
        if let Some(second) = &self.second {
            let own = second.clone().narrow(1, spec.second_start, input.dims()[1]);
            input = input + backend.rows(own, keep) * spec.second_scale;
        }
        let gated = backend.gated(weights.dense(spec.gate, x), input, Gating::By(spec.activation));
        weights.norm(Some(spec.output_norm), weights.dense(spec.output, gated))
    }
}
