//! What each trainer writes: which files make a checkpoint, its step, and whether it is complete.

mod borrowed;
mod dcp;
mod deepspeed;
mod folder;
mod fsdp;
mod hf;
mod lightning;
mod listing;
mod log;
mod nanochat;
mod nanogpt;
mod objective;
mod python_json;
mod quantisation;
mod rows;
mod search;
mod stamp;
mod trainer;
mod trainer_state;
mod unread;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

pub use deepspeed::is_deepspeed_model_file;
pub use hf::{is_tokenizer_file, safetensors_header};
pub use listing::{Candidate, candidates, latest, numbered_candidate, runs_in, series};
pub use log::read_log;
pub use rows::{RowSettings, Truncation};
pub use stamp::Stamped;

use crate::files;
use crate::pickle::{self, Archive};
use crate::record::{Facts, Logged, Start};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Transformers,
    Peft,
    NanoGpt,
    Nanochat,
    Lightning,
    Dcp,
    Fsdp,
    DeepSpeed,
    StateDict,
}

impl Format {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Transformers => "transformers",
            Self::Peft => "PEFT adapter",
            Self::NanoGpt => "nanoGPT",
            Self::Nanochat => "nanochat",
            Self::Lightning => "Lightning",
            Self::Dcp => "torch.distributed.checkpoint",
            Self::Fsdp => "FSDP",
            Self::DeepSpeed => "DeepSpeed",
            Self::StateDict => "state dict",
        }
    }
}

/// A checkpoint whose weights are all on disk.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub path: PathBuf,
    /// Where the model's own files are: `path`, a folder within it, or the folder that holds it.
    pub folder: PathBuf,
    pub format: Format,
    /// Absent when neither the files nor their names record one.
    pub step: Option<u64>,
    pub weights: Vec<PathBuf>,
    /// The trainer's description of the model or adapter; null if it saved none.
    pub config: Value,
    /// The file that `config` is from, for an adapter whose format has no place for it.
    pub adapter_config: Option<PathBuf>,
    /// Where the trainer's tokenizer may be, best first.
    pub tokenizer_places: Vec<PathBuf>,
    /// The sequence length used in training, where recorded.
    pub training_length: Option<usize>,
    pub rows: RowSettings,
    pub logged: Vec<Logged>,
    /// The file that `logged` is from, if the trainer saves its whole log with each checkpoint.
    pub log_file: Option<PathBuf>,
    pub start: Start,
    /// The step that the trainer holds to be its best, and so spares in its rotation.
    pub spared_step: Option<u64>,
    pub facts: Facts,
}

impl Checkpoint {
    fn new(path: &Path, format: Format, weights: Vec<PathBuf>) -> Self {
        let folder = if path.is_dir() { path } else { files::parent(path) };
        Self {
            path: path.to_owned(),
            folder: folder.to_owned(),
            format,
            step: step_in_name(path),
            weights,
            config: Value::Null,
            adapter_config: None,
            tokenizer_places: folder.ancestors().take(2).map(Path::to_owned).collect(),
            training_length: None,
            rows: RowSettings::default(),
            logged: Vec::new(),
            log_file: None,
            start: Start::Unknown,
            spared_step: None,
            facts: Facts::default(),
        }
    }

    /// Recognises the trainer. Fails with `Cause::Incomplete` while the weights are still being written.
    pub fn inspect(path: &Path) -> Result<Self> {
        if path.metadata().with_context(|| format!("cannot read {}", path.display()))?.is_dir() {
            return folder::inspect(path);
        }
        let (name, folder) = (files::name(path), files::parent(path));
        if hf::is_weights(&name) && hf::has_config(folder) || fsdp::is_weights(&name) || is_deepspeed_model_file(&name)
        {
            return folder::inspect(folder);
        }
        // Those are whole state dicts, which a user's own scorer may know.
        match unread::Unread::known_among(&[path.to_owned()]).filter(|_| !name.ends_with(".pth")) {
            Some(unread) => Err(unread.refusal(folder)),
            None => Self::inspect_file(path),
        }
    }

    fn inspect_file(path: &Path) -> Result<Self> {
        let name = files::name(path);
        if name.ends_with(".safetensors") {
            safetensors_header(path)?;
            return Ok(Self::new(path, Format::StateDict, vec![path.to_owned()]));
        }
        let archive = Archive::open(path)?;
        let root = archive.pickle.root();
        if root.get("model_args").is_some() {
            nanogpt::inspect(&archive)
        } else if root.get("pytorch-lightning_version").is_some() {
            Ok(lightning::inspect(&archive))
        } else if nanochat::wrote(&archive) {
            nanochat::inspect(&archive)
        } else {
            let mut found = Self::new(path, Format::StateDict, vec![path.to_owned()]);
            let recorded = ["step", "global_step", "iter_num"].iter().find_map(|key| root.get(key)?.count());
            found.step = recorded.or(found.step);
            Ok(found)
        }
    }

    /// A model that is yet to be trained: a folder with its weights, or only its config.
    pub fn planned(path: &Path) -> Result<Self> {
        if path.is_dir() && files::children(path).iter().any(|file| hf::is_weights(&files::name(file))) {
            return Self::inspect(path);
        }
        let mut planned = Self::new(path, Format::Transformers, Vec::new());
        planned.config = files::read_json(&files::config_at(path))?;
        planned.tokenizer_places.truncate(1);
        Ok(planned)
    }

    /// The files that the trainer's own library needs to load this model: no optimizer, where that is separate.
    /// Each comes with its place in a copy, in which the model's folder is the top one.
    pub fn model_files(&self) -> Vec<(PathBuf, PathBuf)> {
        let mut placed: Vec<(PathBuf, PathBuf)> = Vec::new();
        for file in stamp::watched_files(&self.path).into_iter().chain(self.adapter_config.clone()) {
            let place = file.strip_prefix(&self.folder).unwrap_or(Path::new(file.file_name().unwrap_or_default()));
            if placed.iter().all(|(taken, _)| taken != place) {
                placed.push((place.to_owned(), file));
            }
        }
        placed
    }

    /// What another program is to load: the model's own folder, or its file.
    pub fn model_path(&self) -> &Path {
        if self.folder.starts_with(&self.path) { &self.folder } else { &self.path }
    }

    /// Whether it is a save that a training run made, rather than a model as it was published.
    pub fn is_from_a_run(&self) -> bool {
        let has_trainers_files =
            |folder: &Path| [hf::STATE, hf::ARGUMENTS].iter().any(|name| folder.join(name).exists());
        // A final model may be saved without them, above the checkpoints or beside them.
        let mut neighbours = [&self.path, files::parent(&self.path)].into_iter().flat_map(files::children);
        labelled_step(&files::name(&self.path).to_lowercase()).is_some()
            || has_trainers_files(&self.folder)
            || neighbours.any(|path| files::name(&path).starts_with("checkpoint-") && has_trainers_files(&path))
    }

    /// Whether this one of its files holds tensors.
    pub fn is_weights(&self, file: &Path) -> bool {
        self.weights.iter().any(|weights| weights == file)
            || file.extension().is_some_and(|end| end == "distcp" || end == "safetensors")
    }
}

/// Whether these tensors, by name, include a LoRA adapter's.
fn is_lora(tensors: pickle::Value) -> bool {
    tensors.entries().any(|(name, _)| name.str().is_some_and(|name| name.contains(".lora_A.")))
}

/// The room that a numbered checkpoint takes, optimizer included.
pub fn disk_bytes(path: &Path) -> u64 {
    let parts = [files::canonical(path)].into_iter().chain(nanochat::optimizer_files(path));
    parts.map(|part| files::bytes_under(&part)).fold(0, u64::saturating_add)
}

/// The number in a name such as `checkpoint-500`, `step_500.pt` or `epoch=1-step=500.ckpt`.
fn step_in_name(path: &Path) -> Option<u64> {
    let name = files::name(path).to_lowercase();
    let mut numbers = name.split(|c: char| !c.is_ascii_digit()).filter(|digits| !digits.is_empty());
    // `model_500.pt` and `500/` count steps; `gpt2` and `llama-3.2-1b` do not.
    let stem = name.split_once('.').filter(|_| !path.is_dir()).map_or(&*name, |(stem, _)| stem);
    let bare = || numbers.next().filter(|digits| stem.rsplit(['-', '_']).next() == Some(digits))?.parse().ok();
    labelled_step(&name).or_else(bare).filter(|&step| step <= MAX_STEP)
}

/// The number after a word that says it counts training.
fn labelled_step(name: &str) -> Option<u64> {
    ["step", "iter", "checkpoint", "ckpt", "epoch"].iter().find_map(|label| {
        let after = name.rsplit_once(label)?.1.trim_start_matches(['s', '-', '_', '=', ' ']);
        after.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
    })
}

/// Steps are stored as signed integers and drawn as floats.
pub const MAX_STEP: u64 = 1 << 53;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steps_are_read_from_names() {
        for (name, step) in [
            ("checkpoint-500", Some(500)),
            ("epoch=1-step=300-v1.ckpt", Some(300)),
            ("model_000200.pt", Some(200)),
            ("gpt2-step_40", Some(40)),
            ("1200", Some(1200)),
            ("gpt2", None),
            ("ckpt.pt", None),
            ("gpt2-124m", None),
        ] {
            assert_eq!(step_in_name(Path::new(name)), step, "{name}");
        }
    }
}
