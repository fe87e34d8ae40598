//! nanochat's `model_N.pt` and `meta_N.json`, with the tokenizer and data under its base folder.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

use super::{Checkpoint, Format};
use crate::fault::fault;
use crate::files;
use crate::pickle::Archive;
use crate::record::{AnyPath, Logged, Start, TrainerSettings};

pub(super) const STAGES: [&str; 4] =
    ["base_checkpoints", "mid_checkpoints", "chatsft_checkpoints", "chatrl_checkpoints"];

/// The decay of `smooth_train_loss`, which is saved without its bias correction.
const SMOOTHING: f64 = 0.9;

pub(super) fn meta_path(model: &Path) -> Option<PathBuf> {
    let name = files::name(model);
    let digits = name.strip_prefix("model_")?.strip_suffix(".pt")?;
    Some(model.with_file_name(format!("meta_{digits}.json")))
}

/// Told by the tensors, since the meta file is written after them.
pub(super) fn wrote(archive: &Archive) -> bool {
    let mut names = archive.pickle.root().entries().filter_map(|(name, _)| name.str());
    meta_path(&archive.path).is_some() && names.any(|name| name.ends_with("attn.c_q.weight"))
}

/// Each rank writes one, after the model.
pub(super) fn optimizer_files(model: &Path) -> Vec<PathBuf> {
    let name = files::name(model);
    let Some(digits) = name.strip_prefix("model_").and_then(|rest| rest.strip_suffix(".pt")) else { return Vec::new() };
    let ranks = (0..).map(|rank| model.with_file_name(format!("optim_{digits}_rank{rank}.pt")));
    ranks.take_while(|path| path.exists()).chain([model.with_file_name(format!("optim_{digits}.pt"))]).collect()
}

/// By default the number of steps is worked out from the model's size, and is not recorded.
fn is_last_step(archive: &Archive, meta: &Value, step: u64) -> bool {
    let settings = &meta["user_config"];
    // Only the last save falls between the regular ones.
    if settings["save_every"].as_u64().is_some_and(|every| every > 0 && !step.is_multiple_of(every)) {
        return true;
    }
    let batch = meta["total_batch_size"].as_u64().or(settings["total_batch_size"].as_u64()).filter(|&batch| batch > 0);
    let (Some(ratio), Some(batch)) = (settings["target_param_data_ratio"].as_f64(), batch) else { return false };
    if settings["target_flops"].as_f64().is_some_and(|flops| flops > 0.0) {
        return false;
    }
    let (mut all, mut matrices) = (0.0, 0.0);
    for (name, tensor) in archive.pickle.root().entries() {
        let (Some(name), Some(view)) = (name.str(), archive.view(tensor)) else { continue };
        let parameters: f64 = view.shape.iter().map(|&size| size as f64).product();
        all += parameters;
        if name.contains("transformer.h.") || name.ends_with("lm_head.weight") {
            matrices += parameters;
        }
    }
    // Until 27 January 2026, all parameters counted.
    [matrices, all].into_iter().any(|parameters| (ratio * parameters) as u64 / batch == step)
}

pub(super) fn inspect(archive: &Archive) -> Result<Checkpoint> {
    let path = &*archive.path;
    let meta: Value = files::read_json(&meta_path(path).unwrap_or_default())
        .map_err(|error| fault!(Incomplete, "{error:#}", advice = "nanochat writes it after the model"))?;
    let mut found = Checkpoint::new(path, Format::Nanochat, vec![path.to_owned()]);
    let settings = &meta["user_config"];
    found.config = meta["model_config"].clone();
    found.training_length = found.config["sequence_len"].as_u64().map(|length| length as usize);
    found.facts.last_step = settings["num_iterations"].as_u64();

    let absolute = path.canonicalize()?;
    let stage = absolute.ancestors().nth(2).map(files::name).unwrap_or_default();
    found.facts.chat_tuned = STAGES[1..].contains(&stage.as_str());
    if !found.facts.chat_tuned && settings.is_object() && settings["save_every"].as_u64().is_none_or(|every| every == 0)
    {
        found.facts.hides_overfitting = Some("nanochat saves only at the end; pass --save-every".into());
        found.facts.last_step = found.step;
    }
    let is_end_recorded = found.facts.last_step.is_some_and(|last| last > 0);
    // Supervised tuning saves only at its end, which may come before `num_iterations`.
    let saves_once = found.facts.chat_tuned && stage != STAGES[3];
    if saves_once || !is_end_recorded && found.step.is_some_and(|step| is_last_step(archive, &meta, step)) {
        found.facts.last_step = found.step;
    }
    found.start = match settings["resume_from_step"].as_i64() {
        Some(0..) => Start::Resumed,
        _ if settings.is_object() => Start::Fresh(TrainerSettings::of(settings)),
        _ => Start::Unknown,
    };
    if let Some(step) = found.step {
        let number = |value: &Value| value.as_f64().or_else(|| value.as_str()?.parse().ok());
        let smoothed = number(&meta["loop_state"]["smooth_train_loss"]).filter(|_| step > 0);
        // `val_bpb` is the latest evaluation, which is this step's only when the intervals meet.
        let evaluated = settings["eval_every"].as_u64().is_none_or(|every| every > 0 && step % every == 0);
        found.logged.push(Logged {
            step,
            train_loss: smoothed.map(|loss| loss / (1.0 - SMOOTHING.powf(step as f64))),
            val_loss: None,
            val_bpb: number(&meta["val_bpb"]).filter(|_| evaluated || found.facts.last_step == Some(step)),
        });
    }

    let default = std::env::var_os("NANOCHAT_BASE_DIR").map(PathBuf::from);
    let default = default.or_else(|| Some(std::env::home_dir()?.join(".cache/nanochat")));
    let mut roots = absolute.ancestors().skip(1).take(3).map(PathBuf::from).chain(default);
    if let Some(root) = roots.find(|root| root.join("tokenizer/tokenizer.pkl").exists()) {
        found.tokenizer_places = vec![root.join("tokenizer")];
        let shards = |folder: &str| -> Vec<PathBuf> {
            files::children(&root.join(folder))
                .into_iter()
                .filter(|path| files::name(path).ends_with(".parquet"))
                .collect()
        };
        // Chat stages train on other data, so the pretraining shards would say nothing about overfitting.
        let all = ["base_data_climbmix", "base_data"].map(shards).into_iter().find(|all| !all.is_empty());
        if let Some((val, train)) = all.as_deref().and_then(<[_]>::split_last).filter(|_| !found.facts.chat_tuned) {
            // The first shard is the one that every run has certainly trained on.
            found.facts.own_train = train.first().map(|path| AnyPath(files::canonical(path)));
            found.facts.own_val = Some(AnyPath(files::canonical(val)));
        }
    }
    Ok(found)
}
