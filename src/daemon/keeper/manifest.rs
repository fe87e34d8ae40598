//! The file in each copy that says what it is, and by which it is found changed or not.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::transfer::{self, FileState};
use crate::control::{CopySource, KeptCopy, Sharing, Soundness};
use crate::layout::{Checkpoint, Stamped};
use crate::record::{AnyPath, CheckpointId, ContentHash, Fingerprint, Stamp};
use crate::{files, weights};

const NAME: &str = "stepwatch.json";

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub step: u64,
    pub checkpoint: CheckpointId,
    pub fingerprint: Fingerprint,
    pub content: Option<ContentHash>,
    pub source_stamp: Stamp,
    /// The checkpoint's file, if it is not the folder itself.
    pub model: Option<AnyPath>,
    pub is_clone: bool,
    pub files: Vec<FileRecord>,
}

#[derive(Serialize, Deserialize)]
pub struct FileRecord {
    pub name: AnyPath,
    /// As it was when it was last looked into, and whether it was then as it had been copied.
    state: FileState,
    is_sound: bool,
    /// None for weights, which the manifest's own hashes stand for.
    hash: Option<ContentHash>,
}

impl FileRecord {
    pub fn of(copy: &Path, name: PathBuf, is_weights: bool) -> Result<Self> {
        let path = copy.join(&name);
        let hash = if is_weights { None } else { Some(hash_file(&path)?) };
        Ok(Self { name: AnyPath(name), state: transfer::state_of(&path)?, is_sound: true, hash })
    }
}

fn hash_file(path: &Path) -> Result<ContentHash> {
    Ok(ContentHash(xxhash_rust::xxh3::xxh3_64(&files::read_bytes(path)?)))
}

impl Manifest {
    pub fn new(original: &CopySource, model: Option<PathBuf>) -> Self {
        Self {
            step: original.step,
            checkpoint: original.checkpoint,
            fingerprint: original.fingerprint,
            content: original.content,
            source_stamp: original.stamp,
            model: model.map(AnyPath),
            is_clone: false,
            files: Vec::new(),
        }
    }

    pub fn read(copy: &Path) -> Result<Self> {
        // What a link leads to is not ours to change.
        ensure!(!copy.is_symlink(), "{} is a link", copy.display());
        let manifest: Self = files::read_json(&copy.join(NAME))?;
        let is_inside = |file: &FileRecord| file.name.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(manifest.files.iter().all(is_inside), "{} names a file outside its folder", copy.join(NAME).display());
        Ok(manifest)
    }

    pub fn write(&self, copy: &Path) -> Result<()> {
        files::write_with(&copy.join(NAME), |file| {
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            Ok(file.sync_all()?)
        })?;
        transfer::sync_folder(copy);
        Ok(())
    }

    /// Deletes the files that it lists, and then itself.
    pub fn delete_all(&self, copy: &Path) -> Result<()> {
        for name in self.files.iter().map(|file| &*file.name).chain([Path::new(NAME)]) {
            let path = copy.join(name);
            if path.symlink_metadata().is_ok() {
                fs::remove_file(&path).with_context(|| format!("cannot delete {}", path.display()))?;
            }
            if files::parent(&path) != copy {
                let _ = fs::remove_dir(files::parent(&path));
            }
        }
        Ok(())
    }

    fn model_in(&self, copy: &Path) -> PathBuf {
        self.model.as_ref().map_or(copy.to_owned(), |file| copy.join(&file.0))
    }

    /// Whether the weights are those that were copied. It reads all of them.
    fn has_its_weights(&self, copy: &Path, is_linked: bool) -> Result<bool> {
        let tensors = weights::open(&Checkpoint::inspect(&self.model_in(copy))?)?;
        Ok(match self.content {
            _ if weights::fingerprint(&tensors)? != self.fingerprint => false,
            Some(content) => weights::content_hash_on_this_thread(&tensors)? == content,
            // A link's time has changed because the trainer has written to it.
            None => !is_linked,
        })
    }
}

/// What the copy with this name is now; none if it is not one of ours. Only files whose size or time has changed are read.
pub fn examine(folder: &Path, name: &str) -> Option<KeptCopy> {
    let copy = folder.join(name);
    let mut manifest = Manifest::read(&copy).ok()?;
    let found: Vec<_> = manifest.files.iter().map(|file| copy.join(&file.name.0).metadata().ok()).collect();
    let is_linked = manifest
        .files
        .iter()
        .zip(&found)
        .any(|(file, about)| file.hash.is_none() && about.as_ref().is_some_and(|about| about.nlink() > 1));

    let (mut soundness, mut is_outdated, mut weights_check) = (Soundness::Intact, false, None);
    for (index, about) in found.iter().enumerate() {
        let state = about.as_ref().and_then(|about| Some((about.len(), about.modified().ok()?)));
        let file = &manifest.files[index];
        let is_sound = match (state, file.hash) {
            (None, _) => None,
            (Some(state), _) if state == file.state => Some(file.is_sound),
            (Some(_), Some(hash)) => hash_file(&copy.join(&file.name.0)).ok().map(|now| now == hash),
            (Some(_), None) => *weights_check.get_or_insert_with(|| manifest.has_its_weights(&copy, is_linked).ok()),
        };
        // What could not be read is not held against it for longer than that lasts.
        let file = &mut manifest.files[index];
        if let Some(now) = state.zip(is_sound).filter(|&now| now != (file.state, file.is_sound)) {
            (file.state, file.is_sound) = now;
            is_outdated = true;
        }
        match (is_sound, file.hash) {
            (Some(true), _) => {}
            (_, None) => soundness = Soundness::Damaged,
            (_, Some(_)) if soundness == Soundness::Intact => soundness = Soundness::Edited,
            (_, Some(_)) => {}
        }
    }
    if is_outdated {
        // If it cannot be written, the same is found again next time.
        let _ = manifest.write(&copy);
    }

    let model = manifest.model_in(&copy);
    Some(KeptCopy {
        name: name.to_owned(),
        checkpoint: manifest.checkpoint,
        step: manifest.step,
        fingerprint: manifest.fingerprint,
        content: manifest.content,
        source_stamp: manifest.source_stamp,
        stamp: Stamped::checkpoint(&model).stamp,
        model,
        bytes: found.iter().flatten().map(|about| about.len()).sum(),
        sharing: match (is_linked, manifest.is_clone) {
            (true, _) => Sharing::Linked,
            (false, true) => Sharing::Cloned,
            (false, false) => Sharing::Nothing,
        },
        soundness,
    })
}
