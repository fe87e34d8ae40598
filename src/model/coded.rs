//! A quantised matrix on a GPU: it stays as codes and scales, and a block of it is widened for each multiply.

use anyhow::Result;
use burn::tensor::{Int, Tensor};

use super::backend::{Backend, side_by_side};
use crate::weights::{CodedRows, Dtype};

/// Weights that are widened at once.
const BLOCK_VALUES: usize = 8 << 20;

/// Each of those is an index, a value, a product and a rounded product in turn.
const WORKING_BYTES_A_VALUE: usize = 16;

pub struct Coded {
    blocks: Vec<Block>,
    inputs: usize,
    /// What each code stands for.
    meanings: Tensor<1>,
    /// Where each code is in a word, as one row.
    shifts: Tensor<2, Int>,
    rounded_to: Dtype,
}

/// Some of the outputs.
struct Block {
    outputs: usize,
    /// One column.
    words: Tensor<2, Int>,
    /// One column, with a row for each run of codes.
    scales: Tensor<2>,
}

impl Coded {
    pub fn load(backend: &Backend, matrix: &CodedRows) -> Result<Self> {
        let (alphabet, mut blocks) = (matrix.coding().alphabet, Vec::new());
        let reads = matrix.row_blocks(1)?;
        for reads in reads.chunks((BLOCK_VALUES / (reads[0].len() * matrix.columns)).max(1)) {
            let (mut words, mut scales) = (Vec::new(), Vec::new());
            for rows in reads {
                let read = matrix.read(rows.clone())?;
                words.extend(read.codes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word) as usize));
                scales.extend(read.scales);
            }
            let outputs = reads.iter().map(|rows| rows.len()).sum();
            let words = backend.indices(words).unsqueeze_dim(1);
            blocks.push(Block { outputs, words, scales: backend.matrix(scales, 1) });
        }
        let meanings = (0..=u8::MAX).take(1 << alphabet.bits()).map(|code| alphabet.value(code)).collect();
        Ok(Self {
            blocks,
            inputs: matrix.columns,
            meanings: backend.matrix(meanings, 1).squeeze_dim(1),
            shifts: backend.indices((0..32).step_by(alphabet.bits())).unsqueeze_dim(0),
            rounded_to: matrix.coding().rounded_to.clone(),
        })
    }

    pub fn bytes(matrix: &CodedRows) -> usize {
        matrix.rows * matrix.runs_in_a_row() * (4 + matrix.run * matrix.coding().alphabet.bits() / 8)
    }

    /// What a multiply takes besides.
    pub fn working_bytes(matrix: &CodedRows) -> usize {
        WORKING_BYTES_A_VALUE * BLOCK_VALUES.min(matrix.rows * matrix.columns)
    }

    pub fn multiply(&self, x: Tensor<2>) -> Tensor<2> {
        side_by_side(self.blocks.iter().map(|block| x.clone().matmul(self.widen(block))).collect())
    }

    /// As `[inputs, outputs]`.
    fn widen(&self, block: &Block) -> Tensor<2> {
        let ([words, _], [_, in_a_word], [runs, _]) = (block.words.dims(), self.shifts.dims(), block.scales.dims());
        let (shape, count) = ([words, in_a_word], words * in_a_word);
        let shifted = block.words.clone().expand(shape).bitwise_right_shift(self.shifts.clone().expand(shape));
        let codes = shifted.bitwise_and_scalar(self.meanings.dims()[0] as i32 - 1).reshape([count]);
        let weights = self.meanings.clone().select(0, codes).reshape([runs, count / runs]) * block.scales.clone();
        let weights = match self.rounded_to {
            Dtype::Bf16 => without_last_bits(weights, 16),
            Dtype::F16 => without_last_bits(weights, 13),
            _ => weights,
        };
        weights.reshape([block.outputs, count / block.outputs]).narrow(1, 0, self.inputs).transpose()
    }
}

/// Rounds by Veltkamp's splitting. The clamps change no value: they keep a shader's compiler from cancelling the
/// terms or fusing the products, which would undo the rounding.
fn without_last_bits(x: Tensor<2>, bits: u32) -> Tensor<2> {
    let settled = |x: Tensor<2>| x.clamp_min(-1e38);
    let x = settled(x);
    let large = settled(x.clone() * ((1 << bits) + 1) as f32);
    large.clone() - settled(large - x)
}
