//! Reading ordinary attention.

use anyhow::Result;

use crate::family::builder::Builder;
use crate::family::spec::{Attention, Columns, HeadNorm, Heads, Keys, Norm};
use crate::family::{Config, Rope};
use crate::fault::refuse;

pub struct AttentionPlan {
    pub heads: Heads,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub keys: KeyPlan,
    pub qk_norm: Option<QkNorm>,
    pub gate: Option<GatePlan>,
    pub window: Option<usize>,
    /// Rotary settings; none for a layer without positions.
    pub rope: Option<Config>,
    /// Whether the family can leave part of each head unrotated.
    pub partial_rotary: bool,
    pub scale: Option<f32>,
}

/// Where keys and values come from.
#[derive(Clone, Copy, PartialEq)]
pub enum KeyPlan {
    Separate,
    /// `qkv_proj`
    Fused,
    /// `k_proj` gives the values too.
    AsValues,
    /// From an earlier layer.
    Borrowed(usize),
}

#[derive(Clone, Copy, PartialEq)]
pub enum QkNorm {
    EachHead,
    AllHeads,
    Weightless,
}

#[derive(Clone, Copy, PartialEq)]
pub enum GatePlan {
    /// Each head's rows of `q_proj` hold its query and then its gate.
    InQueries,
    /// A module of this name, with this many outputs for each head.
    Own(&'static str, usize),
}

/// Whether `layer_types` marks a layer as sliding or, without that key, `by_rule` does.
pub fn slides(config: &Config, layer: usize, by_rule: bool) -> Result<bool> {
    Ok(match config.for_layer::<String>("layer_types", layer)?.as_deref() {
        None => by_rule,
        Some("sliding_attention") => true,
        Some("full_attention") => false,
        Some(other) => refuse!(Unsupported, "config key layer_types has {other}, which is not implemented"),
    })
}

/// The window of a layer that [`slides`].
pub fn sliding_window(config: &Config, layer: usize, by_rule: bool) -> Result<Option<usize>> {
    if slides(config, layer, by_rule)? { config.optional_size("sliding_window") } else { Ok(None) }
}

impl AttentionPlan {
    /// Llama's.
    pub fn new(model: &Builder) -> Result<Self> {
        let config = &model.config;
        let width = config.optional_size("head_dim")?;
        let bias = config.flag("attention_bias")?;
        Ok(Self {
            heads: config.heads(model.hidden, "num_attention_heads", "num_key_value_heads", width)?,
            qkv_bias: bias,
            output_bias: bias,
            keys: KeyPlan::Separate,
            qk_norm: None,
            gate: None,
            window: None,
            rope: Some(Rope::parameters(config)),
            partial_rotary: false,
            scale: None,
        })
    }

    /// For a family that has no biases, whatever its config says.
    pub fn without_biases(model: &Builder) -> Result<Self> {
        Ok(Self { qkv_bias: false, output_bias: false, ..Self::new(model)? })
    }

    pub fn read(&self, model: &mut Builder, at: &str) -> Result<Attention> {
        let heads = self.heads;
        let (queries, keys, gate) = self.projections(model, at)?;
        let output = model.dense(&format!("{at}.o_proj"), heads.query_width(), model.hidden, self.output_bias)?;
        let mut attention = Attention { gate, ..Attention::new(heads, queries, keys, output) };
        attention.weighing.window = self.window;
        if let Some(scale) = self.scale {
            attention.weighing.scale = scale;
        }
        if let Some(parameters) = &self.rope {
            let positions = model.config.size("max_position_embeddings")?;
            attention.rope = Some(Rope::read(parameters, heads.width, positions, self.partial_rotary)?);
        }
        attention.query_norm = self.norm(model, &format!("{at}.q_norm"), heads.query_width())?;
        if attention.lender().is_none() {
            attention.key_norm = self.norm(model, &format!("{at}.k_norm"), heads.key_width())?;
        }
        Ok(attention)
    }

    /// The queries, the keys and values, and the gate.
    fn projections(&self, model: &mut Builder, at: &str) -> Result<(Columns, Keys, Option<Columns>)> {
        let heads = self.heads;
        let mut project = |module: &str, outputs: usize, bias: bool| {
            let dense = model.dense(&format!("{at}.{module}"), model.hidden, outputs, bias)?;
            anyhow::Ok(Columns::all(dense, outputs))
        };
        if self.keys == KeyPlan::Fused {
            let widths = [heads.query_width(), heads.key_width(), heads.key_width()];
            let all = project("qkv_proj", widths.iter().sum(), self.qkv_bias)?;
            let [queries, keys, values] = Columns::split(all.dense, 1, widths);
            return Ok((queries, Keys::Own { keys, values }, None));
        }

        let (queries, gate) = match self.gate {
            Some(GatePlan::InQueries) => {
                let both = project("q_proj", 2 * heads.query_width(), self.qkv_bias)?;
                let [queries, gate] = Columns::split(both.dense, heads.query, [heads.width; 2]);
                (queries, Some(gate))
            }
            Some(GatePlan::Own(module, width)) => {
                let queries = project("q_proj", heads.query_width(), self.qkv_bias)?;
                (queries, Some(project(module, heads.query * width, false)?))
            }
            None => (project("q_proj", heads.query_width(), self.qkv_bias)?, None),
        };
        if let KeyPlan::Borrowed(layer) = self.keys {
            return Ok((queries, Keys::Borrowed(layer), gate));
        }
        let keys = project("k_proj", heads.key_width(), self.qkv_bias)?;
        let values = match self.keys {
            KeyPlan::AsValues => keys,
            _ => project("v_proj", heads.key_width(), self.qkv_bias)?,
        };
        Ok((queries, Keys::Own { keys, values }, gate))
    }

    /// `all` is the width of all the heads together.
    fn norm(&self, model: &mut Builder, module: &str, all: usize) -> Result<Option<HeadNorm>> {
        let Some(kind) = self.qk_norm else { return Ok(None) };
        let span = if kind == QkNorm::AllHeads { all } else { self.heads.width };
        let norm =
            if kind == QkNorm::Weightless { Norm::weightless(model.epsilon) } else { model.norm(module, span)? };
        Ok(Some(HeadNorm { norm, span, after_rope: false }))
    }
}
