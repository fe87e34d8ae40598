//! A weight matrix in the form that its backend multiplies by.

use std::sync::Arc;

use anyhow::Result;
use burn::tensor::Tensor;

use super::backend::{Backend, Precision, activate};
use super::cpu::Rows;
use super::cpu::matmul::Packed;
use crate::family::spec::Activation;
use crate::weights::{Dtype, Stored};

pub enum Matrix {
    Packed(Arc<Packed>),
    /// `[inputs, outputs]`
    Plain(Box<Tensor<2>>),
}

impl Matrix {
    /// `weight` is `[outputs, inputs]`, or the reverse if `transposed`.
    pub fn load(backend: &Backend, weight: &Stored, transposed: bool) -> Result<Self> {
        if backend.is_cpu() {
            return Ok(Self::Packed(Arc::new(Packed::read(weight, transposed)?)));
        }
        let stored = backend.matrix(weight.read_f32()?, weight.shape[1]);
        Ok(Self::Plain(Box::new(if transposed { stored } else { stored.transpose() })))
    }

    /// What it takes once loaded. The CPU keeps weights in their stored type, and a GPU holds them as f32.
    pub fn bytes(weight: &Stored, on_cpu: bool) -> usize {
        if on_cpu { weight.bytes() } else { 4 * weight.elements() }
    }

    /// From `[outputs, inputs]` floats that are in memory.
    pub fn of(backend: &Backend, dtype: &Dtype, values: &[u8], inputs: usize) -> Self {
        if backend.is_cpu() {
            return Self::Packed(Arc::new(Packed::of(dtype, values, inputs)));
        }
        Self::Plain(Box::new(backend.matrix(dtype.widen(values), inputs).transpose()))
    }

    /// What such a one takes. With few outputs, the CPU's is mostly padding.
    pub fn bytes_of(dtype: &Dtype, [outputs, inputs]: [usize; 2], on_cpu: bool) -> usize {
        if on_cpu { Packed::length(dtype, inputs, outputs) } else { 4 * outputs * inputs }
    }

    pub fn multiply(
        &self,
        x: Tensor<2>,
        bias: Option<Tensor<2>>,
        activation: Option<Activation>,
        precision: Precision,
    ) -> Tensor<2> {
        match self {
            Self::Packed(packed) => {
                let bias = bias.map(Rows::of);
                packed.multiply(&Rows::of(x), bias.as_ref().map(|bias| bias.row(0)), activation, precision)
            }
            Self::Plain(weight) => {
                let mut sum = x.matmul(Tensor::clone(weight));
                if let Some(bias) = bias {
                    sum = sum + bias;
                }
                match activation {
                    Some(activation) => activate(sum, activation),
                    None => sum,
                }
            }
        }
    }
}
