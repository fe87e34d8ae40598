//! The operations that recurrent mixers are made of, each as plain burn operations and as a call to its CPU kernel.

pub mod chunks;
pub mod convolve;
pub mod history;
pub mod scan;
#[cfg(test)]
mod tests;

use burn::tensor::{Tensor, activation};

use super::params::Weights;
use crate::family::spec::{Activation, Decay, GatedNorm, Gating};

/// Terms of the series for a logarithm; the next is under 1e-8 of the sum.
const LOG_TERMS: u8 = 7;

/// Each head's step, and the logarithm of its decay.
pub fn steps(weights: Weights, decay: &Decay, inputs: Tensor<2>) -> [Tensor<2>; 2] {
    let mut steps = softplus(inputs + weights.vector(decay.step_bias));
    // Unlike burn's `clamp`, this keeps NaN on every device.
    if let Some([least, greatest]) = decay.step_limits {
        steps = steps.clone().mask_fill(steps.lower_elem(least), least);
        steps = steps.clone().mask_fill(steps.greater_elem(greatest), greatest);
    }
    [steps.clone(), -(steps * weights.vector(decay.log_speed).exp())]
}

/// Steps are often near 0.001, where a GPU's `ln(1 + t)` has few digits. It is `2 · atanh(t / (2 + t))`, as a series.
fn softplus(x: Tensor<2>) -> Tensor<2> {
    let small = (-x.clone().abs()).exp();
    let ratio = small.clone() / (small + 2.0);
    let (square, mut series) = (ratio.clone().square(), ratio.zeros_like());
    for term in (0..LOG_TERMS).rev() {
        series = series * square.clone() + 2.0 / f32::from(2 * term + 1);
    }
    activation::relu(x) + ratio * series
}

/// `x` times the SiLU of `gates`, with the norm before or after.
pub fn gated(weights: Weights, norm: Option<&GatedNorm>, gates: Tensor<2>, x: Tensor<2>) -> Tensor<2> {
    let gate = |x| weights.backend().gated(gates, x, Gating::By(Activation::Silu));
    let Some(GatedNorm { norm, span, before_gate }) = norm else { return gate(x) };
    let normalise = |x| weights.norm_spans(norm, x, *span);
    if *before_gate { gate(normalise(x)) } else { normalise(gate(x)) }
}
