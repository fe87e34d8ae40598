//! Gemma 3's text model: norms on both sides of each sublayer, and sliding layers with rotary settings of their own.

use anyhow::Result;
use serde_json::json;

use super::llama::{NormOver, Variant, sliding_window};
use super::{Config, Source, Spec};
use crate::fault::refuse;

pub(super) fn multimodal(config: &Config, source: Source) -> Result<Spec> {
    let mut text = Config(config.get("text_config")?).with_defaults(json!({}));
    text.0["tie_word_embeddings"] = config.optional("tie_word_embeddings")?.unwrap_or(true).into();
    // The wrapper's own head never applies the cap.
    text.0["final_logit_softcapping"].take();
    build(&text, source)
}

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    // The wrapper's `text_config` may leave out anything that has its default value.
    let config = &config.with_defaults(json!({
        "vocab_size": 262_208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 131_072, "tie_word_embeddings": true, "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "sliding_window_pattern": 6, "rope_theta": 1e6, "rope_local_base_freq": 1e4,
    }));
    if config.flag("use_bidirectional_attention")? {
        refuse!(Unsupported, "config key use_bidirectional_attention is not implemented");
    }
    let variant = Variant {
        qk_norm: Some(NormOver::EachHead),
        norms: [
            "input_layernorm",
            "post_attention_layernorm",
            "pre_feedforward_layernorm",
            "post_feedforward_layernorm",
        ]
        .map(Some),
        gain_offset: 1.0,
        activation_key: "hidden_activation",
        ..Variant::new("Gemma 3", config)?
    };
    let mut spec = variant.build(config, source, |layer, plan| {
        plan.scale = Some(config.get::<f32>("query_pre_attn_scalar")?.powf(-0.5));
        plan.window = sliding_window(config, layer, (layer + 1) % config.size("sliding_window_pattern")? != 0)?;
        let (kind, theta, scaling) = match plan.window {
            Some(_) => ("sliding_attention", "rope_local_base_freq", json!(null)),
            None => ("full_attention", "rope_theta", config.0["rope_scaling"].clone()),
        };
        let own =
            Config(config.0["rope_parameters"][kind].clone()).with_defaults(json!({"rope_theta": config.0[theta]}));
        let rope = plan.rope.insert(Config(scaling).with_defaults(own.0));
        // Version 5 looks for this key one level too high, so a model that it trained never had it.
        if !config.0["transformers_version"].as_str().is_some_and(|version| version.starts_with("4.")) {
            rope.0["truncate"].take();
        }
        Ok(())
    })?;
    spec.input.scale = Some((spec.hidden as f32).sqrt());
    spec.output.soft_cap = config.optional("final_logit_softcapping")?;
    Ok(spec)
}
