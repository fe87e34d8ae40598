//! What the user wants done with a folder.

use std::path::PathBuf;

use crate::config::{RunConfig, SetRecipes};
use crate::fault::Fault;
use crate::job::{Sheet, TaskOrder};
use crate::record::Facts;

/// One entry of the config, which may stand for several folders.
#[derive(Clone, Debug, PartialEq)]
pub struct Orders {
    pub config: RunConfig,
    pub preparation: Preparation,
    /// Every entry's folder or glob, none of which may come to hold a kept copy.
    pub run_patterns: Vec<PathBuf>,
}

/// Reading an entry's data, sheet and tasks may take long, or for ever. Its runs are scored once that is done.
#[derive(Clone, Debug, PartialEq)]
pub enum Preparation {
    UnderWay,
    /// It has gone on for so long that the user should know.
    Slow,
    Failed(Fault),
    Done(Box<Prepared>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Prepared {
    pub sets: SetRecipes,
    pub sheet: Option<Sheet>,
    /// Changes with the sheet and with how it is run.
    pub sheet_key: Option<String>,
    pub tasks: Vec<TaskOrder>,
}

impl Prepared {
    /// What a checkpoint's generations are filed under in a run with these facts: the sheet, and any model settings.
    pub fn generations_key(&self, facts: &Facts) -> Option<String> {
        let sheet = self.sheet_key.as_ref()?;
        Some(match self.sets.model_key(facts) {
            Some(model) => format!("{sheet}/{model}"),
            None => sheet.clone(),
        })
    }

    /// Whether generations that were filed under `key` came from the model as it is now set up.
    pub fn has_model_of(&self, key: &str, facts: &Facts) -> bool {
        key.split_once('/').map(|(_, model)| model) == self.sets.model_key(facts).as_deref()
    }
}

impl Orders {
    pub fn prepared(&self) -> Option<&Prepared> {
        if let Preparation::Done(prepared) = &self.preparation { Some(prepared) } else { None }
    }
}
