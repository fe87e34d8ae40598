//! MXFP4, as gpt-oss saves its experts: four-bit floats, with a power of two for each 32.

use anyhow::Result;

use super::{Alphabet, Coding, Extent, Grid, Quantised, Source};
use crate::fault::refuse;
use crate::weights::{Dtype, Stored, Tensors};

const BLOCK: usize = 32;
const CODES: &str = "_blocks";
const VALUES: [f32; 16] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

pub(super) fn is_codes(name: &str, stored: &Stored) -> bool {
    name.ends_with(CODES) && matches!(stored.dtype, Dtype::Other(_, 1))
}

pub(super) fn fold(tensors: &mut Tensors) -> Result<()> {
    let found = tensors.iter().filter(|(name, stored)| is_codes(name, stored));
    let names: Vec<_> = found.filter_map(|(name, _)| name.strip_suffix(CODES)).map(str::to_owned).collect();
    for name in names {
        let codes = Extent::take(tensors, &format!("{name}{CODES}"))?;
        let scales = Extent::take(tensors, &format!("{name}_scales"))?;
        let shape = match scales.shape[..] {
            [experts, outputs, blocks] if codes.shape == [experts, outputs, blocks, BLOCK / 2] => {
                [experts, outputs, blocks * BLOCK]
            }
            _ => refuse!(
                Unsupported,
                "tensor {name}{CODES} is {:?} and its scales are {:?}, which is not MXFP4",
                codes.shape,
                scales.shape
            ),
        };
        if !scales.is_bytes() && !scales.is("F8_E8M0") {
            refuse!(Unsupported, "tensor {name}_scales is not of bytes, as MXFP4's scales are");
        }
        let quantised = Quantised {
            coding: Coding { alphabet: Alphabet::Table(&VALUES), scales_are_powers: true, rounded_to: Dtype::F32 },
            grid: Grid::Blocks(BLOCK),
            values: shape.iter().product(),
            source: Source::Plain { codes, scales },
        };
        // Unquantised, transformers holds them with their inputs first.
        if tensors.insert(name.clone(), quantised.into_stored(Dtype::Bf16, &shape).transposed()).is_some() {
            refuse!(Unsupported, "tensor {name} is there both quantised and not");
        }
    }
    Ok(())
}
