//! When each watched folder is looked at.

use std::path::PathBuf;
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use super::driver::Message;
use super::errand::{self, Errand};
use super::scanner::{self, Scanner, Scope};
use crate::control::{FolderIdentity, Input, Look, Mode, Snapshot};
use crate::record::Stamp;

/// How long file events are gathered before a look.
const SETTLE: Duration = Duration::from_millis(100);

/// Without file events a folder is looked at soon while a save is under way, and else rarely enough to cost nothing:
/// at least so long apart, and so many times as long as a look takes.
const WHILE_AWAITING: (Duration, u32) = (Duration::from_millis(500), 20);
const OTHERWISE: (Duration, u32) = (Duration::from_secs(5), 1500);
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);

enum Memory {
    Full(Scanner),
    /// The run has ended, and this is what its folder held then.
    Resting(Stamp, Option<FolderIdentity>),
}

struct Outcome {
    memory: Memory,
    snapshot: Option<Snapshot>,
    /// The processor time that it took.
    cost: Duration,
    was_whole_folder: bool,
}

pub struct Lookout {
    folder: PathBuf,
    mode: Mode,
    /// None while an errand has it, and before the first look has been asked for.
    memory: Option<Memory>,
    errand: Option<Errand<Outcome>>,
    is_stuck: bool,
    /// What the controller has asked for since the errand began.
    is_to_forget: bool,
    is_to_rest: bool,
    scope: Scope,
    due: Option<Instant>,
    whole_due: Option<Instant>,
    pub has_checkpoints: bool,
    /// As last seen. File events have to be asked for again when it changes.
    pub identity: Option<FolderIdentity>,
}

impl Lookout {
    pub fn new(folder: PathBuf, mode: Mode) -> Self {
        Self {
            folder,
            mode,
            memory: None,
            errand: None,
            is_stuck: false,
            is_to_forget: false,
            is_to_rest: false,
            scope: Scope::default(),
            due: None,
            whole_due: None,
            has_checkpoints: false,
            identity: None,
        }
    }

    pub fn ask(&mut self, look: Look) {
        match look {
            Look::Rest => return self.is_to_rest = true,
            Look::Again => self.scope.is_whole_folder = true,
            Look::Afresh => (self.is_to_forget, self.is_to_rest) = (true, false),
            Look::Hashing(paths) => self.scope.to_hash.extend(paths),
        }
        self.due = Some(Instant::now());
    }

    pub fn note_event(&mut self, path: PathBuf) {
        self.scope.touched.insert(path);
        let soon = Instant::now() + SETTLE;
        self.due = Some(self.due.map_or(soon, |due| due.min(soon)));
    }

    pub fn is_stuck(&self) -> bool {
        self.is_stuck
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.due.into_iter().chain(self.whole_due).min().filter(|_| self.errand.is_none())
    }

    /// Takes what the last look found, and starts the next if it is due.
    pub fn poll(&mut self, bell: &Sender<Message>) -> Option<Input> {
        let mut input = None;
        if let Some(errand) = &mut self.errand {
            let Some(outcome) = errand.poll() else {
                let has_just_stuck = !self.is_stuck && errand.has_been_still_for(errand::PATIENCE);
                self.is_stuck |= has_just_stuck;
                return has_just_stuck.then(|| Input::FolderStuck(self.folder.clone()));
            };
            input = self.take(outcome).map(|snapshot| Input::Snapshot(self.folder.clone(), snapshot));
        }
        if std::mem::take(&mut self.is_to_forget) {
            self.memory = Some(Memory::Full(Scanner::new(self.folder.clone())));
            input = None;
        }
        if let (true, Some(Memory::Full(scanner))) = (std::mem::take(&mut self.is_to_rest), &self.memory) {
            self.memory = Some(Memory::Resting(scanner.summary(), self.identity));
        }
        if self.next_due().is_some_and(|due| due <= Instant::now()) {
            self.start(bell);
        }
        input
    }

    fn start(&mut self, bell: &Sender<Message>) {
        self.due = None;
        let Some(memory) = self.memory.take() else { return };
        let mut scope = std::mem::take(&mut self.scope);
        scope.is_whole_folder |= self.whole_due.is_none_or(|due| due <= Instant::now());
        let folder = self.folder.clone();
        self.errand = Some(Errand::start(bell, move || {
            let (memory, snapshot) = match memory {
                Memory::Full(mut scanner) => {
                    let snapshot = scanner.look(&scope);
                    (Memory::Full(scanner), Some(snapshot))
                }
                Memory::Resting(held, identity) => {
                    let now = scanner::identity(&folder);
                    let has_changed = now != identity || scanner::glance(&folder) != held;
                    (memory, has_changed.then(|| Snapshot { whole: true, folder: now, ..Snapshot::default() }))
                }
            };
            let cost = crate::priority::processor_time(libc::CLOCK_THREAD_CPUTIME_ID);
            Outcome { memory, snapshot, cost, was_whole_folder: scope.is_whole_folder }
        }));
    }

    /// Returns the snapshot, if the controller has anything to learn from it.
    fn take(&mut self, outcome: Outcome) -> Option<Snapshot> {
        self.errand = None;
        if self.mode == Mode::Watch {
            let after = |(least, times): (Duration, u32)| {
                Instant::now() + (outcome.cost * times).clamp(least, LONGEST_INTERVAL)
            };
            let is_first = outcome.snapshot.as_ref().is_some_and(|snapshot| snapshot.whole);
            if outcome.was_whole_folder {
                // The first look reads every checkpoint, which later ones need not.
                self.whole_due = Some(after(if is_first { (OTHERWISE.0, 0) } else { OTHERWISE }));
            }
            let is_absent = outcome.snapshot.as_ref().is_some_and(|snapshot| snapshot.folder.is_none());
            if is_absent || matches!(&outcome.memory, Memory::Full(scanner) if scanner.is_awaiting()) {
                self.due = self.due.or(Some(after(WHILE_AWAITING)));
            }
        }
        if let Memory::Full(scanner) = &outcome.memory {
            self.has_checkpoints = scanner.has_checkpoints();
        }
        self.memory = Some(outcome.memory);
        let was_stuck = std::mem::take(&mut self.is_stuck);
        let Some(snapshot) = outcome.snapshot else {
            return was_stuck.then(|| Snapshot { folder: self.identity, ..Snapshot::default() });
        };
        let is_elsewhere = std::mem::replace(&mut self.identity, snapshot.folder) != snapshot.folder;
        let is_news = snapshot.whole || is_elsewhere || !snapshot.changed.is_empty() || !snapshot.gone.is_empty();
        (is_news || was_stuck).then_some(snapshot)
    }
}
