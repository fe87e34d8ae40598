//! Qwen2, Qwen3 and Qwen3-MoE, and the decoders of the vision models that are built on them.

use anyhow::Result;
use serde_json::json;

use super::blocks::{AttentionPlan, ExpertPlan, MlpPlan, QkNorm, Stacking, sliding_window, softmax_router};
use super::builder::{Builder, NORMS_BEFORE};
use super::{Config, Source, Spec};

fn with_defaults(config: &Config) -> Config {
    config.with_defaults(json!({
        "num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28,
    }))
}

pub(super) fn qwen2(config: &Config, source: Source) -> Result<Spec> {
    with_biases(Builder::new("Qwen2", &with_defaults(config), source)?)
}

pub(super) fn qwen2_5_vl(config: &Config, source: Source) -> Result<Spec> {
    let config = config.with_defaults(
        json!({"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_window_layers": 80}),
    );
    with_biases(Builder::new("Qwen2.5-VL", &with_defaults(&config), source)?)
}

pub(super) fn qwen3(config: &Config, source: Source) -> Result<Spec> {
    with_norms(Builder::new("Qwen3", &with_defaults(config).with_defaults(json!({"head_dim": 128})), source)?)
}

pub(super) fn qwen3_vl(config: &Config, source: Source) -> Result<Spec> {
    with_norms(Builder::new("Qwen3-VL", &vision_decoder(config).with_defaults(json!({"head_dim": 128})), source)?)
}

pub(super) fn qwen3_moe(config: &Config, source: Source) -> Result<Spec> {
    let config = with_defaults(&config.with_defaults(json!({"num_key_value_heads": 4, "num_experts_per_tok": 8})));
    with_experts(Builder::new("Qwen3-MoE", &config, source)?, Stacking::OutputsFirst)
}

pub(super) fn qwen3_vl_moe(config: &Config, source: Source) -> Result<Spec> {
    let mut config =
        vision_decoder(&config.with_defaults(json!({"num_key_value_heads": 16, "num_experts_per_tok": 4})));
    config.0["norm_topk_prob"] = true.into();
    with_experts(Builder::new("Qwen3-VL-MoE", &config, source)?, Stacking::Either)
}

/// Those of Qwen3's vision models have no windows, whatever their config says.
fn vision_decoder(config: &Config) -> Config {
    let mut config =
        with_defaults(&config.with_defaults(json!({"max_position_embeddings": 128_000, "rope_theta": 5e5})));
    config.0["use_sliding_window"] = false.into();
    config
}

fn with_biases(model: Builder) -> Result<Spec> {
    let plan = AttentionPlan { qkv_bias: true, output_bias: false, ..AttentionPlan::new(&model)? };
    dense(model, plan)
}

fn with_norms(model: Builder) -> Result<Spec> {
    let plan = AttentionPlan { qk_norm: Some(QkNorm::EachHead), ..AttentionPlan::new(&model)? };
    dense(model, plan)
}

fn dense(mut model: Builder, mut plan: AttentionPlan) -> Result<Spec> {
    for layer in 0..model.depth {
        if model.config.flag("use_sliding_window")? {
            plan.window = sliding_window(&model.config, layer, layer >= model.config.get("max_window_layers")?)?;
        }
        let attention = plan.read(&mut model, "self_attn")?;
        let mlp = MlpPlan::new(&model)?.read(&mut model, "mlp")?;
        model.push(vec![attention.into()], mlp.into(), NORMS_BEFORE)?;
    }
    model.finish()
}

fn with_experts(mut model: Builder, stacking: Stacking) -> Result<Spec> {
    let config = &model.config.with_alias("num_local_experts", "num_experts");
    let mut plan = AttentionPlan { qk_norm: Some(QkNorm::EachHead), ..AttentionPlan::new(&model)? };
    if config.flag("use_sliding_window")? {
        plan.window = config.optional_size("sliding_window")?;
    }
    for layer in 0..model.depth {
        let attention = plan.read(&mut model, "self_attn")?;
        let feed_forward = if has_experts(config, layer)? {
            let (count, width) = (config.size("num_experts")?, config.size("moe_intermediate_size")?);
            let mut router = softmax_router(&mut model, "mlp.gate", count, "num_experts_per_tok", false)?;
            if !config.flag("norm_topk_prob")? {
                router.choice.renormalise = None;
            }
            let experts = ExpertPlan { stacking, ..ExpertPlan::new(&model, count, width)? };
            experts.read(&mut model, "mlp.experts", router)?.into()
        } else {
            MlpPlan::new(&model)?.read(&mut model, "mlp")?.into()
        };
        model.push(vec![attention.into()], feed_forward, NORMS_BEFORE)?;
    }
    model.finish()
}

pub(super) fn has_experts(config: &Config, layer: usize) -> Result<bool> {
    let dense_layers: Vec<usize> = config.optional("mlp_only_layers")?.unwrap_or_default();
    let step = config.optional_size("decoder_sparse_step")?.unwrap_or(1);
    Ok(config.get::<usize>("num_experts")? > 0 && !dense_layers.contains(&layer) && (layer + 1).is_multiple_of(step))
}
