//! The two kinds of attention.

use super::{Columns, DenseId, Gate, Mixer, Norm, Rope, TableId, VectorId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    /// Of a query or a key.
    pub width: usize,
    pub value_width: usize,
}

impl Heads {
    pub fn query_width(self) -> usize {
        self.query * self.width
    }

    pub fn key_width(self) -> usize {
        self.key_value * self.width
    }

    /// Query heads that share each key head.
    pub fn group(self) -> usize {
        self.query / self.key_value
    }
}

/// How queries weigh the keys before them.
#[derive(Clone, Copy, Debug)]
pub struct Weighing {
    pub heads: Heads,
    pub scale: f32,
    /// How many keys a query sees, its own included.
    pub window: Option<usize>,
    pub soft_cap: Option<f32>,
}

impl Weighing {
    /// Over all earlier keys, with the usual scale.
    pub fn new(heads: Heads) -> Self {
        Self { heads, scale: (heads.width as f32).powf(-0.5), window: None, soft_cap: None }
    }
}

pub struct Attention {
    pub weighing: Weighing,
    pub queries: Columns,
    pub keys: Keys,
    pub query_norm: Option<HeadNorm>,
    pub key_norm: Option<HeadNorm>,
    pub value_norm: Option<HeadNorm>,
    pub rope: Option<Rope>,
    pub query_growth: Option<QueryGrowth>,
    /// For each head, a score that joins the softmax and carries no value.
    pub sinks: Option<VectorId>,
    /// A table whose rows, gated head by head, are added to the values.
    pub value_embedding: Option<(TableId, Gate)>,
    /// Its sigmoid scales the heads' output. It has a column for each head, or for each of their columns.
    pub gate: Option<Columns>,
    pub output: DenseId,
}

#[derive(Clone, Copy)]
pub enum Keys {
    Own {
        keys: Columns,
        values: Columns,
    },
    /// The keys and values of an earlier layer, as it normed and rotated them.
    Borrowed(usize),
}

impl Attention {
    /// Full causal attention with the usual scale and no positions.
    pub fn new(heads: Heads, queries: Columns, keys: Keys, output: DenseId) -> Self {
        Self {
            weighing: Weighing::new(heads),
            queries,
            keys,
            query_norm: None,
            key_norm: None,
            value_norm: None,
            rope: None,
            query_growth: None,
            sinks: None,
            value_embedding: None,
            gate: None,
            output,
        }
    }

    pub fn lender(&self) -> Option<usize> {
        match self.keys {
            Keys::Own { .. } => None,
            Keys::Borrowed(layer) => Some(layer),
        }
    }
}

impl From<Attention> for Mixer {
    fn from(attention: Attention) -> Self {
        Self::Attention(Box::new(attention))
    }
}

#[derive(Clone, Copy)]
pub struct HeadNorm {
    pub norm: Norm,
    /// The columns that are normed together: one head's, or all.
    pub span: usize,
    pub after_rope: bool,
}

/// Queries are multiplied by `1 + rate · ln(1 + ⌊position / period⌋)`.
#[derive(Clone, Copy)]
pub struct QueryGrowth {
    pub rate: f32,
    pub period: usize,
}

/// Keys and values are expanded from one narrow vector a token. Only the tail of each query and key is rotated, and all
/// heads share the keys' tail.
pub struct LatentAttention {
    pub weighing: Weighing,
    /// Narrows the input for `queries`.
    pub query_latent: Option<(DenseId, Norm)>,
    /// Each head's plain part, and its rotated one.
    pub queries: [Columns; 2],
    /// The latent vector, and the keys' rotated part.
    pub compressed: [Columns; 2],
    pub latent_norm: Norm,
    /// Each head's plain key, and its value.
    pub expanded: [Columns; 2],
    pub rope: Rope,
    pub output: DenseId,
}
