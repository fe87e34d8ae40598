//! What a run is trained to do, and so what its losses can say about it.

use serde::{Deserialize, Serialize};

use super::DpoLoss;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Objective {
    /// Also when nothing says otherwise.
    #[default]
    CrossEntropy,
    /// With its settings, if the trainer recorded them.
    Dpo(Option<DpoLoss>),
    /// With its name, as it reads in a sentence.
    Other(Method, String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Method {
    Reinforcement,
    /// DPO with a setting whose loss we do not compute.
    UnmatchedDpo,
    Preference,
    RewardModel,
    /// It still teaches the model to predict text, as distillation does.
    Imitation,
    Unknown,
}

/// What a validation loss is a loss of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Quantity {
    #[default]
    CrossEntropy,
    /// The cross-entropy of the chosen replies of pairs that have no preference loss.
    ChosenReplies,
    Preference,
    /// Whatever the trainer logs.
    Logged,
}

/// Why the rise and fall of a loss is no verdict on a run.
#[derive(Clone, Debug, PartialEq)]
pub struct Caveat {
    /// With what to decide by instead.
    pub reason: String,
    /// Whether its lowest point is still worth naming as the best.
    pub names_best: bool,
}

impl Objective {
    pub fn other(method: Method, name: &str) -> Self {
        Self::Other(method, name.to_owned())
    }

    /// For scripts.
    pub fn label(&self) -> &'static str {
        match self {
            Self::CrossEntropy => "cross_entropy",
            Self::Dpo(_) => "dpo",
            Self::Other(..) => "other",
        }
    }

    /// Whether the trainer's logged losses are of this same quantity, so that they can check it or stand in for it.
    pub fn logs(&self, quantity: Quantity) -> bool {
        matches!(
            (self, quantity),
            (Self::CrossEntropy, Quantity::CrossEntropy | Quantity::Logged) | (Self::Dpo(_), Quantity::Preference)
        )
    }

    /// None if a verdict can rest on this quantity.
    pub fn caveat(&self, quantity: Quantity) -> Option<Caveat> {
        let (method, name, instead) = match (self, quantity) {
            (Self::Other(method, name), _) => (*method, name.as_str(), method.what_to_decide_by()),
            (_, Quantity::ChosenReplies) => {
                let reason = "with no reference model there is only the chosen replies' loss, which rises in healthy \
                              DPO, so it raises no alert and names no best; give `reference` to decide by the preference loss";
                return Some(Caveat { reason: reason.into(), names_best: false });
            }
            (Self::CrossEntropy, _) | (Self::Dpo(_), Quantity::Preference) => return None,
            (Self::Dpo(_), _) => (
                Method::Preference,
                "DPO",
                "the held-out preference loss, for which give `watch` preference rows as --val",
            ),
        };
        let names_best = match quantity {
            Quantity::Preference => true,
            Quantity::Logged => !matches!(method, Method::Reinforcement | Method::Unknown),
            Quantity::CrossEntropy | Quantity::ChosenReplies => method == Method::Imitation,
        };
        let best = if names_best { "" } else { " and name no best" };
        let reason = format!(
            "the objective is {name}, which is not a language-model loss, so losses raise no alert{best}; decide by {instead}"
        );
        Some(Caveat { reason, names_best })
    }
}

impl Method {
    fn what_to_decide_by(self) -> &'static str {
        match self {
            Self::Reinforcement => "the trainer's reward on held-out prompts, or by a --task",
            Self::UnmatchedDpo | Self::Preference => "the trainer's eval_rewards/margins, or by a --task",
            Self::RewardModel => "the trainer's eval_accuracy",
            Self::Imitation | Self::Unknown => "a --task, or by the generations",
        }
    }
}
