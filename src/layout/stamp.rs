//! A cheap fingerprint that says when files need another look.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{dcp, hf, nanochat};
use crate::files;
use crate::record::digest;

/// Names, sizes, permissions and modification times. Inodes and change times are left out:
/// a hard link or a remount alters them without altering the file.
#[derive(Clone, Debug, PartialEq)]
pub struct Stamp {
    pub digest: String,
    /// Unix time of the last write.
    pub modified: f64,
}

impl Stamp {
    pub fn of_checkpoint(path: &Path) -> Self {
        Self::of_files(&watched_files(path))
    }

    pub fn of_files(paths: &[PathBuf]) -> Self {
        let seen: Vec<_> = paths
            .iter()
            .filter_map(|path| {
                let about = path.metadata().ok()?;
                let modified = about.mtime() as f64 + about.mtime_nsec() as f64 / 1e9;
                Some((path.file_name()?.as_bytes(), about.len(), about.mode(), modified))
            })
            .collect();
        Self { digest: digest(&seen), modified: seen.iter().map(|file| file.3).fold(0.0, f64::max) }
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
