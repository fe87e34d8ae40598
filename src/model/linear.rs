//! A linear map, loaded: its matrix, its bias, its adapter and its scales.

use std::sync::Arc;

use anyhow::Result;
use burn::tensor::Tensor;

use super::adapter::{self, Update};
use super::backend::{Backend, Precision, activate};
use super::cpu::matmul::Packed;
use super::matrix::Matrix;
use crate::family::spec::{Activation, Dense};

pub struct Linear {
    weight: Matrix,
    bias: Option<Tensor<2>>,
    update: Option<Update>,
    /// DoRA's, one for each output. They do not scale the bias.
    gains: Option<Tensor<2>>,
    input_scale: f32,
    output_scale: f32,
}

impl Linear {
    pub fn load(backend: &Backend, dense: &Dense) -> Result<Self> {
        let weight = Matrix::load(backend, &dense.weight, dense.transposed)?;
        let (mut update, mut gains) = (None, None);
        if let Some(adapter) = &dense.adapter {
            update = Some(Update::load(backend, adapter)?);
            let multiply = |rows| Ok(weight.multiply(rows, None, None, Precision::F32));
            gains = adapter::gains(backend, adapter, &dense.weight, dense.transposed, multiply)?;
        }
        let bias = match &dense.bias {
            Some(bias) => Some(backend.matrix(bias.read_f32()?, bias.elements())),
            None => None,
        };
        Ok(Self {
            weight,
            bias,
            update,
            gains: gains.map(|gains| backend.matrix(gains, dense.outputs())),
            input_scale: dense.input_scale,
            output_scale: dense.output_scale,
        })
    }

    pub fn apply(&self, mut x: Tensor<2>, activation: Option<Activation>, precision: Precision) -> Tensor<2> {
        if self.input_scale != 1.0 {
            x = x * self.input_scale;
        }
        if self.update.is_none() && self.output_scale == 1.0 {
            return self.weight.multiply(x, self.bias.clone(), activation, precision);
        }
        let early_bias = self.bias.clone().filter(|_| self.gains.is_none());
        let mut sum = self.weight.multiply(x.clone(), early_bias, None, precision);
        if let Some(update) = &self.update {
            sum = sum + update.apply(x, precision);
        }
        if let Some(gains) = &self.gains {
            sum = sum * gains.clone();
            if let Some(bias) = &self.bias {
                sum = sum + bias.clone();
            }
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
            Matrix::Plain(_) | Matrix::Coded(_) => None,
        }
    }
}
