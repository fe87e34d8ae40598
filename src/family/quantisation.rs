//! Quantised weights, made to look like any others before a family sees them.

use anyhow::Result;
use regex::Regex;
use serde_json::Value;

use super::Config;
use crate::fault::{fault, refuse};
use crate::record::{FourBit, QuantisedBase};
use crate::weights::{self, Dtype, Tensors};

/// Modules that have a matrix and are no linear layer.
const TABLES: [&str; 6] = ["embed_in", "embed_tokens", "embed_tokens_per_layer", "embeddings", "wpe", "wte"];
const HEADS: [&str; 2] = ["embed_out", "lm_head"];
const ROUTERS: [&str; 3] = [".gate", ".router", ".router.layer"];

/// GPT-2's `Conv1D`, which has its inputs first, and is quantised the other way round.
const TRANSPOSED: [&str; 3] = ["c_attn", "c_fc", "c_proj"];

/// The starts of names on disk, and what transformers calls them in memory.
const RENAMED: [(&str, &str); 3] = [
    ("backbone.", "model."),
    ("language_model.model.", "model.language_model."),
    ("language_model.lm_head", "lm_head"),
];

/// The config's `quantization_config`. Refuses a method that is not implemented.
fn method_settings(config: &Config) -> Result<Config> {
    let own = &config.0["quantization_config"];
    let settings = Config(if own.is_null() { &config.0["text_config"]["quantization_config"] } else { own }.clone());
    if let Some(method) = unimplemented_method(&settings.0) {
        refuse!(
            Unsupported,
            "config key quantization_config says that the weights are quantised by {method}, which is not implemented",
            advice = "give the unquantised model, with --base for an adapter, or run it through your own `scorer`"
        );
    }
    Ok(settings)
}

/// Folds what is saved quantised.
pub(super) fn fold(config: &Config, tensors: &mut Tensors) -> Result<()> {
    let settings = method_settings(config)?;
    let block = match settings.0.get("weight_block_size") {
        Some(_) => settings.optional::<[usize; 2]>("weight_block_size")?,
        None => Some([128, 128]),
    };
    if block.is_some_and(|block| block.contains(&0)) {
        refuse!(Unsupported, "config key weight_block_size has a zero in it");
    }
    let is_four_bit = |name: &&String| tensors.contains_key(&format!("{name}.absmax"));
    let transposed = tensors.keys().filter(|name| is_transposed(config, name)).filter(is_four_bit);
    let transposed: Vec<_> = transposed.cloned().collect();
    weights::fold(tensors, block)?;
    for name in transposed {
        tensors.entry(name).and_modify(|stored| *stored = stored.transposed());
    }
    Ok(())
}

fn unimplemented_method(settings: &Value) -> Option<&str> {
    match settings["quant_method"].as_str() {
        _ if settings["load_in_8bit"] == true => Some("bitsandbytes in 8 bits"),
        Some("bitsandbytes" | "fp8" | "mxfp4" | "mxfp8") => None,
        None if settings.is_null() || settings["load_in_4bit"] == true => None,
        method => method.or(Some("a method that it does not name")),
    }
}

fn is_transposed(config: &Config, name: &str) -> bool {
    config.0["model_type"] == "gpt2" && TRANSPOSED.iter().any(|module| name.ends_with(&format!(".{module}.weight")))
}

/// Has the weights of an unquantised base read as its trainer loaded them.
pub fn quantise_base(config: &Value, tensors: &mut Tensors, base: &QuantisedBase) -> Result<()> {
    let config = Config(config.clone());
    method_settings(&config)?;
    let QuantisedBase::FourBit(settings) = base else {
        refuse!(
            Unsupported,
            "the run records a base that was quantised by {base}, which is not implemented",
            advice = "to score it on the unquantised base, whose losses differ from the trainer's, set --base-quantisation none"
        );
    };
    let loaded_as = match &settings.dtype {
        Some(name) => Some(
            Dtype::of_torch(name)
                .ok_or_else(|| fault!(Unsupported, "the run's base was loaded as {name}, which is not implemented"))?,
        ),
        None => ["dtype", "torch_dtype"].iter().find_map(|key| Dtype::of_torch(config.0[key].as_str()?)),
    };
    let skipped = Skipped::new(settings)?;
    let mut quantised = Tensors::new();
    for (name, stored) in tensors.iter() {
        let Some(module) = name.strip_suffix(".weight") else { continue };
        let is_matrix = stored.shape.len() == 2 && stored.elements() > 0 && !matches!(stored.dtype, Dtype::Other(..));
        if !is_matrix || !is_linear(module, tensors, settings) || skipped.has(module) {
            continue;
        }
        let dtype = loaded_as.clone().unwrap_or(stored.dtype.clone());
        let quantise = |weight| weights::quantised_on_reading(weight, settings.kind, settings.double, dtype);
        let weight = match is_transposed(&config, name) {
            true => quantise(stored.transposed()).transposed(),
            false => quantise(stored.clone()),
        };
        quantised.insert(name.clone(), weight);
    }
    tensors.append(&mut quantised);
    Ok(())
}

fn last_part(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or_default()
}

/// Whether transformers holds this matrix in a linear layer, which is all that bitsandbytes replaces.
fn is_linear(module: &str, tensors: &Tensors, settings: &FourBit) -> bool {
    if ROUTERS.iter().any(|end| module.ends_with(end)) {
        let has = |name: &str| tensors.contains_key(&format!("{module}.{name}"));
        // DeepSeek's and gpt-oss's never were.
        return settings.by_transformers_4 && !has("e_score_correction_bias") && !has("bias");
    }
    !TABLES.contains(&last_part(module)) && (settings.by_transformers_4 || !module.contains(".experts."))
}

/// `llm_int8_skip_modules`, each with its reading as a regular expression.
struct Skipped<'a> {
    settings: &'a FourBit,
    patterns: Vec<(&'a str, Regex)>,
}

impl<'a> Skipped<'a> {
    fn new(settings: &'a FourBit) -> Result<Self> {
        let read = |pattern: &'a String| match Regex::new(&format!("^(?:{pattern})$")) {
            Ok(expression) => Ok((pattern.as_str(), expression)),
            Err(_) => refuse!(Unsupported, "llm_int8_skip_modules has the pattern {pattern}, which cannot be read"),
        };
        Ok(Self { settings, patterns: settings.skipped.iter().flatten().map(read).collect::<Result<_>>()? })
    }

    fn has(&self, module: &str) -> bool {
        if self.settings.skipped.is_none() {
            return HEADS.contains(&last_part(module));
        }
        let renamed = RENAMED.iter().find_map(|(saved, held)| Some(format!("{held}{}", module.strip_prefix(saved)?)));
        let module = renamed.as_deref().unwrap_or(module);
        self.patterns.iter().any(|(text, expression)| {
            if self.settings.by_transformers_4 {
                return module == *text || last_part(module) == *text || module.contains(&format!("{text}."));
            }
            // It may match the end of the name, or its start as far as either side of a dot.
            let mut ends = module.match_indices('.').flat_map(|(dot, _)| [dot, dot + 1]).chain([module.len()]);
            module.ends_with(text) || ends.any(|end| expression.is_match(&module[..end]))
        })
    }
}
