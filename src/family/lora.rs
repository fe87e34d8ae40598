//! A PEFT LoRA adapter: low-rank updates and whole replacement tensors, laid over a base model.

use std::collections::BTreeMap;

use anyhow::Result;
use regex::Regex;
use serde_json::Value;

use super::claims::checked;
use super::config::Config;
use super::spec::Adapter;
use crate::fault::{fault, refuse};
use crate::weights::{Stored, Tensors};

/// Modules that wrap a decoder's own. The adapter and the base file may spell them differently.
const WRAPPERS: [&str; 5] = ["base_model", "model", "transformer", "gpt_neox", "language_model"];

/// Settings that change the maths in ways that are not implemented.
const VARIANTS: [&str; 12] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "megatron_config",
];

/// Initialisations that leave the base weights as they were.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub struct Lora {
    config: Config,
    /// What is not yet claimed, by its name within the decoder, with the name that PEFT gave it.
    tensors: BTreeMap<String, (String, Stored)>,
}

impl Lora {
    pub fn new(config: Value, tensors: Tensors) -> Result<Self> {
        let merge = "merge it into the base with merge_and_unload() and save that";
        if config["peft_type"] != "LORA" {
            refuse!(
                Unsupported,
                "adapter key peft_type is {}, which is not implemented",
                config["peft_type"],
                advice = "{merge}"
            );
        }
        let is_set =
            |value: &Value| !(value.is_null() || *value == false || value.as_array().is_some_and(Vec::is_empty));
        if let Some(key) = VARIANTS.iter().find(|key| is_set(&config[**key])) {
            refuse!(Unsupported, "adapter key {key} is not implemented", advice = "{merge}");
        }
        if let Some(start) = config["init_lora_weights"].as_str().filter(|start| !PLAIN_STARTS.contains(start)) {
            refuse!(
                Unsupported,
                "adapter key init_lora_weights is {start}, which alters the base weights",
                advice = "{merge}"
            );
        }
        if tensors.values().all(|stored| stored.elements() == 0) {
            refuse!(
                Unsupported,
                "the adapter is empty, as when it is saved unsharded under ZeRO-3 or FSDP",
                advice = "gather the weights before saving"
            );
        }
        let text_parts = tensors.into_iter().filter(|(name, _)| !name.contains("vision_tower."));
        let tensors = text_parts.map(|(name, stored)| {
            let path = name.split('.').skip_while(|part| WRAPPERS.contains(part)).filter(|part| *part != "base_layer");
            let short =
                path.map(|part| if part == "embed_out" { "lm_head" } else { part }).collect::<Vec<_>>().join(".");
            (short, (name, stored))
        });
        Ok(Self { config: Config(config), tensors: tensors.collect() })
    }

    pub(super) fn replacement(&mut self, name: &str) -> Option<Stored> {
        self.tensors.remove(name).map(|(_, stored)| stored)
    }

    pub(super) fn rows_of(&self, name: &str) -> Option<usize> {
        self.tensors.get(name)?.1.shape.first().copied()
    }

    pub(super) fn unused(&self) -> Option<&str> {
        self.tensors.values().next().map(|(name, _)| name.as_str())
    }

    pub(super) fn adapter(&mut self, module: &str, inputs: usize, outputs: usize) -> Result<Option<Adapter>> {
        let Some((name, down)) = self.tensors.remove(&format!("{module}.lora_A.weight")) else { return Ok(None) };
        let up_name = format!("{module}.lora_B.weight");
        let up = self.replacement(&up_name).ok_or_else(|| fault!(Unsupported, "tensor {up_name} is missing"))?;
        let path = name.trim_start_matches("base_model.model.").trim_end_matches(".lora_A.weight");
        let rank = self.setting("r", "rank_pattern", path)?.max(1.0);
        let divisor = if self.config.flag("use_rslora")? { rank.sqrt() } else { rank };
        Ok(Some(Adapter {
            down: checked(&name, down, &[rank as usize, inputs])?,
            up: checked(&up_name, up, &[outputs, rank as usize])?,
            scale: (self.setting("lora_alpha", "alpha_pattern", path)? / divisor) as f32,
        }))
    }

    /// The value of the first pattern that matches a dotted suffix of `path`, else the common one.
    fn setting(&self, key: &str, patterns_key: &str, path: &str) -> Result<f64> {
        let patterns = Config(self.config.0[patterns_key].clone());
        for pattern in patterns.0.as_object().into_iter().flat_map(|patterns| patterns.keys()) {
            let matcher = Regex::new(&format!(r"^(.*\.)?({pattern})$")).map_err(|_| {
                fault!(Unsupported, "adapter key {patterns_key} has the pattern {pattern}, which cannot be read")
            })?;
            if matcher.is_match(path) {
                return patterns.get(pattern);
            }
        }
        self.config.get(key)
    }
}
