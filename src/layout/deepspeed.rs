//! DeepSpeed's `global_stepN`, or whatever tag it was given. Up to ZeRO stage 2, one file has all the weights. At
//! stage 3 each rank has a share of the frozen ones in its model file, and of the trained ones in its optimizer file.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{is_lora, search};
use crate::fault::{fault, refuse};
use crate::files;
use crate::pickle::{Archive, Value};

const MODEL_END: &str = "_model_states.pt";
const OPTIMIZER_END: &str = "_optim_states.pt";
const WHOLE: &str = "mp_rank_00_model_states.pt";
const SHARE_START: &str = "zero_pp_rank_";

/// Beside the tags' folders, it names the last that was saved.
const LATEST: &str = "latest";

pub fn is_deepspeed_model_file(name: &str) -> bool {
    name.ends_with(MODEL_END)
}

/// The folder with the ranks' files: `dir` itself, or its only tag.
pub(super) fn tag_folder(dir: &Path, entries: &[PathBuf]) -> Option<PathBuf> {
    let has_ranks = |entries: &[PathBuf]| entries.iter().any(|path| is_deepspeed_model_file(&files::name(path)));
    if has_ranks(entries) {
        return Some(dir.to_owned());
    }
    // The Trainer and Lightning use these names.
    let is_tag = |path: &&PathBuf| files::name(path).starts_with("global_step") || path.ends_with("checkpoint");
    let named = || {
        let tag = files::read_text(entries.iter().find(|path| path.ends_with(LATEST))?).ok()?;
        entries.iter().find(|path| files::name(path) == tag.trim())
    };
    let tag = named().or_else(|| entries.iter().find(is_tag))?;
    let is_one_of_many = entries.iter().any(|path| path != tag && search::has_labelled_step(path) && path.is_dir());
    (!is_one_of_many && has_ranks(&files::children(tag))).then(|| tag.clone())
}

/// `dir` is the checkpoint's folder, which may be `tag` itself.
pub(super) fn model_files(dir: &Path, tag: &Path) -> Vec<PathBuf> {
    let mut paths = files::children(tag);
    let is_partitioned = !paths.iter().any(|path| path.ends_with(WHOLE));
    paths.retain(|path| {
        let name = files::name(path);
        is_deepspeed_model_file(&name) || is_partitioned && name.ends_with(OPTIMIZER_END)
    });
    paths.extend(Some(dir.join(LATEST)).filter(|latest| latest.is_file()));
    paths
}

pub(super) struct Saved {
    /// The one whole file, or each rank's model file and then its optimizer file, in the order of the ranks.
    pub weights: Vec<PathBuf>,
    pub is_adapter: bool,
    pub step: Option<u64>,
}

pub(super) fn inspect(tag: &Path) -> Result<Saved> {
    let names: Vec<_> = files::children(tag).iter().map(|path| files::name(path)).collect();
    let is_plain = |name: &str| name == WHOLE || name.starts_with(SHARE_START) && name.ends_with(&format!("_{WHOLE}"));
    if let Some(name) = names.iter().find(|name| name.ends_with("model_states.pt") && !is_plain(name)) {
        refuse!(
            Unsupported,
            "{} holds {name}, so DeepSpeed has split the model by tensor, layer or expert",
            tag.display(),
            advice = "also save it whole, with save_pretrained"
        );
    }
    let is_whole = names.iter().any(|name| name == WHOLE);
    let first = Archive::open(&if is_whole { tag.join(WHOLE) } else { share(tag, 0, MODEL_END)? })?;
    let root = first.pickle.root();
    let mut weights = vec![first.path.clone()];
    if !is_whole {
        weights.push(share(tag, 0, OPTIMIZER_END)?);
        for rank in 1..rank_count(&weights[1])? {
            weights.extend([share(tag, rank, MODEL_END)?, share(tag, rank, OPTIMIZER_END)?]);
        }
    }
    let step = root.get("global_steps").and_then(Value::count);
    Ok(Saved { weights, is_adapter: root.get("module").is_some_and(is_lora), step })
}

/// One rank's file, which must be there.
fn share(tag: &Path, rank: u64, end: &str) -> Result<PathBuf> {
    let name = format!("{SHARE_START}{rank}_mp_rank_00{end}");
    let found = [tag.join(&name), tag.join(format!("bf16_{name}"))].into_iter().find(|path| path.exists());
    found.ok_or_else(|| {
        fault!(
            Incomplete,
            "{} is missing, and DeepSpeed's ZeRO-3 has a share of the weights in it",
            tag.join(name).display(),
            advice = "wait for the save to end, or gather the files of every node"
        )
    })
}

fn rank_count(optimizer_file: &Path) -> Result<u64> {
    let archive = Archive::open(optimizer_file)?;
    let recorded = archive.pickle.root().get("optimizer_state_dict").and_then(|state| state.get("partition_count"));
    let count = recorded.and_then(|count| count.count().or_else(|| count.items().filter_map(Value::count).max()));
    count.filter(|&count| count > 0).ok_or_else(|| {
        fault!(
            Corrupt,
            "{} does not say how many ranks there are",
            optimizer_file.display(),
            advice = "save or copy it again"
        )
    })
}
