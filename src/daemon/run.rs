//! One watched run: what is recorded of it, what is on disk, and so what work is left.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::history::{BASE_STAMP, Sighting};
use super::shelf::{Shelf, Stock, Wish, folder_name};
use super::tensorboard::EventFile;
use super::{hook, order};
use crate::config::{RunConfig, Split};
use crate::job::{Begun, Job, Purpose, Sheet, TaskOrder};
use crate::record::{AnyPath, BF16, TRAIN, digest};
use crate::status::{self, Activity, Board, Curves, PairedErrors};
use crate::store::{CheckpointRow, Progress, RunRow, Store};
use crate::text::corpus::Corpus;

/// A run's settings with the sheet and the tasks that they name, read once.
#[derive(Clone, PartialEq)]
pub struct Wanted {
    pub config: RunConfig,
    pub sheet: Option<Sheet>,
    pub tasks: Vec<TaskOrder>,
}

impl Wanted {
    pub fn sheet_key(&self) -> Option<String> {
        self.sheet.as_ref().map(|sheet| digest(&(&sheet.prompts, self.config.settings.decoding)))
    }
}

/// The failed attempts at one row, while its files stay as they are.
pub struct Retry {
    pub stamp: String,
    pub failures: usize,
    /// None once it has been given up.
    pub after: Option<Instant>,
    pub on_cpu: bool,
}

pub struct Run {
    pub row: RunRow,
    pub wanted: Wanted,
    /// In step order, superseded ones included.
    pub rows: Vec<CheckpointRow>,
    pub curves: Curves,
    pub splits: Vec<Split>,
    pub sightings: HashMap<PathBuf, Sighting>,
    /// Paths that the trainer is still writing.
    pub unfinished: HashSet<PathBuf>,
    /// Rows that a worker has.
    pub busy: HashSet<i64>,
    pub retries: HashMap<i64, Retry>,
    /// The rows whose tasks have been started and not finished, with what is done of the task at hand.
    pub begun: HashMap<i64, Option<Begun>>,
    pub activity: Activity,
    pub once: bool,
    /// How many workers the daemon has.
    pub workers: usize,
    pub scanned: bool,
    /// Whether the next scan must look at everything, even if the folder is as it was.
    pub stale: bool,
    pub next_scan: Instant,
    /// When a worker was last started for it, so that runs take turns.
    pub served: Option<Instant>,
    /// The device line last logged.
    pub device: String,
    /// When this process began to watch it.
    pub began: f64,
    pub shelf: Option<Shelf>,
    pub stock: Stock,
    pub wished: Option<Wish>,
    /// The stamp of the checkpoint last measured, and the size of the largest so far.
    pub checkpoint_bytes: (String, u64),
    /// The `on_verdict` actions started, for `--once` to wait for.
    pub actions: Vec<std::thread::JoinHandle<()>>,
    events: EventFile,
    paired_errors: PairedErrors,
}

/// How soon a piece of work is wanted; the least comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    NewestLoss,
    Loss,
    Sheet,
    Tasks,
}

impl Run {
    pub fn new(store: &Store, row: RunRow, wanted: Wanted, once: bool) -> Result<Self> {
        let mut run = Self {
            rows: store.checkpoints(row.id)?,
            curves: Curves::load(store, row.id)?,
            row,
            wanted,
            splits: Vec::new(),
            sightings: HashMap::new(),
            unfinished: HashSet::new(),
            busy: HashSet::new(),
            retries: HashMap::new(),
            begun: HashMap::new(),
            activity: Activity::default(),
            once,
            workers: 1,
            scanned: false,
            stale: true,
            next_scan: Instant::now(),
            served: None,
            device: String::new(),
            began: crate::record::now(),
            shelf: None,
            stock: Stock::default(),
            wished: None,
            checkpoint_bytes: Default::default(),
            actions: Vec::new(),
            events: EventFile::default(),
            paired_errors: PairedErrors::default(),
        };
        run.open_shelf(store);
        Ok(run)
    }

    pub fn open_shelf(&mut self, store: &Store) {
        let identity = (AnyPath(store.path.clone()), &self.row.path, self.row.watched_since);
        self.shelf = self.wanted.config.keep_dir.as_ref().map(|dir| Shelf::new(dir, &self.row.name, &identity));
        (self.stock, self.wished) = (self.shelf.as_ref().map(Shelf::stock).unwrap_or_default(), None);
    }

    /// Brings the event file up to date, if one is wanted. The database has all of it, so a failure loses nothing.
    pub fn export(&mut self, store: &Store, board: &Board) {
        let folder = crate::files::parent(&store.path).join("tensorboard").join(folder_name(&self.row.name));
        let entry = board.get(&self.row.name).filter(|_| self.wanted.config.tensorboard);
        if let Some(Err(error)) = entry.map(|entry| self.events.sync(&folder, &entry.run, store)) {
            tracing::warn!("{}: cannot write events in {}: {error:#}", self.row.name, folder.display());
        }
    }

    /// The rows on the curve, in step order.
    pub fn current(&self) -> impl DoubleEndedIterator<Item = &CheckpointRow> {
        self.rows.iter().filter(|row| !row.superseded)
    }

    pub fn rescan(&mut self) {
        (self.stale, self.next_scan) = (true, Instant::now());
    }

    /// Makes `change` to the run and its record together. If it returns true, the verdicts are worked out again,
    /// within the same transaction, and the run is published. On an error, memory goes back to what is recorded.
    pub fn update(
        &mut self,
        store: &Store,
        board: &Board,
        change: impl FnOnce(&mut Self) -> Result<bool>,
    ) -> Result<()> {
        let outcome = store.transaction(|| {
            if !change(self)? {
                return Ok(None);
            }
            let (config, conditions) = (&self.wanted.config, &mut self.row.conditions);
            (conditions.group, conditions.stall_seconds) = (config.group.clone(), config.stall_seconds);
            self.splits = config.settings.splits(&self.row.facts);
            store.set_splits(self.row.id, &self.splits)?;
            store.set_tasks(self.row.id, &self.wanted.tasks)?;
            self.curves = Curves::load(store, self.row.id)?;
            status::judge(
                store,
                &mut self.row,
                &mut self.rows,
                &self.curves,
                &config.thresholds,
                &mut self.paired_errors,
            )?;
            let view = status::Run::new(store, &self.row, &self.rows, &self.curves)?;
            let fires = self.claim_hook(&view);
            store.save_run(&self.row)?;
            Ok(Some((view, fires)))
        });
        match outcome {
            Ok(None) => Ok(()),
            Ok(Some((view, fires))) => {
                self.actions.retain(|action| !action.is_finished());
                self.actions
                    .extend(self.wanted.config.hook.iter().filter(|_| fires).flat_map(|hook| hook::fire(hook, &view)));
                board.publish(view, Some(self.activity.clone()));
                Ok(())
            }
            Err(error) => {
                (self.row, self.rows, self.curves) =
                    (store.run(self.row.id)?, store.checkpoints(self.row.id)?, Curves::load(store, self.row.id)?);
                self.stale = true;
                Err(error)
            }
        }
    }

    /// Where a row's weights can be read now, and the stamp that they have there.
    pub fn source(&self, row: &CheckpointRow) -> Option<(PathBuf, String)> {
        if row.stamp == BASE_STAMP {
            return self
                .current()
                .rev()
                .filter(|other| other.stamp != BASE_STAMP)
                .find_map(|adapter| self.source(adapter));
        }
        let sighting = self.sightings.get(&row.path.0).filter(|sighting| sighting.candidate.stamp.digest == row.stamp);
        let copy = || self.stock.copies.get(&row.id).filter(|copy| copy.source_stamp == row.stamp);
        sighting
            .map(|_| (row.path.0.clone(), row.stamp.clone()))
            .or_else(|| copy().map(|copy| (copy.path.clone(), copy.stamp.clone())))
    }

    fn missing_splits(&self, row: &CheckpointRow) -> impl Iterator<Item = &Split> {
        self.splits.iter().zip(&self.curves.sets).filter(|(_, curve)| !curve.has(row.id)).map(|(split, _)| split)
    }

    fn lacks_loss(&self, row: &CheckpointRow) -> bool {
        row.state != Progress::Evaluated
            || row.read_stamp.as_ref() != Some(&row.stamp)
            || self.missing_splits(row).next().is_some()
    }

    /// The tasks that are due at the `number`th checkpoint and not recorded. An adapter's base is the 0th.
    fn missing_tasks(&self, row: &CheckpointRow, number: usize) -> impl Iterator<Item = &TaskOrder> {
        let (id, is_last) = (row.id, self.row.facts.last_step.is_some_and(|last| row.step >= last));
        let is_due = move |task: &&TaskOrder| is_last || number.is_multiple_of(task.every);
        self.wanted.tasks.iter().filter(is_due).filter(move |task| !self.curves.tasks.has(id, &task.name))
    }

    fn numbered(&self) -> impl Iterator<Item = (&CheckpointRow, usize)> {
        self.current().zip(usize::from(self.current().next().is_some_and(|first| first.stamp != BASE_STAMP))..)
    }

    pub fn retry(&self, row: &CheckpointRow) -> Option<&Retry> {
        self.retries.get(&row.id).filter(|retry| retry.stamp == row.stamp)
    }

    /// Work is what is wanted minus what is recorded. Returns the id of the row to do next.
    pub fn next_work(&self) -> Option<(Urgency, i64)> {
        let (rows, sheet_key, now): (Vec<_>, _, _) =
            (self.current().collect(), self.wanted.sheet_key(), Instant::now());
        // A final model may be an earlier checkpoint again, which shows only once those have been read.
        let is_final =
            |row: &CheckpointRow| self.sightings.get(&row.path.0).is_some_and(|seen| seen.candidate.is_final);
        let pending = rows.iter().filter(|row| row.state == Progress::Pending).count();
        let can_start = |row: &CheckpointRow| {
            !self.busy.contains(&row.id)
                && (pending <= 1 || !is_final(row))
                && self.retry(row).is_none_or(|retry| retry.after.is_some_and(|after| after <= now))
                && self.source(row).is_some()
        };
        let pick = |lacks: &dyn Fn(&CheckpointRow) -> bool| {
            let marks: Vec<_> = rows
                .iter()
                .map(|row| order::Mark {
                    step: row.step,
                    done: !lacks(row) || self.busy.contains(&row.id),
                    ready: lacks(row) && can_start(row),
                })
                .collect();
            order::next(&marks)
        };
        if let Some(index) = pick(&|row| self.lacks_loss(row)) {
            return Some((if index + 1 == rows.len() { Urgency::NewestLoss } else { Urgency::Loss }, rows[index].id));
        }
        if let Some(index) = pick(&|row| sheet_key.is_some() && row.sheet_key != sheet_key) {
            return Some((Urgency::Sheet, rows[index].id));
        }
        let untested = self
            .numbered()
            .filter(|&(row, number)| !self.lacks_loss(row) && self.missing_tasks(row, number).next().is_some());
        let untested: HashSet<_> = untested.map(|(row, _)| row.id).collect();
        // Tasks that were begun go on, or a run that saves often would never finish any.
        let begun = rows
            .iter()
            .rposition(|row| untested.contains(&row.id) && self.begun.contains_key(&row.id) && can_start(row));
        begun.or_else(|| pick(&|row| untested.contains(&row.id))).map(|index| (Urgency::Tasks, rows[index].id))
    }

    /// The soonest that a failed attempt is due again.
    pub fn next_retry(&self) -> Option<Instant> {
        self.retries.values().filter_map(|retry| retry.after).filter(|&after| after > Instant::now()).min()
    }

    pub fn job(
        &mut self,
        store: &Store,
        row: &CheckpointRow,
        urgency: Urgency,
        slot: usize,
        sharing: usize,
    ) -> Result<Option<Job>> {
        let Some((path, stamp)) = self.source(row) else { return Ok(None) };
        let mut settings = self.wanted.config.settings.clone();
        if self.retry(row).is_some_and(|retry| retry.on_cpu) {
            settings.device = crate::config::DeviceChoice::Cpu;
        }
        // A run keeps one precision where it can, and f32 can always be kept.
        if self.curves.sets.iter().flat_map(|curve| curve.losses.values()).any(|loss| loss.precision != BF16) {
            settings.precision = crate::config::Precision::F32;
        }
        let mut sheet = self.wanted.sheet.clone().filter(|_| row.sheet_key != self.wanted.sheet_key());
        if let Some(sheet) = &mut sheet {
            let prompts = store.prompts(self.row.id)?;
            let written = status::sheet::column(store, &prompts, row.id)?;
            sheet.done = prompts
                .into_iter()
                .zip(written)
                .filter_map(|(prompt, written)| written.map(|_| prompt.protocol))
                .collect();
        }
        let frozen = |split: &Split| Ok((split.clone(), store.sample(self.row.id, &split.sample_key)?));
        let number = self.numbered().find(|(other, _)| other.id == row.id && urgency == Urgency::Tasks);
        let job = Job {
            tasks: number.into_iter().flat_map(|(row, number)| self.missing_tasks(row, number)).cloned().collect(),
            begun: self.begun.get(&row.id).cloned().flatten(),
            texts: None,
            checkpoint: AnyPath(path),
            origin: row.path.clone(),
            chat_tuned: self.row.facts.chat_tuned,
            stamp,
            base_only: row.stamp == BASE_STAMP,
            // Weights that were hashed but never loaded are not yet known to be a model.
            purpose: Purpose::Watch {
                content: row.content.clone().filter(|_| row.state == Progress::Evaluated),
                slot,
                sharing,
            },
            splits: self.missing_splits(row).map(frozen).collect::<Result<_>>()?,
            train: self.splits.iter().find(|split| split.name == TRAIN).cloned(),
            settings,
            sheet,
        };
        if urgency == Urgency::Tasks {
            self.begun.entry(row.id).or_default();
        }
        self.served = Some(Instant::now());
        Ok(Some(job))
    }

    /// Says which data files differ from when their sample was frozen.
    pub fn check_data(&mut self, store: &Store) -> Result<()> {
        let mut notes = Vec::new();
        for split in &self.splits {
            let now = Corpus::open(&split.path, None, 0).map(|corpus| corpus.stamp());
            if store
                .sample_row(self.row.id, &split.sample_key)?
                .zip(now.ok())
                .is_some_and(|(frozen, now)| frozen.source_stamp != now)
            {
                notes.push(format!("{} has changed since its sample was frozen. The curve stays on the frozen text; to score the new text, give it under another file name.", split.path.display()));
            }
        }
        notes
            .iter()
            .filter(|note| !self.row.conditions.data_notes.contains(note))
            .for_each(|note| tracing::warn!("{}: {note}", self.row.name));
        self.row.conditions.data_notes = notes;
        Ok(())
    }

    /// When to look again without being woken: soon while something is awaited, else rarely enough to cost nothing.
    pub fn scan_interval(&self, last_scan_took: Duration) -> Duration {
        let (least, share) = if self.row.conditions.waiting.is_empty() {
            (Duration::from_secs(5), 1500)
        } else {
            (Duration::from_millis(500), 20)
        };
        (last_scan_took * share).clamp(least, Duration::from_secs(60))
    }
}
