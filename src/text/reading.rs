//! Which tokens of a row count: as the user says, else as the trainer did.

use crate::config::{Settings, Turns};
use crate::layout::{RowSettings, Truncation};
use crate::record::Document;

#[derive(Clone, Debug)]
pub struct Reading {
    /// Of a conversation that is not split into a prompt and a completion.
    pub turns: Turns,
    /// Of one that is, whether the turns of others are left out too.
    pub replies_within_completions: bool,
    /// Whether a prompt is context only.
    pub completion_only: bool,
    /// Whether the marks in a tokenized row count, and those on a turn.
    pub heeds_labels: bool,
    pub heeds_switches: bool,
    pub truncation: Option<Truncation>,
    /// Whether the user asked for a preference loss by naming its reference.
    has_reference: bool,
    given: Option<Turns>,
    trainer: RowSettings,
}

impl Reading {
    pub fn new(settings: &Settings, trainer: &RowSettings) -> Self {
        let reading = Self::with(settings.turns, trainer);
        let truncation = reading.truncation.filter(|_| settings.context.is_none());
        Self { truncation, has_reference: settings.reference.is_some(), ..reading }
    }

    pub fn with(given: Option<Turns>, trainer: &RowSettings) -> Self {
        let asked = given.map(|turns| turns == Turns::Assistant);
        let assistant_only = asked.or(trainer.assistant_only);
        Self {
            turns: if assistant_only == Some(false) { Turns::All } else { Turns::Assistant },
            replies_within_completions: assistant_only == Some(true),
            completion_only: asked.or(trainer.completion_only).unwrap_or(true),
            heeds_labels: asked != Some(false),
            // TRL learns from a turn whatever its weight.
            heeds_switches: asked.is_some() || !trainer.is_supervised(),
            truncation: trainer.truncation,
            has_reference: false,
            given,
            trainer: trainer.clone(),
        }
    }

    pub fn uncut(self) -> Self {
        Self { truncation: None, ..self }
    }

    /// A supervised run has no use for a rejected reply, so its preference rows become what it would learn from.
    /// Returns a note if any did.
    pub fn unpair(&self, set: &str, documents: &mut [Document]) -> Option<String> {
        let mut column = None;
        for document in documents.iter_mut().filter(|_| !self.has_reference) {
            let Document::Pair(pair) = document else { continue };
            (*document, column) = match &pair.messages {
                Some(messages) if self.trainer.is_supervised() || self.trainer.logs_cross_entropy => {
                    (messages.clone(), Some("messages"))
                }
                None if self.trainer.is_supervised() => (pair.chosen.clone(), Some("chosen")),
                _ => continue,
            };
        }
        column.map(|column| {
            format!("This run is supervised, so the pairs of {set} are scored by their column {column}; give `reference` for a preference loss.")
        })
    }

    pub(super) fn heeds_completion_mask(&self, has_texts: bool) -> bool {
        let is_told = self.given.is_some() || self.trainer.completion_only.is_some();
        self.completion_only && (is_told || has_texts || !self.trainer.is_supervised())
    }

    /// Tokens that count only if they are the assistant's.
    pub(super) fn wants_replies(&self, has_prompt: bool) -> bool {
        if has_prompt { self.replies_within_completions } else { self.turns == Turns::Assistant }
    }

    /// Equal for two readings when they score the same text of these documents, whatever the tokenizer.
    /// `longest` is the most tokens in a row.
    pub fn identity(&self, documents: &[Document], longest: usize) -> serde_json::Value {
        let cut = self.truncation.filter(|cut| longest >= cut.length).map(|cut| (cut.length, cut.keeps_end));
        match documents.iter().find_map(|document| self.scope(document)) {
            Some(scope) => serde_json::json!([scope, cut]),
            None => serde_json::json!(self.given.unwrap_or_default()),
        }
    }

    /// What a reader of this set's figures should know of the tokens behind them.
    pub fn notes(&self, set: &str, documents: &[Document]) -> Vec<String> {
        let Some(row) = documents.iter().find(|document| self.scope(document).is_some()) else {
            let has_text = documents.iter().any(|document| matches!(document, Document::Text(_)));
            let note = format!(
                "The loss on {set} is on each text after a prefix token, while the trainer's is on its text and an end token."
            );
            return Vec::from_iter((has_text && self.trainer.is_supervised()).then_some(note));
        };
        let scope = self.scope(row).unwrap_or_default();
        let as_trained = Self::with(None, &self.trainer).scope(row).unwrap_or_default();
        let is_recorded = self.trainer.is_supervised() && !matches!(row, Document::Pair(_));
        let comparison = match self.given {
            _ if is_recorded && scope == as_trained => ", as the trainer was set to learn".to_owned(),
            _ if is_recorded => format!(", while the trainer was set to learn {as_trained}"),
            None if row.is_conversation() && !matches!(row, Document::Pair(_)) => "; `turns` changes that".to_owned(),
            _ => String::new(),
        };
        let cut = self.truncation.map_or(String::new(), |Truncation { length, keeps_end }| {
            let side = if keeps_end { "last" } else { "first" };
            format!(" Rows are cut to their {side} {length} tokens, as in training.")
        });
        vec![format!("The loss on {set} is on {scope}{comparison}.{cut}")]
    }

    fn scope(&self, document: &Document) -> Option<&'static str> {
        let has_prompt = match document {
            Document::Text(_) | Document::Tokens(_) => return None,
            Document::Pair(_) => return Some("the chosen replies"),
            Document::Labelled(_, marks) if !marks.contains(&false) => return None,
            Document::Labelled(..) | Document::Completed { .. } if !self.heeds_labels => return Some("all tokens"),
            Document::Completed { has_texts, .. } if self.heeds_completion_mask(*has_texts) => {
                return Some("the completions");
            }
            Document::Completed { labelled, .. } if !labelled.contains(&false) => return Some("all tokens"),
            Document::Labelled(..) | Document::Completed { .. } => return Some("the tokens that the rows mark"),
            Document::Completion(..) if self.completion_only => return Some("the completions"),
            Document::Completion(..) => return Some("prompts and completions"),
            Document::Conversation(conversation) => conversation.prompt_turns.is_some(),
            Document::Chat(_) | Document::Exchange(..) => false,
        };
        Some(match (has_prompt && self.completion_only, self.wants_replies(has_prompt)) {
            (true, _) => "the completions",
            (false, true) => "the assistant's turns",
            (false, false) => "all turns",
        })
    }
}
