//! FP8 weights, with a scale for each tile of a matrix or for all of it.

use anyhow::Result;

use super::{Alphabet, Coding, Extent, Grid, Quantised, Source};
use crate::fault::refuse;
use crate::weights::{Dtype, Stored, Tensors};

pub(super) fn is_codes(stored: &Stored) -> bool {
    matches!(&stored.dtype, Dtype::Other(name, _) if name == "F8_E4M3")
}

pub(super) fn is_nan(code: u8) -> bool {
    code & 0x7f == 0x7f
}

pub(super) fn value(code: u8) -> f32 {
    let (exponent, eighths) = (i32::from(code >> 3 & 15), f32::from(code & 7) / 8.0);
    let size = match exponent {
        _ if is_nan(code) => f32::NAN,
        0 => eighths / 64.0,
        _ => (1.0 + eighths) * (1 << exponent) as f32 / 128.0,
    };
    if code < 0x80 { size } else { -size }
}

pub(super) fn fold(tensors: &mut Tensors, block: Option<[usize; 2]>) -> Result<()> {
    let names: Vec<_> = tensors.iter().filter(|(_, stored)| is_codes(stored)).map(|(name, _)| name.clone()).collect();
    for name in names {
        let scales_name = format!("{name}_scale_inv");
        // It is refused for its type, if a family wants it.
        if !tensors.contains_key(&scales_name) {
            continue;
        }
        // Activations are not quantised here.
        tensors.remove(&match name.strip_suffix(".weight") {
            Some(module) => format!("{module}.activation_scale"),
            None => format!("{name}_activation_scale"),
        });
        let (codes, scales) = (Extent::take(tensors, &name)?, Extent::take(tensors, &scales_name)?);
        if !(scales.is_floats() || scales.is_bytes() || scales.is("F8_E8M0")) {
            refuse!(Unsupported, "tensor {scales_name} is of neither floats nor exponents");
        }
        let Some(grid) = grid(&codes.shape, &scales.shape, block) else {
            refuse!(
                Unsupported,
                "tensor {scales_name} is {:?}, which does not fit a weight of {:?} and config key weight_block_size",
                scales.shape,
                codes.shape
            );
        };
        let coding = Coding { alphabet: Alphabet::Float8, scales_are_powers: false, rounded_to: Dtype::F32 };
        let (shape, values) = (codes.shape.clone(), codes.elements());
        let quantised = Quantised { coding, grid, values, source: Source::Plain { codes, scales } };
        tensors.insert(name, quantised.into_stored(Dtype::F32, &shape));
    }
    Ok(())
}

/// The config's blocks if the scales are of those, and else equal tiles.
fn grid(weight: &[usize], scales: &[usize], block: Option<[usize; 2]>) -> Option<Grid> {
    let (stack, &[rows, columns]) = weight.split_last_chunk()?;
    let whole = [rows, columns];
    match scales.iter().product::<usize>() {
        1 => {
            let all = [rows * stack.iter().product::<usize>(), columns];
            return Some(Grid::Tiles { matrix: all, tile: all });
        }
        _ if scales == stack => return Some(Grid::Tiles { matrix: whole, tile: whole }),
        _ => {}
    }
    let (_, &[down, across]) = scales.split_last_chunk().filter(|(own, _)| *own == stack)?;
    let configured =
        block.filter(|&[height, width]| [rows.div_ceil(height), columns.div_ceil(width)] == [down, across]);
    let equal =
        (rows.is_multiple_of(down) && columns.is_multiple_of(across)).then_some([rows / down, columns / across]);
    Some(Grid::Tiles { matrix: whole, tile: configured.or(equal)? })
}
