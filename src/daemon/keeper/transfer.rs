//! Copying one file without getting in the trainer's way.

use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result};
use bytesize::ByteSize;

use crate::fault::refuse;
use crate::files;

/// Each piece is on the disk before the next is read. Writes that were left to the kernel would go out at its priority
/// and not at ours, and would push the trainer's data out of memory.
const PIECE_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy)]
pub enum Method {
    Copy { leave_free: u64 },
    Link,
}

/// A file's size and time of last write.
pub type FileState = (u64, SystemTime);

pub fn state_of(path: &Path) -> Result<FileState> {
    state(&path.metadata().with_context(|| format!("cannot read {}", path.display()))?)
}

fn state(about: &Metadata) -> Result<FileState> {
    Ok((about.len(), about.modified()?))
}

/// Fails unless `from` is in the state `expected` throughout. Returns whether the file system made a clone, which is
/// as good as a copy and as cheap as a link.
pub fn duplicate(from: &Path, expected: FileState, to: &Path, method: Method) -> Result<bool> {
    let cannot_write = || format!("cannot write {}", to.display());
    fs::create_dir_all(files::parent(to)).with_context(cannot_write)?;
    let (source, mut target) = (files::open(from)?, File::create(to).with_context(cannot_write)?);
    // SAFETY: both descriptors are open.
    let is_clone = unsafe { libc::ioctl(target.as_raw_fd(), libc::FICLONE, source.as_raw_fd()) } == 0;
    match method {
        _ if is_clone => {}
        Method::Copy { leave_free } => {
            copy(&source, &mut target, expected.0, leave_free, to).with_context(cannot_write)?
        }
        Method::Link => {
            fs::remove_file(to).and_then(|()| fs::hard_link(from.canonicalize()?, to)).with_context(cannot_write)?;
            return require_state(&to.metadata()?, expected, from).map(|()| false);
        }
    }
    require_state(&source.metadata()?, expected, from)?;
    drop(source);
    // Not every file system lets it be set.
    let _ = target.set_modified(expected.1);
    target.sync_all().with_context(cannot_write)?;
    Ok(is_clone)
}

fn require_state(about: &Metadata, expected: FileState, path: &Path) -> Result<()> {
    if state(about)? != expected {
        refuse!(Changed, "{} changed while it was being copied", path.display());
    }
    Ok(())
}

fn copy(source: &File, target: &mut File, bytes: u64, leave_free: u64, to: &Path) -> Result<()> {
    let mut left = bytes;
    while left > 0 {
        // Others write to the disk meanwhile.
        if super::space_at(to).is_some_and(|space| space.free < left.saturating_add(leave_free)) {
            refuse!(
                Other,
                "it would leave less than {} free",
                ByteSize(leave_free),
                advice = "free some, or move keep_dir"
            );
        }
        match std::io::copy(&mut source.take(PIECE_BYTES.min(left)), target)? {
            0 => refuse!(Changed, "the original has been cut short"),
            copied => left -= copied,
        }
        if bytes > PIECE_BYTES {
            target.sync_data()?;
            // SAFETY: the descriptor is open.
            unsafe { libc::posix_fadvise(target.as_raw_fd(), 0, 0, libc::POSIX_FADV_DONTNEED) };
        }
    }
    Ok(())
}

/// A folder with all that is in it, to another file system.
pub fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to).with_context(|| format!("cannot write {}", to.display()))?;
    for entry in from.read_dir().with_context(|| format!("cannot read {}", from.display()))? {
        let entry = entry?;
        let (path, target) = (entry.path(), to.join(entry.file_name()));
        match entry.file_type()? {
            kind if kind.is_symlink() => std::os::unix::fs::symlink(path.read_link()?, target)?,
            kind if kind.is_dir() => copy_folder(&path, &target)?,
            _ => _ = duplicate(&path, state_of(&path)?, &target, Method::Copy { leave_free: 0 })?,
        }
    }
    sync_folder(to);
    Ok(())
}

/// Not every file system can.
pub fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}
