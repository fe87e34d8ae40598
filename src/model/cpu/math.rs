//! Scalar functions without branches or calls, so that loops over them compile to vector code.

use crate::family::spec::Activation;

/// Independent running totals in a reduction; floating-point sums are not reordered for us.
const LANES: usize = 32;

/// Within 2 units in the last place. Tiny results are zero, since arithmetic on subnormals is slow. NaN stays NaN.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding 1.5 · 2²³ rounds to an integer and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = (std::f64::consts::LN_2 - 355.0 / 512.0) as f32;
    let bounded = if x > 88.0 { 88.0 } else { x };
    let shifted = bounded.mul_add(std::f32::consts::LOG2_E, ROUNDER);
    let twos = shifted - ROUNDER;
    let r = twos.mul_add(-LN_2_LOW, twos.mul_add(-LN_2_HIGH, bounded));
    let mut series = 1.0f32 / 720.0;
    for factor in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(r, factor);
    }
    let value = series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { value }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(if x < -60.0 { 60.0 } else { -x }))
}

#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    // Near zero the difference below would cancel most of its digits.
    let square = x * x;
    let series = x * (1.0 - square * (1.0 / 3.0 - square * (2.0 / 15.0 - square * (17.0 / 315.0))));
    if square < 0.04 { series } else { 2.0 * sigmoid(2.0 * x) - 1.0 }
}

/// The normal distribution function, from formula 7.1.26 of Abramowitz and Stegun (error under 1e-7).
#[inline(always)]
fn normal_cdf(x: f32) -> f32 {
    let z = x.abs() * std::f32::consts::FRAC_1_SQRT_2;
    let t = 1.0 / (1.0 + 0.327_591_1 * z);
    let tail = 0.5
        * t
        * (0.254_829_6 + t * (-0.284_496_72 + t * (1.421_413_8 + t * (-1.453_152_1 + t * 1.061_405_4))))
        * exp(-z * z);
    if x < 0.0 { tail } else { 1.0 - tail }
}

#[inline(always)]
pub fn apply(values: &mut [f32], function: impl Fn(f32) -> f32) {
    for value in values {
        *value = function(*value);
    }
}

#[inline(always)]
#[expect(clippy::redundant_closure, reason = "a function passed by name is not inlined into the wide code")]
pub fn activate(values: &mut [f32], activation: Activation) {
    // ½(1 + tanh u) is sigmoid(2u), and 2·√(2/π) is this.
    const GELU_SLOPE: f32 = 1.595_769;
    match activation {
        Activation::Gelu => apply(
            values,
            #[inline(always)]
            |x| x * normal_cdf(x),
        ),
        Activation::GeluTanh => apply(
            values,
            #[inline(always)]
            |x| x * sigmoid(GELU_SLOPE * (x + 0.044_715 * x * x * x)),
        ),
        Activation::QuickGelu => apply(
            values,
            #[inline(always)]
            |x| x * sigmoid(1.702 * x),
        ),
        Activation::Silu => apply(
            values,
            #[inline(always)]
            |x| x * sigmoid(x),
        ),
        Activation::Sigmoid => apply(
            values,
            #[inline(always)]
            |x| sigmoid(x),
        ),
        Activation::Relu => apply(
            values,
            #[inline(always)]
            |x| if x < 0.0 { 0.0 } else { x },
        ),
        Activation::ReluSquared => apply(
            values,
            #[inline(always)]
            |x| if x < 0.0 { 0.0 } else { x * x },
        ),
    }
}

#[inline(always)]
fn reduce(values: &[f32], start: f32, term: impl Fn(f32) -> f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    let (blocks, rest) = values.as_chunks::<LANES>();
    let mut lanes = [start; LANES];
    for block in blocks {
        for lane in 0..LANES {
            lanes[lane] = join(lanes[lane], term(block[lane]));
        }
    }
    let half: [f32; 16] = std::array::from_fn(|lane| join(lanes[lane], lanes[lane + 16]));
    let quarter: [f32; 4] =
        std::array::from_fn(|lane| join(join(half[lane], half[lane + 4]), join(half[lane + 8], half[lane + 12])));
    let mut total = join(join(quarter[0], quarter[1]), join(quarter[2], quarter[3]));
    for &value in rest {
        total = join(total, term(value));
    }
    total
}

#[inline(always)]
pub fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    reduce(
        values,
        0.0,
        term,
        #[inline(always)]
        |a, b| a + b,
    )
}

/// Passes over NaN, which the sum that follows it then meets.
#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    reduce(
        values,
        f32::NEG_INFINITY,
        #[inline(always)]
        |x| x,
        #[inline(always)]
        |a, b| if b > a { b } else { a },
    )
}

/// Where `wanted` first stands, or 0.
#[inline(always)]
pub fn position(values: &[f32], wanted: f32) -> usize {
    let mut first = u32::MAX;
    for (&value, index) in values.iter().zip(0..values.len() as u32) {
        first = first.min(if value == wanted { index } else { u32::MAX });
    }
    if first == u32::MAX { 0 } else { first as usize }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_and_tanh_match_the_standard_library() {
        for x in (-5900..8700).map(|step| step as f32 / 100.0) {
            assert!((exp(x) / x.exp() - 1.0).abs() < 4e-7, "exp({x})");
            assert!((tanh(x) - x.tanh()).abs() < 3e-7, "tanh({x})");
        }
        assert!(exp(f32::NAN).is_nan() && tanh(f32::NAN).is_nan());
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
    }
}
