//! Named tensors from safetensors, `torch.save`, DCP and DeepSpeed files. Opening reads only where they lie;
//! each read opens the file and closes it again, so no handle or mapping outlives it.

mod dcp;
mod identity;
mod quantised;
mod safetensors;
mod stored;
mod torch;
mod zero;

use std::collections::BTreeMap;

use anyhow::Result;

pub use identity::{architecture, content_hash, content_hash_on_this_thread, fingerprint};
pub use quantised::{Alphabet, CodedRows, Codes, Coding, fold, quantisation_of, quantised_on_reading};
pub use stored::{Dtype, Stored};

use crate::fault::refuse;
use crate::files;
use crate::layout::{Checkpoint, is_deepspeed_model_file};

/// Names that `torch.compile`, FSDP and activation checkpointing put anywhere in a tensor's path.
const WRAPPERS: [&str; 3] = ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];

pub type Tensors = BTreeMap<String, Stored>;

pub fn open(checkpoint: &Checkpoint) -> Result<Tensors> {
    let mut tensors = Tensors::new();
    // DeepSpeed's files make sense only together.
    let is_zero = checkpoint.weights.first().is_some_and(|first| is_deepspeed_model_file(&files::name(first)));
    for path in checkpoint.weights.iter().take(if is_zero { 1 } else { usize::MAX }) {
        let listed = match files::name(path) {
            _ if is_zero => zero::list(&checkpoint.weights)?,
            name if name.ends_with(".safetensors") => safetensors::list(path)?,
            name if name == ".metadata" => dcp::list(path)?,
            _ => torch::list(path)?,
        };
        for (name, stored) in listed {
            let name = name.split('.').filter(|part| !WRAPPERS.contains(part)).collect::<Vec<_>>().join(".");
            if tensors.insert(name.clone(), stored).is_some() {
                refuse!(
                    Corrupt,
                    "{} holds tensor {name} a second time",
                    path.display(),
                    advice = "save the model again"
                );
            }
        }
    }
    Ok(tensors)
}
