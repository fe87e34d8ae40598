//! How long a model will take, from timing one of its layers on this device.

use std::time::Instant;

use anyhow::Result;

use super::ops::{Engine, to_host};
use super::params::Params;
use crate::family::Spec;
use crate::family::spec::{DenseId, FeedForward, Layer, Part};

/// Rows timed to stand for a full pass.
const TIMED_ROWS: usize = 256;

/// What will be run: the length of each window, and the steps of generation with their batch.
pub struct Workload {
    pub windows: Vec<usize>,
    pub prompts: usize,
    pub steps: usize,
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

pub fn seconds(spec: &Spec, engine: &Engine, work: &Workload, streamed: bool) -> Result<f64> {
    let (part, start) = (&spec.layers[0].part, Instant::now());
    let params = Params::load(engine, part)?;
    let loading = start.elapsed().as_secs_f64() / weights(part);
    let time = |rows: usize| {
        let start = Instant::now();
        for (index, dense) in part.denses.iter().enumerate() {
            let inputs = dense.weight.shape[usize::from(!dense.transposed)];
            to_host(params.dense(DenseId(index), engine.matrix(vec![1.0; rows * inputs], inputs)));
        }
        start.elapsed().as_secs_f64() / weights(part)
    };
    // The first run of a shape also compiles its kernels, on a GPU.
    let pace = |rows: usize| time(rows).min(time(rows));

    let per_token =
        spec.layers.iter().map(active_weights).sum::<f64>() + spec.output.head.iter().map(weights).sum::<f64>();
    let attention = |length: usize| {
        spec.layers
            .iter()
            .map(|layer| {
                (layer.attention.heads.query_width() * length.min(layer.attention.window.unwrap_or(length))) as f64
            })
            .sum::<f64>()
    };
    let scored: f64 = work.windows.iter().map(|&length| length as f64 * (per_token + attention(length))).sum();
    let steps = if work.prompts == 0 { 0.0 } else { work.steps as f64 };
    let reads = if streamed { 1.0 + steps } else { 1.0 };
    Ok(loading * spec.parameters() as f64 * reads
        + pace(TIMED_ROWS) / TIMED_ROWS as f64 * scored
        + pace(work.prompts.max(1)) * per_token * steps)
}
