//! torchtitan's Llama: other names, and rotary pairs that lie side by side.

use anyhow::Result;

use super::spec::Mixer;
use super::{Config, Source, Spec, llama};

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
    let mut spec = llama::build(config, source.renamed(&NAMES)?)?;
    for mixer in spec.layers.iter_mut().flat_map(|layer| &mut layer.mixers) {
        if let Mixer::Attention(attention) = mixer
            && let Some(rope) = &mut attention.rope
        {
            rope.adjacent = true;
        }
    }
    Ok(spec)
}
