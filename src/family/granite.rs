//! Granite 4: Mamba-2 or attention, then an MLP that may have experts beside it, under four multipliers.

use anyhow::Result;
use serde_json::json;

use super::blocks::{AttentionPlan, ExpertPlan, MambaPlan, MlpLayout, MlpPlan, recurs, softmax_router};
use super::builder::{Builder, NORMS_BEFORE};
use super::spec::FeedForward;
use super::{Config, Source, Spec};

const NAMES: [(&str, &str); 5] = [
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
    ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
    ("router.layer", "router"),
    ("shared_mlp.input_linear", "shared_mlp.gate_up_proj"),
    ("shared_mlp.output_linear", "shared_mlp.down_proj"),
];

pub(super) fn hybrid(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_alias("layers_block_type", "layer_types").with_defaults(json!({
        "embedding_multiplier": 1.0, "attention_multiplier": 1.0, "residual_multiplier": 1.0, "logits_scaling": 1.0,
        "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024,
    }));
    let mut model = Builder::new("Granite 4", config, source.renamed(&NAMES)?)?;
    model.input.scale = Some(config.get("embedding_multiplier")?);
    model.logit_scale = config.get::<f32>("logits_scaling")?.recip();
    let mut attention =
        AttentionPlan { scale: Some(config.get("attention_multiplier")?), ..AttentionPlan::new(&model)? };
    if config.0["position_embedding_type"] != "rope" {
        attention.rope = None;
    }
    for layer in 0..model.depth {
        let mixer = if recurs(config, layer, true)? {
            MambaPlan::new(&model, None)?.read(&mut model, "mamba")?.into()
        } else {
            attention.read(&mut model, "self_attn")?.into()
        };
        let feed_forward = feed_forward(&mut model, config)?;
        model.push(vec![mixer], feed_forward, NORMS_BEFORE)?.residual_scale = Some(config.get("residual_multiplier")?);
    }
    model.finish()
}

fn feed_forward(model: &mut Builder, config: &Config) -> Result<FeedForward> {
    let shared = MlpPlan::of_width(model, config.size("shared_intermediate_size")?)?;
    let mut feed_forward = FeedForward::from(MlpPlan { layout: MlpLayout::Fused, ..shared }.read(model, "shared_mlp")?);
    if config.get::<usize>("num_local_experts")? > 0 {
        let plan = ExpertPlan::new(model, config.size("num_local_experts")?, config.size("intermediate_size")?)?;
        let router = softmax_router(model, "block_sparse_moe.router", plan.count, "num_experts_per_tok", false)?;
        feed_forward.experts = Some(plan.read(model, "block_sparse_moe.experts", router)?);
    }
    Ok(feed_forward)
}
