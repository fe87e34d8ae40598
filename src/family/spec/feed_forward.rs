//! What a layer does to each token alone: an MLP, routed experts, or the sum of both.

use super::{Activation, Columns, DenseId, Norm, Norms, Part, VectorId};

#[derive(Default)]
pub struct FeedForward {
    /// Beside experts, it is the shared one.
    pub mlp: Option<Mlp>,
    /// One output, whose sigmoid scales the MLP's.
    pub mlp_gate: Option<DenseId>,
    /// On the MLP's output, before the experts' is added.
    pub mlp_norm: Option<Norm>,
    pub experts: Option<Experts>,
}

impl From<Mlp> for FeedForward {
    fn from(mlp: Mlp) -> Self {
        Self { mlp: Some(mlp), ..Self::default() }
    }
}

impl From<Experts> for FeedForward {
    fn from(experts: Experts) -> Self {
        Self { experts: Some(experts), ..Self::default() }
    }
}

#[derive(Clone, Copy)]
pub enum Mlp {
    Plain { up: DenseId, activation: Activation, down: DenseId },
    Gated { gate: Columns, up: Columns, gating: Gating, down: DenseId },
}

/// How a gate `g` scales a value `u`.
#[derive(Clone, Copy, Debug)]
pub enum Gating {
    /// `activation(g) · u`
    By(Activation),
    /// `g · sigmoid(slope · g) · (u + 1)`, with `g` at most `limit` and `u` within it on both sides.
    Clamped { limit: f32, slope: f32 },
}

pub struct Experts {
    pub router: Router,
    pub each: Vec<Expert>,
    /// One before stands in for the feed-forward's own.
    pub norms: Norms,
    /// Into the narrower space in which the experts work, and out of it.
    pub latent: Option<[DenseId; 2]>,
}

pub struct Expert {
    pub part: Part,
    pub mlp: Mlp,
}

pub struct Router {
    pub dense: DenseId,
    /// Stands in for the norm before the experts.
    pub norm: Option<Norm>,
    pub choice: Choice,
    /// For each expert, what is added to its score when choosing, but not when weighing.
    pub choice_bias: Option<VectorId>,
    /// For each expert, what multiplies its weight.
    pub expert_scales: Option<VectorId>,
}

/// How a token's logits become its experts and their weights.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    pub scores: Scores,
    pub chosen: usize,
    pub groups: Option<Groups>,
    /// If the chosen weights are divided by their sum, what is added to that first.
    pub renormalise: Option<f32>,
    pub scale: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scores {
    Softmax,
    Sigmoid,
}

/// Experts fall into equal groups, and only those whose best two scores sum highest are eligible.
#[derive(Clone, Copy, Debug)]
pub struct Groups {
    pub count: usize,
    pub eligible: usize,
}
