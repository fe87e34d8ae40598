//! Phi-3: fused projections and partial rotary.

use anyhow::Result;
use serde_json::json;

use super::llama::Variant;
use super::{Config, Rope, Source, Spec};

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let defaults =
        json!({"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096});
    let config = &config.with_defaults(defaults);
    let variant = Variant {
        fused: true,
        partial_rotary: true,
        qkv_bias: false,
        output_bias: false,
        ..Variant::new("Phi-3", config)?
    };
    variant.build(config, source, |_, plan| {
        plan.window = config.optional_size("sliding_window")?;
        // Its first releases had other names for LongRoPE.
        if let Some(rope) = &mut plan.rope
            && ["su", "yarn"].contains(&Rope::kind(rope)?.as_str())
        {
            rope.0["rope_type"] = "longrope".into();
        }
        Ok(())
    })
}
