//! Prompts, and what a checkpoint wrote for them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::{Message, digest};

/// Raise it when a change would move a generation or its marks. Those of two versions are never compared.
const SHEET_VERSION: u32 = 2;

/// One entry of a prompt sheet: `text` to continue, or `messages` to answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Prompt {
    pub id: String,
    /// For a conversation, its turns written out for reading.
    pub text: String,
    pub messages: Option<Vec<Message>>,
    pub expected: Option<String>,
    /// Whether a chat-tuned model, too, is to continue `text` as it stands.
    pub raw: bool,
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
        digest(&(SHEET_VERSION, self, &prompt.text, &prompt.messages, &prompt.expected))
    }

    /// Names a whole sheet under these settings. `prompts` are none for the built-in one.
    pub fn sheet_key(&self, prompts: Option<&[Prompt]>) -> String {
        format!("{SHEET_VERSION}:{}", digest(&(prompts, self)))
    }

    /// The version in a sheet's key. The first wrote none.
    pub fn sheet_version(key: &str) -> &str {
        key.split_once(':').map_or("1", |(version, _)| version)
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
    /// Absent when it is unknown: there was no training text, or `copied_gap` says why.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copied: Option<Vec<Range<usize>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copied_gap: Option<SearchGap>,
}

/// How a search for copied text fell short. What it found is a lower bound, and to find nothing says nothing.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct SearchGap {
    pub reason: GapReason,
    /// The share of the training data that was searched.
    pub searched: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GapReason {
    OutOfTime,
    Unreadable,
    /// The text is too short for a match to tell anything.
    TooShort,
}

/// How the whole sheet went at one checkpoint; each figure is a share of 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct SheetHealth {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repetition: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copied: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub copied_gap: Option<SearchGap>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pass_rate: Option<f64>,
}

impl SheetHealth {
    /// The share of the training data that was searched for copies, if any search was made.
    pub fn searched(self) -> Option<f64> {
        match self.copied_gap {
            Some(gap) => (gap.reason != GapReason::TooShort).then_some(gap.searched),
            None => self.copied.map(|_| 1.0),
        }
    }

    pub fn of(sheet: &[Continuation]) -> Self {
        let share = |parts: &mut dyn Iterator<Item = (usize, usize)>| {
            let (part, whole) = parts.fold((0, 0), |sum, next| (sum.0 + next.0, sum.1 + next.1));
            (whole > 0).then(|| part as f64 / whole as f64)
        };
        let covered = |spans: &[Range<usize>], text: &str| (spans.iter().map(Range::len).sum(), text.chars().count());
        // Texts that are too short are left out, unless there are no others.
        let is_short = |one: &&Continuation| one.copied_gap.is_some_and(|gap| gap.reason == GapReason::TooShort);
        let searched =
            || sheet.iter().filter(|one| !is_short(one) && (one.copied.is_some() || one.copied_gap.is_some()));
        let copied = share(&mut searched().map(|one| covered(one.copied.as_deref().unwrap_or_default(), &one.text)));
        let copied_gap = match copied {
            Some(_) => searched().filter_map(|one| one.copied_gap).min_by(|a, b| a.searched.total_cmp(&b.searched)),
            None => sheet.iter().find_map(|one| one.copied_gap),
        };
        Self {
            repetition: share(&mut sheet.iter().map(|one| covered(&one.repeated, &one.text))),
            copied: copied.filter(|&share| share > 0.0 || copied_gap.is_none()),
            copied_gap,
            pass_rate: share(&mut sheet.iter().filter_map(|one| Some((usize::from(one.passed?), 1)))),
        }
    }
}
