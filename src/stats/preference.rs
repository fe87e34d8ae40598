//! The DPO loss of a pair and its variants, as TRL's `DPOTrainer` defines them, and their means.

use std::f64::consts::LN_2;

use super::Ratio;
use crate::record::{Divergence, DpoLoss, LossType, PairNats, PairScore, Preference};

/// TRL keeps the alpha divergence from overflowing f32.
const LARGEST_EXPONENT: f64 = 80.0;

/// How long a pair's replies are, in tokens.
#[derive(Clone, Copy)]
pub struct Lengths {
    /// The chosen and the rejected.
    pub replies: [usize; 2],
    /// The mean over all the sample's chosen replies, which turns a mean over pairs into one over tokens.
    pub mean_chosen: f64,
}

/// From the loss of each token of the chosen and the rejected reply.
pub fn pair_nats(replies: [&[f64]; 2], tail_weight: f64) -> PairNats {
    let shared = replies[0].len().min(replies[1].len());
    let sum = |nats: &[f64]| nats.iter().sum::<f64>();
    let weighted = replies.map(|nats| sum(&nats[..shared]) + tail_weight * sum(&nats[shared..]));
    PairNats { weighted, chosen: sum(replies[0]) }
}

pub fn score(settings: &DpoLoss, own: PairNats, reference: PairNats, lengths: Lengths) -> PairScore {
    if !own.weighted.iter().all(|nats| nats.is_finite()) {
        return PairScore { loss: f64::NAN, reward_margin: f64::NAN };
    }
    let DpoLoss { beta, label_smoothing: smoothing, .. } = *settings;
    let log_ratios = [0, 1].map(|side| reference.weighted[side] - own.weighted[side]);
    let [chosen_reward, rejected_reward] = log_ratios.map(|ratio| beta * ratio);
    let scores = log_ratios.map(|ratio| settings.divergence.score(ratio));
    let logit = beta * (scores[0] - scores[1]);
    let [chosen_mean, rejected_mean] = [0, 1].map(|side| scores[side] / lengths.replies[side].max(1) as f64);
    let aim = 0.5 / beta;

    let term = |kind: LossType| match kind {
        LossType::Sigmoid => softplus(-logit),
        LossType::SigmoidNorm => softplus(-beta * (chosen_mean - rejected_mean)),
        LossType::Hinge => (1.0 - logit).max(0.0),
        LossType::Ipo => (chosen_mean - rejected_mean - aim).powi(2),
        LossType::ExoPair => {
            let part = |logit: f64, target: f64| -sigmoid(logit) * (softplus(-logit) + target.ln());
            part(logit, 1.0 - smoothing) + part(-logit, smoothing)
        }
        LossType::NcaPair => softplus(-chosen_reward) + (softplus(chosen_reward) + softplus(rejected_reward)) / 2.0,
        LossType::Robust => {
            ((1.0 - smoothing) * softplus(-logit) - smoothing * softplus(logit)) / (1.0 - 2.0 * smoothing)
        }
        LossType::BcoPair => softplus(-chosen_reward) + softplus(rejected_reward),
        LossType::SppoHard => (log_ratios[0] - aim).powi(2) + (log_ratios[1] + aim).powi(2),
        LossType::ApoZero => sigmoid(-chosen_reward) + sigmoid(rejected_reward),
        LossType::ApoDown => sigmoid(chosen_reward) + sigmoid(rejected_reward - chosen_reward),
        LossType::Discopop => {
            let blend = sigmoid(logit / settings.discopop_tau);
            (1.0 - blend) * softplus(-logit) + blend * (-logit).exp()
        }
        LossType::Udpo => {
            let odds = smoothing / (1.0 - smoothing);
            -(1.0 + odds.sqrt()) / (1.0 - odds.sqrt()) * (sigmoid(logit) + odds * sigmoid(-logit)).ln()
        }
        LossType::Sft => own.chosen / lengths.mean_chosen,
    };
    let loss = settings.terms.iter().map(|&(kind, weight)| weight * term(kind)).sum();
    PairScore { loss, reward_margin: chosen_reward - rejected_reward }
}

impl Divergence {
    /// What stands for a reply's log ratio in the loss, up to a constant.
    fn score(self, log_ratio: f64) -> f64 {
        match self {
            Self::ForwardKl => -(-log_ratio).exp_m1(),
            Self::JensenShannon => LN_2 - softplus(-log_ratio),
            Self::Alpha(alpha) if (alpha - 1.0).abs() >= 1e-6 => {
                ((alpha - 1.0) * log_ratio).min(LARGEST_EXPONENT).exp_m1() / (alpha - 1.0)
            }
            Self::Alpha(_) | Self::ReverseKl => log_ratio,
        }
    }
}

fn softplus(x: f64) -> f64 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

fn sigmoid(x: f64) -> f64 {
    (-softplus(-x)).exp()
}

/// None for no pairs.
pub fn figures(pairs: &[PairScore]) -> Option<Preference> {
    let mean = |of: fn(&PairScore) -> f64| Ratio::of(pairs.iter().map(|pair| (of(pair), 1.0)));
    let (loss, reward_margin) = (mean(|pair| pair.loss), mean(|pair| pair.reward_margin).value);
    let accuracy =
        if reward_margin.is_nan() { f64::NAN } else { mean(|pair| f64::from(pair.reward_margin > 0.0)).value };
    (!pairs.is_empty()).then(|| Preference { loss: loss.value, accuracy, reward_margin, loss_margin: loss.margin() })
}
