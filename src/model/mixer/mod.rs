//! What lets a token see those before it. Each kind has a file with its forward pass, its state and its cost.

mod attention;
mod convolution;
mod delta_rule;
mod latent;
mod mamba;

use anyhow::Result;
use burn::tensor::Tensor;

use super::Model;
use super::attend::KeyValues;
use super::backend::Angles;
use super::batch::Batch;
use super::params::Weights;
use super::recurrence::{convolve, scan};
use crate::family::Rope;
use crate::family::spec::Mixer;

pub trait Mix {
    /// What it adds to the stream, for each row of the batch.
    fn forward(&self, block: &Block, x: Tensor<2>, states: &mut States) -> Result<Tensor<2>>;

    fn cost(&self) -> Cost;
}

pub fn of(mixer: &Mixer) -> &dyn Mix {
    match mixer {
        Mixer::Attention(attention) => &**attention,
        Mixer::Latent(attention) => &**attention,
        Mixer::DeltaRule(rule) => &**rule,
        Mixer::Mamba(mamba) => &**mamba,
        Mixer::Convolution(convolution) => &**convolution,
    }
}

/// What a mixer needs to run on one batch.
pub struct Block<'a> {
    pub model: &'a Model,
    pub weights: Weights<'a>,
    pub batch: &'a Batch,
    pub angles: &'a [(&'a Rope, Angles)],
}

impl Block<'_> {
    /// `x` has heads of this width side by side.
    fn rotate(&self, x: Tensor<2>, rope: Option<&Rope>, head_width: usize) -> Tensor<2> {
        match self.angles.iter().find(|(known, _)| Some(*known) == rope) {
            Some((_, angles)) => self.model.backend.rotate(x, head_width, angles.clone()),
            None => x,
        }
    }
}

/// What one layer's mixers remember of the sequences so far.
#[derive(Default)]
pub struct State {
    key_values: KeyValues,
    recent: convolve::Recent,
    scanned: scan::States,
}

pub struct States<'a> {
    pub own: &'a mut State,
    pub earlier: &'a [State],
    /// Whether a later pass will go on from them.
    pub are_kept: bool,
}

/// What a mixer takes beyond its weights.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    /// Bytes of state for each token of a sequence, and for the sequence whatever its length.
    pub token_bytes: usize,
    pub sequence_bytes: usize,
    /// Bytes for each token of a pass while it runs.
    pub working_bytes: usize,
    /// Multiplies for a token to attend to one other, and how many others it sees at most.
    pub pair_multiplies: usize,
    pub window: Option<usize>,
}
