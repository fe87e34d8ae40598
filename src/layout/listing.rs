//! Finding what may be a checkpoint in a run folder, from names alone.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use super::search::{self, Found, Kind, has_labelled_step, is_checkpoint_file};
use super::stamp::{Survey, survey};
use super::{Stamped, hf, nanochat, step_in_name};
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
    /// Whether its weights are of a kind that cannot be read.
    is_unread: bool,
    /// Whether it has a file that only the Trainer writes.
    pub is_trainers: bool,
    /// The Trainer writes `trainer_state.json` last, and it is there.
    pub sealed: bool,
}

impl Candidate {
    fn new(path: PathBuf, step: Option<u64>, is_final: bool) -> Self {
        let Survey { watched, is_unread } = survey(&path);
        let has = |name: &str| step.is_some() && watched.iter().any(|file| file.ends_with(name));
        Self {
            stamped: Stamped::files(&watched),
            step,
            is_final,
            is_folder: watched.first() != Some(&path),
            is_empty: watched.is_empty(),
            is_unread,
            is_trainers: has(hf::STATE) || has(hf::ARGUMENTS),
            sealed: has(hf::STATE),
            path,
        }
    }
}

/// The run folders that `dir` stands for: itself, or the runs below it if it has no checkpoints of its own.
pub fn runs_in(dir: &Path) -> Vec<PathBuf> {
    let mut nested: Vec<_> = nanochat::STAGES.iter().flat_map(|stage| files::children(&dir.join(stage))).collect();
    let versions = files::children(&dir.join("lightning_logs")).into_iter().chain(files::children(dir));
    nested
        .extend(versions.filter(|path| files::name(path).starts_with("version_") && path.join("checkpoints").is_dir()));
    nested.retain(|path| path.is_dir());
    let own = saves(dir);
    // A subfolder's model may be the last of a run in there.
    let is_in_a_subfolder = |save: &Candidate| save.is_folder && save.path != dir;
    let is_its_own = |save: &Candidate| !is_in_a_subfolder(save) || save.step.is_some() && !is_run(&save.path);
    if own.iter().any(is_its_own) {
        return vec![dir.to_owned()];
    }
    if nested.is_empty() {
        files::folders_below(dir, search::MAX_DEPTH, |folder| {
            let is_found = is_run(folder);
            nested.extend(is_found.then(|| folder.to_owned()));
            !is_found
        });
        nested.sort();
    }
    if nested.is_empty() { vec![dir.to_owned()] } else { nested }
}

/// Whether a folder that was not named by the user has a trainer's checkpoints in it.
fn is_run(dir: &Path) -> bool {
    let is_save = |path: &PathBuf| {
        let name = files::name(path);
        let is_numbered_file = name.starts_with("model_") && step_in_name(path).is_some() && path.is_file();
        (has_labelled_step(path) || is_numbered_file || name == "ckpt.pt") && is_checkpoint(path)
    };
    let name = files::name(dir);
    !["tmp", "checkpoint-"].iter().any(|start| name.starts_with(start))
        && !is_step_folder(dir)
        && checkpoint_homes(dir).iter().any(|home| files::first_children(home).iter().any(is_save))
}

fn checkpoint_homes(run: &Path) -> [PathBuf; 3] {
    [run.to_owned(), run.join("checkpoints"), run.join("checkpoint")]
}

/// If the run has no checkpoints but does hold weights, it stands for them itself, so that they are refused by name.
pub fn candidates(run: &Path) -> Vec<Candidate> {
    let found = saves(run);
    if found.is_empty() && !matches!(search::find(run, &files::first_children(run)), Found::Nothing) {
        return vec![Candidate::new(run.to_owned(), None, false)];
    }
    found
}

fn saves(run: &Path) -> Vec<Candidate> {
    let mut entries = checkpoint_homes(run).map(|home| files::children(&home)).concat();
    // These are a part of the model in the run folder, whatever their names suggest.
    entries.retain(|path| {
        !files::name(path).starts_with("pytorch_model_fsdp") && !search::is_training_state(&files::name(path))
    });
    entries.retain(|path| !["tmp", "."].iter().any(|start| files::name(path).starts_with(start)));
    // A link such as `last` is one more name for something that is already listed.
    let (links, mut entries): (Vec<_>, Vec<_>) = entries.into_iter().partition(|path| path.is_symlink());
    if !links.is_empty() {
        let mut known: HashSet<_> = entries.iter().filter_map(|path| path.canonicalize().ok()).collect();
        entries.extend(links.into_iter().filter(|link| link.canonicalize().is_ok_and(|target| known.insert(target))));
    }

    let (numbered, unnumbered): (Vec<_>, Vec<_>) = entries.into_iter().partition(|path| step_in_name(path).is_some());
    let mut found: Vec<_> = numbered.iter().filter_map(|path| numbered_candidate(path)).collect();
    drop_unread_exports(&mut found);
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
    is_checkpoint(path).then(|| Candidate::new(path.to_owned(), Some(step), false))
}

/// For a path that is named as one.
fn is_checkpoint(path: &Path) -> bool {
    match path.metadata() {
        Ok(about) if about.is_dir() => {
            files::name(path).starts_with("checkpoint-") || holds_model(path) || is_step_folder(path)
        }
        Ok(_) => is_checkpoint_file(path),
        Err(_) => false,
    }
}

/// Whether it is named as a step, as `run_1` is not, and has one step's weights anywhere in it.
fn is_step_folder(dir: &Path) -> bool {
    let is_number = files::name(dir).parse::<u64>().is_ok();
    if !is_number && !has_labelled_step(dir) {
        return false;
    }
    let entries = files::first_children(dir);
    // DeepSpeed's tag may repeat the step, and a link may lead back here.
    let is_other_step = |path: &PathBuf| {
        has_labelled_step(path) && step_in_name(path) != step_in_name(dir) && !path.is_symlink() && is_checkpoint(path)
    };
    !entries.iter().any(is_other_step) && !matches!(search::find(dir, &entries), Found::Nothing)
}

/// Lightning adds `-v1` to a name that is taken, and may put figures in it.
pub fn series(path: &Path) -> Series {
    let name = files::name(path);
    let letters = name.replace(|c: char| c.is_ascii_digit(), "");
    Series::of(&letters.replace("-v.", "."))
}

/// Beside checkpoints that can be read, a GGUF export or the like is no problem.
fn drop_unread_exports(found: &mut Vec<Candidate>) {
    let readable: BTreeSet<_> = found.iter().filter(|one| !one.is_unread).map(|one| series(&one.path)).collect();
    found.retain(|one| !one.is_unread || readable.is_empty() || readable.contains(&series(&one.path)));
}

/// A number at the end of a name, as in `llama-3`, is no step if the checkpoints beside it are named otherwise.
fn drop_strays(found: &mut Vec<Candidate>) {
    let is_labelled = |candidate: &Candidate| has_labelled_step(&candidate.path);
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
    if !path.is_dir() || search::kind_in(path, &files::children(path)).is_some() || is_step_folder(path) {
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

/// Whether the folder itself is a model. One that has a DeepSpeed tag in it may as well be a run.
fn holds_model(dir: &Path) -> bool {
    match search::kind_in(dir, &files::children(dir)) {
        Some(Kind::DeepSpeed(tag)) => tag == dir,
        kind => kind.is_some(),
    }
}
