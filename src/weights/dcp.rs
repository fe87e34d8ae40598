//! The model's tensors in a `torch.distributed.checkpoint` folder, joined from the chunks that each rank wrote.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;

use anyhow::Result;

use super::stored::Stored;
use crate::fault::{fault, refuse};
use crate::pickle::{Archive, Pickle, Value};

/// Parts of a name that mark training state.
const TRAINING_STATE: [&str; 9] =
    ["optim", "optimizer", "optimizers", "scheduler", "lr_scheduler", "dataloader", "train_state", "rng", "step"];

pub(super) fn list(metadata: &Path) -> Result<Vec<(String, Stored)>> {
    let damaged = |what: &str| {
        fault!(Corrupt, "{} does not describe {what} properly", metadata.display(), advice = "save or copy it again")
    };
    let pickle = Pickle::read(metadata)?;
    let table = |key: &str| pickle.root().get(key).into_iter().flat_map(Value::entries);
    let shapes: HashMap<&str, Vec<usize>> = table("state_dict_metadata")
        .filter_map(|(name, about)| Some((name.str()?, about.get("size")?.sizes()?)))
        .filter(|(name, _)| !name.split('.').any(|part| TRAINING_STATE.contains(&part)))
        .collect();

    let mut tensors: BTreeMap<&str, Stored> = BTreeMap::new();
    for (index, place) in table("storage_data") {
        let Some((&name, shape)) = index.get("fqn").and_then(|name| shapes.get_key_value(name.str()?)) else {
            continue;
        };
        if place.get("transform_descriptors").is_some_and(|transforms| transforms.items().next().is_some()) {
            refuse!(
                Unsupported,
                "{} lists compressed chunks",
                metadata.display(),
                advice = "save without the zstd extension"
            );
        }
        let located = || {
            let file = place.get("relative_path")?.str().filter(|file| !file.contains('/'))?;
            let start = place.get("offset")?.count()?;
            Some((file, start..start.checked_add(place.get("length")?.count()?)?, index.get("offset")?.sizes()?))
        };
        let (file, range, origin) = located().ok_or_else(|| damaged(name))?;
        let archive = Archive::within(&metadata.with_file_name(file), range)?;
        let mut part = super::torch::stored(&archive, archive.pickle.root())?.ok_or_else(|| damaged(name))?;
        let inside = |axis: usize| origin[axis].checked_add(part.shape[axis]).is_some_and(|end| end <= shape[axis]);
        if origin.len() != shape.len() || part.shape.len() != shape.len() || !(0..shape.len()).all(inside) {
            return Err(damaged(name));
        }
        part.chunks[0].origin = origin;
        let whole = tensors.entry(name).or_insert(Stored {
            dtype: part.dtype.clone(),
            shape: shape.clone(),
            chunks: Vec::new(),
        });
        if whole.dtype != part.dtype {
            return Err(damaged(name));
        }
        whole.chunks.append(&mut part.chunks);
    }

    for (name, stored) in &tensors {
        let mut corners = HashSet::new();
        let distinct = stored.chunks.iter().filter(|chunk| !chunk.shape.contains(&0) && corners.insert(&chunk.origin));
        let covered: usize = distinct.map(|chunk| chunk.shape.iter().product::<usize>()).sum();
        if Some(covered) != stored.shape.iter().try_fold(1usize, |size, &next| size.checked_mul(next)) {
            return Err(damaged(name));
        }
    }
    Ok(tensors.into_iter().map(|(name, stored)| (name.to_owned(), stored)).collect())
}
