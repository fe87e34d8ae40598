//! Qwen2, Qwen3 and Qwen3-MoE.

use anyhow::Result;
use serde_json::json;

use super::llama::{ExpertPlan, LayerPlan, NormOver, Variant, sliding_window};
use super::{Config, Source, Spec};

fn with_defaults(config: &Config) -> Config {
    config.with_defaults(json!({"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096, "max_window_layers": 28}))
}

fn upper_layers_slide(config: &Config, layer: usize, plan: &mut LayerPlan) -> Result<()> {
    if config.flag("use_sliding_window")? {
        plan.window = sliding_window(config, layer, layer >= config.get("max_window_layers")?)?;
    }
    Ok(())
}

pub(super) fn qwen2(config: &Config, source: Source) -> Result<Spec> {
    let config = &with_defaults(config);
    let variant = Variant { qkv_bias: true, output_bias: false, ..Variant::new("Qwen2", config)? };
    variant.build(config, source, |layer, plan| upper_layers_slide(config, layer, plan))
}

pub(super) fn qwen3(config: &Config, source: Source) -> Result<Spec> {
    let config = &with_defaults(config).with_defaults(json!({"head_dim": 128}));
    let variant = Variant { qk_norm: Some(NormOver::EachHead), ..Variant::new("Qwen3", config)? };
    variant.build(config, source, |layer, plan| upper_layers_slide(config, layer, plan))
}

pub(super) fn qwen3_moe(config: &Config, source: Source) -> Result<Spec> {
    let config = &with_defaults(
        &config.with_defaults(json!({"num_key_value_heads": 4, "decoder_sparse_step": 1, "num_experts_per_tok": 8})),
    );
    let variant = Variant { qk_norm: Some(NormOver::EachHead), ..Variant::new("Qwen3-MoE", config)? };
    let count: usize = config.optional("num_local_experts")?.map_or_else(|| config.get("num_experts"), Ok)?;
    let dense_layers: Vec<usize> = config.optional("mlp_only_layers")?.unwrap_or_default();
    variant.build(config, source, |layer, plan| {
        if config.flag("use_sliding_window")? {
            plan.window = config.optional_size("sliding_window")?;
        }
        if count > 0 && !dense_layers.contains(&layer) && (layer + 1) % config.size("decoder_sparse_step")? == 0 {
            plan.experts = Some(ExpertPlan {
                count,
                chosen: config.size("num_experts_per_tok")?,
                width: config.size("moe_intermediate_size")?,
                renormalise: config.flag("norm_topk_prob")?,
            });
        }
        Ok(())
    })
}
