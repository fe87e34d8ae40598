//! Prompts, and what a checkpoint wrote for them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Message, digest};

/// One entry of a prompt sheet: `text` to continue, or `messages` to answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Prompt {
    pub id: String,
    /// For a conversation, its turns written out for reading.
    pub text: String,
    pub messages: Option<Vec<Message>>,
    pub expected: Option<String>,
}

/// How continuations are chosen. A temperature of 0 is greedy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Decoding {
    pub max_new_tokens: usize,
    pub temperature: f64,
    pub seed: u64,
    pub ignore_eos: bool,
}

impl Decoding {
    pub fn greedy(max_new_tokens: usize) -> Self {
        Self { max_new_tokens, temperature: 0.0, seed: 0, ignore_eos: false }
    }

    /// Equal for two generations exactly when prompt and settings were the same.
    pub fn protocol(&self, prompt: &Prompt) -> String {
        digest(&(self, &prompt.text, &prompt.messages, &prompt.expected))
    }
}

/// What a checkpoint wrote for one prompt. Spans count characters of `text`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Continuation {
    pub text: String,
    pub token_ids: Vec<u32>,
    /// Whether a space joins `text` to the prompt. Some tokenizers drop it when they decode the ids alone.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub space_before: bool,
    /// Why the prompt was not run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub skipped: Option<String>,
    /// Whether the model ended the text itself.
    pub stopped: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub passed: Option<bool>,
    pub repeated: Vec<Range<usize>>,
    /// Absent when there was no training text to search.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copied: Option<Vec<Range<usize>>>,
}

/// How the whole sheet went at one checkpoint; each figure is a share of 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct SheetHealth {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repetition: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copied: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pass_rate: Option<f64>,
}

impl SheetHealth {
    pub fn of(sheet: &[Continuation]) -> Self {
        let share = |parts: &mut dyn Iterator<Item = (usize, usize)>| {
            let (part, whole) = parts.fold((0, 0), |sum, next| (sum.0 + next.0, sum.1 + next.1));
            (whole > 0).then(|| part as f64 / whole as f64)
        };
        let covered = |spans: &[Range<usize>], text: &str| (spans.iter().map(Range::len).sum(), text.chars().count());
        Self {
            repetition: share(&mut sheet.iter().map(|one| covered(&one.repeated, &one.text))),
            copied: share(&mut sheet.iter().filter_map(|one| Some(covered(one.copied.as_ref()?, &one.text)))),
            pass_rate: share(&mut sheet.iter().filter_map(|one| Some((usize::from(one.passed?), 1)))),
        }
    }
}
