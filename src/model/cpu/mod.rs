//! Faster stand-ins for burn's CPU operations. Each works on the primitives of burn's `Flex` backend, uses the
//! widest vectors that the CPU has, and is tested against the plain operation.

pub mod attention;
mod codes;
pub mod convolve;
mod kernel;
mod math;
pub mod matmul;
pub mod pairs;
pub mod rowwise;
pub mod scan;

use std::mem::MaybeUninit;
use std::sync::LazyLock;

use burn::backend::Flex;
use burn::backend::tensor::FloatTensor;
use burn::tensor::{Device, Tensor, TensorData};
use pulp::{Arch, Simd, WithSimd};
use rayon::prelude::*;

static ARCH: LazyLock<Arch> = LazyLock::new(Arch::new);

/// Less than this many values are not worth waking another thread for.
const MIN_TASK_VALUES: usize = 16 << 10;

/// A CPU matrix whose rows are each contiguous, though there may be gaps between them.
pub struct Rows {
    tensor: FloatTensor<Flex>,
    pub count: usize,
    pub width: usize,
}

impl Rows {
    pub fn of(tensor: Tensor<2>) -> Self {
        let [count, width] = tensor.dims();
        let tensor = tensor.try_into_primitive::<Flex>().expect("the tensor is on the CPU");
        let usable = tensor.layout().strides()[1] == 1 && tensor.layout().has_positive_strides();
        Self { tensor: if usable { tensor } else { tensor.to_contiguous() }, count, width }
    }

    #[inline(always)]
    pub fn row(&self, index: usize) -> &[f32] {
        let layout = self.tensor.layout();
        &self.tensor.storage()[layout.start_offset() + index * layout.strides()[0] as usize..][..self.width]
    }
}

fn tensor(values: Vec<f32>, rows: usize, width: usize) -> Tensor<2> {
    Tensor::from_data(TensorData::new(values, [rows, width]), &Device::flex())
}

/// Runs an `#[inline(always)]` closure compiled for the widest vectors. pulp's own dispatch of a closure goes through
/// a call that is not always inlined, and the work is then compiled for none.
fn widely<T>(work: impl FnMut() -> T) -> T {
    struct Work<F>(F);
    impl<T, F: FnMut() -> T> WithSimd for Work<F> {
        type Output = T;

        #[inline(always)]
        fn with_simd<S: Simd>(mut self, _: S) -> T {
            (self.0)()
        }
    }
    ARCH.dispatch(Work(work))
}

/// Makes a matrix row by row, in parallel. `fill` must be `#[inline(always)]` to be compiled for wide vectors.
fn map_rows(rows: usize, width: usize, cost: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
    let mut values = vec![0.0; rows * width];
    let per_task = MIN_TASK_VALUES.div_ceil(cost.max(1));
    values.par_chunks_mut(per_task * width).enumerate().for_each(|(task, block)| {
        widely(
            #[inline(always)]
            || {
                for (offset, row) in block.chunks_exact_mut(width).enumerate() {
                    fill(task * per_task + offset, row);
                }
            },
        );
    });
    values
}

/// Where the largest value first stands, that value, and whether all are finite.
pub fn largest(values: &[f32]) -> (usize, f32, bool) {
    widely(
        #[inline(always)]
        || {
            let largest = math::max(values);
            (
                math::position(values, largest),
                largest,
                math::sum(
                    values,
                    #[inline(always)]
                    |value| value * 0.0,
                ) == 0.0,
            )
        },
    )
}

/// An output that several threads fill at once, each in places of its own. It is not zeroed first.
struct Shared {
    values: Vec<f32>,
    start: *mut f32,
    shape: [usize; 2],
}

// SAFETY: `start` points into `values`, and `write` leaves it to callers to keep their places apart.
unsafe impl Sync for Shared {}

impl Shared {
    fn new(rows: usize, width: usize) -> Self {
        let mut values = Vec::with_capacity(rows * width);
        Self { start: values.as_mut_ptr(), values, shape: [rows, width] }
    }

    /// # Safety
    /// No other thread may be writing these places.
    #[inline(always)]
    unsafe fn write(&self, row: usize, column: usize, values: impl ExactSizeIterator<Item = f32>) {
        let [rows, width] = self.shape;
        assert!(row < rows && column + values.len() <= width);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        let places: &mut [MaybeUninit<f32>] =
            unsafe { std::slice::from_raw_parts_mut(self.start.add(row * width + column).cast(), values.len()) };
        for (place, value) in places.iter_mut().zip(values) {
            place.write(value);
        }
    }

    /// # Safety
    /// Every place must have been written.
    unsafe fn filled(mut self) -> Tensor<2> {
        let [rows, width] = self.shape;
        // SAFETY: by the caller's promise.
        unsafe { self.values.set_len(rows * width) };
        tensor(self.values, rows, width)
    }
}
