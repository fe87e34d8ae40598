//! OLMo 2: norms after each sublayer instead of before it, and a query and key norm across all heads.

use anyhow::Result;
use serde_json::json;

use super::llama::{NormOver, Variant};
use super::{Config, Source, Spec};

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_defaults(json!({"rms_norm_eps": 1e-5}));
    let variant = Variant {
        qk_norm: Some(NormOver::AllHeads),
        norms: [None, Some("post_attention_layernorm"), None, Some("post_feedforward_layernorm")],
        ..Variant::new("OLMo 2", config)?
    };
    variant.build(config, source, |_, _| Ok(()))
}
