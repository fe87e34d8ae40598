//! Multimodal models, which keep their decoder's config in `text_config`.

use anyhow::Result;
use serde_json::json;

use super::Config;

/// A wrapper's `model_type`, that of its decoder, and whether its head is tied by default.
const WRAPPERS: [(&str, &str, bool); 12] = [
    ("gemma3", "gemma3_text", true),
    ("gemma4", "gemma4_text", true),
    ("gemma4_unified", "gemma4_unified_text", true),
    ("lfm2_vl", "lfm2", true),
    ("lfm3_vl", "lfm3", true),
    ("mistral3", "mistral", true),
    ("muse_glimmer", "muse_glimmer_text", false),
    ("qwen2_5_vl", "qwen2_5_vl_text", false),
    ("qwen3_5", "qwen3_5_text", false),
    ("qwen3_5_moe", "qwen3_5_moe_text", false),
    ("qwen3_vl", "qwen3_vl_text", false),
    ("qwen3_vl_moe", "qwen3_vl_moe_text", false),
];

/// The config of the decoder in a wrapper. Any other is returned as it is.
pub(super) fn decoder_config(config: &Config) -> Result<Config> {
    let model_type: String = config.get("model_type")?;
    let Some(&(_, decoder, tied_by_default)) = WRAPPERS.iter().find(|(name, ..)| *name == model_type) else {
        return Ok(config.clone());
    };
    // Qwen2.5-VL was published with its decoder's keys among its own.
    let is_flat = model_type == "qwen2_5_vl" && config.0["text_config"].is_null();
    let given = if is_flat { config.clone() } else { Config(config.get("text_config")?) };
    let mut text = given.with_defaults(
        json!({"transformers_version": config.0["transformers_version"], "auto_map": config.0["auto_map"]}),
    );
    // Only these wrappers let their decoder be of any family.
    if !["lfm2_vl", "lfm3_vl", "mistral3"].contains(&model_type.as_str()) || text.0["model_type"].is_null() {
        text.0["model_type"] = decoder.into();
    }
    // Older configs say so in the decoder's part alone, LFM's under another name.
    let mut text = text.with_alias("tie_embedding", "tie_word_embeddings");
    let tied =
        config.optional("tie_word_embeddings")?.unwrap_or(tied_by_default) || text.flag("tie_word_embeddings")?;
    text.0["tie_embedding"] = tied.into();
    text.0["tie_word_embeddings"] = tied.into();
    // This wrapper's head never applies the cap.
    if model_type == "gemma3" {
        text.0["final_logit_softcapping"].take();
    }
    Ok(text)
}
