//! The bodies of text that a run is scored on, and the hashes under which their samples and losses are filed.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{BaseQuantisation, SampleSize, Sets, Settings, Turns};
use crate::record::{AnyPath, Facts, QuantisedBase, Recipe, SampleKey, TRAIN, digest};
use crate::{files, hub};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Split {
    pub name: String,
    pub path: AnyPath,
    pub size: SampleSize,
    pub sample_key: SampleKey,
    pub recipe: Recipe,
}

/// The settings that bear on a loss, with links in their paths resolved, so that using them reads no disk.
#[derive(Clone, Debug, PartialEq)]
pub struct SetRecipes {
    val: Vec<(String, AnyPath)>,
    train: Option<AnyPath>,
    size: SampleSize,
    text_field: Option<String>,
    context: Option<usize>,
    turns: Option<Turns>,
    model: serde_json::Value,
    base_quantisation: BaseQuantisation,
    reference: Option<AnyPath>,
}

impl SetRecipes {
    pub fn new(settings: &Settings) -> Self {
        let resolved = |path: &AnyPath| AnyPath(files::canonical(path));
        Self {
            val: settings.val.iter().map(|(name, path)| (name.clone(), resolved(path))).collect(),
            train: settings.train.as_ref().map(resolved),
            size: settings.sample_bytes,
            text_field: settings.text_field.clone(),
            context: settings.context,
            turns: settings.turns,
            model: settings.model_recipe(),
            base_quantisation: settings.base_quantisation,
            reference: settings.reference.as_ref().map(|name| AnyPath(lasting_name(name))),
        }
    }

    /// The validation sets in order, then the training set. The trainer's own data fills in for what was not given.
    pub fn splits(&self, facts: &Facts) -> Vec<Split> {
        let mut splits: Vec<_> = self.val.iter().map(|(name, path)| self.split(name, path, facts)).collect();
        if splits.is_empty() {
            splits.extend(facts.own_val.as_ref().map(|path| self.split(Sets::UNNAMED, path, facts)));
        }
        splits.extend(self.train.as_ref().or(facts.own_train.as_ref()).map(|path| self.split(TRAIN, path, facts)));
        splits
    }

    pub fn recipe(&self, sample: SampleKey, facts: &Facts) -> Recipe {
        // The default is filed as format 1 filed its own.
        let turns = match self.turns {
            None => "assistant",
            Some(Turns::Assistant) => "assistant, whatever the trainer did",
            Some(Turns::All) => "all",
        };
        let recipe = Recipe::of(&(sample, self.context, turns, &self.model));
        let recipe = self.quantised_base(facts).map_or(recipe, |base| Recipe::of(&(recipe, base)));
        self.reference.as_ref().map_or(recipe, |reference| Recipe::of(&(recipe, reference)))
    }

    /// What a task's results are filed under in a run with these facts. `key` is of the task and the settings.
    pub fn task_key(&self, key: &str, facts: &Facts) -> String {
        self.quantised_base(facts).map_or_else(|| key.to_owned(), |base| digest(&(key, base)))
    }

    /// Names the settings that change what a checkpoint's files compute. None if there are none.
    pub fn model_key(&self, facts: &Facts) -> Option<String> {
        let base = self.quantised_base(facts);
        let is_as_saved = base.is_none() && self.model == serde_json::json!([[null, null, null], null]);
        (!is_as_saved).then(|| digest(&(&self.model, base)))
    }

    fn quantised_base(&self, facts: &Facts) -> Option<QuantisedBase> {
        self.base_quantisation.given(facts.quantised_base.as_ref()).filter(|_| facts.adapter)
    }

    fn split(&self, name: &str, path: &AnyPath, facts: &Facts) -> Split {
        let size = match self.size {
            SampleSize::Bytes(bytes) if name == TRAIN => SampleSize::Bytes(bytes.div_ceil(4)),
            size => size,
        };
        let sample_key = SampleKey::of(&(path, size, &self.text_field));
        Split { name: name.to_owned(), path: path.clone(), size, sample_key, recipe: self.recipe(sample_key, facts) }
    }
}

/// The same for a folder after it has been deleted.
fn lasting_name(model: &Path) -> PathBuf {
    if !model.exists() && hub::cached(model, None).is_some() {
        return model.to_owned();
    }
    files::canonical(&std::path::absolute(model).unwrap_or(model.to_owned()))
}
