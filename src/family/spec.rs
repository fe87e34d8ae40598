//! One description of a decoder, whatever family it came from.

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
    pub tables: Vec<Stored>,
    pub input: Input,
    pub layers: Vec<Layer>,
    pub output: Output,
    /// Whether the output head is the token embedding.
    pub tied: bool,
}

impl Spec {
    /// The input, each layer, the final norm and each block of the head, in the order they are used.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        let layers = self.layers.iter().map(|layer| &layer.part);
        [&self.input.part].into_iter().chain(layers).chain([&self.output.part]).chain(&self.output.head)
    }

    pub fn parameters(&self) -> usize {
        let tables = self.tables.iter().skip(self.tied.into());
        self.parts().flat_map(Part::tensors).chain(tables).map(Stored::elements).sum()
    }

    /// The length beyond which earlier positions change as a sequence grows, so that no cache can hold them.
    pub fn cache_limit(&self) -> usize {
        let ropes = self.layers.iter().filter_map(|layer| layer.attention.rope.as_ref()?.changes_after());
        ropes.chain(self.position_limit()).min().unwrap_or(usize::MAX)
    }

    /// The length beyond which the model cannot run at all.
    pub fn position_limit(&self) -> Option<usize> {
        self.input.positions.map(|_| self.max_positions)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct TableId(pub usize);
#[derive(Clone, Copy, Debug)]
pub struct DenseId(pub usize);
#[derive(Clone, Copy, Debug)]
pub struct VectorId(pub usize);

/// Weights that are loaded and dropped together, indexed by [`DenseId`] and [`VectorId`].
#[derive(Default)]
pub struct Part {
    pub denses: Vec<Dense>,
    pub vectors: Vec<Stored>,
}

impl Part {
    pub fn tensors(&self) -> impl Iterator<Item = &Stored> {
        let denses = self.denses.iter().flat_map(|dense| {
            let adapter = dense.adapter.iter().flat_map(|adapter| [&adapter.down, &adapter.up]);
            [&dense.weight].into_iter().chain(&dense.bias).chain(adapter)
        });
        denses.chain(&self.vectors)
    }
}

/// A linear map.
#[derive(Clone)]
pub struct Dense {
    /// `[outputs, inputs]`, or the reverse if `transposed`.
    pub weight: Stored,
    pub transposed: bool,
    pub bias: Option<Stored>,
    pub adapter: Option<Adapter>,
}

/// LoRA: `scale · up(down(x))` is added to the output.
#[derive(Clone)]
pub struct Adapter {
    pub down: Stored,
    pub up: Stored,
    pub scale: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct Norm {
    /// LayerNorm subtracts the mean; RMSNorm does not.
    pub centred: bool,
    pub epsilon: f32,
    pub gain: Option<VectorId>,
    /// Added to the stored gain: Gemma keeps its gains around zero.
    pub gain_offset: f32,
    pub bias: Option<VectorId>,
}

#[derive(Default)]
pub struct Input {
    pub part: Part,
    pub scale: Option<f32>,
    pub positions: Option<TableId>,
    pub nanochat: Option<NanochatInput>,
}

pub struct Output {
    pub part: Part,
    pub norm: Norm,
    /// The output head in blocks of rows, one dense each, so that all logits are never held at once.
    pub head: Vec<Part>,
    pub soft_cap: Option<f32>,
}

pub struct Layer {
    pub part: Part,
    pub attention: Attention,
    pub attention_norms: Norms,
    pub feed_forward: FeedForward,
    pub feed_forward_norms: Norms,
    /// Whether both sublayers read the layer's input, instead of running in sequence.
    pub parallel: bool,
    pub nanochat: NanochatLayer,
}

/// The norms around a sublayer.
#[derive(Clone, Copy)]
pub struct Norms {
    pub before: Option<Norm>,
    pub after: Option<Norm>,
}

impl Norms {
    pub fn before(norm: Norm) -> Self {
        Self { before: Some(norm), after: None }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub width: usize,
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

pub struct Attention {
    pub heads: Heads,
    pub qkv: Qkv,
    pub output: DenseId,
    pub scale: f32,
    /// How many keys a query sees, its own included.
    pub window: Option<usize>,
    pub rope: Option<Rope>,
    pub qk_norm: Option<QkNorm>,
}

impl Attention {
    /// Full causal attention with the usual scale and no positions.
    pub fn new(heads: Heads, qkv: Qkv, output: DenseId) -> Self {
        Self { heads, qkv, output, scale: (heads.width as f32).powf(-0.5), window: None, rope: None, qk_norm: None }
    }
}

#[derive(Clone, Copy)]
pub enum Qkv {
    Separate([DenseId; 3]),
    /// All queries, then all keys, then all values.
    Fused(DenseId),
    /// Query, key and value of the first head, then of the next.
    PerHead(DenseId),
}

#[derive(Clone, Copy)]
pub struct QkNorm {
    pub query: Norm,
    pub key: Norm,
    /// Over each head alone, or over all of them at once.
    pub per_head: bool,
    pub after_rope: bool,
}

pub enum FeedForward {
    Mlp(Mlp),
    Experts { router: DenseId, experts: Vec<Mlp>, chosen: usize, renormalise: bool },
}

/// `down(activation(first(x)) · gated(x))`
#[derive(Clone, Copy)]
pub struct Mlp {
    pub first: DenseId,
    pub gated: Option<DenseId>,
    pub down: DenseId,
    pub activation: Activation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Gelu,
    GeluTanh,
    QuickGelu,
    Silu,
    Relu,
    ReluSquared,
}

/// A learned gate: `gain · sigmoid(dense(first columns of x))`.
#[derive(Clone, Copy)]
pub struct Gate {
    pub dense: DenseId,
    pub columns: usize,
    pub gain: f32,
}

pub struct NanochatInput {
    pub norm: Norm,
    /// Mixes in the previous token's embedding.
    pub smear: Option<Gate>,
    pub bigrams: Option<TableId>,
    /// The layer whose output is subtracted at the end, and by how much.
    pub backout: Option<(usize, f32)>,
}

#[derive(Clone, Copy, Default)]
pub struct NanochatLayer {
    /// Weights of the stream, the first embedding and the bigram embedding at the layer's start.
    pub mix: Option<[f32; 3]>,
    pub value_embedding: Option<(TableId, Gate)>,
}
