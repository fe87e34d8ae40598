//! A trainer's config and tensor names, turned into one decoder [`Spec`] or refused by name.

mod claims;
mod config;
mod gemma3;
mod gpt2;
mod gpt_neox;
mod llama;
mod lora;
mod mistral;
mod nanochat;
mod olmo2;
mod phi3;
mod qwen;
mod rope;
mod smollm3;
pub mod spec;
mod torchtitan;

use anyhow::Result;
use serde_json::Value;

pub use claims::HEAD_BLOCK_ROWS;
pub use lora::Lora;
pub use rope::Rope;
pub use spec::Spec;

use crate::fault::{fault, refuse};
use crate::layout::Format;
use crate::weights::{Dtype, Tensors};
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
}

type Build = fn(&Config, Source) -> Result<Spec>;

/// By the `model_type` of `config.json`.
const FAMILIES: [(&str, Build); 12] = [
    ("gemma3", gemma3::multimodal),
    ("gemma3_text", gemma3::build),
    ("gpt2", gpt2::build),
    ("gpt_neox", gpt_neox::build),
    ("llama", llama::build),
    ("mistral", mistral::build),
    ("olmo2", olmo2::build),
    ("phi3", phi3::build),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("qwen3_moe", qwen::qwen3_moe),
    ("smollm3", smollm3::build),
];

pub fn spec(format: Format, config: Value, source: Source) -> Result<Spec> {
    if !config.is_object() {
        refuse!(
            Unsupported,
            "it was saved without a model config",
            advice = "pass the folder of the model that it was trained from, or its config.json, as --model-config"
        );
    }
    let config = Config(config);
    if !config.0["quantization_config"].is_null() {
        refuse!(
            Unsupported,
            "config key quantization_config says that the weights are quantised",
            advice = "give the unquantised model, with --base for an adapter"
        );
    }
    let built = match format {
        Format::NanoGpt => gpt2::nanogpt(&config, source),
        Format::Nanochat => nanochat::build(&config, source),
        _ => transformers(&config, source),
    };
    built.map_err(|error| match error.downcast_ref::<crate::fault::Fault>() {
        Some(found) if found.cause == crate::fault::Cause::Unsupported && found.advice.is_none() => {
            fault!(
                Unsupported,
                "{found}",
                advice = "if the model really is like this, run it through your own `scorer` (docs/scorer.md)"
            )
        }
        _ => error,
    })
}

fn transformers(config: &Config, source: Source) -> Result<Spec> {
    let model_type: String = config.get("model_type")?;
    let Some((_, build)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        refuse!(Unsupported, "config key model_type is {model_type}, which is not implemented");
    };
    // Phi-3 was published with a copy of the code that transformers now has.
    if !config.0["auto_map"]["AutoModelForCausalLM"].is_null() && model_type != "phi3" {
        refuse!(Unsupported, "config key auto_map names model code of its own");
    }
    if config.0["is_causal"] == false {
        refuse!(Unsupported, "config key is_causal is false, which is not implemented");
    }
    if config.0["per_layer_config"].as_object().is_some_and(|layers| !layers.is_empty()) {
        refuse!(Unsupported, "config key per_layer_config is not implemented");
    }
    if model_type == "llama" && torchtitan::wrote(&source) {
        torchtitan::build(config, source)
    } else {
        build(config, source)
    }
}
