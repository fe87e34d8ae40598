//! Folders written by transformers and PEFT: `save_pretrained`, and the Trainer's `checkpoint-N`.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;

use super::{Checkpoint, Format};
use crate::fault::{fault, refuse};
use crate::files;
use crate::pickle::Archive;

pub(super) const STATE: &str = "trainer_state.json";
pub(super) const ARGUMENTS: &str = "training_args.bin";
pub(super) const CONFIG: &str = "config.json";
pub(super) const ADAPTER_CONFIG: &str = "adapter_config.json";

/// In the order in which transformers looks for them.
const WEIGHTS: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];
const ADAPTER_WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// The limit that the safetensors format itself sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) fn is_weights(name: &str) -> bool {
    let is_numbered = (name.starts_with("model-") || name.starts_with("ft-model-")) && name.contains("-of-");
    let shard = is_numbered || name.starts_with("pytorch_model-");
    shard || WEIGHTS.contains(&name) || ADAPTER_WEIGHTS.contains(&name)
}

pub(super) fn has_config(dir: &Path) -> bool {
    dir.join(CONFIG).exists() || dir.join(ADAPTER_CONFIG).exists()
}

pub(super) fn is_model_file(name: &str) -> bool {
    const NAMES: [&str; 5] = [CONFIG, "generation_config.json", ADAPTER_CONFIG, STATE, ARGUMENTS];
    is_weights(name) || is_tokenizer_file(name) || NAMES.contains(&name) || name.ends_with(".safetensors")
}

pub fn is_tokenizer_file(name: &str) -> bool {
    ["special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"].contains(&name)
        || ["tokenizer.", "tokenizer_config", "chat_template"].iter().any(|start| name.starts_with(start))
}

pub(super) fn is_adapter_file(name: &str) -> bool {
    name == ADAPTER_CONFIG || ADAPTER_WEIGHTS.contains(&name)
}

/// Whether the model in a folder with these files is its adapter, and not any whole weights beside that.
pub(super) fn is_adapter(dir: &Path, names: &[String]) -> bool {
    let has = |wanted: &[&str]| names.iter().any(|name| wanted.contains(&name.as_str()));
    let has_whole_weights = names.iter().any(|name| is_weights(name) && !is_adapter_file(name));
    has(&ADAPTER_WEIGHTS) && (!has_whole_weights || has(&[ADAPTER_CONFIG]) && !is_torchtunes(dir))
}

/// torchtune saves the merged weights beside the adapter. Anyone else's whole weights may be the base.
fn is_torchtunes(dir: &Path) -> bool {
    // PEFT writes every key, and torchtune only a few.
    let config = files::read_json::<serde_json::Value>(&dir.join(ADAPTER_CONFIG));
    ["adapter_model.pt", "original_repo_id.json"].iter().any(|name| dir.join(name).exists())
        || files::name(dir).starts_with("epoch_")
        || config.is_ok_and(|config| config["inference_mode"].is_null())
}

/// Whether the weights among these files are without values, as the Trainer saves them when ZeRO-3 does not gather.
pub(super) fn is_placeholder(entries: &[PathBuf]) -> bool {
    let is_empty = |path: &PathBuf| safetensors_header(path).is_ok_and(|(listed, _)| listed.data_len() == 0);
    entries.iter().filter(|path| is_weights(&files::name(path))).all(is_empty)
}

pub(super) fn inspect(dir: &Path, format: Format) -> Result<Checkpoint> {
    let (names, config) =
        if format == Format::Peft { (&ADAPTER_WEIGHTS[..], ADAPTER_CONFIG) } else { (&WEIGHTS[..], CONFIG) };
    let Some(listed) = names.iter().map(|name| dir.join(name)).find(|path| path.exists()) else {
        refuse!(
            Incomplete,
            "{} has shards of weights and no index of them",
            dir.display(),
            advice = "wait for the save to end, or copy it again"
        );
    };
    // PEFT and torchtune write it after the weights.
    if !dir.join(config).exists() && (format == Format::Peft || dir.join("adapter_model.pt").exists()) {
        refuse!(Incomplete, "{} has no {config} yet", dir.display());
    }
    let weights = if files::name(&listed).ends_with(".json") { shards(&listed)? } else { vec![listed] };
    for path in &weights {
        if !path.exists() {
            refuse!(Incomplete, "{} is missing", path.display(), advice = "wait for the save to end, or copy it again");
        } else if path.extension().is_some_and(|end| end == "safetensors") {
            safetensors_header(path)?;
        } else {
            Archive::open(path)?;
        }
    }

    Ok(Checkpoint { config: files::read_json_if_present(&dir.join(config))?, ..Checkpoint::new(dir, format, weights) })
}

fn shards(index: &Path) -> Result<Vec<PathBuf>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let names: BTreeSet<_> = files::read_json::<Index>(index)?.weight_map.into_values().collect();
    if let Some(name) = names.iter().find(|name| name.contains('/')) {
        refuse!(
            Corrupt,
            "{} names {name}, which is outside its folder",
            index.display(),
            advice = "save the model again"
        );
    }
    Ok(names.iter().map(|name| index.with_file_name(name)).collect())
}

/// The tensors that a safetensors file lists and where their data starts, once all of that data is there.
pub fn safetensors_header(path: &Path) -> Result<(safetensors::tensor::Metadata, u64)> {
    let file = files::open(path)?;
    let length = file.metadata()?.len();
    let cut_short = || {
        fault!(
            Incomplete,
            "{} is cut short at {length} bytes",
            path.display(),
            advice = "wait for the save to end, or copy it again"
        )
    };
    let mut size = [0; 8];
    file.read_exact_at(&mut size, 0).map_err(|_| cut_short())?;
    if size == *b"version " {
        refuse!(Corrupt, "{} is a Git LFS pointer", path.display(), advice = "run `git lfs pull`");
    }
    let size = u64::from_le_bytes(size);
    if size > MAX_HEADER_BYTES {
        refuse!(
            Corrupt,
            "{} is not a safetensors file: it claims a header of {size} bytes",
            path.display(),
            advice = "save or copy it again"
        );
    }
    if size == 0 || 8 + size > length {
        return Err(cut_short());
    }
    let mut header = vec![0; size as usize];
    file.read_exact_at(&mut header, 8).map_err(|_| cut_short())?;
    let listed: safetensors::tensor::Metadata = serde_json::from_slice(&header).map_err(|error| {
        fault!(Corrupt, "{} has a damaged header: {error}", path.display(), advice = "save or copy it again")
    })?;
    if (listed.data_len() as u64).saturating_add(8 + size) > length {
        return Err(cut_short());
    }
    if is_unfilled(&file, &listed, 8 + size) {
        refuse!(
            Incomplete,
            "{} ends in zeros, as a file does that was allocated and not yet filled",
            path.display(),
            advice = "wait for the save to end, or copy it again"
        );
    }
    Ok((listed, 8 + size))
}

/// Whether the last matrix is blank at its end, and also further in than any rows that pad a vocabulary.
fn is_unfilled(file: &std::fs::File, listed: &safetensors::tensor::Metadata, data_start: u64) -> bool {
    // LoRA's second matrix starts at zero.
    let matrices =
        listed.tensors().into_iter().filter(|(name, info)| info.shape.len() == 2 && !name.contains("lora_B"));
    let last = matrices.map(|(_, info)| info.data_offsets).filter(|(start, end)| end > start).max();
    last.is_some_and(|(start, end)| {
        let blank_before = |at: usize| {
            let mut bytes = vec![1; (at - start).min(256)];
            let from = data_start + (at - bytes.len()) as u64;
            file.read_exact_at(&mut bytes, from).is_ok() && bytes.iter().all(|&byte| byte == 0)
        };
        blank_before(end) && blank_before(end - (end - start) / 10)
    })
}
