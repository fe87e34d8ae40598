//! Qwen3.5 and Qwen3-Next: mostly the delta rule, with gated attention in every few layers.

use anyhow::Result;
use serde_json::json;

use super::blocks::{
    AttentionPlan, DeltaLayout, ExpertPlan, GatePlan, MlpPlan, QkNorm, delta_rule, recurs, softmax_router,
};
use super::builder::{Builder, NORMS_BEFORE};
use super::spec::FeedForward;
use super::{Config, Source, Spec, qwen};
use crate::fault::refuse;

pub(super) fn dense(config: &Config, source: Source) -> Result<Spec> {
    let config = config.with_defaults(json!({"num_key_value_heads": 4}));
    layers(builder("Qwen3.5", &config, source)?, DeltaLayout::Apart, |model, _| mlp(model))
}

pub(super) fn moe(config: &Config, source: Source) -> Result<Spec> {
    let config = config.with_defaults(json!({"num_experts": 256, "num_experts_per_tok": 8}));
    layers(builder("Qwen3.5-MoE", &config, source)?, DeltaLayout::Apart, |model, _| experts(model, true))
}

pub(super) fn next(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_defaults(
        json!({"intermediate_size": 5632, "num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": true}),
    );
    layers(builder("Qwen3-Next", config, source)?, DeltaLayout::ByKeyHead, |model, layer| {
        if qwen::has_experts(config, layer)? { experts(model, config.flag("norm_topk_prob")?) } else { mlp(model) }
    })
}

fn builder(family: &'static str, config: &Config, source: Source) -> Result<Builder> {
    let config = config.with_defaults(json!({
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256, "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 16,
        "linear_num_value_heads": 32, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512,
    }));
    // Servers read this key of published configs, and transformers does not.
    if let Some(gate) = config.optional::<String>("output_gate_type")?.filter(|gate| gate != "swish" && gate != "silu")
    {
        refuse!(Unsupported, "config key output_gate_type is {gate}, which is not implemented");
    }
    let mut model = Builder::new(family, &config, source)?;
    model.gain_offset = 1.0;
    Ok(model)
}

fn layers(
    mut model: Builder,
    layout: DeltaLayout,
    feed_forward: impl Fn(&mut Builder, usize) -> Result<FeedForward>,
) -> Result<Spec> {
    let attention = AttentionPlan {
        qk_norm: Some(QkNorm::EachHead),
        gate: Some(GatePlan::InQueries),
        partial_rotary: true,
        ..AttentionPlan::new(&model)?
    };
    let interval = model.config.optional_size("full_attention_interval")?.unwrap_or(4);
    for layer in 0..model.depth {
        let mixer = if recurs(&model.config, layer, !(layer + 1).is_multiple_of(interval))? {
            delta_rule(&mut model, "linear_attn", layout)?
        } else {
            attention.read(&mut model, "self_attn")?.into()
        };
        let feed_forward = feed_forward(&mut model, layer)?;
        model.push(vec![mixer], feed_forward, NORMS_BEFORE)?;
    }
    model.finish()
}

fn mlp(model: &mut Builder) -> Result<FeedForward> {
    Ok(MlpPlan::new(model)?.read(model, "mlp")?.into())
}

fn experts(model: &mut Builder, renormalise: bool) -> Result<FeedForward> {
    let plan = ExpertPlan::new(model, model.config.size("num_experts")?, model.config.size("moe_intermediate_size")?)?;
    let mut router = softmax_router(model, "mlp.gate", plan.count, "num_experts_per_tok", false)?;
    router.choice.renormalise = renormalise.then_some(0.0);
    let shared = MlpPlan::of_width(model, model.config.size("shared_expert_intermediate_size")?)?;
    Ok(FeedForward {
        mlp: Some(shared.read(model, "mlp.shared_expert")?),
        mlp_gate: Some(model.dense("mlp.shared_expert_gate", model.hidden, 1, false)?),
        ..plan.read(model, "mlp.experts", router)?.into()
    })
}
