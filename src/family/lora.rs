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
const WRAPPERS: [&str; 6] = ["base_model", "model", "backbone", "transformer", "gpt_neox", "language_model"];

/// Settings that change the maths in ways that are not implemented.
const VARIANTS: [&str; 11] = [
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
    "megatron_config",
];

/// Initialisations that leave the base weights as they were.
const PLAIN_STARTS: [&str; 3] = ["gaussian", "eva", "orthogonal"];

pub struct Lora {
    config: Config,
    /// What is not yet claimed, by its name within the decoder, with the name that PEFT gave it.
    tensors: BTreeMap<String, (String, Stored)>,
}

#[derive(Clone)]
pub(super) struct TokenRows {
    tokens: Vec<usize>,
    values: Stored,
}

impl TokenRows {
    pub fn over(self, table: Stored) -> Stored {
        table.with_rows(&self.tokens, self.values)
    }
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
        let mut named = BTreeMap::new();
        for (name, stored) in tensors {
            // Beside a module of `modules_to_save`, PEFT may also save the one that it replaced, and a second copy.
            if super::names::is_unused_on_text(&name) || name.contains(".original_module.") {
                continue;
            }
            let short = name_in_decoder(&name);
            if !name.contains(".modules_to_save.") || !named.contains_key(&short) {
                named.insert(short, (name, stored));
            }
        }
        Ok(Self { config: Config(config), tensors: named })
    }

    /// An adapter may have the names that a family has on disk, or those that it has in memory.
    pub(super) fn rename(&mut self, pairs: &[(&str, &str)]) {
        let tensors = std::mem::take(&mut self.tensors).into_iter();
        self.tensors = tensors.map(|(name, tensor)| (super::names::renamed(&name, pairs), tensor)).collect();
    }

    pub(super) fn replacement(&mut self, name: &str) -> Option<Stored> {
        self.tensors.remove(name).map(|(_, stored)| stored)
    }

    /// The rows of the embedding or the head that `trainable_token_indices` has replaced, if any.
    pub(super) fn token_rows(&mut self, module: &str, [rows, width]: [usize; 2]) -> Result<Option<TokenRows>> {
        let Some((name, values)) = self.tensors.remove(&format!("{module}.trainable_tokens_delta")) else {
            return Ok(None);
        };
        // It is a list, or a list for each module. A tied head need not have one of its own.
        let listed = &self.config.0["trainable_token_indices"];
        let by_module = listed.as_object().and_then(|lists| {
            let own = lists.iter().find(|(key, _)| name_in_decoder(key) == module);
            own.or(lists.iter().next().filter(|_| lists.len() == 1)).map(|(_, list)| list)
        });
        let tokens = serde_json::from_value::<Vec<usize>>(by_module.unwrap_or(listed).clone()).ok();
        let Some(tokens) = tokens.filter(|tokens| tokens.iter().all(|&token| token < rows)) else {
            refuse!(
                Unsupported,
                "adapter key trainable_token_indices does not give rows of {module}, which has {rows}",
                advice = "if tokens were added, save the adapter with save_embedding_layers=True"
            );
        };
        Ok(Some(TokenRows { values: checked(&name, values, &[tokens.len(), width])?, tokens }))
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
        let path = name.split_once("base_model.model.").map_or(&*name, |(_, path)| path);
        let path = path.split_once(".lora_A.").map_or(path, |(path, _)| path);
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

/// A state dict that PEFT did not save itself still has the adapter's name in it.
fn name_in_decoder(name: &str) -> String {
    let path = name.split('.').skip_while(|part| WRAPPERS.contains(part));
    let path = path.filter(|part| !["base_layer", "modules_to_save", "token_adapter", "default"].contains(part));
    path.map(|part| if part == "embed_out" { "lm_head" } else { part }).collect::<Vec<_>>().join(".")
}
