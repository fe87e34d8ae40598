//! A low-rank update, loaded. It is applied beside the weight, since merging would round that or double its size.

use anyhow::Result;
use burn::tensor::Tensor;
use rayon::prelude::*;

use super::backend::{Backend, Precision, to_host};
use super::matrix::Matrix;
use crate::family::spec::{Adapter, Factor, Part, Spec};
use crate::weights::Stored;

pub struct Update {
    down: Matrix,
    up: Matrix,
    bias: Option<Tensor<2>>,
    scale: f32,
}

fn load(backend: &Backend, factor: &Factor) -> Result<Matrix> {
    Ok(Matrix::of(backend, factor.dtype(), &factor.read()?, factor.shape()[1]))
}

impl Update {
    pub fn load(backend: &Backend, adapter: &Adapter) -> Result<Self> {
        let bias = match &adapter.bias {
            Some(bias) => Some(backend.matrix(bias.read_f32()?, bias.elements())),
            None => None,
        };
        Ok(Self { down: load(backend, &adapter.down)?, up: load(backend, &adapter.up)?, bias, scale: adapter.scale })
    }

    /// What it takes once loaded.
    pub fn bytes(adapter: &Adapter, on_cpu: bool) -> usize {
        [&adapter.down, &adapter.up].map(|factor| Matrix::bytes_of(factor.dtype(), factor.shape(), on_cpu)).iter().sum()
    }

    pub fn apply(&self, x: Tensor<2>, precision: Precision) -> Tensor<2> {
        let reduced = self.down.multiply(x, None, None, precision);
        let bias = self.bias.clone().map(|bias| bias * self.scale);
        self.up.multiply(reduced * self.scale, bias, None, precision)
    }
}

/// What an adapter takes even when the model is streamed: the updates to tables, which are copied twice as they load,
/// and the two tensors that a layer's experts share.
pub fn lasting_bytes(spec: &Spec) -> usize {
    let on_tables: usize = spec.tables.iter().filter_map(|table| table.adapter.as_ref()).map(Adapter::elements).sum();
    let shared = spec.parts().flat_map(Part::adapters).map(Adapter::shared_bytes).max();
    3 * size_of::<f32>() * on_tables + 2 * shared.unwrap_or(0)
}

/// DoRA's multiplier for each output, if the adapter has magnitudes. `weight` is `[outputs, inputs]`, or the reverse if
/// `transposed`, and `multiply` multiplies by it the rows that it is given.
///
/// With `w` an output's weights and `b` its row of B, `|w + s·bA|² = |w|² + s·b·(2·Aw + s·AAᵀb)`. So the updated weight is
/// never formed, and the work is about that of a pass over as many tokens as the rank.
pub fn gains(
    backend: &Backend,
    adapter: &Adapter,
    weight: &Stored,
    transposed: bool,
    multiply: impl FnOnce(Tensor<2>) -> Result<Tensor<2>>,
) -> Result<Option<Vec<f32>>> {
    let Some(magnitudes) = &adapter.magnitudes else { return Ok(None) };
    if let Some(known) = magnitudes.gains.get() {
        return Ok(Some(known.clone()));
    }
    let ([rank, inputs], scale) = (adapter.down.shape(), adapter.scale);
    let a = backend.matrix(adapter.down.read_f32()?, inputs);
    let gram = load(backend, &adapter.down)?.multiply(a.clone(), None, None, Precision::F32);
    let own = load(backend, &adapter.up)?.multiply(gram, None, None, Precision::F32);
    let terms = to_host(multiply(a)? * 2.0 + own * scale);

    let (b, squares) = (adapter.up.read_f32()?, squared_lengths(weight, transposed)?);
    let mut gains = magnitudes.lengths.read_f32()?;
    for (output, gain) in gains.iter_mut().enumerate() {
        let terms = terms[output..].iter().step_by(squares.len());
        let added: f32 = b[output * rank..][..rank].iter().zip(terms).map(|(b, term)| b * term).sum();
        *gain /= (squares[output] + scale * added).sqrt();
    }
    Ok(Some(magnitudes.gains.get_or_init(|| gains).clone()))
}

/// Of each row, or of each column if `transposed`.
fn squared_lengths(weight: &Stored, transposed: bool) -> Result<Vec<f32>> {
    let width = weight.shape[1];
    if !transposed {
        let of_block = |rows| Ok(weight.narrow(rows).read_f32()?.chunks(width).map(sum_of_squares).collect());
        return Ok(weight.row_blocks(1).into_par_iter().map(of_block).collect::<Result<Vec<Vec<_>>>>()?.concat());
    }
    // In order, so that the sums do not depend on the threads.
    let mut sums = vec![0.0; width];
    for rows in weight.row_blocks(1) {
        for row in weight.narrow(rows).read_f32()?.chunks(width) {
            sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value * value));
        }
    }
    Ok(sums.into_iter().map(|sum| sum as f32).collect())
}

/// Separate running sums can be kept in vector registers.
fn sum_of_squares(values: &[f32]) -> f32 {
    const LANES: usize = 16;
    let (runs, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for run in runs {
        sums.iter_mut().zip(run).for_each(|(sum, value)| *sum += value * value);
    }
    sums.iter().sum::<f32>() + rest.iter().map(|value| value * value).sum::<f32>()
}

/// The update to a table. Like the table, it stays on the host.
pub struct TableUpdate {
    /// `[rows, rank]`, with the scale in it.
    codes: Vec<f32>,
    rank: usize,
    up: Matrix,
    gains: Option<Vec<f32>>,
}

impl TableUpdate {
    /// Rows of the table that DoRA multiplies at once.
    const BLOCK_ROWS: usize = 1024;

    pub fn load(adapter: &Adapter, table: &Stored) -> Result<Self> {
        let (host, [rank, rows]) = (&Backend::Cpu, adapter.down.shape());
        let multiply = |a: Tensor<2>| {
            let mut sum = host.matrix(vec![0.0; rank * table.shape[1]], table.shape[1]);
            for start in (0..rows).step_by(Self::BLOCK_ROWS) {
                let end = rows.min(start + Self::BLOCK_ROWS);
                let block = Matrix::load(host, &table.narrow(start..end), true)?;
                sum = sum + block.multiply(a.clone().narrow(1, start, end - start), None, None, Precision::F32);
            }
            Ok(sum)
        };
        let gains = gains(host, adapter, table, true, multiply)?;
        let mut codes = adapter.down.clone().transposed().read_f32()?;
        codes.iter_mut().for_each(|code| *code *= adapter.scale);
        Ok(Self { codes, rank, up: load(host, &adapter.up)?, gains })
    }

    /// `values` are the table's rows for `ids`.
    pub fn apply(&self, ids: &[u32], values: Vec<f32>) -> Vec<f32> {
        let (host, width) = (Backend::Cpu, values.len() / ids.len());
        let codes = ids.iter().flat_map(|&id| &self.codes[id as usize * self.rank..][..self.rank]);
        let codes = host.matrix(codes.copied().collect(), self.rank);
        let mut rows = host.matrix(values, width) + self.up.multiply(codes, None, None, Precision::F32);
        if let Some(gains) = &self.gains {
            rows = rows * host.matrix(gains.clone(), width);
        }
        to_host(rows)
    }
}
