//! The tensors of a safetensors file.

use std::path::Path;

use anyhow::Result;

use super::stored::{Chunk, Dtype, Stored};
use crate::layout::safetensors_header;

pub(super) fn list(path: &Path) -> Result<Vec<(String, Stored)>> {
    let (header, data_start) = safetensors_header(path)?;
    let tensors = header.tensors().into_iter().map(|(name, info)| {
        let dtype = match info.dtype {
            safetensors::Dtype::F32 => Dtype::F32,
            safetensors::Dtype::F16 => Dtype::F16,
            safetensors::Dtype::BF16 => Dtype::Bf16,
            other => Dtype::Other(other.to_string(), other.bitsize() / 8),
        };
        let chunk = Chunk::contiguous(path, data_start + info.data_offsets.0 as u64, &info.shape);
        (name, Stored { dtype, shape: info.shape.clone(), chunks: vec![chunk] })
    });
    Ok(tensors.collect())
}
