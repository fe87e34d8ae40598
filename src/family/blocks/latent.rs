//! Reading latent attention, by DeepSeek's names and keys.

use anyhow::Result;

use crate::family::Rope;
use crate::family::builder::Builder;
use crate::family::spec::{Columns, Heads, LatentAttention, Mixer, Norm, Weighing};
use crate::fault::refuse;

/// Of the norms on latent vectors, whatever the config says.
const EPSILON: f32 = 1e-6;

pub fn latent_attention(model: &mut Builder, at: &str) -> Result<Mixer> {
    let config = model.config.clone();
    let (hidden, bias) = (model.hidden, config.flag("attention_bias")?);
    let count = config.size("num_attention_heads")?;
    if config.optional_size("num_key_value_heads")?.is_some_and(|key_heads| key_heads != count) {
        refuse!(Unsupported, "config key num_key_value_heads must be {count} under latent attention");
    }
    let (plain, rotated) = (config.size("qk_nope_head_dim")?, config.size("qk_rope_head_dim")?);
    let heads =
        Heads { query: count, key_value: count, width: plain + rotated, value_width: config.size("v_head_dim")? };

    let (query_latent, queries) = match config.optional_size("q_lora_rank")? {
        Some(rank) => {
            let down = model.dense(&format!("{at}.q_a_proj"), hidden, rank, bias)?;
            let norm = Norm { epsilon: EPSILON, ..model.norm(&format!("{at}.q_a_layernorm"), rank)? };
            (Some((down, norm)), model.dense(&format!("{at}.q_b_proj"), rank, heads.query_width(), false)?)
        }
        None => (None, model.dense(&format!("{at}.q_proj"), hidden, heads.query_width(), false)?),
    };
    let rank = config.size("kv_lora_rank")?;
    let compressed = model.dense(&format!("{at}.kv_a_proj_with_mqa"), hidden, rank + rotated, bias)?;
    let expanded = model.dense(&format!("{at}.kv_b_proj"), rank, count * (plain + heads.value_width), false)?;

    let parameters = Rope::parameters(&config);
    let mut rope = Rope::read(&parameters, rotated, config.size("max_position_embeddings")?, false)?;
    rope.adjacent = config.flag("rope_interleave")?;
    let mut weighing = Weighing::new(heads);
    weighing.scale *= Rope::score_gain(&parameters)?;
    Ok(Mixer::Latent(Box::new(LatentAttention {
        weighing,
        query_latent,
        queries: Columns::split(queries, count, [plain, rotated]),
        compressed: Columns::split(compressed, 1, [rank, rotated]),
        latent_norm: Norm { epsilon: EPSILON, ..model.norm(&format!("{at}.kv_a_layernorm"), rank)? },
        expanded: Columns::split(expanded, count, [plain, heads.value_width]),
        rope,
        output: model.dense(&format!("{at}.o_proj"), count * heads.value_width, hidden, bias)?,
    })))
}
