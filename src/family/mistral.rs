//! Mistral, which is Llama with a sliding window; Ministral 3, whose queries grow with their position; and Mixtral.

use anyhow::Result;
use serde_json::json;

use super::blocks::{AttentionPlan, ExpertPlan, MlpPlan, sliding_window, softmax_router};
use super::builder::{Builder, NORMS_BEFORE};
use super::spec::QueryGrowth;
use super::{Config, Rope, Source, Spec};

pub(super) fn mistral(config: &Config, source: Source) -> Result<Spec> {
    let config = &config
        .with_defaults(json!({"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}));
    let mut model = Builder::new("Mistral", config, source)?;
    for layer in 0..model.depth {
        let window = sliding_window(config, layer, true)?;
        let attention =
            AttentionPlan { window, ..AttentionPlan::without_biases(&model)? }.read(&mut model, "self_attn")?;
        let mlp = MlpPlan::new(&model)?.read(&mut model, "mlp")?;
        model.push(vec![attention.into()], mlp.into(), NORMS_BEFORE)?;
    }
    model.finish()
}

pub(super) fn ministral3(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262_144, "rms_norm_eps": 1e-5,
    }));
    let config = &config.or_where_null(json!({"rope_parameters": {
        "type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384,
        "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
    }}));
    let mut model = Builder::new("Ministral 3", config, source)?;
    let rope = Rope::parameters(&model.config);
    let growth =
        QueryGrowth { rate: rope.get("llama_4_scaling_beta")?, period: rope.size("original_max_position_embeddings")? };
    let plan =
        AttentionPlan { window: config.optional_size("sliding_window")?, ..AttentionPlan::without_biases(&model)? };
    for _ in 0..model.depth {
        let mut attention = plan.read(&mut model, "self_attn")?;
        attention.query_growth = Some(growth);
        let mlp = MlpPlan::new(&model)?.read(&mut model, "mlp")?;
        model.push(vec![attention.into()], mlp.into(), NORMS_BEFORE)?;
    }
    model.finish()
}

pub(super) fn mixtral(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_alias("num_experts", "num_local_experts").with_defaults(json!({
        "num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "rope_theta": 1e6,
        "num_local_experts": 8, "num_experts_per_tok": 2,
    }));
    let names = [("block_sparse_moe", "mlp"), ("w1", "gate_proj"), ("w2", "down_proj"), ("w3", "up_proj")];
    let mut model = Builder::new("Mixtral", config, source.renamed(&names)?)?;
    let plan =
        AttentionPlan { window: config.optional_size("sliding_window")?, ..AttentionPlan::without_biases(&model)? };
    let experts = ExpertPlan::new(&model, config.size("num_local_experts")?, config.size("intermediate_size")?)?;
    for _ in 0..model.depth {
        let attention = plan.read(&mut model, "self_attn")?;
        let router = softmax_router(&mut model, "mlp.gate", experts.count, "num_experts_per_tok", false)?;
        let experts = experts.read(&mut model, "mlp.experts", router)?;
        model.push(vec![attention.into()], experts.into(), NORMS_BEFORE)?;
    }
    model.finish()
}
