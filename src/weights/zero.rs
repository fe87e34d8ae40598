//! The model's tensors in a DeepSpeed checkpoint. Under ZeRO-3 each is flattened, padded and dealt out in equal shares.

use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::stored::{Dtype, Stored};
use super::torch;
use crate::fault::fault;
use crate::pickle::{Archive, Value};

type Named = Vec<(String, Stored)>;

/// `files` are one whole file, or each rank's model file and then its optimizer file.
pub(super) fn list(files: &[PathBuf]) -> Result<Named> {
    if let [whole] = files {
        return torch::list(whole);
    }
    let (ranks, first) = (files.as_chunks::<2>().0, Archive::open(&files[0])?);
    let root = first.pickle.root();
    let groups = root.get("param_shapes").into_iter().flat_map(Value::items);
    let mut trained = without_values(groups.flat_map(Value::entries), &first.path)?;
    let mut frozen = without_values(root.get("frozen_param_shapes").into_iter().flat_map(Value::entries), &first.path)?;
    for (rank, [model_file, optimizer_file]) in ranks.iter().enumerate() {
        let share = Share { rank, ranks: ranks.len() };
        add_frozen(&mut frozen, &Archive::open(model_file)?, share)?;
        add_trained(&mut trained, &Archive::open(optimizer_file)?, share)?;
    }

    let mut tensors = [trained, frozen].concat();
    for name in root.get("buffer_names").into_iter().flat_map(Value::items).filter_map(Value::str) {
        let Some(buffer) = root.get("module").and_then(|module| module.get(name)) else { continue };
        tensors.extend(torch::stored(&first, buffer)?.map(|stored| (name.to_owned(), stored)));
    }
    for (alias, original) in root.get("shared_params").into_iter().flat_map(Value::entries) {
        let shared = tensors.iter().find(|(name, _)| Some(name.as_str()) == original.str());
        let tied = alias.str().zip(shared).map(|(alias, (_, stored))| (alias.to_owned(), stored.clone()));
        let tied = tied.filter(|(alias, _)| tensors.iter().all(|(name, _)| name != alias));
        tensors.extend(tied);
    }
    Ok(tensors)
}

#[derive(Clone, Copy)]
struct Share {
    rank: usize,
    ranks: usize,
}

impl Share {
    /// Which of a flattened tensor's values it is. The last shares may run past the end, into padding.
    fn of(self, tensor: &Stored) -> Range<usize> {
        let length = tensor.elements().div_ceil(self.ranks);
        self.rank * length..(self.rank + 1) * length
    }
}

fn mismatch(file: &Path) -> anyhow::Error {
    fault!(
        Corrupt,
        "{} does not hold the share of the weights that ZeRO-3 gives its rank",
        file.display(),
        advice =
            "copy it again, or set stage3_gather_16bit_weights_on_model_save if the weights were offloaded to NVMe"
    )
}

fn without_values<'a>(shapes: impl Iterator<Item = (Value<'a>, Value<'a>)>, file: &Path) -> Result<Named> {
    let tensor = |(name, shape): (Value, Value)| {
        let shape = shape.sizes().filter(|shape| shape.len() <= torch::MAX_DIMENSIONS)?;
        // Below this, no count of bytes overflows.
        let size = shape.iter().try_fold(1usize, |size, &next| size.checked_mul(next.max(1)));
        size.filter(|&size| size < 1 << 48)?;
        Some((name.str()?.to_owned(), Stored::imagined(Dtype::F32, &shape)))
    };
    shapes.map(|entry| tensor(entry).ok_or_else(|| mismatch(file))).collect()
}

/// A tensor of one axis whose values lie in order.
fn flat(archive: &Archive, value: Value) -> Result<Stored> {
    let is_flat = |stored: &Stored| stored.shape.len() == 1 && (stored.shape[0] < 2 || stored.chunks[0].strides == [1]);
    torch::stored(archive, value)?.filter(is_flat).ok_or_else(|| mismatch(&archive.path))
}

fn add_frozen(tensors: &mut Named, archive: &Archive, share: Share) -> Result<()> {
    let fragments = archive.pickle.root().get("frozen_param_fragments");
    for (name, tensor) in tensors {
        let fragment = fragments.and_then(|fragments| fragments.get(name)).ok_or_else(|| mismatch(&archive.path))?;
        let (fragment, values) = (flat(archive, fragment)?, share.of(tensor));
        if fragment.elements() != values.len() {
            return Err(mismatch(&archive.path));
        }
        place(tensor, values, &fragment, 0)?;
    }
    Ok(())
}

/// The shares lie end to end in a few long tensors. The optimizer's moments are others, and are not read.
fn add_trained(tensors: &mut Named, archive: &Archive, share: Share) -> Result<()> {
    let groups = archive.pickle.root().get("optimizer_state_dict").and_then(|state| state.get("fp32_flat_groups"));
    let mut groups = groups.into_iter().flat_map(Value::items);
    let (mut group, mut used) = (Stored::imagined(Dtype::F32, &[0]), 0);
    for (_, tensor) in tensors {
        let mut values = share.of(tensor);
        while !values.is_empty() {
            if used == group.elements() {
                (group, used) = (flat(archive, groups.next().ok_or_else(|| mismatch(&archive.path))?)?, 0);
                continue;
            }
            let count = values.len().min(group.elements() - used);
            place(tensor, values.start..values.start + count, &group, used)?;
            values.start += count;
            used += count;
        }
    }
    let is_empty = |rest: Value| flat(archive, rest).is_ok_and(|rest| rest.elements() == 0);
    if used == group.elements() && groups.all(is_empty) { Ok(()) } else { Err(mismatch(&archive.path)) }
}

/// Records that these of a flattened tensor's values lie in `source`, from its value `from` on.
fn place(tensor: &mut Stored, values: Range<usize>, source: &Stored, from: usize) -> Result<()> {
    let (chunk, width) = (&source.chunks[0], source.dtype.width());
    if !tensor.chunks.is_empty() && tensor.dtype != source.dtype {
        return Err(mismatch(&chunk.file));
    }
    tensor.dtype = source.dtype.clone();
    let values = values.start..values.end.min(tensor.elements());
    tensor.add_values(values, &chunk.file, chunk.byte_offset + (from * width) as u64);
    Ok(())
}
