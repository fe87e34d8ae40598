//! Folders written by `torch.distributed.checkpoint`. `.metadata` is renamed into place last.

use std::path::Path;

use anyhow::Result;

use super::{Checkpoint, Format};
use crate::fault::refuse;
use crate::files;

pub(super) fn is_model_file(name: &str) -> bool {
    name == ".metadata" || name.ends_with(".distcp")
}

pub(super) fn is_in(dir: &Path) -> bool {
    files::children(dir).iter().any(|path| is_model_file(&files::name(path)))
}

pub(super) fn inspect(dir: &Path) -> Result<Checkpoint> {
    let metadata = dir.join(".metadata");
    if !metadata.exists() {
        refuse!(Incomplete, "{} is missing", metadata.display(), advice = "wait for the save to end, or copy it again");
    }
    let mut found = Checkpoint::new(dir, Format::Dcp, vec![metadata]);
    found.config = files::read_json_if_present(&dir.join("config.json"))?;
    Ok(found)
}
