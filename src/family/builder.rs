//! The frame of a decoder with Llama's names. A family reads its blocks into it, layer by layer.

use anyhow::Result;
use serde_json::json;

use super::claims::{Body, Claims};
use super::spec::{Activation, Dense, DenseId, FeedForward, Input, Layer, Mixer, Norm, Norms, Spec, VectorId};
use super::{Config, Source};

/// The norms before and after the mixers, and before and after the feed-forward.
pub(super) type NormNames = [Option<&'static str>; 4];

pub(super) const NORMS_BEFORE: NormNames = [Some("input_layernorm"), None, Some("post_attention_layernorm"), None];
pub(super) const NORMS_AFTER: NormNames =
    [None, Some("post_attention_layernorm"), None, Some("post_feedforward_layernorm")];
pub(super) const NORMS_AROUND: NormNames = [
    Some("input_layernorm"),
    Some("post_attention_layernorm"),
    Some("pre_feedforward_layernorm"),
    Some("post_feedforward_layernorm"),
];

pub(super) struct Builder {
    family: &'static str,
    /// With Llama's defaults for what the family gave none.
    pub config: Config,
    pub claims: Claims,
    pub hidden: usize,
    pub depth: usize,
    /// Of every norm that is read from now on.
    pub epsilon: f32,
    pub gain_offset: f32,
    pub activation_key: &'static str,
    pub input: Input,
    pub logit_scale: f32,
    pub logit_cap: Option<f32>,
    layers: Vec<Layer>,
}

impl Builder {
    pub fn new(family: &'static str, config: &Config, source: Source) -> Result<Self> {
        let config = config.with_defaults(
            json!({"hidden_act": "silu", "max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 1e4}),
        );
        let hidden = config.size("hidden_size")?;
        let mut claims = Claims::new(source, "embed_tokens")?;
        claims.embedding(config.size("vocab_size")?, hidden)?;
        Ok(Self {
            family,
            claims,
            hidden,
            depth: config.size("num_hidden_layers")?,
            epsilon: config.get("rms_norm_eps")?,
            gain_offset: 0.0,
            activation_key: "hidden_act",
            input: Input::default(),
            logit_scale: 1.0,
            logit_cap: None,
            layers: Vec::new(),
            config,
        })
    }

    pub fn activation(&self) -> Result<Activation> {
        self.config.activation(self.activation_key)
    }

    /// The whole name of something in the layer that is being read. The methods below take names within that layer.
    pub fn at(&self, name: &str) -> String {
        format!("layers.{}.{name}", self.layers.len())
    }

    pub fn read_dense(&mut self, module: &str, inputs: usize, outputs: usize, bias: bool) -> Result<Dense> {
        self.claims.read_dense(&self.at(module), inputs, outputs, bias)
    }

    pub fn dense(&mut self, module: &str, inputs: usize, outputs: usize, bias: bool) -> Result<DenseId> {
        self.claims.dense(&self.at(module), inputs, outputs, bias)
    }

    /// One that was read for this layer, to set its scales.
    pub fn dense_mut(&mut self, id: DenseId) -> &mut Dense {
        &mut self.claims.part.denses[id.0]
    }

    pub fn vector(&mut self, name: &str, shape: &[usize]) -> Result<VectorId> {
        self.claims.vector(&self.at(name), shape)
    }

    pub fn norm(&mut self, module: &str, width: usize) -> Result<Norm> {
        let norm = self.claims.rms_norm(&self.at(module), width, self.epsilon)?;
        Ok(Norm { gain_offset: self.gain_offset, ..norm })
    }

    fn norms(&mut self, before: Option<&str>, after: Option<&str>) -> Result<Norms> {
        Ok(Norms {
            before: before.map(|module| self.norm(module, self.hidden)).transpose()?,
            after: after.map(|module| self.norm(module, self.hidden)).transpose()?,
        })
    }

    /// Ends the layer, which takes all that was claimed since the last.
    pub fn push(&mut self, mixers: Vec<Mixer>, feed_forward: FeedForward, names: NormNames) -> Result<&mut Layer> {
        let mixer_norms = self.norms(names[0], names[1])?;
        let feed_forward_norms = self.norms(names[2], names[3])?;
        let part = self.claims.take_part();
        Ok(self.layers.push_mut(Layer {
            part,
            mixers,
            mixer_norms,
            feed_forward,
            feed_forward_norms,
            ..Layer::default()
        }))
    }

    pub fn finish(self) -> Result<Spec> {
        self.finish_with("norm")
    }

    /// `module` is the final norm.
    pub fn finish_with(mut self, module: &str) -> Result<Spec> {
        let norm = Norm { gain_offset: self.gain_offset, ..self.claims.rms_norm(module, self.hidden, self.epsilon)? };
        let positions = self.config.size("max_position_embeddings")?;
        let tied = self.config.flag("tie_word_embeddings")?;
        self.claims.finish(Body {
            input: self.input,
            logit_scale: self.logit_scale,
            soft_cap: self.logit_cap,
            ..Body::new(self.family, positions, self.layers, norm, tied)
        })
    }
}
