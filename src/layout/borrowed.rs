//! The config of a checkpoint that was saved without one.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::{Checkpoint, hf};
use crate::{files, hub};

impl Checkpoint {
    /// The file that stands in if it has no config: the one given, else that of `base`, else one that its run saved,
    /// else that of the model which its run says it began from.
    pub fn borrowed_config(&self, given: Option<&Path>, base: Option<&Path>) -> Option<PathBuf> {
        if !self.config.is_null() {
            return None;
        }
        let saved = || self.tokenizer_places.iter().find_map(|place| config_in(place));
        let recorded = || self.tokenizer_places.iter().find_map(|place| config_of(&starting_model(place)?, place));
        let of_base = || config_of(base?, Path::new("."));
        given.map(files::config_at).or_else(of_base).or_else(saved).or_else(recorded)
    }
}

/// A `config.json` may as well hold a training script's settings.
fn config_in(folder: &Path) -> Option<PathBuf> {
    let file = folder.join(hf::CONFIG);
    files::read_json::<Value>(&file).is_ok_and(|config| config["model_type"].is_string()).then_some(file)
}

/// `name` is a hub name, or a path from the trainer's working directory, which is usually above `run`.
fn config_of(name: &Path, run: &Path) -> Option<PathBuf> {
    let on_disk = run.ancestors().find_map(|above| config_in(&above.join(name)));
    on_disk.or_else(|| config_in(&hub::cached(name, None)?))
}

/// As ms-swift records it in `args.json`, and TRL in the head of the model card that it writes at each save.
fn starting_model(run: &Path) -> Option<PathBuf> {
    let arguments: Value = files::read_json(&run.join("args.json")).unwrap_or_default();
    if let Some(folder) = arguments["model_dir"].as_str() {
        return Some(folder.into());
    }
    let card = files::read_text(&run.join("README.md")).ok()?;
    let head = card.strip_prefix("---")?.split("\n---").next()?;
    let name = head.lines().find_map(|line| line.strip_prefix("base_model:"))?.trim().trim_matches(['"', '\'']);
    (!name.is_empty()).then(|| name.into())
}
