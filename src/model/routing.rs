//! Which experts each token goes to, and with what weight.

use rayon::prelude::*;

use crate::family::spec::{Choice, Groups, Scores};

/// The tokens of one expert, in order, and the weight of each.
#[derive(Clone, Default)]
pub struct Assignment {
    pub tokens: Vec<usize>,
    pub weights: Vec<f32>,
}

pub struct Routing<'a> {
    pub choice: Choice,
    pub experts: usize,
    pub choice_bias: Option<&'a [f32]>,
    pub expert_scales: Option<&'a [f32]>,
}

impl Routing<'_> {
    /// One for each expert, from one row of logits for each token.
    pub fn assign(&self, logits: &[f32]) -> Vec<Assignment> {
        let chosen: Vec<_> = logits.par_chunks(self.experts).with_min_len(32).map(|row| self.choose(row)).collect();
        let mut assignments = vec![Assignment::default(); self.experts];
        for (token, own) in chosen.into_iter().enumerate() {
            for (expert, weight) in own {
                assignments[expert].tokens.push(token);
                assignments[expert].weights.push(weight);
            }
        }
        assignments
    }

    fn choose(&self, logits: &[f32]) -> Vec<(usize, f32)> {
        let scores = scores(self.choice.scores, logits);
        let mut standing = scores.clone();
        for (standing, bias) in standing.iter_mut().zip(self.choice_bias.unwrap_or_default()) {
            *standing += bias;
        }
        if let Some(groups) = self.choice.groups {
            exclude_weaker_groups(&mut standing, groups);
        }
        let chosen = highest(&standing, self.choice.chosen);
        let total = match self.choice.renormalise {
            Some(epsilon) => chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + epsilon,
            None => 1.0,
        };
        // A router that has diverged must show in the loss, even where the broken expert is not chosen.
        let scale = if standing.iter().any(|value| value.is_nan()) { f32::NAN } else { self.choice.scale };
        let weight = |expert: usize| scores[expert] / total * scale * self.expert_scales.map_or(1.0, |own| own[expert]);
        chosen.into_iter().map(|expert| (expert, weight(expert))).collect()
    }
}

fn scores(kind: Scores, logits: &[f32]) -> Vec<f32> {
    if kind == Scores::Sigmoid {
        return logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect();
    }
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let raised: Vec<_> = logits.iter().map(|logit| (logit - largest).exp()).collect();
    let total: f32 = raised.iter().sum();
    raised.into_iter().map(|value| value / total).collect()
}

fn exclude_weaker_groups(standing: &mut [f32], groups: Groups) {
    let size = standing.len() / groups.count;
    let best_two = |group: &[f32]| highest(group, 2).into_iter().map(|expert| group[expert]).sum();
    let eligible = highest(&standing.chunks(size).map(best_two).collect::<Vec<f32>>(), groups.eligible);
    for (index, group) in standing.chunks_mut(size).enumerate() {
        if !eligible.contains(&index) {
            group.fill(f32::NEG_INFINITY);
        }
    }
}

/// Where the `count` highest values stand, in no order. Of equals, the first are taken.
fn highest(values: &[f32], count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..values.len()).collect();
    order.select_nth_unstable_by(count - 1, |&a, &b| values[b].total_cmp(&values[a]).then(a.cmp(&b)));
    order.truncate(count);
    order
}
