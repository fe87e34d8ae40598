//! Multiplying bf16 numbers two at a time, into f32 sums. A pair takes the place of one f32.

/// Proof that this CPU has the instruction.
#[derive(Clone, Copy)]
pub struct Pairs(());

impl Pairs {
    pub fn where_faster() -> Option<Self> {
        are_faster().then_some(Self(()))
    }
}

/// Whether this CPU multiplies pairs at twice the rate of f32. Intel's have the instruction, but run it no faster.
fn are_faster() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bf16")
        && super::kernel::panel_width() == 32
        && std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Auth";
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Each is rounded to the nearest bf16, and ties to the even one.
#[inline(always)]
pub fn of(first: f32, second: f32) -> f32 {
    #[inline(always)]
    fn rounded(value: f32) -> u32 {
        let bits = value.to_bits();
        if value.is_nan() { f32::NAN.to_bits() } else { bits + 0x7fff + (bits >> 16 & 1) }
    }
    f32::from_bits(rounded(first) >> 16 | rounded(second) & 0xffff_0000)
}

/// For two that are bf16 numbers already.
#[inline(always)]
pub fn of_exact(first: f32, second: f32) -> f32 {
    f32::from_bits(first.to_bits() >> 16 | second.to_bits() & 0xffff_0000)
}

/// As many as `out` has room for. A last value without a partner is paired with zero.
#[inline(always)]
pub fn of_neighbours(values: &[f32], out: &mut [f32]) {
    let (twos, last) = values.as_chunks();
    for (out, &[a, b]) in out.iter_mut().zip(twos) {
        *out = of(a, b);
    }
    if let (Some(out), [last]) = (out.get_mut(twos.len()), last) {
        *out = of(*last, 0.0);
    }
}

/// Lines of `width` values, joined two by two. A last line without a partner is paired with zeros.
#[inline(always)]
pub fn of_lines<T: Copy + Default>(lines: &[T], width: usize, out: &mut [f32], pair: impl Fn(T, T) -> f32) {
    for (two, out) in lines.chunks(2 * width).zip(out.chunks_exact_mut(width)) {
        let (first, second) = two.split_at(width);
        if second.is_empty() {
            out.iter_mut().zip(first).for_each(|(out, &a)| *out = pair(a, T::default()));
        }
        for ((out, &a), &b) in out.iter_mut().zip(first).zip(second) {
            *out = pair(a, b);
        }
    }
}

#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn multiply_add<V: bytemuck::Pod>(a: V, b: V, sum: V) -> V {
    #[cfg(target_arch = "x86_64")]
    if size_of::<V>() == 64 {
        use std::arch::x86_64::__m512;

        // The intrinsic could not be inlined into code that is compiled for plain AVX-512.
        #[inline]
        #[target_feature(enable = "avx512f")]
        fn dot(a: __m512, b: __m512, mut sum: __m512) -> __m512 {
            // SAFETY: it touches only these registers. Pairs are used only by one who holds a `Pairs`.
            unsafe {
                std::arch::asm!("vdpbf16ps {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags));
            }
            sum
        }
        // SAFETY: the types are plain data of one size, and vectors of that size mean AVX-512.
        return unsafe {
            use std::mem::transmute_copy;
            transmute_copy(&dot(transmute_copy(&a), transmute_copy(&b), transmute_copy(&sum)))
        };
    }
    unreachable!("this CPU has no pairs")
}
