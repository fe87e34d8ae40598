//! Telling what a run is trained to do: by the class and settings in `training_args.bin`, else by its log.

use std::collections::BTreeSet;

use serde::Deserialize;
use serde_json::Value;

use crate::pickle;
use crate::record::{Divergence, DpoLoss, Logged, LossType, Method, Objective};

/// Parts of a config's class name, which libraries that build on TRL keep. The first that fits counts.
const CLASSES: [(Method, &[&str]); 4] = [
    (Method::Reinforcement, &["GRPO", "RLOO", "PPO", "GMPO", "GSPO", "SDPO", "OnlineDPO", "XPO", "NashMD"]),
    (Method::Preference, &["KTO", "ORPO", "CPO", "BCO", "SimPO"]),
    (Method::RewardModel, &["Reward", "PRM"]),
    (Method::Imitation, &["Distill", "GKD", "GOLD", "MiniLLM", "SDFT", "OPD"]),
];

/// No trainer logs more kinds of figure than this.
const MOST_KEYS: usize = 4096;

/// None if they are those of plain cross-entropy, as far as they say.
pub(super) fn of_arguments(arguments: pickle::Value) -> Option<Objective> {
    let (module, class) = arguments.class().and_then(|class| class.rsplit_once('.')).unwrap_or_default();
    let settings = arguments.json();
    let has = |key: &str| settings.get(key).is_some();
    for (method, parts) in CLASSES {
        if let Some(part) = parts.iter().find(|part| class.contains(**part)) {
            let name = match method {
                Method::RewardModel => "that of a reward model",
                Method::Imitation => "distillation",
                _ => part,
            };
            return Some(Objective::other(method, name));
        }
    }
    // A script's own subclass may have any name.
    if class.contains("DPO") || has("beta") && has("f_divergence_type") {
        return Some(match dpo_loss(arguments, &settings) {
            Ok(loss) => Objective::Dpo(settings["beta"].is_number().then_some(loss)),
            Err(setting) => Objective::Other(Method::UnmatchedDpo, format!("DPO with {setting}")),
        });
    }
    if has("num_generations") && has("beta") {
        return Some(Objective::other(Method::Reinforcement, "a reward"));
    }
    if settings["loss_type"] == "dft" || settings["enable_dft_loss"] == true {
        return Some(Objective::other(Method::Imitation, "DFT"));
    }
    let is_of_another_trainer = module.starts_with("trl.") && !class.contains("SFT");
    is_of_another_trainer.then(|| Objective::Other(Method::Unknown, format!("that of {class}")))
}

/// The error names a setting whose loss we do not compute.
fn dpo_loss(arguments: pickle::Value, settings: &Value) -> Result<DpoLoss, String> {
    let is_set = |key: &&&str| !matches!(settings[**key], Value::Null | Value::Bool(false));
    if let Some(key) = ["use_weighting", "sync_ref_model", "reference_free", "rpo_alpha"].iter().find(is_set) {
        return Err((*key).into());
    }
    let usual = DpoLoss::default();
    let number = |key: &str, usual: f64| settings[key].as_f64().unwrap_or(usual);
    let names = match &settings["loss_type"] {
        Value::Null => vec!["sigmoid".into()],
        Value::Array(names) => names.clone(),
        name => vec![name.clone()],
    };
    let mut terms = Vec::new();
    for (index, name) in names.iter().enumerate() {
        let kind = LossType::deserialize(name).map_err(|_| format!("loss_type {name}"))?;
        terms.push((kind, settings["loss_weights"][index].as_f64().unwrap_or(1.0)));
    }
    // It has been saved both as a string and as a member of an enum.
    let divergence = arguments.get("f_divergence_type").and_then(|name| name.argument(0).unwrap_or(name).str());
    let loss = DpoLoss {
        beta: number("beta", usual.beta),
        terms,
        label_smoothing: number("label_smoothing", usual.label_smoothing),
        divergence: match divergence {
            None | Some("reverse_kl") => Divergence::ReverseKl,
            Some("forward_kl") => Divergence::ForwardKl,
            Some("js_divergence") => Divergence::JensenShannon,
            Some("alpha_divergence") => Divergence::Alpha(number("f_alpha_divergence_coef", 0.5)),
            Some(other) => return Err(format!("f_divergence_type {other}")),
        },
        discopop_tau: number("discopop_tau", usual.discopop_tau),
        tail_weight: number("ld_alpha", usual.tail_weight),
    };
    if loss.beta <= 0.0 {
        return Err(format!("beta {}", loss.beta));
    }
    // The versions that had `reference_free` defined the variants in their own ways, and we match only the present one.
    let plain = DpoLoss { beta: loss.beta, discopop_tau: loss.discopop_tau, ..usual };
    if settings.get("reference_free").is_some() && loss != plain {
        return Err("an earlier TRL's loss_type, label_smoothing, ld_alpha or f_divergence_type".into());
    }
    Ok(loss)
}

/// The names of the figures in a log.
#[derive(Default)]
pub(super) struct Keys {
    training: BTreeSet<String>,
    evaluation: BTreeSet<String>,
}

impl Keys {
    pub fn note(&mut self, key: &str) {
        let known = if key.starts_with("eval") { &mut self.evaluation } else { &mut self.training };
        if known.len() < MOST_KEYS && !known.contains(key) {
            known.insert(key.to_owned());
        }
    }

    pub fn objective(&self, rows: &[Logged]) -> Objective {
        // An evaluation may have any metrics of the user's, so it counts only if no training loss is logged yet.
        let has_trained = rows.iter().any(|row| row.train_loss.is_some());
        let keys = self.training.iter().chain(self.evaluation.iter().filter(|_| !has_trained));
        let keys: Vec<_> = keys.map(|key| format!("_{}_", key.replace('/', "_"))).collect();
        let has = |words: &[&str]| words.iter().any(|word| keys.iter().any(|key| key.contains(&format!("_{word}_"))));
        let is_negative = |loss: Option<f64>| loss.is_some_and(|loss| loss.is_finite() && loss < 0.0);
        let is_paired = has(&["rewards_chosen", "rewards_margins", "rewards_accuracies"]);

        if has(&["min_reward"]) || has(&["accuracy"]) && has(&["margin"]) {
            Objective::other(Method::RewardModel, "that of a reward model")
        } else if has(&["objective_kl", "objective_scores", "ppo", "clip_ratio", "policy_loss"]) {
            Objective::other(Method::Reinforcement, "a reward")
        } else if is_paired && has(&["odds"]) {
            Objective::other(Method::Preference, "ORPO")
        } else if is_paired && has(&["kl"]) {
            Objective::other(Method::Preference, "KTO")
        } else if is_paired && has(&["nll_loss"]) {
            Objective::other(Method::Preference, "a preference loss with a likelihood term")
        } else if is_paired {
            Objective::Dpo(None)
        } else if has(&["reward", "rewards"]) {
            Objective::other(Method::Reinforcement, "a reward")
        } else if has(&["distillation_loss", "distill_loss", "kd_loss", "teacher_loss", "jsd", "completions"]) {
            Objective::other(Method::Imitation, "distillation")
        } else if rows.iter().any(|row| is_negative(row.train_loss) || is_negative(row.val_loss)) {
            Objective::other(Method::Unknown, "one that goes below zero")
        } else {
            Objective::CrossEntropy
        }
    }
}
