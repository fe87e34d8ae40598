//! A linear map, loaded: its matrix, its bias, its adapter and its scales.

use std::sync::Arc;

use anyhow::Result;
use burn::tensor::Tensor;

use super::backend::{Backend, Precision, activate};
use super::cpu::matmul::Packed;
use super::matrix::Matrix;
use crate::family::spec::{Activation, Dense};

pub struct Linear {
    weight: Matrix,
    bias: Option<Tensor<2>>,
    adapter: Option<Adapter>,
    input_scale: f32,
    output_scale: f32,
}

/// Applied beside the weight, not merged into it, which would round it or double its size.
struct Adapter {
    down: Matrix,
    up: Matrix,
    scale: f32,
}

impl Linear {
    pub fn load(backend: &Backend, dense: &Dense) -> Result<Self> {
        let adapter = match &dense.adapter {
            Some(adapter) => Some(Adapter {
                down: Matrix::load(backend, &adapter.down, false)?,
                up: Matrix::load(backend, &adapter.up, false)?,
                scale: adapter.scale,
            }),
            None => None,
        };
        let bias = match &dense.bias {
            Some(bias) => Some(backend.matrix(bias.read_f32()?, bias.elements())),
            None => None,
        };
        Ok(Self {
            weight: Matrix::load(backend, &dense.weight, dense.transposed)?,
            bias,
            adapter,
            input_scale: dense.input_scale,
            output_scale: dense.output_scale,
        })
    }

    pub fn apply(&self, mut x: Tensor<2>, activation: Option<Activation>, precision: Precision) -> Tensor<2> {
        if self.input_scale != 1.0 {
            x = x * self.input_scale;
        }
        if self.adapter.is_none() && self.output_scale == 1.0 {
            return self.weight.multiply(x, self.bias.clone(), activation, precision);
        }
        let mut sum = self.weight.multiply(x.clone(), self.bias.clone(), None, precision);
        if let Some(Adapter { down, up, scale }) = &self.adapter {
            sum = sum + up.multiply(down.multiply(x, None, None, precision) * *scale, None, None, precision);
        }
        if self.output_scale != 1.0 {
            sum = sum * self.output_scale;
        }
        match activation {
            Some(activation) => activate(sum, activation),
            None => sum,
        }
    }

    /// Its weight, if that is in the CPU's form.
    pub fn packed(&self) -> Option<&Arc<Packed>> {
        match &self.weight {
            Matrix::Packed(packed) => Some(packed),
            Matrix::Plain(_) => None,
        }
    }
}
