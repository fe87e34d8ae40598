//! The model's tensors in a `torch.save` file. The optimizer's are never read.

use std::path::Path;

use anyhow::Result;

use super::stored::{Chunk, Dtype, Stored};
use crate::fault::refuse;
use crate::pickle::{Archive, Value};

/// Where trainers put the state dict when they save more than that.
const STATE_KEYS: [&str; 5] = ["state_dict", "model", "model_state_dict", "model_state", "module"];

/// No weight has more; it also bounds the recursion of a strided read.
pub(super) const MAX_DIMENSIONS: usize = 8;

pub(super) fn list(path: &Path) -> Result<Vec<(String, Stored)>> {
    let archive = Archive::open(path)?;
    let root = archive.pickle.root();
    let state = STATE_KEYS.iter().find_map(|key| root.get(key)).unwrap_or(root);
    let mut tensors = Vec::new();
    for (name, value) in state.entries() {
        if let Some((name, stored)) = name.str().zip(stored(&archive, value)?) {
            tensors.push((name.to_owned(), stored));
        }
    }
    if tensors.is_empty() {
        refuse!(
            Unsupported,
            "{} holds no state dict of plain tensors",
            path.display(),
            advice = "save model.state_dict(), gathered from all ranks"
        );
    }
    Ok(tensors)
}

/// None if `value` is not a tensor.
pub(super) fn stored(archive: &Archive, value: Value) -> Result<Option<Stored>> {
    let Some(view) = archive.view(value) else { return Ok(None) };
    let dtype = match view.kind.trim_start_matches("torch.") {
        "FloatStorage" => Dtype::F32,
        "HalfStorage" => Dtype::F16,
        "BFloat16Storage" => Dtype::Bf16,
        name @ ("DoubleStorage" | "LongStorage") => Dtype::Other(name.to_owned(), 8),
        name => Dtype::Other(name.to_owned(), 1),
    };
    let width = dtype.width() as u64;
    let held = (view.storage.end - view.storage.start) / width;
    let extent = Chunk::extent(&view.shape, &view.strides).and_then(|extent| view.offset.checked_add(extent as u64));
    let elements = view.shape.iter().try_fold(1u64, |size, &next| size.checked_mul(next as u64));
    let sound = view.shape.len() == view.strides.len()
        && view.shape.len() <= MAX_DIMENSIONS
        && view.storage.end <= archive.path.metadata()?.len()
        && [extent, elements].iter().all(|count| count.is_some_and(|count| count <= held));
    if !sound {
        refuse!(
            Corrupt,
            "{} has a tensor of shape {:?} that its data cannot fill",
            archive.path.display(),
            view.shape,
            advice = "save or copy it again"
        );
    }
    let chunk = Chunk {
        strides: view.strides,
        ..Chunk::contiguous(&archive.path, view.storage.start + view.offset * width, &view.shape)
    };
    Ok(Some(Stored { dtype, shape: view.shape, chunks: vec![chunk] }))
}
