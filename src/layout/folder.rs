//! Reading a checkpoint that is a folder, wherever in it the model lies.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::search::{self, Found, Kind, Model};
use super::{Checkpoint, Format, dcp, deepspeed, fsdp, hf, quantisation, step_in_name, trainer};
use crate::fault::refuse;
use crate::files;

pub(super) fn inspect(dir: &Path) -> Result<Checkpoint> {
    let Model { folder, kind } = match search::find(dir, &files::children(dir)) {
        Found::Model(model) => model,
        Found::Unread(unread) => return Err(unread.refusal(dir)),
        Found::Nothing => refuse!(
            Incomplete,
            "{} holds no model weights",
            dir.display(),
            advice = "give a checkpoint or the folder that the trainer saves to"
        ),
    };
    let places = places(dir, &folder);
    let mut found = match &kind {
        Kind::Adapter => hf::inspect(&folder, Format::Peft)?,
        Kind::Transformers => hf::inspect(&folder, Format::Transformers)?,
        Kind::Dcp => sharded(&folder, Format::Dcp, dcp::weights(&folder)?, &places)?,
        Kind::Fsdp(weights) => sharded(&folder, Format::Fsdp, fsdp::weights(weights)?, &places)?,
        Kind::DeepSpeed(tag) => {
            let saved = deepspeed::inspect(tag)?;
            let found = sharded(&folder, Format::DeepSpeed, (saved.weights, saved.is_adapter), &places)?;
            Checkpoint { step: found.step.filter(|_| search::has_labelled_step(&folder)).or(saved.step), ..found }
        }
        Kind::File(file) => Checkpoint::inspect_file(file)?,
    };
    let records_its_step = matches!(found.format, Format::NanoGpt | Format::Nanochat | Format::Lightning);
    if (folder != dir || matches!(kind, Kind::File(_))) && !records_its_step {
        found.step = step_in_name(dir).or(found.step);
    }
    if !matches!(found.format, Format::NanoGpt | Format::Nanochat) {
        found.tokenizer_places = places;
    }
    found.facts.adapter = found.format == Format::Peft;
    if found.facts.adapter {
        found.facts.quantised_base = quantisation::of_base(&found);
    }
    trainer::describe(if dir.join(hf::STATE).exists() { dir } else { &folder }, &mut found)?;
    Ok(Checkpoint { path: dir.to_owned(), folder, ..found })
}

/// From the model's folder up to the run's, with the subfolders of a checkpoint that trainers put a tokenizer in.
fn places(dir: &Path, folder: &Path) -> Vec<PathBuf> {
    let within = folder.ancestors().take_while(|above| above.starts_with(dir));
    let within = within.flat_map(|above| [above.to_owned(), above.join("huggingface"), above.join("tokenizer")]);
    within.chain(dir.parent().map(Path::to_owned)).collect()
}

/// These formats hold an adapter as they would a model, and without its config.
fn sharded(
    folder: &Path,
    format: Format,
    (weights, is_adapter): (Vec<PathBuf>, bool),
    places: &[PathBuf],
) -> Result<Checkpoint> {
    if !is_adapter {
        let config = files::read_json_if_present(&folder.join(hf::CONFIG))?;
        return Ok(Checkpoint { config, ..Checkpoint::new(folder, format, weights) });
    }
    let Some(file) = places.iter().map(|place| place.join(hf::ADAPTER_CONFIG)).find(|file| file.exists()) else {
        refuse!(
            Unsupported,
            "{} is a LoRA adapter that was saved without its {}, so its scale is not known",
            folder.display(),
            hf::ADAPTER_CONFIG,
            advice = "put that in the run folder, with model.peft_config[\"default\"].save_pretrained(output_dir)"
        );
    };
    let config = files::read_json(&file)?;
    Ok(Checkpoint { config, adapter_config: Some(file), ..Checkpoint::new(folder, Format::Peft, weights) })
}
