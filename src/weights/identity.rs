//! Telling one set of weights from another.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use super::stored::Chunk;
use super::{Stored, Tensors};
use crate::files;
use crate::record::{Architecture, ContentHash, Fingerprint};

/// A fingerprint reads this many bytes at the middle and at the end of each of about this many tensors.
const PROBE_BYTES: usize = 256;
const PROBED_TENSORS: usize = 2048;

pub fn architecture(tensors: &Tensors) -> Architecture {
    Architecture::of(&tensors.iter().map(|(name, stored)| (name, &stored.shape)).collect::<Vec<_>>())
}

/// Training moves nearly every value of the tensors that it touches. Their ends are where added tokens have their rows.
pub fn fingerprint(tensors: &Tensors) -> Result<Fingerprint> {
    let mut hasher = Xxh3::new();
    let mut open = BTreeMap::new();
    // Chosen by name, since any fixed stride could fall in step with the layers.
    let one_in = tensors.len().div_ceil(PROBED_TENSORS).max(1) as u64;
    let probed = tensors.iter().filter(|(name, _)| xxhash_rust::xxh3::xxh3_64(name.as_bytes()).is_multiple_of(one_in));
    for (name, stored) in probed {
        hasher.update(name.as_bytes());
        let Some(chunk) =
            stored.chunks.iter().filter(|chunk| !chunk.shape.contains(&0)).max_by_key(|chunk| &chunk.origin)
        else {
            continue;
        };
        let file = match open.entry(&chunk.file) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(files::open(&chunk.file)?),
        };
        let length = Chunk::extent(&chunk.shape, &chunk.strides).unwrap_or_default() * stored.dtype.width();
        let mut probe = vec![0; PROBE_BYTES.min(length)];
        for start in [(length - probe.len()) / 2, length - probe.len()] {
            let read = file.read_exact_at(&mut probe, chunk.byte_offset + start as u64);
            read.with_context(|| format!("cannot read {}", chunk.file.display()))?;
            hasher.update(&probe);
        }
    }
    Ok(Fingerprint(hasher.digest()))
}

/// Of names and values, and the same however the tensors are split over files.
pub fn content_hash(tensors: &Tensors) -> Result<ContentHash> {
    Ok(ContentHash::of(&tensors.par_iter().map(hash_tensor).collect::<Result<Vec<_>>>()?))
}

/// The same, at this thread's priority.
pub fn content_hash_on_this_thread(tensors: &Tensors) -> Result<ContentHash> {
    Ok(ContentHash::of(&tensors.iter().map(hash_tensor).collect::<Result<Vec<_>>>()?))
}

fn hash_tensor<'a>((name, stored): (&'a String, &Stored)) -> Result<(&'a String, u64)> {
    let mut hasher = Xxh3::new();
    for rows in stored.row_blocks(1) {
        hasher.update(&stored.read_rows(rows)?);
    }
    Ok((name, hasher.digest()))
}
