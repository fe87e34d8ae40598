//! One run's folder of copies: the best checkpoint, and those held until they are scored.
//!
//! Each copy is `copies/ROW-SOURCE-OWN`, named by its row and by the stamps of its source and of itself. `best` is a link to one.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result};
use bytesize::ByteSize;

use crate::config::Settings;
use crate::files;
use crate::layout::{self, Checkpoint, Stamp};
use crate::record::{AnyPath, digest};
use crate::store::file_system;
use crate::text::tokenizer_files;

pub const BEST: &str = "best";

/// A checkpoint to have a copy of.
#[derive(Clone, Debug, PartialEq)]
pub struct Item {
    pub row: i64,
    pub step: u64,
    pub path: PathBuf,
    pub stamp: String,
    /// Whether the trainer leaves its files alone once they are written, so that a hard link is as good as a copy.
    pub linkable: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Wish {
    pub best: Option<Item>,
    /// The most wanted first.
    pub held: Vec<Item>,
    /// The size of one checkpoint as the trainer writes it, optimizer included.
    pub checkpoint_bytes: u64,
    pub settings: Settings,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Copy {
    folder: PathBuf,
    pub source_stamp: String,
    /// What to give a worker, and its stamp.
    pub path: PathBuf,
    pub stamp: String,
}

/// What is on a shelf.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stock {
    /// By row.
    pub copies: HashMap<i64, Copy>,
    /// The row that `best` leads to.
    pub best: Option<i64>,
    /// Why a wish was not met.
    pub note: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shelf(pub PathBuf, String);

/// A run's name as a path that stays inside whatever folder it is joined to.
pub fn folder_name(run: &str) -> PathBuf {
    Path::new(run).components().filter(|part| matches!(part, Component::Normal(_))).collect()
}

impl Shelf {
    /// Named after the run, unless that folder is someone else's: several databases may share a `keep_dir`.
    pub fn new(keep_dir: &Path, name: &str, identity: &impl serde::Serialize) -> Self {
        let (plain, owner) = (keep_dir.join(folder_name(name)), digest(identity));
        let is_ours =
            files::read_text(&plain.join("owner")).map_or(files::children(&plain).is_empty(), |found| found == owner);
        Self(if is_ours { plain } else { plain.with_added_extension(&owner) }, owner)
    }

    pub fn stock(&self) -> Stock {
        let copy = |folder: PathBuf| {
            let (name, path) = (files::name(&folder), layout::latest(&folder));
            let [row, source_stamp, stamp] = name.split('-').collect::<Vec<_>>()[..] else { return None };
            // A hard link changes with its original.
            (Stamp::of_checkpoint(&path).digest == stamp).then_some(())?;
            Some((row.parse().ok()?, Copy { folder, source_stamp: source_stamp.into(), path, stamp: stamp.into() }))
        };
        let copies: HashMap<_, _> = files::children(&self.0.join("copies")).into_iter().filter_map(copy).collect();
        let target = self.0.join(BEST).read_link().map(|target| self.0.join(target)).ok();
        Stock {
            best: copies.iter().find(|(_, copy)| Some(&copy.folder) == target.as_ref()).map(|(&row, _)| row),
            copies,
            note: None,
        }
    }

    /// Makes the shelf hold what is wished, as far as the disk allows.
    pub fn arrange(&self, wish: &Wish) -> Stock {
        let mut stock = self.stock();
        let items: Vec<_> = wish.best.iter().chain(&wish.held).collect();
        // An earlier best stays until there is another to take its place.
        stock.copies.retain(|&row, copy| {
            items.iter().any(|item| item.row == row && item.stamp == copy.source_stamp) || stock.best == Some(row)
        });
        self.sweep(&stock);
        for (rank, item) in items.iter().enumerate() {
            let is_best = wish.best.as_ref() == Some(item);
            if stock.copies.get(&item.row).is_none_or(|copy| copy.source_stamp != item.stamp) {
                // Lesser copies make way for this one, the least wanted first.
                let mut lesser: Vec<_> = stock
                    .best
                    .filter(|_| is_best)
                    .into_iter()
                    .chain(items[rank + 1..].iter().map(|item| item.row))
                    .collect();
                let mut make_room = |bytes: u64| self.make_room(bytes, wish, &mut stock, &mut lesser);
                match self.copy(item, &wish.settings, &mut make_room) {
                    Ok(Some(copy)) => _ = stock.copies.insert(item.row, copy),
                    Ok(None) => {}
                    Err(error) => stock.note = Some(format!("Step {} could not be kept: {error:#}.", item.step)),
                }
            }
            if let Some(copy) = stock.copies.get(&item.row).filter(|_| is_best) {
                match self.link_best(&copy.folder) {
                    Ok(()) => stock.best = Some(item.row),
                    Err(error) => stock.note = Some(format!("Step {} could not be kept: {error}.", item.step)),
                }
            }
        }
        stock.copies.retain(|&row, _| items.iter().any(|item| item.row == row) || stock.best == Some(row));
        self.sweep(&stock);
        // The trainer may have filled the disk since, and a hard link takes room once its original is deleted.
        let mut all: Vec<_> = stock
            .best
            .into_iter()
            .chain(items.iter().map(|item| item.row))
            .filter(|row| stock.copies.contains_key(row))
            .collect();
        if !all.is_empty() {
            self.make_room(0, wish, &mut stock, &mut all);
        }
        stock
    }

    /// Gives up copies from the end of `lesser` until `bytes` can be written with room left for two checkpoints.
    fn make_room(&self, bytes: u64, wish: &Wish, stock: &mut Stock, lesser: &mut Vec<i64>) -> bool {
        let needed = wish.checkpoint_bytes.saturating_mul(2);
        loop {
            let free = self
                .0
                .ancestors()
                .find_map(file_system)
                .map_or(0, |about| about.f_bavail.saturating_mul(about.f_bsize as u64));
            if free >= needed.saturating_add(bytes) {
                return true;
            }
            stock.note = Some(format!(
                "Copies of checkpoints were given up, to leave room on {} for the trainer's next two ({}); free some, or move keep_dir.",
                self.0.display(),
                ByteSize(needed)
            ));
            let Some(row) = lesser.pop() else { return false };
            stock.copies.remove(&row);
            stock.best.take_if(|best| *best == row);
            self.sweep(stock);
        }
    }

    /// Deletes whatever is not in `stock`, unfinished copies included.
    fn sweep(&self, stock: &Stock) {
        let wanted = |folder: &PathBuf| stock.copies.values().any(|copy| copy.folder == *folder);
        files::children(&self.0.join("copies"))
            .iter()
            .filter(|folder| !wanted(folder))
            .for_each(|folder| _ = fs::remove_dir_all(folder));
        if !self.0.join(BEST).exists() {
            let _ = fs::remove_file(self.0.join(BEST));
        }
    }

    /// None if the checkpoint is no longer there as it was, or there is no room.
    fn copy(&self, item: &Item, settings: &Settings, make_room: &mut dyn FnMut(u64) -> bool) -> Result<Option<Copy>> {
        let unchanged = || Stamp::of_checkpoint(&item.path).digest == item.stamp;
        let Some(checkpoint) = Checkpoint::inspect(&item.path).ok().filter(|_| unchanged()) else { return Ok(None) };
        let mut sources: Vec<_> = checkpoint
            .model_files()
            .into_iter()
            .map(|path| (PathBuf::from(path.file_name().unwrap_or_default()), path))
            .collect();
        let config = settings
            .model_config
            .iter()
            .filter(|_| checkpoint.config.is_null())
            .map(|path: &AnyPath| ("config.json".into(), files::config_at(path)));
        for (name, path) in tokenizer_files(&checkpoint, settings.tokenizer.as_deref()).into_iter().chain(config) {
            sources.extend(sources.iter().all(|(known, _)| *known != name).then_some((name, path)));
        }
        if !make_room(sources.iter().filter_map(|(_, path)| Some(path.metadata().ok()?.len())).sum()) {
            return Ok(None);
        }

        let draft = self.0.join("copies/draft");
        fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0)
            .with_context(|| format!("cannot make {}", self.0.display()))?;
        fs::write(self.0.join("owner"), &self.1)?;
        let _ = fs::remove_dir_all(&draft);
        let copied = sources.iter().try_for_each(|(name, path)| {
            duplicate(path, &draft.join(name), item.linkable && checkpoint.weights.contains(path))
        });
        if !unchanged() {
            return Ok(None);
        }
        copied?;
        let stamp = Stamp::of_checkpoint(&layout::latest(&draft)).digest;
        let folder = draft.with_file_name(format!("{}-{}-{stamp}", item.row, item.stamp));
        fs::rename(&draft, &folder)?;
        Ok(Some(Copy { path: layout::latest(&folder), folder, source_stamp: item.stamp.clone(), stamp }))
    }

    fn link_best(&self, folder: &Path) -> std::io::Result<()> {
        let (target, draft) = (folder.strip_prefix(&self.0).unwrap_or(folder), self.0.join("best.new"));
        if self.0.join(BEST).read_link().is_ok_and(|now| now == target) {
            return Ok(());
        }
        let _ = fs::remove_file(&draft);
        std::os::unix::fs::symlink(target, &draft)?;
        fs::rename(draft, self.0.join(BEST))
    }
}

/// A reflink, else a hard link if that is safe, else a copy.
fn duplicate(from: &Path, to: &Path, linkable: bool) -> Result<()> {
    fs::create_dir_all(files::parent(to))?;
    let (mut source, mut target) = (files::open(from)?, File::create(to)?);
    // SAFETY: both descriptors are open.
    if unsafe { libc::ioctl(target.as_raw_fd(), libc::FICLONE, source.as_raw_fd()) } != 0 {
        let link = to.with_added_extension("link");
        if linkable && fs::hard_link(from.canonicalize()?, &link).is_ok() {
            return Ok(fs::rename(link, to)?);
        }
        std::io::copy(&mut source, &mut target).with_context(|| format!("cannot write {}", to.display()))?;
    }
    drop(source);
    Ok(target.sync_all()?)
}
