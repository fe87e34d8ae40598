//! Mistral: Llama with a sliding window.

use anyhow::Result;
use serde_json::json;

use super::llama::{Variant, sliding_window};
use super::{Config, Source, Spec};

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let config = &config
        .with_defaults(json!({"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096}));
    let variant = Variant { qkv_bias: false, output_bias: false, ..Variant::new("Mistral", config)? };
    variant.build(config, source, |layer, plan| {
        plan.window = sliding_window(config, layer, true)?;
        Ok(())
    })
}
