//! Nemotron-H. Each layer is one norm and one block: Mamba-2, attention without positions, an MLP or experts.

use anyhow::Result;
use serde_json::json;

use super::blocks::{
    AttentionPlan, ExpertPlan, MambaPlan, MlpLayout, MlpPlan, NormPlace, grouped, layer_type, sigmoid_router,
};
use super::builder::{Builder, NormNames};
use super::spec::{FeedForward, Recurrence, Update};
use super::{Config, Source, Spec};
use crate::fault::refuse;

const MIXER_NORM: NormNames = [Some("norm"), None, None, None];
const FEED_FORWARD_NORM: NormNames = [None, None, Some("norm"), None];

/// Other names that transformers accepts for its keys.
const ALIASES: [(&str, &str); 6] = [
    ("layers_block_type", "layer_types"),
    ("num_local_experts", "n_routed_experts"),
    ("mamba_n_groups", "n_groups"),
    ("mamba_d_conv", "conv_kernel"),
    ("mamba_dt_limit", "time_step_limit"),
    ("mamba_conv_bias", "use_conv_bias"),
];

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let config = &complete(config)?;
    let names = [("embeddings", "embed_tokens"), ("embedding", "embed_tokens")];
    let mut model = Builder::new("Nemotron-H", config, source.renamed(&names)?)?;
    (model.epsilon, model.activation_key) = (config.get("layer_norm_epsilon")?, "mlp_hidden_act");
    for layer in 0..model.depth {
        let none = FeedForward::default();
        let (mixers, feed_forward, norms) = match layer_type(config, layer)?.unwrap_or_default().as_str() {
            "linear_attention" => (vec![mamba(config)?.read(&mut model, "mixer")?.into()], none, MIXER_NORM),
            "full_attention" => {
                let plan = AttentionPlan { rope: None, ..AttentionPlan::without_biases(&model)? };
                (vec![plan.read(&mut model, "mixer")?.into()], none, MIXER_NORM)
            }
            "mlp" => {
                (Vec::new(), mlp(&model, "intermediate_size")?.read(&mut model, "mixer")?.into(), FEED_FORWARD_NORM)
            }
            "moe" => (Vec::new(), experts(&mut model)?, FEED_FORWARD_NORM),
            other => refuse!(Unsupported, "config key layers_block_type has {other}, which is not implemented"),
        };
        model.push(mixers, feed_forward, norms)?;
    }
    model.finish_with("norm_f")
}

/// With its defaults, its keys' present names, and its layers listed and counted.
fn complete(config: &Config) -> Result<Config> {
    let config = ALIASES.iter().fold(config.clone(), |config, (alias, key)| config.with_alias(alias, key));
    let mut config = config.with_defaults(json!({
        "head_dim": config.optional_size("attention_head_dim")?.unwrap_or(128), "num_attention_heads": 32,
        "num_key_value_heads": 8, "max_position_embeddings": 4096, "intermediate_size": 21_504,
        "mlp_hidden_act": "relu2", "layer_norm_epsilon": 1e-5, "hybrid_override_pattern": "ME*-",
        "ssm_state_size": 128, "mamba_num_heads": 128, "mamba_head_dim": 64, "mamba_hidden_act": "silu", "n_groups": 8,
        "conv_kernel": 4, "use_conv_bias": true,
        "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 7688, "n_group": 1, "topk_group": 1,
        "moe_shared_expert_intermediate_size": 7688, "routed_scaling_factor": 1.0, "norm_topk_prob": true,
    }));
    let layers = match config.optional::<Vec<String>>("layer_types")? {
        Some(layers) => layers,
        None => config.get::<String>("hybrid_override_pattern")?.chars().map(named_by).collect::<Result<_>>()?,
    };
    config.0["num_hidden_layers"] = layers.len().into();
    config.0["layer_types"] = layers.into();
    Ok(config)
}

fn named_by(letter: char) -> Result<String> {
    Ok(String::from(match letter {
        'M' => "linear_attention",
        '*' => "full_attention",
        '-' => "mlp",
        'E' => "moe",
        other => refuse!(Unsupported, "config key hybrid_override_pattern has {other}, which is not implemented"),
    }))
}

fn mamba(config: &Config) -> Result<MambaPlan> {
    let (key_heads, value_heads) = grouped(config, "n_groups", "mamba_num_heads")?;
    let (key_width, value_width) = (config.size("ssm_state_size")?, config.size("mamba_head_dim")?);
    Ok(MambaPlan {
        recurrence: Recurrence { update: Update::Additive, key_heads, key_width, value_heads, value_width },
        taps: config.size("conv_kernel")?,
        activation: config.activation("mamba_hidden_act")?,
        convolution_bias: config.flag("use_conv_bias")?,
        input_bias: config.flag("use_bias")?,
        output_bias: config.flag("use_bias")?,
        norm: Some(NormPlace::AfterGate),
    })
}

fn mlp(model: &Builder, width_key: &str) -> Result<MlpPlan> {
    let plan = MlpPlan::of_width(model, model.config.size(width_key)?)?;
    Ok(MlpPlan { layout: MlpLayout::Ungated, bias: model.config.flag("mlp_bias")?, ..plan })
}

fn experts(model: &mut Builder) -> Result<FeedForward> {
    let (hidden, latent) = (model.hidden, model.config.optional_size("moe_latent_size")?);
    let shared = mlp(model, "moe_shared_expert_intermediate_size")?;
    let mut plan =
        ExpertPlan::new(model, model.config.size("n_routed_experts")?, model.config.size("moe_intermediate_size")?)?;
    (plan.mlp.layout, plan.mlp.hidden) = (MlpLayout::Ungated, latent.unwrap_or(hidden));
    let router = sigmoid_router(model, "mixer.gate", plan.count)?;
    let mut experts = plan.read(model, "mixer.experts", router)?;
    if let Some(latent) = latent {
        experts.latent = Some([
            model.dense("mixer.fc1_latent_proj", hidden, latent, shared.bias)?,
            model.dense("mixer.fc2_latent_proj", latent, hidden, shared.bias)?,
        ]);
    }
    Ok(FeedForward { mlp: Some(shared.read(model, "mixer.shared_experts")?), ..experts.into() })
}
