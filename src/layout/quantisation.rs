//! What a run records of how the base of its adapters was quantised.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use super::{Checkpoint, hf};
use crate::files;
use crate::pickle::Archive;
use crate::record::{FourBit, FourBitKind, QuantisedBase};

const EIGHT_BIT: &str = "bitsandbytes' 8 bits";

/// The first record of it, from the adapter's own folder up to the run's. One that cannot be read is as good as none.
pub(super) fn of_base(adapter: &Checkpoint) -> Option<QuantisedBase> {
    let in_folder = |folder: &Path| {
        let card = axolotl_config(folder);
        beyond_transformers(&card)
            .or_else(|| in_model_config(folder))
            .or_else(|| in_trl_arguments(folder))
            .or_else(|| in_swift_arguments(folder))
            .or_else(|| in_llama_factory_arguments(folder))
            .or_else(|| in_axolotl_config(&card))
    };
    let recorded = adapter.tokenizer_places.iter().find_map(|place| in_folder(place));
    recorded.or_else(|| in_name(adapter.config["base_model_name_or_path"].as_str()?))
}

/// A `quantization_config` of transformers.
fn in_settings(settings: &Value, dtype: Option<&str>) -> Option<QuantisedBase> {
    let is_set = |key: &str| settings[key] == true || settings[&format!("_{key}")] == true;
    if is_set("load_in_4bit") {
        let kind = settings["bnb_4bit_quant_type"].as_str().unwrap_or("fp4");
        let skipped = Deserialize::deserialize(&settings["llm_int8_skip_modules"]).ok();
        Some(four_bit(kind, is_set("bnb_4bit_use_double_quant"), dtype, skipped))
    } else if is_set("load_in_8bit") {
        Some(QuantisedBase::Other(EIGHT_BIT.into()))
    } else {
        let method = settings["quant_method"].as_str().unwrap_or("another method");
        (settings.is_object() && !is_set("dequantize")).then(|| QuantisedBase::Other(method.into()))
    }
}

fn four_bit(kind: &str, double: bool, dtype: Option<&str>, skipped: Option<Vec<String>>) -> QuantisedBase {
    let Ok(kind) = FourBitKind::deserialize(Value::from(kind)) else {
        return QuantisedBase::Other(format!("bitsandbytes' {kind}"));
    };
    let dtype = dtype.map(|name| name.trim_start_matches("torch.").to_owned()).filter(|name| name != "auto");
    QuantisedBase::FourBit(FourBit { dtype, skipped, ..FourBit::new(kind, double) })
}

/// axolotl saves the config of the loaded model before it trains. One beside whole weights describes those.
fn in_model_config(folder: &Path) -> Option<QuantisedBase> {
    let config: Value = files::read_json(&folder.join(hf::CONFIG)).ok()?;
    let dtype = config["dtype"].as_str().or(config["torch_dtype"].as_str());
    let mut base = in_settings(&config["quantization_config"], dtype)?;
    if let QuantisedBase::FourBit(four_bit) = &mut base {
        four_bit.by_transformers_4 = config["transformers_version"].as_str().is_some_and(|it| it.starts_with("4."));
    }
    let mut names = files::children(folder).into_iter().map(|file| files::name(&file));
    (!names.any(|name| hf::is_weights(&name) && !hf::is_adapter_file(&name))).then_some(base)
}

/// TRL's trainers load a model that is given by name with `model_init_kwargs`, and in f32 unless those say.
fn in_trl_arguments(folder: &Path) -> Option<QuantisedBase> {
    let archive = Archive::open(&folder.join(hf::ARGUMENTS)).ok()?;
    let loading = archive.pickle.root().get("model_init_kwargs")?;
    let dtype = ["dtype", "torch_dtype"].iter().find_map(|key| {
        let value = loading.get(key)?;
        value.str().or(value.class())
    });
    in_settings(&loading.get("quantization_config")?.json(), dtype.or(Some("float32")))
}

fn in_swift_arguments(folder: &Path) -> Option<QuantisedBase> {
    let arguments: Value = files::read_json(&folder.join("args.json")).ok()?;
    Some(match (arguments["quant_method"].as_str()?, arguments["quant_bits"].as_u64()) {
        ("bnb", Some(4)) => four_bit(
            arguments["bnb_4bit_quant_type"].as_str().unwrap_or("nf4"),
            arguments["bnb_4bit_use_double_quant"] != false,
            arguments["torch_dtype"].as_str(),
            Some(["lm_head", "mlp.gate", "mlp.shared_expert_gate"].map(String::from).into()),
        ),
        ("bnb", _) => QuantisedBase::Other(EIGHT_BIT.into()),
        (method, _) => QuantisedBase::Other(method.into()),
    })
}

/// Only its web interface saves them.
fn in_llama_factory_arguments(folder: &Path) -> Option<QuantisedBase> {
    let arguments = scalars(&files::read_text(&folder.join("training_args.yaml")).ok()?);
    let bits = arguments["quantization_bit"].as_u64()?;
    Some(match arguments["quantization_method"].as_str().unwrap_or("bnb") {
        "bnb" | "bitsandbytes" if bits == 4 => {
            let kind = arguments["quantization_type"].as_str().unwrap_or("nf4");
            four_bit(kind, arguments["double_quantization"] != false, None, None)
        }
        "bnb" | "bitsandbytes" => QuantisedBase::Other(EIGHT_BIT.into()),
        method => QuantisedBase::Other(method.into()),
    })
}

/// It is quoted in the model card that axolotl writes when the run ends. Null if there is none.
fn axolotl_config(folder: &Path) -> Value {
    let card = files::read_text(&folder.join("README.md")).unwrap_or_default();
    let quoted = card.split_once("See axolotl config").and_then(|(_, rest)| rest.split("```").nth(1));
    quoted.map_or(Value::Null, scalars)
}

/// Settings of axolotl's that leave no trace in the model's config.
fn beyond_transformers(config: &Value) -> Option<QuantisedBase> {
    if config["quantize_moe_experts"] == true {
        return Some(QuantisedBase::Other("axolotl's quantize_moe_experts".into()));
    }
    let is_torchao = config["load_in_4bit"] == true && config["nf4_backend"] == "torchao";
    is_torchao.then(|| QuantisedBase::Other("torchao's NF4".into()))
}

fn in_axolotl_config(config: &Value) -> Option<QuantisedBase> {
    if config["adapter"] == "lora" {
        return (config["load_in_8bit"] == true).then(|| QuantisedBase::Other(EIGHT_BIT.into()));
    }
    let kind = config["bnb_4bit_quant_type"].as_str().unwrap_or("nf4");
    (config["load_in_4bit"] == true).then(|| four_bit(kind, config["bnb_4bit_use_double_quant"] != false, None, None))
}

/// unsloth loads, and so records, its own four-bit copy of the model that it is asked for.
fn in_name(base: &str) -> Option<QuantisedBase> {
    let base = base.to_lowercase();
    if base.ends_with("-unsloth-bnb-4bit") {
        return Some(QuantisedBase::Other("unsloth's dynamic 4 bits".into()));
    }
    (base.starts_with("unsloth/") && base.ends_with("-bnb-4bit")).then(|| four_bit("nf4", true, None, None))
}

/// The `key: value` lines of some YAML, at any depth.
fn scalars(yaml: &str) -> Value {
    let entry = |line: &str| {
        let (key, value) = line.split('#').next()?.split_once(':')?;
        let value = value.trim().trim_matches(['"', '\'']).to_lowercase();
        Some((key.trim().to_owned(), serde_json::from_str(&value).unwrap_or(Value::String(value))))
    };
    Value::Object(yaml.lines().filter_map(entry).collect::<Map<_, _>>())
}
