//! A causal convolution of each channel, over sequences packed end to end.

use burn::tensor::Tensor;

use super::history::{History, Source};
use crate::family::spec::{Activation, Convolution};
use crate::model::backend::{Backend, activate, stacked};
use crate::model::batch::Span;
use crate::model::cpu::{self, Rows};
use crate::model::params::Weights;

/// The last few inputs of each slot's sequence.
#[derive(Default)]
pub struct Recent(Option<Tensor<2>>);

impl Recent {
    pub fn sequence_bytes(spec: &Convolution) -> usize {
        4 * spec.channels * (spec.taps - 1)
    }
}

pub struct Filter {
    /// A row for each channel, and a column for each tap.
    pub weight: Tensor<2>,
    pub bias: Option<Tensor<2>>,
    pub activation: Option<Activation>,
}

impl Filter {
    pub fn of(weights: Weights, spec: &Convolution) -> Self {
        Self {
            weight: weights.vector(spec.weight).reshape([spec.channels, spec.taps]),
            bias: spec.bias.map(|bias| weights.vector(bias)),
            activation: spec.activation,
        }
    }
}

impl Backend {
    /// With `recent`, spans may go on from their slots, and leave their last inputs there.
    pub fn convolve(&self, filter: Filter, spans: &[Span], x: Tensor<2>, recent: Option<&mut Recent>) -> Tensor<2> {
        let ([_, taps], by_tap) = (filter.weight.dims(), filter.weight.transpose());
        let history = History { spans, reach: taps - 1 };
        let before = recent.as_ref().and_then(|recent| recent.0.clone());
        let kept_rows = before.as_ref().map_or(0, |before| before.dims()[0]);
        let to_keep = recent.filter(|_| taps > 1).map(|recent| (recent, history.to_keep(kept_rows)));

        if self.is_cpu() {
            let tokens = cpu::convolve::Tokens { kept: before.map(Rows::of), batch: Rows::of(x) };
            if let Some((recent, sources)) = to_keep {
                recent.0 = Some(tokens.gather(&sources));
            }
            let bias = filter.bias.map(Rows::of);
            let bias = bias.as_ref().map(|bias| bias.row(0));
            return tokens.convolve(&history.taps(), &Rows::of(by_tap), bias, filter.activation);
        }

        let tokens = Tokens::new(self, before, x);
        if let Some((recent, sources)) = to_keep {
            recent.0 = Some(tokens.gather(sources.iter()));
        }
        let sources = history.taps();
        let term = |tap: usize| tokens.gather(sources[tap..].iter().step_by(taps)) * by_tap.clone().narrow(0, tap, 1);
        let mut sum = (1..taps).fold(term(0), |sum, tap| sum + term(tap));
        if let Some(bias) = filter.bias {
            sum = sum + bias;
        }
        match filter.activation {
            Some(activation) => activate(sum, activation),
            None => sum,
        }
    }
}

/// The batch's rows, a row of zeros, and the rows that were kept.
struct Tokens<'a> {
    backend: &'a Backend,
    all: Tensor<2>,
    zeros_at: usize,
}

impl<'a> Tokens<'a> {
    fn new(backend: &'a Backend, kept: Option<Tensor<2>>, batch: Tensor<2>) -> Self {
        let [rows, width] = batch.dims();
        let parts = [batch, backend.matrix(vec![0.0; width], width)].into_iter().chain(kept);
        Self { backend, all: stacked(parts.collect()), zeros_at: rows }
    }

    fn gather<'s>(&self, sources: impl Iterator<Item = &'s Source>) -> Tensor<2> {
        let rows = sources.map(|source| match *source {
            Source::Row(row) => row,
            Source::Nothing => self.zeros_at,
            Source::Kept(row) => self.zeros_at + 1 + row,
        });
        self.all.clone().select(0, self.backend.indices(rows))
    }
}
