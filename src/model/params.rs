//! Weights in memory, ready to compute with.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use burn::tensor::Tensor;
use rayon::prelude::*;

use super::cpu::Rows;
use super::cpu::matmul::Packed;
use super::ops::{Engine, activate};
use crate::family::HEAD_BLOCK_ROWS;
use crate::family::spec::{Activation, Dense, DenseId, Norm, Part};
use crate::weights::{Dtype, Stored};

enum Matrix {
    Packed(Arc<Packed>),
    /// `[inputs, outputs]`
    Plain(Box<Tensor<2>>),
}

impl Matrix {
    fn load(engine: &Engine, weight: &Stored, transposed: bool) -> Result<Self> {
        if engine.kernels {
            return Ok(Self::Packed(Arc::new(Packed::read(weight, transposed)?)));
        }
        let stored = engine.matrix(weight.read_f32()?, weight.shape[1]);
        Ok(Self::Plain(Box::new(if transposed { stored } else { stored.transpose() })))
    }

    fn multiply(&self, x: Tensor<2>, bias: Option<Tensor<2>>, activation: Option<Activation>, bf16: bool) -> Tensor<2> {
        match self {
            Self::Packed(packed) => {
                packed.multiply(&Rows::of(x), bias.map(Rows::of).as_ref().map(|bias| bias.row(0)), activation, bf16)
            }
            Self::Plain(weight) => {
                let sum = bias.into_iter().fold(x.matmul(Tensor::clone(weight)), |product, bias| product + bias);
                activation.into_iter().fold(sum, activate)
            }
        }
    }
}

struct Linear {
    weight: Matrix,
    bias: Option<Tensor<2>>,
    /// Applied beside the weight, not merged into it, which would round it or double its size.
    adapter: Option<(Matrix, Matrix, f32)>,
}

/// One [`Part`], loaded.
pub struct Params {
    engine: Engine,
    linears: Vec<Linear>,
    vectors: Vec<Tensor<2>>,
}

impl Params {
    pub fn load(engine: &Engine, part: &Part) -> Result<Self> {
        let vector = |stored: &Stored| Ok(engine.matrix(stored.read_f32()?, stored.elements()));
        let matrix = |stored: &Stored| Matrix::load(engine, stored, false);
        let linear = |dense: &Dense| {
            Ok(Linear {
                weight: Matrix::load(engine, &dense.weight, dense.transposed)?,
                bias: dense.bias.as_ref().map(vector).transpose()?,
                adapter: dense
                    .adapter
                    .as_ref()
                    .map(|lora| anyhow::Ok((matrix(&lora.down)?, matrix(&lora.up)?, lora.scale)))
                    .transpose()?,
            })
        };
        // burn queues a GPU's work by thread, so only the CPU loads in parallel.
        let linears: Result<_> = if engine.kernels {
            part.denses.par_iter().map(linear).collect()
        } else {
            part.denses.iter().map(linear).collect()
        };
        Ok(Self {
            engine: engine.clone(),
            linears: linears?,
            vectors: part.vectors.iter().map(vector).collect::<Result<_>>()?,
        })
    }

    pub fn dense(&self, id: DenseId, x: Tensor<2>) -> Tensor<2> {
        self.activated(id, x, None)
    }

    /// A block of the output head. Its weights are never rounded: logits can be small differences of large sums, as GPT-2's are.
    pub fn logits(&self, x: Tensor<2>) -> Tensor<2> {
        let is_bf16 = self.packed().is_some_and(|packed| packed.dtype == Dtype::Bf16);
        self.linear(DenseId(0), x, None, is_bf16)
    }

    pub fn activated(&self, id: DenseId, x: Tensor<2>, activation: Option<Activation>) -> Tensor<2> {
        self.linear(id, x, activation, true)
    }

    fn linear(&self, id: DenseId, x: Tensor<2>, activation: Option<Activation>, may_round: bool) -> Tensor<2> {
        let Linear { weight, bias, adapter } = &self.linears[id.0];
        let bf16 = may_round && self.engine.bf16.load(Ordering::Relaxed);
        let Some((down, up, scale)) = adapter else { return weight.multiply(x, bias.clone(), activation, bf16) };
        let update = up.multiply(down.multiply(x.clone(), None, None, bf16) * *scale, None, None, bf16);
        activation.into_iter().fold(weight.multiply(x, bias.clone(), None, bf16) + update, activate)
    }

    /// Normalises whole rows, if there is a norm.
    pub fn norm(&self, norm: Option<Norm>, x: Tensor<2>) -> Tensor<2> {
        let [_, width] = x.dims();
        norm.iter().fold(x, |x, norm| self.norm_spans(norm, x, width))
    }

    pub fn norm_spans(&self, norm: &Norm, x: Tensor<2>, span: usize) -> Tensor<2> {
        let [gain, bias] = [norm.gain, norm.bias].map(|id| id.map(|id| self.vectors[id.0].clone()));
        self.engine.norm(x, span, norm, gain, bias)
    }

    /// The first weight, if it is in the CPU's form.
    pub fn packed(&self) -> Option<Arc<Packed>> {
        if let Matrix::Packed(packed) = &self.linears.first()?.weight { Some(packed.clone()) } else { None }
    }
}

/// A lookup table. It stays on the host, and only the rows in use go to the device.
pub enum Table {
    Held(Vec<u8>),
    /// The blocks of a tied output head.
    Shared(Vec<Arc<Packed>>),
    OnDisk,
}

impl Table {
    pub fn rows(&self, stored: &Stored, ids: &[u32]) -> Result<Vec<f32>> {
        let row_bytes = stored.shape[1] * stored.dtype.width();
        let row = |&id: &u32| {
            let id = id as usize;
            Ok(match self {
                Self::Held(bytes) => stored.dtype.widen(&bytes[id * row_bytes..][..row_bytes]),
                Self::Shared(blocks) => blocks[id / HEAD_BLOCK_ROWS].row(id % HEAD_BLOCK_ROWS),
                Self::OnDisk => stored.narrow(id..id + 1).read_f32()?,
            })
        };
        Ok(ids.par_iter().with_min_len(8).map(row).collect::<Result<Vec<_>>>()?.concat())
    }
}
