//! How a TRL trainer was told to turn rows into tokens and masks.

use serde_json::Value;

/// Each is none where the trainer did not record it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RowSettings {
    /// Whether only the assistant's turns of a conversation count.
    pub assistant_only: Option<bool>,
    /// Whether only the completion counts, of a prompt and a completion.
    pub completion_only: Option<bool>,
    pub truncation: Option<Truncation>,
    /// Whether rows of any length reach the model whole.
    pub is_unbounded: bool,
    /// The column that it takes for `text`.
    pub text_field: Option<String>,
    /// Whether its log is one of cross-entropy.
    pub logs_cross_entropy: bool,
}

/// Longer rows lose their end, or with `keeps_end` their start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Truncation {
    pub length: usize,
    pub keeps_end: bool,
}

impl RowSettings {
    /// Whether they are `SFTTrainer`'s.
    pub fn is_supervised(&self) -> bool {
        self.assistant_only.is_some()
    }

    /// `arguments` are those in `training_args.bin`.
    pub(super) fn of(arguments: &Value) -> Self {
        let is_packed = arguments["eval_packing"].as_bool().unwrap_or(arguments["packing"] == true);
        // Of the ways to pack, only this one throws away what does not fit.
        let is_cut = !is_packed || arguments["packing_strategy"] == "bfd";
        let is_prepared = arguments["dataset_kwargs"]["skip_prepare_dataset"] != true;
        let length = arguments["max_length"].as_u64().filter(|&length| length > 0 && is_cut && is_prepared);
        let keeps_end = arguments["truncation_mode"] == "keep_end";
        Self {
            assistant_only: arguments["assistant_only_loss"].as_bool(),
            completion_only: arguments["completion_only_loss"].as_bool(),
            truncation: length.map(|length| Truncation { length: length as usize, keeps_end }),
            is_unbounded: arguments.get("max_length").is_some_and(|length| length.is_null() || !is_prepared),
            text_field: arguments["dataset_text_field"].as_str().map(str::to_owned),
            logs_cross_entropy: false,
        }
    }
}
