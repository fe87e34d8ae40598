//! A causal convolution with its bias and activation, in one parallel pass.

use burn::tensor::Tensor;

use super::{Rows, map_rows, math, tensor};
use crate::family::spec::Activation;
use crate::model::recurrence::history::Source;

/// Columns that are finished together, while they are in the first-level cache.
const BLOCK: usize = 512;

/// The rows that a convolution reads.
pub struct Tokens {
    pub kept: Option<Rows>,
    pub batch: Rows,
}

impl Tokens {
    #[inline(always)]
    fn row(&self, source: Source) -> Option<&[f32]> {
        match source {
            Source::Nothing => None,
            Source::Kept(row) => Some(self.kept.as_ref().expect("a span goes on from its slot").row(row)),
            Source::Row(row) => Some(self.batch.row(row)),
        }
    }

    pub fn gather(&self, sources: &[Source]) -> Tensor<2> {
        let width = self.batch.width;
        let values = map_rows(sources.len(), width, width, |index, out| {
            if let Some(row) = self.row(sources[index]) {
                out.copy_from_slice(row);
            }
        });
        tensor(values, sources.len(), width)
    }

    /// `weights` has a row for each tap, and `sources` as many for each token.
    pub fn convolve(
        &self,
        sources: &[Source],
        weights: &Rows,
        bias: Option<&[f32]>,
        activation: Option<Activation>,
    ) -> Tensor<2> {
        let (count, width, taps) = (self.batch.count, self.batch.width, weights.count);
        let values = map_rows(
            count,
            width,
            width * taps,
            #[inline(always)]
            |index, out| {
                for (out, left) in out.chunks_mut(BLOCK).zip((0..).step_by(BLOCK)) {
                    if let Some(bias) = bias {
                        out.copy_from_slice(&bias[left..left + out.len()]);
                    }
                    for (tap, &source) in sources[index * taps..][..taps].iter().enumerate() {
                        let Some(row) = self.row(source) else { continue };
                        for ((out, value), weight) in out.iter_mut().zip(&row[left..]).zip(&weights.row(tap)[left..]) {
                            *out += value * weight;
                        }
                    }
                    if let Some(activation) = activation {
                        math::activate(out, activation);
                    }
                }
            },
        );
        tensor(values, count, width)
    }
}
