//! torchtitan's Llama: other names, and rotary pairs that lie side by side.

use anyhow::Result;

use super::{Config, Source, Spec, llama};

/// Applied in order, each to whole parts of a name.
const NAMES: [(&str, &str); 12] = [
    ("tok_embeddings", "embed_tokens"),
    ("attention.qkv_linear", "attention"),
    ("attention.wq", "self_attn.q_proj"),
    ("attention.wk", "self_attn.k_proj"),
    ("attention.wv", "self_attn.v_proj"),
    ("attention.wo", "self_attn.o_proj"),
    ("feed_forward.w1", "mlp.gate_proj"),
    ("feed_forward.w2", "mlp.down_proj"),
    ("feed_forward.w3", "mlp.up_proj"),
    ("attention_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("output", "lm_head"),
];

pub(super) fn wrote(source: &Source) -> bool {
    source.tensors.keys().any(|name| name.ends_with("tok_embeddings.weight"))
}

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let rename = |name: String| {
        let dotted = NAMES.iter().fold(format!(".{name}."), |name, (theirs, ours)| {
            name.replace(&format!(".{theirs}."), &format!(".{ours}."))
        });
        dotted.trim_matches('.').to_owned()
    };
    let tensors = source.tensors.into_iter().map(|(name, stored)| (rename(name), stored)).collect();
    let mut spec = llama::build(config, Source { tensors, ..source })?;
    spec.layers.iter_mut().flat_map(|layer| &mut layer.attention.rope).for_each(|rope| rope.adjacent = true);
    Ok(spec)
}
