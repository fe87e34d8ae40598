//! Operations that treat each row alone, in one parallel pass.

use burn::tensor::Tensor;

use super::{Rows, map_rows, math, tensor};
use crate::family::spec::Norm;

/// Normalises each run of `span` columns.
pub fn norm(x: &Rows, span: usize, norm: &Norm, gain: Option<&[f32]>, bias: Option<&[f32]>) -> Tensor<2> {
    let values = map_rows(
        x.count,
        x.width,
        x.width,
        #[inline(always)]
        |index, out| {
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
                for (out, gain) in out.iter_mut().zip(gain.unwrap_or_default()) {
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

/// See `Engine::describe`.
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
