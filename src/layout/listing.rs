//! Finding what may be a checkpoint in a run folder, from names alone.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use super::stamp::watched_files;
use super::{Stamped, dcp, hf, labelled_step, nanochat, step_in_name};
use crate::files;
use crate::record::Series;

#[derive(Clone, Debug)]
pub struct Candidate {
    pub path: PathBuf,
    pub stamped: Stamped,
    /// The step in its name, if any.
    pub step: Option<u64>,
    /// A model saved at the end of training, beside the numbered checkpoints.
    pub is_final: bool,
    pub is_folder: bool,
    /// Whether it has none of a model's files yet.
    pub is_empty: bool,
    /// Whether it has a file that only the Trainer writes.
    pub is_trainers: bool,
    /// The Trainer writes `trainer_state.json` last, and it is there.
    pub sealed: bool,
}

impl Candidate {
    fn new(path: PathBuf, step: Option<u64>, is_final: bool) -> Self {
        let watched = watched_files(&path);
        let has = |name: &str| step.is_some() && watched.iter().any(|file| file.ends_with(name));
        Self {
            stamped: Stamped::files(&watched),
            step,
            is_final,
            is_folder: watched.first() != Some(&path),
            is_empty: watched.is_empty(),
            is_trainers: has(hf::STATE) || has(hf::ARGUMENTS),
            sealed: has(hf::STATE),
            path,
        }
    }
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

    let (numbered, unnumbered): (Vec<_>, Vec<_>) = entries.into_iter().partition(|path| step_in_name(path).is_some());
    let mut found: Vec<_> = numbered.iter().filter_map(|path| numbered_candidate(path)).collect();
    drop_strays(&mut found);
    found.sort_by_key(|candidate| candidate.step);

    let (folders, loose): (Vec<_>, Vec<_>) = unnumbered.into_iter().partition(|path| path.is_dir());
    let loose = loose.into_iter().filter(|path| is_checkpoint_file(path));
    let mut models = [run.to_owned()].into_iter().chain(folders).filter(|path| holds_model(path)).peekable();
    if found.is_empty() && models.peek().is_some_and(|model| model == run) {
        return vec![Candidate::new(run.to_owned(), None, false)];
    }
    if found.iter().all(|candidate| !candidate.is_folder) {
        found.extend(loose.map(|path| Candidate::new(path, None, false)));
    }
    // Beside a trainer's checkpoints, any other model is an export, unless it is where a final one goes.
    let beside_others = !found.is_empty();
    let model = models.find(|path| !beside_others || path == run || files::name(path).contains("final"));
    found.extend(model.map(|path| Candidate::new(path, None, beside_others)));
    found
}

/// None unless the path has a step in its name, and is a checkpoint or is about to be.
pub fn numbered_candidate(path: &Path) -> Option<Candidate> {
    let step = step_in_name(path)?;
    let is_checkpoint = match path.metadata().ok()?.is_dir() {
        true => files::name(path).starts_with("checkpoint-") || holds_model(path),
        false => is_checkpoint_file(path),
    };
    is_checkpoint.then(|| Candidate::new(path.to_owned(), Some(step), false))
}

/// Lightning adds `-v1` to a name that is taken, and may put figures in it.
pub fn series(path: &Path) -> Series {
    let name = files::name(path);
    let letters = name.replace(|c: char| c.is_ascii_digit(), "");
    Series::of(&letters.replace("-v.", "."))
}

/// A number at the end of a name, as in `llama-3`, is no step if the checkpoints beside it are named otherwise.
fn drop_strays(found: &mut Vec<Candidate>) {
    let is_labelled = |candidate: &Candidate| labelled_step(&files::name(&candidate.path).to_lowercase()).is_some();
    let mut ranks = BTreeMap::new();
    for candidate in found.iter() {
        ranks.entry(series(&candidate.path)).or_insert_with(|| (0, is_labelled(candidate), !candidate.is_folder)).0 +=
            1;
    }
    if ranks.len() > 1 {
        let main = ranks.iter().max_by_key(|(_, rank)| **rank).map(|(series, _)| *series);
        found.retain(|candidate| is_labelled(candidate) || Some(series(&candidate.path)) == main);
    }
}

/// The checkpoint that a path given to a one-off command means: itself, or the latest of its run.
pub fn latest(path: &Path) -> PathBuf {
    if !path.is_dir() || holds_model(path) {
        return path.to_owned();
    }
    let found: Vec<_> = runs_in(path).iter().flat_map(|run| candidates(run)).collect();
    let is_trainers = found.iter().any(|candidate| candidate.is_trainers);
    let newest = found.iter().map(|candidate| candidate.stamped.modified).fold(0.0, f64::max);
    let is_usable = |candidate: &&Candidate| match candidate.step {
        Some(_) => candidate.sealed || !is_trainers,
        // One that is older than the checkpoints is left from an earlier run.
        None => !candidate.is_final || candidate.stamped.modified >= newest,
    };
    // Of several files, one with no step in its name may be anything.
    let latest = found
        .iter()
        .filter(is_usable)
        .max_by_key(|candidate| (!candidate.is_empty, candidate.is_final, candidate.step.is_some()));
    latest.map_or(path.to_owned(), |candidate| candidate.path.clone())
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
    let is_part_of_a_folder = hf::is_weights(&name) && name.contains("-of-");
    !other && !is_part_of_a_folder && (name.ends_with(".ckpt") || torch && (named || step_in_name(path).is_some()))
}
