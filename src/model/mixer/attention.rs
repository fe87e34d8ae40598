//! Ordinary attention, with its norms, positions and gates.

use anyhow::Result;
use burn::tensor::Tensor;

use super::{Block, Cost, Mix, States};
use crate::family::spec::{Activation, Attention, Gating, HeadNorm, Keys, QueryGrowth, Weighing};
use crate::model::embedding;

impl Mix for Attention {
    fn forward(&self, block: &Block, x: Tensor<2>, states: &mut States) -> Result<Tensor<2>> {
        let (weights, backend, spans) = (block.weights, block.weights.backend(), &block.batch.spans);
        let mut projections = weights.projections(x.clone());
        let key_values = match self.keys {
            Keys::Borrowed(layer) => &states.earlier[layer].key_values,
            Keys::Own { keys, values } => {
                let keys = position(self, block, projections.get(keys), self.key_norm);
                let mut values = projections.get(values);
                if let Some(HeadNorm { norm, span, .. }) = self.value_norm {
                    values = weights.norm_spans(&norm, values, span);
                }
                if let Some((table, gate)) = self.value_embedding {
                    values =
                        values + embedding::gated(weights, gate, x, block.model.lookup(table, &block.batch.tokens)?);
                }
                states.own.key_values.store(backend, self.weighing.heads, spans, keys, values);
                &states.own.key_values
            }
        };

        let mut queries = position(self, block, projections.get(self.queries), self.query_norm);
        if let Some(QueryGrowth { rate, period }) = self.query_growth {
            let growth = |position: u32| 1.0 + rate * ((position as usize / period) as f32).ln_1p();
            queries = queries * backend.matrix(block.batch.positions().into_iter().map(growth).collect(), 1);
        }
        let sinks = self.sinks.map(|sinks| weights.vector(sinks));
        let mut mixed = key_values.attend(backend, &self.weighing, spans, queries, sinks);
        if let Some(gate) = self.gate {
            mixed = backend.gated(projections.get(gate), mixed, Gating::By(Activation::Sigmoid));
        }
        Ok(weights.dense(self.output, mixed))
    }

    fn cost(&self) -> Cost {
        let own = cost(&self.weighing);
        if self.lender().is_some() { Cost { token_bytes: 0, ..own } } else { own }
    }
}

/// Of attending to keys and values that are kept as f32.
pub(super) fn cost(weighing: &Weighing) -> Cost {
    let heads = weighing.heads;
    let width = heads.width + heads.value_width;
    Cost {
        token_bytes: 4 * heads.key_value * width,
        working_bytes: 4 * 2 * (heads.query + heads.key_value) * width,
        pair_multiplies: heads.query * width,
        window: weighing.window,
        ..Cost::default()
    }
}

/// Normalises and rotates queries or keys, in the family's order.
fn position(spec: &Attention, block: &Block, x: Tensor<2>, norm: Option<HeadNorm>) -> Tensor<2> {
    let rotate = |x| block.rotate(x, spec.rope.as_ref(), spec.weighing.heads.width);
    match norm {
        None => rotate(x),
        Some(HeadNorm { norm, span, after_rope: false }) => rotate(block.weights.norm_spans(&norm, x, span)),
        Some(HeadNorm { norm, span, after_rope: true }) => block.weights.norm_spans(&norm, rotate(x), span),
    }
}
