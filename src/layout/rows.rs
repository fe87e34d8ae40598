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
}

/// Longer rows lose their end, or with `keeps_end` their start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Truncation {
    pub length: usize,
    pub keeps_end: bool,
}

impl RowSettings {
    /// `arguments` are those in `training_args.bin`.
    pub(super) fn of(arguments: &Value) -> Self {
        let is_packed = arguments["eval_packing"].as_bool().unwrap_or(arguments["packing"] == true);
        // Of the ways to pack, only this one throws away what does not fit.
        let is_cut = !is_packed || arguments["packing_strategy"] == "bfd";
        let length = arguments["max_length"].as_u64().filter(|&length| length > 0 && is_cut);
        let keeps_end = arguments["truncation_mode"] == "keep_end";
        Self {
            assistant_only: arguments["assistant_only_loss"].as_bool(),
            completion_only: arguments["completion_only_loss"].as_bool(),
            truncation: length.map(|length| Truncation { length: length as usize, keeps_end }),
        }
    }
}
