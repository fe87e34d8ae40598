//! Operations that treat each row alone, in one parallel pass.

use std::ops::Range;

use burn::tensor::Tensor;
use rayon::prelude::*;

use super::{MIN_TASK_VALUES, Rows, map_rows, math, tensor, widely};
use crate::family::spec::{Gating, Norm};
use crate::model::routing::Assignment;

/// Normalises each run of `span` columns.
pub fn norm(x: &Rows, span: usize, norm: &Norm, gain: Option<&[f32]>, bias: Option<&[f32]>) -> Tensor<2> {
    let values = map_rows(
        x.count,
        x.width,
        x.width,
        #[inline(always)]
        |index, out| {
            let mut gains = gain.unwrap_or_default().chunks_exact(span).cycle();
            for (out, row) in out.chunks_exact_mut(span).zip(x.row(index).chunks_exact(span)) {
                let mean = if norm.centred {
                    math::sum(
                        row,
                        #[inline(always)]
                        |value| value,
                    ) / span as f32
                } else {
                    0.0
                };
                let variance = math::sum(
                    row,
                    #[inline(always)]
                    |value| (value - mean) * (value - mean),
                ) / span as f32;
                let scale = 1.0 / (variance + norm.epsilon).sqrt();
                for (out, value) in out.iter_mut().zip(row) {
                    *out = (value - mean) * scale;
                }
                for (out, gain) in out.iter_mut().zip(gains.next().unwrap_or_default()) {
                    *out *= gain + norm.gain_offset;
                }
                for (out, bias) in out.iter_mut().zip(bias.unwrap_or_default()) {
                    *out += bias;
                }
            }
        },
    );
    tensor(values, x.count, x.width)
}

/// Turns the pairs `(i, i + pairs)` at the start of each head.
pub fn rotate(x: &Rows, head_width: usize, cosines: &Rows, sines: &Rows) -> Tensor<2> {
    let pairs = cosines.width;
    let values = map_rows(
        x.count,
        x.width,
        x.width,
        #[inline(always)]
        |index, out| {
            out.copy_from_slice(x.row(index));
            let (cosines, sines) = (cosines.row(index), sines.row(index));
            for head in out.chunks_exact_mut(head_width) {
                let (first, second) = head.split_at_mut(pairs);
                for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
        },
    );
    tensor(values, x.count, x.width)
}

pub fn select(x: &Rows, rows: &[usize]) -> Tensor<2> {
    let values = map_rows(rows.len(), x.width, x.width / 4, |index, out| out.copy_from_slice(x.row(rows[index])));
    tensor(values, rows.len(), x.width)
}

/// See `Backend::columns`.
pub fn columns(x: &Rows, groups: usize, within: Range<usize>) -> Tensor<2> {
    let width = groups * within.len();
    let values = map_rows(
        x.count,
        width,
        width,
        #[inline(always)]
        |index, out| {
            let row = x.row(index).chunks_exact(x.width / groups);
            // A call to copy one value costs many times the copy.
            if within.len() == 1 {
                out.iter_mut().zip(row).for_each(|(out, group)| *out = group[within.start]);
                return;
            }
            for (out, group) in out.chunks_exact_mut(within.len()).zip(row) {
                out.copy_from_slice(&group[within.clone()]);
            }
        },
    );
    tensor(values, x.count, width)
}

/// See `Backend::gated`.
pub fn gated(gates: &Rows, x: &Rows, gating: Gating) -> Tensor<2> {
    let run = x.width / gates.width;
    let values = map_rows(
        x.count,
        x.width,
        x.width,
        #[inline(always)]
        |index, out| {
            if run == 1 {
                out.copy_from_slice(gates.row(index));
            } else {
                out.chunks_exact_mut(run).zip(gates.row(index)).for_each(|(out, &gate)| out.fill(gate));
            }
            match gating {
                Gating::By(activation) => {
                    math::activate(out, activation);
                    for (out, value) in out.iter_mut().zip(x.row(index)) {
                        *out *= value;
                    }
                }
                // Unlike `min` and `max`, `clamp` keeps NaN.
                Gating::Clamped { limit, slope } => {
                    for (out, value) in out.iter_mut().zip(x.row(index)) {
                        let gate = out.clamp(f32::NEG_INFINITY, limit);
                        *out = gate * math::sigmoid(slope * gate) * (value.clamp(-limit, limit) + 1.0);
                    }
                }
            }
        },
    );
    tensor(values, x.count, x.width)
}

/// Adds each row of each output, times its weight, to its token's row of `sum`. There is at least one output.
pub fn add_weighted(sum: &mut [f32], outputs: &[(&Assignment, Rows)]) {
    let width = outputs[0].1.width;
    let task_rows = (4 * MIN_TASK_VALUES).div_ceil(width);
    sum.par_chunks_mut(task_rows * width).enumerate().for_each(|(task, block)| {
        let top = task * task_rows;
        widely(
            #[inline(always)]
            || {
                for (own, output) in outputs {
                    let [first, end] =
                        [top, top + task_rows].map(|row| own.tokens.partition_point(|&token| token < row));
                    for index in first..end {
                        let weight = own.weights[index];
                        for (sum, value) in block[(own.tokens[index] - top) * width..].iter_mut().zip(output.row(index))
                        {
                            *sum += weight * value;
                        }
                    }
                }
            },
        );
    });
}

pub fn soft_cap(x: &Rows, cap: f32) -> Tensor<2> {
    let values = map_rows(
        x.count,
        x.width,
        x.width,
        #[inline(always)]
        |index, out| {
            for (out, value) in out.iter_mut().zip(x.row(index)) {
                *out = cap * math::tanh(value / cap);
            }
        },
    );
    tensor(values, x.count, x.width)
}

/// The log of each row's summed exponentials, as one column.
pub fn log_sum_exp(x: &Rows) -> Tensor<2> {
    let values = map_rows(
        x.count,
        1,
        x.width,
        #[inline(always)]
        |index, out| {
            let row = x.row(index);
            let largest = math::max(row);
            out[0] = largest
                + math::sum(
                    row,
                    #[inline(always)]
                    |value| math::exp(value - largest),
                )
                .ln();
        },
    );
    tensor(values, x.count, 1)
}

/// See `Backend::describe`.
pub fn describe(x: &Rows) -> Tensor<2> {
    let values = map_rows(
        x.count,
        4,
        x.width,
        #[inline(always)]
        |index, out| {
            let row = x.row(index);
            let largest = math::max(row);
            let first = math::sum(
                row,
                #[inline(always)]
                |value| math::exp(value - largest) * (value - largest),
            );
            let second = math::sum(
                row,
                #[inline(always)]
                |value| math::exp(value - largest) * (value - largest) * (value - largest),
            );
            out.copy_from_slice(&[largest, math::position(row, largest) as f32, first, second]);
        },
    );
    tensor(values, x.count, 4)
}
