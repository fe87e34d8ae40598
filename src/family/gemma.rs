//! Gemma 2 and 3: norms on both sides of each sublayer, gains kept around zero, and sliding layers.

use anyhow::Result;
use serde_json::json;

use super::blocks::{AttentionPlan, MlpPlan, QkNorm, slides, sliding_window};
use super::builder::{Builder, NORMS_AROUND};
use super::{Config, Rope, Source, Spec};
use crate::fault::refuse;

/// What every Gemma has. A wrapper's `text_config` may leave out anything that has its default value.
pub(super) fn builder(family: &'static str, config: &Config, source: Source) -> Result<Builder> {
    let config = config.with_defaults(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "num_attention_heads": 8,
        "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
    }));
    // Gemma 4 may let the tokens of an image see each other.
    let bidirectional = &config.0["use_bidirectional_attention"];
    if !(bidirectional.is_null() || *bidirectional == false || bidirectional == "vision") {
        refuse!(Unsupported, "config key use_bidirectional_attention is not implemented");
    }
    let mut model = Builder::new(family, &config, source)?;
    model.activation_key = "hidden_activation";
    model.input.scale = Some((model.hidden as f32).sqrt());
    model.logit_cap = config.optional("final_logit_softcapping")?;
    Ok(model)
}

fn attention_plan(model: &Builder) -> Result<AttentionPlan> {
    let scale = model.config.get::<f32>("query_pre_attn_scalar")?.powf(-0.5);
    Ok(AttentionPlan { scale: Some(scale), ..AttentionPlan::new(model)? })
}

pub(super) fn gemma2(config: &Config, source: Source) -> Result<Spec> {
    let config = config.with_defaults(json!({
        "vocab_size": 256_000, "max_position_embeddings": 8192,
        "final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0,
    }));
    let mut model = builder("Gemma 2", &config, source)?;
    model.gain_offset = 1.0;
    for layer in 0..model.depth {
        let window = sliding_window(&model.config, layer, layer % 2 == 0)?;
        let mut attention = AttentionPlan { window, ..attention_plan(&model)? }.read(&mut model, "self_attn")?;
        attention.weighing.soft_cap = config.optional("attn_logit_softcapping")?;
        let mlp = MlpPlan::new(&model)?.read(&mut model, "mlp")?;
        model.push(vec![attention.into()], mlp.into(), NORMS_AROUND)?;
    }
    model.finish()
}

pub(super) fn gemma3(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_defaults(json!({
        "vocab_size": 262_208, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
    }));
    let mut model = builder("Gemma 3", config, source)?;
    model.gain_offset = 1.0;
    for layer in 0..model.depth {
        let mut plan = AttentionPlan { qk_norm: Some(QkNorm::EachHead), ..attention_plan(&model)? };
        if slides(config, layer, (layer + 1) % config.size("sliding_window_pattern")? != 0)? {
            plan.window = model.config.optional_size("sliding_window")?;
            plan.rope = Some(Rope::of_sliding_layers(config, config.get("rope_local_base_freq")?)?);
        } else {
            plan.rope = Some(Rope::of_full_layers(config, config.get("rope_theta")?)?);
        }
        let attention = plan.read(&mut model, "self_attn")?;
        let mlp = MlpPlan::new(&model)?.read(&mut model, "mlp")?;
        model.push(vec![attention.into()], mlp.into(), NORMS_AROUND)?;
    }
    model.finish()
}
