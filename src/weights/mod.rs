//! Named tensors from safetensors, `torch.save` and DCP files. Opening reads only where they lie;
//! each read opens the file and closes it again, so no handle or mapping outlives it.

mod dcp;
mod identity;
mod safetensors;
mod stored;
mod torch;

use std::collections::BTreeMap;

use anyhow::Result;

pub use identity::{architecture, content_hash, content_hash_on_this_thread, fingerprint};
pub use stored::{Dtype, Stored};

use crate::fault::refuse;
use crate::files;
use crate::layout::Checkpoint;

/// Names that `torch.compile`, FSDP and activation checkpointing put anywhere in a tensor's path.
const WRAPPERS: [&str; 3] = ["_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"];

pub type Tensors = BTreeMap<String, Stored>;

pub fn open(checkpoint: &Checkpoint) -> Result<Tensors> {
    let mut tensors = Tensors::new();
    for path in &checkpoint.weights {
        let listed = match files::name(path) {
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
