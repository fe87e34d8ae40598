//! Finding a run's folder of copies by its owner's mark, and moving it when the run's name or `keep_dir` changes.

use std::fs;
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{DRAFT, clear_debris, format_1, names_in, new_place_for, rename, transfer};
use crate::control::{COPIES, Chore, KEPT_APART, KeepOrder};
use crate::fault::refuse;
use crate::files;

const OWNER: &str = "owner";

/// How the owner's mark begins.
const MARK: &str = "stepwatch run ";

/// In a folder whose copies are on their way from another. It holds that one's path.
const MOVING_FROM: &str = "moving-from";

pub struct Location {
    folder: Option<PathBuf>,
}

/// Whether it is some run's folder of copies.
pub fn is_kept_folder(folder: &Path) -> bool {
    folder.join(OWNER).is_file() && folder.join(COPIES).is_dir()
}

fn is_ours(folder: &Path, order: &KeepOrder) -> bool {
    match files::read_text(&folder.join(OWNER)) {
        Ok(mark) if mark.starts_with(MARK) => mark[MARK.len()..].trim() == order.owner,
        Ok(_) => format_1::is_ours(folder, order),
        Err(_) => false,
    }
}

fn mark(folder: &Path, order: &KeepOrder) -> Result<()> {
    write_note(&folder.join(OWNER), format!("{MARK}{}\n", order.owner).as_bytes())
}

fn write_note(path: &Path, bytes: &[u8]) -> Result<()> {
    files::write_with(path, |file| Ok(file.write_all(bytes).and_then(|()| file.sync_all())?))
}

/// Where the folder may be, the likeliest first. Its plain name may be someone else's, or lead into a run folder.
fn places(order: &KeepOrder) -> Vec<PathBuf> {
    let Some(wanted) = &order.wanted else { return Vec::new() };
    let apart = files::parent(wanted).join(KEPT_APART).join(wanted.file_name().unwrap_or_default());
    let overlaps_a_run = |place: &PathBuf| {
        let place = files::canonical(place);
        order.run_folders.iter().any(|run| place.starts_with(run) || run.starts_with(&place))
    };
    let Some(plain) = [wanted.clone(), apart].into_iter().find(|place| !overlaps_a_run(place)) else {
        return Vec::new();
    };
    vec![plain.clone(), plain.with_added_extension(&order.owner)]
}

/// The first place that is ours or is free. Other runs may have their folders within it, as `a/out` is within `a`.
fn best_place(order: &KeepOrder) -> Result<PathBuf> {
    let is_free = |place: &Path| {
        let is_harmless = |child: &PathBuf| {
            is_kept_folder(child) || child.ends_with(MOVING_FROM) || files::name(child).starts_with(".tmp")
        };
        !place.is_symlink() && !place.is_file() && files::children(place).iter().all(is_harmless)
    };
    match places(order).into_iter().find(|place| is_ours(place, order) || is_free(place)) {
        Some(place) => Ok(place),
        None => {
            refuse!(Usage, "keep_dir leads into a run folder, where stepwatch never writes", advice = "give another")
        }
    }
}

impl Location {
    pub fn find(order: &KeepOrder) -> Self {
        let mut known = places(order).into_iter().chain(order.recorded.clone());
        let folder = known.find(|place| is_ours(place, order)).or_else(|| {
            let around = order.wanted.iter().chain(&order.recorded).filter(|_| order.search);
            around.flat_map(|place| files::children(files::parent(place))).find(|place| is_ours(place, order))
        });
        Self { folder }
    }

    pub fn folder(&self) -> Option<&Path> {
        self.folder.as_deref()
    }

    /// Brings the folder, if there is one, to the present format and to where it is wanted.
    pub fn settle(&mut self, order: &KeepOrder) -> Result<()> {
        let Some(folder) = self.folder.clone() else { return Ok(()) };
        if !files::read_text(&folder.join(OWNER))?.starts_with(MARK) {
            format_1::upgrade(&folder)?;
            mark(&folder, order)?;
        }
        if let Ok(from) = files::read_bytes(&folder.join(MOVING_FROM)) {
            self.finish_move(PathBuf::from(std::ffi::OsString::from_vec(from)), folder.clone(), order)?;
        }
        if order.wanted.is_none() || order.chore == Chore::DiscardAll {
            return Ok(());
        }
        let place = best_place(order)?;
        if files::canonical(&place) != files::canonical(&folder) {
            create(&place, order, Some(&folder))?;
            self.finish_move(folder, place, order)?;
        }
        Ok(())
    }

    /// The folder, made now if there is none.
    pub fn make(&mut self, order: &KeepOrder) -> Result<PathBuf> {
        if let Some(folder) = &self.folder {
            return Ok(folder.clone());
        }
        let place = best_place(order)?;
        create(&place, order, None)?;
        Ok(self.folder.insert(place).clone())
    }

    /// For a folder that has no copies left.
    pub fn give_up(&mut self) -> Result<()> {
        self.folder.take().map_or(Ok(()), |folder| remove(&folder))
    }

    /// `best` goes last, so that after a failure it is still where the run's record says.
    fn finish_move(&mut self, from: PathBuf, to: PathBuf, order: &KeepOrder) -> Result<()> {
        if is_ours(&from, order) {
            self.folder = Some(from.clone());
            clear_debris(&from)?;
            for name in names_in(&from) {
                move_copy(&from, &name, &to)?;
            }
            self.folder = Some(to.clone());
            remove(&from)?;
        }
        Ok(fs::remove_file(to.join(MOVING_FROM))?)
    }
}

fn create(folder: &Path, order: &KeepOrder, moving_from: Option<&Path>) -> Result<()> {
    let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(folder);
    made.with_context(|| format!("cannot make {}", folder.display()))?;
    if let Some(from) = moving_from {
        write_note(&folder.join(MOVING_FROM), from.as_os_str().as_bytes())?;
    }
    mark(folder, order)?;
    Ok(fs::create_dir_all(folder.join(COPIES))?)
}

/// Whatever else is in it stays.
fn remove(folder: &Path) -> Result<()> {
    let _ = fs::remove_dir(folder.join(COPIES));
    fs::remove_file(folder.join(OWNER)).with_context(|| format!("cannot delete {}", folder.join(OWNER).display()))?;
    let _ = fs::remove_dir(folder);
    Ok(())
}

fn move_copy(from: &Path, name: &str, to: &Path) -> Result<()> {
    let source = from.join(name);
    let target = Some(to.join(name)).filter(|target| target.symlink_metadata().is_err());
    let target = target.unwrap_or_else(|| new_place_for(to, &source));
    let crosses_devices = |error: &anyhow::Error| {
        error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::CrossesDevices)
    };
    match rename(&source, &target) {
        Err(error) if crosses_devices(&error) => {}
        renamed => return renamed,
    }
    let draft = to.join(COPIES).join(DRAFT);
    clear_debris(to)?;
    transfer::copy_folder(&source, &draft).inspect_err(|_| _ = fs::remove_dir_all(&draft))?;
    rename(&draft, &target)?;
    rename(&source, &from.join(COPIES).join(DRAFT))?;
    clear_debris(from)
}
