//! Weights as they lie on disk, in the groups in which they are loaded.

use std::ops::Range;

use super::Adapter;
use crate::weights::Stored;

#[derive(Clone, Copy, Debug)]
pub struct TableId(pub usize);
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DenseId(pub usize);
#[derive(Clone, Copy, Debug)]
pub struct VectorId(pub usize);

/// Weights that are loaded and dropped together, indexed by [`DenseId`] and [`VectorId`].
#[derive(Default)]
pub struct Part {
    pub denses: Vec<Dense>,
    /// Small tensors of any shape, each used as one row.
    pub vectors: Vec<Stored>,
}

impl Part {
    pub fn add(&mut self, dense: Dense) -> DenseId {
        self.denses.push(dense);
        DenseId(self.denses.len() - 1)
    }

    pub fn add_vector(&mut self, stored: Stored) -> VectorId {
        self.vectors.push(stored);
        VectorId(self.vectors.len() - 1)
    }

    /// All but the adapters'.
    pub fn tensors(&self) -> impl Iterator<Item = &Stored> {
        self.denses.iter().flat_map(|dense| [&dense.weight].into_iter().chain(&dense.bias)).chain(&self.vectors)
    }

    pub fn adapters(&self) -> impl Iterator<Item = &Adapter> {
        self.denses.iter().filter_map(|dense| dense.adapter.as_ref())
    }
}

/// A lookup table.
pub struct Lookup {
    pub rows: Stored,
    /// As to a linear map with an input for each row.
    pub adapter: Option<Adapter>,
}

/// A linear map.
#[derive(Clone)]
pub struct Dense {
    /// `[outputs, inputs]`, or the reverse if `transposed`.
    pub weight: Stored,
    pub transposed: bool,
    pub bias: Option<Stored>,
    pub adapter: Option<Adapter>,
    /// A family's constant multipliers, of what goes in and of all that comes out.
    pub input_scale: f32,
    pub output_scale: f32,
}

impl Dense {
    pub fn new(weight: Stored) -> Self {
        Self { weight, transposed: false, bias: None, adapter: None, input_scale: 1.0, output_scale: 1.0 }
    }

    pub fn outputs(&self) -> usize {
        self.weight.shape[usize::from(self.transposed)]
    }

    /// Some of the outputs of a map that is stored as `[outputs, inputs]`.
    pub fn rows(&self, rows: Range<usize>) -> Self {
        Self {
            weight: self.weight.narrow(rows.clone()),
            bias: self.bias.as_ref().map(|bias| bias.narrow(rows.clone())),
            adapter: self.adapter.as_ref().map(|adapter| adapter.rows(rows)),
            ..*self
        }
    }
}
