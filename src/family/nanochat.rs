//! nanochat. Its files record few of its constants, so the generation is told from which tensors exist.

use anyhow::Result;
use serde_json::{Value, json};

use super::claims::{Body, Claims};
use super::spec::{
    Activation, Attention, Columns, Gate, HeadNorm, Input, Keys, Layer, Mlp, Norm, Norms, Reentry, SecondEmbedding,
};
use super::{Config, Rope, Source, Spec};
use crate::fault::refuse;
use crate::weights::Dtype;

/// `F.rms_norm` with no weight and PyTorch's default epsilon.
const NORM: Norm = Norm::weightless(f32::EPSILON);

const RECORDED: [&str; 7] =
    ["sequence_len", "vocab_size", "n_layer", "n_head", "n_kv_head", "n_embd", "window_pattern"];
const CONSTANTS: [&str; 6] = ["rope_base", "qk_gain", "value_gate_gain", "short_window", "logit_cap", "bf16_rotary"];

/// The constants of the generation that wrote these tensors.
fn constants(claims: &Claims, length: usize, last_layer: usize, bf16_run: bool) -> Value {
    let gate_columns = claims.shape_of(&format!("h.{last_layer}.attn.ve_gate.weight")).and_then(|shape| shape.get(1));
    let later = |qk_gain: f64, divisor: usize| json!({"rope_base": 1e5, "qk_gain": qk_gain, "value_gate_gain": 3, "short_window": 128 * length.div_ceil(divisor), "logit_cap": 15, "bf16_rotary": bf16_run});
    if claims.shape_of("smear_gate.weight").is_some() {
        later(1.2, 512)
    } else if gate_columns == Some(&12) {
        later(1.15, 384)
    } else {
        json!({"rope_base": 1e4, "qk_gain": 1, "value_gate_gain": 2, "short_window": length / 2, "logit_cap": 15, "bf16_rotary": true})
    }
}

fn scalars(claims: &mut Claims, name: &str, count: usize) -> Result<Option<Vec<f32>>> {
    claims.shape_of(name).is_some().then(|| claims.take(name, &[count])?.read_f32()).transpose()
}

fn gate(claims: &mut Claims, module: &str, outputs: usize, hidden: usize, gain: f32) -> Result<Gate> {
    let columns = claims
        .shape_of(&format!("{module}.weight"))
        .and_then(|shape| shape.get(1))
        .map_or(1, |&columns| columns.clamp(1, hidden));
    Ok(Gate { dense: claims.dense(module, columns, outputs, false)?, columns, gain })
}

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    config.only(&[&RECORDED[..], &CONSTANTS].concat())?;
    let (hidden, length, depth) = (config.size("n_embd")?, config.size("sequence_len")?, config.size("n_layer")?);
    let heads = config.heads(hidden, "n_head", "n_kv_head", None)?;
    let bf16_run =
        source.tensors.iter().any(|(name, stored)| name.ends_with("wte.weight") && stored.dtype == Dtype::Bf16);
    let mut claims = Claims::new(Source { lora: None, ..source }, "wte")?;
    let config = config.with_defaults(constants(&claims, length, depth - 1, bf16_run));
    let pattern = config.optional::<String>("window_pattern")?.unwrap_or("L".into()).to_uppercase().into_bytes();
    if pattern.is_empty() || pattern.iter().any(|kind| !b"SL".contains(kind)) {
        refuse!(Unsupported, "config key window_pattern has something other than S and L");
    }

    // Tables are padded to a multiple of 64 rows, and the logits are cut back.
    let vocabulary = config.size("vocab_size")?;
    let rows =
        claims.shape_of("wte.weight").and_then(|shape| shape.first()).map_or(vocabulary, |&rows| rows.max(vocabulary));
    claims.embedding(rows, hidden)?;
    let bigram_rows = claims.shape_of("bigram_embed.embed.weight").and_then(|shape| shape.first().copied());
    let smear = scalars(&mut claims, "smear_lambda", 1)?;
    let bigrams = bigram_rows.map(|rows| claims.table("bigram_embed.embed", rows.max(2), hidden)).transpose()?;
    let input = Input {
        norm: Some(NORM),
        smear: smear.map(|gain| gate(&mut claims, "smear_gate", 1, hidden, gain[0])).transpose()?,
        second: bigrams.map(|table| SecondEmbedding { table, by_bigram: true }),
        part: claims.take_part(),
        ..Input::default()
    };
    let backout = scalars(&mut claims, "backout_lambda", 1)?.map(|weight| (depth / 2, weight[0]));
    let [stream, first, bigram] =
        ["resid_lambdas", "x0_lambdas", "bigram_lambdas"].map(|name| scalars(&mut claims, name, depth));
    let mix = [stream?, first?, bigram?];

    let mut layers = Vec::new();
    for index in 0..depth {
        let mut dense =
            |name: &str, inputs, outputs| claims.dense(&format!("h.{index}.{name}"), inputs, outputs, false);
        let (query_width, key_width) = (heads.query_width(), heads.key_width());
        let queries = Columns::all(dense("attn.c_q", hidden, query_width)?, query_width);
        let keys = Keys::Own {
            keys: Columns::all(dense("attn.c_k", hidden, key_width)?, key_width),
            values: Columns::all(dense("attn.c_v", hidden, key_width)?, key_width),
        };
        let mut attention = Attention::new(heads, queries, keys, dense("attn.c_proj", query_width, hidden)?);
        let (up, down) = (dense("mlp.c_fc", hidden, 4 * hidden)?, dense("mlp.c_proj", 4 * hidden, hidden)?);
        let short = index + 1 < depth && pattern[index % pattern.len()] == b'S';
        // Its window counts the keys before the query. The first generations had none.
        let reach = if short { config.size("short_window")? } else { length };
        attention.weighing.window = config.optional::<String>("window_pattern")?.map(|_| reach + 1);
        attention.weighing.scale *= config.get::<f32>("qk_gain")?.powi(2);
        attention.rope = Some(Rope::reversed(config.get("rope_base")?, heads.width, config.get("bf16_rotary")?));
        attention.query_norm = Some(HeadNorm { norm: NORM, span: heads.width, after_rope: true });
        attention.key_norm = attention.query_norm;

        let weight = |which: usize, absent: f32| mix[which].as_ref().map_or(absent, |weights| weights[index]);
        let before = mix.iter().any(Option::is_some).then(|| [weight(0, 1.0), weight(1, 0.0), weight(2, 0.0)]);
        let table = format!("value_embeds.{index}");
        if claims.shape_of(&format!("{table}.weight")).is_some() {
            let gate = gate(
                &mut claims,
                &format!("h.{index}.attn.ve_gate"),
                heads.key_value,
                hidden,
                config.get("value_gate_gain")?,
            )?;
            attention.value_embedding = Some((claims.table(&table, rows, key_width)?, gate));
        }
        layers.push(Layer {
            part: claims.take_part(),
            mixers: vec![attention.into()],
            mixer_norms: Norms::before(NORM),
            feed_forward: Mlp::Plain { up, activation: Activation::ReluSquared, down }.into(),
            feed_forward_norms: Norms::before(NORM),
            reentry: Reentry { before, after: None },
            ..Layer::default()
        });
    }
    let soft_cap = Some(config.get("logit_cap")?);
    claims.finish(Body {
        input,
        backout,
        soft_cap,
        vocabulary: Some(vocabulary),
        ..Body::new("nanochat", length, layers, NORM, false)
    })
}
