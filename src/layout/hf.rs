//! Folders written by transformers and PEFT: `save_pretrained`, and the Trainer's `checkpoint-N`.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;

use super::{Checkpoint, Format, trainer};
use crate::fault::{fault, refuse};
use crate::files;
use crate::pickle::Archive;

pub(super) const STATE: &str = "trainer_state.json";
pub(super) const ARGUMENTS: &str = "training_args.bin";
const ADAPTER_CONFIG: &str = "adapter_config.json";

/// In the order in which transformers looks for them.
const WEIGHTS: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];
const ADAPTER_WEIGHTS: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];

/// The limit that the safetensors format itself sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

pub(super) fn is_weights(name: &str) -> bool {
    let shard = name.starts_with("model-") && name.contains("-of-") || name.starts_with("pytorch_model-");
    shard || WEIGHTS.contains(&name) || ADAPTER_WEIGHTS.contains(&name)
}

pub(super) fn has_config(dir: &Path) -> bool {
    dir.join("config.json").exists() || dir.join(ADAPTER_CONFIG).exists()
}

pub(super) fn is_model_file(name: &str) -> bool {
    const NAMES: [&str; 5] = ["config.json", "generation_config.json", ADAPTER_CONFIG, STATE, ARGUMENTS];
    is_weights(name) || is_tokenizer_file(name) || NAMES.contains(&name) || name.ends_with(".safetensors")
}

pub fn is_tokenizer_file(name: &str) -> bool {
    ["special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"].contains(&name)
        || ["tokenizer.", "tokenizer_config", "chat_template"].iter().any(|start| name.starts_with(start))
}

pub(super) fn inspect(dir: &Path) -> Result<Checkpoint> {
    let present = |names: &[&str]| names.iter().map(|name| dir.join(name)).find(|path| path.exists());
    let (format, config, listed) = match (present(&WEIGHTS), present(&ADAPTER_WEIGHTS)) {
        (_, Some(adapter)) if dir.join(ADAPTER_CONFIG).exists() => (Format::Peft, ADAPTER_CONFIG, adapter),
        (Some(model), _) => (Format::Transformers, "config.json", model),
        (None, Some(_)) => refuse!(Incomplete, "{} has no {ADAPTER_CONFIG} yet", dir.display()),
        (None, None) => return Err(no_weights(dir)),
    };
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

    let mut found = Checkpoint::new(dir, format, weights);
    found.facts.adapter = format == Format::Peft;
    found.config = files::read_json_if_present(&dir.join(config))?;
    trainer::describe(dir, &mut found)?;
    Ok(found)
}

fn no_weights(dir: &Path) -> anyhow::Error {
    let inside = files::children(dir).into_iter().flat_map(|path| [files::children(&path), vec![path]].concat());
    if inside.into_iter().any(|path| files::name(&path).ends_with("_model_states.pt")) {
        return fault!(
            Unsupported,
            "{} holds unconsolidated DeepSpeed shards",
            dir.display(),
            advice = "set stage3_gather_16bit_weights_on_model_save, or run zero_to_fp32.py on it"
        );
    }
    fault!(
        Incomplete,
        "{} holds no model weights",
        dir.display(),
        advice = "give a checkpoint or the folder that the trainer saves to"
    )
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
