//! bitsandbytes' four-bit weights, as they are saved.

use std::ops::Range;

use anyhow::Result;
use serde::Deserialize;

use super::{Alphabet, Coding, Extent, Grid, Quantised, Source};
use crate::fault::{fault, refuse};
use crate::record::FourBitKind;
use crate::weights::{Dtype, Stored, Tensors};

/// Between a weight's name and its kind, in the name of the tensor that describes it.
pub(super) const STATE: &str = ".quant_state.bitsandbytes__";
const MAX_STATE_BYTES: usize = 1 << 16;

/// Quantiles of the normal distribution.
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

const FP4: [f32; 16] = {
    let twelfths = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];
    let (mut table, mut code) = ([0.0; 16], 1);
    while code < 8 {
        table[code] = twelfths[code] / 12.0;
        table[code + 8] = -table[code];
        code += 1;
    }
    table
};

pub(super) fn table(kind: FourBitKind) -> &'static [f32; 16] {
    match kind {
        FourBitKind::Nf4 => &NF4,
        FourBitKind::Fp4 => &FP4,
    }
}

pub(super) fn coding(kind: FourBitKind, dtype: &Dtype) -> Coding {
    Coding { alphabet: Alphabet::Table(table(kind)), scales_are_powers: false, rounded_to: dtype.clone() }
}

/// JSON, saved as a tensor of bytes.
#[derive(Deserialize)]
struct State {
    quant_type: FourBitKind,
    blocksize: usize,
    dtype: String,
    shape: Vec<usize>,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Saved {
    /// Bytes, whatever type they are saved as.
    codes: Extent,
    /// Floats, or with `nested` the codes of the scales.
    absmax: Extent,
    nested: Option<Nested>,
}

/// Double quantisation: the scales, less an offset, have codes and scales of their own.
#[derive(Debug, PartialEq)]
struct Nested {
    block: usize,
    table: Extent,
    absmax: Extent,
    offset: f32,
}

impl Saved {
    pub fn codes(&self, bytes: Range<usize>) -> Result<Vec<u8>> {
        let mut codes = self.codes.bytes(bytes)?;
        // bitsandbytes puts the first of two codes in the upper bits.
        codes.iter_mut().for_each(|byte| *byte = byte.rotate_left(4));
        Ok(codes)
    }

    pub fn scales(&self, blocks: Range<usize>) -> Result<Vec<f32>> {
        let Some(nested) = &self.nested else { return self.absmax.scales(blocks) };
        let first = blocks.start / nested.block;
        let outer = nested.absmax.scales(first..blocks.end.div_ceil(nested.block))?;
        let (table, codes) = (nested.table.scales(0..256)?, self.absmax.bytes(blocks.clone())?);
        let scale = |(block, code)| table[usize::from(code)] * outer[block / nested.block - first] + nested.offset;
        Ok(blocks.zip(codes).map(scale).collect())
    }

    fn fits(&self, values: usize, block: usize) -> bool {
        let blocks = values.div_ceil(block);
        let scales_fit = match &self.nested {
            None => self.absmax.is_floats(),
            Some(Nested { block, table, absmax, .. }) => {
                let has = |extent: &Extent, count| extent.is_floats() && extent.elements() == count;
                self.absmax.is_bytes() && *block > 0 && has(table, 256) && has(absmax, blocks.div_ceil(*block))
            }
        };
        // The codes are padded to a whole value of the type that they are saved as.
        let codes_fit = self.codes.elements() == values.div_ceil(2).div_ceil(self.codes.dtype.width().max(1));
        scales_fit && codes_fit && self.absmax.elements() == blocks
    }
}

pub(super) fn fold(tensors: &mut Tensors) -> Result<()> {
    let states: Vec<_> = tensors.keys().filter(|name| name.contains(STATE)).cloned().collect();
    for state in &states {
        let name = state.split(STATE).next().unwrap_or_default();
        let state = read_state(tensors, state)?;
        let weight = take_weight(tensors, name, &state)?;
        tensors.insert(name.to_owned(), weight);
    }
    Ok(())
}

fn read_state(tensors: &mut Tensors, name: &str) -> Result<State> {
    let extent = Extent::take(tensors, name)?;
    let json = extent.bytes(0..extent.elements().min(MAX_STATE_BYTES))?;
    serde_json::from_slice(&json).map_err(|error| fault!(Unsupported, "tensor {name} cannot be read: {error}"))
}

fn take_weight(tensors: &mut Tensors, name: &str, state: &State) -> Result<Stored> {
    // The library goes by the kind, and never reads this.
    tensors.remove(&format!("{name}.quant_map"));
    let mut take = |suffix: &str| Extent::take(tensors, &format!("{name}{suffix}"));
    let nested = match state.nested_blocksize.zip(state.nested_offset) {
        Some((block, offset)) => {
            Some(Nested { block, table: take(".nested_quant_map")?, absmax: take(".nested_absmax")?, offset })
        }
        None => None,
    };
    let saved = Saved { codes: take("")?, absmax: take(".absmax")?, nested };
    let Some(dtype) = Dtype::of_torch(&state.dtype) else {
        refuse!(Unsupported, "tensor {name} was quantised from {}, which is not implemented", state.dtype);
    };
    let (block, shape) = (state.blocksize, &state.shape);
    let values = shape.iter().try_fold(1usize, |size, &next| size.checked_mul(next)).unwrap_or(0);
    if !(2..=1 << 30).contains(&block) || !block.is_multiple_of(2) || !saved.fits(values, block) {
        refuse!(
            Corrupt,
            "the codes and scales of tensor {name} do not fit its shape {shape:?} in blocks of {block}",
            advice = "save the model again"
        );
    }
    let (coding, source) = (coding(state.quant_type, &dtype), Source::Bitsandbytes(saved));
    Ok(Quantised { coding, grid: Grid::Blocks(block), values, source }.into_stored(dtype, shape))
}
