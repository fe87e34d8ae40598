//! Preference pairs: how their loss is defined, and what is recorded of them.

use serde::{Deserialize, Serialize};

use super::{Fingerprint, Protocol, real};

/// The settings of TRL's `DPOConfig` that bear on its loss.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DpoLoss {
    pub beta: f64,
    /// The loss is their weighted sum.
    pub terms: Vec<(LossType, f64)>,
    pub label_smoothing: f64,
    pub divergence: Divergence,
    pub discopop_tau: f64,
    /// LD-DPO's weight for the tokens by which one reply is longer than the other.
    pub tail_weight: f64,
}

impl Default for DpoLoss {
    fn default() -> Self {
        Self {
            beta: 0.1,
            terms: vec![(LossType::Sigmoid, 1.0)],
            label_smoothing: 0.0,
            divergence: Divergence::ReverseKl,
            discopop_tau: 0.05,
            tail_weight: 1.0,
        }
    }
}

/// By TRL's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LossType {
    Sigmoid,
    SigmoidNorm,
    Hinge,
    Ipo,
    ExoPair,
    NcaPair,
    Robust,
    BcoPair,
    SppoHard,
    ApoZero,
    ApoDown,
    Discopop,
    Udpo,
    Sft,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Divergence {
    ReverseKl,
    ForwardKl,
    JensenShannon,
    Alpha(f64),
}

/// How unlikely one model finds the replies of one pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PairNats {
    /// Of the chosen and the rejected reply, with each token weighted as the preference loss weights it.
    pub weighted: [f64; 2],
    /// Of the chosen reply, as it counts in the cross-entropy.
    pub chosen: f64,
}

/// A reference model's results on the first so many pairs of a sample, in the order in which they are scored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReferenceScores {
    /// Of the pairs' tokens, and of how those are weighted.
    pub tokens: Protocol,
    pub model: Fingerprint,
    /// Where the model was.
    pub name: String,
    /// Whether it is the base of the run's adapters.
    pub is_base: bool,
    pub pairs: Vec<PairNats>,
}

/// One pair under one checkpoint, against the reference.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct PairScore {
    #[serde(deserialize_with = "real")]
    pub loss: f64,
    #[serde(deserialize_with = "real")]
    pub reward_margin: f64,
}

/// The figures shown for a split of pairs. Each is a mean over the pairs.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Preference {
    #[serde(deserialize_with = "real")]
    pub loss: f64,
    /// The share whose chosen reply has the higher reward.
    #[serde(deserialize_with = "real")]
    pub accuracy: f64,
    /// The chosen reply's reward minus the rejected one's.
    #[serde(deserialize_with = "real")]
    pub reward_margin: f64,
    /// The 95% half-width of `loss`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_margin: Option<f64>,
}

impl Preference {
    /// As they are called where figures are not nested.
    pub const NAMES: [&str; 3] = ["preference_loss", "preference_accuracy", "preference_reward_margin"];

    pub fn named(self) -> [(&'static str, f64); 3] {
        let [loss, accuracy, reward_margin] = Self::NAMES;
        [(loss, self.loss), (accuracy, self.accuracy), (reward_margin, self.reward_margin)]
    }
}
