//! Phi-3: fused projections and partial rotary.

use anyhow::Result;
use serde_json::json;

use super::blocks::{AttentionPlan, KeyPlan, MlpLayout, MlpPlan};
use super::builder::{Builder, NORMS_BEFORE};
use super::{Config, Rope, Source, Spec};

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let defaults =
        json!({"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096});
    let mut model = Builder::new("Phi-3", &config.with_defaults(defaults), source)?;
    let mut rope = Rope::parameters(&model.config);
    // Its first releases had other names for LongRoPE.
    if ["su", "yarn"].contains(&Rope::kind(&rope)?.as_str()) {
        rope.0["rope_type"] = "longrope".into();
    }
    let attention = AttentionPlan {
        keys: KeyPlan::Fused,
        window: config.optional_size("sliding_window")?,
        rope: Some(rope),
        partial_rotary: true,
        ..AttentionPlan::without_biases(&model)?
    };
    let mlp = MlpPlan { layout: MlpLayout::Fused, ..MlpPlan::new(&model)? };
    for _ in 0..model.depth {
        let attention = attention.read(&mut model, "self_attn")?;
        let mlp = mlp.read(&mut model, "mlp")?;
        model.push(vec![attention.into()], mlp.into(), NORMS_BEFORE)?;
    }
    model.finish()
}
