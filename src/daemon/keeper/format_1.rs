//! Copies as format 1 kept them: in `copies/ROW-SOURCE-OWN`, named by their checkpoint's id and two stamps, with no
//! manifest, with `best` a link to one of them, and with weights that may be hard links to the trainer's.

use std::fs;
use std::path::Path;

use anyhow::Result;

use super::manifest::{FileRecord, Manifest};
use super::{detach, names_in, rename};
use crate::control::{BEST, COPIES, KeepOrder};
use crate::layout::{self, Checkpoint};
use crate::record::{AnyPath, CheckpointId, Stamp};
use crate::{files, weights};

fn parse_name(copy: &Path) -> Option<(CheckpointId, Stamp)> {
    match files::name(copy).split('-').collect::<Vec<_>>()[..] {
        [checkpoint, source, _] => Some((CheckpointId(checkpoint.parse().ok()?), source.parse().ok()?)),
        _ => None,
    }
}

/// Its owner's mark was a hash of paths that may since have changed, so its copies' names tell instead.
pub fn is_ours(folder: &Path, order: &KeepOrder) -> bool {
    let Some(stamps) = &order.format_1 else { return false };
    let mut names = files::children(&folder.join(COPIES)).into_iter().filter_map(|copy| parse_name(&copy));
    order.recorded.as_deref() == Some(folder) || names.any(|name| stamps.contains(&name))
}

/// It can be done again from any point.
pub fn upgrade(folder: &Path) -> Result<()> {
    let _ = fs::remove_dir_all(folder.join(COPIES).join("draft"));
    let _ = fs::remove_file(folder.join("best.new"));
    for copy in files::children(&folder.join(COPIES)) {
        // One that cannot be read is left as it is, and is no longer ours to delete.
        if let Some(name) = parse_name(&copy).filter(|_| Manifest::read(&copy).is_err())
            && let Ok(manifest) = describe(&copy, name)
        {
            manifest.write(&copy)?;
        }
    }
    let best = folder.join(BEST);
    if let Ok(target) = best.read_link() {
        let target = folder.join(COPIES).join(target.file_name().unwrap_or_default());
        fs::remove_file(&best)?;
        if target.is_dir() {
            rename(&target, &best)?;
        }
    } else if best.is_dir() && Manifest::read(&best).is_err() {
        replace_followed_link(folder)?;
    }
    // If there is no room for this now, it is planned again once the run is watched.
    let _ = detach(folder, BEST, 0);
    Ok(())
}

/// A state folder that was copied with its links followed has the best twice.
fn replace_followed_link(folder: &Path) -> Result<()> {
    let best = folder.join(BEST);
    let Ok(found) = describe(&best, Default::default()) else { return Ok(()) };
    let mut manifests = names_in(folder).into_iter().filter_map(|name| Manifest::read(&folder.join(name)).ok());
    match manifests.find(|twin| twin.content == found.content) {
        Some(twin) => Manifest { checkpoint: twin.checkpoint, source_stamp: twin.source_stamp, ..found }.write(&best),
        None => Ok(()),
    }
}

fn describe(copy: &Path, (checkpoint, source_stamp): (CheckpointId, Stamp)) -> Result<Manifest> {
    let model = layout::latest(copy);
    let found = Checkpoint::inspect(&model)?;
    let tensors = weights::open(&found)?;
    let all = files::children(copy)
        .into_iter()
        .flat_map(|path| if path.is_dir() { files::children(&path) } else { vec![path] });
    let record =
        |path: std::path::PathBuf| FileRecord::of(copy, path.strip_prefix(copy)?.to_owned(), found.is_weights(&path));
    Ok(Manifest {
        step: found.step.filter(|_| !found.logged.is_empty() || model != copy).unwrap_or(0),
        checkpoint,
        fingerprint: weights::fingerprint(&tensors)?,
        content: Some(weights::content_hash_on_this_thread(&tensors)?),
        source_stamp,
        model: model.strip_prefix(copy).ok().filter(|_| model != copy).map(|file| AnyPath(file.to_owned())),
        is_clone: false,
        files: all.map(record).collect::<Result<_>>()?,
    })
}
