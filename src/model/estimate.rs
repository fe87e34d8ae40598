//! How fast a model will run, from running its first layers and the first blocks of its head on this device.

use std::time::Instant;

use anyhow::Result;

use super::backend::{Backend, Precision, to_host};
use super::matrix::Matrix;
use super::{Cache, Model, Pass, Plan, mixer};
use crate::family::spec::{Layer, Part};
use crate::family::{HEAD_BLOCK_ROWS, Spec};

/// What is timed has about this many weights, which no processor's cache holds, in its layers and in its head.
const TIMED_WEIGHTS: [f64; 2] = [100e6, 30e6];

/// The pass that is timed has so many sequences of this length.
const SEQUENCES: usize = 8;
const LENGTH: usize = 64;

/// A step of generation is timed with one sequence and with this many.
const GENERATED: usize = 20;

/// Attention's multiplies are smaller than a layer's, and it has a softmax besides.
const ATTENTION_SLOWNESS: f64 = 1.5;

/// Seconds that the whole model takes.
pub struct Pace {
    /// To read all of its weights, and to load those that it holds.
    pub reading: f64,
    pub loading: f64,
    /// For one weight: to load it, and to fetch it from memory for a multiply.
    weight_loading: f64,
    weight_fetching: f64,
    /// Weights that every token needs and that a streamed model does not hold.
    unheld: f64,
    experts: Vec<ExpertSizes>,
    exact: Rates,
    in_bf16: Rates,
    /// For a step of generation with one sequence, and more for each further one.
    step: [f64; 2],
    /// For each mixer, the seconds for a token to attend to one other, and its window.
    attention: Vec<(f64, usize)>,
}

#[derive(Clone, Copy)]
struct Rates {
    token: f64,
    prediction: f64,
}

fn weights(part: &Part) -> f64 {
    part.denses.iter().map(|dense| dense.weight.elements() as f64).sum()
}

/// The weights of one layer's experts.
struct ExpertSizes {
    all: f64,
    unheld: f64,
    /// The share of them that one token meets.
    share: f64,
}

impl ExpertSizes {
    fn of(spec: &Spec, layer: usize, plan: Plan) -> Option<Self> {
        let experts = spec.layers[layer].feed_forward.experts.as_ref()?;
        let (count, one) = (experts.each.len(), weights(&experts.each[0].part));
        let held = plan.held_parts.saturating_sub(spec.first_expert_part(layer)).min(count);
        let share = experts.router.choice.chosen as f64 / count as f64;
        Some(Self { all: one * count as f64, unheld: one * (count - held) as f64, share })
    }

    /// The share that so many tokens meet between them, if each chooses at random.
    fn share_met(&self, tokens: usize) -> f64 {
        1.0 - (1.0 - self.share).powf(tokens as f64)
    }
}

/// Leaves a layer as many experts as a token meets, so that timing it takes no more memory than that.
fn keep_few_experts(layer: &mut Layer) {
    let Some(experts) = &mut layer.feed_forward.experts else { return };
    let router = &mut experts.router;
    experts.each.truncate(router.choice.chosen);
    router.choice.groups = None;
    let dense = &mut layer.part.denses[router.dense.0];
    *dense = dense.rows(0..router.choice.chosen);
}

fn layer_parts(layer: &Layer) -> impl Iterator<Item = &Part> {
    [&layer.part].into_iter().chain(layer.experts().iter().map(|expert| &expert.part))
}

/// The weights of the layers, and those of the head.
fn sizes(spec: &Spec) -> [f64; 2] {
    [spec.layers.iter().flat_map(layer_parts).map(weights).sum(), spec.output.head.iter().map(weights).sum()]
}

/// How many of the first layers are timed: at least one, and no more than fit in a quarter of the memory.
fn timed_layers(spec: &Spec, plan: Plan) -> usize {
    let (mut count, mut bytes) = (0.0, 0);
    let fitting = spec.layers.iter().take_while(|layer| {
        count += layer_parts(layer).map(weights).sum::<f64>();
        bytes += layer_parts(layer).flat_map(Part::tensors).map(|stored| Matrix::bytes(stored, true)).sum::<usize>();
        count <= TIMED_WEIGHTS[0] && bytes <= plan.bytes / 4
    });
    fitting.count().max(1)
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64()))
}

impl Pace {
    pub fn measure(mut spec: Spec, backend: Backend, plan: Plan) -> Result<Self> {
        let all_weights: f64 = spec.parts().map(weights).sum();
        let held_weights: f64 = spec.parts().take(plan.held_parts).map(weights).sum();
        let unheld = spec.parts().take(spec.first_expert_part(0)).skip(plan.held_parts).map(weights).sum();
        let experts = (0..spec.layers.len()).filter_map(|layer| ExpertSizes::of(&spec, layer, plan)).collect();
        let costs: Vec<_> = spec.mixers().map(|one| mixer::of(one).cost()).collect();

        spec.layers.iter_mut().for_each(keep_few_experts);
        let whole = sizes(&spec);
        spec.layers.truncate(timed_layers(&spec, plan));
        spec.output.head.truncate(((TIMED_WEIGHTS[1] / weights(&spec.output.head[0])) as usize).max(1));
        let (part, by_weight) = (sizes(&spec), all_weights / spec.parts().map(weights).sum::<f64>());
        let scale = |seconds: [f64; 2]| [0, 1].map(|index| seconds[index] * whole[index] / part[index]);

        let mut held = plan;
        (held.held_parts, held.streamed) = (spec.parts().count(), true);
        let (model, loading) = timed(|| Model::load(spec, backend, held))?;
        let mut blocks = model
            .spec
            .parts()
            .flat_map(Part::tensors)
            .flat_map(|stored| stored.row_blocks(1).into_iter().map(move |rows| (stored, rows)));
        let ((), reading) = timed(|| blocks.try_for_each(|(stored, rows)| stored.read_rows(rows).map(drop)))?;

        let length = LENGTH.min(model.spec.position_limit().unwrap_or(LENGTH));
        let rates = |precision| -> Result<Rates> {
            let [token, prediction] =
                scale(model.time(SEQUENCES, length, precision)?).map(|all| all / (SEQUENCES * length) as f64);
            Ok(Rates { token, prediction })
        };
        let exact = rates(Precision::F32)?;
        let in_bf16 = model.backend.faster_precision().map_or(Ok(exact), rates)?;
        let step = |sequences| anyhow::Ok(scale(model.time(sequences, 1, Precision::F32)?).iter().sum::<f64>());
        let (alone, together) = (step(1)?, step(GENERATED)?);
        let per_weight = ATTENTION_SLOWNESS * exact.token / whole[0];
        let attention =
            costs.iter().map(|cost| (cost.pair_multiplies as f64 * per_weight, cost.window.unwrap_or(usize::MAX)));
        Ok(Self {
            reading: reading * by_weight,
            loading: loading * by_weight * held_weights / all_weights,
            weight_loading: loading * by_weight / all_weights,
            weight_fetching: alone / (whole[0] + whole[1]),
            unheld,
            experts,
            exact,
            in_bf16,
            step: [alone, (together - alone).max(0.0) / (GENERATED - 1) as f64],
            attention: attention.collect(),
        })
    }

    /// For the tokens of a sequence from `start` to `end`, of which so many are to be predicted.
    pub fn scoring(&self, start: usize, end: usize, predictions: usize, in_bf16: bool) -> f64 {
        let rates = if in_bf16 { self.in_bf16 } else { self.exact };
        let attending: f64 =
            self.attention.iter().map(|&(seconds, window)| seconds * start.midpoint(end).min(window) as f64).sum();
        (end - start) as f64 * (rates.token + attending) + predictions as f64 * rates.prediction
    }

    /// What a round of so many tokens takes besides: to load what is not held, and to fetch more experts than one token's.
    pub fn round(&self, tokens: usize) -> f64 {
        let mut seconds = self.unheld * self.weight_loading;
        for experts in &self.experts {
            let met = experts.share_met(tokens);
            seconds +=
                met * experts.unheld * self.weight_loading + (met - experts.share) * experts.all * self.weight_fetching;
        }
        seconds
    }

    pub fn step(&self, sequences: usize) -> f64 {
        self.step[0] + self.step[1] * sequences.saturating_sub(1) as f64 + self.round(sequences)
    }
}

impl Model {
    /// Seconds in the layers and in the head. The first run of a shape also compiles its kernels, on a GPU.
    fn time(&self, sequences: usize, length: usize, precision: Precision) -> Result<[f64; 2]> {
        let mut pass = Pass::default();
        for slot in 0..sequences {
            let token = |at: usize| ((slot * length + at) % self.spec.vocabulary.min(HEAD_BLOCK_ROWS)) as u32;
            pass.wanted.extend(pass.batch.push(slot, &(0..length).map(token).collect::<Vec<_>>(), 0));
        }
        let once = || {
            let (hidden, in_layers) = timed(|| {
                let hidden =
                    self.hidden(std::slice::from_ref(&pass), Some(&mut Cache::default()), precision, &mut || ())?;
                to_host(hidden[0].clone());
                Ok(hidden)
            })?;
            let reduce = |_, _, logits| _ = to_host(self.backend.log_sum_exp(logits));
            anyhow::Ok([in_layers, timed(|| self.head(&hidden, precision, reduce))?.1])
        };
        let (first, second) = (once()?, once()?);
        Ok([0, 1].map(|index| first[index].min(second[index])))
    }
}
