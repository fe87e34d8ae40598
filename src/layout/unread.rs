//! Weights that are plainly there and cannot be read, and what to do about each kind.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::RegexSet;

use super::step_in_name;
use crate::fault::{Cause, Fault};
use crate::files;

/// verl writes the step here once a save is over.
const LAST_SAVE: &str = "latest_checkpointed_iteration.txt";

const MEGATRON: &str = "a Megatron checkpoint";
const CONVERT: &str = "convert it to the transformers format, and watch or eval that";

/// A pattern for a file's name, what such a file is, and the way forward.
const KINDS: [(&str, &str, &str); 12] = [
    (
        r"^model_world_size_\d+_rank_\d+\.pt$",
        "verl's per-rank shards",
        "add hf_model to verl's checkpoint.save_contents, or merge them with `python -m verl.model_merger merge`",
    ),
    (
        r"^pytorch_model_fsdp(_\d+)?_rank\d+\.bin$",
        "FSDP's per-rank shards",
        "set FSDP's state_dict_type to SHARDED_STATE_DICT or FULL_STATE_DICT",
    ),
    (
        r"^(\d+_)?adapters\.(safetensors|npz)$",
        "an mlx-lm adapter",
        "merge it into its base with `mlx_lm.fuse`, and eval that",
    ),
    (
        r"^lit_model\.pth",
        "a litgpt model",
        "convert it with `litgpt convert_from_litgpt`, after `litgpt merge_lora` for an adapter",
    ),
    (r"\.gguf$", "a GGUF export", "give the checkpoint that it was made from"),
    (r"^(model_optim_rng\.pt|common\.pt)$", MEGATRON, CONVERT),
    (r"\.nemo$", "a NeMo archive", CONVERT),
    (r"^(_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt)$", "an Orbax checkpoint", CONVERT),
    (r"^(flax_model|model|params|checkpoint).*\.msgpack$", "Flax weights", CONVERT),
    (r"\.keras$|(model|weights).*\.h5$|\.data-\d+-of-\d+$", "TensorFlow weights", CONVERT),
    (r"^consolidated(\.\d+)?\.(pth|safetensors)$", "weights in Meta's or Mistral's own layout", CONVERT),
    (r"\.(onnx|pdparams)$", "an ONNX or Paddle model", "give the PyTorch checkpoint that it was made from"),
];

/// Parts of the names of files that hold weights, and of those that hold data or a trainer's state even so.
const WEIGHTS: [&str; 4] = ["model", "weight", "adapter", "param"];
const TORCH_WEIGHTS: [&str; 12] =
    ["ckpt", "checkpoint", "best", "last", "latest", "final", "rank", "state_dict", "net", "lora", "ema", "policy"];
const NOT_WEIGHTS: [&str; 8] = ["optim", "rng", "random", "sched", "data", "token", "cache", "extra_state"];

static PATTERNS: LazyLock<RegexSet> =
    LazyLock::new(|| RegexSet::new(KINDS.map(|(pattern, ..)| pattern)).expect("valid patterns"));

pub(super) struct Unread {
    pub files: Vec<PathBuf>,
    what: &'static str,
    advice: &'static str,
}

impl Unread {
    pub fn is_known(name: &str) -> bool {
        PATTERNS.is_match(name)
    }

    /// Its distributed checkpoints look like PyTorch's, but name and arrange their tensors otherwise.
    pub fn is_megatrons(names: &[String]) -> bool {
        ["common.pt", "metadata.json"].iter().all(|marker| names.iter().any(|name| name == marker))
    }

    pub fn known_among(paths: &[PathBuf]) -> Option<Self> {
        let kind_of = |path: &PathBuf| PATTERNS.matches(&files::name(path)).into_iter().next();
        let kind = paths.iter().filter_map(kind_of).min()?;
        let (_, what, advice) = KINDS[kind];
        Some(Self { files: paths.iter().filter(|path| kind_of(path) == Some(kind)).cloned().collect(), what, advice })
    }

    pub fn among(paths: &[PathBuf]) -> Option<Self> {
        Self::known_among(paths).or_else(|| {
            let files: Vec<_> = paths.iter().filter(|path| looks_like_weights(path)).cloned().collect();
            (!files.is_empty()).then_some(Self {
                files,
                what: "weights in a layout that is not known",
                advice: "save each step with save_pretrained, or as one state dict with a name such as step-500.pt",
            })
        })
    }

    pub fn several(folders: Vec<PathBuf>) -> Self {
        Self { files: folders, what: "more than one model", advice: "give one of them to `stepwatch eval`" }
    }

    /// `dir` is the checkpoint or run that they were found in.
    pub fn refusal(&self, dir: &Path) -> anyhow::Error {
        let shown = |path: &PathBuf| path.strip_prefix(dir).unwrap_or(path).display().to_string();
        let mut names = self.files.iter().take(2).map(shown).collect::<Vec<_>>().join(", ");
        if self.files.len() > 2 {
            names += &format!(" and {} more", self.files.len() - 2);
        }
        let message = format!("{} holds {}, which stepwatch cannot read: {names}", dir.display(), self.what);
        let cause = if is_still_being_saved(dir) { Cause::Incomplete } else { Cause::Unsupported };
        Fault::new(cause, message).advise(self.advice).into()
    }
}

/// Whole weights may yet follow the shards.
fn is_still_being_saved(dir: &Path) -> bool {
    let last = files::read_text(&dir.with_file_name(LAST_SAVE)).ok().and_then(|text| text.trim().parse::<u64>().ok());
    last.zip(step_in_name(dir)).is_some_and(|(last, step)| last < step)
}

fn looks_like_weights(path: &Path) -> bool {
    let name = files::name(path).to_lowercase();
    let Some((stem, ending)) = name.rsplit_once('.') else { return false };
    let has_any = |parts: &[&str]| parts.iter().any(|part| stem.contains(part));
    let is_weights = match ending {
        "safetensors" | "ckpt" => true,
        "pt" | "pth" => has_any(&WEIGHTS) || has_any(&TORCH_WEIGHTS),
        "bin" | "npz" => has_any(&WEIGHTS),
        _ => false,
    };
    let is_draft = name.starts_with('.') || name.starts_with("tmp");
    is_weights && !has_any(&NOT_WEIGHTS) && !is_draft && path.is_file()
}
