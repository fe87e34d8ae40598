//! Mixers that carry a state of fixed size from token to token.

use super::{Activation, Columns, DenseId, Mixer, Norm, VectorId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Update {
    /// A token writes what the state does not yet give for its key. Keys have unit length.
    Delta,
    Additive,
}

/// The heads of a state. Neighbouring value heads share a key head, which has their queries too.
#[derive(Clone, Copy, Debug)]
pub struct Recurrence {
    pub update: Update,
    pub key_heads: usize,
    pub key_width: usize,
    pub value_heads: usize,
    pub value_width: usize,
}

impl Recurrence {
    pub fn group(&self) -> usize {
        self.value_heads / self.key_heads
    }

    pub fn key_columns(&self) -> usize {
        self.key_heads * self.key_width
    }

    pub fn value_columns(&self) -> usize {
        self.value_heads * self.value_width
    }

    /// Those of the queries, keys and values together.
    pub fn columns(&self) -> usize {
        2 * self.key_columns() + self.value_columns()
    }
}

/// Causal, and of each channel alone. The last tap meets the current token.
#[derive(Clone, Copy, Debug)]
pub struct Convolution {
    pub channels: usize,
    pub taps: usize,
    /// A channel's taps lie together.
    pub weight: VectorId,
    pub bias: Option<VectorId>,
    pub activation: Option<Activation>,
}

/// A head's step is `softplus(input + step_bias)`, and its state shrinks by `exp(−exp(log_speed) · step)`.
#[derive(Clone, Copy, Debug)]
pub struct Decay {
    pub step_bias: VectorId,
    pub log_speed: VectorId,
    /// The least and the greatest step.
    pub step_limits: Option<[f32; 2]>,
}

/// A norm of each run of `span` columns, beside a gate. Its gain is for one run or for all.
#[derive(Clone, Copy, Debug)]
pub struct GatedNorm {
    pub norm: Norm,
    pub span: usize,
    pub before_gate: bool,
}

pub struct DeltaRule {
    /// Side by side, these are all queries, all keys and all values.
    pub convolved: Vec<Columns>,
    pub gates: Columns,
    /// These two have one column a value head. A rate's sigmoid is how much of its correction a token writes.
    pub rates: Columns,
    pub steps: Columns,
    pub convolution: Convolution,
    pub recurrence: Recurrence,
    pub decay: Decay,
    pub norm: GatedNorm,
    pub output: DenseId,
}

/// Mamba-2, whose x, B and C are the values, keys and queries here.
pub struct Mamba {
    /// Gives the gates, values, keys, queries and steps.
    pub input: DenseId,
    /// A factor for each of those five.
    pub input_scales: Option<[f32; 5]>,
    /// Of the middle three.
    pub convolution: Convolution,
    pub recurrence: Recurrence,
    pub decay: Decay,
    /// How much of its value each head adds to what it reads.
    pub skips: VectorId,
    pub norm: Option<GatedNorm>,
    pub output: DenseId,
}

impl From<Mamba> for Mixer {
    fn from(mamba: Mamba) -> Self {
        Self::Mamba(Box::new(mamba))
    }
}

pub struct ShortConvolution {
    /// What multiplies the values before the convolution, what does after it, and the values.
    pub inputs: [Columns; 3],
    pub convolution: Convolution,
    pub output: DenseId,
}
