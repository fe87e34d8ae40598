//! Doing what `control` has decided about a run's copies. Each step leaves the folder whole, wherever the daemon dies.
//!
//! A run's folder has `best`, any other copies under `copies`, and a file `owner`. Each copy has a manifest.

mod format_1;
mod location;
mod manifest;
mod transfer;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use location::is_kept_folder;

use crate::control::{BEST, COPIES, Chore, Condition, CopySource, KeepOrder, KeptCopy, Soundness, Space, Stock};
use crate::fault::{Cause, Fault, refuse};
use crate::files;
use crate::layout::{Checkpoint, Stamped};
use crate::text::tokenizer_files;
use location::Location;
use manifest::{FileRecord, Manifest};
use transfer::Method;

/// Under `copies`: a copy that is being made, and one that is being deleted.
const DRAFT: &str = ".draft";
const TRASH: &str = ".trash";

pub fn carry_out(order: &KeepOrder) -> Stock {
    let mut location = Location::find(order);
    let done = location.settle(order).and_then(|()| do_chore(&mut location, order));
    let folder = location.folder().map(Path::to_owned);
    let copies = folder.as_deref().map(copies_in).unwrap_or_default();
    let mut strays = folder.as_deref().map(names_in).unwrap_or_default();
    strays.retain(|name| copies.iter().all(|copy| copy.name != *name));
    Stock {
        copies,
        strays,
        space: location.folder().or(order.wanted.as_deref()).and_then(space_at),
        folder,
        failure: done.err().map(|error| Fault::of(&error)),
    }
}

fn do_chore(location: &mut Location, order: &KeepOrder) -> Result<()> {
    let folder = match &order.chore {
        Chore::Copy { .. } | Chore::Link { .. } => location.make(order)?,
        _ => match location.folder() {
            Some(folder) => folder.to_owned(),
            None => return Ok(()),
        },
    };
    clear_debris(&folder)?;
    match &order.chore {
        Chore::TakeStock => Ok(()),
        Chore::Copy { original, leave_free } => make_copy(&folder, original, Method::Copy { leave_free: *leave_free }),
        Chore::Link { original } => make_copy(&folder, original, Method::Link),
        Chore::Detach { copy, leave_free } => detach(&folder, copy, *leave_free),
        Chore::Label { copy, content } => {
            let manifest = Manifest::read(&folder.join(copy))?;
            Manifest { content: Some(*content), ..manifest }.write(&folder.join(copy))
        }
        Chore::Promote { copy } => {
            let is_fit = |copy: KeptCopy| !copy.is_linked() && copy.soundness != Soundness::Damaged;
            if !manifest::examine(&folder, copy).is_some_and(is_fit) {
                refuse!(Changed, "{} is no longer as it was", folder.join(copy).display());
            }
            demote(&folder)?;
            rename(&folder.join(copy), &folder.join(BEST))
        }
        Chore::Demote => demote(&folder),
        Chore::Discard { copy, condition } => {
            if !holds(condition, &folder, copy) {
                refuse!(Changed, "{} may be needed after all", folder.join(copy).display());
            }
            discard(&folder, copy)
        }
        Chore::DiscardAll => {
            copies_in(&folder).iter().try_for_each(|copy| discard(&folder, &copy.name))?;
            location.give_up()
        }
    }
}

fn holds(condition: &Condition, folder: &Path, copy: &str) -> bool {
    match *condition {
        Condition::None => true,
        Condition::BestIs(checkpoint) => manifest::examine(folder, BEST).is_some_and(|best| {
            best.checkpoint == checkpoint && best.soundness != Soundness::Damaged && !best.is_linked()
        }),
        Condition::StillLinked => manifest::examine(folder, copy).is_some_and(|copy| copy.is_linked()),
        Condition::FreeBelow(bytes) => space_at(folder).is_some_and(|space| space.free < bytes),
    }
}

/// The names of all that may be a copy.
fn names_in(folder: &Path) -> Vec<String> {
    let others = files::children(&folder.join(COPIES)).into_iter().map(|path| files::name(&path));
    let others = others.filter(|name| ![DRAFT, TRASH].contains(&name.as_str())).map(|name| format!("{COPIES}/{name}"));
    others.chain(folder.join(BEST).symlink_metadata().is_ok().then(|| BEST.to_owned())).collect()
}

fn copies_in(folder: &Path) -> Vec<KeptCopy> {
    names_in(folder).iter().filter_map(|name| manifest::examine(folder, name)).collect()
}

fn space_at(path: &Path) -> Option<Space> {
    let (above, about) = path.ancestors().find_map(|above| Some((above, above.metadata().ok()?)))?;
    let figures = files::file_system(above)?;
    let bytes = |blocks: u64| blocks.saturating_mul(figures.f_frsize as u64);
    // Some file systems in user space give no figures at all.
    let (free, total) = if figures.f_blocks == 0 {
        (u64::MAX / 4, u64::MAX / 4)
    } else {
        (bytes(figures.f_bavail), bytes(figures.f_blocks))
    };
    Some(Space { device: about.dev(), free, total })
}

/// A name under `copies` that is free.
fn new_place(folder: &Path, name: &str) -> PathBuf {
    let names = [name.to_owned()].into_iter().chain((2..).map(|number| format!("{name}-{number}")));
    names
        .map(|name| folder.join(COPIES).join(name))
        .find(|path| path.symlink_metadata().is_err())
        .expect("some name is free")
}

/// For whatever is in `copy`: a copy of ours, or something that the user put in its place.
fn new_place_for(folder: &Path, copy: &Path) -> PathBuf {
    new_place(folder, &Manifest::read(copy).map_or("yours".into(), |manifest| format!("step-{}", manifest.step)))
}

/// It has reached the disk when this returns.
fn rename(from: &Path, to: &Path) -> Result<()> {
    let renamed = fs::create_dir_all(files::parent(to)).and_then(|()| fs::rename(from, to));
    renamed.with_context(|| format!("cannot move {} to {}", from.display(), to.display()))?;
    transfer::sync_folder(files::parent(to));
    Ok(())
}

fn demote(folder: &Path) -> Result<()> {
    let best = folder.join(BEST);
    if best.symlink_metadata().is_ok() { rename(&best, &new_place_for(folder, &best)) } else { Ok(()) }
}

fn discard(folder: &Path, copy: &str) -> Result<()> {
    rename(&folder.join(copy), &folder.join(COPIES).join(TRASH))?;
    clear_debris(folder)
}

/// Deletes an unfinished copy, and a discarded one but for any files that the user has added to it.
fn clear_debris(folder: &Path) -> Result<()> {
    let [draft, trash] = [DRAFT, TRASH].map(|name| folder.join(COPIES).join(name));
    if draft.exists() {
        fs::remove_dir_all(&draft).with_context(|| format!("cannot delete {}", draft.display()))?;
    }
    if !trash.exists() {
        return Ok(());
    }
    let mut name = "yours".to_owned();
    if let Ok(manifest) = Manifest::read(&trash) {
        name = format!("yours-from-step-{}", manifest.step);
        manifest.delete_all(&trash)?;
    }
    if fs::remove_dir(&trash).is_err() { rename(&trash, &new_place(folder, &name)) } else { Ok(()) }
}

/// The files that the trainer's own library needs, each with its name in the copy and whether it holds weights.
fn files_to_copy(checkpoint: &Checkpoint, original: &CopySource) -> Vec<(PathBuf, PathBuf, bool)> {
    let own = checkpoint.model_files().into_iter();
    let mut all: Vec<_> = own.map(|(name, path)| (name, checkpoint.is_weights(&path), path)).collect();
    let settings = &original.settings;
    let config = checkpoint.borrowed_config(settings.model_config.as_deref(), settings.base.as_deref());
    let tokenizer = tokenizer_files(checkpoint, settings.tokenizer.as_deref().or(config.as_deref().map(files::parent)));
    for (name, path) in tokenizer.into_iter().chain(config.map(|path| ("config.json".into(), path))) {
        if all.iter().all(|(known, ..)| *known != name) {
            all.push((name, false, path));
        }
    }
    // Once the last file is open, the trainer's deleting it no longer matters.
    all.sort_by_key(|(_, is_weights, _)| *is_weights);
    all.into_iter().map(|(name, is_weights, path)| (name, path, is_weights)).collect()
}

fn make_copy(folder: &Path, original: &CopySource, method: Method) -> Result<()> {
    let has_changed = || Stamped::checkpoint(&original.path).stamp != original.stamp;
    let draft = folder.join(COPIES).join(DRAFT);
    let fill = || {
        let checkpoint = Checkpoint::inspect(&original.path)?;
        let sources = files_to_copy(&checkpoint, original);
        let states = sources.iter().map(|(_, path, _)| transfer::state_of(path)).collect::<Result<Vec<_>>>()?;
        if has_changed() {
            refuse!(Changed, "{} has changed", original.path.display());
        }
        let is_folder = checkpoint.weights.first() != Some(&original.path);
        let mut manifest =
            Manifest::new(original, (!is_folder).then(|| original.path.file_name().unwrap_or_default().into()));
        for ((name, path, is_weights), state) in sources.into_iter().zip(states) {
            let method = if is_weights { method } else { Method::Copy { leave_free: 0 } };
            manifest.is_clone |= transfer::duplicate(&path, state, &draft.join(&name), method)? && is_weights;
            manifest.files.push(FileRecord::of(&draft, name, is_weights)?);
        }
        manifest.write(&draft)
    };
    if let Err(error) = fill() {
        let _ = fs::remove_dir_all(&draft);
        // Any error may come of the trainer's deleting or rewriting it meanwhile.
        return Err(if has_changed() { Fault::new(Cause::Changed, format!("{error:#}")).into() } else { error });
    }
    rename(&draft, &new_place(folder, &format!("step-{}", original.step)))
}

/// A file keeps its size and its time, so the manifest holds after each one.
fn detach(folder: &Path, copy: &str, leave_free: u64) -> Result<()> {
    let (copy, draft) = (folder.join(copy), folder.join(COPIES).join(DRAFT));
    let replace_each = || {
        for file in Manifest::read(&copy)?.files {
            let (path, own) = (copy.join(&file.name.0), draft.join(&file.name.0));
            if path.metadata()?.nlink() > 1 {
                transfer::duplicate(&path, transfer::state_of(&path)?, &own, Method::Copy { leave_free })?;
                rename(&own, &path)?;
            }
        }
        Ok(())
    };
    let replaced = replace_each();
    let _ = fs::remove_dir_all(&draft);
    replaced
}
