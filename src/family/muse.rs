//! Muse Glimmer: weightless norms on embeddings, queries and keys, gated attention, and layers without positions.

use anyhow::Result;
use serde_json::json;

use super::blocks::{AttentionPlan, GatePlan, MlpPlan, QkNorm, sliding_window};
use super::builder::{Builder, NORMS_AROUND};
use super::spec::Norm;
use super::{Config, Source, Spec};

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_defaults(json!({
        "vocab_size": 202_048, "hidden_size": 6656, "intermediate_size": 19_968, "num_hidden_layers": 52,
        "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "hidden_activation": "silu",
        "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5, "post_norm_eps": 1e-8, "sliding_window": 2048,
        "qk_scale_factor": 3.87, "output_multiplier": 26f64.powf(-0.5), "final_logit_softcapping": 20.0,
    }));
    let mut model = Builder::new("Muse Glimmer", config, source)?;
    model.activation_key = "hidden_activation";
    model.input.norm = Some(Norm::weightless(model.epsilon));
    model.logit_scale = config.get("output_multiplier")?;
    model.logit_cap = Some(config.get("final_logit_softcapping")?);
    model.gain_offset = 1.0;
    for layer in 0..model.depth {
        let is_local = !(model.depth - 1 - layer).is_multiple_of(4);
        let mut plan = AttentionPlan::new(&model)?;
        plan.qk_norm = Some(QkNorm::Weightless);
        plan.gate = Some(GatePlan::Own("gate_proj", plan.heads.width));
        plan.window = sliding_window(config, layer, is_local)?;
        // Only whether an entry is zero matters.
        if !config.for_layer::<f64>("layer_rope_theta", layer)?.map_or(is_local, |theta| theta != 0.0) {
            plan.rope = None;
        }
        let mut attention = plan.read(&mut model, "self_attn")?;
        attention.weighing.scale *= config.get::<f32>("qk_scale_factor")?;
        let mlp = MlpPlan::new(&model)?.read(&mut model, "mlp")?;
        let built = model.push(vec![attention.into()], mlp.into(), NORMS_AROUND)?;
        for norm in built.mixer_norms.after.iter_mut().chain(&mut built.feed_forward_norms.after) {
            norm.epsilon = config.get("post_norm_eps")?;
        }
    }
    model.gain_offset = 0.0;
    model.finish()
}
