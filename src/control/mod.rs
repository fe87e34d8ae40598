//! Every decision that the daemon makes, with no disk, SQL or clock of its own.
//!
//! [`Controller::take`] is told what has happened. [`Controller::advance`] then places what was found, judges, plans
//! work, copies and alerts, stores all that has changed in one commit, and only then lets out the effects that rest on
//! it. `tests/simulation` drives it through a model of the world, and `daemon` through the real one.

mod activity;
mod alerts;
mod assignment;
mod attempt;
mod backlog;
mod copies;
mod deepening;
mod differences;
mod folder;
mod holding;
mod judging;
mod keeping;
mod kinship;
mod losses;
mod messages;
mod meter;
mod naming;
mod orders;
mod pace;
mod patience;
mod placement;
mod reconcile;
mod residence;
mod retries;
mod run;
mod snapshot;
mod sources;
mod speed;
mod staffing;
mod stock;
mod tenancy;
mod trainer_verdict;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;

pub use activity::{Activity, Histogram};
pub use messages::{AttemptId, Delivery, Effect, Input, Look, Now, Records, Workers};
pub use naming::{KEPT_APART, Listing, as_path};
pub use orders::{Orders, Preparation, Prepared};
pub use snapshot::{Completion, Contents, FolderIdentity, Log, Sighting, Snapshot};
pub use stock::{BEST, COPIES, Chore, Condition, CopySource, KeepOrder, KeptCopy, Sharing, Soundness, Space, Stock};

use crate::fault::Cause;
use crate::history::{Change, CheckpointKind, History};
use crate::record::{CheckpointId, RunId};
use attempt::Attempt;
use folder::{Folder, Sight};
use run::Run;

/// Seconds to wait after changes could not be stored.
pub const STORAGE_PAUSE: f64 = 3.0;

/// Seconds after which a folder that has not been seen yet is given a run all the same, to say so.
const FIRST_LOOK_PATIENCE: f64 = 1.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Watch,
    /// Does what can be done now, and waits for nothing.
    Once,
}

pub struct Controller {
    mode: Mode,
    state: PathBuf,
    workers: Workers,
    /// Whether a worker last found the machine with no core to spare.
    is_crowded: bool,
    ids: Ids,
    folders: BTreeMap<PathBuf, Folder>,
    runs: BTreeMap<RunId, Run>,
    attempts: BTreeMap<AttemptId, Attempt>,
    /// Runs that are to be loaded, and the last changes of those that have been dropped.
    to_load: BTreeSet<RunId>,
    dropped: Vec<(RunId, Vec<Change>)>,
    /// While changes cannot be stored: when to try again.
    next_commit: Option<f64>,
    unpublished: BTreeSet<RunId>,
    effects: Vec<Effect>,
}

/// A run as it has been stored.
pub struct Shown<'a> {
    pub history: &'a History,
    /// If its folder is watched.
    pub orders: Option<&'a Orders>,
    /// If it is also the run that has that folder now.
    pub activity: Option<&'a Activity>,
}

/// Hands out ids, so that nothing has to be stored before it can be spoken of.
struct Ids {
    last_run: RunId,
    last_checkpoint: CheckpointId,
    last_attempt: AttemptId,
}

impl Ids {
    fn run(&mut self) -> RunId {
        self.last_run.0 += 1;
        self.last_run
    }

    fn next_checkpoint(&self) -> CheckpointId {
        CheckpointId(self.last_checkpoint.0 + 1)
    }

    fn checkpoint(&mut self) -> CheckpointId {
        self.last_checkpoint.0 += 1;
        self.last_checkpoint
    }

    fn attempt(&mut self) -> AttemptId {
        self.last_attempt.0 += 1;
        self.last_attempt
    }
}

impl Controller {
    /// `untidy` are runs whose copies need a look even if their folders are not watched.
    pub fn new(
        mode: Mode,
        state: PathBuf,
        workers: Workers,
        untidy: Vec<RunId>,
        records: &dyn Records,
    ) -> Result<Self> {
        let (last_run, last_checkpoint) = records.last_ids()?;
        Ok(Self {
            mode,
            state,
            workers,
            is_crowded: false,
            ids: Ids { last_run, last_checkpoint, last_attempt: AttemptId(0) },
            folders: BTreeMap::new(),
            runs: BTreeMap::new(),
            attempts: BTreeMap::new(),
            to_load: untidy.into_iter().collect(),
            dropped: Vec::new(),
            next_commit: None,
            unpublished: BTreeSet::new(),
            effects: Vec::new(),
        })
    }

    pub fn take(&mut self, input: Input, now: Now) {
        let now = now.steady;
        match input {
            Input::Watch(wanted) => self.watch(wanted, now),
            Input::Workers(workers) => self.workers = workers,
            Input::Snapshot(path, snapshot) => self.take_snapshot(&path, snapshot, now),
            Input::FolderStuck(path) => {
                if let Some(folder) = self.folders.get_mut(&path) {
                    folder.stuck = true;
                }
            }
            Input::Elsewhere { folder, run, found } => self.take_look_elsewhere(&folder, run, found, now),
            Input::Event(attempt, event) => self.take_event(attempt, *event, now),
            Input::Ended(attempt, fault) => self.end_attempt(attempt, fault, now),
            Input::Stock(run, stock) => self.take_stock(run, stock, now),
            Input::KeeperStuck(run) => {
                if let Some(run) = self.runs.get_mut(&run) {
                    run.keeping.stuck = true;
                }
            }
            Input::Delivered { run, notice, delivery, failure } => {
                if let Some(run) = self.runs.get_mut(&run) {
                    alerts::note_delivery(run, &notice, delivery, failure, now);
                }
            }
            Input::Forget(run) => match self.runs.get_mut(&run) {
                Some(loaded) => loaded.history.run.forgetting = !loaded.keeping.forgetting_failed,
                None => _ = self.to_load.insert(run),
            },
        }
    }

    /// Does whatever is due. On an error nothing is lost: what could not be stored is kept, and tried again.
    pub fn advance(&mut self, records: &dyn Records, now: Now) -> Result<()> {
        // Placing reads the store, which must not be behind.
        let placed = if self.next_commit.is_none() { self.place_all(records, now) } else { Ok(()) };
        self.supervise_attempts(now.steady);
        self.review_runs(records, now);
        let stored = self.commit(records, now.steady);
        let is_stored = self.next_commit.is_none();
        self.give_chores(is_stored);
        if is_stored {
            self.deliver(false, now.steady);
            self.start_workers(records, now.steady)?;
            self.unload_idle(now);
        }
        placed.and(stored)
    }

    /// Gives each undelivered webhook one more try, before the daemon stops.
    pub fn last_chance(&mut self, now: Now) {
        if self.next_commit.is_none() {
            self.deliver(true, now.steady);
        }
    }

    /// Stores what has changed, and starts nothing.
    pub fn flush(&mut self, records: &dyn Records, now: Now) -> Result<()> {
        self.review_runs(records, now);
        self.commit(records, f64::INFINITY)
    }

    pub fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// Shows each run that has changed since the last call, as none if it is gone. Nothing is shown that is not stored.
    pub fn publish(&mut self, mut show: impl FnMut(RunId, Option<Shown>)) {
        if self.next_commit.is_some() {
            return;
        }
        for id in std::mem::take(&mut self.unpublished) {
            let run = self.runs.get(&id);
            let folder = run.and_then(|run| self.folders.get(run.folder())).filter(|folder| folder.current == Some(id));
            let activity = folder.map(|folder| &folder.activity);
            show(id, run.map(|run| Shown { history: &run.history, orders: run.orders.as_deref(), activity }));
        }
    }

    pub fn has_news(&self) -> bool {
        !self.unpublished.is_empty() && self.next_commit.is_none()
    }

    pub fn history(&self, run: RunId) -> Option<&History> {
        self.runs.get(&run).map(|run| &run.history)
    }

    /// The run and step that an attempt is for, in words.
    pub fn label(&self, attempt: AttemptId) -> Option<String> {
        let attempt = self.attempts.get(&attempt)?;
        Some(attempt.label(&self.runs[&attempt.run].history))
    }

    /// Whether every folder has been seen, and has its run.
    pub fn has_seen_all(&self) -> bool {
        self.folders.values().all(|folder| folder.has_been_placed() || folder.sight == Sight::Resting)
    }

    /// Whether anything is under way, or is waiting for its time, in a run that is not stuck.
    pub fn is_busy(&self) -> bool {
        let is_placing = |folder: &Folder| {
            let is_awaited =
                folder.arrivals.values().any(|arrival| arrival.hashing) || !folder.placing.has_left.is_empty();
            !folder.stuck && (is_awaited || !folder.has_been_placed() && folder.sight != Sight::Resting)
        };
        self.next_commit.is_some()
            || !self.to_load.is_empty()
            || !self.dropped.is_empty()
            || self.folders.values().any(is_placing)
            || self.runs.values().any(|run| self.is_active(run))
    }

    /// Whether time alone may soon bring something about.
    pub fn has_timers(&self) -> bool {
        self.is_busy() || self.folders.values().any(|folder| folder.placing.due.is_some())
    }

    fn watch(&mut self, wanted: Vec<(PathBuf, Arc<Orders>)>, now: f64) {
        let mut before = std::mem::take(&mut self.folders);
        for (path, orders) in wanted {
            let mut folder = before.remove(&path).unwrap_or_else(|| Folder::new(orders.clone(), now));
            if folder.sight == Sight::Resting && !Arc::ptr_eq(&folder.orders, &orders) {
                folder.clear(Sight::Waking);
            }
            folder.orders = orders;
            self.folders.insert(path, folder);
        }
        for current in before.into_values().filter_map(|folder| folder.current) {
            self.to_load.insert(current);
        }
    }

    fn take_snapshot(&mut self, path: &Path, snapshot: Snapshot, now: f64) {
        let Some(folder) = self.folders.get_mut(path) else { return };
        folder.stuck = false;
        match folder.sight {
            Sight::Resting if snapshot.whole => {
                folder.note_identity(snapshot.folder, now);
                return folder.clear(Sight::Waking);
            }
            Sight::Awaited if snapshot.whole => folder.sight = Sight::First,
            Sight::First | Sight::Following if !snapshot.whole => {}
            // It was taken before the folder's memory was last cleared.
            Sight::Waking | Sight::Awaited => return,
            Sight::Resting if snapshot.changed.is_empty() && snapshot.gone.is_empty() => return,
            Sight::Resting | Sight::First | Sight::Following => return folder.clear(Sight::Waking),
        }
        let vacated = folder.take(snapshot, now);
        let is_rotation = !folder.placed.is_empty() || !folder.arrivals.is_empty();
        for (at, run, id) in vacated {
            let Some(run) = self.runs.get_mut(&run) else { continue };
            let id = run.sources.remove_original(id, &at);
            run.history.touch(id);
            let is_save =
                run.history.get(id).is_some_and(|one| one.kind == CheckpointKind::Numbered && !one.superseded);
            if is_save && is_rotation && !folder.arrivals.contains_key(&at) && !run.sources.trainer_has(id) {
                let later_saves = run.history.from_step(run.history[id].step + 1).len() + folder.arrivals.len();
                pace::note_deletion(&mut run.history, later_saves);
            }
        }
    }

    fn take_look_elsewhere(&mut self, path: &Path, id: RunId, found: Option<Snapshot>, now: f64) {
        let Some(folder) = self.folders.get_mut(path) else { return };
        let Some((_, has_left)) = folder.placing.has_left.get_mut(&id) else { return };
        // A folder that does not answer may well hold it still, and two runs lose less than one wrong move.
        let is_gone = |(run, found): (&Run, Snapshot)| !found.changed.iter().any(|sighting| run.claims(sighting));
        *has_left = Some(self.runs.get(&id).zip(found).is_some_and(is_gone));
        folder.placing.due = Some(now);
    }

    fn take_stock(&mut self, id: RunId, stock: Stock, now: f64) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        match keeping::take_stock(run, stock, &self.state, self.mode, now) {
            Some((Chore::DiscardAll, None)) => self.finish_forgetting(id),
            Some((Chore::DiscardAll, Some(_))) => {
                run.history.run.forgetting = false;
                run.keeping.forgetting_failed = true;
                run.history.record(Change::KeepRun);
            }
            Some((_, Some(fault))) if fault.cause == Cause::Changed && self.folders.contains_key(run.folder()) => {
                self.effects.push(Effect::Look(run.folder().to_owned(), Look::Again));
            }
            _ => {}
        }
    }

    fn place_all(&mut self, records: &dyn Records, now: Now) -> Result<()> {
        while let Some(&id) = self.to_load.first() {
            self.load(id, records, now)?;
            self.to_load.remove(&id);
        }
        let is_due = |folder: &Folder| match folder.sight {
            Sight::Waking => true,
            Sight::Resting => false,
            _ if folder.current.is_none() && now.steady - folder.changed_at >= FIRST_LOOK_PATIENCE => true,
            _ => folder.placing.due.is_some_and(|due| due <= now.steady),
        };
        let due: Vec<_> =
            self.folders.iter().filter(|(_, folder)| is_due(folder)).map(|(path, _)| path.clone()).collect();
        for path in due {
            // What a run that is being forgotten has left in its folder is looked at afresh once it has gone.
            if self.runs.values().any(|run| run.history.run.forgetting && run.folder() == path) {
                continue;
            }
            let mut folder = self.folders.remove(&path).expect("it is watched");
            let placed = self.attend_to(&path, &mut folder, records, now);
            self.unpublished.extend(folder.current);
            self.folders.insert(path, folder);
            placed?;
        }
        Ok(())
    }

    fn attend_to(&mut self, path: &Path, folder: &mut Folder, records: &dyn Records, now: Now) -> Result<()> {
        match folder.sight {
            Sight::Waking => return self.wake(path, folder, records, now),
            Sight::First | Sight::Following => self.place(path, folder, records, now)?,
            Sight::Awaited | Sight::Resting => {}
        }
        if now.steady - folder.changed_at >= FIRST_LOOK_PATIENCE {
            self.ensure_current(path, folder, records, now)?;
        }
        if let Some(run) = folder.current.and_then(|id| self.runs.get_mut(&id)).filter(|_| folder.has_been_placed()) {
            run.history.run.conditions.waiting = folder.waits(path, now.steady, self.mode);
            folder.problem = folder.first_problem(now.steady, self.mode);
        }
        Ok(())
    }

    fn review_runs(&mut self, records: &dyn Records, now: Now) {
        let mut trainers = BTreeMap::<u64, u64>::new();
        for folder in self.folders.values() {
            let run = folder.current.and_then(|id| self.runs.get(&id)).filter(|run| keeping::is_training(run, now));
            if let Some((run, identity)) = run.zip(folder.identity) {
                let largest = trainers.entry(identity.device).or_default();
                *largest = run.pace.checkpoint_bytes.max(*largest);
            }
        }
        for run in self.runs.values_mut() {
            let mut folder = self.folders.get_mut(run.folder()).filter(|folder| folder.sight != Sight::Resting);
            run.review(folder.as_deref_mut(), self.mode, records, now.steady);
            let folder = folder.as_deref();
            let trainers_need = |device| trainers.get(&device).copied().unwrap_or(0);
            keeping::plan(run, folder, &trainers_need, self.mode, now);
            if let Some(folder) = folder {
                let awaited_copy = run.alerting.awaits_copy;
                alerts::review(run, folder, now.steady);
                if run.alerting.awaits_copy && !awaited_copy {
                    keeping::plan(run, Some(folder), &trainers_need, self.mode, now);
                }
            }
            let id = run.id();
            let attempts = || self.attempts.values().filter(|attempt| attempt.run == id);
            residence::describe(run, folder, attempts().any(|attempt| attempt.is_stalled));
            let underway = attempts().filter_map(|attempt| attempt.underway(&run.history, now)).collect();
            residence::describe_work(run, underway, now.steady);
        }
    }

    fn commit(&mut self, records: &dyn Records, now: f64) -> Result<()> {
        if self.next_commit.is_some_and(|due| now < due) {
            return Ok(());
        }
        let dropped = self.dropped.len();
        let mut all = std::mem::take(&mut self.dropped);
        all.extend(self.runs.iter_mut().map(|(&id, run)| (id, run.history.take_changes())));
        all.retain(|(_, changes)| !changes.is_empty());
        self.unpublished.extend(all.iter().map(|(id, _)| *id));
        let stored = if all.is_empty() { Ok(()) } else { records.commit(&all) };
        if stored.is_err() {
            for (id, changes) in all.split_off(dropped) {
                self.runs.get_mut(&id).expect("it is loaded").history.return_changes(changes);
            }
            self.dropped = all;
            self.next_commit = Some(now + STORAGE_PAUSE);
            return stored;
        }
        self.next_commit = None;
        for run in self.runs.values_mut() {
            run.keeping.forgetting_failed = false;
            residence::log_results(run);
        }
        Ok(())
    }

    /// A folder's runs take turns, earlier experiments first, since a later one may be waiting for their name.
    fn give_chores(&mut self, is_stored: bool) {
        let mut planned: Vec<_> = self.runs.values().filter(|run| run.keeping.planned.is_some()).collect();
        planned.sort_by_key(|run| !run.history.run.displaced);
        for id in planned.into_iter().map(Run::id).collect::<Vec<_>>() {
            let folder = self.runs[&id].folder();
            let is_in_the_way =
                |other: &Run| other.keeping.under_way.is_some() && (other.id() == id || !other.keeping.stuck);
            if self.runs.values().any(|other| is_in_the_way(other) && other.folder() == folder) {
                continue;
            }
            let run = self.runs.get_mut(&id).expect("it is loaded");
            let run_folders = || self.folders.keys().cloned().collect();
            self.effects.extend(
                keeping::order(run, &self.state, &run_folders, is_stored).map(|order| Effect::Keep(id, order.into())),
            );
        }
    }

    fn deliver(&mut self, is_last_chance: bool, now: f64) {
        for run in self.runs.values_mut().filter(|run| !run.history.run.conditions.alerts.outbox.is_empty()) {
            for (delivery, notice) in alerts::due_deliveries(run, self.mode, is_last_chance, now) {
                let hook = run.alerting.hook.clone().expect("only a hook has deliveries");
                self.effects.push(Effect::Deliver { run: run.id(), delivery, notice: notice.into(), hook });
            }
        }
    }
}
