//! The gated delta rule: each token corrects what the state gives for its key.

use anyhow::Result;
use burn::tensor::{Tensor, activation};

use super::{Block, Cost, Mix, States};
use crate::family::spec::{Convolution, DeltaRule, Recurrence};
use crate::model::backend::side_by_side;
use crate::model::cpu;
use crate::model::recurrence::convolve::{Filter, Recent};
use crate::model::recurrence::scan::Inputs;
use crate::model::recurrence::{gated, steps};

impl Mix for DeltaRule {
    fn forward(&self, block: &Block, x: Tensor<2>, states: &mut States) -> Result<Tensor<2>> {
        let (weights, spans, heads) = (block.weights, &block.batch.spans, &self.recurrence);
        let mut projections = weights.projections(x);
        let together = side_by_side(self.convolved.iter().map(|&columns| projections.get(columns)).collect());
        let recent = states.are_kept.then_some(&mut states.own.recent);
        let convolved = weights.backend().convolve(Filter::of(weights, &self.convolution), spans, together, recent);

        let [_, log_decays] = steps(weights, &self.decay, projections.get(self.steps));
        let keys = heads.key_columns();
        let inputs = Inputs {
            queries: convolved.clone().narrow(1, 0, keys),
            keys: convolved.clone().narrow(1, keys, keys),
            values: convolved.narrow(1, 2 * keys, heads.value_columns()),
            log_decays,
            rates: activation::sigmoid(projections.get(self.rates)),
            skips: None,
        };
        let read = weights.backend().scan(heads, spans, inputs, states.are_kept.then_some(&mut states.own.scanned));
        Ok(weights.dense(self.output, gated(weights, Some(&self.norm), projections.get(self.gates), read)))
    }

    fn cost(&self) -> Cost {
        cost(&self.convolution, &self.recurrence)
    }
}

/// Of a convolution and then a scan.
pub(super) fn cost(convolution: &Convolution, recurrence: &Recurrence) -> Cost {
    Cost {
        sequence_bytes: Recent::sequence_bytes(convolution) + cpu::scan::state_bytes(recurrence),
        working_bytes: 4 * (3 * convolution.channels + 4 * recurrence.value_columns()),
        ..Cost::default()
    }
}
