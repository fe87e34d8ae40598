//! Comparing by the preference loss on the same pairs, under the same reference and beta.

use serde::Serialize;

use super::{Answer, spread};
use crate::record::{PairScore, Preference};
use crate::stats::{self, Ratio};

/// For each seed of one side, its score of each pair.
type Seeds = Vec<Vec<PairScore>>;

#[derive(Serialize)]
pub struct Difference {
    /// B's preference loss minus A's, and the paired 95% half-width and interval of that.
    pub difference: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub margin: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval: Option<[f64; 2]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed_spread: Option<f64>,
    #[serde(skip)]
    pub answer: Answer,
    #[serde(skip)]
    pub times_needed: Option<f64>,
}

impl Difference {
    pub fn new(sides: &[Seeds; 2]) -> Self {
        let [a, b] = sides.each_ref().map(mean_of_each_pair);
        let paired = Ratio::of(a.iter().zip(&b).map(|(a, b)| (b.loss - a.loss, 1.0)));
        let (difference, margin) = (paired.value, paired.margin());
        let seed_spread = spread(sides.each_ref().map(|seeds| of_each_seed(seeds).map(|seed| seed.loss).collect()));
        Self {
            difference,
            margin,
            interval: margin.map(|margin| [difference - margin, difference + margin]),
            seed_spread,
            answer: Answer::of(difference, margin, seed_spread),
            times_needed: paired.times_needed(),
        }
    }
}

/// A side's figures.
pub fn mean(seeds: &Seeds) -> Option<Preference> {
    let accuracy = of_each_seed(seeds).map(|seed| seed.accuracy).sum::<f64>() / seeds.len() as f64;
    Some(Preference { accuracy, ..stats::preference::figures(&mean_of_each_pair(seeds))? })
}

fn of_each_seed(seeds: &Seeds) -> impl Iterator<Item = Preference> {
    seeds.iter().filter_map(|pairs| stats::preference::figures(pairs))
}

fn mean_of_each_pair(seeds: &Seeds) -> Vec<PairScore> {
    let of_pair = |index: usize| {
        let mean =
            |of: fn(&PairScore) -> f64| seeds.iter().map(|pairs| of(&pairs[index])).sum::<f64>() / seeds.len() as f64;
        PairScore { loss: mean(|pair| pair.loss), reward_margin: mean(|pair| pair.reward_margin) }
    };
    (0..seeds[0].len()).map(of_pair).collect()
}
