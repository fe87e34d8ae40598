//! Making a config's entries ready to act on: their data files tried, their sheets read, their tasks downloaded.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::driver::Message;
use super::errand::{self, Errand};
use crate::config::{RunConfig, SetRecipes, WatchConfig};
use crate::control::{Mode, Orders, Preparation, Prepared};
use crate::fault::{Fault, refuse};
use crate::files;
use crate::text::corpus::Corpus;
use crate::text::{sheet, task};

/// A mistake that shows within this time is refused at once. Slower entries hold up only their own runs.
const FIRST_WAIT: Duration = Duration::from_secs(2);

const RETRY: Duration = Duration::from_secs(60);

/// Finds now the mistakes that would otherwise show only at the first checkpoint, with the user gone.
pub fn prepare(entry: &RunConfig, state: &Path) -> Result<Prepared> {
    check_own_folders(entry, state)?;
    read_inputs(entry)
}

fn check_own_folders(entry: &RunConfig, state: &Path) -> Result<()> {
    refuse_own_folder_inside(state, state, &entry.dir)?;
    if let Some(keep_dir) = entry.keep_dir.clone() {
        let resolved = keep_dir.clone();
        refuse_own_folder_inside(
            &files::unless_stuck(move || files::canonical(&resolved)).unwrap_or(keep_dir),
            state,
            &entry.dir,
        )?;
    }
    Ok(())
}

fn read_inputs(entry: &RunConfig) -> Result<Prepared> {
    if entry.dir.is_file() {
        refuse!(
            Usage,
            "{} is a file",
            entry.dir.display(),
            advice = "watch the folder that holds it, or give it to `stepwatch eval`"
        );
    }
    let (settings, sets) = (&entry.settings, SetRecipes::new(&entry.settings));
    for split in sets.splits(&Default::default()) {
        if Corpus::open(&split.path, settings.text_field.as_deref(), 0)?.first()?.is_none() {
            refuse!(
                Corrupt,
                "{} holds no text",
                split.path.display(),
                advice = "give a file with at least one document"
            );
        }
    }
    let sheet = sheet::wanted(settings)?;
    let sheet_key = sheet.as_ref().map(|sheet| settings.decoding.sheet_key(sheet.prompts.as_deref()));
    Ok(Prepared { sets, sheet, sheet_key, tasks: task::orders(&entry.tasks, settings)? })
}

/// A glob may match one of our own folders itself, which is then passed over.
fn refuse_own_folder_inside(own: &Path, state: &Path, pattern: &Path) -> Result<()> {
    let resolved = files::canonical(pattern);
    let glob = files::wildcards(&resolved)?;
    let options = glob::MatchOptions { require_literal_separator: true, ..Default::default() };
    let is_run = |above: &&Path| match &glob {
        Some(glob) => {
            ![own, state].contains(above) && glob.matches_path_with(above, options) && !super::finder::is_ours(above)
        }
        None => *above == resolved,
    };
    match own.ancestors().find(is_run) {
        None => Ok(()),
        Some(run) => refuse!(
            Usage,
            "{} is inside the run folder {}, where stepwatch never writes",
            own.display(),
            run.display(),
            advice = "give another --state or keep_dir"
        ),
    }
}

/// For a command that cannot wait for it.
pub fn require_folder(pattern: &Path) -> Result<()> {
    if !files::expand(pattern)?.iter().any(|dir| dir.is_dir()) {
        refuse!(Unreadable, "there is no folder {}", pattern.display(), advice = "check the path");
    }
    Ok(())
}

/// A config whose entries are ready, or on their way.
pub struct Entries {
    pub config: WatchConfig,
    each: Vec<Entry>,
    mode: Mode,
    bell: Sender<Message>,
}

enum Outcome {
    Ready(Box<Prepared>),
    /// It concerns this entry's runs alone.
    BadInput(anyhow::Error),
    /// Going on would write in a run folder.
    Unsafe(anyhow::Error),
}

struct Entry {
    orders: Arc<Orders>,
    errand: Option<Errand<Outcome>>,
    retry_at: Option<Instant>,
    /// Whether `orders` are those from before a reload, which stand until the new ones are ready.
    is_standing_in: bool,
}

impl Entries {
    /// An entry with bad input fails alone, unless that leaves nothing to do.
    pub fn new(config: WatchConfig, mode: Mode, bell: &Sender<Message>) -> Result<Self> {
        let mut entries = Self { config, each: Vec::new(), mode, bell: bell.clone() };
        for index in 0..entries.config.runs.len() {
            let (orders, errand) = (entries.orders_with(index, Preparation::UnderWay), entries.start(index));
            entries.each.push(Entry { orders, errand: Some(errand), retry_at: None, is_standing_in: false });
        }
        let deadline = Instant::now() + FIRST_WAIT;
        let mut failures = Vec::new();
        for index in 0..entries.each.len() {
            match entries.each[index].errand.as_ref().and_then(|errand| errand.wait(deadline)) {
                Some(Outcome::Ready(prepared)) => entries.settle(index, Preparation::Done(prepared)),
                Some(Outcome::BadInput(error)) => {
                    entries.fail(index, &error);
                    failures.push(error);
                }
                Some(Outcome::Unsafe(error)) => return Err(error),
                None => {}
            }
        }
        let have_all_failed = failures.len() == entries.each.len();
        failures.into_iter().next().filter(|_| have_all_failed).map_or(Ok(entries), Err)
    }

    /// After a reload, an entry that is not ready yet, or has failed, goes on as it was.
    pub fn carry_on_from(&mut self, earlier: &Self) {
        for entry in self.each.iter_mut().filter(|entry| entry.orders.prepared().is_none()) {
            let is_same =
                |old: &&Entry| old.orders.config.dir == entry.orders.config.dir && old.orders.prepared().is_some();
            if let Some(old) = earlier.each.iter().find(is_same) {
                if let Preparation::Failed(fault) = &entry.orders.preparation {
                    report_standing_in(fault, entry);
                    entry.retry_at = None;
                }
                entry.orders = old.orders.clone();
                entry.is_standing_in = true;
            }
        }
    }

    pub fn orders(&self, index: usize) -> &Arc<Orders> {
        &self.each[index].orders
    }

    pub fn are_under_way(&self) -> bool {
        self.each.iter().any(|entry| entry.errand.is_some())
    }

    /// Returns whether any orders have changed. Only `--once` ends on a failure, if it is of the only entry or is unsafe.
    pub fn poll(&mut self) -> Result<bool> {
        let (mut changed, is_alone) = (false, self.each.len() == 1);
        for index in 0..self.each.len() {
            if self.each[index].retry_at.take_if(|due| *due <= Instant::now()).is_some() {
                self.each[index].errand = Some(self.start(index));
            }
            let entry = &mut self.each[index];
            let Some(errand) = &mut entry.errand else { continue };
            match errand.poll() {
                Some(Outcome::Ready(prepared)) => self.settle(index, Preparation::Done(prepared)),
                Some(Outcome::Unsafe(error)) if self.mode == Mode::Once => return Err(error),
                Some(Outcome::BadInput(error)) if self.mode == Mode::Once && is_alone => return Err(error),
                Some(Outcome::BadInput(error) | Outcome::Unsafe(error)) if entry.is_standing_in => {
                    report_standing_in(&Fault::of(&error), entry);
                    entry.errand = None;
                }
                Some(Outcome::BadInput(error) | Outcome::Unsafe(error)) => self.fail(index, &error),
                None => {
                    let now = if errand.has_been_still_for(errand::PATIENCE) {
                        Preparation::Slow
                    } else {
                        Preparation::UnderWay
                    };
                    let before = &entry.orders.preparation;
                    if !matches!(before, Preparation::UnderWay | Preparation::Slow) || *before == now {
                        continue;
                    }
                    self.each[index].orders = self.orders_with(index, now);
                }
            }
            changed = true;
        }
        Ok(changed)
    }

    fn start(&self, index: usize) -> Errand<Outcome> {
        let (entry, state, mode) = (self.config.runs[index].clone(), self.config.state.clone(), self.mode);
        Errand::start(&self.bell, move || {
            if let Err(error) = check_own_folders(&entry, &state) {
                return Outcome::Unsafe(error);
            }
            let read = || {
                let prepared = read_inputs(&entry)?;
                // A glob's folders are each looked at on their own, in case one is stuck.
                if mode == Mode::Once && files::wildcards(&entry.dir)?.is_none() {
                    require_folder(&entry.dir)?;
                }
                Ok(Box::new(prepared))
            };
            read().map_or_else(Outcome::BadInput, Outcome::Ready)
        })
    }

    fn fail(&mut self, index: usize, error: &anyhow::Error) {
        self.settle(index, Preparation::Failed(Fault::of(error)));
        self.each[index].retry_at = (self.mode == Mode::Watch).then(|| Instant::now() + RETRY);
    }

    fn settle(&mut self, index: usize, preparation: Preparation) {
        let orders = self.orders_with(index, preparation);
        self.each[index] = Entry { orders, errand: None, retry_at: None, is_standing_in: false };
    }

    fn orders_with(&self, index: usize, preparation: Preparation) -> Arc<Orders> {
        let run_patterns: Vec<PathBuf> = self.config.runs.iter().map(|entry| entry.dir.clone()).collect();
        Arc::new(Orders { config: self.config.runs[index].clone(), preparation, run_patterns })
    }
}

fn report_standing_in(fault: &Fault, entry: &Entry) {
    tracing::error!("{fault}; keeping the settings of {} as they were", entry.orders.config.dir.display());
}
