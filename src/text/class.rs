//! transformers' tokenizer classes, which take only the tokens and merges from `tokenizer.json` and impose the rest.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::vocabulary::END_OF_TEXT;
use crate::files;
use crate::layout::{Checkpoint, Format};

const QWEN2_SPLIT: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN3_5_SPLIT: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN_SPLIT: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// Model types whose own class is used whatever their tokenizer's config names.
const OVERRULING_TYPES: [&str; 4] = ["qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"];

/// The keys of a JSON object with their values unparsed, since a vocabulary is tens of megabytes.
type Fields<'a> = BTreeMap<&'a str, &'a RawValue>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Class {
    /// The file as it is written.
    Plain,
    /// The same, but for the split that `fix_mistral_regex` asks for.
    FixedMistral,
    Gpt2,
    GptNeoX,
    Qwen2,
    Qwen3_5,
    Llama,
    Gemma,
}

impl Class {
    /// The class through which the checkpoint, whose model has this `config`, was trained on the tokenizer in `path`.
    pub fn find(path: &Path, checkpoint: &Checkpoint, config: &Value) -> Result<Self> {
        let name = files::name(path);
        if name.ends_with(".pkl") {
            return Ok(Self::Plain);
        }
        let settings = settings_beside(path)?;
        let beside = files::read_json_if_present(&path.with_file_name("config.json")).unwrap_or_default();
        let class = Self::chosen(&settings, if beside["model_type"].is_string() { &beside } else { config });
        let is_imposed = match name.as_str() {
            _ if class == Self::Plain => false,
            "vocab.json" => class.is_byte_level(),
            _ => !was_used_as_written(path, &settings, checkpoint) && class.suits(&files::read_text(path)?),
        };
        Ok(if is_imposed { class } else { Self::Plain })
    }

    /// AutoTokenizer's choice.
    fn chosen(settings: &Value, config: &Value) -> Self {
        let model_type = config["model_type"].as_str().unwrap_or_default();
        let declared = settings["tokenizer_class"].as_str().or(config["tokenizer_class"].as_str()).map(Self::named);
        let is_before_5 = config["transformers_version"].as_str().is_none_or(|version| version.starts_with("4."));
        match Self::of_model(model_type) {
            _ if settings["fix_mistral_regex"] == true
                && is_before_5
                && ["mistral", "mistral3"].contains(&model_type) =>
            {
                Self::FixedMistral
            }
            Some(own) if own == Self::Plain || OVERRULING_TYPES.contains(&model_type) => own,
            own => declared.or(own).unwrap_or(Self::Plain),
        }
    }

    fn named(name: &str) -> Self {
        match name.trim_end_matches("Fast") {
            "GPT2Tokenizer" => Self::Gpt2,
            "GPTNeoXTokenizer" => Self::GptNeoX,
            "Qwen2Tokenizer" => Self::Qwen2,
            "Qwen3_5Tokenizer" => Self::Qwen3_5,
            "LlamaTokenizer" => Self::Llama,
            "GemmaTokenizer" => Self::Gemma,
            _ => Self::Plain,
        }
    }

    fn of_model(model_type: &str) -> Option<Self> {
        Some(match model_type {
            "gpt2" => Self::Gpt2,
            "gpt_neox" => Self::GptNeoX,
            "qwen2" | "qwen2_5_vl" | "qwen3" | "qwen3_moe" | "qwen3_next" | "qwen3_vl" | "qwen3_vl_moe" => Self::Qwen2,
            "qwen3_5" | "qwen3_5_text" | "qwen3_5_moe" | "qwen3_5_moe_text" => Self::Qwen3_5,
            "gemma2" | "gemma3" | "gemma3_text" => Self::Gemma,
            "mistral" | "mistral3" | "ministral3" | "mixtral" | "phi3" | "olmo2" | "olmo3" => Self::Plain,
            "glm4_moe" | "glm4_moe_lite" | "granitemoehybrid" => Self::Plain,
            _ => return None,
        })
    }

    pub fn is_byte_level(self) -> bool {
        matches!(self, Self::Gpt2 | Self::GptNeoX | Self::Qwen2 | Self::Qwen3_5 | Self::FixedMistral)
    }

    /// A class for another kind of vocabulary would lose the text, so no model was trained through it.
    fn suits(self, text: &str) -> bool {
        let whole: Fields = serde_json::from_str(text).unwrap_or_default();
        let part = |key: &str| whole.get(key).map_or("", |part| part.get());
        let has_bytes = ["pre_tokenizer", "decoder"].iter().any(|step| part(step).contains("\"ByteLevel\""));
        let model: Fields = serde_json::from_str(part("model")).unwrap_or_default();
        model.contains_key("merges") && has_bytes == self.is_byte_level()
    }

    /// The tokens that it gives these roles unless its files name others.
    pub fn special_tokens(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Plain | Self::FixedMistral => &[],
            Self::Gpt2 | Self::GptNeoX => &[("bos_token", END_OF_TEXT), ("eos_token", END_OF_TEXT)],
            Self::Qwen2 | Self::Qwen3_5 => &[("eos_token", END_OF_TEXT)],
            Self::Llama => &[("bos_token", "<s>"), ("eos_token", "</s>")],
            Self::Gemma => &[("bos_token", "<bos>"), ("eos_token", "<eos>")],
        }
    }

    /// The text of the `tokenizer.json` that it makes of this one.
    pub fn impose(self, text: String, settings: &Value) -> Result<String> {
        if self == Self::Plain {
            return Ok(text);
        }
        let mut whole: Fields = serde_json::from_str(&text)?;
        let mut model: Fields = serde_json::from_str(whole.get("model").map_or("{}", |model| model.get()))?;
        let (options, steps) = (raw_fields(&self.merging(settings))?, raw_fields(&self.steps(settings))?);
        model.extend(options.iter().map(|(key, value)| (key.as_str(), &**value)));
        let model = to_raw_value(&model)?;
        whole.insert("model", &model);
        whole.extend(steps.iter().map(|(key, value)| (key.as_str(), &**value)));
        Ok(serde_json::to_string(&whole)?)
    }

    /// The options of its byte-pair model.
    fn merging(self, settings: &Value) -> Value {
        let unknown = settings["unk_token"].as_str().or(settings["unk_token"]["content"].as_str()).unwrap_or("<unk>");
        match self {
            Self::Plain | Self::FixedMistral => json!({}),
            _ => json!({
                "dropout": null,
                "ignore_merges": false,
                "byte_fallback": !self.is_byte_level(),
                "fuse_unk": !self.is_byte_level(),
                "unk_token": (self == Self::Gemma).then_some(unknown),
            }),
        }
    }

    fn steps(self, settings: &Value) -> Value {
        let adds_space = settings["add_prefix_space"].as_bool().unwrap_or(self == Self::Llama);
        let bytes = |adds_space: bool, splits: bool| json!({"type": "ByteLevel", "add_prefix_space": adds_space, "trim_offsets": true, "use_regex": splits});
        let split_bytes = |pattern: &str, adds_space: bool| {
            let split =
                json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
            json!({"type": "Sequence", "pretokenizers": [split, bytes(adds_space, false)]})
        };
        let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
        let pieces = |strips_space: bool| {
            let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
            decoders.extend(strips_space.then(|| json!({"type": "Strip", "content": " ", "start": 1, "stop": 0})));
            json!({"type": "Sequence", "decoders": decoders})
        };
        let (composed, from_bytes) = (json!({"type": "NFC"}), bytes(true, true));
        match self {
            Self::Plain => json!({}),
            Self::FixedMistral => json!({"pre_tokenizer": split_bytes(TEKKEN_SPLIT, false)}),
            Self::Gpt2 => json!({"normalizer": null, "pre_tokenizer": bytes(adds_space, true), "decoder": from_bytes}),
            Self::GptNeoX => json!({
                "normalizer": composed, "pre_tokenizer": bytes(adds_space, true), "decoder": from_bytes,
                "post_processor": null,
            }),
            Self::Qwen2 | Self::Qwen3_5 => {
                let split = split_bytes(if self == Self::Qwen2 { QWEN2_SPLIT } else { QWEN3_5_SPLIT }, adds_space);
                json!({"normalizer": composed, "pre_tokenizer": split, "decoder": from_bytes})
            }
            Self::Llama => {
                let scheme = match (adds_space, settings["legacy"] == true) {
                    (false, _) => "never",
                    (true, false) => "first",
                    (true, true) => "always",
                };
                let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
                json!({"normalizer": null, "pre_tokenizer": spaces, "decoder": pieces(adds_space)})
            }
            // It also splits at spaces, of which the normalizer has left none.
            Self::Gemma => json!({"normalizer": replace(" ", "▁"), "pre_tokenizer": null, "decoder": pieces(false)}),
        }
    }
}

pub(super) fn settings_beside(path: &Path) -> Result<Value> {
    files::read_json_if_present(&path.with_file_name("tokenizer_config.json"))
}

/// Version 4's classes imposed nothing, and a trainer that saves a tokenizer of no class saves the one it used.
fn was_used_as_written(path: &Path, settings: &Value, checkpoint: &Checkpoint) -> bool {
    let is_own = checkpoint.tokenizer_places.iter().any(|place| place == files::parent(path));
    let is_by_version_4 = match checkpoint.config["transformers_version"].as_str() {
        Some(version) => version.starts_with("4."),
        // PEFT has recorded its version for as long as it has worked with version 5.
        None if checkpoint.format == Format::Peft && checkpoint.config["peft_version"].is_null() => true,
        // Version 5 leaves this list out.
        None => is_own && settings["added_tokens_decoder"].is_object(),
    };
    checkpoint.is_from_a_run() && (is_by_version_4 || is_own && settings["tokenizer_class"] == "TokenizersBackend")
}

fn raw_fields(object: &Value) -> Result<BTreeMap<String, Box<RawValue>>> {
    Ok(serde_json::from_str(&object.to_string())?)
}
