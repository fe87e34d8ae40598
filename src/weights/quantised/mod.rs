//! Quantised tensors. A format's codes and scales are folded into one [`Stored`] of the shape that they stand for,
//! which reads as the format's own library would dequantise it.

mod bitsandbytes;
mod float8;
mod mxfp4;
mod quantiser;
mod rows;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

pub use quantiser::quantised_on_reading;
pub use rows::{CodedRows, Codes};

use super::stored::{Chunk, read_at};
use super::{Dtype, Stored, Tensors};
use crate::fault::{fault, refuse};

/// The name of the format that some of these tensors are saved in.
pub fn quantisation_of(tensors: &Tensors) -> Option<&'static str> {
    tensors.iter().find_map(|(name, stored)| {
        if let Some((_, kind)) = name.split_once(bitsandbytes::STATE) {
            Some(if kind == "fp4" { "FP4" } else { "NF4" })
        } else if mxfp4::is_codes(name, stored) {
            Some("MXFP4")
        } else {
            float8::is_codes(stored).then_some("FP8")
        }
    })
}

/// Replaces each quantised tensor and its companions by one. `float8_block` is the rows and columns that share a
/// scale, where the config says.
pub fn fold(tensors: &mut Tensors, float8_block: Option<[usize; 2]>) -> Result<()> {
    bitsandbytes::fold(tensors)?;
    mxfp4::fold(tensors)?;
    float8::fold(tensors, float8_block)
}

/// What a code stands for, before it is scaled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Alphabet {
    /// Four bits, which choose one of these.
    Table(&'static [f32; 16]),
    /// Eight: a sign, four of exponent and three of fraction.
    Float8,
}

impl Alphabet {
    pub fn bits(self) -> usize {
        match self {
            Self::Table(_) => 4,
            Self::Float8 => 8,
        }
    }

    pub fn value(self, code: u8) -> f32 {
        match self {
            Self::Table(table) => table[usize::from(code & 15)],
            Self::Float8 => float8::value(code),
        }
    }
}

/// A weight is its code's value times its scale, rounded.
#[derive(Clone, Debug, PartialEq)]
pub struct Coding {
    pub alphabet: Alphabet,
    /// Whether all scales are powers of two, and every product is a bf16 number as it stands.
    pub scales_are_powers: bool,
    pub rounded_to: Dtype,
}

/// Which values share a scale. Both are counted row-major.
#[derive(Debug, PartialEq)]
enum Grid {
    /// So many in a row, whatever the shape.
    Blocks(usize),
    /// Tiles of each matrix. Those at its edges may be cut short.
    Tiles { matrix: [usize; 2], tile: [usize; 2] },
}

impl Grid {
    fn scale_of(&self, value: usize) -> usize {
        match *self {
            Self::Blocks(size) => value / size,
            Self::Tiles { matrix: [rows, columns], tile: [height, width] } => {
                let (matrix, row, column) = (value / columns / rows, value / columns % rows, value % columns);
                (matrix * rows.div_ceil(height) + row / height) * columns.div_ceil(width) + column / width
            }
        }
    }

    /// The first value after this one that may have another scale.
    fn end_of_run(&self, value: usize) -> usize {
        match *self {
            Self::Blocks(size) => (value / size + 1) * size,
            Self::Tiles { matrix: [_, columns], tile: [_, width] } => {
                let column = value % columns;
                value - column + columns.min((column / width + 1) * width)
            }
        }
    }

    /// Reads start and end at multiples of this.
    fn unit(&self) -> usize {
        match *self {
            Self::Blocks(size) => size,
            Self::Tiles { matrix: [_, columns], .. } => columns,
        }
    }
}

#[derive(Debug, PartialEq)]
enum Source {
    Bitsandbytes(bitsandbytes::Saved),
    Quantiser(quantiser::Quantiser),
    /// The codes lie as they are wanted, and the scales are floats or bare exponents.
    Plain {
        codes: Extent,
        scales: Extent,
    },
}

/// One quantised tensor, its values counted row-major.
#[derive(Debug, PartialEq)]
pub(super) struct Quantised {
    coding: Coding,
    grid: Grid,
    values: usize,
    source: Source,
}

/// Some of a tensor's codes, with their scales.
struct Excerpt {
    first_value: usize,
    /// Of two codes in a byte, the lower bits come first.
    codes: Vec<u8>,
    first_scale: usize,
    scales: Vec<f32>,
}

impl Quantised {
    fn into_stored(self, dtype: Dtype, shape: &[usize]) -> Stored {
        let chunk = Chunk { quantised: Some(Arc::new(self)), ..Chunk::contiguous("".as_ref(), 0, shape) };
        Stored { dtype, shape: shape.to_vec(), chunks: vec![chunk] }
    }

    /// One that has at least these values, of which there must be some.
    fn excerpt(&self, wanted: Range<usize>) -> Result<Excerpt> {
        let (unit, bits) = (self.grid.unit(), self.coding.alphabet.bits());
        let values = wanted.start / unit * unit..self.values.min(wanted.end.next_multiple_of(unit));
        let bytes = values.start * bits / 8..(values.end * bits).div_ceil(8);
        let scales = self.grid.scale_of(values.start)..self.grid.scale_of(values.end - 1) + 1;
        let (first_value, first_scale) = (values.start, scales.start);
        let (codes, scales) = match &self.source {
            Source::Bitsandbytes(saved) => (saved.codes(bytes)?, saved.scales(scales)?),
            Source::Quantiser(quantiser) => quantiser.read(values)?,
            Source::Plain { codes, scales: all } => (codes.bytes(bytes)?, all.scales(scales)?),
        };
        Ok(Excerpt { first_value, codes, first_scale, scales })
    }

    /// Fills `buffer` as if from a file that held the dequantised values as `dtype`.
    pub fn read_at(&self, dtype: &Dtype, byte_offset: u64, buffer: &mut [u8]) -> Result<()> {
        const VALUES_AT_ONCE: usize = 1 << 18;
        let (width, alphabet) = (dtype.width(), self.coding.alphabet);
        let meanings: [f32; 256] = std::array::from_fn(|code| alphabet.value(code as u8));
        for (index, part) in buffer.chunks_mut(VALUES_AT_ONCE * width).enumerate() {
            let start = byte_offset as usize / width + index * VALUES_AT_ONCE;
            let end = start + part.len() / width;
            let excerpt = self.excerpt(start..end)?;
            let code = |at: usize| match alphabet {
                Alphabet::Table(_) => excerpt.codes[at / 2] >> (at % 2 * 4),
                Alphabet::Float8 => excerpt.codes[at],
            };
            let mut values = Vec::with_capacity(end - start);
            while start + values.len() < end {
                let at = start + values.len();
                let scale = excerpt.scales[self.grid.scale_of(at) - excerpt.first_scale];
                let run = at - excerpt.first_value..end.min(self.grid.end_of_run(at)) - excerpt.first_value;
                values.extend(run.map(|at| meanings[usize::from(code(at))] * scale));
            }
            part.copy_from_slice(&dtype.narrow(&values));
        }
        Ok(())
    }
}

/// A companion tensor, whose values lie end to end in one file.
#[derive(Debug, PartialEq)]
struct Extent {
    file: PathBuf,
    start: u64,
    dtype: Dtype,
    shape: Vec<usize>,
}

impl Extent {
    fn take(tensors: &mut Tensors, name: &str) -> Result<Self> {
        let stored = tensors.remove(name).ok_or_else(|| fault!(Unsupported, "tensor {name} is missing"))?;
        match &stored.chunks[..] {
            [chunk] if chunk.is_in_order() && chunk.shape == stored.shape && stored.elements() > 0 => Ok(Self {
                file: chunk.file.clone(),
                start: chunk.byte_offset,
                dtype: stored.dtype,
                shape: stored.shape,
            }),
            _ => refuse!(Unsupported, "tensor {name} is quantised, and is empty or saved in pieces"),
        }
    }

    fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    fn is(&self, name: &str) -> bool {
        matches!(&self.dtype, Dtype::Other(own, _) if own == name)
    }

    fn is_bytes(&self) -> bool {
        self.is("U8") || self.is("ByteStorage")
    }

    fn is_floats(&self) -> bool {
        !matches!(self.dtype, Dtype::Other(..))
    }

    fn bytes(&self, range: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; range.len()];
        read_at(&self.file, self.start + range.start as u64, &mut bytes)?;
        Ok(bytes)
    }

    /// A scale of one byte is the exponent of an f32.
    fn scales(&self, range: Range<usize>) -> Result<Vec<f32>> {
        let width = self.dtype.width();
        let bytes = self.bytes(range.start * width..range.end * width)?;
        if self.is_floats() {
            return Ok(self.dtype.widen(&bytes));
        }
        let power = |exponent| match exponent {
            0 => f32::MIN_POSITIVE / 2.0,
            _ => f32::from_bits(u32::from(exponent) << 23),
        };
        Ok(bytes.into_iter().map(power).collect())
    }
}
