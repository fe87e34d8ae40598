//! The thread that owns the database: it scans folders, starts workers and records what they report.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::attempt::{self, Attempt};
use super::keeper::Keeper;
use super::process::{Report, Worker};
use super::run::{Run, Urgency};
use super::shelf::Stock;
use super::wake::Waker;
use super::{Orders, ShowProgress};
use crate::fault::{Cause, Fault};
use crate::status::{self, Board};
use crate::store::Store;

/// How often globs are matched again.
const GLOB_INTERVAL: Duration = Duration::from_secs(3);
/// How long file events are gathered before a scan.
const SETTLE: Duration = Duration::from_millis(150);
/// How long to rest after the database could not be written.
const STORAGE_PAUSE: Duration = Duration::from_secs(3);

pub enum Message {
    /// Something changed at this path.
    Wake(PathBuf),
    Report(u64, Report),
    /// What the keeper now has for a run.
    Stocked(i64, Stock),
    Reload(Orders),
    Stop,
}

pub struct Scheduler {
    store: Store,
    board: Board,
    orders: Orders,
    once: bool,
    runs: BTreeMap<i64, Run>,
    /// By a number that is never used twice, so that a stopped worker's last reports are not taken for another's.
    attempts: HashMap<u64, Attempt>,
    started: u64,
    sender: Sender<Message>,
    waker: Waker,
    keeper: Keeper,
    next_glob: Option<Instant>,
    resting_until: Option<Instant>,
    show_progress: ShowProgress,
}

impl Scheduler {
    /// Publishes what is already recorded. It reads no checkpoint yet.
    pub fn new(
        store: Store,
        board: Board,
        orders: Orders,
        once: bool,
        sender: Sender<Message>,
        show_progress: ShowProgress,
    ) -> Result<Self> {
        let waker = Waker::new((!once).then(|| sender.clone()));
        let (runs, attempts) = Default::default();
        let mut scheduler = Self {
            store,
            board,
            orders,
            once,
            runs,
            attempts,
            started: 0,
            keeper: Keeper::start(sender.clone()),
            sender,
            waker,
            next_glob: None,
            resting_until: None,
            show_progress,
        };
        scheduler.match_runs()?;
        for row in scheduler.store.runs()?.iter().filter(|row| !once || scheduler.runs.contains_key(&row.id)) {
            let activity = scheduler.runs.get(&row.id).map(|run| run.activity.clone());
            scheduler.board.publish(status::Run::load(&scheduler.store, row)?, activity);
        }
        Ok(scheduler)
    }

    /// Works until told to stop or, with `--once`, until nothing is left to do.
    pub fn run(mut self, messages: &Receiver<Message>) -> Result<()> {
        loop {
            let stepped = self.step().and_then(|()| {
                if self.once && self.attempts.is_empty() && !self.runs.values().any(|run| run.stale) {
                    return Ok(false);
                }
                match messages.recv_timeout(self.next_due().saturating_duration_since(Instant::now())) {
                    Ok(message) => self.receive(message),
                    Err(error) => Ok(error == RecvTimeoutError::Timeout),
                }
            });
            match stepped.with_context(|| format!("cannot record results in {}", self.store.path.display())) {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) if self.once => return Err(error),
                // What could not be recorded is still wanted, so it is done again once there is room.
                Err(error) => {
                    tracing::error!("{error:#}; trying again in {} s", STORAGE_PAUSE.as_secs());
                    self.resting_until = Some(Instant::now() + STORAGE_PAUSE);
                }
            }
        }
        self.attempts.values().for_each(|attempt| attempt.worker.interrupt());
        // `--once` copies only the final best, and leaves nothing half done.
        for run in self.runs.values_mut().filter(|run| run.once) {
            run.wished = run.wish();
            if let Some(stock) = run.shelf.as_ref().zip(run.wished.as_ref()).map(|(shelf, wish)| shelf.arrange(wish)) {
                run.update(&self.store, &self.board, |run| run.restock(&self.store, stock))?;
            }
            run.actions.drain(..).for_each(|action| _ = action.join());
        }
        Ok(())
    }

    fn next_due(&self) -> Instant {
        if let Some(until) = self.resting_until {
            return until;
        }
        let scans = self.runs.values().flat_map(|run| [Some(run.next_scan), run.next_retry()]);
        let deadlines = self.attempts.values().map(|attempt| attempt.deadline(&self.runs[&attempt.run]));
        scans.chain(deadlines).chain([self.next_glob]).flatten().min().unwrap_or(Instant::now() + GLOB_INTERVAL)
    }

    /// Does whatever is due.
    fn step(&mut self) -> Result<()> {
        let now = Instant::now();
        if self.resting_until.is_some_and(|until| now < until) {
            return Ok(());
        }
        self.resting_until = None;
        if self.next_glob.is_some_and(|due| due <= now) {
            self.match_runs()?;
        }
        for run in self.runs.values_mut().filter(|run| run.next_scan <= Instant::now()) {
            let (start, before) = (Instant::now(), run.row.conditions.clone());
            // `--once` takes the folder as it first finds it, and looks again only at what it has itself found changed.
            if !self.once || run.stale {
                self.waker.watch(&run.row.path);
                let reconfigured = run.stale;
                run.update(&self.store, &self.board, |run| run.scan(&self.store))?;
                if reconfigured && run.busy.is_empty() {
                    run.export(&self.store, &self.board);
                }
                self.keeper.ask(run, true);
            }
            run.next_scan = Instant::now() + run.scan_interval(start.elapsed());
            let after = &run.row.conditions;
            if let Some(fault) = after.problem.as_ref().filter(|_| after.problem != before.problem) {
                tracing::error!("{}: {fault}", run.row.name);
            }
        }

        let hung = self
            .attempts
            .iter()
            .find(|(_, attempt)| attempt.deadline(&self.runs[&attempt.run]).is_some_and(|deadline| deadline <= now));
        if let Some((&number, attempt)) = hung {
            let seconds = self.runs[&attempt.run].wanted.config.timeout.as_secs();
            let fault = Fault::new(
                Cause::Timeout,
                format!("the worker made no progress for {seconds} s; if it is only slow, raise timeout_seconds"),
            );
            self.end(number, Some(Err(fault)))?;
        }
        self.start_workers()
    }

    fn start_workers(&mut self) -> Result<()> {
        loop {
            let full = self.attempts.len() >= self.orders.workers;
            let yields = |urgency| {
                self.attempts.iter().find(|(_, attempt)| attempt.yields_to(urgency)).map(|(&number, _)| number)
            };
            if full && yields(Urgency::NewestLoss).is_none() {
                return Ok(());
            }
            let wanted = self
                .runs
                .values()
                .filter_map(|run| run.next_work().map(|(urgency, row)| (urgency, run.served, run.row.id, row)));
            let Some((urgency, _, run, row)) = wanted.min() else { return Ok(()) };
            match yields(urgency) {
                _ if !full => self.start(run, row, urgency)?,
                Some(number) => self.end(number, None)?,
                None => return Ok(()),
            }
        }
    }

    fn start(&mut self, run: i64, row: i64, urgency: Urgency) -> Result<()> {
        let run = self.runs.get_mut(&run).context("no such run")?;
        let index = run.rows.iter().position(|found| found.id == row).context("no such checkpoint")?;
        let (row, launcher) = (run.rows[index].clone(), &self.orders.launcher);
        let slot = (0..).find(|slot| self.attempts.values().all(|attempt| attempt.slot != *slot)).unwrap_or(0);
        let job = run
            .job(&self.store, &row, urgency, slot, if launcher.is_empty() { self.orders.workers } else { 1 })?
            .context("the checkpoint is gone")?;
        self.started += 1;
        let (number, sender) = (self.started, self.sender.clone());
        match Worker::start(&job, launcher, move |report| _ = sender.send(Message::Report(number, report))) {
            Ok(worker) => {
                run.busy.insert(row.id);
                self.attempts.insert(number, Attempt::new(worker, run, &row, job, slot, !launcher.is_empty()));
                Ok(())
            }
            Err(error) => {
                let (fault, label) =
                    (Fault::new(Cause::Other, format!("{error:#}")), format!("{} step {}", run.row.name, row.step));
                run.update(&self.store, &self.board, |run| {
                    attempt::fail(run, index, fault, &label, 0.0, &self.store).map(|()| true)
                })
            }
        }
    }

    fn end(&mut self, number: u64, outcome: Option<Result<(), Fault>>) -> Result<()> {
        (self.show_progress)(None);
        let Some(attempt) = self.attempts.remove(&number) else { return Ok(()) };
        let run = self.runs.get_mut(&attempt.run).context("no such run")?;
        attempt.end(outcome, run, &self.store, &self.board)?;
        run.export(&self.store, &self.board);
        self.keeper.ask(run, false);
        Ok(())
    }

    /// Returns whether to go on.
    fn receive(&mut self, message: Message) -> Result<bool> {
        match message {
            Message::Stop => return Ok(false),
            Message::Wake(path) => {
                for run in self.runs.values_mut().filter(|run| path.starts_with(&run.row.path.0)) {
                    run.next_scan = run.next_scan.min(Instant::now() + SETTLE);
                }
            }
            Message::Stocked(run, stock) => {
                if let Some(run) = self.runs.get_mut(&run) {
                    run.update(&self.store, &self.board, |run| run.restock(&self.store, stock))?;
                }
            }
            Message::Reload(orders) => {
                self.orders = orders;
                self.runs.values_mut().for_each(|run| run.retries.clear());
                self.match_runs()?;
            }
            Message::Report(number, Report::Ended(fault)) => self.end(number, Some(fault.map_or(Ok(()), Err)))?,
            Message::Report(number, Report::Event(event)) => {
                let Some(attempt) = self.attempts.get_mut(&number) else { return Ok(true) };
                let run = self.runs.get_mut(&attempt.run).context("no such run")?;
                let is_loss = matches!(*event, crate::job::Event::Losses(_));
                let taken = attempt.take(*event, run, &self.store, &self.board);
                if is_loss {
                    self.keeper.ask(run, false);
                }
                (self.show_progress)(
                    attempt
                        .progress
                        .take()
                        .map(|(stage, done, total)| (format!("{}: {stage}", attempt.label(run)), done, total)),
                );
                if !matches!(taken, Ok(true)) {
                    self.end(number, None)?;
                }
                taken?;
            }
        }
        Ok(true)
    }

    /// Watches the runs that the config now stands for, and no others.
    fn match_runs(&mut self) -> Result<()> {
        let has_checkpoints =
            |dir: &std::path::Path| self.runs.values().any(|run| *run.row.path == *dir && !run.rows.is_empty());
        let (matched, settled) = self.orders.matches(&has_checkpoints);
        self.next_glob = (!settled && !self.once).then(|| Instant::now() + GLOB_INTERVAL);
        let paths: Vec<_> = matched.iter().map(|(path, _)| path.clone()).collect();

        let dropped: Vec<_> =
            self.runs.values().filter(|run| !paths.contains(&run.row.path.0)).map(|run| run.row.id).collect();
        for run in dropped.iter().filter_map(|id| self.runs.remove(id)) {
            self.attempts.retain(|_, attempt| attempt.run != run.row.id);
            self.waker.unwatch(&run.row.path);
            if self.store.transaction(|| self.store.drop_run_if_empty(run.row.id))? {
                self.board.remove(&run.row.name);
            } else {
                self.board.publish(status::Run::load(&self.store, &run.row)?, None);
            }
        }
        for (path, wanted) in matched {
            let run = match self.runs.values().find(|run| run.row.path.0 == path).map(|run| run.row.id) {
                Some(id) => self.runs.get_mut(&id).context("no such run")?,
                None => {
                    let row = self.store.run_at(&path, &paths)?;
                    tracing::info!(
                        "{}: watching {}{}",
                        row.name,
                        path.display(),
                        if path.is_dir() { "" } else { ", which does not exist yet" }
                    );
                    self.runs.entry(row.id).or_insert(Run::new(&self.store, row, wanted.clone(), self.once)?)
                }
            };
            run.workers = self.orders.workers;
            if run.wanted != *wanted {
                run.wanted = wanted.clone();
                run.open_shelf(&self.store);
                run.rescan();
            }
        }
        Ok(())
    }
}
