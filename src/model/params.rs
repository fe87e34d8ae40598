//! The weights of one part in memory, ready to compute with.

use std::sync::Arc;

use anyhow::Result;
use burn::tensor::Tensor;

use super::backend::{Backend, Precision};
use super::cpu::matmul::Packed;
use super::linear::Linear;
use crate::family::spec::{Activation, Columns, DenseId, Norm, Part, VectorId};
use crate::weights::Dtype;

/// One [`Part`], loaded.
pub struct Params {
    backend: Backend,
    linears: Vec<Linear>,
    /// Each on the host and on the device.
    vectors: Vec<(Vec<f32>, Tensor<2>)>,
}

impl Params {
    pub fn load(backend: &Backend, part: &Part) -> Result<Self> {
        let mut vectors = Vec::new();
        for stored in &part.vectors {
            let values = stored.read_f32()?;
            vectors.push((values.clone(), backend.matrix(values, stored.elements())));
        }
        let linears = backend.each(&part.denses, |dense| Linear::load(backend, dense))?;
        Ok(Self { backend: backend.clone(), linears, vectors })
    }

    pub fn at(&self, precision: Precision) -> Weights<'_> {
        Weights { params: self, precision }
    }

    /// The first weight, if it is in the CPU's form.
    pub fn packed(&self) -> Option<Arc<Packed>> {
        self.linears.first()?.packed().cloned()
    }
}

/// A loaded part, and the precision in which a pass multiplies by it.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    params: &'a Params,
    pub precision: Precision,
}

impl<'a> Weights<'a> {
    pub fn backend(&self) -> &'a Backend {
        &self.params.backend
    }

    pub fn exact(self) -> Self {
        self.params.at(Precision::F32)
    }

    pub fn dense(&self, id: DenseId, x: Tensor<2>) -> Tensor<2> {
        self.params.linears[id.0].apply(x, None, self.precision)
    }

    pub fn activated(&self, id: DenseId, x: Tensor<2>, activation: Activation) -> Tensor<2> {
        self.params.linears[id.0].apply(x, Some(activation), self.precision)
    }

    /// A block of the output head. Its weights are never rounded: logits can be small differences of large sums, as GPT-2's are.
    pub fn logits(&self, x: Tensor<2>) -> Tensor<2> {
        let is_bf16 = self.params.packed().is_some_and(|packed| packed.dtype == Dtype::Bf16);
        if is_bf16 { self.dense(DenseId(0), x) } else { self.exact().dense(DenseId(0), x) }
    }

    /// The outputs of linear maps on `x`, each map computed once however many of its columns are asked for.
    pub fn projections(self, x: Tensor<2>) -> Projections<'a> {
        Projections { weights: self, x, computed: Vec::new() }
    }

    /// Normalises whole rows, if there is a norm.
    pub fn norm(&self, norm: Option<Norm>, x: Tensor<2>) -> Tensor<2> {
        let [_, width] = x.dims();
        match norm {
            Some(norm) => self.norm_spans(&norm, x, width),
            None => x,
        }
    }

    pub fn norm_spans(&self, norm: &Norm, x: Tensor<2>, span: usize) -> Tensor<2> {
        let [gain, bias] = [norm.gain, norm.bias].map(|id| id.map(|id| self.vector(id)));
        self.backend().norm(x, span, norm, gain, bias)
    }

    /// As one row on the device.
    pub fn vector(&self, id: VectorId) -> Tensor<2> {
        self.params.vectors[id.0].1.clone()
    }

    pub fn values(&self, id: VectorId) -> &'a [f32] {
        &self.params.vectors[id.0].0
    }
}

pub struct Projections<'a> {
    weights: Weights<'a>,
    x: Tensor<2>,
    computed: Vec<(DenseId, Tensor<2>)>,
}

impl Projections<'_> {
    pub fn get(&mut self, columns: Columns) -> Tensor<2> {
        let all = match self.computed.iter().find(|(id, _)| *id == columns.dense) {
            Some((_, all)) => all.clone(),
            None => {
                let all = self.weights.dense(columns.dense, self.x.clone());
                self.computed.push((columns.dense, all.clone()));
                all
            }
        };
        self.weights.backend().columns(all, columns.groups, columns.start..columns.start + columns.width)
    }
}
