//! One description of a decoder, whatever family it came from.

mod adapter;
mod attention;
mod feed_forward;
mod part;
mod recurrent;
mod reentry;

pub use adapter::*;
pub use attention::*;
pub use feed_forward::*;
pub use part::*;
pub use recurrent::*;
pub use reentry::*;

use super::rope::Rope;
use crate::weights::Stored;

pub struct Spec {
    /// The family's name, for people.
    pub family: String,
    pub hidden: usize,
    /// Rows in the softmax, which may be more than the tokenizer has.
    pub vocabulary: usize,
    /// The longest sequence that the model is made for.
    pub max_positions: usize,
    /// Lookup tables, indexed by [`TableId`]. The first is the token embedding.
    pub tables: Vec<Lookup>,
    pub input: Input,
    pub layers: Vec<Layer>,
    pub output: Output,
    /// Whether the output head is the token embedding.
    pub tied: bool,
}

impl Spec {
    /// The input, each layer, the final norm and each block of the head, in the order they are used. The experts come
    /// last, since a token needs few of them.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        let layers = self.layers.iter().map(|layer| &layer.part);
        let experts = self.layers.iter().flat_map(Layer::experts).map(|expert| &expert.part);
        [&self.input.part].into_iter().chain(layers).chain([&self.output.part]).chain(&self.output.head).chain(experts)
    }

    /// Where a layer's first expert is in [`Self::parts`].
    pub fn first_expert_part(&self, layer: usize) -> usize {
        let earlier: usize = self.layers[..layer].iter().map(|layer| layer.experts().len()).sum();
        2 + self.layers.len() + self.output.head.len() + earlier
    }

    pub fn parameters(&self) -> usize {
        let tables = self.tables.iter().skip(self.tied.into()).map(|table| &table.rows);
        let on_tables = self.tables.iter().filter_map(|table| table.adapter.as_ref());
        let adapters = self.parts().flat_map(Part::adapters).chain(on_tables).map(Adapter::elements);
        self.parts().flat_map(Part::tensors).chain(tables).map(Stored::elements).chain(adapters).sum()
    }

    pub fn mixers(&self) -> impl Iterator<Item = &Mixer> {
        self.layers.iter().flat_map(|layer| &layer.mixers)
    }

    /// Whether a later layer attends to this one's keys and values.
    pub fn lends_keys(&self, layer: usize) -> bool {
        self.mixers().any(|mixer| matches!(mixer, Mixer::Attention(attention) if attention.lender() == Some(layer)))
    }

    /// The length beyond which earlier positions change as a sequence grows, so that no cache can hold them.
    pub fn cache_limit(&self) -> usize {
        let ropes = self.mixers().filter_map(|mixer| mixer.rope()?.changes_after());
        ropes.chain(self.position_limit()).min().unwrap_or(usize::MAX)
    }

    /// The length beyond which the model cannot run at all.
    pub fn position_limit(&self) -> Option<usize> {
        self.input.positions.map(|_| self.max_positions)
    }
}

#[derive(Default)]
pub struct Input {
    pub part: Part,
    pub norm: Option<Norm>,
    /// Mixes in the previous token's embedding.
    pub smear: Option<Gate>,
    pub scale: Option<f32>,
    pub positions: Option<TableId>,
    pub second: Option<SecondEmbedding>,
}

pub struct Output {
    pub part: Part,
    /// The layer whose output is subtracted before the norm, and by how much.
    pub backout: Option<(usize, f32)>,
    pub norm: Norm,
    /// The output head in blocks of rows, one dense each, so that all logits are never held at once.
    pub head: Vec<Part>,
    pub soft_cap: Option<f32>,
}

/// Mixers and then a feed-forward, each added to the stream. Either may be absent.
#[derive(Default)]
pub struct Layer {
    pub part: Part,
    /// They read the same input, and their outputs are summed.
    pub mixers: Vec<Mixer>,
    pub mixer_norms: Norms,
    pub feed_forward: FeedForward,
    pub feed_forward_norms: Norms,
    /// Whether the feed-forward, which then has no experts, reads the layer's input as the mixers do.
    pub parallel: bool,
    /// Multiplies what each of the two adds to the stream.
    pub residual_scale: Option<f32>,
    pub reentry: Reentry,
    /// One number, which multiplies the layer's result.
    pub gain: Option<VectorId>,
}

impl Layer {
    pub fn experts(&self) -> &[Expert] {
        self.feed_forward.experts.as_ref().map_or(&[], |experts| &experts.each)
    }
}

/// What lets a token see those before it.
pub enum Mixer {
    Attention(Box<Attention>),
    Latent(Box<LatentAttention>),
    DeltaRule(Box<DeltaRule>),
    Mamba(Box<Mamba>),
    Convolution(Box<ShortConvolution>),
}

impl Mixer {
    pub fn rope(&self) -> Option<&Rope> {
        match self {
            Self::Attention(attention) => attention.rope.as_ref(),
            Self::Latent(attention) => Some(&attention.rope),
            Self::DeltaRule(_) | Self::Mamba(_) | Self::Convolution(_) => None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// LayerNorm subtracts the mean; RMSNorm does not.
    pub centred: bool,
    pub epsilon: f32,
    pub gain: Option<VectorId>,
    /// Added to the stored gain: some families keep their gains around zero.
    pub gain_offset: f32,
    pub bias: Option<VectorId>,
}

impl Norm {
    pub const fn weightless(epsilon: f32) -> Self {
        Self { centred: false, epsilon, gain: None, gain_offset: 0.0, bias: None }
    }
}

/// The norms around a sublayer.
#[derive(Clone, Copy, Default)]
pub struct Norms {
    pub before: Option<Norm>,
    pub after: Option<Norm>,
}

impl Norms {
    pub fn before(norm: Norm) -> Self {
        Self { before: Some(norm), after: None }
    }
}

/// Some of a linear map's outputs. They fall into `groups` equal runs, and these are at the same place in each.
#[derive(Clone, Copy, Debug)]
pub struct Columns {
    pub dense: DenseId,
    pub groups: usize,
    pub start: usize,
    pub width: usize,
}

impl Columns {
    pub fn all(dense: DenseId, width: usize) -> Self {
        Self { dense, groups: 1, start: 0, width }
    }

    /// Cuts each group into pieces of these widths.
    pub fn split<const N: usize>(dense: DenseId, groups: usize, widths: [usize; N]) -> [Self; N] {
        let mut end = 0;
        widths.map(|width| {
            end += width;
            Self { dense, groups, start: end - width, width }
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Gelu,
    GeluTanh,
    QuickGelu,
    Silu,
    Relu,
    ReluSquared,
    Sigmoid,
}
