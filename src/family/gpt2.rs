//! GPT-2, as transformers and as nanoGPT write it.

use anyhow::Result;
use serde_json::json;

use super::claims::{Body, Claims};
use super::spec::{Attention, Columns, Keys, Layer, Mlp, Norms};
use super::{Config, Source, Spec};

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let mut config = config.clone();
    // transformers accepts the names that other families use, and they win.
    let aliases = [
        ("hidden_size", "n_embd"),
        ("max_position_embeddings", "n_positions"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    ];
    for (alias, key) in aliases {
        config = config.with_alias(alias, key);
    }
    decoder("GPT-2", &config, source, true, true)
}

/// nanoGPT has linear layers where GPT-2 has `Conv1D`, the exact GELU, and may have no biases.
pub(super) fn nanogpt(arguments: &Config, source: Source) -> Result<Spec> {
    arguments.only(&["n_layer", "n_head", "n_embd", "block_size", "bias", "vocab_size", "dropout"])?;
    let config =
        arguments.with_defaults(json!({"activation_function": "gelu", "n_positions": arguments.size("block_size")?}));
    decoder("nanoGPT", &config, source, false, arguments.get("bias")?)
}

fn decoder(family: &str, config: &Config, source: Source, transposed: bool, bias: bool) -> Result<Spec> {
    let config = config.with_defaults(json!({
        "activation_function": "gelu_new", "layer_norm_epsilon": 1e-5, "n_positions": 1024,
        "scale_attn_weights": true, "tie_word_embeddings": true,
    }));
    let (hidden, positions, epsilon) =
        (config.size("n_embd")?, config.size("n_positions")?, config.get("layer_norm_epsilon")?);
    let heads = config.heads(hidden, "n_head", "n_head", None)?;
    let inner = config.optional_size("n_inner")?.unwrap_or(4 * hidden);
    let mut claims = Claims::new(source, "wte")?;
    claims.transposed = transposed;
    claims.embedding(config.size("vocab_size")?, hidden)?;
    let position_table = claims.table("wpe", positions, hidden)?;

    let mut layers = Vec::new();
    for index in 0..config.size("n_layer")? {
        let mut dense = |name: &str, inputs, outputs| claims.dense(&format!("h.{index}.{name}"), inputs, outputs, bias);
        let qkv = dense("attn.c_attn", hidden, 3 * heads.query_width())?;
        let [queries, keys, values] = Columns::split(qkv, 1, [heads.query_width(); 3]);
        let output = dense("attn.c_proj", heads.query_width(), hidden)?;
        let mut attention = Attention::new(heads, queries, Keys::Own { keys, values }, output);
        if !config.flag("scale_attn_weights")? {
            attention.weighing.scale = 1.0;
        }
        if config.flag("scale_attn_by_inverse_layer_idx")? {
            attention.weighing.scale /= (index + 1) as f32;
        }
        let (up, down) = (dense("mlp.c_fc", hidden, inner)?, dense("mlp.c_proj", inner, hidden)?);
        let mut norm =
            |name: &str| claims.layer_norm(&format!("h.{index}.{name}"), hidden, epsilon, bias).map(Norms::before);
        layers.push(Layer {
            mixers: vec![attention.into()],
            mixer_norms: norm("ln_1")?,
            feed_forward: Mlp::Plain { up, activation: config.activation("activation_function")?, down }.into(),
            feed_forward_norms: norm("ln_2")?,
            part: claims.take_part(),
            ..Layer::default()
        });
    }
    let norm = claims.layer_norm("ln_f", hidden, epsilon, bias)?;
    let mut body = Body::new(family, positions, layers, norm, config.flag("tie_word_embeddings")?);
    body.input.positions = Some(position_table);
    claims.finish(body)
}
