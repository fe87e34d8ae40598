//! Gemma 4: heads that differ by layer, borrowed keys and values, inputs for each layer, and experts beside the MLP.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::{Value, json};

use super::blocks::{AttentionPlan, ExpertPlan, KeyPlan, MlpPlan, QkNorm, slides, softmax_router};
use super::builder::{Builder, NORMS_AROUND};
use super::spec::{Attention, Dense, FeedForward, HeadNorm, Heads, LayerInput, Norm, Norms, SecondEmbedding};
use super::{Config, Rope, Source, Spec, gemma, names};
use crate::fault::{fault, refuse};
use crate::weights::Stored;

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    decoder(&config.with_defaults(json!({"sliding_window": 512, "hidden_size_per_layer_input": 256})), source)
}

pub(super) fn unified(config: &Config, source: Source) -> Result<Spec> {
    let mut config = config.with_defaults(json!({"sliding_window": 1024, "max_position_embeddings": 262_144}));
    config.0["hidden_size_per_layer_input"].take();
    config.0["enable_moe_block"].take();
    decoder(&config, source)
}

fn decoder(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_defaults(json!({
        "vocab_size": 262_144, "vocab_size_per_layer_input": 262_144, "num_hidden_layers": 30, "global_head_dim": 512,
    }));
    let config = &config.or_where_null(json!({"rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    }}));
    let borrowers = config.optional("num_kv_shared_layers")?.unwrap_or(0);
    let first_borrower = config.size("num_hidden_layers")?.saturating_sub(borrowers);
    let source = source.without(|name| is_unused_key_weight(name, first_borrower));
    let mut model = gemma::builder("Gemma 4", config, source)?;
    let inputs = LayerInputs::read(&mut model)?;

    for layer in 0..model.depth {
        let attention = attention(&mut model, layer, first_borrower)?;
        let mut mlp = MlpPlan::new(&model)?;
        if layer >= first_borrower && config.flag("use_double_wide_mlp")? {
            mlp.width *= 2;
        }
        let mut feed_forward = mlp.read(&mut model, "mlp")?.into();
        if config.flag("enable_moe_block")? {
            add_experts(&mut model, &mut feed_forward)?;
        }
        let input = inputs.as_ref().map(|inputs| inputs.for_layer(&mut model, layer)).transpose()?;
        let gain = model.vector("layer_scalar", &[1])?;
        let built = model.push(vec![attention.into()], feed_forward, NORMS_AROUND)?;
        built.reentry.after = input;
        built.gain = Some(gain);
    }
    model.finish()
}

/// Published files have these even in layers that borrow their keys and values.
fn is_unused_key_weight(name: &str, first_borrower: usize) -> bool {
    let Some((layer, rest)) = names::in_layer(name) else { return false };
    let modules = ["self_attn.k_proj.", "self_attn.v_proj.", "self_attn.k_norm.", "self_attn.v_norm."];
    layer >= first_borrower && modules.iter().any(|module| rest.starts_with(module))
}

/// The last layer never slides, whatever the config says.
fn is_sliding(model: &Builder, layer: usize) -> Result<bool> {
    Ok(slides(&model.config, layer, !(layer + 1).is_multiple_of(6))? && layer + 1 < model.depth)
}

fn heads(model: &Builder, layer: usize) -> Result<Heads> {
    let config = &model.config;
    let mut own = Config(json!({}));
    if config.0.get("per_layer_config").is_some() {
        let listed: BTreeMap<String, Value> = config.optional("per_layer_config")?.unwrap_or_default();
        if let Some((_, settings)) = listed.into_iter().find(|(key, _)| key.parse() == Ok(layer)) {
            own = Config(settings);
            own.only(&["head_dim", "num_key_value_heads"])?;
        }
    } else if !is_sliding(model, layer)? {
        own.0["head_dim"] = config.size("global_head_dim")?.into();
        if let Some(count) = config.optional_size("num_global_key_value_heads")?
            && config.flag("attention_k_eq_v")?
        {
            own.0["num_key_value_heads"] = count.into();
        }
    }
    let own = own.with_defaults(config.0.clone());
    own.heads(model.hidden, "num_attention_heads", "num_key_value_heads", Some(own.size("head_dim")?))
}

fn attention(model: &mut Builder, layer: usize, first_borrower: usize) -> Result<Attention> {
    let (config, sliding) = (&model.config, is_sliding(model, layer)?);
    let heads = heads(model, layer)?;
    let mut plan =
        AttentionPlan { heads, qk_norm: Some(QkNorm::EachHead), scale: Some(1.0), ..AttentionPlan::new(model)? };
    if sliding {
        plan.window = config.optional_size("sliding_window")?;
        plan.rope = Some(Rope::of_sliding_layers(config, 1e4)?);
    } else {
        plan.rope = Some(Rope::of_full_layers(config, 1e6)?);
    }
    if layer >= first_borrower {
        plan.keys = KeyPlan::Borrowed(lender(model, layer, first_borrower)?);
    } else if !sliding && config.flag("attention_k_eq_v")? {
        plan.keys = KeyPlan::AsValues;
    }
    let value_norm = HeadNorm { norm: Norm::weightless(model.epsilon), span: heads.width, after_rope: false };
    Ok(Attention { value_norm: Some(value_norm), ..plan.read(model, "self_attn")? })
}

/// The last layer of the same type that has keys and values of its own.
fn lender(model: &Builder, layer: usize, first_borrower: usize) -> Result<usize> {
    for earlier in (0..first_borrower).rev() {
        if is_sliding(model, earlier)? == is_sliding(model, layer)? {
            if heads(model, earlier)? != heads(model, layer)? {
                refuse!(
                    Unsupported,
                    "config key per_layer_config gives layer {layer} other heads than layer {earlier}"
                );
            }
            return Ok(earlier);
        }
    }
    Err(fault!(Unsupported, "config key num_kv_shared_layers leaves layer {layer} no keys to share"))
}

fn add_experts(model: &mut Builder, feed_forward: &mut FeedForward) -> Result<()> {
    let (hidden, count) = (model.hidden, model.config.size("num_experts")?);
    let mut router = softmax_router(model, "router.proj", count, "top_k_experts", false)?;
    model.dense_mut(router.dense).input_scale = (hidden as f32).powf(-0.5);
    router.norm =
        Some(Norm { gain: Some(model.vector("router.scale", &[hidden])?), ..Norm::weightless(model.epsilon) });
    router.expert_scales = Some(model.vector("router.per_expert_scale", &[count])?);
    let plan = ExpertPlan::new(model, count, model.config.size("moe_intermediate_size")?)?;
    let mut experts = plan.read(model, "experts", router)?;
    experts.norms = Norms {
        before: Some(model.norm("pre_feedforward_layernorm_2", hidden)?),
        after: Some(model.norm("post_feedforward_layernorm_2", hidden)?),
    };
    feed_forward.mlp_norm = Some(model.norm("post_feedforward_layernorm_1", hidden)?);
    feed_forward.experts = Some(experts);
    Ok(())
}

/// What makes the inputs of all layers, side by side.
struct LayerInputs {
    width: usize,
    projection: Dense,
    norm_gain: Stored,
}

impl LayerInputs {
    fn read(model: &mut Builder) -> Result<Option<Self>> {
        if model.config.optional("hidden_size_per_layer_input")?.unwrap_or(0usize) == 0 {
            return Ok(None);
        }
        let width = model.config.size("hidden_size_per_layer_input")?;
        let (rows, all) = (model.config.size("vocab_size_per_layer_input")?, model.depth * width);
        let table = model.claims.table("embed_tokens_per_layer", rows, all)?;
        model.input.second = Some(SecondEmbedding { table, by_bigram: false });
        let mut projection = model.claims.read_dense("per_layer_model_projection", model.hidden, all, false)?;
        projection.output_scale = (model.hidden as f32).powf(-0.5);
        Ok(Some(Self {
            width,
            projection,
            norm_gain: model.claims.take("per_layer_projection_norm.weight", &[width])?,
        }))
    }

    fn for_layer(&self, model: &mut Builder, layer: usize) -> Result<LayerInput> {
        let (hidden, width) = (model.hidden, self.width);
        let gain = model.claims.part.add_vector(self.norm_gain.clone());
        let output = model.dense("per_layer_projection", width, hidden, false)?;
        model.dense_mut(output).input_scale = std::f32::consts::FRAC_1_SQRT_2;
        Ok(LayerInput {
            from_first: model.claims.part.add(self.projection.rows(layer * width..(layer + 1) * width)),
            first_norm: Norm { gain: Some(gain), ..Norm::weightless(model.epsilon) },
            second_start: layer * width,
            second_scale: (width as f32).sqrt(),
            gate: model.dense("per_layer_input_gate", hidden, width, false)?,
            activation: model.activation()?,
            output,
            output_norm: model.norm("post_per_layer_input_norm", hidden)?,
        })
    }
}
