//! Falcon-H1: Mamba-2 and attention side by side in each layer, with a multiplier on nearly every projection.

use anyhow::Result;
use serde_json::json;

use super::blocks::{AttentionPlan, MambaPlan, MlpPlan, NormPlace};
use super::builder::{Builder, NormNames};
use super::spec::{Keys, Mixer, Mlp};
use super::{Config, Source, Spec};

const NORMS: NormNames = [Some("input_layernorm"), None, Some("pre_ff_layernorm"), None];

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let config = &config.with_defaults(json!({
        "num_key_value_heads": 8, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "mamba_d_ssm": 1024,
        "mamba_norm_before_gate": true, "embedding_multiplier": 1.0, "lm_head_multiplier": 1.0, "key_multiplier": 1.0,
        "attention_in_multiplier": 1.0, "attention_out_multiplier": 1.0, "ssm_in_multiplier": 1.0,
        "ssm_out_multiplier": 1.0,
    }));
    let mut model = Builder::new("Falcon-H1", config, source)?;
    model.input.scale = Some(config.get("embedding_multiplier")?);
    model.logit_scale = config.get("lm_head_multiplier")?;
    for _ in 0..model.depth {
        let mixers = vec![mamba(&mut model, config)?, attention(&mut model, config)?];
        let mlp = mlp(&mut model, config)?;
        model.push(mixers, mlp.into(), NORMS)?;
    }
    model.finish_with("final_layernorm")
}

fn mamba(model: &mut Builder, config: &Config) -> Result<Mixer> {
    let place = if config.flag("mamba_norm_before_gate")? { NormPlace::BeforeGate } else { NormPlace::AfterGate };
    let plan = MambaPlan {
        output_bias: config.flag("projectors_bias")?,
        norm: config.flag("mamba_rms_norm")?.then_some(place),
        ..MambaPlan::new(model, config.optional_size("mamba_d_ssm")?)?
    };
    let mut mamba = plan.read(model, "mamba")?;
    mamba.input_scales = config.optional("ssm_multipliers")?;
    model.dense_mut(mamba.input).input_scale = config.get("ssm_in_multiplier")?;
    model.dense_mut(mamba.output).output_scale = config.get("ssm_out_multiplier")?;
    Ok(mamba.into())
}

fn attention(model: &mut Builder, config: &Config) -> Result<Mixer> {
    let attention = AttentionPlan::new(model)?.read(model, "self_attn")?;
    if let Keys::Own { keys, values } = attention.keys {
        for columns in [attention.queries, keys, values] {
            model.dense_mut(columns.dense).input_scale = config.get("attention_in_multiplier")?;
        }
        model.dense_mut(keys.dense).output_scale = config.get("key_multiplier")?;
    }
    model.dense_mut(attention.output).output_scale = config.get("attention_out_multiplier")?;
    Ok(attention.into())
}

fn mlp(model: &mut Builder, config: &Config) -> Result<Mlp> {
    let mlp = MlpPlan { bias: config.flag("mlp_bias")?, ..MlpPlan::new(model)? }.read(model, "feed_forward")?;
    let [gate_scale, down_scale] = config.optional("mlp_multipliers")?.unwrap_or([1.0; 2]);
    if let Mlp::Gated { gate, down, .. } = mlp {
        model.dense_mut(gate.dense).output_scale = gate_scale;
        model.dense_mut(down).output_scale = down_scale;
    }
    Ok(mlp)
}
