//! DeepSeek-V3, and the GLMs that take its experts: a sigmoid router, a shared expert, and a few dense layers first.

use anyhow::Result;
use serde_json::json;

use super::blocks::{AttentionPlan, ExpertPlan, MlpPlan, QkNorm, latent_attention, sigmoid_router};
use super::builder::{Builder, NORMS_BEFORE};
use super::spec::FeedForward;
use super::{Config, Source, Spec, names};
use crate::fault::refuse;

pub(super) fn deepseek_v3(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_defaults(json!({
        "max_position_embeddings": 4096, "n_routed_experts": 256, "routed_scaling_factor": 2.5, "n_group": 8,
        "topk_group": 4, "first_k_dense_replace": 3, "kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64, "v_head_dim": 128, "rope_interleave": true,
    }));
    // The code that it was published with reads these, and transformers' does not.
    for (key, value) in
        [("scoring_func", json!("sigmoid")), ("topk_method", json!("noaux_tc")), ("moe_layer_freq", json!(1))]
    {
        if !config.0[key].is_null() && config.0[key] != value {
            refuse!(Unsupported, "config key {key} is {}, which is not implemented", config.0[key]);
        }
    }
    let mut model = builder("DeepSeek-V3", config, source)?;
    for layer in 0..model.depth {
        let attention = latent_attention(&mut model, "self_attn")?;
        let feed_forward = feed_forward(&mut model, layer >= config.get("first_k_dense_replace")?)?;
        model.push(vec![attention], feed_forward, NORMS_BEFORE)?;
    }
    model.finish()
}

pub(super) fn glm4_moe_lite(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_alias("head_dim", "qk_rope_head_dim").with_defaults(json!({
        "max_position_embeddings": 202_752, "rms_norm_eps": 1e-5, "n_routed_experts": 64, "num_experts_per_tok": 4,
        "routed_scaling_factor": 1.8, "kv_lora_rank": 512, "q_lora_rank": 768, "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64, "v_head_dim": 256, "rope_interleave": true,
    }));
    let mut model = builder("GLM-4.7-Flash", config, source)?;
    for layer in 0..model.depth {
        let attention = latent_attention(&mut model, "self_attn")?;
        let sparse = config.for_layer::<String>("mlp_layer_types", layer)?.map_or(layer > 0, |kind| kind == "sparse");
        let feed_forward = feed_forward(&mut model, sparse)?;
        model.push(vec![attention], feed_forward, NORMS_BEFORE)?;
    }
    model.finish()
}

pub(super) fn glm4_moe(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
        "n_routed_experts": 128, "routed_scaling_factor": 1.0, "first_k_dense_replace": 1,
    }));
    let mut model = builder("GLM-4.5", config, source)?;
    let plan = AttentionPlan {
        output_bias: false,
        partial_rotary: true,
        qk_norm: config.flag("use_qk_norm")?.then_some(QkNorm::EachHead),
        ..AttentionPlan::new(&model)?
    };
    for layer in 0..model.depth {
        let attention = plan.read(&mut model, "self_attn")?;
        let feed_forward = feed_forward(&mut model, layer >= config.get("first_k_dense_replace")?)?;
        model.push(vec![attention.into()], feed_forward, NORMS_BEFORE)?;
    }
    model.finish()
}

fn builder(family: &'static str, config: &Config, source: Source) -> Result<Builder> {
    let config = config.with_alias("num_local_experts", "n_routed_experts").with_defaults(json!({
        "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
    }));
    // Published files have a layer past the last, which predicts a second token.
    let depth = config.size("num_hidden_layers")?;
    let source = source.without(|name| names::in_layer(name).is_some_and(|(layer, _)| layer == depth));
    Builder::new(family, &config, source)
}

fn feed_forward(model: &mut Builder, sparse: bool) -> Result<FeedForward> {
    if !sparse {
        return Ok(MlpPlan::new(model)?.read(model, "mlp")?.into());
    }
    let (count, width) = (model.config.size("n_routed_experts")?, model.config.size("moe_intermediate_size")?);
    let router = sigmoid_router(model, "mlp.gate", count)?;
    let mut feed_forward =
        FeedForward::from(ExpertPlan::new(model, count, width)?.read(model, "mlp.experts", router)?);
    let shared = MlpPlan::of_width(model, width.saturating_mul(model.config.get("n_shared_experts")?))?;
    if shared.width > 0 {
        feed_forward.mlp = Some(shared.read(model, "mlp.shared_experts")?);
    } else {
        // transformers saves its matrices even when they are empty.
        shared.read_denses(model, "mlp.shared_experts")?;
    }
    Ok(feed_forward)
}
