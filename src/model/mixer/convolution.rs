//! A short convolution between two gates.

use anyhow::Result;
use burn::tensor::Tensor;

use super::{Block, Cost, Mix, States};
use crate::family::spec::ShortConvolution;
use crate::model::recurrence::convolve::{Filter, Recent};

impl Mix for ShortConvolution {
    fn forward(&self, block: &Block, x: Tensor<2>, states: &mut States) -> Result<Tensor<2>> {
        let weights = block.weights;
        let mut projections = weights.projections(x);
        let [before, after, values] = self.inputs.map(|columns| projections.get(columns));
        let recent = states.are_kept.then_some(&mut states.own.recent);
        let mixed = weights.backend().convolve(
            Filter::of(weights, &self.convolution),
            &block.batch.spans,
            before * values,
            recent,
        );
        Ok(weights.dense(self.output, mixed * after))
    }

    fn cost(&self) -> Cost {
        Cost {
            sequence_bytes: Recent::sequence_bytes(&self.convolution),
            working_bytes: 4 * 7 * self.convolution.channels,
            ..Cost::default()
        }
    }
}
