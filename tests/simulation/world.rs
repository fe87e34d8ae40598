//! One history: what kind of world it is, and the order in which things happen in it.

use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use stepwatch::config::DEFAULT_CPU_SHARE;

use crate::daemon::{Daemon, Step};
use crate::disk::Disk;
use crate::memory::Database;
use crate::trainer::{Experiment, Measure, Style, Trainer, Weights};
use crate::user::User;

/// The error is a promise that was broken.
pub type Outcome<T = ()> = Result<T, String>;

/// What stays the same throughout a history.
#[derive(Clone, Debug)]
pub struct Climate {
    pub style: Style,
    pub logs_validation: bool,
    pub overfits: bool,
    pub finishes: bool,
    pub saves: u64,
    /// How many checkpoints the trainer holds.
    pub limit: Option<usize>,
    pub bytes: u64,
    /// Seconds between saves, and to score one.
    pub gap: f64,
    pub scoring: f64,
    pub workers: usize,
    /// By what share a token may be easier or harder for some weights than for others.
    pub luck: f64,
    /// Whether a worker needs the checkpoint's files to the end.
    pub is_streamed: bool,
    /// Whether the trainer leaves no core idle.
    pub is_crowded: bool,
    /// How many checkpoints would fill the disk of the copies, if that is few.
    pub room: Option<f64>,
    pub shares_disk: bool,
    pub keeps_among_runs: bool,
    pub has_file_events: bool,
    /// When the daemon is first started, in saves.
    pub lateness: f64,
    /// For how many seconds the checkpoints that a daemon finds at its start have been unchanged.
    pub dust: f64,
    pub user_acts: usize,
    /// Between any two effects.
    pub crash_chance: f64,
    pub death_chance: f64,
    pub refusal_chance: f64,
    pub command_stops_all: bool,
    pub has_real_database: bool,
    /// Whether the true losses are preference losses, while the cross-entropy goes the other way.
    pub has_pairs: bool,
}

impl Climate {
    /// One in five is calm, and is held to more than the rest.
    pub fn any(seed: u64) -> Self {
        let random = &mut Pcg64::seed_from_u64(!seed);
        fn pick<T: Copy>(random: &mut Pcg64, options: &[T]) -> T {
            options[random.random_range(0..options.len())]
        }
        let is_rough = !seed.is_multiple_of(5);
        let rough = |random: &mut Pcg64, options: &[f64]| if is_rough { pick(random, options) } else { 0.0 };
        let style = pick(random, &[Style::Logged, Style::Logged, Style::Logged, Style::Bare, Style::OneFile]);
        Self {
            style,
            logs_validation: random.random_bool(0.5),
            overfits: random.random_bool(0.75),
            finishes: random.random_bool(0.2),
            saves: 10,
            limit: pick(random, &[None, Some(1), Some(2), Some(2), Some(3)]).filter(|_| style != Style::OneFile),
            bytes: pick(random, &[1 << 20, 200 << 20]),
            gap: 6.0,
            scoring: pick(random, &[0.5, 0.5, 4.0, 8.0]),
            workers: pick(random, &[1, 1, 2]),
            shares_disk: random.random_bool(0.5),
            keeps_among_runs: random.random_bool(0.1),
            has_file_events: random.random_bool(0.8),
            lateness: rough(random, &[0.0, 0.0, 0.0, 4.5, 9.5]),
            dust: 0.0,
            user_acts: rough(random, &[0.0, 1.0, 1.0, 2.0, 3.0, 5.0]) as usize,
            crash_chance: rough(random, &[0.0, 0.002, 0.01]),
            death_chance: rough(random, &[0.0, 0.2]),
            refusal_chance: pick(random, &[0.0, 0.7]),
            command_stops_all: is_rough && random.random_bool(0.3),
            has_real_database: false,
            has_pairs: false,
            luck: 0.0,
            is_streamed: random.random_bool(0.2),
            is_crowded: random.random_bool(0.1),
            room: None,
        }
    }

    pub fn always_behind(seed: u64) -> Self {
        let calm = Self::any(5 * seed);
        Self {
            overfits: true,
            finishes: false,
            saves: 30,
            scoring: 640.0 * calm.workers as f64,
            is_crowded: false,
            ..calm
        }
    }

    /// A large model under `save_total_limit=2`, which saves so many times in the time that one whole result takes.
    pub fn outpaced(seed: u64, times: f64) -> Self {
        let calm = Self { style: Style::Logged, limit: Some(2), finishes: false, workers: 1, ..Self::any(5 * seed) };
        let scoring = 300.0 * times * if calm.is_crowded { DEFAULT_CPU_SHARE } else { 1.0 };
        Self { saves: 12, bytes: 200 << 20, gap: 300.0, scoring, luck: 0.05, ..calm }
    }

    pub fn always_improving(seed: u64, limit: Option<usize>, shares_disk: bool) -> Self {
        Self {
            style: Style::Logged,
            overfits: false,
            saves: 30,
            limit,
            bytes: 16 << 30,
            gap: 600.0,
            scoring: 120.0,
            shares_disk,
            is_streamed: false,
            is_crowded: false,
            ..Self::any(5 * seed)
        }
    }
}

/// How often each kind of thing has happened.
#[derive(Debug, Default)]
pub struct Tally(BTreeMap<&'static str, u64>);

impl Tally {
    pub fn count(&mut self, what: &'static str) {
        *self.0.entry(what).or_default() += 1;
    }

    pub fn raise_to(&mut self, what: &'static str, count: u64) {
        self.0.insert(what, count.max(self.get(what)));
    }

    pub fn get(&self, what: &str) -> u64 {
        self.0.get(what).copied().unwrap_or(0)
    }

    pub fn add(mut self, other: Self) -> Self {
        other.0.into_iter().for_each(|(what, count)| *self.0.entry(what).or_default() += count);
        self
    }
}

pub enum Happening {
    BeginSave(u64),
    EndSave(u64),
    UserActs,
    Restore,
    FreeTheDisk,
    StartDaemon,
    /// In one life of the daemon.
    Daemon(u64, Step),
}

pub struct World {
    pub climate: Climate,
    pub random: Pcg64,
    pub now: f64,
    /// How far the file server's clock and the daemon's are out.
    pub file_clock: f64,
    pub own_clock: f64,
    /// By microsecond, and then in the order in which they were planned.
    future: BTreeMap<(u64, u64), Happening>,
    planned: u64,
    pub disk: Disk,
    pub database: Database,
    pub daemon: Option<Daemon>,
    pub lives: u64,
    pub user: User,
    pub experiments: Vec<Experiment>,
    pub trainer: Option<Trainer>,
    pub trainers_started: u64,
    pub saves_left: u64,
    pub deaths: BTreeMap<Weights, u32>,
    /// How many slices a worker has last reported for them.
    pub slices_done: BTreeMap<Weights, usize>,
    /// At the end nothing goes wrong any more, and the daemon must catch up.
    pub is_settling: bool,
    pub is_told: bool,
    pub tally: Tally,

    /// Whether nothing has gone wrong so far, and the user has done nothing.
    pub is_calm: bool,
    /// The latest step when a calm run was first seen to overfit.
    pub first_alert: Option<u64>,
    pub has_meddled: bool,
    /// Whether there has been a moment at which no content could tell one experiment from another, or show a move.
    pub may_mix: bool,
    pub may_split: bool,
    /// By the owner's mark of the run that named it, each with the data on which it was named.
    pub named_best: BTreeMap<(String, Weights), BTreeSet<Measure>>,
    /// The owners' marks of the runs that the user has asked to forget.
    pub forgotten: BTreeSet<String>,
    /// The life of the daemon in which each notice was stored, and which have been delivered.
    pub notices: BTreeMap<String, u64>,
    pub webhooks: BTreeSet<String>,
    pub commands: BTreeSet<String>,
    /// By experiment: how often the hook has fired, and how many reasons it has had to fire again.
    pub firings: BTreeMap<usize, (usize, usize)>,
}

impl World {
    pub fn new(seed: u64, climate: Climate) -> Self {
        Self {
            random: Pcg64::seed_from_u64(seed),
            now: 0.0,
            file_clock: 1e9,
            own_clock: 1e9,
            future: BTreeMap::new(),
            planned: 0,
            disk: Disk::default(),
            database: if climate.has_real_database { Database::real() } else { Database::default() },
            daemon: None,
            lives: 0,
            user: User::new(climate.keeps_among_runs),
            experiments: Vec::new(),
            trainer: None,
            trainers_started: 0,
            saves_left: climate.saves,
            deaths: BTreeMap::new(),
            slices_done: BTreeMap::new(),
            is_settling: false,
            is_told: false,
            tally: Tally::default(),
            first_alert: None,
            is_calm: climate.lateness == 0.0 && climate.death_chance == 0.0 && climate.room.is_none(),
            has_meddled: false,
            may_mix: false,
            may_split: false,
            named_best: BTreeMap::new(),
            forgotten: BTreeSet::new(),
            notices: BTreeMap::new(),
            webhooks: BTreeSet::new(),
            commands: BTreeSet::new(),
            firings: BTreeMap::new(),
            climate,
        }
    }

    pub fn after(&mut self, seconds: f64, happening: Happening) {
        self.planned += 1;
        self.future.insert((((self.now + seconds) * 1e6).round() as u64, self.planned), happening);
    }

    pub fn tell(&self, what: impl FnOnce() -> String) {
        if self.is_told {
            println!("{:8.2} {}", self.now, what());
        }
    }

    pub fn play(mut self) -> Outcome<Tally> {
        self.tell(|| format!("{:?}", self.climate));
        let (gap, length) = (self.climate.gap, self.climate.gap * (self.climate.saves + 1) as f64);
        self.disk.free_when_full = self.climate.room.map(|room| (room, 0));
        let experiment = self.add_experiment();
        self.start_trainer(self.user.folder.clone(), experiment, Vec::new());
        self.after(self.climate.lateness * gap, Happening::StartDaemon);
        for _ in 0..self.climate.user_acts {
            let delay = self.random.random_range(gap..length);
            self.after(delay, Happening::UserActs);
        }
        self.go_on_while(|world| world.now < length || world.trainer.is_some())?;

        self.tell(|| "all goes well from here on".into());
        self.is_settling = true;
        self.climate.scoring = self.climate.scoring.min(2.0 * gap);
        self.stop_the_trainer();
        self.note_file_event();
        self.free_the_disk();
        self.start_daemon()?;
        // Long enough for a put-off copy, and for a failed one to be tried again.
        let patience = if self.tally.get("full disk") > 0 { 35.0 } else { 0.0 };
        self.settle(patience + 2.0 * gap)?;
        self.check_the_end()?;
        self.check_that_a_restart_changes_nothing()?;
        if self.database.refusals.get() > 0 {
            self.tally.count("failed commit");
        }
        Ok(self.tally)
    }

    pub fn settle(&mut self, at_least: f64) -> Outcome {
        let (earliest, latest) = (self.now + at_least, self.now + at_least + 1000.0 + 50.0 * self.climate.scoring);
        let is_busy = |world: &Self| world.daemon.as_ref().is_none_or(|daemon| daemon.controller.is_busy());
        self.go_on_while(|world| world.now < earliest || is_busy(world) && world.now < latest)?;
        if is_busy(self) { Err("the daemon never comes to rest".into()) } else { Ok(()) }
    }

    fn free_the_disk(&mut self) {
        self.disk.free_when_full = None;
        self.database.is_full.set(false);
    }

    fn go_on_while(&mut self, condition: impl Fn(&Self) -> bool) -> Outcome {
        while condition(self) {
            let Some(((microsecond, _), happening)) = self.future.pop_first() else { break };
            self.now = microsecond as f64 / 1e6;
            match happening {
                Happening::BeginSave(trainer) => self.begin_save(trainer),
                Happening::EndSave(trainer) => self.end_save(trainer),
                Happening::UserActs | Happening::Restore if self.is_settling => {}
                Happening::UserActs => self.let_the_user_act()?,
                Happening::Restore => self.restore()?,
                Happening::FreeTheDisk => self.free_the_disk(),
                Happening::StartDaemon => self.start_daemon()?,
                Happening::Daemon(life, step) if self.daemon.as_ref().is_some_and(|daemon| daemon.life == life) => {
                    self.take_step(step)?
                }
                Happening::Daemon(..) => continue,
            }
            self.check_the_disk()?;
            assert!(self.planned < 1_000_000, "something goes round in circles");
        }
        Ok(())
    }
}
