//! Llama, and the builder for every family that is a variation of it.

use anyhow::Result;
use serde_json::json;

use super::claims::{Body, Claims};
use super::config::Config;
use super::spec::{Attention, DenseId, FeedForward, Heads, Layer, Mlp, Norm, Norms, QkNorm, Qkv, Spec};
use super::{Rope, Source};
use crate::fault::refuse;

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let variant = Variant { mlp_bias: config.flag("mlp_bias")?, ..Variant::new("Llama", config)? };
    variant.build(config, source, |_, _| Ok(()))
}

/// How a family differs from Llama in all its layers.
pub(super) struct Variant {
    pub family: &'static str,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub mlp_bias: bool,
    /// Whether `qkv_proj` and `gate_up_proj` stand for the separate projections.
    pub fused: bool,
    pub partial_rotary: bool,
    pub qk_norm: Option<NormOver>,
    /// The norms before and after attention, and before and after the feed-forward.
    pub norms: [Option<&'static str>; 4],
    pub gain_offset: f32,
    pub activation_key: &'static str,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum NormOver {
    EachHead,
    AllHeads,
}

/// How one layer differs. A family's closure edits it.
pub(super) struct LayerPlan {
    pub window: Option<usize>,
    /// Rotary settings; none for a layer without positions.
    pub rope: Option<Config>,
    pub scale: Option<f32>,
    pub experts: Option<ExpertPlan>,
}

pub(super) struct ExpertPlan {
    pub count: usize,
    pub chosen: usize,
    pub width: usize,
    pub renormalise: bool,
}

/// The window of a layer that `layer_types` marks as sliding or, without that key, that `by_rule` does.
pub(super) fn sliding_window(config: &Config, layer: usize, by_rule: bool) -> Result<Option<usize>> {
    let slides = match config.for_layer::<String>("layer_types", layer)?.as_deref() {
        None => by_rule,
        Some("sliding_attention") => true,
        Some("full_attention") => false,
        Some(other) => refuse!(Unsupported, "config key layer_types has {other}, which is not implemented"),
    };
    Ok(config.optional_size("sliding_window")?.filter(|_| slides))
}

impl Variant {
    pub fn new(family: &'static str, config: &Config) -> Result<Self> {
        let bias = config.flag("attention_bias")?;
        Ok(Self {
            family,
            qkv_bias: bias,
            output_bias: bias,
            mlp_bias: false,
            fused: false,
            partial_rotary: false,
            qk_norm: None,
            norms: [Some("input_layernorm"), None, Some("post_attention_layernorm"), None],
            gain_offset: 0.0,
            activation_key: "hidden_act",
        })
    }

    pub fn build(
        &self,
        config: &Config,
        source: Source,
        plan_layer: impl Fn(usize, &mut LayerPlan) -> Result<()>,
    ) -> Result<Spec> {
        let config = &config.with_defaults(
            json!({"hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}),
        );
        let hidden = config.size("hidden_size")?;
        let mut builder = Builder {
            variant: self,
            config,
            claims: Claims::new(source, "embed_tokens")?,
            hidden,
            heads: config.heads(
                hidden,
                "num_attention_heads",
                "num_key_value_heads",
                config.optional_size("head_dim")?,
            )?,
        };
        builder.claims.embedding(config.size("vocab_size")?, hidden)?;
        let mut layers = Vec::new();
        for index in 0..config.size("num_hidden_layers")? {
            let mut plan = LayerPlan { window: None, rope: Some(Rope::parameters(config)), scale: None, experts: None };
            plan_layer(index, &mut plan)?;
            layers.push(builder.layer(&format!("layers.{index}"), &plan)?);
        }
        let norm = builder.norm("norm", hidden)?;
        let (positions, tied) = (config.size("max_position_embeddings")?, config.flag("tie_word_embeddings")?);
        builder.claims.finish(Body::new(self.family, positions, layers, norm, tied))
    }
}

struct Builder<'a> {
    variant: &'a Variant,
    config: &'a Config,
    claims: Claims,
    hidden: usize,
    heads: Heads,
}

impl Builder<'_> {
    fn norm(&mut self, module: &str, width: usize) -> Result<Norm> {
        let norm = self.claims.rms_norm(module, width, self.config.get("rms_norm_eps")?)?;
        Ok(Norm { gain_offset: self.variant.gain_offset, ..norm })
    }

    fn layer(&mut self, at: &str, plan: &LayerPlan) -> Result<Layer> {
        let [a, b, c, d] =
            self.variant.norms.map(|name| name.map(|name| self.norm(&format!("{at}.{name}"), self.hidden)).transpose());
        let mlp = format!("{at}.mlp");
        Ok(Layer {
            attention: self.attention(&format!("{at}.self_attn"), plan)?,
            attention_norms: Norms { before: a?, after: b? },
            feed_forward: match &plan.experts {
                Some(experts) => self.experts(&mlp, experts)?,
                None => FeedForward::Mlp(self.mlp(&mlp, self.config.size("intermediate_size")?)?),
            },
            feed_forward_norms: Norms { before: c?, after: d? },
            parallel: false,
            nanochat: Default::default(),
            part: self.claims.part(),
        })
    }

    fn attention(&mut self, at: &str, plan: &LayerPlan) -> Result<Attention> {
        let (variant, heads, hidden) = (self.variant, self.heads, self.hidden);
        let (queries, keys) = (heads.query_width(), heads.key_width());
        let mut projection =
            |name: &str, outputs| self.claims.dense(&format!("{at}.{name}"), hidden, outputs, variant.qkv_bias);
        let qkv = if variant.fused {
            Qkv::Fused(projection("qkv_proj", queries + 2 * keys)?)
        } else {
            Qkv::Separate([projection("q_proj", queries)?, projection("k_proj", keys)?, projection("v_proj", keys)?])
        };
        let output = self.claims.dense(&format!("{at}.o_proj"), queries, hidden, variant.output_bias)?;
        let mut attention = Attention { window: plan.window, ..Attention::new(heads, qkv, output) };
        attention.scale = plan.scale.unwrap_or(attention.scale);
        if let Some(parameters) = &plan.rope {
            let positions = self.config.size("max_position_embeddings")?;
            attention.rope = Some(Rope::read(parameters, heads.width, positions, variant.partial_rotary)?);
        }
        if let Some(over) = variant.qk_norm {
            let per_head = over == NormOver::EachHead;
            let mut norm =
                |name: &str, all| self.norm(&format!("{at}.{name}"), if per_head { heads.width } else { all });
            attention.qk_norm = Some(QkNorm {
                query: norm("q_norm", queries)?,
                key: norm("k_norm", keys)?,
                per_head,
                after_rope: false,
            });
        }
        Ok(attention)
    }

    fn mlp(&mut self, at: &str, width: usize) -> Result<Mlp> {
        let (hidden, bias) = (self.hidden, self.variant.mlp_bias);
        let mut dense =
            |name: &str, inputs, outputs| self.claims.read_dense(&format!("{at}.{name}"), inputs, outputs, bias);
        let down = dense("down_proj", width, hidden)?;
        let [gate, up] = if self.variant.fused {
            let both = dense("gate_up_proj", hidden, 2 * width)?;
            [both.rows(0..width), both.rows(width..2 * width)]
        } else {
            [dense("gate_proj", hidden, width)?, dense("up_proj", hidden, width)?]
        };
        let ids = [gate, up, down].map(|dense| self.claims.add(dense));
        self.gated(ids)
    }

    fn gated(&self, [first, up, down]: [DenseId; 3]) -> Result<Mlp> {
        Ok(Mlp { first, gated: Some(up), down, activation: self.config.activation(self.variant.activation_key)? })
    }

    fn experts(&mut self, at: &str, plan: &ExpertPlan) -> Result<FeedForward> {
        let &ExpertPlan { count, chosen, width, renormalise } = plan;
        let router = self.claims.dense(&format!("{at}.gate"), self.hidden, count, false)?;
        let stacked = format!("{at}.experts.gate_up_proj");
        let experts = if self.claims.shape_of(&stacked).is_some() {
            // A raw state dict of transformers 5 stacks the experts.
            let both = self.claims.take(&stacked, &[count, 2 * width, self.hidden])?;
            let down = self.claims.take(&format!("{at}.experts.down_proj"), &[count, self.hidden, width])?;
            let expert = |index| {
                let weights =
                    [both.entry(index).narrow(0..width), both.entry(index).narrow(width..2 * width), down.entry(index)];
                let ids = weights.map(|weight| {
                    self.claims.add(super::spec::Dense { weight, transposed: false, bias: None, adapter: None })
                });
                self.gated(ids)
            };
            (0..count).map(expert).collect::<Result<_>>()?
        } else {
            (0..count).map(|index| self.mlp(&format!("{at}.experts.{index}"), width)).collect::<Result<_>>()?
        };
        Ok(FeedForward::Experts { router, experts, chosen: chosen.min(count), renormalise })
    }
}
