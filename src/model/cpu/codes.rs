//! Quantised weights within a panel, and widening a block of them.
//!
//! Each output's weights are a row of 32-bit words, in spans: one word of scale, then the codes that it scales.
//! A panel interleaves such rows as it would rows of f32, so one vector holds the same word of neighbouring outputs.

use bytemuck::cast;
use pulp::Simd;

use crate::weights::{Alphabet, CodedRows, Codes, Coding, Dtype};

pub const WORD_BYTES: usize = 4;

/// Scales that are powers of two take a byte each.
const POWERS_IN_A_WORD: usize = 4;

#[derive(Clone)]
pub struct Layout {
    coding: Coding,
    /// Inputs that share a scale.
    run: usize,
    /// Runs in a span.
    runs: usize,
}

impl Layout {
    pub fn of(rows: &CodedRows) -> Self {
        let runs = if rows.coding().scales_are_powers { POWERS_IN_A_WORD } else { 1 };
        Self { coding: rows.coding().clone(), run: rows.run, runs: runs.min(CodedRows::LONGEST_RUN / rows.run) }
    }

    fn run_words(&self) -> usize {
        self.run * self.coding.alphabet.bits() / 8 / WORD_BYTES
    }

    fn span_words(&self) -> usize {
        1 + self.runs * self.run_words()
    }

    /// What so many inputs of one output take.
    pub fn bytes(&self, inputs: usize) -> usize {
        inputs.div_ceil(self.runs * self.run) * self.span_words() * WORD_BYTES
    }

    /// Rows of so many inputs each.
    pub fn rows(&self, Codes { codes, scales }: &Codes, inputs: usize) -> Vec<u8> {
        let (runs, run_bytes) = (inputs.div_ceil(self.run), self.run_words() * WORD_BYTES);
        let mut rows = vec![0; scales.len() / runs * self.bytes(inputs)];
        let sources = codes.chunks(runs * run_bytes).zip(scales.chunks(runs));
        for (row, (codes, scales)) in rows.chunks_mut(self.bytes(inputs)).zip(sources) {
            let sources = codes.chunks(self.runs * run_bytes).zip(scales.chunks(self.runs));
            for (span, (codes, scales)) in row.chunks_mut(self.span_words() * WORD_BYTES).zip(sources) {
                if self.coding.scales_are_powers {
                    span.iter_mut().zip(scales).for_each(|(byte, scale)| *byte = (scale.to_bits() >> 23) as u8);
                } else {
                    span[..WORD_BYTES].copy_from_slice(&scales[0].to_le_bytes());
                }
                span[WORD_BYTES..][..codes.len()].copy_from_slice(codes);
            }
        }
        rows
    }

    /// The weights in one of those rows.
    pub fn widen_row(&self, row: &[u8], inputs: usize) -> Vec<f32> {
        let words: Vec<u32> = bytemuck::pod_collect_to_vec(row);
        let mut weights = vec![0.0; inputs.next_multiple_of(self.runs * self.run)];
        self.widen::<_, 1>(pulp::Scalar::new(), bytemuck::cast_slice(&words), &mut weights);
        weights.truncate(inputs);
        weights
    }

    /// Turns whole spans into lines of weights, one for each input. A line is `N` vectors wide.
    #[inline(always)]
    pub fn widen<S: Simd, const N: usize>(&self, simd: S, spans: &[u8], out: &mut [f32]) {
        let (words, out) = (bytemuck::cast_slice(spans).as_chunks().0, bytemuck::cast_slice_mut(out).as_chunks_mut().0);
        let table = match self.coding.alphabet {
            Alphabet::Table(table) => table,
            Alphabet::Float8 => {
                return self.each_weight::<S, N, 4>(
                    simd,
                    words,
                    out,
                    #[inline(always)]
                    |codes, scale| simd.mul_f32s(float8(simd, codes), scale),
                );
            }
        };
        macro_rules! rounded_by {
            ($round:expr) => {
                self.each_weight::<S, N, 8>(
                    simd,
                    words,
                    out,
                    #[inline(always)]
                    |codes, scale| $round(simd, simd.mul_f32s(look_up::<S>(table, codes), scale)),
                )
            };
        }
        match self.coding.rounded_to {
            Dtype::Bf16 => rounded_by!(nearest_bf16),
            Dtype::F16 => rounded_by!(nearest_f16),
            _ => rounded_by!(unrounded),
        }
    }

    /// `weight` is given a code in the lowest bits of each lane. A word has `CODES` of them.
    #[inline(always)]
    fn each_weight<S: Simd, const N: usize, const CODES: usize>(
        &self,
        simd: S,
        words: &[[S::u32s; N]],
        out: &mut [[S::f32s; N]],
        weight: impl Fn(S::u32s, S::f32s) -> S::f32s,
    ) {
        let mut out = out.as_chunks_mut::<CODES>().0.iter_mut();
        for span in words.chunks_exact(self.span_words()) {
            for (run, words) in span[1..].chunks_exact(self.run_words()).enumerate() {
                let mut scales = span[0];
                if self.coding.scales_are_powers {
                    for scale in &mut scales {
                        *scale = masked(simd, left(simd, right(simd, *scale, 8 * run), 23), EXPONENT);
                    }
                }
                for (word, lines) in words.iter().zip(&mut out) {
                    for (place, line) in lines.iter_mut().enumerate() {
                        for vector in 0..N {
                            line[vector] = weight(right(simd, word[vector], place * 32 / CODES), cast(scales[vector]));
                        }
                    }
                }
            }
        }
    }
}

const EXPONENT: u32 = 0x7f80_0000;

#[inline(always)]
fn left<S: Simd>(simd: S, bits: S::u32s, places: usize) -> S::u32s {
    simd.wrapping_dyn_shl_u32s(bits, simd.splat_u32s(places as u32))
}

#[inline(always)]
fn right<S: Simd>(simd: S, bits: S::u32s, places: usize) -> S::u32s {
    simd.wrapping_dyn_shr_u32s(bits, simd.splat_u32s(places as u32))
}

#[inline(always)]
fn masked<S: Simd>(simd: S, bits: S::u32s, mask: u32) -> S::u32s {
    simd.and_u32s(bits, simd.splat_u32s(mask))
}

/// Its bits, put in the places of an f32's, lack only the difference between the two exponents' biases.
#[inline(always)]
fn float8<S: Simd>(simd: S, codes: S::u32s) -> S::f32s {
    let (sign, size) = (masked(simd, left(simd, codes, 24), 1 << 31), masked(simd, left(simd, codes, 20), 0x7f << 20));
    simd.mul_f32s(cast(simd.or_u32s(sign, size)), simd.splat_f32s(2f32.powi(127 - 7)))
}

#[inline(always)]
fn unrounded<S: Simd>(_: S, x: S::f32s) -> S::f32s {
    x
}

/// Veltkamp's splitting, which leaves eight bits and takes ties to the even one.
#[inline(always)]
fn nearest_bf16<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let large = simd.mul_f32s(x, simd.splat_f32s(65537.0));
    simd.sub_f32s(large, simd.sub_f32s(large, x))
}

/// Adding a number whose last place is the f16's rounds away the rest, also where f16 is subnormal.
#[inline(always)]
fn nearest_f16<S: Simd>(simd: S, x: S::f32s) -> S::f32s {
    let power = simd.max_f32s(cast(masked(simd, cast(x), EXPONENT)), simd.splat_f32s(2f32.powi(-14)));
    let large = simd.mul_f32s(power, simd.splat_f32s(1.5 * 8192.0));
    simd.sub_f32s(simd.add_f32s(x, large), large)
}

/// The entry that the lowest four bits of each lane choose.
#[inline(always)]
fn look_up<S: Simd>(table: &[f32; 16], mut codes: S::u32s) -> S::f32s {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::*;
        if S::F32_LANES == 16 {
            // SAFETY: vectors of that size mean AVX-512.
            return cast(unsafe { _mm512_permutexvar_ps(cast(codes), cast(*table)) });
        }
        if S::F32_LANES == 8 {
            let (codes, [low, high]): (__m256i, [__m256; 2]) = (cast(codes), cast(*table));
            // SAFETY: vectors of that size mean AVX2.
            return cast(unsafe {
                let (low, high) = (_mm256_permutevar8x32_ps(low, codes), _mm256_permutevar8x32_ps(high, codes));
                _mm256_blendv_ps(low, high, cast(_mm256_slli_epi32::<28>(codes)))
            });
        }
    }
    for lane in bytemuck::cast_slice_mut::<_, u32>(std::slice::from_mut(&mut codes)) {
        *lane = table[*lane as usize & 15].to_bits();
    }
    cast(codes)
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    /// The other tests take the widest vectors, which may be AVX-512's.
    #[test]
    fn avx2_widens_to_the_same_weights() {
        let simd = pulp::x86::V3::try_new().expect("this CPU has no AVX2");
        for stored in crate::model::matrix::tests::quantised_matrices() {
            let Some(matrix) = stored.coded_rows() else { continue };
            let (layout, inputs) = (Layout::of(&matrix), matrix.columns);
            let row: Vec<u32> = bytemuck::pod_collect_to_vec(&layout.rows(&matrix.read(0..1).unwrap(), inputs));
            let words: Vec<_> = row.iter().map(|&word| simd.splat_u32s(word)).collect();
            let mut lines = vec![simd.splat_f32s(0.0); inputs.next_multiple_of(CodedRows::LONGEST_RUN)];
            layout.widen::<_, 1>(simd, bytemuck::cast_slice(&words), bytemuck::cast_slice_mut(&mut lines));
            let weights: Vec<_> = lines[..inputs].iter().map(|&line| cast::<_, [f32; 8]>(line)[7]).collect();
            assert_eq!(weights, stored.narrow(0..1).read_f32().unwrap());
        }
    }
}
