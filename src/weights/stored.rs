//! Where one tensor's values lie on disk, and reading them by position.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use half::{bf16, f16};

use super::quantised::Quantised;
use crate::fault::refuse;
use crate::files;

/// Reads are about this large, so that no second copy of a big tensor is ever held.
const BLOCK_BYTES: usize = 512 << 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dtype {
    F32,
    F16,
    Bf16,
    /// A type that no weight may have, with its name and its width in bytes.
    Other(String, usize),
}

impl Dtype {
    /// By PyTorch's name for it.
    pub fn of_torch(name: &str) -> Option<Self> {
        match name {
            "float32" => Some(Self::F32),
            "float16" => Some(Self::F16),
            "bfloat16" => Some(Self::Bf16),
            _ => None,
        }
    }

    pub fn width(&self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Other(_, width) => *width,
        }
    }

    /// Little-endian values of this type as f32.
    pub fn widen(&self, bytes: &[u8]) -> Vec<f32> {
        let halves = || bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair));
        match self {
            Self::F32 => bytemuck::pod_collect_to_vec(bytes),
            Self::F16 => halves().map(|bits| f16::from_bits(bits).to_f32()).collect(),
            Self::Bf16 => halves().map(|bits| bf16::from_bits(bits).to_f32()).collect(),
            Self::Other(name, _) => unreachable!("{name} weights are refused before they are read"),
        }
    }

    /// The reverse, each to the nearest value of this type.
    pub(super) fn narrow(&self, values: &[f32]) -> Vec<u8> {
        let halves = |bits: fn(f32) -> [u8; 2]| values.iter().map(move |&value| bits(value));
        match self {
            Self::F32 => bytemuck::cast_slice(values).to_vec(),
            Self::F16 => halves(|value| f16::from_f32(value).to_le_bytes()).collect::<Vec<_>>().into_flattened(),
            Self::Bf16 => halves(|value| bf16::from_f32(value).to_le_bytes()).collect::<Vec<_>>().into_flattened(),
            Self::Other(name, _) => unreachable!("nothing is converted to {name}"),
        }
    }
}

/// A box of a tensor's values. Most tensors are one; a distributed checkpoint has one for each rank.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Chunk {
    pub file: PathBuf,
    pub byte_offset: u64,
    /// The box's corner within the tensor.
    pub origin: Vec<usize>,
    pub shape: Vec<usize>,
    /// In elements.
    pub strides: Vec<usize>,
    /// The type on disk, if it is not the tensor's. The tensor's is then f32.
    pub widened_from: Option<Dtype>,
    /// With it, the values are in no file, and `byte_offset` counts within what this stands for.
    pub quantised: Option<Arc<Quantised>>,
}

impl Chunk {
    pub fn contiguous(file: &Path, byte_offset: u64, shape: &[usize]) -> Self {
        Self {
            file: file.to_owned(),
            byte_offset,
            origin: vec![0; shape.len()],
            shape: shape.to_vec(),
            strides: row_major(shape),
            widened_from: None,
            quantised: None,
        }
    }

    pub fn is_in_order(&self) -> bool {
        self.strides == row_major(&self.shape)
    }

    /// From its first value on, as they lie.
    fn read(&self, dtype: &Dtype, buffer: &mut [u8]) -> Result<()> {
        match &self.quantised {
            Some(quantised) => quantised.read_at(dtype, self.byte_offset, buffer),
            None => read_at(&self.file, self.byte_offset, buffer),
        }
    }

    /// The part within `rows` of the first axis, placed relative to their start.
    fn narrow(&self, rows: &Range<usize>, width: usize) -> Option<Self> {
        let (top, width) = (self.origin[0], self.widened_from.as_ref().map_or(width, Dtype::width));
        let shared = rows.start.max(top)..rows.end.min(top + self.shape[0]);
        (!shared.is_empty()).then(|| {
            let mut part = self.clone();
            part.byte_offset += ((shared.start - top) * self.strides[0] * width) as u64;
            (part.origin[0], part.shape[0]) = (shared.start - rows.start, shared.len());
            part
        })
    }

    /// Elements from the first value to the last; none if that overflows.
    pub fn extent(shape: &[usize], strides: &[usize]) -> Option<usize> {
        if shape.contains(&0) {
            return Some(0);
        }
        shape
            .iter()
            .zip(strides)
            .try_fold(1usize, |sum, (size, stride)| sum.checked_add((size - 1).checked_mul(*stride)?))
    }
}

fn row_major(shape: &[usize]) -> Vec<usize> {
    (1..=shape.len()).map(|axis| shape[axis..].iter().fold(1usize, |size, &next| size.saturating_mul(next))).collect()
}

/// Two are equal when they are the same bytes of the same file.
#[derive(Clone, Debug, PartialEq)]
pub struct Stored {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub(super) chunks: Vec<Chunk>,
}

impl Stored {
    /// One that is on no disk, and reads as zeros.
    pub fn imagined(dtype: Dtype, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.to_vec(), chunks: Vec::new() }
    }

    /// Records that these of its values, counted row-major, lie end to end in a file. They make a few boxes: part of a
    /// row, whole rows, and part of a row, on each axis.
    pub(super) fn add_values(&mut self, values: Range<usize>, file: &Path, byte_offset: u64) {
        let strides = row_major(&self.shape);
        let mut at = values.start;
        while at < values.end {
            let origin: Vec<_> = strides.iter().zip(&self.shape).map(|(stride, size)| at / stride % size).collect();
            let mut shape = self.shape.clone();
            for (axis, &stride) in strides.iter().enumerate() {
                let whole = if at.is_multiple_of(stride) { (values.end - at) / stride } else { 0 };
                shape[axis] = whole.clamp(1, self.shape[axis] - origin[axis]);
                if whole > 0 {
                    break;
                }
            }
            let offset = byte_offset + ((at - values.start) * self.dtype.width()) as u64;
            at += shape.iter().product::<usize>();
            self.chunks.push(Chunk { origin, ..Chunk::contiguous(file, offset, &shape) });
        }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// As it is read. One that is quantised takes less on disk.
    pub fn bytes(&self) -> usize {
        self.elements() * self.dtype.width()
    }

    pub fn is_quantised(&self) -> bool {
        self.chunks.iter().any(|chunk| chunk.quantised.is_some())
    }

    fn rows(&self) -> usize {
        self.shape.first().copied().unwrap_or(1)
    }

    /// The first axis in ranges that are cheap to read, each a multiple of `unit` rows but the last.
    pub fn row_blocks(&self, unit: usize) -> Vec<Range<usize>> {
        let rows = if self.elements() == 0 { 0 } else { self.rows() };
        let in_order = self.chunks.iter().all(Chunk::is_in_order);
        let per_block = if in_order { BLOCK_BYTES / (self.bytes() / rows.max(1)).max(1) } else { rows };
        let step = per_block.max(1).next_multiple_of(unit);
        (0..rows).step_by(step).map(|start| start..rows.min(start + step)).collect()
    }

    pub fn read_f32(&self) -> Result<Vec<f32>> {
        Ok(self.dtype.widen(&self.read()?))
    }

    /// A range of the first axis, row-major, in the stored type.
    pub fn read_rows(&self, rows: Range<usize>) -> Result<Vec<u8>> {
        if self.shape.is_empty() { self.read() } else { self.narrow(rows).read() }
    }

    /// All values, row-major, in the stored type.
    pub fn read(&self) -> Result<Vec<u8>> {
        let (width, strides) = (self.dtype.width(), row_major(&self.shape));
        let mut values = vec![0; self.bytes()];
        for chunk in self.chunks.iter().filter(|chunk| !chunk.shape.contains(&0)) {
            let corner: usize = chunk.origin.iter().zip(&strides).map(|(at, stride)| at * stride).sum();
            let target = &mut values[corner * width..];
            let extent = Chunk::extent(&chunk.shape, &chunk.strides).unwrap_or_default();
            let length = extent * width;
            if let Some(dtype) = &chunk.widened_from {
                let mut source = vec![0; extent * dtype.width()];
                chunk.read(dtype, &mut source)?;
                let widened = dtype.widen(&source);
                copy_box(&chunk.shape, width, (bytemuck::cast_slice(&widened), &chunk.strides), (target, &strides));
            } else if chunk.strides == strides && chunk.is_in_order() {
                chunk.read(&self.dtype, &mut target[..length])?;
            } else {
                let mut source = vec![0; length];
                chunk.read(&self.dtype, &mut source)?;
                copy_box(&chunk.shape, width, (&source, &chunk.strides), (target, &strides));
            }
        }
        Ok(values)
    }

    /// A range of the first axis, as a tensor of its own.
    pub fn narrow(&self, rows: Range<usize>) -> Self {
        let chunks = self.chunks.iter().filter_map(|chunk| chunk.narrow(&rows, self.dtype.width()));
        Self { dtype: self.dtype.clone(), shape: [&[rows.len()], &self.shape[1..]].concat(), chunks: chunks.collect() }
    }

    /// One entry of the first axis, as a tensor of its own.
    pub fn entry(&self, index: usize) -> Self {
        let mut entry = self.narrow(index..index + 1);
        entry.shape.remove(0);
        for chunk in &mut entry.chunks {
            for axes in [&mut chunk.origin, &mut chunk.shape, &mut chunk.strides] {
                axes.remove(0);
            }
        }
        entry
    }

    /// With its last two axes swapped, if it has two.
    pub fn transposed(&self) -> Self {
        let mut turned = self.clone();
        let of_chunks =
            turned.chunks.iter_mut().flat_map(|chunk| [&mut chunk.origin, &mut chunk.shape, &mut chunk.strides]);
        for axes in of_chunks.chain([&mut turned.shape]) {
            if let [.., rows, columns] = &mut axes[..] {
                std::mem::swap(rows, columns);
            }
        }
        turned
    }

    /// With row `places[i]` replaced by row `i` of `rows`. Both are of floats, and their rows are alike.
    pub fn with_rows(mut self, places: &[usize], mut rows: Self) -> Self {
        if self.dtype != rows.dtype {
            self.widen();
            rows.widen();
        }
        // Chunks are read in order, so these are written over the others.
        for (index, &place) in places.iter().enumerate() {
            for mut chunk in rows.narrow(index..index + 1).chunks {
                chunk.origin[0] = place;
                self.chunks.push(chunk);
            }
        }
        self
    }

    fn widen(&mut self) {
        let saved = std::mem::replace(&mut self.dtype, Dtype::F32);
        if saved != Dtype::F32 {
            self.chunks.iter_mut().for_each(|chunk| chunk.widened_from = Some(saved.clone()));
        }
    }

    /// Whether both hold the same values.
    pub fn same_values(&self, other: &Self) -> Result<bool> {
        if self == other || (&self.shape, &self.dtype) != (&other.shape, &other.dtype) {
            return Ok(self == other);
        }
        for rows in self.row_blocks(1) {
            if self.read_rows(rows.clone())? != other.read_rows(rows)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

pub(super) fn read_at(path: &Path, offset: u64, buffer: &mut [u8]) -> Result<()> {
    match files::open(path)?.read_exact_at(buffer, offset) {
        Err(error) if error.kind() == std::io::ErrorKind::UnexpectedEof => {
            refuse!(
                Incomplete,
                "{} is cut short",
                path.display(),
                advice = "wait for the save to end, or copy it again"
            )
        }
        read => read.with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Copies a box between two layouts, each given as bytes and strides in elements.
fn copy_box(shape: &[usize], width: usize, source: (&[u8], &[usize]), target: (&mut [u8], &[usize])) {
    match shape {
        [] => target.0[..width].copy_from_slice(&source.0[..width]),
        [size] if source.1 == [1] && target.1 == [1] => {
            target.0[..size * width].copy_from_slice(&source.0[..size * width])
        }
        [size, inner @ ..] => {
            for index in 0..*size {
                let from = (&source.0[index * source.1[0] * width..], &source.1[1..]);
                copy_box(inner, width, from, (&mut target.0[index * target.1[0] * width..], &target.1[1..]));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_that_are_cut_anywhere_are_read_back_in_order() {
        let (file, bytes) = (tempfile::NamedTempFile::new().unwrap(), Vec::from_iter(0..24));
        std::fs::write(&file, &bytes).unwrap();
        for shape in [&[24][..], &[4, 6], &[2, 3, 4], &[3, 1, 8]] {
            for length in 1..=24 {
                let mut stored = Stored::imagined(Dtype::Other("U8".into(), 1), shape);
                for start in (0..24).step_by(length) {
                    stored.add_values(start..24.min(start + length), file.path(), start as u64);
                }
                assert_eq!(stored.read().unwrap(), bytes, "{shape:?} in shares of {length}");
                assert_eq!(stored.read_rows(1..2).unwrap(), bytes[24 / shape[0]..48 / shape[0]]);
            }
        }
    }
}
