//! The innermost multiply: a few rows times a panel two vectors wide, held in registers throughout.

use pulp::{Simd, WithSimd};

use super::ARCH;

/// With two vectors a row, six rows fill the sixteen registers of AVX2.
pub const MAX_ROWS: usize = 6;

/// Columns in a panel on this CPU.
pub fn panel_width() -> usize {
    struct Width;
    impl WithSimd for Width {
        type Output = usize;
        fn with_simd<S: Simd>(self, _: S) -> usize {
            2 * S::F32_LANES
        }
    }
    ARCH.dispatch(Width)
}

/// `out[row][column] (+)= Σ left[row][k] · panel[k][column]`. Strides count values.
pub struct Tile<'a> {
    pub rows: usize,
    pub depth: usize,
    pub left: &'a [f32],
    pub left_row_stride: usize,
    pub left_depth_stride: usize,
    pub panel: &'a [f32],
    pub panel_stride: usize,
    pub out: &'a mut [f32],
    pub out_stride: usize,
    pub accumulate: bool,
    /// Memory that will be needed next, fetched a little at a time while this tile computes.
    pub upcoming: &'a [u8],
}

impl Tile<'_> {
    #[inline(always)]
    pub fn run<S: Simd>(self, simd: S) {
        match self.rows {
            1 => self.run_rows::<S, 1>(simd),
            2 => self.run_rows::<S, 2>(simd),
            3 => self.run_rows::<S, 3>(simd),
            4 => self.run_rows::<S, 4>(simd),
            5 => self.run_rows::<S, 5>(simd),
            MAX_ROWS => self.run_rows::<S, MAX_ROWS>(simd),
            rows => unreachable!("a tile of {rows} rows"),
        }
    }

    #[inline(always)]
    fn run_rows<S: Simd, const ROWS: usize>(self, simd: S) {
        const UNROLL: usize = 4;
        let (lanes, last) = (S::F32_LANES, self.depth - 1);
        assert!((ROWS - 1) * self.left_row_stride + last * self.left_depth_stride < self.left.len());
        assert!(last * self.panel_stride + 2 * lanes <= self.panel.len());
        assert!((ROWS - 1) * self.out_stride + 2 * lanes <= self.out.len());

        let mut sums = [[simd.splat_f32s(0.0); 2]; ROWS];
        let (mut left, mut panel) = (self.left.as_ptr(), self.panel.as_ptr());
        macro_rules! step {
            () => {
                // SAFETY: this runs `depth` times, so the assertions above bound every read.
                unsafe {
                    let columns = panel.cast::<[S::f32s; 2]>().read_unaligned();
                    for row in 0..ROWS {
                        let value = simd.splat_f32s(*left.add(row * self.left_row_stride));
                        sums[row][0] = simd.mul_add_e_f32s(value, columns[0], sums[row][0]);
                        sums[row][1] = simd.mul_add_e_f32s(value, columns[1], sums[row][1]);
                    }
                }
                (left, panel) = (left.wrapping_add(self.left_depth_stride), panel.wrapping_add(self.panel_stride));
            };
        }
        let rounds = self.depth / UNROLL;
        let (mut upcoming, advance) =
            (self.upcoming.as_ptr(), (self.upcoming.len() as u32 / rounds.max(1) as u32) as usize);
        for _ in 0..rounds {
            prefetch(upcoming);
            upcoming = upcoming.wrapping_add(advance);
            step!();
            step!();
            step!();
            step!();
        }
        for _ in 0..self.depth % UNROLL {
            step!();
        }

        for (row, mut sum) in sums.into_iter().enumerate() {
            // SAFETY: bounded by the third assertion.
            unsafe {
                let out = self.out.as_mut_ptr().add(row * self.out_stride).cast::<[S::f32s; 2]>();
                if self.accumulate {
                    let before = out.read_unaligned();
                    sum = [simd.add_f32s(sum[0], before[0]), simd.add_f32s(sum[1], before[1])];
                }
                out.write_unaligned(sum);
            }
        }
    }
}

#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
fn prefetch(address: *const u8) {
    // SAFETY: a prefetch reads nothing and cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}
