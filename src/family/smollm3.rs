//! SmolLM3: Llama with some layers that have no positions.

use anyhow::Result;
use serde_json::json;

use super::llama::{Variant, sliding_window};
use super::{Config, Source, Spec};

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 4, "max_position_embeddings": 32_768, "rope_theta": 2e6,
        "no_rope_layer_interval": 4, "tie_word_embeddings": true,
    }));
    let variant = Variant { mlp_bias: config.flag("mlp_bias")?, ..Variant::new("SmolLM3", config)? };
    variant.build(config, source, |layer, plan| {
        // Despite the key's name, 1 means that the layer does rotate.
        let rotates = match config.for_layer::<u8>("no_rope_layers", layer)? {
            Some(entry) => entry != 0,
            None => (layer + 1) % config.size("no_rope_layer_interval")? != 0,
        };
        plan.rope.take_if(|_| !rotates);
        plan.window = sliding_window(config, layer, !rotates && config.flag("use_sliding_window")?)?;
        Ok(())
    })
}
