//! From hidden states to predictions, one block of the vocabulary at a time.

use anyhow::Result;
use burn::tensor::Tensor;

use super::backend::to_host;
use super::{Cache, Model, Pass, Precision};
use crate::family::HEAD_BLOCK_ROWS;

/// Keeps a certain prediction's deviation from being zero.
const LEAST_VARIANCE: f64 = 1e-12;

/// What the model made of one token. All but the loss is worked out only on request.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Prediction {
    pub nats: f32,
    /// Whether greedy decoding would have chosen it.
    pub likeliest: bool,
    /// Its log-probability, in standard deviations from that of a token drawn from the model.
    pub standard_score: Option<f32>,
}

/// For one pass, a column or more for each block of the head.
#[derive(Clone, Default)]
struct Columns {
    log_sums: Vec<Tensor<2>>,
    /// Each target's logit, which is right only in the target's own block.
    picked: Vec<Tensor<2>>,
    described: Vec<Tensor<2>>,
}

impl Model {
    /// For each pass, one for each of its targets. `tick` is called as the work goes on.
    pub fn predict(
        &self,
        passes: &[Pass],
        in_detail: bool,
        precision: Precision,
        tick: &mut dyn FnMut(),
    ) -> Result<Vec<Vec<Prediction>>> {
        let (backend, hidden) = (&self.backend, self.hidden(passes, None, precision, tick)?);
        let mut all = vec![Columns::default(); passes.len()];
        self.head(&hidden, precision, |pass, first, logits| {
            let ([rows, width], columns) = (logits.dims(), &mut all[pass]);
            let place = |&(row, id): &(usize, u32)| row * width + (id as usize).saturating_sub(first).min(width - 1);
            let places = backend.indices(passes[pass].targets.iter().map(place));
            columns.picked.push(logits.clone().reshape([rows * width]).gather(0, places).unsqueeze_dim(1));
            columns.described.extend(in_detail.then(|| backend.describe(logits.clone())));
            columns.log_sums.push(backend.log_sum_exp(logits));
        })?;

        let blocks = self.spec.output.head.len();
        let each = all.into_iter().zip(passes).map(|(columns, pass)| {
            let log_sums = Tensor::cat(columns.log_sums, 1);
            let (totals, log_sums) = (to_host(backend.log_sum_exp(log_sums.clone())), to_host(log_sums));
            let picked = to_host(Tensor::cat(columns.picked, 1));
            let described = in_detail.then(|| to_host(Tensor::cat(columns.described, 1)));
            let predict = |(&(row, id), picked): (&(usize, u32), &[f32])| {
                let nats = totals[row] - picked[id as usize / HEAD_BLOCK_ROWS];
                let Some(described) = &described else { return Prediction { nats, ..Prediction::default() } };
                let own = row * blocks..(row + 1) * blocks;
                let described = &described.as_chunks().0[own.clone()];
                let standard_score = Some(standard_score(described, &log_sums[own], totals[row], nats));
                Prediction { nats, likeliest: likeliest(described) == id as usize, standard_score }
            };
            pass.targets.iter().zip(picked.chunks(blocks)).map(predict).collect()
        });
        Ok(each.collect())
    }

    /// For each wanted row, the logits of the whole vocabulary.
    pub fn logits(&self, pass: Pass, cache: &mut Cache) -> Result<Vec<Vec<f32>>> {
        let mut rows: Vec<_> = pass.wanted.iter().map(|_| Vec::with_capacity(self.spec.vocabulary)).collect();
        let mut blocks = Vec::new();
        let hidden = self.hidden(&[pass], Some(cache), Precision::F32, &mut || ())?;
        self.head(&hidden, Precision::F32, |_, _, logits| blocks.push(logits))?;
        for block in blocks {
            let [_, width] = block.dims();
            rows.iter_mut().zip(to_host(block).chunks(width)).for_each(|(row, part)| row.extend_from_slice(part));
        }
        Ok(rows)
    }

    /// Gives `take` the logits of each pass for each block of the vocabulary, with the block's first id.
    pub(super) fn head(
        &self,
        hidden: &[Tensor<2>],
        precision: Precision,
        mut take: impl FnMut(usize, usize, Tensor<2>),
    ) -> Result<()> {
        for (block, part) in self.spec.output.head.iter().enumerate() {
            let params = self.params(2 + self.spec.layers.len() + block, part)?;
            for (pass, x) in hidden.iter().enumerate() {
                let mut logits = params.at(precision).logits(x.clone());
                if let Some(cap) = self.spec.output.soft_cap {
                    logits = self.backend.soft_cap(logits, cap);
                }
                take(pass, block * HEAD_BLOCK_ROWS, logits);
            }
        }
        Ok(())
    }
}

/// The id with the largest logit, the first of equals, from what `Backend::describe` says of each block.
fn likeliest(blocks: &[[f32; 4]]) -> usize {
    let best = (0..blocks.len()).fold(0, |best, block| if blocks[block][0] > blocks[best][0] { block } else { best });
    best * HEAD_BLOCK_ROWS + blocks[best][1] as usize
}

/// `log_sums` are those of the blocks, and `log_sum` that of the whole row.
fn standard_score(blocks: &[[f32; 4]], log_sums: &[f32], log_sum: f32, nats: f32) -> f32 {
    let (mut mean, mut square) = (0.0, 0.0);
    for (block, &own_log_sum) in blocks.iter().zip(log_sums) {
        let [largest, _, first, second] = block.map(f64::from);
        // Each log-probability is its distance below the block's largest logit, plus this.
        let offset = largest - f64::from(log_sum);
        let (scale, mass) = (offset.exp(), f64::from(own_log_sum - log_sum).exp());
        mean += scale * first + mass * offset;
        square += scale * (second + 2.0 * offset * first) + mass * offset * offset;
    }
    ((-f64::from(nats) - mean) / (square - mean * mean).max(LEAST_VARIANCE).sqrt()) as f32
}
