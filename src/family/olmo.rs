//! OLMo 2 and 3: norms after each sublayer instead of before it, and a query and key norm across all heads.

use anyhow::Result;
use serde_json::json;

use super::blocks::{AttentionPlan, MlpPlan, QkNorm, slides};
use super::builder::{Builder, NORMS_AFTER};
use super::{Config, Rope, Source, Spec};

const OLMO3_THETA: f64 = 5e5;

pub(super) fn olmo2(config: &Config, source: Source) -> Result<Spec> {
    let mut model = Builder::new("OLMo 2", &config.with_defaults(json!({"rms_norm_eps": 1e-5})), source)?;
    let plan = AttentionPlan { qk_norm: Some(QkNorm::AllHeads), ..AttentionPlan::new(&model)? };
    for _ in 0..model.depth {
        let attention = plan.read(&mut model, "self_attn")?;
        let mlp = MlpPlan::new(&model)?.read(&mut model, "mlp")?;
        model.push(vec![attention.into()], mlp.into(), NORMS_AFTER)?;
    }
    model.finish()
}

pub(super) fn olmo3(config: &Config, source: Source) -> Result<Spec> {
    let config =
        &config.with_defaults(json!({"rms_norm_eps": 1e-5, "sliding_window": 4096, "rope_theta": OLMO3_THETA}));
    let mut model = Builder::new("OLMo 3", config, source)?;
    let theta = config.get("rope_theta")?;
    // Version 5 gives the older key to the full layers alone.
    let sliding_theta = if config.is_from_version_4() { theta } else { OLMO3_THETA };
    for layer in 0..model.depth {
        let mut plan = AttentionPlan { qk_norm: Some(QkNorm::AllHeads), ..AttentionPlan::new(&model)? };
        if slides(config, layer, (layer + 1) % 4 != 0)? {
            plan.window = config.optional_size("sliding_window")?;
            plan.rope = Some(Rope::of_sliding_layers(config, sliding_theta)?);
        } else {
            plan.rope = Some(Rope::of_full_layers(config, theta)?);
        }
        let attention = plan.read(&mut model, "self_attn")?;
        let mlp = MlpPlan::new(&model)?.read(&mut model, "mlp")?;
        model.push(vec![attention.into()], mlp.into(), NORMS_AFTER)?;
    }
    model.finish()
}
