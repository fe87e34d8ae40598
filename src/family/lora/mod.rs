//! A PEFT LoRA adapter: low-rank updates and whole replacement tensors, laid over a base model.

mod names;
mod settings;
mod stacks;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use serde_json::Value;

pub(super) use stacks::Stack;

use super::claims::checked;
use super::names::{in_layer, is_unused_on_text, renamed};
use super::spec::{Adapter, Factor, Magnitudes, Recent};
use crate::fault::{fault, refuse};
use crate::weights::{Stored, Tensors};
use names::WRAPPED;
use settings::{Settings, Unimplemented};

/// What PEFT may save and never computes with: the module that `modules_to_save` replaced, and VeLoRA's training state.
const IDLE_PARTS: [&str; 2] = [".original_module.", ".lora_velora_"];

/// Modules that may share one weight.
const VOCABULARY_MODULES: [&str; 5] = ["embed_tokens", "embed_in", "embeddings", "wte", "lm_head"];

pub struct Lora {
    settings: Settings,
    /// By name within the decoder, with the name that PEFT gave it.
    tensors: BTreeMap<String, (String, Stored)>,
    used: BTreeSet<String>,
    /// For the first and the second matrix of stacked experts.
    recent: [Arc<Recent>; 2],
}

/// A module's `A` and `B`, with the name that PEFT gave the first.
struct Pair {
    name: String,
    a: Stored,
    b: Stored,
}

/// The rows of an embedding or a head that `trainable_token_indices` has replaced.
pub(super) struct TokenRows {
    tokens: Vec<usize>,
    values: Stored,
}

impl TokenRows {
    pub fn over(&self, table: Stored) -> Stored {
        table.with_rows(&self.tokens, self.values.clone())
    }
}

impl Lora {
    pub fn new(config: Value, tensors: Tensors) -> Result<Self> {
        if tensors.values().all(|stored| stored.elements() == 0) {
            refuse!(
                Unsupported,
                "the adapter is empty, as when it is saved unsharded under ZeRO-3 or FSDP",
                advice = "gather the weights before saving"
            );
        }
        let mut named = BTreeMap::new();
        for (name, stored) in tensors {
            if is_unused_on_text(&name) || IDLE_PARTS.iter().any(|part| name.contains(part)) {
                continue;
            }
            // A module of `modules_to_save` may be there a second time.
            let short = names::in_decoder(&name);
            if !name.contains(".modules_to_save.") || !named.contains_key(&short) {
                named.insert(short, (name, stored));
            }
        }
        Ok(Self { settings: Settings::new(config)?, tensors: named, used: BTreeSet::new(), recent: Default::default() })
    }

    /// Merging is advised only where it keeps the model as it is. It would round the update into a quantised weight, and
    /// would change both of a tied embedding and head.
    pub(super) fn refuse_unimplemented(&self, base_is_quantised: bool) -> Result<()> {
        let Some(Unimplemented { what, can_merge }) = self.settings.unimplemented() else { return Ok(()) };
        let is_of_vocabulary = |name: &String| name.split('.').any(|part| VOCABULARY_MODULES.contains(&part));
        if can_merge && !base_is_quantised && !self.tensors.keys().any(is_of_vocabulary) {
            refuse!(
                Unsupported,
                "adapter key {what}",
                advice = "merge it into the base with merge_and_unload() and save that"
            );
        }
        refuse!(Unsupported, "adapter key {what}", advice = "run it through your own `scorer` (docs/scorer.md)")
    }

    /// An adapter may have the names that a family has on disk, or those that it has in memory.
    pub(super) fn rename(&mut self, pairs: &[(&str, &str)]) {
        let tensors = std::mem::take(&mut self.tensors).into_iter();
        self.tensors = tensors.map(|(name, tensor)| (renamed(&name, pairs), tensor)).collect();
        self.settings.rename(pairs);
    }

    /// Forgets the tensors of modules that the model never runs.
    pub(super) fn discard(&mut self, is_dropped: impl Fn(&str) -> bool) {
        self.tensors.retain(|name, _| !is_dropped(name));
    }

    pub(super) fn has_module(&self, module: &str) -> bool {
        let start = format!("{module}.");
        self.tensors.range(start.clone()..).next().is_some_and(|(name, _)| name.starts_with(&start))
    }

    pub(super) fn shape_of(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|(_, stored)| &stored.shape[..])
    }

    fn take(&mut self, name: &str) -> Option<(String, Stored)> {
        let found = self.tensors.get(name)?.clone();
        self.used.insert(name.to_owned());
        Some(found)
    }

    fn require(&mut self, name: &str, shape: &[usize]) -> Result<Stored> {
        let (name, stored) = self.take(name).ok_or_else(|| missing(name))?;
        checked(&name, stored, shape)
    }

    /// The tensor that stands in for this one of the base.
    pub(super) fn replacement(&mut self, name: &str) -> Option<Stored> {
        self.take(name).map(|(_, stored)| stored)
    }

    /// That tensor, if it is the base's own parameter as training found it, and not a trained copy. What was tied to the
    /// parameter has its values too.
    pub(super) fn frozen(&self, name: &str) -> Option<&Stored> {
        let (saved_as, stored) = self.tensors.get(name)?;
        saved_as.split('.').any(|part| part == WRAPPED).then_some(stored)
    }

    pub(super) fn token_rows(&mut self, module: &str, [rows, width]: [usize; 2]) -> Result<Option<TokenRows>> {
        let Some((name, values)) = self.take(&format!("{module}.trainable_tokens_delta")) else { return Ok(None) };
        let tokens = self.settings.trainable_tokens(module, rows)?;
        Ok(Some(TokenRows { values: checked(&name, values, &[tokens.len(), width])?, tokens }))
    }

    fn pair(&mut self, module: &str, a: &str, b: &str) -> Result<Option<Pair>> {
        let Some((name, a)) = self.take(&format!("{module}.{a}")) else { return Ok(None) };
        let b = format!("{module}.{b}");
        let (b_name, b) = self.take(&b).ok_or_else(|| missing(&b))?;
        let floats = |name: &str, stored: Stored| checked(name, stored.clone(), &stored.shape);
        Ok(Some(Pair { a: floats(&name, a)?, b: floats(&b_name, b)?, name }))
    }

    /// The update to a linear map, whose weight is `[inputs, outputs]` if `transposed`.
    pub(super) fn linear(
        &mut self,
        module: &str,
        inputs: usize,
        outputs: usize,
        transposed: bool,
    ) -> Result<Option<Adapter>> {
        let Some(pair) = self.pair(module, "lora_A.weight", "lora_B.weight")? else {
            self.refuse_if_too_deep(module)?;
            return Ok(None);
        };
        let parameter = format!("{}.weight", names::module_of(&pair.name));
        if !self.settings.targets_parameter(&parameter) {
            return self.of_module(module, pair, inputs, outputs).map(Some);
        }
        // An adapter on a parameter knows only its rows and columns.
        Ok(Some(if transposed {
            self.low_rank(&parameter, pair, outputs, inputs)?.transposed()
        } else {
            self.low_rank(&parameter, pair, inputs, outputs)?
        }))
    }

    /// A targeted module in a layer past the adapter's last means a base with more layers than it was trained on.
    fn refuse_if_too_deep(&self, module: &str) -> Result<()> {
        let Some((layer, within)) = in_layer(module) else { return Ok(()) };
        if !self.settings.targets_in_every_layer(within) || !self.has_module(&format!("layers.0.{within}")) {
            return Ok(());
        }
        let depth = self.tensors.keys().filter_map(|name| Some(in_layer(name)?.0 + 1)).max().unwrap_or(0);
        if layer >= depth {
            refuse!(Unsupported, "the adapter is for {depth} layers, and its base has more");
        }
        Ok(())
    }

    /// The update to a table, as to a linear map whose inputs are its rows.
    pub(super) fn table(&mut self, module: &str, rows: usize, width: usize) -> Result<Option<Adapter>> {
        match self.pair(module, "lora_embedding_A", "lora_embedding_B")? {
            Some(Pair { a, .. }) if a.shape.len() == 2 && a.shape[1] > rows => {
                Err(unsaved_rows(module, rows, a.shape[1]))
            }
            Some(pair) => self.of_module(module, pair, rows, width).map(Some),
            None => self.linear(module, rows, width, true),
        }
    }

    /// Before 0.18, PEFT left an embedding's own multiplier out of the update.
    pub(super) fn may_skip_embedding_scale(&self) -> bool {
        self.settings.version().is_none()
    }

    fn of_module(&mut self, module: &str, pair: Pair, inputs: usize, outputs: usize) -> Result<Adapter> {
        let mut adapter = self.low_rank(&names::module_of(&pair.name), pair, inputs, outputs)?;
        if self.settings.config.flag("lora_bias")? {
            adapter.bias = Some(self.require(&format!("{module}.lora_B.bias"), &[outputs])?);
        }
        if self.settings.config.flag("use_dora")? {
            let lengths = self.require(&format!("{module}.lora_magnitude_vector"), &[outputs])?;
            adapter.magnitudes = Some(Magnitudes::new(lengths));
        }
        Ok(adapter)
    }

    fn low_rank(&self, target: &str, Pair { name, a, b }: Pair, inputs: usize, outputs: usize) -> Result<Adapter> {
        // A tied head is given the embedding's factors, whatever rank its scale is worked out from.
        let is_tied = names::in_decoder(target) == "lm_head" && self.settings.config.flag("ensure_weight_tying")?;
        let rank = match a.shape.first() {
            Some(&rank @ 1..) if is_tied => rank,
            _ => self.settings.rank(target)?,
        };
        let down = Factor::whole(checked(&name, a, &[rank, inputs])?);
        let up = Factor::whole(checked(&name.replace("_A", "_B"), b, &[outputs, rank])?);
        Ok(Adapter::new(down, up, self.settings.scale(target)?))
    }

    pub(super) fn refuse_unused(&self, family: &str) -> Result<()> {
        let Some((_, (name, stored))) = self.tensors.iter().find(|(short, _)| !self.used.contains(*short)) else {
            return Ok(());
        };
        if name.contains(".lora_") && stored.shape.len() > 2 {
            refuse!(
                Unsupported,
                "the adapter on the convolution {} is not implemented",
                names::module_of(name),
                advice =
                    "leave it out of target_modules: transformers uses its weight alone, so the adapter learns nothing"
            );
        }
        refuse!(Unsupported, "tensor {name} has no place in a {family} model")
    }
}

pub(super) fn unsaved_rows(table: &str, rows: usize, wanted: usize) -> anyhow::Error {
    fault!(
        Unsupported,
        "tokens were added, to make {wanted}, but {table} has {rows} rows",
        advice = "put the embeddings and the head in modules_to_save, so that PEFT saves them"
    )
}

fn missing(name: &str) -> anyhow::Error {
    fault!(Unsupported, "tensor {name} is missing from the adapter")
}
