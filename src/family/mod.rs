//! A trainer's config and tensor names, turned into one decoder [`Spec`] or refused by name.

mod blocks;
mod builder;
mod claims;
mod config;
mod deepseek;
mod falcon_h1;
mod gemma;
mod gemma4;
mod gpt2;
mod gpt_neox;
mod gpt_oss;
mod granite;
mod lfm;
mod llama;
mod lora;
mod mistral;
mod muse;
mod names;
mod nanochat;
mod nemotron_h;
mod olmo;
mod phi3;
mod quantisation;
mod qwen;
mod qwen3_5;
mod rope;
mod smollm3;
pub mod spec;
mod torchtitan;
mod wrapper;

use anyhow::Result;
use serde_json::Value;

pub use claims::HEAD_BLOCK_ROWS;
pub use lora::Lora;
pub use quantisation::quantise_base;
pub use rope::Rope;
pub use spec::Spec;

use crate::fault::{fault, refuse};
use crate::layout::Format;
use crate::weights::{Dtype, Stored, Tensors};
use config::Config;

/// What a family is built from.
pub struct Source {
    pub tensors: Tensors,
    pub lora: Option<Lora>,
    /// With it, there are no tensors, and each that the family asks for is imagined in this type.
    pub imagined: Option<Dtype>,
}

impl Source {
    /// For timing a model that is so far only a config.
    pub fn imagined(config: &Value) -> Self {
        let dtype = match config["dtype"].as_str().or(config["torch_dtype"].as_str()) {
            Some("bfloat16") => Dtype::Bf16,
            Some("float16") => Dtype::F16,
            _ => Dtype::F32,
        };
        Self { tensors: Tensors::new(), lora: None, imagined: Some(dtype) }
    }

    /// With a family's own spellings turned into the common ones, as [`names::renamed`] does.
    fn renamed(mut self, pairs: &[(&str, &str)]) -> Result<Self> {
        for (name, stored) in std::mem::take(&mut self.tensors) {
            if self.tensors.insert(names::renamed(&name, pairs), stored).is_some() {
                refuse!(Unsupported, "tensor {name} is there under two names");
            }
        }
        if let Some(lora) = &mut self.lora {
            lora.rename(pairs);
        }
        Ok(self)
    }

    /// Without the tensors that transformers drops as it loads them.
    fn without(mut self, is_dropped: impl Fn(&str) -> bool) -> Self {
        self.tensors.retain(|name, _| !is_dropped(name));
        if let Some(lora) = &mut self.lora {
            lora.discard(is_dropped);
        }
        self
    }
}

type Build = fn(&Config, Source) -> Result<Spec>;

/// By the `model_type` of `config.json`, or of the decoder in a [`wrapper`].
const FAMILIES: &[(&str, Build)] = &[
    ("deepseek_v3", deepseek::deepseek_v3),
    ("falcon_h1", falcon_h1::build),
    ("gemma2", gemma::gemma2),
    ("gemma3_text", gemma::gemma3),
    ("gemma4_text", gemma4::build),
    ("gemma4_unified_text", gemma4::unified),
    ("glm4_moe", deepseek::glm4_moe),
    ("glm4_moe_lite", deepseek::glm4_moe_lite),
    ("gpt2", gpt2::build),
    ("gpt_neox", gpt_neox::build),
    ("gpt_oss", gpt_oss::build),
    ("granitemoehybrid", granite::hybrid),
    ("lfm2", lfm::lfm2),
    ("lfm2_moe", lfm::lfm2_moe),
    ("lfm3", lfm::lfm3),
    ("llama", llama::build),
    ("ministral3", mistral::ministral3),
    ("mistral", mistral::mistral),
    ("mixtral", mistral::mixtral),
    ("muse_glimmer_text", muse::build),
    ("nemotron_h", nemotron_h::build),
    ("olmo2", olmo::olmo2),
    ("olmo3", olmo::olmo3),
    ("phi3", phi3::build),
    ("qwen2", qwen::qwen2),
    ("qwen2_5_vl_text", qwen::qwen2_5_vl),
    ("qwen3", qwen::qwen3),
    ("qwen3_5_moe_text", qwen3_5::moe),
    ("qwen3_5_text", qwen3_5::dense),
    ("qwen3_moe", qwen::qwen3_moe),
    ("qwen3_next", qwen3_5::next),
    ("qwen3_vl_moe_text", qwen::qwen3_vl_moe),
    ("qwen3_vl_text", qwen::qwen3_vl),
    ("smollm3", smollm3::build),
];

/// These were published with a copy of the code that transformers now has.
const PUBLISHED_WITH_CODE: &[&str] = &["deepseek_v3", "lfm2_moe", "lfm3", "nemotron_h", "phi3"];

pub fn spec(format: Format, config: Value, mut source: Source) -> Result<Spec> {
    if !config.is_object() {
        refuse!(
            Unsupported,
            "it was saved without a model config",
            advice = "pass the folder of the model that it was trained from, or its config.json, as --model-config"
        );
    }
    let config = Config(config);
    quantisation::fold(&config, &mut source.tensors)?;
    if let Some(lora) = &source.lora {
        lora.refuse_unimplemented(source.tensors.values().any(Stored::is_quantised))?;
    }
    let doubt = match source.lora {
        Some(_) => "check that --base is the model that the adapter was trained on; if it is,",
        None => "if the model really is like this,",
    };
    let built = match format {
        Format::NanoGpt => gpt2::nanogpt(&config, source),
        Format::Nanochat => nanochat::build(&config, source),
        _ => transformers(&config, source),
    };
    built.map_err(|error| match error.downcast_ref::<crate::fault::Fault>() {
        Some(found) if found.cause == crate::fault::Cause::Unsupported && found.advice.is_none() => {
            fault!(Unsupported, "{found}", advice = "{doubt} run it through your own `scorer` (docs/scorer.md)")
        }
        _ => error,
    })
}

fn transformers(whole: &Config, source: Source) -> Result<Spec> {
    let config = &wrapper::decoder_config(whole)?;
    let model_type: String = config.get("model_type")?;
    let Some((_, build)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        refuse!(Unsupported, "config key model_type is {model_type}, which is not implemented");
    };
    if !whole.0["auto_map"]["AutoModelForCausalLM"].is_null() && !PUBLISHED_WITH_CODE.contains(&model_type.as_str()) {
        refuse!(Unsupported, "config key auto_map names model code of its own");
    }
    if config.0["is_causal"] == false {
        refuse!(Unsupported, "config key is_causal is false, which is not implemented");
    }
    let differs_by_layer = config.0["per_layer_config"].as_object().is_some_and(|layers| !layers.is_empty());
    if differs_by_layer && !model_type.starts_with("gemma4") {
        refuse!(Unsupported, "config key per_layer_config is not implemented");
    }
    if model_type == "llama" && torchtitan::wrote(&source) {
        torchtitan::build(config, source)
    } else {
        build(config, source)
    }
}
