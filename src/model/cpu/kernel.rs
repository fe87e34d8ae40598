//! The innermost multiply: a few rows times a panel two vectors wide, held in registers throughout.

use pulp::{Simd, WithSimd};

use super::{ARCH, pairs};

/// With two vectors a row, six rows fill the sixteen registers of AVX2, and twelve the thirty-two of AVX-512.
pub const ROWS: usize = 6;
pub const WIDE_ROWS: usize = 12;

/// The most rows in a tile, for a panel of this width.
pub const fn most_rows(panel_width: usize) -> usize {
    if panel_width == 32 { WIDE_ROWS } else { ROWS }
}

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
        self.run_as::<S, false>(simd);
    }

    /// With `PAIRS`, each value is two bf16 numbers of the depth. That takes a [`pairs::Pairs`].
    #[inline(always)]
    pub fn run_as<S: Simd, const PAIRS: bool>(self, simd: S) {
        macro_rules! for_heights {
            ($($rows:literal)+) => {
                match self.rows {
                    $($rows if const { $rows <= most_rows(2 * S::F32_LANES) } => self.run_rows::<S, $rows, PAIRS>(simd),)+
                    rows => unreachable!("a tile of {rows} rows"),
                }
            };
        }
        for_heights!(1 2 3 4 5 6 7 8 9 10 11 12);
    }

    #[inline(always)]
    fn run_rows<S: Simd, const HEIGHT: usize, const PAIRS: bool>(self, simd: S) {
        const UNROLL: usize = 4;
        let (lanes, last) = (S::F32_LANES, self.depth - 1);
        assert!((HEIGHT - 1) * self.left_row_stride + last * self.left_depth_stride < self.left.len());
        assert!(last * self.panel_stride + 2 * lanes <= self.panel.len());
        assert!((HEIGHT - 1) * self.out_stride + 2 * lanes <= self.out.len());

        let mut sums = [[simd.splat_f32s(0.0); 2]; HEIGHT];
        let (mut left, mut panel) = (self.left.as_ptr(), self.panel.as_ptr());
        macro_rules! step {
            () => {
                // SAFETY: this runs `depth` times, so the assertions above bound every read.
                unsafe {
                    let columns = panel.cast::<[S::f32s; 2]>().read_unaligned();
                    for row in 0..HEIGHT {
                        let value = simd.splat_f32s(*left.add(row * self.left_row_stride));
                        sums[row][0] = multiply_add::<S, PAIRS>(simd, value, columns[0], sums[row][0]);
                        sums[row][1] = multiply_add::<S, PAIRS>(simd, value, columns[1], sums[row][1]);
                    }
                }
                (left, panel) = (left.wrapping_add(self.left_depth_stride), panel.wrapping_add(self.panel_stride));
            };
        }
        // Wider vectors get through a panel in fewer steps, so they must fetch more often.
        let (rounds, fetches) = (self.depth / UNROLL, if lanes == 16 { UNROLL } else { 1 });
        let (mut upcoming, advance) =
            (self.upcoming.as_ptr(), (self.upcoming.len() as u32 / (fetches * rounds).max(1) as u32) as usize);
        for _ in 0..rounds {
            for _ in 0..fetches {
                prefetch(upcoming);
                upcoming = upcoming.wrapping_add(advance);
            }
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
fn multiply_add<S: Simd, const PAIRS: bool>(simd: S, a: S::f32s, b: S::f32s, sum: S::f32s) -> S::f32s {
    if PAIRS { pairs::multiply_add(a, b, sum) } else { simd.mul_add_e_f32s(a, b, sum) }
}

#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch reads nothing and cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast());
    }
}
