//! The real controller, with models of the threads and processes that carry out its effects.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rand::RngExt;
use stepwatch::control::*;
use stepwatch::history::Notice;
use stepwatch::job::Job;
use stepwatch::record::*;

use crate::worker::Worker;
use crate::world::{Happening, Outcome, World};

/// One life of the daemon. Whatever it has under way dies with it.
pub struct Daemon {
    pub controller: Controller,
    pub life: u64,
    began: f64,
    lookouts: BTreeMap<PathBuf, Lookout>,
    workers: BTreeSet<AttemptId>,
    chores: BTreeMap<RunId, Box<KeepOrder>>,
    is_look_planned: bool,
}

#[derive(Default)]
struct Lookout {
    seen: Option<BTreeMap<u64, (u64, u64)>>,
    identity: Option<FolderIdentity>,
    is_asked: bool,
    is_resting: bool,
    to_hash: Vec<PathBuf>,
}

/// Something that one of the daemon's threads or workers gets to.
pub enum Step {
    Tick,
    Look,
    Arrives(Input),
    Read(AttemptId, Box<Job>),
    Score(AttemptId, Box<Worker>),
    Chore(RunId),
    Deliver(RunId, Delivery, Box<Notice>),
}

impl World {
    pub fn soon(&mut self, seconds: f64, step: Step) {
        if let Some(life) = self.daemon.as_ref().map(|daemon| daemon.life) {
            self.after(seconds, Happening::Daemon(life, step));
        }
    }

    pub fn start_daemon(&mut self) -> Outcome {
        if self.daemon.is_some() {
            return Ok(());
        }
        self.lives += 1;
        self.tell(|| "the daemon starts".into());
        let workers = Workers { count: self.climate.workers, are_launched: false };
        self.daemon = Some(Daemon {
            controller: Controller::new(Mode::Watch, self.user.state.clone(), workers, Vec::new(), &self.database)
                .unwrap(),
            life: self.lives,
            began: self.now,
            lookouts: BTreeMap::new(),
            workers: BTreeSet::new(),
            chores: BTreeMap::new(),
            is_look_planned: false,
        });
        self.soon(0.1, Step::Tick);
        self.read_config()
    }

    pub fn read_config(&mut self) -> Outcome {
        let (orders, folders) = (self.user.orders(), self.user.watched.clone());
        let Some(daemon) = &mut self.daemon else { return Ok(()) };
        daemon.lookouts.retain(|path, _| folders.contains(path));
        for path in &folders {
            daemon.lookouts.entry(path.clone()).or_default();
        }
        self.turn(Some(Input::Watch(folders.into_iter().map(|path| (path, Arc::clone(&orders))).collect())))
    }

    /// A chore that was under way may be left half done, or done with no one told.
    pub fn kill_daemon(&mut self, down_for: f64) -> Outcome {
        let Some(daemon) = self.daemon.take() else { return Ok(()) };
        self.tell(|| format!("the daemon dies, for {down_for:.1} s"));
        self.tally.count("crash");
        self.is_calm = false;
        for order in daemon.chores.into_values().filter(|order| order.chore != Chore::TakeStock) {
            self.tally.count("crash within a chore");
            let is_cut_off = self.random.random_bool(0.5);
            self.keep(&order, is_cut_off)?;
        }
        self.after(down_for, Happening::StartDaemon);
        Ok(())
    }

    pub fn note_file_event(&mut self) {
        if self.daemon.as_mut().is_some_and(|daemon| !std::mem::replace(&mut daemon.is_look_planned, true)) {
            // Some file systems send no events.
            let delay = if self.climate.has_file_events { 0.1 } else { self.random.random_range(0.1..2.0) };
            self.soon(delay, Step::Look);
        }
    }

    fn maybe_crash(&mut self) -> Outcome<bool> {
        let crashes = !self.is_settling && self.random.random_bool(self.climate.crash_chance);
        if crashes {
            let down_for = if self.random.random_bool(0.8) { 0.5 } else { 3.0 * self.climate.gap };
            self.kill_daemon(down_for)?;
        }
        Ok(crashes)
    }

    fn turn(&mut self, input: Option<Input>) -> Outcome {
        let Some(daemon) = &mut self.daemon else { return Ok(()) };
        let now = Now { wall: self.now + self.own_clock, steady: self.now - daemon.began };
        for input in self.database.to_forget().into_iter().map(Input::Forget).chain(input) {
            daemon.controller.take(input, now);
        }
        if let Err(error) = daemon.controller.advance(&self.database, now) {
            assert!(self.database.is_full.get(), "{error:#}");
        }
        self.check_what_is_shown()?;
        for effect in self.daemon.as_mut().unwrap().controller.take_effects() {
            if self.maybe_crash()? {
                return Ok(());
            }
            self.perform(effect)?;
        }
        self.maybe_crash().map(drop)
    }

    fn perform(&mut self, effect: Effect) -> Outcome {
        if self.is_told && !matches!(&effect, Effect::Keep(_, order) if order.chore == Chore::TakeStock) {
            self.tell(|| match &effect {
                Effect::Start(attempt, job) => format!("  {attempt:?} starts on {:?}", job.model.path),
                Effect::Keep(run, order) => format!("  {run:?}: {:.150}", format!("{:?}", order.chore)),
                other => format!("  {:.250}", format!("{other:?}")),
            });
        }
        let daemon = self.daemon.as_mut().unwrap();
        match effect {
            Effect::Look(path, look) => {
                let Some(lookout) = daemon.lookouts.get_mut(&path) else { return Ok(()) };
                match look {
                    Look::Afresh => *lookout = Lookout { is_asked: true, ..Lookout::default() },
                    Look::Rest => {
                        lookout.is_resting = true;
                        self.tally.count("rest");
                    }
                    Look::Hashing(paths) => lookout.to_hash.extend(paths),
                    Look::Again => {}
                }
                self.soon(0.01, Step::Look);
            }
            Effect::LookElsewhere { folder, run, other } => {
                let found = Some(self.look(&other, &mut None));
                self.soon(0.05, Step::Arrives(Input::Elsewhere { folder, run, found }));
            }
            Effect::Start(attempt, job) => {
                daemon.workers.insert(attempt);
                self.check_the_claim(&job)?;
                self.soon(0.05, Step::Read(attempt, job));
            }
            Effect::Stop(attempt) => _ = daemon.workers.remove(&attempt),
            Effect::Keep(run, order) => {
                let is_slow = matches!(order.chore, Chore::Copy { .. } | Chore::Detach { .. });
                assert!(daemon.chores.insert(run, order).is_none(), "two chores at once");
                self.soon(if is_slow { 0.01 + self.climate.bytes as f64 / 400e6 } else { 0.01 }, Step::Chore(run));
            }
            Effect::Deliver { run, delivery, notice, .. } => {
                self.check_notice(run, delivery, &notice)?;
                self.soon(0.02, Step::Deliver(run, delivery, notice));
            }
        }
        Ok(())
    }

    pub fn take_step(&mut self, step: Step) -> Outcome {
        match step {
            Step::Tick => {
                let has_timers = self.daemon.as_ref().unwrap().controller.has_timers();
                self.soon(self.climate.gap / if has_timers { 20.0 } else { 6.0 }, Step::Tick);
                self.turn(None)
            }
            Step::Look => self.look_at_all(),
            Step::Arrives(input) => self.turn(Some(input)),
            Step::Read(attempt, _) | Step::Score(attempt, ..)
                if !self.daemon.as_ref().unwrap().workers.contains(&attempt) =>
            {
                Ok(())
            }
            Step::Read(attempt, job) => self.start_worker(attempt, job),
            Step::Score(attempt, worker) => self.score(attempt, worker),
            Step::Chore(run) => {
                let order = self.daemon.as_mut().unwrap().chores.remove(&run).unwrap();
                let stock = self.keep(&order, false)?;
                self.turn(Some(Input::Stock(run, stock)))
            }
            Step::Deliver(run, delivery, notice) => self.deliver(run, delivery, &notice),
        }
    }

    fn look_at_all(&mut self) -> Outcome {
        let daemon = self.daemon.as_mut().unwrap();
        daemon.is_look_planned = false;
        let mut lookouts = std::mem::take(&mut daemon.lookouts);
        for (path, lookout) in lookouts.iter_mut().filter(|(_, lookout)| lookout.is_asked) {
            let mut snapshot = self.look(path, &mut lookout.seen);
            if !lookout.to_hash.is_empty() {
                self.add_hashes(&mut snapshot, path, &std::mem::take(&mut lookout.to_hash));
            }
            let is_elsewhere = std::mem::replace(&mut lookout.identity, snapshot.folder) != snapshot.folder;
            if snapshot.whole || is_elsewhere || !snapshot.changed.is_empty() || !snapshot.gone.is_empty() {
                if lookout.is_resting {
                    snapshot = Snapshot { whole: true, folder: snapshot.folder, ..Snapshot::default() };
                }
                self.soon(0.005, Step::Arrives(Input::Snapshot(path.clone(), snapshot)));
            }
        }
        self.daemon.as_mut().unwrap().lookouts = lookouts;
        Ok(())
    }

    fn add_hashes(&self, snapshot: &mut Snapshot, folder: &Path, to_hash: &[PathBuf]) {
        snapshot.changed.retain(|sighting| !to_hash.contains(&sighting.path));
        for mut sighting in self.look(folder, &mut None).changed.into_iter().filter(|one| to_hash.contains(&one.path)) {
            if let Ok(contents) = &mut sighting.contents {
                contents.content = Some(ContentHash(contents.fingerprint.0));
            }
            snapshot.changed.push(sighting);
        }
    }

    fn deliver(&mut self, run: RunId, delivery: Delivery, notice: &Notice) -> Outcome {
        let mut failure = None;
        if delivery == Delivery::Webhook {
            failure =
                (!self.is_settling && self.random.random_bool(self.climate.refusal_chance)).then(|| "503".to_owned());
            if failure.is_none()
                && self.webhooks.insert(notice.id.clone())
                && self.notices.get(&notice.id).is_some_and(|life| *life < self.lives)
            {
                self.tally.count("webhook after a restart");
            }
        } else if self.commands.insert(notice.id.clone()) {
            self.tell(|| "the command runs".into());
            self.tally.count("command");
            self.tally.raise_to("saves before the command", self.tally.get("save"));
            if self.climate.command_stops_all && !self.is_settling {
                self.trainer = None;
                return self.kill_daemon(5.0);
            }
        }
        self.turn(Some(Input::Delivered { run, notice: notice.id.clone(), delivery, failure }))
    }
}
