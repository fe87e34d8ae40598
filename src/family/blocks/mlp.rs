//! Reading an MLP, which may be an expert.

use anyhow::Result;

use crate::family::builder::Builder;
use crate::family::spec::{Activation, Columns, Dense, Gating, Mlp, Part};

#[derive(Clone, Copy)]
pub struct MlpPlan {
    /// The width of what goes in and comes out.
    pub hidden: usize,
    pub width: usize,
    pub bias: bool,
    pub layout: MlpLayout,
    pub activation: Activation,
}

/// What comes before `down_proj`.
#[derive(Clone, Copy, PartialEq)]
pub enum MlpLayout {
    /// `gate_proj` and `up_proj`.
    Separate,
    /// `gate_up_proj`, with the gate first.
    Fused,
    /// `gate_up_proj`, with the gate in the even outputs, and [`Gating::Clamped`] for the activation.
    Clamped { limit: f32, slope: f32 },
    /// `up_proj` alone.
    Ungated,
}

impl MlpPlan {
    /// Llama's.
    pub fn new(model: &Builder) -> Result<Self> {
        Self::of_width(model, model.config.size("intermediate_size")?)
    }

    pub fn of_width(model: &Builder, width: usize) -> Result<Self> {
        Ok(Self {
            hidden: model.hidden,
            width,
            bias: false,
            layout: MlpLayout::Separate,
            activation: model.activation()?,
        })
    }

    pub fn read(&self, model: &mut Builder, at: &str) -> Result<Mlp> {
        let denses = self.read_denses(model, at)?;
        Ok(self.assemble(denses, &mut model.claims.part))
    }

    /// The name, inputs and outputs of each of its matrices, in order.
    pub fn matrices(&self) -> Vec<(&'static str, usize, usize)> {
        let (hidden, width) = (self.hidden, self.width);
        let mut matrices = match self.layout {
            MlpLayout::Separate => vec![("gate_proj", hidden, width), ("up_proj", hidden, width)],
            MlpLayout::Fused | MlpLayout::Clamped { .. } => vec![("gate_up_proj", hidden, 2 * width)],
            MlpLayout::Ungated => vec![("up_proj", hidden, width)],
        };
        matrices.push(("down_proj", width, hidden));
        matrices
    }

    pub fn read_denses(&self, model: &mut Builder, at: &str) -> Result<Vec<Dense>> {
        let read = |(name, inputs, outputs)| model.read_dense(&format!("{at}.{name}"), inputs, outputs, self.bias);
        self.matrices().into_iter().map(read).collect()
    }

    /// `denses` are those of [`Self::matrices`].
    pub fn assemble(&self, denses: Vec<Dense>, part: &mut Part) -> Mlp {
        let ids: Vec<_> = denses.into_iter().map(|dense| part.add(dense)).collect();
        let (first, down) = (ids[0], ids[ids.len() - 1]);
        let activated = Gating::By(self.activation);
        let ([gate, up], gating) = match self.layout {
            MlpLayout::Ungated => return Mlp::Plain { up: first, activation: self.activation, down },
            MlpLayout::Separate => ([first, ids[1]].map(|id| Columns::all(id, self.width)), activated),
            MlpLayout::Fused => (Columns::split(first, 1, [self.width; 2]), activated),
            MlpLayout::Clamped { limit, slope } => {
                (Columns::split(first, self.width, [1, 1]), Gating::Clamped { limit, slope })
            }
        };
        Mlp::Gated { gate, up, gating, down }
    }
}
