//! A quantised matrix, read row by row as codes and scales, for those who multiply by it without widening it all.

use std::ops::Range;

use anyhow::Result;

use super::{Alphabet, Coding, Grid, Quantised, Source, float8};
use crate::weights::Stored;

/// Reads are of about this many values.
const BLOCK_VALUES: usize = 256 << 10;

/// With fewer values to a scale, the scales would take more room than the codes.
const SHORTEST_RUN: usize = 8;

/// A matrix whose rows fall into equal runs of values that share a scale.
pub struct CodedRows<'a> {
    quantised: &'a Quantised,
    first: usize,
    /// How far apart its rows and its columns are, in the tensor that it is part of.
    strides: [usize; 2],
    pub rows: usize,
    pub columns: usize,
    /// A divisor of [`Self::LONGEST_RUN`], and at least eight. The last run of a row may be cut short.
    pub run: usize,
}

/// Some rows, each padded with zeros to whole runs.
pub struct Codes {
    /// Of two codes in a byte, the lower bits come first. No code stands for anything but a number.
    pub codes: Vec<u8>,
    /// One for each run.
    pub scales: Vec<f32>,
}

impl Stored {
    /// None unless it is a quantised matrix whose scales fall evenly on its rows.
    pub fn coded_rows(&self) -> Option<CodedRows<'_>> {
        let ([chunk], &[rows, columns]) = (&self.chunks[..], &self.shape[..]) else { return None };
        let quantised = chunk.quantised.as_deref().filter(|_| chunk.shape == self.shape)?;
        let first = chunk.byte_offset as usize / chunk.widened_from.as_ref().unwrap_or(&self.dtype).width();
        let strides = [chunk.strides[0], chunk.strides[1]];
        let shared = match quantised.grid {
            Grid::Blocks(size) if strides[1] == 1 => {
                [first, strides[0], columns].into_iter().fold(size, common_divisor)
            }
            Grid::Blocks(_) => return None,
            Grid::Tiles { matrix, tile } => {
                let axis = [matrix[1], 1].iter().position(|&stride| stride == strides[1])?;
                let starts_a_line = [first, strides[0] * (rows - 1) + first]
                    .iter()
                    .all(|&value| (value / strides[1]).is_multiple_of(matrix[axis]));
                if !starts_a_line || strides[0] != [1, matrix[1]][axis] || columns > matrix[axis] {
                    return None;
                }
                if tile[axis] >= columns { CodedRows::LONGEST_RUN } else { tile[axis] }
            }
        };
        let run = common_divisor(shared, CodedRows::LONGEST_RUN);
        (run >= SHORTEST_RUN).then_some(CodedRows { quantised, first, strides, rows, columns, run })
    }
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

impl CodedRows<'_> {
    pub const LONGEST_RUN: usize = 128;

    pub fn coding(&self) -> &Coding {
        &self.quantised.coding
    }

    pub fn runs_in_a_row(&self) -> usize {
        self.columns.div_ceil(self.run)
    }

    /// The rows in ranges that are cheap to read, also all at once. Each is a multiple of `unit` rows but the last.
    pub fn row_blocks(&self, unit: usize) -> Result<Vec<Range<usize>>> {
        if let Source::Quantiser(quantiser) = &self.quantised.source {
            quantiser.prepare()?;
        }
        let per_block = if self.strides[1] == 1 { BLOCK_VALUES / self.columns } else { self.rows };
        let step = per_block.max(1).next_multiple_of(unit);
        Ok((0..self.rows).step_by(step).map(|start| start..self.rows.min(start + step)).collect())
    }

    pub fn read(&self, rows: Range<usize>) -> Result<Codes> {
        let (alphabet, runs) = (self.coding().alphabet, self.runs_in_a_row());
        let value = |row: usize, column: usize| self.first + row * self.strides[0] + column * self.strides[1];
        let excerpt = self.quantised.excerpt(value(rows.start, 0)..value(rows.end - 1, self.columns - 1) + 1)?;
        let bytes = |values: usize| values * alphabet.bits() / 8;

        let mut codes = vec![0; rows.len() * bytes(runs * self.run)];
        let mut scales = Vec::with_capacity(rows.len() * runs);
        for (row, codes) in rows.zip(codes.chunks_exact_mut(bytes(runs * self.run))) {
            let codes = &mut codes[..bytes(self.columns)];
            let source = &excerpt.codes[bytes(value(row, 0) - excerpt.first_value)..];
            if self.strides[1] == 1 {
                codes.copy_from_slice(&source[..codes.len()]);
            } else {
                codes.iter_mut().zip(source.iter().step_by(self.strides[1])).for_each(|(code, saved)| *code = *saved);
            }
            for (run, codes) in codes.chunks_mut(bytes(self.run)).enumerate() {
                let place = self.quantised.grid.scale_of(value(row, run * self.run)) - excerpt.first_scale;
                // One lost weight spoils its whole output, and so may as well spoil its run.
                if alphabet == Alphabet::Float8 && codes.iter().fold(false, |any, &code| any | float8::is_nan(code)) {
                    codes.fill(0);
                    scales.push(f32::NAN);
                } else {
                    scales.push(excerpt.scales[place]);
                }
            }
        }
        Ok(Codes { codes, scales })
    }
}
