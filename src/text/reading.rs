//! Which tokens of a row count: as the user says, else as the trainer did.

use crate::config::{Settings, Turns};
use crate::layout::RowSettings;
use crate::record::Document;

#[derive(Clone, Debug)]
pub struct Reading {
    pub turns: Turns,
}

impl Reading {
    pub fn new(settings: &Settings, trainer: &RowSettings) -> Self {
        let trained_on = if trainer.assistant_only == Some(false) { Turns::All } else { Turns::Assistant };
        Self { turns: settings.turns.unwrap_or(trained_on) }
    }

    /// What a reader of this set's figures should know of the tokens behind them.
    pub fn notes(&self, set: &str, documents: &[Document]) -> Vec<String> {
        let has_turns = documents.iter().any(|document| matches!(document, Document::Chat(_)));
        Vec::from_iter((has_turns && self.turns == Turns::All).then(|| format!("In {set}, all turns are scored.")))
    }
}
