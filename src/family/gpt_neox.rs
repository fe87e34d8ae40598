//! GPT-NeoX and Pythia: LayerNorm, partial rotary, and sublayers that may run side by side.

use anyhow::Result;
use serde_json::json;

use super::claims::{Body, Claims};
use super::spec::{Attention, Columns, Keys, Layer, Mlp, Norms};
use super::{Config, Rope, Source, Spec};

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let mut config = config.with_defaults(json!({
        "hidden_act": "gelu", "max_position_embeddings": 2048, "layer_norm_eps": 1e-5, "use_parallel_residual": true,
        "attention_bias": true, "rotary_emb_base": 1e4, "rotary_pct": 0.25,
    }));
    config.0["rope_theta"] = config.0["rotary_emb_base"].clone();
    config.0["partial_rotary_factor"] = config.0["rotary_pct"].clone();
    let (hidden, inner) = (config.size("hidden_size")?, config.size("intermediate_size")?);
    let (positions, epsilon) = (config.size("max_position_embeddings")?, config.get("layer_norm_eps")?);
    let heads = config.heads(hidden, "num_attention_heads", "num_attention_heads", None)?;
    let mut claims = Claims::new(source, "embed_in")?;
    claims.embedding(config.size("vocab_size")?, hidden)?;

    let mut layers = Vec::new();
    for index in 0..config.size("num_hidden_layers")? {
        let mut dense =
            |name: &str, inputs, outputs, bias| claims.dense(&format!("layers.{index}.{name}"), inputs, outputs, bias);
        let bias = config.flag("attention_bias")?;
        let qkv = dense("attention.query_key_value", hidden, 3 * heads.query_width(), bias)?;
        let [queries, keys, values] = Columns::split(qkv, heads.query, [heads.width; 3]);
        let output = dense("attention.dense", heads.query_width(), hidden, bias)?;
        let (up, down) =
            (dense("mlp.dense_h_to_4h", hidden, inner, true)?, dense("mlp.dense_4h_to_h", inner, hidden, true)?);
        let rope = Rope::read(&Rope::parameters(&config), heads.width, positions, true)?;
        let attention =
            Attention { rope: Some(rope), ..Attention::new(heads, queries, Keys::Own { keys, values }, output) };
        let mut norm =
            |name: &str| claims.layer_norm(&format!("layers.{index}.{name}"), hidden, epsilon, true).map(Norms::before);
        layers.push(Layer {
            mixers: vec![attention.into()],
            mixer_norms: norm("input_layernorm")?,
            feed_forward: Mlp::Plain { up, activation: config.activation("hidden_act")?, down }.into(),
            feed_forward_norms: norm("post_attention_layernorm")?,
            parallel: config.flag("use_parallel_residual")?,
            part: claims.take_part(),
            ..Layer::default()
        });
    }
    let norm = claims.layer_norm("final_layer_norm", hidden, epsilon, true)?;
    claims.finish(Body::new("GPT-NeoX", positions, layers, norm, config.flag("tie_word_embeddings")?))
}
