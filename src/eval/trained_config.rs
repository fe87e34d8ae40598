//! A config that a run of adapters saved, held against that of the base.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use crate::fault::refuse;
use crate::files;

/// Keys that change the maths though the adapter's tensors still fit.
const KEYS: [&str; 6] = [
    "num_hidden_layers",
    "num_experts_per_tok",
    "top_k_experts",
    "norm_topk_prob",
    "routed_scaling_factor",
    "rms_norm_eps",
];

/// Refuses if the first of `folders` that has a config of the base's family shows that training changed it.
pub fn refuse_if_changed<'a>(base: &Value, folders: impl Iterator<Item = &'a Path>) -> Result<()> {
    for file in folders.map(|folder| folder.join("config.json")) {
        let Ok(saved) = files::read_json::<Value>(&file) else { continue };
        if saved["model_type"] != base["model_type"] {
            continue;
        }
        let Some((key, trained, own)) = difference(decoder(&saved), decoder(base)) else { break };
        refuse!(
            Unsupported,
            "config key {key} is {own} in the adapter's base, but {trained} in {}",
            file.display(),
            advice = "give the config that it was trained with as --model-config, or the right base as --base"
        );
    }
    Ok(())
}

fn decoder(config: &Value) -> &Value {
    if config["text_config"].is_object() { &config["text_config"] } else { config }
}

/// A key that both set, and its value in each.
fn difference(saved: &Value, base: &Value) -> Option<(&'static str, f64, f64)> {
    let mut pairs = settings(saved).into_iter().zip(settings(base));
    pairs.find_map(|((key, trained), (_, own))| (trained != own).then_some((key, trained?, own?)))
}

/// As numbers, however the release that saved them spells them.
fn settings(config: &Value) -> Vec<(&'static str, Option<f64>)> {
    let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
    let mut all: Vec<_> = KEYS.iter().map(|&key| (key, number(&config[key]))).collect();
    let rope = if config["rope_scaling"].is_object() { &config["rope_scaling"] } else { &config["rope_parameters"] };
    // Settings by type of layer have no one spelling in both releases.
    let theta = number(&rope["rope_theta"]).or(number(&config["rope_theta"]));
    all.push(("rope_theta", theta));
    all.push(("rope_parameters.factor", theta.map(|_| number(&rope["factor"]).unwrap_or(1.0))));
    all
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_changed_setting_is_told_from_a_changed_spelling() {
        let base = json!({"rope_theta": 10_000, "rope_scaling": null, "num_experts_per_tok": 2});
        let respelled = json!({"rope_parameters": {"rope_theta": 1e4}, "num_experts_per_tok": 2, "rms_norm_eps": 1e-6});
        assert_eq!(difference(&respelled, &base), None);
        let stretched = json!({"rope_parameters": {"rope_theta": 1e4, "rope_type": "yarn", "factor": 4}});
        assert_eq!(difference(&stretched, &base), Some(("rope_parameters.factor", 4.0, 1.0)));
    }
}
