//! From the config's folders and globs to run folders. Each path is followed on its own, so one that is stuck hides no other.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use super::driver::Message;
use super::errand::Errand;
use super::keeper;
use crate::control::{KEPT_APART, Mode};
use crate::{files, layout};

/// How often globs are matched, and links followed, again.
const INTERVAL: Duration = Duration::from_secs(3);

/// A path that has not answered in this time is watched as it is written, so that its run can say that it is stuck.
const PATIENCE: Duration = Duration::from_secs(1);

/// A path that is known to exist or was given, and the part of a glob that is still to be matched below it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Lead {
    path: PathBuf,
    rest: PathBuf,
    /// Whether a wildcard led here. What it matches counts only if it is a folder.
    is_match: bool,
}

#[derive(Clone, PartialEq)]
enum Finding {
    Leads(Vec<Lead>),
    /// With links resolved.
    Run(PathBuf),
}

struct Pursuit {
    finding: Option<Finding>,
    errand: Option<Errand<Finding>>,
    due: Option<Instant>,
}

pub struct Finder {
    /// One for each of the config's entries.
    roots: Vec<Lead>,
    pursuits: BTreeMap<Lead, Pursuit>,
    state: PathBuf,
    mode: Mode,
}

impl Lead {
    fn root(pattern: &Path) -> Self {
        Self { path: PathBuf::new(), rest: pattern.to_owned(), is_match: false }
    }

    fn whole(&self) -> PathBuf {
        self.path.join(&self.rest).components().collect()
    }

    fn has_wildcards(&self) -> bool {
        self.rest.iter().any(files::is_wildcard)
    }

    /// `has_checkpoints` is a folder that is known to be a run, and need not be listed for runs below it.
    fn follow(&self, state: &Path, has_checkpoints: Option<&Path>) -> Finding {
        let whole = self.whole();
        if self.has_wildcards() && !whole.exists() {
            return Finding::Leads(self.match_next_wildcard());
        }
        let folder = files::canonical(&whole);
        if state.starts_with(&folder) || self.is_match && (!folder.is_dir() || is_ours(&folder)) {
            return Finding::Leads(Vec::new());
        }
        if has_checkpoints == Some(&folder) {
            return Finding::Run(folder);
        }
        match layout::runs_in(&folder) {
            runs if runs == [folder.clone()] => Finding::Run(folder),
            runs => Finding::Leads(
                runs.into_iter().map(|path| Self { path, rest: PathBuf::new(), is_match: true }).collect(),
            ),
        }
    }

    /// By names alone, since looking at one of the matches may never return.
    fn match_next_wildcard(&self) -> Vec<Self> {
        let (mut above, mut parts) = (self.path.clone(), self.rest.iter());
        let wildcard = loop {
            match parts.next() {
                Some(part) if files::is_wildcard(part) => break part,
                Some(part) => above.push(part),
                None => return Vec::new(),
            }
        };
        let rest: PathBuf = parts.collect();
        let wildcard = wildcard.to_string_lossy();
        if wildcard == "**" {
            let below = format!("{}/**/{}", glob::Pattern::escape(&above.to_string_lossy()), rest.display());
            let found = files::expand(Path::new(below.trim_end_matches('/'))).unwrap_or_default();
            return found.into_iter().map(|path| Self { path, rest: PathBuf::new(), is_match: true }).collect();
        }
        let Ok(pattern) = glob::Pattern::new(&wildcard) else { return Vec::new() };
        let matches = files::children(&above).into_iter().filter(|child| pattern.matches(&files::name(child)));
        matches.map(|path| Self { path, rest: rest.clone(), is_match: true }).collect()
    }
}

/// Whether it is, or is within, a folder of kept copies, which a glob may reach.
pub fn is_ours(folder: &Path) -> bool {
    let holds_copies = || files::children(folder).iter().take(8).any(|child| keeper::is_kept_folder(child));
    folder.iter().any(|part| part == KEPT_APART)
        || folder.ancestors().take(3).any(keeper::is_kept_folder)
        || holds_copies()
}

/// The run folders that a folder or a glob stands for now.
pub fn folders_of(pattern: &Path, state: &Path) -> Vec<PathBuf> {
    let (mut leads, mut folders) = (vec![Lead::root(pattern)], Vec::new());
    while let Some(lead) = leads.pop() {
        match lead.follow(state, None) {
            Finding::Leads(more) => leads.extend(more.into_iter().rev()),
            Finding::Run(folder) => folders.push(folder),
        }
    }
    folders
}

impl Finder {
    pub fn new(state: PathBuf, mode: Mode) -> Self {
        Self { roots: Vec::new(), pursuits: BTreeMap::new(), state, mode }
    }

    pub fn set_patterns<'a>(&mut self, patterns: impl Iterator<Item = &'a Path>) {
        self.roots = patterns.map(Lead::root).collect();
        self.prune();
    }

    /// Takes what has been found, and starts the looks that are due. Returns whether the folders may have changed.
    pub fn poll(&mut self, bell: &Sender<Message>, has_checkpoints: &dyn Fn(&Path) -> bool) -> bool {
        let mut changed = false;
        for (lead, pursuit) in &mut self.pursuits {
            let Some(errand) = &mut pursuit.errand else { continue };
            let finding = match errand.poll() {
                Some(finding) => {
                    pursuit.errand = None;
                    pursuit.due = (self.mode == Mode::Watch).then(|| Instant::now() + INTERVAL);
                    finding
                }
                None if pursuit.finding.is_none() && errand.has_been_still_for(PATIENCE) => Finding::Run(lead.whole()),
                None => continue,
            };
            changed |= pursuit.finding.as_ref() != Some(&finding);
            pursuit.finding = Some(finding);
        }
        if changed {
            self.prune();
        }
        // Those that are nearly due go too, so that an idle daemon wakes once for all of them.
        let now = Instant::now();
        let is_any_due = self.next_due().is_some_and(|due| due <= now);
        for (lead, pursuit) in self.pursuits.iter_mut().filter(|_| is_any_due) {
            if pursuit.due.take_if(|due| *due <= now + INTERVAL / 2).is_some() {
                let known = match &pursuit.finding {
                    Some(Finding::Run(folder)) if has_checkpoints(folder) => Some(folder.clone()),
                    _ => None,
                };
                let (lead, state) = (lead.clone(), self.state.clone());
                pursuit.errand = Some(Errand::start(bell, move || lead.follow(&state, known.as_deref())));
            }
        }
        changed
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.pursuits.values().filter_map(|pursuit| pursuit.due).min()
    }

    /// Whether every path has been followed, or found stuck.
    pub fn is_complete(&self) -> bool {
        self.pursuits.values().all(|pursuit| pursuit.finding.is_some())
    }

    /// Each with the first entry that covers it.
    pub fn folders(&self) -> BTreeMap<PathBuf, usize> {
        let mut folders = BTreeMap::new();
        for (entry, root) in self.roots.iter().enumerate() {
            for lead in self.reachable_from(root) {
                if let Some(Finding::Run(folder)) = &self.pursuits[lead].finding {
                    folders.entry(folder.clone()).or_insert(entry);
                }
            }
        }
        folders
    }

    /// The first entry that stands for no folder.
    pub fn first_unmatched(&self) -> Option<usize> {
        let is_run = |lead: &&Lead| matches!(self.pursuits[*lead].finding, Some(Finding::Run(_)));
        self.roots.iter().position(|root| !self.reachable_from(root).iter().any(is_run))
    }

    fn reachable_from<'a>(&'a self, root: &'a Lead) -> Vec<&'a Lead> {
        let (mut all, mut next) = (vec![root], 0);
        while let Some(&lead) = all.get(next) {
            if let Some(Finding::Leads(more)) = self.pursuits.get(lead).and_then(|pursuit| pursuit.finding.as_ref()) {
                // A link may lead back to the folder that it is in.
                all.extend(more.iter().filter(|more| *more != lead));
            }
            next += 1;
        }
        all
    }

    /// Starts on the leads that are new, and drops those that nothing leads to any more.
    fn prune(&mut self) {
        let reachable: Vec<Lead> = self.roots.iter().flat_map(|root| self.reachable_from(root)).cloned().collect();
        let mut before = std::mem::take(&mut self.pursuits);
        for lead in reachable {
            let fresh = || Pursuit { finding: None, errand: None, due: Some(Instant::now()) };
            let known = before.remove(&lead);
            self.pursuits.entry(lead).or_insert_with(|| known.unwrap_or_else(fresh));
        }
    }
}
