//! The one place that acts: the thread that owns the database, tells the controller what happens, and does as it says.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::errand::{self, Errand};
use super::finder::Finder;
use super::hook::{self, Facts};
use super::lookout::Lookout;
use super::preparation::Entries;
use super::process::{Report, Worker};
use super::publisher::Publisher;
use super::scanner::{Scanner, Scope};
use super::wake::Waker;
use super::{ShowProgress, keeper};
use crate::config::{Hook, WatchConfig};
use crate::control::{
    AttemptId, Chore, Controller, Delivery, Effect, Input, Mode, Now, STORAGE_PAUSE, Snapshot, Stock, Workers,
};
use crate::fault::{Cause, Fault, refuse};
use crate::history::Notice;
use crate::job::{Event, Job};
use crate::record::{self, RunId};
use crate::status::Board;
use crate::store::Store;

/// How long the loop sleeps, at most, while something is waiting for its time, and otherwise.
const BUSY_TICK: Duration = Duration::from_millis(100);
const IDLE_TICK: Duration = Duration::from_secs(1);

/// A copy at idle priority may rightly wait for the disk for this long.
const COPY_PATIENCE: Duration = Duration::from_secs(60);

/// How long `--once` waits for a mount that does not answer, when all else is done.
const ONCE_PATIENCE: Duration = Duration::from_secs(30);

/// How long an undelivered webhook gets when the daemon is told to stop.
const LAST_CHANCE: Duration = Duration::from_millis(1200);

pub enum Message {
    Input(Input),
    FileEvent(PathBuf),
    ErrandDone,
    Reload(Box<Entries>),
    Stop,
}

/// How the loop is doing, for the watchdog.
pub struct Health {
    pub turned_at: Instant,
    /// Whether every folder has been seen once.
    pub is_ready: bool,
}

pub struct Driver {
    controller: Controller,
    store: Store,
    mode: Mode,
    entries: Entries,
    finder: Finder,
    lookouts: BTreeMap<PathBuf, Lookout>,
    waker: Option<Waker>,
    looks_elsewhere: Vec<(PathBuf, RunId, Errand<Snapshot>)>,
    /// Each with how long it may be still.
    chores: BTreeMap<RunId, (Errand<Stock>, Duration)>,
    workers: BTreeMap<AttemptId, Worker>,
    /// The threads of webhooks and commands.
    deliveries: Vec<(Delivery, JoinHandle<()>)>,
    publisher: Publisher,
    bell: Sender<Message>,
    show_progress: ShowProgress,
    pub health: Arc<Mutex<Health>>,
    started: Instant,
    next_request_check: Instant,
    complained_at: Option<Instant>,
}

fn workers(config: &WatchConfig) -> Workers {
    Workers { count: config.workers, are_launched: !config.launcher.is_empty() }
}

impl Driver {
    pub fn new(
        store: Store,
        entries: Entries,
        mode: Mode,
        board: Board,
        bell: Sender<Message>,
        show_progress: ShowProgress,
    ) -> Result<Self> {
        let state = store.state.clone();
        let controller =
            Controller::new(mode, state.clone(), workers(&entries.config), store.runs_with_old_copies()?, &store)?;
        let mut finder = Finder::new(state, mode);
        finder.set_patterns(entries.config.runs.iter().map(|entry| &*entry.dir));
        let now = Instant::now();
        Ok(Self {
            controller,
            store,
            mode,
            entries,
            finder,
            lookouts: BTreeMap::new(),
            waker: (mode == Mode::Watch).then(|| Waker::start(bell.clone())),
            looks_elsewhere: Vec::new(),
            chores: BTreeMap::new(),
            workers: BTreeMap::new(),
            deliveries: Vec::new(),
            publisher: Publisher::new(board),
            bell,
            show_progress,
            health: Arc::new(Mutex::new(Health { turned_at: now, is_ready: false })),
            started: now,
            next_request_check: now,
            complained_at: None,
        })
    }

    /// Works until told to stop or, with `--once`, until nothing is left to do.
    pub fn run(&mut self, messages: &Receiver<Message>) -> Result<()> {
        let mut is_folder_list_stale = true;
        let mut busy_at = Instant::now();
        loop {
            is_folder_list_stale |= self.entries.poll()?;
            let lookouts = &self.lookouts;
            is_folder_list_stale |= self
                .finder
                .poll(&self.bell, &|folder| lookouts.get(folder).is_some_and(|lookout| lookout.has_checkpoints));
            // Runs are named apart from one another, so they are best met together.
            if is_folder_list_stale && self.finder.is_complete() {
                self.watch_folders()?;
                is_folder_list_stale = false;
            }
            self.turn()?;

            let is_busy = is_folder_list_stale || self.controller.is_busy() || self.controller.has_news();
            if is_busy {
                busy_at = Instant::now();
            } else if self.mode == Mode::Once && self.has_waited_enough(busy_at.elapsed()) {
                break;
            }
            *self.health.lock().expect("no holder panics") =
                Health { turned_at: Instant::now(), is_ready: !is_folder_list_stale && self.controller.has_seen_all() };

            let first = messages.recv_timeout(self.time_to_sleep(is_busy)).ok();
            for message in first.into_iter().chain(messages.try_iter().take(10_000)) {
                match message {
                    Message::Stop => return self.stop(messages),
                    Message::Input(input) => self.take(input),
                    Message::FileEvent(path) => self.note_file_event(path),
                    Message::ErrandDone => {}
                    Message::Reload(entries) => {
                        self.reload(*entries);
                        is_folder_list_stale = true;
                    }
                }
            }
        }
        self.deliveries.drain(..).for_each(|(_, thread)| _ = thread.join());
        self.publisher.finish(&mut self.controller, &self.store);
        Ok(())
    }

    fn now(&self) -> Now {
        Now { wall: record::now(), steady: self.started.elapsed().as_secs_f64() }
    }

    fn turn(&mut self) -> Result<()> {
        self.collect_errands();
        let advanced = self.take_requests().and_then(|()| self.controller.advance(&self.store, self.now()));
        for effect in self.controller.take_effects() {
            self.perform(effect);
        }
        self.publisher.publish(&mut self.controller, &self.store);
        self.deliveries.retain(|(_, thread)| !thread.is_finished());
        match advanced {
            Err(error) if self.mode == Mode::Once || Fault::of(&error).cause == Cause::Corrupt => return Err(error),
            Err(error) if self.complained_at.is_none_or(|then| then.elapsed().as_secs_f64() >= STORAGE_PAUSE) => {
                tracing::error!("{error:#}; trying again in {STORAGE_PAUSE} s");
                self.complained_at = Some(Instant::now());
            }
            _ => {}
        }
        Ok(())
    }

    /// For `--once`, when all that is left is waiting for a mount or a download.
    fn has_waited_enough(&self, waited: Duration) -> bool {
        let timeout = self.entries.config.runs.iter().map(|entry| entry.timeout).max().unwrap_or_default();
        let is_folder_stuck = self.lookouts.values().any(Lookout::is_stuck);
        if !self.workers.is_empty() || self.entries.are_under_way() && !is_folder_stuck {
            return waited > timeout;
        }
        !is_folder_stuck && self.chores.is_empty() || waited > ONCE_PATIENCE
    }

    fn time_to_sleep(&self, is_busy: bool) -> Duration {
        let is_waiting = is_busy || self.controller.has_timers() || self.mode == Mode::Once;
        let tick = if is_waiting { BUSY_TICK } else { IDLE_TICK };
        let due = self
            .lookouts
            .values()
            .filter_map(Lookout::next_due)
            .chain(self.finder.next_due())
            .chain(self.publisher.next_due(&self.controller));
        due.min().map_or(tick, |due| tick.min(due.saturating_duration_since(Instant::now())))
    }

    fn take(&mut self, input: Input) {
        if let Input::Event(attempt, event) = &input
            && let Event::Progress { stage, done, total } = &**event
            && let Some(label) = self.controller.label(*attempt)
        {
            (self.show_progress)(Some((format!("{label}: {stage}"), *done, *total)));
        }
        self.controller.take(input, self.now());
    }

    /// What `stepwatch forget` has left in the database.
    fn take_requests(&mut self) -> Result<()> {
        if self.next_request_check <= Instant::now() {
            self.next_request_check = Instant::now() + IDLE_TICK / 2;
            for run in self.store.runs_to_forget()? {
                self.take(Input::Forget(run));
            }
        }
        Ok(())
    }

    fn note_file_event(&mut self, path: PathBuf) {
        for folder in path.ancestors().take(3) {
            if let Some(lookout) = self.lookouts.get_mut(folder) {
                if path == folder.join("checkpoints") {
                    self.waker.iter().for_each(|waker| waker.watch(folder));
                }
                lookout.note_event(path.clone());
            }
        }
    }

    fn reload(&mut self, mut entries: Entries) {
        entries.config.state.clone_from(&self.store.state);
        entries.carry_on_from(&self.entries);
        self.entries = entries;
        self.finder.set_patterns(self.entries.config.runs.iter().map(|entry| &*entry.dir));
        self.take(Input::Workers(workers(&self.entries.config)));
    }

    /// Fails if an entry of the config stands for no folder.
    pub fn require_folders(&self) -> Result<()> {
        let Some(entry) = self.finder.first_unmatched() else { return Ok(()) };
        let dir = self.entries.config.runs[entry].dir.display();
        refuse!(Unreadable, "there is no folder {dir}", advice = "check the path")
    }

    fn watch_folders(&mut self) -> Result<()> {
        if self.mode == Mode::Once && self.finder.folders().is_empty() {
            self.require_folders()?;
        }
        let (folders, mut before) = (self.finder.folders(), std::mem::take(&mut self.lookouts));
        for folder in folders.keys() {
            let lookout = before.remove(folder).unwrap_or_else(|| {
                tracing::info!("watching {}", folder.display());
                Lookout::new(folder.clone(), self.mode)
            });
            self.lookouts.insert(folder.clone(), lookout);
        }
        for folder in before.keys() {
            tracing::info!("no longer watching {}", folder.display());
            self.waker.iter().for_each(|waker| waker.unwatch(folder));
        }
        let wanted = folders.into_iter().map(|(folder, entry)| (folder, self.entries.orders(entry).clone()));
        self.take(Input::Watch(wanted.collect()));
        Ok(())
    }

    fn collect_errands(&mut self) {
        let mut inputs = Vec::new();
        for (folder, lookout) in &mut self.lookouts {
            let before = lookout.identity;
            inputs.extend(lookout.poll(&self.bell));
            if lookout.identity.is_some() && lookout.identity != before {
                self.waker.iter().for_each(|waker| waker.watch(folder));
            }
        }
        self.looks_elsewhere.retain_mut(|(folder, run, errand)| {
            let found = errand.poll();
            let is_over = found.is_some() || errand.has_been_still_for(errand::PATIENCE);
            inputs.extend(is_over.then(|| Input::Elsewhere { folder: folder.clone(), run: *run, found }));
            !is_over
        });
        self.chores.retain(|&run, (errand, patience)| match errand.poll() {
            Some(stock) => {
                inputs.push(Input::Stock(run, stock));
                false
            }
            None => {
                inputs.extend(errand.has_been_still_for(*patience).then_some(Input::KeeperStuck(run)));
                true
            }
        });
        for input in inputs {
            self.take(input);
        }
    }

    fn perform(&mut self, effect: Effect) {
        match effect {
            Effect::Look(folder, look) => {
                self.lookouts.get_mut(&folder).into_iter().for_each(|lookout| lookout.ask(look.clone()))
            }
            Effect::LookElsewhere { folder, run, other } => {
                let errand = Errand::start(&self.bell, move || Scanner::new(other).look(&Scope::default()));
                self.looks_elsewhere.push((folder, run, errand));
            }
            Effect::Start(attempt, job) => self.start_worker(attempt, &job),
            Effect::Stop(attempt) => {
                (self.show_progress)(None);
                self.workers.remove(&attempt);
            }
            Effect::Keep(run, order) => {
                let patience =
                    if order.chore == Chore::TakeStock && order.search { errand::PATIENCE } else { COPY_PATIENCE };
                let errand = Errand::start(&self.bell, move || {
                    crate::priority::lower_thread();
                    keeper::carry_out(&order)
                });
                self.chores.insert(run, (errand, patience));
            }
            Effect::Deliver { run, delivery, notice, hook } => self.deliver(run, delivery, *notice, hook),
        }
    }

    fn start_worker(&mut self, attempt: AttemptId, job: &Job) {
        let bell = self.bell.clone();
        let report = move |report| {
            let _ = bell.send(Message::Input(match report {
                Report::Event(event) => Input::Event(attempt, event),
                Report::Ended(fault) => Input::Ended(attempt, fault),
            }));
        };
        match Worker::start(job, &self.entries.config.launcher, report) {
            Ok(worker) => _ = self.workers.insert(attempt, worker),
            Err(error) => self.take(Input::Ended(attempt, Some(Fault::new(Cause::Other, format!("{error:#}"))))),
        }
    }

    fn deliver(&mut self, run: RunId, delivery: Delivery, notice: Notice, hook: Hook) {
        let Some(history) = self.controller.history(run) else { return };
        let (facts, name) = (Facts::new(&notice, history, &self.store.state), history.run.name.clone());
        let (bell, state) = (self.bell.clone(), self.store.state.clone());
        let report = move |error: Option<&anyhow::Error>| {
            let failure = error.map(|error| format!("{error:#}"));
            let _ = bell.send(Message::Input(Input::Delivered { run, notice: notice.id, delivery, failure }));
        };
        let thread = std::thread::spawn(move || {
            if delivery == Delivery::Webhook {
                return report(hook::post(&hook, facts).as_ref().err());
            }
            let started = hook::start_command(&hook, &facts, &state);
            report(started.as_ref().err());
            let status = started.ok().flatten().and_then(|mut child| child.wait().ok());
            if let Some(status) = status.filter(|status| !status.success()) {
                tracing::error!("{name}: on_verdict failed: {} ended with {status}", hook.command[0]);
            }
        });
        self.deliveries.push((delivery, thread));
    }

    /// The hook's own command may be what is stopping the daemon, so its webhook is tried until the last moment.
    fn stop(&mut self, messages: &Receiver<Message>) -> Result<()> {
        self.workers.values().for_each(Worker::interrupt);
        let deadline = Instant::now() + LAST_CHANCE;
        loop {
            self.controller.last_chance(self.now());
            for effect in
                self.controller.take_effects().into_iter().filter(|effect| matches!(effect, Effect::Deliver { .. }))
            {
                self.perform(effect);
            }
            self.deliveries.retain(|(delivery, thread)| *delivery == Delivery::Webhook && !thread.is_finished());
            let is_over = self.deliveries.is_empty() || Instant::now() >= deadline;
            if !is_over {
                std::thread::sleep(LAST_CHANCE / 4);
            }
            for message in messages.try_iter() {
                if let Message::Input(input @ Input::Delivered { .. }) = message {
                    self.take(input);
                }
            }
            if let Err(error) = self.controller.flush(&self.store, self.now()) {
                tracing::error!("{error:#}");
            }
            if is_over {
                return Ok(());
            }
        }
    }
}
