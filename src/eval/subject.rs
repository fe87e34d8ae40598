//! Everything on disk that makes up the model under test: checkpoint, config, base model and tokenizer.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::trained_config;
use crate::config::{BaseQuantisation, Settings};
use crate::family::{self, Lora, Source, Spec};
use crate::fault::fault;
use crate::job::{ModelPart, ModelSource};
use crate::layout::{Checkpoint, Format};
use crate::record::QuantisedBase;
use crate::text::{Tokenizer, tokenizer_files};
use crate::weights::{self, Tensors};
use crate::{files, hub};

#[derive(Clone)]
pub struct Subject {
    pub checkpoint: Checkpoint,
    /// The model that an adapter applies to.
    base: Option<Checkpoint>,
    part: ModelPart,
    /// The format of that model's files, if they are quantised.
    saved_quantised: Option<&'static str>,
    base_quantisation: BaseQuantisation,
    pub config: Value,
    /// The file that `config` is from, if that is not the checkpoint's own.
    config_file: Option<PathBuf>,
    pub notes: Vec<String>,
}

impl Subject {
    /// `origin` is where the trainer saved it, if `path` is a copy.
    pub fn open(path: &Path, origin: &Path, settings: &Settings, part: ModelPart) -> Result<Self> {
        let checkpoint =
            if part == ModelPart::Planned { Checkpoint::planned(path)? } else { Checkpoint::inspect(path)? };
        let mut notes = Vec::new();
        let base = (checkpoint.format == Format::Peft)
            .then(|| Checkpoint::inspect(&find_base(&checkpoint, origin, settings)?))
            .transpose()?;
        let mut config = base.as_ref().unwrap_or(&checkpoint).config.clone();
        let given = settings.model_config.as_deref().map(files::config_at);
        let config_file = given.or_else(|| checkpoint.borrowed_config(None, settings.base.as_deref()));
        let borrowed = config_file.iter().filter(|_| settings.model_config.is_none()).chain(&checkpoint.adapter_config);
        for file in borrowed.filter(|file| !file.starts_with(&checkpoint.folder)) {
            notes.push(format!("The checkpoint was saved without a config, so {} is used.", file.display()));
        }
        if let Some(file) = &config_file {
            let given: Value = files::read_json(file)?;
            // nanochat's settings add the constants that its files do not record. Any other config is whole.
            match config.as_object_mut().zip(given.as_object()).filter(|_| checkpoint.format == Format::Nanochat) {
                Some((recorded, constants)) => recorded.extend(constants.clone()),
                None => config = given,
            }
        }
        if base.is_some() && config_file.is_none() && settings.scorer.is_none() {
            let folders = checkpoint.tokenizer_places.iter().map(PathBuf::as_path).chain([origin]);
            trained_config::refuse_if_changed(&config, folders)?;
        }
        let under_adapter =
            base.as_ref().or((part == ModelPart::Planned && settings.base.is_some()).then_some(&checkpoint));
        let saved_quantised = under_adapter.and_then(|model| weights::quantisation_of(&weights::open(model).ok()?));
        if under_adapter.is_none() && settings.base_quantisation.given(None).is_some() {
            notes.push(
                "This is no adapter, so base_quantisation does not apply, and it is scored as it was saved.".into(),
            );
        }
        // A model that is saved quantised is loaded as it is, whatever its trainer asks for.
        let base_quantisation = match under_adapter {
            Some(_) if saved_quantised.is_none() => settings.base_quantisation,
            _ => BaseQuantisation::None,
        };
        Ok(Self { checkpoint, base, part, saved_quantised, base_quantisation, config, config_file, notes })
    }

    /// Goes by what the run records of its base, since results are filed by that.
    pub fn in_run_of(mut self, model: &ModelSource) -> Self {
        self.checkpoint.facts.quantised_base.clone_from(&model.quantised_base);
        self
    }

    /// How the base is quantised as it is read.
    fn quantising(&self) -> Option<QuantisedBase> {
        self.base_quantisation.given(self.checkpoint.facts.quantised_base.as_ref())
    }

    /// None where quantisation plays no part.
    pub fn base_note(&self, settings: &Settings) -> Option<String> {
        let (path, recorded) = (self.base.as_ref()?.path.display(), &self.checkpoint.facts.quantised_base);
        Some(match (self.saved_quantised, self.quantising(), recorded) {
            (Some(format), ..) => {
                format!("The adapter is scored on the quantised base {path}, which is saved in {format}.")
            }
            (None, Some(applied), _) => {
                let why = match self.base_quantisation {
                    BaseQuantisation::Auto => "the run records",
                    _ => "base_quantisation says",
                };
                format!("The adapter is scored on a quantised base: {path} in {applied}, as {why}.")
            }
            (None, None, Some(recorded)) if settings.scorer.is_some() => format!(
                "The run was trained on a base quantised by {recorded}. The scorer is given the unquantised {path}, and must quantise it to match."
            ),
            (None, None, Some(recorded)) => format!(
                "The adapter is scored on the unquantised base {path}, as base_quantisation says. It was trained on one quantised by {recorded}, so the trainer's losses differ."
            ),
            (None, None, None) => return None,
        })
    }

    /// The model under its adapter, or under the adapters that are to be trained on it.
    pub fn base_alone(&self, settings: &Settings) -> Option<Self> {
        let has_base = self.is_adapter(settings) && !self.checkpoint.weights.is_empty();
        has_base.then(|| Self { part: ModelPart::Base, ..self.clone() })
    }

    /// The tensors that make this checkpoint what it is.
    pub fn own_tensors(&self) -> Result<Tensors> {
        weights::open(self.base.as_ref().filter(|_| self.part == ModelPart::Base).unwrap_or(&self.checkpoint))
    }

    /// What a user's scorer is given to load.
    pub fn paths(&self) -> (&Path, Option<&Path>) {
        match &self.base {
            Some(base) if self.part == ModelPart::Base => (&base.path, None),
            base => (self.checkpoint.model_path(), base.as_ref().map(|base| &*base.path)),
        }
    }

    /// The name under which an adapter knows its base, with how that is quantised if it is.
    pub fn base_identity(&self) -> Value {
        let name = &self.checkpoint.config["base_model_name_or_path"];
        match (self.saved_quantised, self.quantising()) {
            (None, None) => name.clone(),
            quantisation => json!([name, quantisation]),
        }
    }

    pub fn spec(&self) -> Result<Spec> {
        let model = self.base.as_ref().unwrap_or(&self.checkpoint);
        let adapter = self
            .base
            .as_ref()
            .filter(|_| self.part == ModelPart::Whole)
            .map(|_| weights::open(&self.checkpoint))
            .transpose()?;
        if model.weights.is_empty() && self.part == ModelPart::Planned {
            let built = family::spec(model.format, self.config.clone(), Source::imagined(&self.config));
            return built.with_context(|| model.path.display().to_string());
        }
        let mut tensors = weights::open(model)?;
        let build = || {
            if let Some(quantising) = self.quantising() {
                family::quantise_base(&self.config, &mut tensors, &quantising)?;
            }
            let lora = adapter.map(|tensors| Lora::new(self.checkpoint.config.clone(), tensors)).transpose()?;
            family::spec(model.format, self.config.clone(), Source { tensors, lora, imagined: None })
        };
        build().with_context(|| self.checkpoint.path.display().to_string())
    }

    /// Whether its checkpoints are, or will be, adapters.
    pub fn is_adapter(&self, settings: &Settings) -> bool {
        self.base.is_some() || self.part == ModelPart::Planned && settings.base.is_some()
    }

    /// Before training, any tokenizer will do to count the tokens.
    pub fn lacks_tokenizer(&self, settings: &Settings) -> bool {
        self.part == ModelPart::Planned
            && settings.tokenizer.is_none()
            && tokenizer_files(&self.checkpoint, None).is_empty()
    }

    pub fn tokenizer(&self, settings: &Settings) -> Result<Tokenizer> {
        if self.lacks_tokenizer(settings) {
            return Tokenizer::stand_in();
        }
        let mut others: Vec<_> = self.base.iter().map(|base| base.path.clone()).collect();
        others.extend(self.config_file.iter().map(|file| files::parent(file).to_owned()));
        // nanoGPT keeps its vocabulary beside its token files.
        let data = settings.val.iter().map(|(_, path)| path).chain(&settings.train);
        others.extend(
            data.filter(|_| self.checkpoint.format == Format::NanoGpt).map(|path| path.with_file_name("meta.pkl")),
        );
        Tokenizer::find(&self.checkpoint, &self.config, settings.tokenizer.as_deref(), &others)
    }
}

/// A recorded path starts from the trainer's working directory, which is usually above `origin`, its checkpoint.
pub(super) fn find_model(name: &Path, origin: &Path, revision: Option<&str>) -> Option<PathBuf> {
    let mut places = origin.ancestors().chain([Path::new(".")]).map(|folder| folder.join(name));
    let found = places.find(|place| place.join("config.json").exists() || place.is_file());
    found.or_else(|| hub::cached(name, revision))
}

fn find_base(adapter: &Checkpoint, origin: &Path, settings: &Settings) -> Result<PathBuf> {
    let recorded = Path::new(adapter.config["base_model_name_or_path"].as_str().unwrap_or("its base model"));
    let name = settings.base.as_deref().unwrap_or(recorded);
    find_model(name, origin, adapter.config["revision"].as_str()).ok_or_else(|| {
        fault!(
            Unreadable,
            "{} is an adapter on {}, which is neither a model folder nor in the hub cache",
            adapter.path.display(),
            name.display(),
            advice = "give its folder with --base"
        )
    })
}
