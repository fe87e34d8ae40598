//! Row-wise operations, each as plain burn operations and as a call to its CPU kernel.

use std::ops::Range;

use anyhow::Result;
use burn::tensor::{Device, Int, Tensor, TensorData, activation};
use rayon::prelude::*;

use super::batch::Batch;
use super::cpu::pairs::Pairs;
use super::cpu::{Rows, rowwise};
use crate::family::Rope;
use crate::family::spec::{Activation, Gating, Norm};

/// Where tensors live, and which implementation of each operation runs there.
#[derive(Clone)]
pub enum Backend {
    /// Our kernels stand in for burn's own operations.
    Cpu,
    /// burn's own operations, on any device.
    Plain(Device),
}

/// How a pass multiplies by the weights. Sums are always f32.
#[derive(Clone, Copy)]
pub enum Precision {
    F32,
    Bf16(Pairs),
}

/// Cosines and sines for each token of a batch, one column a rotated pair.
#[derive(Clone)]
pub struct Angles {
    cosines: Tensor<2>,
    sines: Tensor<2>,
    adjacent: bool,
}

pub fn to_host(tensor: Tensor<2>) -> Vec<f32> {
    tensor.into_data().try_into_vec().expect("activations are f32")
}

/// The rows of all, in order. One alone is not copied.
pub fn stacked(mut tensors: Vec<Tensor<2>>) -> Tensor<2> {
    if tensors.len() == 1 { tensors.remove(0) } else { Tensor::cat(tensors, 0) }
}

/// The columns of all, in order. One alone is not copied.
pub fn side_by_side(mut tensors: Vec<Tensor<2>>) -> Tensor<2> {
    if tensors.len() == 1 { tensors.remove(0) } else { Tensor::cat(tensors, 1) }
}

/// Some drivers' tanh overflows to NaN on large inputs, and in f32 it is ±1 well before this bound.
pub fn soft_capped<const D: usize>(x: Tensor<D>, cap: f32) -> Tensor<D> {
    let scaled = x / cap;
    let bounded = scaled.clone().mask_fill(scaled.clone().greater_elem(15.0), 15.0);
    bounded.mask_fill(scaled.lower_elem(-15.0), -15.0).tanh() * cap
}

pub fn activate(x: Tensor<2>, kind: Activation) -> Tensor<2> {
    match kind {
        Activation::Gelu => activation::gelu(x),
        // Some drivers' tanh overflows to NaN on large inputs; this is the same function.
        Activation::GeluTanh => {
            let inner = x.clone() + x.clone() * x.clone() * x.clone() * 0.044_715;
            x * activation::sigmoid(inner * (8.0 / std::f64::consts::PI).sqrt())
        }
        Activation::QuickGelu => x.clone() * activation::sigmoid(x * 1.702),
        Activation::Silu => activation::silu(x),
        Activation::Relu => activation::relu(x),
        Activation::ReluSquared => activation::relu(x).square(),
        Activation::Sigmoid => activation::sigmoid(x),
    }
}

impl Backend {
    pub fn is_cpu(&self) -> bool {
        matches!(self, Self::Cpu)
    }

    /// bf16, where that is faster.
    pub fn faster_precision(&self) -> Option<Precision> {
        Pairs::where_faster().filter(|_| self.is_cpu()).map(Precision::Bf16)
    }

    fn device(&self) -> Device {
        match self {
            Self::Cpu => Device::flex(),
            Self::Plain(device) => device.clone(),
        }
    }

    /// burn queues a GPU's work by thread, so only the CPU takes the items in parallel.
    pub fn each<T: Sync, U: Send>(&self, items: &[T], work: impl Fn(&T) -> Result<U> + Sync) -> Result<Vec<U>> {
        if self.is_cpu() { items.par_iter().map(&work).collect() } else { items.iter().map(work).collect() }
    }

    pub fn matrix(&self, values: Vec<f32>, width: usize) -> Tensor<2> {
        let rows = values.len() / width;
        Tensor::from_data(TensorData::new(values, [rows, width]), &self.device())
    }

    pub fn indices(&self, indices: impl IntoIterator<Item = usize>) -> Tensor<1, Int> {
        let indices: Vec<_> = indices.into_iter().map(|index| index as i32).collect();
        let count = indices.len();
        Tensor::from_data(TensorData::new(indices, [count]), &self.device())
    }

    /// Normalises each run of `span` columns. Gain and bias are single rows, and the gain may be for all runs together.
    pub fn norm(
        &self,
        x: Tensor<2>,
        span: usize,
        norm: &Norm,
        gain: Option<Tensor<2>>,
        bias: Option<Tensor<2>>,
    ) -> Tensor<2> {
        if self.is_cpu() {
            let (gain, bias) = (gain.map(Rows::of), bias.map(Rows::of));
            return rowwise::norm(
                &Rows::of(x),
                span,
                norm,
                gain.as_ref().map(|gain| gain.row(0)),
                bias.as_ref().map(|bias| bias.row(0)),
            );
        }
        let [rows, width] = x.dims();
        let mut x = x.reshape([rows * width / span, span]);
        if norm.centred {
            x = x.clone() - x.mean_dim(1);
        }
        x = x.clone() / (x.square().mean_dim(1) + norm.epsilon).sqrt();
        if let Some(gain) = gain {
            let ([_, columns], runs) = (gain.dims(), x.dims());
            x = (x.reshape([rows * width / columns, columns]) * (gain + norm.gain_offset)).reshape(runs);
        }
        if let Some(bias) = bias {
            x = x + bias;
        }
        x.reshape([rows, width])
    }

    /// Computed on the host: a GPU's sine is not accurate for large angles.
    pub fn angles(&self, rope: &Rope, batch: &Batch) -> Option<Angles> {
        let (mut cosines, mut sines) = (Vec::new(), Vec::new());
        let finish =
            |value: f32| if rope.rounded { half::bf16::from_f32(value).to_f32() } else { value * rope.amplitude };
        for span in &batch.spans {
            let frequencies = rope.frequencies(span.end());
            for position in span.start..span.end() {
                for (sin, cos) in frequencies.iter().map(|frequency| (position as f32 * frequency).sin_cos()) {
                    cosines.push(finish(cos));
                    sines.push(finish(sin));
                }
            }
        }
        let pairs = cosines.len() / batch.rows();
        (pairs > 0).then(|| Angles {
            cosines: self.matrix(cosines, pairs),
            sines: self.matrix(sines, pairs),
            adjacent: rope.adjacent,
        })
    }

    pub fn rotate(
        &self,
        mut x: Tensor<2>,
        head_width: usize,
        Angles { cosines, sines, adjacent }: Angles,
    ) -> Tensor<2> {
        // Queries and keys are put in the same new order, which leaves their products as they were.
        if adjacent {
            let [rows, width] = x.dims();
            x = x.reshape([rows, width / head_width, head_width / 2, 2]).swap_dims(2, 3).reshape([rows, width]);
        }
        if self.is_cpu() {
            return rowwise::rotate(&Rows::of(x), head_width, &Rows::of(cosines), &Rows::of(sines));
        }
        let ([rows, width], [_, pairs]) = (x.dims(), cosines.dims());
        let x = x.reshape([rows, width / head_width, head_width]);
        let (cos, sin) = (cosines.unsqueeze_dim::<3>(1), sines.unsqueeze_dim::<3>(1));
        let (a, b) = (x.clone().narrow(2, 0, pairs), x.clone().narrow(2, pairs, pairs));
        let mut parts = vec![a.clone() * cos.clone() - b.clone() * sin.clone(), b * cos + a * sin];
        if 2 * pairs < head_width {
            parts.push(x.narrow(2, 2 * pairs, head_width - 2 * pairs));
        }
        Tensor::cat(parts, 2).reshape([rows, width])
    }

    /// The columns `within` each of so many equal groups.
    pub fn columns(&self, x: Tensor<2>, groups: usize, within: Range<usize>) -> Tensor<2> {
        let [rows, width] = x.dims();
        if groups == 1 {
            return x.narrow(1, within.start, within.len());
        }
        if self.is_cpu() {
            return rowwise::columns(&Rows::of(x), groups, within);
        }
        let by_group = x.reshape([rows, groups, width / groups]);
        by_group.narrow(2, within.start, within.len()).reshape([rows, groups * within.len()])
    }

    /// Each column of `gates` scales one of `values`, or an equal run of them.
    pub fn gated(&self, gates: Tensor<2>, mut values: Tensor<2>, gating: Gating) -> Tensor<2> {
        if self.is_cpu() {
            return rowwise::gated(&Rows::of(gates), &Rows::of(values), gating);
        }
        let openings = match gating {
            Gating::By(kind) => activate(gates, kind),
            Gating::Clamped { limit, slope } => {
                values = values.clamp(-limit, limit) + 1.0;
                let gates = gates.clamp_max(limit);
                gates.clone() * activation::sigmoid(gates * slope)
            }
        };
        let ([rows, runs], [_, width]) = (openings.dims(), values.dims());
        (values.reshape([rows, runs, width / runs]) * openings.unsqueeze_dim(2)).reshape([rows, width])
    }

    pub fn soft_cap(&self, x: Tensor<2>, cap: f32) -> Tensor<2> {
        if self.is_cpu() { rowwise::soft_cap(&Rows::of(x), cap) } else { soft_capped(x, cap) }
    }

    /// One column: the log of each row's summed exponentials.
    pub fn log_sum_exp(&self, x: Tensor<2>) -> Tensor<2> {
        if self.is_cpu() {
            return rowwise::log_sum_exp(&Rows::of(x));
        }
        let largest = x.clone().max_dim(1);
        (x - largest.clone()).exp().sum_dim(1).log() + largest
    }

    /// Four columns. A row's largest value, the first column that has it, and with `d` each value less the largest,
    /// the sums of `d·exp(d)` and of `d²·exp(d)`.
    pub fn describe(&self, x: Tensor<2>) -> Tensor<2> {
        if self.is_cpu() {
            return rowwise::describe(&Rows::of(x));
        }
        let ([rows, width], largest) = (x.dims(), x.clone().max_dim(1));
        let below = x - largest.clone();
        // burn's argmax does not promise the first of equals.
        let columns = self.matrix((0..width).map(|column| column as f32).collect(), width).expand([rows, width]);
        let column = columns.mask_fill(below.clone().lower_elem(0.0), width as f32).min_dim(1);
        let weighted = below.clone().exp() * below.clone();
        Tensor::cat(vec![largest, column, weighted.clone().sum_dim(1), (weighted * below).sum_dim(1)], 1)
    }

    /// The listed rows, which are in order, or all of them.
    pub fn rows(&self, x: Tensor<2>, keep: Option<&[usize]>) -> Tensor<2> {
        match keep.filter(|keep| keep.len() < x.dims()[0]) {
            Some(keep) if self.is_cpu() => rowwise::select(&Rows::of(x), keep),
            Some(keep) => x.select(0, self.indices(keep.iter().copied())),
            None => x,
        }
    }
}
