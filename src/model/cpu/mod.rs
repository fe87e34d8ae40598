//! Faster stand-ins for burn's CPU operations. Each works on the primitives of burn's `Flex` backend, uses the
//! widest vectors that the CPU has, and is tested against the plain operation.

pub mod attention;
mod kernel;
mod math;
pub mod matmul;
pub mod rowwise;

use std::sync::LazyLock;

use burn::backend::Flex;
use burn::backend::tensor::FloatTensor;
use burn::tensor::{Device, Tensor, TensorData};
use pulp::Arch;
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

/// Makes a matrix row by row, in parallel. `fill` must be `#[inline(always)]` to be compiled for wide vectors.
fn map_rows(rows: usize, width: usize, cost: usize, fill: impl Fn(usize, &mut [f32]) + Sync) -> Vec<f32> {
    let mut values = vec![0.0; rows * width];
    let per_task = MIN_TASK_VALUES.div_ceil(cost.max(1));
    values.par_chunks_mut(per_task * width).enumerate().for_each(|(task, block)| {
        ARCH.dispatch(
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

/// An output that several threads fill at once, each in places of its own.
struct Shared<'a> {
    start: *mut f32,
    length: usize,
    values: std::marker::PhantomData<&'a mut [f32]>,
}

// SAFETY: it is a `&mut [f32]`, and `part` leaves it to callers to keep their places apart.
unsafe impl Sync for Shared<'_> {}

impl<'a> Shared<'a> {
    fn new(values: &'a mut [f32]) -> Self {
        Self { start: values.as_mut_ptr(), length: values.len(), values: std::marker::PhantomData }
    }

    /// # Safety
    /// No other slice of these places may be alive.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    unsafe fn part(&self, start: usize, length: usize) -> &mut [f32] {
        assert!(start + length <= self.length);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), length) }
    }
}
