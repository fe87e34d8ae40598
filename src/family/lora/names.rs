//! The names in an adapter, without what PEFT and the model's wrappers add to them.

use crate::family::names::renamed;

/// Modules that wrap a decoder's own.
const WRAPPERS: [&str; 6] = ["base_model", "model", "transformer", "gpt_neox", "language_model", "backbone"];

/// PEFT's own modules. A state dict that it did not save itself still has the adapter's name in it.
const PEFT_PARTS: [&str; 3] = ["modules_to_save", "token_adapter", "default"];

/// The module that a LoRA layer wraps.
pub(super) const WRAPPED: &str = "base_layer";

/// Beside those that a family renames itself.
const SPELLINGS: [(&str, &str); 2] =
    [("embed_out", "lm_head"), ("lora_magnitude_vector.weight", "lora_magnitude_vector")];

/// The name of a module or a tensor within the decoder.
pub(super) fn in_decoder(name: &str) -> String {
    // Adapters on several parameters of one module wrap one another, and only their depth tells them apart.
    let is_nested = name.contains(".lora_");
    let parts = name.split('.').skip_while(|part| WRAPPERS.contains(part));
    let parts: Vec<_> = parts.filter(|part| !PEFT_PARTS.contains(part) && (is_nested || *part != WRAPPED)).collect();
    renamed(&parts.join("."), &SPELLINGS)
}

/// The module of a factor, as the adapter's config names it.
pub(super) fn module_of(factor: &str) -> String {
    let path = factor.split_once("base_model.model.").map_or(factor, |(_, path)| path);
    let parts = path.split('.').take_while(|part| !part.starts_with("lora_"));
    parts.filter(|part| *part != WRAPPED).collect::<Vec<_>>().join(".")
}
