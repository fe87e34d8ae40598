//! Folders written by `torch.distributed.checkpoint`. `.metadata` is renamed into place last.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::is_lora;
use crate::fault::refuse;
use crate::pickle::Pickle;

pub(super) fn is_model_file(name: &str) -> bool {
    name == ".metadata" || name.ends_with(".distcp")
}

/// The file that lists the tensors, and whether they are an adapter's.
pub(super) fn weights(dir: &Path) -> Result<(Vec<PathBuf>, bool)> {
    let metadata = dir.join(".metadata");
    if !metadata.exists() {
        refuse!(Incomplete, "{} is missing", metadata.display(), advice = "wait for the save to end, or copy it again");
    }
    let is_adapter = Pickle::read(&metadata)?.root().get("state_dict_metadata").is_some_and(is_lora);
    Ok((vec![metadata], is_adapter))
}
