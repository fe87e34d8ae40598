//! LFM2, its mixture of experts, and LFM3: mostly short convolutions, with attention in some layers.

use anyhow::Result;
use serde_json::json;

use super::blocks::{
    AttentionPlan, ExpertPlan, GatePlan, MlpPlan, QkNorm, layer_type, short_convolution, softmax_router,
};
use super::builder::{Builder, NormNames};
use super::spec::{Experts, Mixer, Scores};
use super::{Config, Rope, Source, Spec};
use crate::fault::refuse;

const NORMS_BEFORE: NormNames = [Some("operator_norm"), None, Some("ffn_norm"), None];
const NORMS_AROUND: NormNames =
    [Some("operator_norm"), Some("post_operator_norm"), Some("ffn_norm"), Some("post_ffn_norm")];
const FINAL_NORM: &str = "embedding_norm";

const NAMES: [(&str, &str); 7] = [
    ("self_attn.out_proj", "self_attn.o_proj"),
    ("self_attn.g_proj", "self_attn.gate_proj"),
    ("q_layernorm", "q_norm"),
    ("k_layernorm", "k_norm"),
    ("w1", "gate_proj"),
    ("w2", "down_proj"),
    ("w3", "up_proj"),
];

pub(super) fn lfm2(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_alias("block_ff_dim", "intermediate_size").with_defaults(json!({
        "intermediate_size": 12_288, "block_auto_adjust_ff_dim": true, "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 256,
    }));
    let mut model = builder("LFM2", config, source)?;
    let mlp = MlpPlan::of_width(&model, adjusted_width(config)?)?;
    for layer in 0..model.depth {
        let mixer = lfm2_mixer(&mut model, layer)?;
        let mlp = mlp.read(&mut model, "feed_forward")?;
        model.push(vec![mixer], mlp.into(), NORMS_BEFORE)?;
    }
    model.finish_with(FINAL_NORM)
}

pub(super) fn lfm2_moe(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_defaults(json!({
        "intermediate_size": 7168, "moe_intermediate_size": 1792, "num_dense_layers": 2, "num_experts": 32,
        "num_experts_per_tok": 4, "use_expert_bias": true, "routed_scaling_factor": 1.0, "norm_topk_prob": true,
    }));
    let mut model = builder("LFM2-MoE", config, source)?;
    for layer in 0..model.depth {
        let mixer = lfm2_mixer(&mut model, layer)?;
        let feed_forward = if layer < config.get("num_dense_layers")? {
            MlpPlan::new(&model)?.read(&mut model, "feed_forward")?.into()
        } else {
            experts(&mut model, config)?.into()
        };
        model.push(vec![mixer], feed_forward, NORMS_BEFORE)?;
    }
    model.finish_with(FINAL_NORM)
}

pub(super) fn lfm3(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_alias("rms_norm_eps", "norm_eps").with_defaults(json!({
        "intermediate_size": 7680, "num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128,
        "conv_L_cache": 7, "sliding_window": 256, "use_sandwich_norm": true, "use_attention_gate": true,
    }));
    let config = &config.or_where_null(json!({"rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    }}));
    let mut model = builder("LFM3", config, source)?;
    let norms = if config.flag("use_sandwich_norm")? { NORMS_AROUND } else { NORMS_BEFORE };
    for layer in 0..model.depth {
        let by_rule = match layer % 4 {
            2 => "full_attention",
            0 if layer > 0 => "sliding_attention",
            _ => "conv",
        };
        let mixer = lfm3_mixer(&mut model, layer_type(config, layer)?.as_deref().unwrap_or(by_rule))?;
        let mlp = MlpPlan::new(&model)?.read(&mut model, "feed_forward")?;
        model.push(vec![mixer], mlp.into(), norms)?;
    }
    model.finish_with(FINAL_NORM)
}

fn builder(family: &'static str, config: &Config, source: Source) -> Result<Builder> {
    let mut config = config.with_alias("tie_embedding", "tie_word_embeddings").with_defaults(json!({
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 128_000, "norm_eps": 1e-5,
        "rope_theta": 1e6, "tie_word_embeddings": true, "conv_L_cache": 3,
    }));
    config.0["hidden_act"] = "silu".into();
    let mut model = Builder::new(family, &config, source.renamed(&NAMES)?)?;
    model.epsilon = config.get("norm_eps")?;
    Ok(model)
}

/// LFM2's config gives the width of an ungated MLP with about as many weights.
fn adjusted_width(config: &Config) -> Result<usize> {
    let width = config.size("intermediate_size")?;
    if !config.flag("block_auto_adjust_ff_dim")? {
        return Ok(width);
    }
    let mut width = 2 * width / 3;
    if let Some(multiplier) = config.optional::<f64>("block_ffn_dim_multiplier")? {
        width = ((multiplier * width as f64) as u32 as usize).next_multiple_of(config.size("block_multiple_of")?);
    }
    if width == 0 {
        refuse!(Unsupported, "config key block_auto_adjust_ff_dim leaves the MLP no width");
    }
    Ok(width)
}

fn lfm2_mixer(model: &mut Builder, layer: usize) -> Result<Mixer> {
    let listed: Option<Vec<usize>> = model.config.optional("full_attn_idxs")?;
    let by_rule = if listed.is_none_or(|listed| listed.contains(&layer)) { "full_attention" } else { "conv" };
    match layer_type(&model.config, layer)?.as_deref().unwrap_or(by_rule) {
        "conv" => short_convolution(model, "conv"),
        "full_attention" => {
            let plan = AttentionPlan { qk_norm: Some(QkNorm::EachHead), ..AttentionPlan::without_biases(model)? };
            Ok(plan.read(model, "self_attn")?.into())
        }
        other => refuse!(Unsupported, "config key layer_types has {other}, which is not implemented"),
    }
}

fn lfm3_mixer(model: &mut Builder, kind: &str) -> Result<Mixer> {
    let (config, theta) = (&model.config, model.config.get("rope_theta")?);
    let (rope, window) = match kind {
        "conv" => return short_convolution(model, "conv"),
        "full_attention" => (Rope::of_full_layers(config, theta)?, None),
        "sliding_attention" => (Rope::of_sliding_layers(config, theta)?, Some(config.size("sliding_window")?)),
        other => refuse!(Unsupported, "config key layer_types has {other}, which is not implemented"),
    };
    if !config.0["rope_parameters"][kind].is_object() {
        refuse!(Unsupported, "config key rope_parameters has no entry for {kind}");
    }
    refuse_doubtful_rotary(config, &rope, kind)?;
    let plan = AttentionPlan {
        qk_norm: Some(QkNorm::EachHead),
        gate: config.flag("use_attention_gate")?.then_some(GatePlan::Own("gate_proj", 1)),
        rope: Some(rope),
        window,
        ..AttentionPlan::new(model)?
    };
    Ok(plan.read(model, "self_attn")?.into())
}

/// Under plain rotary, the code that LFM3 was published with leaves part of each head unrotated, and transformers' own
/// does not. No file says which of them a trainer ran.
fn refuse_doubtful_rotary(config: &Config, rope: &Config, kind: &str) -> Result<()> {
    let is_partial = rope.optional::<f64>("partial_rotary_factor")?.is_some_and(|share| share != 1.0);
    if is_partial && Rope::kind(rope)? == "default" && !config.0["auto_map"].is_null() {
        refuse!(
            Unsupported,
            "config key rope_parameters gives {kind} a partial_rotary_factor, which the code that auto_map names \
             applies and transformers' own code ignores",
            advice = "pass a copy of config.json as --model-config: with that rope_type set to \"proportional\" if you \
                      train with trust_remote_code, and else without auto_map"
        );
    }
    Ok(())
}

fn experts(model: &mut Builder, config: &Config) -> Result<Experts> {
    let plan = ExpertPlan::new(model, config.size("num_experts")?, config.size("moe_intermediate_size")?)?;
    let mut router = softmax_router(model, "feed_forward.gate", plan.count, "num_experts_per_tok", false)?;
    router.choice.scores = Scores::Sigmoid;
    router.choice.renormalise = config.flag("norm_topk_prob")?.then_some(1e-6);
    router.choice.scale = config.get("routed_scaling_factor")?;
    if config.flag("use_expert_bias")? {
        router.choice_bias = Some(model.vector("feed_forward.expert_bias", &[plan.count])?);
    }
    plan.read(model, "feed_forward.experts", router)
}
