//! How fast a model will run, from running its first layers and the first blocks of its head on this device.

use std::time::Instant;

use anyhow::Result;

use super::ops::{Engine, to_host};
use super::{Cache, Model, Pass, Plan};
use crate::family::spec::{FeedForward, Layer, Part};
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
    /// To read all of its weights, and to make them ready too.
    pub reading: f64,
    pub loading: f64,
    /// To load again what a streamed model does not hold.
    pub reloading: f64,
    exact: Rates,
    in_bf16: Rates,
    /// For a step of generation with one sequence, and more for each further one.
    step: [f64; 2],
    /// For each layer, the seconds for a token to attend to one other, and its window.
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

/// The weights that one token meets in a layer.
fn active_weights(layer: &Layer) -> f64 {
    let FeedForward::Experts { experts, chosen, .. } = &layer.feed_forward else { return weights(&layer.part) };
    weights(&layer.part)
        - 3.0 * ((experts.len() - chosen) * layer.part.denses[experts[0].down.0].weight.elements()) as f64
}

/// Those that a token meets in the layers, and those of the head.
fn sizes(spec: &Spec) -> [f64; 2] {
    [spec.layers.iter().map(active_weights).sum(), spec.output.head.iter().map(weights).sum()]
}

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    Ok((work()?, start.elapsed().as_secs_f64()))
}

impl Pace {
    pub fn measure(mut spec: Spec, engine: Engine, plan: Plan) -> Result<Self> {
        let (whole, all_weights) = (sizes(&spec), spec.parts().map(weights).sum::<f64>());
        let unheld: f64 = spec.parts().skip(plan.held_parts).map(weights).sum();
        let attention: Vec<_> =
            spec.layers.iter().map(|layer| (layer.attention.heads.query_width(), layer.attention.window)).collect();

        let layer_bytes: usize = spec.layers[0].part.tensors().map(|stored| stored.bytes()).sum();
        let layers = (TIMED_WEIGHTS[0] / weights(&spec.layers[0].part)) as usize;
        spec.layers.truncate(layers.min(plan.bytes / 4 / layer_bytes).max(1));
        spec.output.head.truncate(((TIMED_WEIGHTS[1] / weights(&spec.output.head[0])) as usize).max(1));
        let (part, by_weight) = (sizes(&spec), all_weights / spec.parts().map(weights).sum::<f64>());
        let scale = |seconds: [f64; 2]| [0, 1].map(|index| seconds[index] * whole[index] / part[index]);

        let held = Plan { held_parts: spec.parts().count(), streamed: true, ..plan };
        let (model, loading) = timed(|| Model::load(spec, engine, held))?;
        let mut blocks = model
            .spec
            .parts()
            .flat_map(Part::tensors)
            .flat_map(|stored| stored.row_blocks(1).into_iter().map(move |rows| (stored, rows)));
        let ((), reading) = timed(|| blocks.try_for_each(|(stored, rows)| stored.read_rows(rows).map(drop)))?;

        let length = LENGTH.min(model.spec.position_limit().unwrap_or(LENGTH));
        let rates = || -> Result<Rates> {
            let [token, prediction] =
                scale(model.time(SEQUENCES, length)?).map(|all| all / (SEQUENCES * length) as f64);
            Ok(Rates { token, prediction })
        };
        let exact = rates()?;
        let in_bf16 = if model.engine.has_faster_bf16() { model.engine.in_bf16(rates)? } else { exact };
        let step = |sequences| anyhow::Ok(scale(model.time(sequences, 1)?).iter().sum::<f64>());
        let (alone, together) = (step(1)?, step(GENERATED)?);
        let per_weight = ATTENTION_SLOWNESS * exact.token / whole[0];
        let attention = attention
            .into_iter()
            .map(|(width, window)| (2.0 * width as f64 * per_weight, window.unwrap_or(usize::MAX)));
        Ok(Self {
            reading: reading * by_weight,
            loading: loading * by_weight,
            reloading: loading * by_weight * unheld / all_weights,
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

    pub fn step(&self, sequences: usize) -> f64 {
        self.step[0] + self.step[1] * sequences.saturating_sub(1) as f64
    }
}

impl Model {
    /// Seconds in the layers and in the head. The first run of a shape also compiles its kernels, on a GPU.
    fn time(&self, sequences: usize, length: usize) -> Result<[f64; 2]> {
        let mut pass = Pass::default();
        for slot in 0..sequences {
            let token = |at: usize| ((slot * length + at) % self.spec.vocabulary.min(HEAD_BLOCK_ROWS)) as u32;
            pass.wanted.extend(pass.batch.push(slot, &(0..length).map(token).collect::<Vec<_>>(), 0));
        }
        let once = || {
            let (hidden, in_layers) = timed(|| {
                let hidden = self.hidden(std::slice::from_ref(&pass), Some(&mut Cache::default()), &mut || ())?;
                to_host(hidden[0].clone());
                Ok(hidden)
            })?;
            let reduce = |_, _, logits| _ = to_host(self.engine.log_sum_exp(logits));
            anyhow::Ok([in_layers, timed(|| self.head(&hidden, reduce))?.1])
        };
        let (first, second) = (once()?, once()?);
        Ok([0, 1].map(|index| first[index].min(second[index])))
    }
}
