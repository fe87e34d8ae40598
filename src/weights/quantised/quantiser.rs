//! Quantising a matrix to four bits as it is read, as bitsandbytes does when a model is loaded.

use std::ops::Range;
use std::sync::{LazyLock, OnceLock};

use anyhow::Result;
use rayon::prelude::*;

use super::{Grid, Quantised, Source, bitsandbytes};
use crate::record::FourBitKind;
use crate::weights::{Dtype, Stored};

/// Values that share a scale, and scales that share one of their own.
const BLOCK: usize = 64;
const NESTED_BLOCK: usize = 256;

/// What the codes of scales stand for: seven decades, each cut into twice as many steps as the one below.
static NESTED_TABLE: LazyLock<Vec<f32>> = LazyLock::new(|| {
    let mut table = vec![0.0, 1.0];
    for decade in 0..7 {
        let steps = 1u16 << decade;
        let step = (1.0 - 0.1f32) / f32::from(steps);
        // As `torch.linspace` rounds them: from the nearer end.
        let edge = |index: u16| match index < steps.div_ceil(2) {
            true => step.mul_add(f32::from(index), 0.1),
            false => step.mul_add(-f32::from(steps - index), 1.0),
        };
        for index in 0..steps {
            let value = 10f64.powi(decade - 6) as f32 * ((edge(index) + edge(index + 1)) / 2.0);
            table.extend([value, -value]);
        }
    }
    table.sort_by(f32::total_cmp);
    table
});

static NESTED_BOUNDS: LazyLock<Vec<f32>> = LazyLock::new(|| midpoints(&NESTED_TABLE));

/// `weight` is a matrix of floats, and `loaded_as` the type that it was converted to first.
pub fn quantised_on_reading(weight: Stored, kind: FourBitKind, double: bool, loaded_as: Dtype) -> Stored {
    let (shape, values) = (weight.shape.clone(), weight.elements());
    let coding = bitsandbytes::coding(kind, &loaded_as);
    let quantiser = Quantiser { weight, kind, loaded_as: loaded_as.clone(), nested: double.then(OnceLock::new) };
    let source = Source::Quantiser(quantiser);
    Quantised { coding, grid: Grid::Blocks(BLOCK), values, source }.into_stored(loaded_as, &shape)
}

#[derive(Debug, PartialEq)]
pub(super) struct Quantiser {
    weight: Stored,
    kind: FourBitKind,
    loaded_as: Dtype,
    /// With double quantisation. It takes a read of the whole matrix, and is small enough to keep.
    nested: Option<OnceLock<Nested>>,
}

#[derive(Debug, PartialEq)]
struct Nested {
    /// The mean of all the scales.
    offset: f32,
    absmax: Vec<f32>,
}

impl Quantiser {
    /// The codes and scales of whole blocks.
    pub fn read(&self, values: Range<usize>) -> Result<(Vec<u8>, Vec<f32>)> {
        let table = bitsandbytes::table(self.kind);
        let mut order: [u8; 16] = std::array::from_fn(|code| code as u8);
        order.sort_by(|&a, &b| table[usize::from(a)].total_cmp(&table[usize::from(b)]));
        let bounds = midpoints(&order.map(|code| table[usize::from(code)]));

        let weights = self.weights(values.clone())?;
        let mut scales: Vec<_> = weights.chunks(BLOCK).map(absmax).collect();
        let mut codes = Vec::with_capacity(scales.len() * BLOCK / 2);
        for (block, &scale) in weights.chunks(BLOCK).zip(&scales) {
            let ranks = ranks(block, scale, &bounds);
            let code = |rank: u32| order[rank as usize & 15];
            codes.extend(ranks.as_chunks().0.iter().map(|&[first, second]| code(first) | code(second) << 4));
        }
        if let Some(nested) = self.nested()? {
            for (block, scale) in (values.start / BLOCK..).zip(&mut scales) {
                *scale = nested.quantised(*scale, block);
            }
        }
        Ok((codes, scales))
    }

    /// Does now what each of several reads at once would otherwise do for itself.
    pub fn prepare(&self) -> Result<()> {
        self.nested().map(drop)
    }

    fn nested(&self) -> Result<Option<&Nested>> {
        const VALUES_AT_ONCE: usize = 4096 * BLOCK;
        let Some(known) = &self.nested else { return Ok(None) };
        // No lock is held meanwhile: a thread that waits for parallel work may be given another read of this matrix.
        if known.get().is_none() {
            let count = self.weight.elements();
            let parts = (0..count.div_ceil(VALUES_AT_ONCE)).into_par_iter().map(|part| {
                let weights = self.weights(part * VALUES_AT_ONCE..count.min((part + 1) * VALUES_AT_ONCE))?;
                Ok(weights.chunks(BLOCK).map(absmax).collect::<Vec<_>>())
            });
            _ = known.set(Nested::of(parts.collect::<Result<Vec<_>>>()?.concat()));
        }
        Ok(known.get())
    }

    fn weights(&self, values: Range<usize>) -> Result<Vec<f32>> {
        let (dtype, columns) = (&self.weight.dtype, self.weight.shape[1]);
        let bytes = self.weight.read_rows(values.start / columns..values.end.div_ceil(columns))?;
        let weights = dtype.widen(&bytes[values.start % columns * dtype.width()..][..values.len() * dtype.width()]);
        if self.loaded_as == *dtype || self.loaded_as == Dtype::F32 {
            return Ok(weights);
        }
        Ok(self.loaded_as.widen(&self.loaded_as.narrow(&weights)))
    }
}

impl Nested {
    fn of(mut scales: Vec<f32>) -> Self {
        let offset = scales.iter().copied().map(f64::from).sum::<f64>() as f32 / scales.len() as f32;
        scales.iter_mut().for_each(|scale| *scale -= offset);
        Self { offset, absmax: scales.chunks(NESTED_BLOCK).map(absmax).collect() }
    }

    /// What the scale of this block becomes.
    fn quantised(&self, scale: f32, block: usize) -> f32 {
        const STEPS: f32 = u16::MAX as f32;
        let absmax = self.absmax[block / NESTED_BLOCK];
        let share = ((scale - self.offset) * reciprocal(absmax)).clamp(-1.0, 1.0);
        // bitsandbytes' CPU kernel rounds to 16 bits before it looks for the nearest code. Its GPU kernels do not.
        let share = -1.0 + 2.0 * ((share + 1.0) * 0.5 * STEPS + 0.5).floor() / STEPS;
        NESTED_TABLE[NESTED_BOUNDS.partition_point(|&bound| bound < share)] * absmax + self.offset
    }
}

/// Not a number if any is not.
fn absmax(values: &[f32]) -> f32 {
    let largest = values.iter().map(|value| value.to_bits().cast_signed() & i32::MAX).max();
    f32::from_bits(largest.unwrap_or(0).cast_unsigned())
}

fn reciprocal(absmax: f32) -> f32 {
    1.0 / absmax.max(1e-38)
}

fn midpoints(sorted: &[f32]) -> Vec<f32> {
    sorted.array_windows().map(|[below, above]| (below + above) / 2.0).collect()
}

/// How many of the bounds each value of a block is above, once it is scaled.
fn ranks(block: &[f32], scale: f32, bounds: &[f32]) -> [u32; BLOCK] {
    const AT_ONCE: usize = 16;
    let (mut shares, mut ranks, factor) = ([0.0; BLOCK], [0u32; BLOCK], reciprocal(scale));
    for (share, value) in shares.iter_mut().zip(block) {
        *share = value * factor;
    }
    // So few stay in registers through all of the bounds.
    for (ranks, shares) in ranks.as_chunks_mut::<AT_ONCE>().0.iter_mut().zip(shares.as_chunks::<AT_ONCE>().0) {
        for bound in bounds {
            for (rank, share) in ranks.iter_mut().zip(shares) {
                *rank = rank.wrapping_add(u32::from(share > bound));
            }
        }
    }
    ranks
}
