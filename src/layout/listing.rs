//! Finding what may be a checkpoint in a run folder, from names alone.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::{Stamp, dcp, hf, nanochat, step_in_name};
use crate::files;

#[derive(Clone, Debug)]
pub struct Candidate {
    pub path: PathBuf,
    pub stamp: Stamp,
    /// The step in its name, if any.
    pub step: Option<u64>,
    /// A model saved at the end of training, beside the numbered checkpoints.
    pub is_final: bool,
    /// The Trainer writes `trainer_state.json` last, and it is not there yet.
    pub awaits_state: bool,
    /// That file is there, so the save is over.
    pub sealed: bool,
}

/// The run folders that `dir` stands for: itself, or the runs below a nanochat or Lightning root.
pub fn runs_in(dir: &Path) -> Vec<PathBuf> {
    let mut nested: Vec<_> = nanochat::STAGES.iter().flat_map(|stage| files::children(&dir.join(stage))).collect();
    let versions = files::children(&dir.join("lightning_logs")).into_iter().chain(files::children(dir));
    nested
        .extend(versions.filter(|path| files::name(path).starts_with("version_") && path.join("checkpoints").is_dir()));
    nested.retain(|path| path.is_dir());
    if nested.is_empty() || !candidates(dir).is_empty() { vec![dir.to_owned()] } else { nested }
}

pub fn candidates(run: &Path) -> Vec<Candidate> {
    let mut entries =
        [run.to_owned(), run.join("checkpoints"), run.join("checkpoint")].map(|dir| files::children(&dir)).concat();
    entries.retain(|path| !["tmp", "."].iter().any(|start| files::name(path).starts_with(start)));
    // A link such as `last` is one more name for something that is already listed.
    let (links, mut entries): (Vec<_>, Vec<_>) = entries.into_iter().partition(|path| path.is_symlink());
    if !links.is_empty() {
        let mut known: HashSet<_> = entries.iter().filter_map(|path| path.canonicalize().ok()).collect();
        entries.extend(links.into_iter().filter(|link| link.canonicalize().is_ok_and(|target| known.insert(target))));
    }

    let (folders, loose): (Vec<_>, Vec<_>) = entries.into_iter().partition(|path| path.is_dir());
    let (mut paths, unnumbered): (Vec<_>, Vec<_>) = folders.into_iter().partition(|path| step_in_name(path).is_some());
    paths.retain(|path| files::name(path).starts_with("checkpoint-") || holds_model(path));
    let whole: Vec<_> = [run.to_owned()].into_iter().chain(unnumbered).filter(|path| holds_model(path)).collect();
    if paths.is_empty() && whole.is_empty() {
        paths = loose.into_iter().filter(|path| is_checkpoint_file(path)).collect();
    }

    let trainer = paths.iter().any(|path| path.join(hf::ARGUMENTS).exists() || path.join(hf::STATE).exists());
    let candidate = |path: PathBuf, numbered: bool, is_final: bool| Candidate {
        stamp: Stamp::of_checkpoint(&path),
        step: step_in_name(&path).filter(|_| numbered),
        is_final,
        awaits_state: numbered && trainer && !path.join(hf::STATE).exists(),
        sealed: numbered && path.join(hf::STATE).exists(),
        path,
    };
    let mut found: Vec<_> = paths.into_iter().map(|path| candidate(path, true, false)).collect();
    found.sort_by_key(|candidate| candidate.step);
    let beside_others = !found.is_empty();
    let newest = found.iter().map(|candidate| candidate.stamp.modified).fold(0.0, f64::max);
    let named_final = |path: &Path| path == run || files::name(path).contains("final");
    let model = whole.into_iter().find(|path| !beside_others || named_final(path));
    // One older than the checkpoints is left from an earlier run.
    found
        .extend(model.map(|path| candidate(path, false, beside_others)).filter(|model| model.stamp.modified >= newest));
    found
}

/// The checkpoint that a path given to a one-off command means: itself, or the latest of its run.
pub fn latest(path: &Path) -> PathBuf {
    if !path.is_dir() || holds_model(path) {
        return path.to_owned();
    }
    let found = runs_in(path).iter().flat_map(|run| candidates(run)).rfind(|candidate| !candidate.awaits_state);
    found.map_or(path.to_owned(), |candidate| candidate.path)
}

fn holds_model(dir: &Path) -> bool {
    files::children(dir)
        .iter()
        .map(|path| files::name(path))
        .any(|name| hf::is_weights(&name) || dcp::is_model_file(&name) || name.ends_with("_model_states.pt"))
}

fn is_checkpoint_file(path: &Path) -> bool {
    let name = files::name(path);
    let other = ["optim", "rng", "sched", "scaler"].iter().any(|start| name.starts_with(start));
    let torch = [".pt", ".pth", ".safetensors"].iter().any(|end| name.ends_with(end));
    let named = ["ckpt", "checkpoint", "model"].iter().any(|start| name.starts_with(start));
    !other && (name.ends_with(".ckpt") || torch && (named || step_in_name(path).is_some()))
}
