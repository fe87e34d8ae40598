//! Run folders, kept copies and free space, with the scanner and the keeper that work on them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use stepwatch::control::*;
use stepwatch::fault::{Cause, Fault};
use stepwatch::record::*;

use crate::trainer::{INTERVAL, Style, Weights};
use crate::world::{Outcome, World};

#[derive(Clone, Debug)]
pub struct File {
    /// It holds the last of these.
    pub lineage: Rc<Vec<Weights>>,
    pub is_whole: bool,
    pub inode: u64,
    pub stamp: u64,
    pub saved_at: f64,
}

impl File {
    pub fn weights(&self) -> Weights {
        *self.lineage.last().unwrap()
    }
}

#[derive(Clone, Debug)]
pub struct Folder {
    pub birth: u64,
    /// By the step in their names, which is 0 for none.
    pub files: BTreeMap<u64, File>,
}

#[derive(Clone, Debug)]
pub struct Copy {
    pub name: String,
    pub source: CopySource,
    pub inode: u64,
    pub soundness: Soundness,
}

impl Copy {
    pub fn weights(&self) -> Weights {
        Weights::of(self.source.fingerprint)
    }
}

#[derive(Debug, Default)]
pub struct KeptFolder {
    pub path: PathBuf,
    pub copies: Vec<Copy>,
}

#[derive(Default)]
pub struct Disk {
    pub folders: BTreeMap<PathBuf, Folder>,
    /// By their owners' marks.
    pub kept: BTreeMap<String, KeptFolder>,
    /// What is free on the disk of the copies, when someone else has filled it. It is then a count of checkpoints.
    pub free_when_full: Option<(f64, usize)>,
    last_number: u64,
}

impl Disk {
    /// For an inode, a stamp or a birth.
    pub fn number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }

    pub fn files(&self) -> impl Iterator<Item = &File> {
        self.folders.values().flat_map(|folder| folder.files.values())
    }

    pub fn copies(&self) -> impl Iterator<Item = &Copy> {
        self.kept.values().flat_map(|folder| &folder.copies)
    }

    pub fn is_linked(&self, copy: &Copy) -> bool {
        self.files().any(|file| file.inode == copy.inode)
    }

    pub fn own_copies(&self) -> impl Iterator<Item = &Copy> {
        self.copies().filter(|copy| copy.soundness != Soundness::Damaged && !self.is_linked(copy))
    }

    pub fn trainer_has(&self, weights: Weights) -> bool {
        self.files().any(|file| file.is_whole && file.weights() == weights)
    }

    pub fn unlinked_copies(&self) -> usize {
        self.copies().filter(|copy| !self.is_linked(copy)).count()
    }
}

fn changed(what: &str) -> Fault {
    Fault::new(Cause::Changed, what)
}

impl World {
    fn name_step(&self, step: u64) -> u64 {
        if self.climate.style == Style::OneFile { 0 } else { step }
    }

    /// A file that is there is written over in place, which reaches every hard link to it.
    pub fn write(&mut self, folder: &Path, mut file: File) {
        let (name, number) = (self.name_step(file.weights().step), self.disk.number());
        let files = &mut self
            .disk
            .folders
            .entry(folder.to_owned())
            .or_insert(Folder { birth: number, files: BTreeMap::new() })
            .files;
        file.inode = files.get(&name).map_or(number, |old| old.inode);
        file.stamp = number;
        file.saved_at = self.now + self.file_clock;
        for copy in
            self.disk.kept.values_mut().flat_map(|kept| &mut kept.copies).filter(|copy| copy.inode == file.inode)
        {
            copy.soundness = Soundness::Damaged;
        }
        files.insert(name, file);
        self.note_file_event();
    }

    pub fn delete(&mut self, folder: &Path, weights: Weights) {
        if let Some(folder) = self.disk.folders.get_mut(folder) {
            folder.files.retain(|_, file| file.weights() != weights);
        }
        self.note_file_event();
    }

    /// In bytes, on the disk of the copies.
    pub fn free(&self) -> u64 {
        let Some((free, copies_then)) = self.disk.free_when_full else { return 1000 * self.climate.bytes.max(1 << 20) };
        ((free + copies_then as f64 - self.disk.unlinked_copies() as f64).max(0.0) * self.climate.bytes as f64) as u64
    }

    /// What a checkpoint takes with its optimizer.
    pub fn disk_bytes(&self) -> u64 {
        self.climate.bytes * 3 / 2
    }

    /// `seen` is the scanner's memory, of which there is none before its first look.
    pub fn look(&self, path: &Path, seen: &mut Option<BTreeMap<u64, (u64, u64)>>) -> Snapshot {
        let folder = self.disk.folders.get(path);
        let identity = folder.map(|folder| FolderIdentity { device: 1, birth: Some(folder.birth.into()) });
        let mut snapshot = Snapshot { whole: seen.is_none(), folder: identity, ..Snapshot::default() };
        let before = seen.take().unwrap_or_default();
        let mut now = BTreeMap::new();
        for (&name, file) in folder.iter().flat_map(|folder| &folder.files) {
            now.insert(name, (file.stamp, file.weights().fingerprint().0));
            if before.get(&name) != now.get(&name) {
                snapshot.changed.push(self.sighting(path.join(name.to_string()), name, file));
            }
        }
        snapshot.gone =
            before.keys().filter(|name| !now.contains_key(name)).map(|name| path.join(name.to_string())).collect();
        if snapshot.whole {
            snapshot.changed.iter_mut().for_each(|sighting| sighting.quiet_seconds = self.climate.dust);
        }
        *seen = Some(now);
        snapshot
    }

    fn sighting(&self, path: PathBuf, name: u64, file: &File) -> Sighting {
        let (weights, style) = (file.weights(), self.climate.style);
        let log = match style {
            Style::Logged => self.log_of(&file.lineage),
            Style::OneFile => self.log_of(&[weights]),
            Style::Bare => Vec::new(),
        };
        let contents = Contents {
            step: Some(weights.step),
            fingerprint: weights.fingerprint(),
            content: None,
            architecture: Architecture(1),
            start: match style {
                Style::OneFile if weights.branch == 0 => Start::Fresh(TrainerSettings(weights.experiment as u64)),
                Style::OneFile => Start::Resumed,
                _ => Start::Unknown,
            },
            log: Log::new(log, None),
            log_is_whole: style == Style::Logged,
            log_predates_weights: false,
            spared_step: None,
            facts: Facts {
                last_step: Some(self.experiments[weights.experiment].last_step),
                save_steps: (style == Style::Logged).then_some(INTERVAL),
                objective: if self.climate.has_pairs { Objective::Dpo(None) } else { Objective::CrossEntropy },
                ..Facts::default()
            },
            model_bytes: self.climate.bytes,
        };
        Sighting {
            path,
            stamp: Stamp(file.stamp),
            saved_at: file.saved_at,
            quiet_seconds: 0.0,
            named_step: (name > 0).then_some(name),
            series: Series(1),
            is_final: false,
            completion: if file.is_whole && style == Style::Logged { Completion::Sealed } else { Completion::Unmarked },
            disk_bytes: self.disk_bytes(),
            contents: if file.is_whole { Ok(contents) } else { Err(Fault::new(Cause::Incomplete, "it is cut short")) },
        }
    }

    fn file_at(&self, path: &Path, stamp: Stamp) -> Option<&File> {
        let name: u64 = path.file_name()?.to_str()?.parse().ok()?;
        self.disk.folders.get(path.parent()?)?.files.get(&name).filter(|file| file.stamp == stamp.0 && file.is_whole)
    }

    /// What a worker would find there, and whether it is a copy.
    pub fn read(&self, path: &Path, stamp: Stamp) -> Option<(Weights, bool)> {
        let copy = || {
            let kept = self.disk.kept.values().find(|kept| path.starts_with(&kept.path))?;
            kept.copies.iter().find(|copy| {
                kept.path.join(&copy.name) == path && copy.soundness == Soundness::Intact && copy.inode == stamp.0
            })
        };
        self.file_at(path, stamp).map(|file| (file.weights(), false)).or_else(|| Some((copy()?.weights(), true)))
    }

    /// With `is_cut_off`, the daemon dies part of the way through.
    pub fn keep(&mut self, order: &KeepOrder, is_cut_off: bool) -> Outcome<Stock> {
        if let Some(wanted) = order.wanted.as_ref().filter(|_| order.chore != Chore::DiscardAll) {
            self.check_place_of_copies(wanted)?;
            let is_taken = self.disk.kept.iter().any(|(owner, kept)| *owner != order.owner && kept.path == *wanted);
            let place = if is_taken { wanted.with_added_extension(&order.owner) } else { wanted.clone() };
            if matches!(order.chore, Chore::Copy { .. } | Chore::Link { .. }) {
                self.disk.kept.entry(order.owner.clone()).or_default();
            }
            self.disk.kept.entry(order.owner.clone()).and_modify(|kept| kept.path = place);
        }
        let failure = match self.disk.kept.contains_key(&order.owner) {
            true => self.do_chore(order, is_cut_off)?.err(),
            false => None,
        };
        let kept = self.disk.kept.get(&order.owner);
        let describe = |copy: &Copy| KeptCopy {
            name: copy.name.clone(),
            checkpoint: copy.source.checkpoint,
            step: copy.source.step,
            fingerprint: copy.source.fingerprint,
            content: copy.source.content,
            source_stamp: copy.source.stamp,
            model: kept.unwrap().path.join(&copy.name),
            stamp: Stamp(copy.inode),
            bytes: self.climate.bytes,
            sharing: if self.disk.is_linked(copy) { Sharing::Linked } else { Sharing::Nothing },
            soundness: copy.soundness,
        };
        Ok(Stock {
            strays: Vec::new(),
            folder: kept.map(|kept| kept.path.clone()),
            copies: kept.iter().flat_map(|kept| &kept.copies).map(describe).collect(),
            space: Some(Space {
                device: if self.climate.shares_disk { 1 } else { 2 },
                free: self.free(),
                total: 10 * self.climate.bytes,
            }),
            failure,
        })
    }

    fn do_chore(&mut self, order: &KeepOrder, is_cut_off: bool) -> Outcome<Result<(), Fault>> {
        let number = self.disk.number();
        let mut copies = self.disk.kept[&order.owner].copies.clone();
        let find = |copies: &[Copy], name: &str| copies.iter().position(|copy| copy.name == name);
        let other_name = format!("copies/{number}");
        let no_room = || Fault::new(Cause::Other, "there is no room");
        match &order.chore {
            Chore::TakeStock => {}
            Chore::Copy { .. } | Chore::Link { .. } | Chore::Detach { .. } if is_cut_off => {}
            Chore::Copy { leave_free, .. } | Chore::Detach { leave_free, .. }
                if self.free() < self.climate.bytes + leave_free =>
            {
                return Ok(Err(no_room()));
            }
            Chore::Copy { original, .. } | Chore::Link { original } => {
                let Some(file) = self.file_at(&original.path, original.stamp) else {
                    return Ok(Err(changed("it has gone")));
                };
                let is_link = matches!(order.chore, Chore::Link { .. });
                let inode = if is_link { file.inode } else { number };
                copies.push(Copy {
                    name: other_name,
                    source: (**original).clone(),
                    inode,
                    soundness: Soundness::Intact,
                });
                self.tally.count(if is_link { "hard link" } else { "copy" });
            }
            Chore::Detach { copy, .. } => {
                let Some(index) = find(&copies, copy) else { return Ok(Err(changed("it has gone"))) };
                copies[index].inode = number;
                self.tally.count("copy");
            }
            Chore::Label { copy, content } => {
                find(&copies, copy).into_iter().for_each(|index| copies[index].source.content = Some(*content));
            }
            Chore::Promote { copy } => {
                // The keeper checks only what may have changed since it last looked, so a link is the planner's to avoid.
                let Some(index) = find(&copies, copy).filter(|&index| copies[index].soundness != Soundness::Damaged)
                else {
                    return Ok(Err(changed("it is not as it was")));
                };
                find(&copies, BEST).into_iter().for_each(|best| copies[best].name.clone_from(&other_name));
                if !is_cut_off {
                    copies[index].name = BEST.into();
                }
            }
            Chore::Demote => find(&copies, BEST).into_iter().for_each(|best| copies[best].name.clone_from(&other_name)),
            Chore::Discard { copy, condition } => {
                let Some(index) = find(&copies, copy) else { return Ok(Err(changed("it has gone"))) };
                let holds = match *condition {
                    Condition::None => true,
                    Condition::BestIs(id) => find(&copies, BEST).map(|best| &copies[best]).is_some_and(|best| {
                        best.source.checkpoint == id
                            && best.soundness != Soundness::Damaged
                            && !self.disk.is_linked(best)
                    }),
                    Condition::StillLinked => self.disk.is_linked(&copies[index]),
                    Condition::FreeBelow(bytes) => self.free() < bytes,
                };
                if !holds {
                    return Ok(Err(changed("it may be needed")));
                }
                self.check_deletion(&order.owner, &copies.remove(index))?;
            }
            Chore::DiscardAll => {
                self.check_forgetting(&order.owner)?;
                copies.truncate(usize::from(is_cut_off));
            }
        }
        self.disk.kept.get_mut(&order.owner).unwrap().copies = copies;
        if order.chore == Chore::DiscardAll && !is_cut_off {
            self.disk.kept.remove(&order.owner);
        }
        Ok(Ok(()))
    }
}
