//! Looking at a run folder. Apart from copying and scoring, nothing else reads a trainer's files.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::control::{Completion, Contents, FolderIdentity, Log, Sighting, Snapshot};
use crate::fault::{Fault, refuse};
use crate::layout::{self, Candidate, Checkpoint, Stamped};
use crate::record::{Fingerprint, Logged, Series, Stamp, now};
use crate::{files, weights};

/// In a folder with more checkpoints than this, a file event has only its own path looked at.
const LISTED_EACH_TIME: usize = 200;

/// What it remembers between looks, so that only what has changed is read and reported.
pub struct Scanner {
    folder: PathBuf,
    seen: BTreeMap<PathBuf, Seen>,
    unfinished: BTreeSet<PathBuf>,
    has_looked: bool,
    /// Whether any checkpoint here has been the Trainer's, whose saves end with its state.
    is_trainers: bool,
    /// The highest checkpoint that has been read, whose optimizer may have been written since.
    newest: Option<(u64, PathBuf, Series)>,
}

struct Seen {
    stamped: Stamped,
    completion: Completion,
    /// Of all its files, while more of them may be on their way.
    activity: Option<Stamp>,
    outcome: Result<Fingerprint, Fault>,
}

/// Which part of the folder to look at.
#[derive(Default)]
pub struct Scope {
    pub is_whole_folder: bool,
    /// Where file events have been.
    pub touched: BTreeSet<PathBuf>,
    /// Checkpoints to report again, with the hash of all their weights.
    pub to_hash: BTreeSet<PathBuf>,
}

impl Scanner {
    pub fn new(folder: PathBuf) -> Self {
        Self {
            folder,
            seen: BTreeMap::new(),
            unfinished: BTreeSet::new(),
            has_looked: false,
            is_trainers: false,
            newest: None,
        }
    }

    /// Whether a numbered checkpoint has been read here. Until then, the runs may turn out to be further down.
    pub fn has_checkpoints(&self) -> bool {
        self.newest.is_some() && !self.seen.is_empty()
    }

    /// Whether a save seems to be under way.
    pub fn is_awaiting(&self) -> bool {
        !self.unfinished.is_empty()
    }

    /// Equal to [`glance`] for as long as the folder stays as it was last seen.
    pub fn summary(&self) -> Stamp {
        summary(self.seen.iter().map(|(path, seen)| (path, seen.stamped)))
    }

    pub fn look(&mut self, scope: &Scope) -> Snapshot {
        let mut snapshot = Snapshot { whole: !self.has_looked, folder: identity(&self.folder), ..Snapshot::default() };
        let candidates = match self.few_candidates(scope).filter(|_| snapshot.folder.is_some()) {
            Some((candidates, gone)) => {
                snapshot.gone = gone;
                candidates
            }
            None => {
                let candidates = layout::candidates(&self.folder);
                let present: BTreeSet<_> = candidates.iter().map(|candidate| &candidate.path).collect();
                snapshot.gone = self.seen.keys().filter(|path| !present.contains(path)).cloned().collect();
                candidates
            }
        };
        for path in &snapshot.gone {
            self.seen.remove(path);
            self.unfinished.remove(path);
        }
        self.is_trainers &= !self.seen.is_empty();
        self.is_trainers |= candidates.iter().any(|candidate| candidate.is_trainers);

        // The newest goes first, since its log holds those of the others.
        let (mut longest_log, mut previous_bytes) = (None, None);
        for candidate in candidates.iter().rev() {
            let Some(mut sighting) =
                self.examine(candidate, scope.to_hash.contains(&candidate.path), longest_log.as_ref())
            else {
                continue;
            };
            if let Ok(contents) = &sighting.contents {
                if longest_log.as_ref().is_none_or(|longest: &Log| !longest.starts_with(&contents.log)) {
                    longest_log = Some(contents.log.clone());
                }
                let previous = || self.newest.as_ref().map_or(0, |(_, path, _)| layout::disk_bytes(path));
                sighting.disk_bytes = sighting.disk_bytes.max(*previous_bytes.get_or_insert_with(previous));
            }
            snapshot.changed.push(sighting);
        }
        let read = snapshot.changed.iter().filter(|sighting| sighting.contents.is_ok());
        let newest =
            read.filter_map(|sighting| Some((sighting.named_step?, sighting.path.clone(), sighting.series))).max();
        self.newest = newest.or(self.newest.take());
        self.has_looked = true;
        snapshot
    }

    /// What is at the touched and the unfinished paths, and which of them are gone; none if the folder must be listed.
    fn few_candidates(&self, scope: &Scope) -> Option<(Vec<Candidate>, Vec<PathBuf>)> {
        let (_, newest, series) =
            self.newest.as_ref().filter(|_| !scope.is_whole_folder && self.seen.len() > LISTED_EACH_TIME)?;
        let (mut candidates, mut gone) = (Vec::new(), Vec::new());
        for path in scope.touched.iter().chain(&self.unfinished).chain(&scope.to_hash).collect::<BTreeSet<_>>() {
            if layout::series(path) != *series || path.parent() != newest.parent() || path.is_symlink() {
                return None;
            }
            match layout::numbered_candidate(path) {
                Some(candidate) => candidates.push(candidate),
                None => gone.extend(self.seen.contains_key(path).then(|| path.clone())),
            }
        }
        candidates.sort_by_key(|candidate| candidate.step);
        Some((candidates, gone))
    }

    /// None if there is nothing new to say of it.
    fn examine(&mut self, candidate: &Candidate, with_hash: bool, longer_log: Option<&Log>) -> Option<Sighting> {
        let (path, completion) = (&candidate.path, self.completion(candidate));
        let is_open_folder = candidate.is_folder && candidate.step.is_some();
        let all_files = || Stamped::files(&[vec![path.clone()], files::children(path)].concat());
        let before = self.seen.get(path);
        let is_as_before = |before: &Seen| {
            before.stamped.stamp == candidate.stamped.stamp
                && before.completion == completion
                && before.activity.is_none_or(|activity| activity == all_files().stamp)
                && !with_hash
        };
        let is_unchanged = before.is_some_and(is_as_before);
        // A failure to read may pass with no change to the files.
        if is_unchanged && before.is_some_and(|before| before.stamped == candidate.stamped && before.outcome.is_ok()) {
            return None;
        }

        let contents = read(candidate, with_hash, longer_log).map_err(|error| Fault::of(&error));
        let may_be_unfinished = completion == Completion::AwaitsState || contents.is_err();
        let is_active = is_open_folder
            && (may_be_unfinished || contents.as_ref().is_ok_and(|contents| contents.log_predates_weights));
        let activity = is_active.then(all_files);
        let outcome = contents.as_ref().map(|contents| contents.fingerprint).map_err(Fault::clone);
        let is_news = !is_unchanged || before.is_none_or(|before| before.outcome != outcome);
        let seen = Seen { stamped: candidate.stamped, completion, activity: activity.map(|all| all.stamp), outcome };
        self.seen.insert(path.clone(), seen);
        // A copy may bring old modification times with it. After the first look, a change is seen as it happens.
        let put_here = path.symlink_metadata().map_or(0.0, |about| about.ctime() as f64);
        let changed = activity.map_or(put_here, |all| all.changed).max(candidate.stamped.changed);
        let age = (now() - changed).max(0.0);
        if may_be_unfinished && (is_news && self.has_looked || age < 600.0) {
            self.unfinished.insert(path.clone());
        } else {
            self.unfinished.remove(path);
        }
        is_news.then(|| Sighting {
            path: path.clone(),
            stamp: candidate.stamped.stamp,
            saved_at: if candidate.is_empty { now() } else { candidate.stamped.modified },
            quiet_seconds: if self.has_looked { 0.0 } else { age },
            named_step: candidate.step,
            series: layout::series(path),
            is_final: candidate.is_final,
            completion,
            disk_bytes: if candidate.step.is_some() { layout::disk_bytes(path) } else { candidate.stamped.bytes },
            contents,
        })
    }

    fn completion(&self, candidate: &Candidate) -> Completion {
        match candidate {
            Candidate { sealed: true, .. } => Completion::Sealed,
            Candidate { step: None, .. } | Candidate { is_folder: false, .. } => Completion::Unmarked,
            Candidate { is_empty: true, .. } => Completion::Empty,
            _ if self.is_trainers && files::name(&candidate.path).starts_with("checkpoint-") => Completion::AwaitsState,
            _ => Completion::OpenFolder,
        }
    }
}

/// A digest of what is in a folder, for one that is at rest.
pub fn glance(folder: &Path) -> Stamp {
    let candidates = layout::candidates(folder);
    let all: BTreeMap<_, _> = candidates.iter().map(|candidate| (&candidate.path, candidate.stamped)).collect();
    summary(all.into_iter())
}

fn summary<'a>(all: impl Iterator<Item = (&'a PathBuf, Stamped)>) -> Stamp {
    Stamp::of(&all.map(|(path, stamped)| (files::name(path), stamped.stamp, stamped.changed)).collect::<Vec<_>>())
}

pub fn identity(folder: &Path) -> Option<FolderIdentity> {
    let about = folder.read_dir().and_then(|_| folder.metadata()).ok()?;
    let birth = about.created().ok().and_then(|birth| birth.duration_since(std::time::UNIX_EPOCH).ok());
    Some(FolderIdentity { device: about.dev(), birth: birth.map(|birth| birth.as_nanos()) })
}

fn read(candidate: &Candidate, with_hash: bool, longer_log: Option<&Log>) -> Result<Contents> {
    let path = &candidate.path;
    let inspect = || {
        let checkpoint = Checkpoint::inspect(path)?;
        let tensors = weights::open(&checkpoint)?;
        let content = with_hash.then(|| weights::content_hash_on_this_thread(&tensors)).transpose()?;
        anyhow::Ok((weights::fingerprint(&tensors)?, content, weights::architecture(&tensors), checkpoint))
    };
    let inspected = inspect();
    if Stamped::checkpoint(path).stamp != candidate.stamped.stamp {
        refuse!(Incomplete, "{} is being written", path.display());
    }
    let (fingerprint, content, architecture, checkpoint) = inspected?;

    let recorded_step = checkpoint.step.filter(|&step| step <= layout::MAX_STEP);
    let step = match candidate.step {
        Some(named) => recorded_step.or(Some(named)),
        // The number in a run folder's own name is not a step.
        None if candidate.is_folder && checkpoint.logged.is_empty() => None,
        None => recorded_step,
    };
    let log_time = checkpoint.log_file.clone().map(|file| Stamped::files(&[file]).modified);
    Ok(Contents {
        step,
        fingerprint,
        content,
        architecture,
        start: checkpoint.start,
        log: Log::new(one_entry_a_step(&checkpoint.logged, step.unwrap_or(0)), longer_log),
        log_is_whole: checkpoint.log_file.is_some(),
        log_predates_weights: log_time.is_some_and(|time| time < Stamped::files(&checkpoint.weights).modified),
        spared_step: checkpoint.spared_step,
        model_bytes: candidate.stamped.bytes,
        facts: checkpoint.facts,
    })
}

/// A second figure for one step is an extra evaluation, such as the Trainer's of its best model.
fn one_entry_a_step(logged: &[Logged], last_step: u64) -> Vec<Logged> {
    let mut steps = BTreeMap::<u64, Logged>::new();
    for entry in
        logged.iter().filter(|entry| entry.step <= last_step && entry.train_loss.or(entry.validation()).is_some())
    {
        steps.entry(entry.step).or_insert(*entry).fill_from(entry);
    }
    steps.into_values().collect()
}
