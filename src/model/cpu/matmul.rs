//! Multiplying by a weight matrix that is rearranged once, as it is read, and stays in its stored type or codes.
//! General libraries rearrange the weights on every call, which is most of the cost of a few-row multiply.

use std::cell::RefCell;
use std::ops::Range;

use anyhow::Result;
use burn::tensor::Tensor;
use half::slice::HalfFloatSliceExt;
use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::codes::{Layout, WORD_BYTES};
use super::kernel::{ROWS, Tile, WIDE_ROWS, most_rows, panel_width};
use super::{ARCH, Rows, Shared, math, pairs};
use crate::family::spec::Activation;
use crate::model::Precision;
use crate::weights::{CodedRows, Dtype, Stored};

/// Values of a panel that are used at once: they stay in the first-level cache.
const PANEL_BLOCK_VALUES: usize = 4096;
/// Rows and columns in one task: its input and output stay in the second-level cache.
const TASK_ROWS: usize = 144;
const TASK_COLUMNS: usize = 256;

/// With no more rows than this, the time goes on reading the weights, so they are read in order.
const FEW_ROWS: usize = 32;

const CACHE_LINE: usize = 64;

/// Weights as `[panel][input][column]`, the last panel padded with zeros.
pub struct Packed {
    pub dtype: Dtype,
    /// With it, the panels hold codes and scales, and `dtype` is what those stand for.
    codes: Option<Layout>,
    pub inputs: usize,
    pub outputs: usize,
    buffer: Vec<u8>,
    /// The part of `buffer` in use, which starts on a cache line.
    used: Range<usize>,
}

impl Packed {
    pub fn length(dtype: &Dtype, inputs: usize, outputs: usize) -> usize {
        outputs.next_multiple_of(panel_width()) * inputs * dtype.width()
    }

    fn zeroed(dtype: Dtype, codes: Option<Layout>, inputs: usize, outputs: usize) -> Self {
        let mut packed = Self { dtype, codes, inputs, outputs, buffer: Vec::new(), used: 0..0 };
        let length = outputs.div_ceil(panel_width()) * packed.panel_bytes();
        packed.buffer = vec![0; length + CACHE_LINE];
        let start = packed.buffer.as_ptr().align_offset(CACHE_LINE);
        Self { used: start..start + length, ..packed }
    }

    /// What the weights of one output take, as far as this input.
    #[inline(always)]
    fn bytes_before(&self, input: usize) -> usize {
        match &self.codes {
            Some(layout) => layout.bytes(input),
            None => input * self.dtype.width(),
        }
    }

    fn panel_bytes(&self) -> usize {
        panel_width() * self.bytes_before(self.inputs)
    }

    pub fn bytes_as_codes(matrix: &CodedRows) -> usize {
        matrix.rows * Layout::of(matrix).bytes(matrix.columns)
    }

    fn read_codes(dtype: Dtype, matrix: &CodedRows) -> Result<Self> {
        let (layout, inputs) = (Layout::of(matrix), matrix.columns);
        let mut packed = Self::zeroed(dtype, Some(layout.clone()), inputs, matrix.rows);
        let (columns, panel_bytes) = (panel_width(), packed.panel_bytes());
        let blocks = matrix.row_blocks(columns)?;
        let parts = packed.buffer[packed.used.clone()].par_chunks_mut(blocks[0].len().div_ceil(columns) * panel_bytes);
        parts.zip(blocks).try_for_each(|(panels, rows)| {
            let rows = layout.rows(&matrix.read(rows)?, inputs);
            for (panel, rows) in panels.chunks_mut(panel_bytes).zip(rows.chunks(panel_bytes)) {
                interleave::<WORD_BYTES>(rows, panel, layout.bytes(inputs) / WORD_BYTES, columns);
            }
            anyhow::Ok(())
        })?;
        Ok(packed)
    }

    /// `weight` is `[outputs, inputs]`, or the reverse if `transposed`.
    pub fn read(weight: &Stored, transposed: bool) -> Result<Self> {
        let outputs_first = if transposed { weight.transposed() } else { weight.clone() };
        if let Some(matrix) = outputs_first.coded_rows() {
            return Self::read_codes(weight.dtype.clone(), &matrix);
        }
        let (inputs, outputs) = (weight.shape[usize::from(!transposed)], weight.shape[usize::from(transposed)]);
        let mut packed = Self::zeroed(weight.dtype.clone(), None, inputs, outputs);
        let (columns, size, panel_bytes) = (panel_width(), weight.dtype.width(), packed.panel_bytes());
        let panels = &mut packed.buffer[packed.used.clone()];
        if transposed {
            for rows in weight.row_blocks(1) {
                let values = weight.read_rows(rows.clone())?;
                for (index, panel) in panels.chunks_mut(panel_bytes).enumerate() {
                    let part = index * columns * size..outputs.min((index + 1) * columns) * size;
                    let lines = panel.chunks_mut(columns * size).skip(rows.start);
                    for (line, row) in lines.zip(values.chunks(outputs * size)) {
                        line[..part.len()].copy_from_slice(&row[part.clone()]);
                    }
                }
            }
        } else {
            let blocks = weight.row_blocks(columns);
            panels.par_chunks_mut(blocks[0].len().div_ceil(columns) * panel_bytes).zip(blocks).try_for_each(
                |(panels, rows)| {
                    for (panel, rows) in panels.chunks_mut(panel_bytes).zip(weight.read_rows(rows)?.chunks(panel_bytes))
                    {
                        let interleave = if size == 4 { interleave::<4> } else { interleave::<2> };
                        interleave(rows, panel, inputs, columns);
                    }
                    anyhow::Ok(())
                },
            )?;
        }
        Ok(packed)
    }

    /// From `[outputs, inputs]` floats that are in memory.
    pub fn of(dtype: &Dtype, values: &[u8], inputs: usize) -> Self {
        let mut packed = Self::zeroed(dtype.clone(), None, inputs, values.len() / dtype.width() / inputs);
        let (panel_bytes, interleave) =
            (packed.panel_bytes(), if dtype.width() == 4 { interleave::<4> } else { interleave::<2> });
        for (panel, rows) in packed.buffer[packed.used.clone()].chunks_mut(panel_bytes).zip(values.chunks(panel_bytes))
        {
            interleave(rows, panel, inputs, panel_width());
        }
        packed
    }

    /// The weights of one output: a token's embedding, when the head is tied to the table.
    pub fn row(&self, output: usize) -> Vec<f32> {
        let (columns, size) = (panel_width(), if self.codes.is_some() { WORD_BYTES } else { self.dtype.width() });
        let panel = &self.buffer[self.used.start + output / columns * self.panel_bytes()..][..self.panel_bytes()];
        let mut bytes = Vec::with_capacity(self.bytes_before(self.inputs));
        for line in panel.chunks(columns * size) {
            bytes.extend_from_slice(&line[output % columns * size..][..size]);
        }
        match &self.codes {
            Some(layout) => layout.widen_row(&bytes, self.inputs),
            None => self.dtype.widen(&bytes),
        }
    }

    /// `activation(x · Wᵀ + bias)`. In bf16, both factors are rounded to that first.
    pub fn multiply(
        &self,
        x: &Rows,
        bias: Option<&[f32]>,
        activation: Option<Activation>,
        precision: Precision,
    ) -> Tensor<2> {
        if matches!(precision, Precision::Bf16(_)) {
            self.multiply_as::<true>(x, bias, activation)
        } else {
            self.multiply_as::<false>(x, bias, activation)
        }
    }

    fn multiply_as<const PAIRS: bool>(
        &self,
        x: &Rows,
        bias: Option<&[f32]>,
        activation: Option<Activation>,
    ) -> Tensor<2> {
        assert_eq!(x.width, self.inputs);
        // Twenty rows run faster as four tiles of five than as three of six and one of two.
        let most = most_rows(panel_width());
        let height = x.count.div_ceil(x.count.div_ceil(most));
        let tiles =
            if most == ROWS { tile_rows::<ROWS, PAIRS>(x, height) } else { tile_rows::<WIDE_ROWS, PAIRS>(x, height) };
        let row_tasks = x.count.div_ceil(TASK_ROWS);
        let task_rows = x.count.div_ceil(row_tasks).next_multiple_of(height);
        let column_tasks = (4 * rayon::current_num_threads()).div_ceil(row_tasks);
        let task_columns = self.outputs.div_ceil(column_tasks).min(TASK_COLUMNS).next_multiple_of(panel_width());
        let column_tasks = self.outputs.div_ceil(task_columns);

        let out = Shared::new(x.count, self.outputs);
        (0..x.count.div_ceil(task_rows) * column_tasks).into_par_iter().with_max_len(1).for_each(|task| {
            let (top, left) = (task / column_tasks * task_rows, task % column_tasks * task_columns);
            let (rows, columns) = (top..x.count.min(top + task_rows), left..self.outputs.min(left + task_columns));
            SCRATCH.with_borrow_mut(|scratch| {
                ARCH.dispatch(Task::<PAIRS> {
                    weights: self,
                    tiles: &tiles,
                    height,
                    rows,
                    columns,
                    bias,
                    activation,
                    out: &out,
                    scratch,
                });
            });
        });
        // SAFETY: the tasks cover every row and column.
        unsafe { out.filled() }
    }
}

/// Turns up to `columns` rows of `SIZE`-byte values into one panel.
fn interleave<const SIZE: usize>(rows: &[u8], panel: &mut [u8], inputs: usize, columns: usize) {
    const BLOCK: usize = 64;
    let (rows, panel) = (rows.as_chunks::<SIZE>().0, panel.as_chunks_mut::<SIZE>().0);
    for (index, block) in panel.chunks_mut(BLOCK * columns).enumerate() {
        for (column, row) in rows.chunks_exact(inputs).enumerate() {
            for (line, value) in block.chunks_exact_mut(columns).zip(&row[index * BLOCK..]) {
                line[column] = *value;
            }
        }
    }
}

/// The input as `[tile][input][row]`, so that the kernel reads it in order.
fn tile_rows<const MOST: usize, const PAIRS: bool>(x: &Rows, height: usize) -> Vec<f32> {
    const BLOCK: usize = 256;
    let width = x.width.div_ceil(1 + usize::from(PAIRS)) * MOST;
    super::map_rows(
        x.count.div_ceil(height),
        width,
        width / 4,
        #[inline(always)]
        |tile, values| {
            let whole: [&[f32]; MOST] = std::array::from_fn(|row| x.row((tile * height + row).min(x.count - 1)));
            let mut paired = [[0.0; BLOCK]; MOST];
            for (block, lines) in values.as_chunks_mut::<MOST>().0.chunks_mut(BLOCK).enumerate() {
                if PAIRS {
                    for (row, paired) in whole.iter().zip(&mut paired) {
                        pairs::of_neighbours(&row[2 * block * BLOCK..], paired);
                    }
                }
                let rows: [&[f32]; MOST] = std::array::from_fn(|row| {
                    &(if PAIRS { &paired[row] } else { &whole[row][block * BLOCK..] })[..lines.len()]
                });
                for (input, line) in lines.iter_mut().enumerate() {
                    *line = std::array::from_fn(|row| rows[row][input]);
                }
            }
        },
    )
}

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

struct Task<'a, const PAIRS: bool> {
    weights: &'a Packed,
    tiles: &'a [f32],
    height: usize,
    rows: Range<usize>,
    columns: Range<usize>,
    bias: Option<&'a [f32]>,
    activation: Option<Activation>,
    out: &'a Shared,
    scratch: &'a mut Vec<f32>,
}

impl<const PAIRS: bool> WithSimd for Task<'_, PAIRS> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (weights, rows, columns) = (self.weights, self.rows, self.columns);
        let width = 2 * S::F32_LANES;
        let panels = columns.start / width..columns.end.div_ceil(width);
        // The odd number of cache lines keeps a tile's rows from competing for one cache set.
        let stride = (panels.len() * width).next_multiple_of(32) + 16;
        self.scratch.resize(self.scratch.len().max(CACHE_LINE + 3 * PANEL_BLOCK_VALUES + rows.len() * stride), 0.0);
        let aligned = self.scratch.as_ptr().align_offset(CACHE_LINE);
        let (converted, sums) = self.scratch[aligned..].split_at_mut(3 * PANEL_BLOCK_VALUES);

        let in_value = 1 + usize::from(PAIRS);
        let (block_depth, all) = (in_value * PANEL_BLOCK_VALUES / width, &weights.buffer[weights.used.clone()]);
        let output_bytes = weights.bytes_before(weights.inputs);
        let block = |panel: usize, start: usize| {
            let end = weights.inputs.min(start + block_depth);
            let line = |input: usize| (panel * output_bytes + weights.bytes_before(input)) * width;
            all.get(line(start)..line(end)).unwrap_or(&all[..0])
        };
        let tile_count = rows.len().div_ceil(self.height);
        let depths = weights.inputs.div_ceil(block_depth);
        let place = |turn: usize| match turn {
            _ if rows.len() <= FEW_ROWS || turn == depths * panels.len() => {
                (panels.start + turn / depths, turn % depths * block_depth)
            }
            _ => (panels.start + turn % panels.len(), turn / panels.len() * block_depth),
        };
        for turn in 0..depths * panels.len() {
            let ((panel, start), (next_panel, next_start)) = (place(turn), place(turn + 1));
            let (stored, next) = (block(panel, start), block(next_panel, next_start));
            let depth = block_depth.min(weights.inputs - start);
            let values = if PAIRS {
                weights.pair(simd, stored, depth, converted)
            } else {
                weights.widen(simd, stored, converted)
            };
            let (share, first_tile) = (next.len() / tile_count, rows.start / self.height);
            for tile in 0..tile_count {
                let (top, line) =
                    (tile * self.height, (first_tile + tile) * weights.inputs.div_ceil(in_value) + start / in_value);
                Tile {
                    rows: self.height.min(rows.len() - top),
                    depth: depth.div_ceil(in_value),
                    left: &self.tiles[line * most_rows(width)..],
                    left_row_stride: 1,
                    left_depth_stride: most_rows(width),
                    panel: values,
                    panel_stride: width,
                    out: &mut sums[top * stride + (panel - panels.start) * width..],
                    out_stride: stride,
                    accumulate: start > 0,
                    upcoming: &next[tile * share..][..share],
                }
                .run_as::<S, PAIRS>(simd);
            }
        }

        for (row, sums) in rows.clone().zip(sums.chunks_mut(stride)) {
            let sums = &mut sums[..columns.len()];
            if let Some(bias) = self.bias {
                for (sum, bias) in sums.iter_mut().zip(&bias[columns.clone()]) {
                    *sum += bias;
                }
            }
            if let Some(activation) = self.activation {
                math::activate(sums, activation);
            }
            // SAFETY: no other task has these rows and columns.
            unsafe { self.out.write(row, columns.start, sums.iter().copied()) };
        }
    }
}

impl Packed {
    /// The weights of a block of a panel. There may be more than were stored: codes are padded.
    #[inline(always)]
    fn widen<'a, S: Simd>(&self, simd: S, bytes: &'a [u8], scratch: &'a mut [f32]) -> &'a [f32] {
        match (&self.codes, &self.dtype) {
            (Some(layout), _) => layout.widen::<S, 2>(simd, bytes, scratch),
            (None, Dtype::F32) => return bytemuck::cast_slice(bytes),
            (None, Dtype::F16) => {
                bytemuck::cast_slice::<_, half::f16>(bytes).convert_to_f32_slice(&mut scratch[..bytes.len() / 2]);
            }
            (None, _) => {
                for (wide, &bits) in scratch.iter_mut().zip(bytemuck::cast_slice::<_, u16>(bytes)) {
                    *wide = f32::from_bits(u32::from(bits) << 16);
                }
            }
        }
        scratch
    }

    /// The same as pairs, for a block of so many inputs.
    #[inline(always)]
    fn pair<'a, S: Simd>(&self, simd: S, bytes: &[u8], depth: usize, scratch: &'a mut [f32]) -> &'a [f32] {
        let (width, (out, widened)) = (2 * S::F32_LANES, scratch.split_at_mut(PANEL_BLOCK_VALUES));
        if self.codes.is_none() && self.dtype == Dtype::Bf16 {
            pairs::of_lines(
                bytemuck::cast_slice(bytes),
                width,
                out,
                #[inline(always)]
                |a: u16, b| f32::from_bits(u32::from(a) | u32::from(b) << 16),
            );
            return out;
        }
        let weights = &self.widen(simd, bytes, widened)[..depth * width];
        if self.dtype == Dtype::Bf16 {
            pairs::of_lines(weights, width, out, pairs::of_exact);
        } else {
            pairs::of_lines(weights, width, out, pairs::of);
        }
        out
    }
}
