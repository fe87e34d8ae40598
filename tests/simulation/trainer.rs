//! Experiments, their true losses, and the trainer that saves them.

use std::path::PathBuf;
use std::rc::Rc;

use rand::RngExt;
use stepwatch::record::{Fingerprint, Logged};

use crate::disk::File;
use crate::world::{Happening, World};

pub const INTERVAL: u64 = 10;

/// How a trainer saves, which decides what there is to tell its experiments apart by.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    /// Numbered folders with the whole log, as the Hugging Face Trainer writes.
    Logged,
    /// Numbered folders with nothing but weights.
    Bare,
    /// One file with its settings, over and over, as nanoGPT writes.
    OneFile,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Weights {
    pub experiment: usize,
    /// Each resume starts another.
    pub branch: u64,
    pub step: u64,
}

impl Weights {
    pub fn fingerprint(self) -> Fingerprint {
        Fingerprint((self.experiment as u64) << 40 | self.branch << 20 | self.step)
    }

    pub fn of(fingerprint: Fingerprint) -> Self {
        Self {
            experiment: (fingerprint.0 >> 40) as usize,
            branch: fingerprint.0 >> 20 & 0xfffff,
            step: fingerprint.0 & 0xfffff,
        }
    }
}

#[derive(Debug)]
pub struct Experiment {
    /// The save at which its validation loss is lowest. One beyond the last never overfits.
    pub turn: u64,
    pub level: f64,
    pub last_step: u64,
}

/// The text that a run is scored on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Measure {
    pub data: u64,
    pub size: u64,
}

impl World {
    /// On other data the best is a save earlier, and the size of the sample moves every loss a little.
    pub fn true_loss(&self, weights: Weights, measure: Measure) -> f64 {
        let experiment = &self.experiments[weights.experiment];
        let (save, turn) = ((weights.step / INTERVAL) as f64, (experiment.turn - measure.data % 2) as f64);
        let distance = if save < turn { 0.03 * (turn - save) } else { 0.0413 * (save - turn) };
        experiment.level * (1.0 + distance + 0.001 * weights.branch as f64 + 0.0001 * measure.size as f64)
    }

    pub fn training_loss(&self, weights: Weights) -> f64 {
        self.experiments[weights.experiment].level * 0.9f64.powf((weights.step / INTERVAL) as f64)
            + 0.001 * weights.branch as f64
    }

    pub fn log_of(&self, lineage: &[Weights]) -> Vec<Logged> {
        let entry = |&weights: &Weights| Logged {
            step: weights.step,
            train_loss: Some(self.training_loss(weights)),
            val_loss: self
                .climate
                .logs_validation
                .then(|| self.true_loss(weights, Measure { data: 0, size: 0 }) + 0.05),
            val_bpb: None,
        };
        lineage.iter().map(entry).collect()
    }
}

pub struct Trainer {
    pub folder: PathBuf,
    pub experiment: usize,
    pub branch: u64,
    /// What its next save descends from.
    pub lineage: Vec<Weights>,
    /// Tells the saves that were planned for it from those of an earlier trainer.
    pub number: u64,
}

impl World {
    pub fn add_experiment(&mut self) -> usize {
        let saves = self.climate.saves;
        let turn = if self.climate.overfits { self.random.random_range(3..=6) } else { saves + 5 };
        // Levels differ, so that one experiment's ordinary checkpoint may beat another's best.
        let level = self.random.random_range(1.0..3.0);
        let last_step = INTERVAL * if self.climate.finishes { saves } else { 1000 };
        self.experiments.push(Experiment { turn, level, last_step });
        self.experiments.len() - 1
    }

    pub fn start_trainer(&mut self, folder: PathBuf, experiment: usize, lineage: Vec<Weights>) {
        self.trainers_started += 1;
        let number = self.trainers_started;
        let branch = if lineage.is_empty() { 0 } else { number };
        self.trainer = Some(Trainer { folder, experiment, branch, lineage, number });
        self.plan_save(number);
    }

    fn plan_save(&mut self, number: u64) {
        let gap = self.climate.gap * self.random.random_range(0.9..1.1);
        self.after(gap, Happening::BeginSave(number));
    }

    pub fn begin_save(&mut self, number: u64) {
        let Some(trainer) = self.trainer.as_ref().filter(|trainer| trainer.number == number) else { return };
        let step = trainer.lineage.last().map_or(0, |last| last.step) + INTERVAL;
        if self.saves_left == 0 || step > self.experiments[trainer.experiment].last_step {
            self.trainer = None;
            return;
        }
        let weights = Weights { experiment: trainer.experiment, branch: trainer.branch, step };
        let (folder, lineage) = (trainer.folder.clone(), [&trainer.lineage[..], &[weights]].concat());
        let file = File { lineage: Rc::new(lineage), is_whole: false, inode: 0, stamp: 0, saved_at: 0.0 };
        self.write(&folder, file);
        self.after(0.3, Happening::EndSave(number));
    }

    pub fn end_save(&mut self, number: u64) {
        let Some(trainer) = self.trainer.as_mut().filter(|trainer| trainer.number == number) else { return };
        let step = trainer.lineage.last().map_or(0, |last| last.step) + INTERVAL;
        trainer.lineage.push(Weights { experiment: trainer.experiment, branch: trainer.branch, step });
        let (folder, lineage) = (trainer.folder.clone(), trainer.lineage.clone());
        self.tell(|| format!("saved {:?} in {folder:?}", lineage.last().unwrap()));
        self.write(
            &folder,
            File { lineage: Rc::new(lineage.clone()), is_whole: true, inode: 0, stamp: 0, saved_at: 0.0 },
        );
        self.tally.count("save");
        self.saves_left -= 1;
        // It deletes only its own saves, and leaves what an earlier experiment or branch has left.
        if let Some(old) = self.climate.limit.and_then(|limit| lineage.iter().rev().nth(limit)) {
            self.delete(&folder, *old);
        }
        self.plan_save(number);
    }
}
