//! Where in a checkpoint's folder its model is, and who saved it, from names alone.

use std::path::{Path, PathBuf};

use super::unread::Unread;
use super::{dcp, deepspeed, fsdp, hf, labelled_step, step_in_name};
use crate::files;

/// How many levels of subfolders are searched.
pub(super) const MAX_DEPTH: usize = 4;

/// How the names start of subfolders that hold something other than the model being trained.
const OTHER_ROLES: [&str; 8] = ["optim", "critic", "value", "ref", "reward", "teacher", "dataloader", "recipe_state"];

/// Parts of the names of files that are saved as weights are, and hold none.
const TRAINING_STATE: [&str; 4] = ["optim", "rng", "sched", "scaler"];

/// Of several in one checkpoint, the earliest kind is read. The path is that of the weights' own file or folder.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    Adapter,
    Transformers,
    Dcp,
    Fsdp(PathBuf),
    DeepSpeed(PathBuf),
    File(PathBuf),
}

#[derive(Clone, Debug)]
pub(super) struct Model {
    pub folder: PathBuf,
    pub kind: Kind,
}

pub(super) enum Found {
    Model(Model),
    Unread(Unread),
    Nothing,
}

/// `entries` are those of `dir`.
pub(super) fn find(dir: &Path, entries: &[PathBuf]) -> Found {
    if let Some(kind) = kind_in(dir, entries) {
        return Found::Model(Model { folder: dir.to_owned(), kind });
    }
    // With steps in it, it is a run, and what lies below it is not its own.
    let is_run = entries.iter().any(|path| has_labelled_step(path) && path.is_dir());
    let mut folders = vec![(dir.to_owned(), entries.to_vec())];
    if !is_run {
        folders.extend(folders_below(dir).into_iter().map(|folder| (folder.clone(), files::first_children(&folder))));
    }
    let mut models = Vec::new();
    for (folder, entries) in &folders {
        let is_part_of_another = models.iter().any(|model: &Model| folder.starts_with(&model.folder));
        let kind = kind_in(folder, entries).or_else(|| lone_file(entries).map(Kind::File));
        models.extend(kind.filter(|_| !is_part_of_another).map(|kind| Model { folder: folder.clone(), kind }));
    }
    models.sort_by(|a, b| a.kind.cmp(&b.kind));
    if let Some(first) = models.first() {
        let is_alike = |model: &&Model| std::mem::discriminant(&model.kind) == std::mem::discriminant(&first.kind);
        let alike: Vec<_> = models.iter().filter(is_alike).map(|model| model.folder.clone()).collect();
        return if alike.len() == 1 { Found::Model(first.clone()) } else { Found::Unread(Unread::several(alike)) };
    }
    let all: Vec<_> = folders.into_iter().flat_map(|(_, entries)| entries).collect();
    Unread::among(&all).map_or(Found::Nothing, Found::Unread)
}

/// What the folder itself is, if it is a model.
pub(super) fn kind_in(dir: &Path, entries: &[PathBuf]) -> Option<Kind> {
    let names: Vec<_> = entries.iter().map(|path| files::name(path)).collect();
    if names.iter().any(|name| dcp::is_model_file(name)) {
        return (!Unread::is_megatrons(&names)).then_some(Kind::Dcp);
    }
    let shards = || {
        let fsdp = entries.iter().find(|path| fsdp::is_weights(&files::name(path))).cloned();
        fsdp.map(Kind::Fsdp).or_else(|| deepspeed::tag_folder(dir, entries).map(Kind::DeepSpeed))
    };
    if !names.iter().any(|name| hf::is_weights(name)) {
        return shards();
    }
    let own = if hf::is_adapter(dir, &names) { Kind::Adapter } else { Kind::Transformers };
    Some(shards().filter(|_| hf::is_placeholder(entries)).unwrap_or(own))
}

pub(super) fn has_labelled_step(path: &Path) -> bool {
    labelled_step(&files::name(path).to_lowercase()).is_some()
}

/// The nearest first.
fn folders_below(dir: &Path) -> Vec<PathBuf> {
    files::folders_below(dir, MAX_DEPTH, |folder| {
        let name = files::name(folder).to_lowercase();
        !has_labelled_step(folder) && !OTHER_ROLES.iter().any(|role| name.starts_with(role))
    })
}

/// The folder's only file of weights, such as `model.pt`.
fn lone_file(entries: &[PathBuf]) -> Option<PathBuf> {
    if Unread::known_among(entries).is_some() {
        return None;
    }
    let mut weights = entries.iter().filter(|path| is_checkpoint_file(path) && path.is_file());
    let first = weights.next().filter(|file| !files::name(file).contains("rank"))?;
    weights.next().is_none().then(|| first.clone())
}

pub(super) fn is_training_state(name: &str) -> bool {
    TRAINING_STATE.iter().any(|start| name.starts_with(start)) || name.ends_with("_optim_states.pt")
}

pub(super) fn is_checkpoint_file(path: &Path) -> bool {
    let name = files::name(path);
    let torch = [".pt", ".pth", ".safetensors"].iter().any(|end| name.ends_with(end));
    let named = ["ckpt", "checkpoint", "model"].iter().any(|start| name.starts_with(start));
    let is_part_of_a_folder = hf::is_weights(&name) && name.contains("-of-") || Unread::is_known(&name);
    !is_training_state(&name)
        && !is_part_of_a_folder
        && (name.ends_with(".ckpt") || torch && (named || step_in_name(path).is_some()))
}
