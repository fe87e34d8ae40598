//! Tasks as they are written: in a task's own YAML, and where a run asks for one. `docs/tasks.md` describes the keys.

use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    MultipleChoice,
    /// Right if every token of the answer is the likeliest.
    Completion,
    /// Bits per byte of whole documents.
    Text,
    ExactMatch,
    Contains,
    Regex,
    Number,
}

/// Whose way of choosing rows and shots, of tokenizing and of deciding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Style {
    #[default]
    LmEval,
    Core,
    NanochatChat,
}

/// How an answer names its choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AnswerIs {
    Text,
    Letter,
    /// Counted from 0.
    Index,
    /// Counted from 1.
    Number,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ShotChoice {
    /// The first of the item's group.
    First,
    Random,
    /// Random, and never the item itself.
    #[default]
    Others,
}

/// A field is a column's name, a Jinja template over the row, or a list of templates.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Definition {
    pub name: Option<String>,
    pub kind: Kind,
    #[serde(default)]
    pub style: Style,
    /// A path; with `hub`, a folder and a split, as in `piqa/validation`.
    pub data: String,
    pub shot_data: Option<String>,
    /// A dataset and its configuration, as in `openai/gsm8k/main`.
    pub hub: Option<String>,
    /// Cuts plain text into rows, with one column named `page`, before each line but the first that matches.
    pub page_start: Option<String>,

    pub header: Option<Value>,
    pub prompt: Option<Value>,
    pub choices: Option<Value>,
    pub answer: Option<Value>,
    pub answer_is: Option<AnswerIs>,
    pub group: Option<Value>,
    /// Patterns and their replacements, which the template filter `clean` applies in order.
    #[serde(default)]
    pub clean: Vec<(String, String)>,
    /// What stands between a prompt and its answer.
    pub delimiter: Option<String>,
    #[serde(default)]
    pub chat: bool,

    #[serde(default)]
    pub shots: usize,
    #[serde(default)]
    pub shot_choice: ShotChoice,

    /// Whether choices are also ranked by their loss per character.
    pub normalised: Option<bool>,
    pub until: Option<Vec<String>>,
    pub max_new_tokens: Option<usize>,
    /// Its first match in a reply is what gets compared.
    pub pattern: Option<String>,
    /// Its last match gives a second figure.
    pub flexible_pattern: Option<String>,
    /// Patterns that are deleted from both sides before they are compared.
    #[serde(default)]
    pub ignore: Vec<String>,
    #[serde(default)]
    pub case_sensitive: bool,
    pub tolerance: Option<f64>,
}

impl Definition {
    pub fn delimiter(&self) -> &str {
        self.delimiter.as_deref().unwrap_or(if self.chat { "" } else { " " })
    }

    pub fn generates(&self) -> bool {
        !matches!(self.kind, Kind::MultipleChoice | Kind::Completion | Kind::Text)
    }

    pub fn max_new_tokens(&self) -> usize {
        self.max_new_tokens.unwrap_or(if self.chat { 256 } else { 64 })
    }
}

/// A built-in task's name or a YAML file, with any settings of its own.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub struct TaskRequest {
    pub name: String,
    pub shots: Option<usize>,
    pub limit: Option<usize>,
    pub every: Option<usize>,
}

impl TaskRequest {
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    pub fn is_file(&self) -> bool {
        let name = crate::files::name(self.name.as_ref()).to_lowercase();
        name.contains(".yaml") || name.contains(".yml")
    }
}

impl<'de> Deserialize<'de> for TaskRequest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Either;
        impl<'de> Visitor<'de> for Either {
            type Value = TaskRequest;

            fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
                formatter.write_str("a task's name or file, or a map with name, shots, limit and every")
            }

            fn visit_str<E>(self, name: &str) -> Result<TaskRequest, E> {
                Ok(TaskRequest::named(name))
            }

            fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<TaskRequest, A::Error> {
                TaskRequest::deserialize(MapAccessDeserializer::new(map))
            }
        }
        deserializer.deserialize_any(Either)
    }
}

/// The tasks that are asked for, each with the defaults filled in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TaskSettings {
    pub requests: Vec<TaskRequest>,
    pub data: Option<crate::record::AnyPath>,
}
