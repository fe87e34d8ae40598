//! Row-wise operations, each as plain burn operations and as a call to its CPU kernel.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use burn::tensor::{Device, Int, Tensor, TensorData, activation};

use super::batch::Batch;
use super::cpu::{Rows, rowwise};
use crate::family::Rope;
use crate::family::spec::{Activation, Norm};

/// Where tensors live, and which implementation of each operation runs there.
#[derive(Clone)]
pub struct Engine {
    pub device: Device,
    /// Whether the CPU kernels stand in for burn's own operations.
    pub kernels: bool,
    /// Whether the kernels now multiply by weights in bf16. All copies of an engine share it.
    pub(super) bf16: Arc<AtomicBool>,
}

/// Cosines and sines for each token of a batch, one column a rotated pair.
#[derive(Clone)]
pub struct Angles {
    cosines: Tensor<2>,
    sines: Tensor<2>,
}

pub fn to_host(tensor: Tensor<2>) -> Vec<f32> {
    tensor.into_data().try_into_vec().expect("activations are f32")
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
    }
}

impl Engine {
    pub fn has_faster_bf16(&self) -> bool {
        self.kernels && super::cpu::pairs::are_faster()
    }

    /// Does `work` with the weights multiplied in bf16 and summed in f32, if that is faster.
    pub fn in_bf16<T>(&self, work: impl FnOnce() -> T) -> T {
        self.bf16.store(self.has_faster_bf16(), std::sync::atomic::Ordering::Relaxed);
        let done = work();
        self.bf16.store(false, std::sync::atomic::Ordering::Relaxed);
        done
    }

    pub fn cpu() -> Self {
        Self { kernels: true, ..Self::plain(Device::flex()) }
    }

    pub fn plain(device: Device) -> Self {
        Self { device, kernels: false, bf16: Arc::default() }
    }

    pub fn matrix(&self, values: Vec<f32>, width: usize) -> Tensor<2> {
        let rows = values.len() / width;
        Tensor::from_data(TensorData::new(values, [rows, width]), &self.device)
    }

    pub fn indices(&self, indices: impl IntoIterator<Item = usize>) -> Tensor<1, Int> {
        let indices: Vec<_> = indices.into_iter().map(|index| index as i32).collect();
        let count = indices.len();
        Tensor::from_data(TensorData::new(indices, [count]), &self.device)
    }

    /// Normalises each run of `span` columns. Gain and bias are single rows.
    pub fn norm(
        &self,
        x: Tensor<2>,
        span: usize,
        norm: &Norm,
        gain: Option<Tensor<2>>,
        bias: Option<Tensor<2>>,
    ) -> Tensor<2> {
        if self.kernels {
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
            x = x * (gain + norm.gain_offset);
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
        (pairs > 0).then(|| Angles { cosines: self.matrix(cosines, pairs), sines: self.matrix(sines, pairs) })
    }

    pub fn rotate(&self, x: Tensor<2>, head_width: usize, Angles { cosines, sines }: Angles) -> Tensor<2> {
        if self.kernels {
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

    pub fn soft_cap(&self, x: Tensor<2>, cap: f32) -> Tensor<2> {
        if self.kernels { rowwise::soft_cap(&Rows::of(x), cap) } else { (x / cap).tanh() * cap }
    }

    /// One column: the log of each row's summed exponentials.
    pub fn log_sum_exp(&self, x: Tensor<2>) -> Tensor<2> {
        if self.kernels {
            return rowwise::log_sum_exp(&Rows::of(x));
        }
        let largest = x.clone().max_dim(1);
        (x - largest.clone()).exp().sum_dim(1).log() + largest
    }

    /// Four columns. A row's largest value, the first column that has it, and with `d` each value less the largest,
    /// the sums of `d·exp(d)` and of `d²·exp(d)`.
    pub fn describe(&self, x: Tensor<2>) -> Tensor<2> {
        if self.kernels {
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
            Some(keep) => x.select(0, self.indices(keep.iter().copied())),
            None => x,
        }
    }
}
