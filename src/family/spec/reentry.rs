//! Embeddings that enter the stream again at later layers.

use super::{Activation, DenseId, Norm, TableId};

/// A second table, looked up once for each token.
#[derive(Clone, Copy)]
pub struct SecondEmbedding {
    pub table: TableId,
    /// Whether its rows stand for a hash of the token and the one before, instead of the token.
    pub by_bigram: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Reentry {
    /// Weights of the stream, the first embedding and the second, at the layer's start.
    pub before: Option<[f32; 3]>,
    pub after: Option<LayerInput>,
}

impl Reentry {
    pub fn is_used(&self) -> bool {
        self.before.is_some() || self.after.is_some()
    }
}

/// An input of the layer's own, which the stream gates and then takes in. It is the sum of a projection of the first
/// embedding and a slice of the second.
#[derive(Clone, Copy)]
pub struct LayerInput {
    pub from_first: DenseId,
    pub first_norm: Norm,
    /// Where the slice starts, and what multiplies it.
    pub second_start: usize,
    pub second_scale: f32,
    pub gate: DenseId,
    pub activation: Activation,
    pub output: DenseId,
    pub output_norm: Norm,
}

/// A learned gate: `gain · sigmoid(dense(first columns of x))`.
#[derive(Clone, Copy)]
pub struct Gate {
    pub dense: DenseId,
    pub columns: usize,
    pub gain: f32,
}
