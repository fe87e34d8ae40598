//! Mamba-2: each token adds its value to a state that decays.

use anyhow::Result;
use burn::tensor::Tensor;

use super::{Block, Cost, Mix, States, delta_rule};
use crate::family::spec::Mamba;
use crate::model::recurrence::convolve::Filter;
use crate::model::recurrence::scan::Inputs;
use crate::model::recurrence::{gated, steps};

impl Mix for Mamba {
    fn forward(&self, block: &Block, x: Tensor<2>, states: &mut States) -> Result<Tensor<2>> {
        let (weights, spans, heads) = (block.weights, &block.batch.spans, &self.recurrence);
        let (keys, values) = (heads.key_columns(), heads.value_columns());
        let mut all = weights.dense(self.input, x);
        if let Some(scales) = self.input_scales {
            let runs = scales.into_iter().zip([values, values, keys, keys, heads.value_heads]);
            let row: Vec<_> = runs.flat_map(|(scale, width)| std::iter::repeat_n(scale, width)).collect();
            let [_, width] = all.dims();
            all = all * weights.backend().matrix(row, width);
        }
        let recent = states.are_kept.then_some(&mut states.own.recent);
        let together = all.clone().narrow(1, values, heads.columns());
        let convolved = weights.backend().convolve(Filter::of(weights, &self.convolution), spans, together, recent);

        let step_inputs = all.clone().narrow(1, values + heads.columns(), heads.value_heads);
        let [rates, log_decays] = steps(weights, &self.decay, step_inputs);
        let inputs = Inputs {
            values: convolved.clone().narrow(1, 0, values),
            keys: convolved.clone().narrow(1, values, keys),
            queries: convolved.narrow(1, values + keys, keys),
            log_decays,
            rates,
            skips: Some(weights.vector(self.skips)),
        };
        let read = weights.backend().scan(heads, spans, inputs, states.are_kept.then_some(&mut states.own.scanned));
        Ok(weights.dense(self.output, gated(weights, self.norm.as_ref(), all.narrow(1, 0, values), read)))
    }

    fn cost(&self) -> Cost {
        delta_rule::cost(&self.convolution, &self.recurrence)
    }
}
