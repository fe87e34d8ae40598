//! gpt-oss: attention with sinks, and experts with biases and a clamped gate.

use anyhow::Result;
use serde_json::json;

use super::blocks::{AttentionPlan, ExpertPlan, MlpLayout, Stacking, sliding_window, softmax_router};
use super::builder::{Builder, NORMS_BEFORE};
use super::{Config, Source, Spec};
use crate::fault::refuse;

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_alias("num_experts", "num_local_experts").with_defaults(json!({
        "num_key_value_heads": 8, "head_dim": 64, "attention_bias": true, "sliding_window": 128, "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072, "rope_theta": 150_000.0, "num_local_experts": 128, "num_experts_per_tok": 4,
        "swiglu_alpha": 1.702, "swiglu_limit": 7.0,
    }));
    let mut config = config.or_where_null(json!({"rope_parameters": {
        "rope_type": "yarn", "factor": 32.0, "truncate": false, "original_max_position_embeddings": 4096,
    }}));
    // Its experts have an activation of their own.
    config.0["hidden_act"] = "silu".into();
    let mut model = Builder::new("gpt-oss", &config, source)?;
    let limit: f32 = config.get("swiglu_limit")?;
    if limit < 0.0 {
        refuse!(Unsupported, "config key swiglu_limit is {limit}, below zero");
    }
    let mut experts = ExpertPlan::new(&model, config.size("num_local_experts")?, config.size("intermediate_size")?)?;
    experts.stacking = Stacking::InputsFirst;
    experts.mlp.bias = true;
    experts.mlp.layout = MlpLayout::Clamped { limit, slope: config.get("swiglu_alpha")? };
    for layer in 0..model.depth {
        let plan =
            AttentionPlan { window: sliding_window(&config, layer, layer % 2 == 0)?, ..AttentionPlan::new(&model)? };
        let mut attention = plan.read(&mut model, "self_attn")?;
        attention.sinks = Some(model.vector("self_attn.sinks", &[plan.heads.query])?);
        let router = softmax_router(&mut model, "mlp.router", experts.count, "num_experts_per_tok", true)?;
        let experts = experts.read(&mut model, "mlp.experts", router)?;
        model.push(vec![attention.into()], experts.into(), NORMS_BEFORE)?;
    }
    model.finish()
}
