//! What accelerate saves of a model under FSDP, for the Trainer or for a loop of the user's own.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{dcp, is_lora};
use crate::files;
use crate::pickle::Archive;

/// A distributed checkpoint, or one file with all the weights.
pub(super) fn is_weights(name: &str) -> bool {
    name == "pytorch_model_fsdp_0" || name == "pytorch_model_fsdp.bin"
}

pub(super) fn model_files(weights: &Path) -> Vec<PathBuf> {
    if !weights.is_dir() {
        return vec![weights.to_owned()];
    }
    files::children(weights).into_iter().filter(|path| dcp::is_model_file(&files::name(path))).collect()
}

/// The file that lists the tensors, and whether they are an adapter's.
pub(super) fn weights(path: &Path) -> Result<(Vec<PathBuf>, bool)> {
    if path.is_dir() {
        return dcp::weights(path);
    }
    Ok((vec![path.to_owned()], is_lora(Archive::open(path)?.pickle.root())))
}
