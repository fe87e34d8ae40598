//! SmolLM3: Llama with some layers that have no positions.

use anyhow::Result;
use serde_json::json;

use super::blocks::{AttentionPlan, MlpPlan, sliding_window};
use super::builder::{Builder, NORMS_BEFORE};
use super::{Config, Source, Spec};

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 4, "max_position_embeddings": 32_768, "rope_theta": 2e6,
        "no_rope_layer_interval": 4, "tie_word_embeddings": true,
    }));
    let mut model = Builder::new("SmolLM3", config, source)?;
    for layer in 0..model.depth {
        // Despite the key's name, 1 means that the layer does rotate.
        let rotates = match config.for_layer::<u8>("no_rope_layers", layer)? {
            Some(entry) => entry != 0,
            None => (layer + 1) % config.size("no_rope_layer_interval")? != 0,
        };
        let mut plan = AttentionPlan::new(&model)?;
        if !rotates {
            plan.rope = None;
        }
        plan.window = sliding_window(config, layer, !rotates && config.flag("use_sliding_window")?)?;
        let attention = plan.read(&mut model, "self_attn")?;
        let mlp = MlpPlan { bias: config.flag("mlp_bias")?, ..MlpPlan::new(&model)? }.read(&mut model, "mlp")?;
        model.push(vec![attention.into()], mlp.into(), NORMS_BEFORE)?;
    }
    model.finish()
}
