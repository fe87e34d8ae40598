//! A cheap sign that says when files need another look.

use std::collections::HashSet;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::search::{self, Found, Kind, Model};
use super::{dcp, deepspeed, fsdp, hf, nanochat};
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
    survey(path).watched
}

pub(super) struct Survey {
    pub watched: Vec<PathBuf>,
    /// Whether its weights are of a kind that cannot be read.
    pub is_unread: bool,
}

pub(super) fn survey(path: &Path) -> Survey {
    if !path.is_dir() {
        let meta = nanochat::meta_path(path).filter(|meta| meta.exists());
        return Survey { watched: [path.to_owned()].into_iter().chain(meta).collect(), is_unread: false };
    }
    let entries = files::children(path);
    let found = search::find(path, &entries);
    let mut paths = match &found {
        Found::Model(Model { folder, kind }) => {
            let inner = if folder == path { Vec::new() } else { model_files_among(files::children(folder)) };
            let weights = match kind {
                Kind::Adapter | Kind::Transformers | Kind::Dcp => Vec::new(),
                Kind::Fsdp(weights) => fsdp::model_files(weights),
                Kind::DeepSpeed(tag) => deepspeed::model_files(folder, tag),
                Kind::File(file) => watched_files(file),
            };
            [inner, weights].concat()
        }
        Found::Unread(unread) => unread.files.clone(),
        Found::Nothing => Vec::new(),
    };
    paths.extend(model_files_among(entries));
    // It has been merged in, and transformers would apply it again if it were in a copy.
    if matches!(found, Found::Model(Model { kind: Kind::Transformers, .. })) {
        paths.retain(|file| !hf::is_adapter_file(&files::name(file)));
    }
    let mut known = HashSet::new();
    paths.retain(|file| known.insert(file.clone()));
    Survey { watched: paths, is_unread: matches!(found, Found::Unread(_)) }
}

fn model_files_among(mut entries: Vec<PathBuf>) -> Vec<PathBuf> {
    entries.retain(|path| {
        let name = files::name(path);
        hf::is_model_file(&name) || dcp::is_model_file(&name)
    });
    entries
}
