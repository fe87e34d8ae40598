//! Llama.

use anyhow::Result;

use super::blocks::{AttentionPlan, MlpPlan};
use super::builder::{Builder, NORMS_BEFORE};
use super::{Config, Source, Spec};

pub(super) fn build(config: &Config, source: Source) -> Result<Spec> {
    let mut model = Builder::new("Llama", config, source)?;
    let attention = AttentionPlan::new(&model)?;
    let mlp = MlpPlan { bias: config.flag("mlp_bias")?, ..MlpPlan::new(&model)? };
    for _ in 0..model.depth {
        let attention = attention.read(&mut model, "self_attn")?;
        let mlp = mlp.read(&mut model, "mlp")?;
        model.push(vec![attention.into()], mlp.into(), NORMS_BEFORE)?;
    }
    model.finish()
}
