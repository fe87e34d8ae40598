//! Latent attention. Keys and values are kept expanded, so that a step of generation expands only its own.

use anyhow::Result;
use burn::tensor::Tensor;

use super::{Block, Cost, Mix, States, attention};
use crate::family::spec::LatentAttention;

impl Mix for LatentAttention {
    fn forward(&self, block: &Block, x: Tensor<2>, states: &mut States) -> Result<Tensor<2>> {
        let (weights, backend, spans) = (block.weights, block.weights.backend(), &block.batch.spans);
        let heads = self.weighing.heads;
        let rotate = |tails| block.rotate(tails, Some(&self.rope), self.compressed[1].width);

        let mut compressed = weights.projections(x.clone());
        let [latent, key_tail] = self.compressed.map(|columns| compressed.get(columns));
        let mut expanded = weights.projections(weights.norm(Some(self.latent_norm), latent));
        let [keys, values] = self.expanded.map(|columns| expanded.get(columns));
        let keys = with_tails(keys, rotate(key_tail).repeat_dim(1, heads.query), heads.query);
        states.own.key_values.store(backend, heads, spans, keys, values);

        let mut projected = weights.projections(match self.query_latent {
            Some((down, norm)) => weights.norm(Some(norm), weights.dense(down, x)),
            None => x,
        });
        let [queries, query_tails] = self.queries.map(|columns| projected.get(columns));
        let queries = with_tails(queries, rotate(query_tails), heads.query);
        Ok(weights.dense(self.output, states.own.key_values.attend(backend, &self.weighing, spans, queries, None)))
    }

    fn cost(&self) -> Cost {
        attention::cost(&self.weighing)
    }
}

/// Each head followed by its tail.
fn with_tails(heads: Tensor<2>, tails: Tensor<2>, count: usize) -> Tensor<2> {
    let ([rows, width], [_, tail_width]) = (heads.dims(), tails.dims());
    let by_head = vec![heads.reshape([rows * count, width / count]), tails.reshape([rows * count, tail_width / count])];
    Tensor::cat(by_head, 1).reshape([rows, width + tail_width])
}
