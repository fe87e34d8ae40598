//! A cheap sign that says when files need another look.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{dcp, hf, nanochat};
use crate::files;
use crate::record::Stamp;

/// What the file system says of some files.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stamped {
    /// Inodes and change times are left out: a hard link or a remount alters them without altering the file.
    pub stamp: Stamp,
    /// Unix time of the last write, which a copy may have been given by its original.
    pub modified: f64,
    /// Unix time of the last change of any kind, which nothing can set.
    pub changed: f64,
    pub bytes: u64,
}

impl Stamped {
    pub fn checkpoint(path: &Path) -> Self {
        Self::files(&watched_files(path))
    }

    pub fn files(paths: &[PathBuf]) -> Self {
        let mut stamped = Self { stamp: Stamp::default(), modified: 0.0, changed: 0.0, bytes: 0 };
        let mut seen = Vec::new();
        for path in paths {
            let (Ok(about), Some(name)) = (path.metadata(), path.file_name()) else { continue };
            let modified = about.mtime() as f64 + about.mtime_nsec() as f64 / 1e9;
            stamped.modified = stamped.modified.max(modified);
            stamped.changed = stamped.changed.max(about.ctime() as f64 + about.ctime_nsec() as f64 / 1e9);
            stamped.bytes = stamped.bytes.saturating_add(about.len());
            seen.push((name.as_bytes(), about.len(), about.mode(), modified));
        }
        Self { stamp: Stamp::of(&seen), ..stamped }
    }
}

/// The files of a checkpoint that bear on its numbers. Logs and optimizer files may change freely.
pub(super) fn watched_files(path: &Path) -> Vec<PathBuf> {
    if !path.is_dir() {
        return [path.to_owned()].into_iter().chain(nanochat::meta_path(path).filter(|meta| meta.exists())).collect();
    }
    let mut paths = files::children(path);
    paths.retain(|path| {
        let name = files::name(path);
        hf::is_model_file(&name) || dcp::is_model_file(&name)
    });
    paths
}
