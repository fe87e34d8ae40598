//! A model of a worker, which scores a sample of uneven text in stages.

use rand::RngExt;
use stepwatch::control::{AttemptId, Input};
use stepwatch::fault::{Cause, Fault};
use stepwatch::job::{Event, Job, Purpose, Setup, Timing, Weights as Identified, Work};
use stepwatch::record::*;

use crate::daemon::Step;
use crate::trainer::{Measure, Weights};
use crate::world::{Outcome, World};

/// The tokens of each slice. Four make the shortest stage, and every two more make another.
const TOKENS: [u64; 20] = [1, 1, 1, 1, 2, 2, 4, 4, 8, 8, 16, 16, 32, 32, 64, 64, 128, 128, 256, 256];

/// Starting takes this share of the time that the whole sample does. A sample of under a second is scored at once.
const STARTING: f64 = 0.01;
const QUICK: f64 = 1.0;

pub struct Worker {
    job: Box<Job>,
    weights: Weights,
    /// How many slices it has of each split, and how many it is on its way to.
    done: Vec<usize>,
    goal: usize,
    timing: Timing,
    has_reported: bool,
    is_starved: bool,
}

fn end_of(stage: Stage) -> usize {
    4 + 2 * stage.0
}

fn share_of(slices: usize) -> f64 {
    TOKENS[..slices].iter().sum::<u64>() as f64 / 1024.0
}

fn slicing() -> Slicing {
    let slice = |(unit, tokens)| Slice { unit, document: unit, tokens, bytes: tokens, characters: tokens };
    Slicing { slices: TOKENS.into_iter().enumerate().map(slice).collect(), ends: Stage::all().map(end_of).collect() }
}

/// From -1 to 1.
fn scatter(seed: u64, slice: usize) -> f64 {
    xxhash_rust::xxh3::xxh3_64_with_seed(&[slice as u8], seed) as i64 as f64 / i64::MAX as f64
}

/// Some pairs are harder than the rest for all weights.
fn pairs(loss: f64) -> Vec<PairScore> {
    let usual = (0..TOKENS.len()).map(|slice| scatter(0, slice)).sum::<f64>() / TOKENS.len() as f64;
    let of_slice = |slice| PairScore { loss: loss + 0.3 * (scatter(0, slice) - usual), reward_margin: -loss };
    (0..TOKENS.len()).map(of_slice).collect()
}

impl Worker {
    fn claim(&self) -> Option<f64> {
        if let Purpose::Watch { claim, .. } = self.job.purpose { claim } else { None }
    }
}

impl World {
    /// Some text is far harder than the rest for all weights, and `luck` makes it a little easier or harder for each.
    fn nats(&self, weights: Weights, loss: f64) -> Vec<f64> {
        let of_slice = |(slice, &tokens): (usize, &u64)| {
            let luck = self.climate.luck * scatter(weights.fingerprint().0, slice) / (tokens as f64).sqrt();
            tokens as f64 * (1.0 + 0.3 * scatter(0, slice)) * (1.0 + luck)
        };
        let nats: Vec<_> = TOKENS.iter().enumerate().map(of_slice).collect();
        let scale = 1024.0 * loss / nats.iter().sum::<f64>();
        nats.into_iter().map(|nats| nats * scale).collect()
    }

    fn report(&mut self, attempt: AttemptId, event: Event) {
        self.soon(0.0, Step::Arrives(Input::Event(attempt, event.into())));
    }

    fn end(&mut self, attempt: AttemptId, fault: Option<Fault>) -> Outcome {
        self.soon(0.01, Step::Arrives(Input::Ended(attempt, fault)));
        Ok(())
    }

    pub fn start_worker(&mut self, attempt: AttemptId, job: Box<Job>) -> Outcome {
        let Some((weights, is_copy)) = self.read(&job.model.path, job.model.stamp) else {
            return self.end(attempt, Some(Fault::new(Cause::Changed, "it has changed")));
        };
        if is_copy && self.named_best.keys().any(|(_, named)| *named == weights) {
            self.tally.count("rescored from a copy");
        }
        let (fingerprint, path) = (weights.fingerprint(), job.model.path.clone());
        self.report(attempt, Event::Weights(Identified { path, fingerprint, content: ContentHash(fingerprint.0) }));
        let mut done = Vec::new();
        for work in &job.work {
            let Work::Loss { split, sample, begun } = work else { continue };
            if sample.is_none() {
                let sample = Sample { documents: Vec::new(), source_stamp: Stamp(0), in_training: None };
                self.report(attempt, Event::Frozen { sample_key: split.sample_key, sample });
            }
            done.push(begun.as_ref().map_or(0, |begun| begun.nats.len()));
        }
        self.check_that_nothing_is_redone(weights, &done)?;
        self.report(attempt, Event::Ready(Setup { streamed: self.climate.is_streamed, ..Setup::default() }.into()));
        let first = job
            .staging
            .filter(|staging| staging.stops_at_first || self.climate.scoring >= QUICK)
            .map_or(Stage::WHOLE, |staging| staging.first);
        let worker =
            Worker { job, weights, done, goal: 0, timing: Timing::default(), has_reported: false, is_starved: false };
        self.set_out(attempt, worker.into(), end_of(first), STARTING * self.climate.scoring);
        Ok(())
    }

    fn set_out(&mut self, attempt: AttemptId, mut worker: Box<Worker>, goal: usize, starting: f64) {
        let from = worker.done.iter().copied().min().unwrap_or(TOKENS.len());
        let share = (share_of(goal) - share_of(from)).max(0.0);
        let slowness = self.random.random_range(0.8..1.2) / worker.claim().filter(|_| self.is_crowded()).unwrap_or(1.0);
        (worker.goal, worker.timing) = (goal, Timing { seconds: share * self.climate.scoring * slowness, share });
        let is_held_up = self.is_crowded() && worker.claim().is_none();
        let seconds = if is_held_up { 0.75 } else { starting * slowness + worker.timing.seconds };
        self.soon(seconds, Step::Score(attempt, worker));
    }

    pub fn is_crowded(&self) -> bool {
        self.climate.is_crowded && self.trainer.is_some()
    }

    pub fn score(&mut self, attempt: AttemptId, mut worker: Box<Worker>) -> Outcome {
        if worker.is_starved != self.is_crowded() || worker.claim().is_some() {
            worker.is_starved = self.is_crowded();
            self.report(attempt, Event::Starved(worker.is_starved));
        }
        if worker.is_starved && worker.claim().is_none() {
            let goal = worker.goal;
            self.set_out(attempt, worker, goal, 0.0);
            return Ok(());
        }
        // A checkpoint that kills every worker is given up, and nothing is promised of it.
        let deaths = self.deaths.entry(worker.weights).or_default();
        if *deaths < 2 && !self.is_settling && self.random.random_bool(self.climate.death_chance) {
            *deaths += 1;
            self.tally.count("dead worker");
            return self.end(attempt, Some(Fault::new(Cause::Oom, "the worker was killed")));
        }
        if self.climate.is_streamed && self.read(&worker.job.model.path, worker.job.model.stamp).is_none() {
            self.tally.count("files gone from under a streamed model");
            return self.end(attempt, Some(Fault::new(Cause::Changed, "it has changed")));
        }

        let goal = worker.goal;
        worker.done.iter_mut().for_each(|done| *done = goal.max(*done));
        self.report(attempt, Event::Losses(self.losses(&worker), worker.timing));
        let done = worker.done.iter().copied().min().unwrap_or(TOKENS.len());
        self.slices_done.insert(worker.weights, done);
        self.tally.count(match () {
            () if worker.claim().is_some() => "claimed stage",
            () if worker.has_reported => "deeper stage",
            () if done < TOKENS.len() => "part-scored loss",
            () => "whole loss",
        });
        worker.has_reported = true;
        let staging = worker.job.staging.filter(|staging| done < TOKENS.len() && !staging.stops_at_first);
        let Some(staging) = staging else { return self.end(attempt, None) };
        let share = staging.step_seconds.map_or(1.0, |seconds| seconds / self.climate.scoring).min(0.125);
        let goal = (done + 1..=TOKENS.len()).rfind(|&goal| share_of(goal) <= share_of(done) + share);
        self.set_out(attempt, worker, goal.unwrap_or(done + 1), 0.0);
        Ok(())
    }

    fn losses(&self, worker: &Worker) -> Vec<Scored> {
        let mut losses = Vec::new();
        for ((split, _), &done) in worker.job.losses().zip(&worker.done) {
            let (measure, weights, is_train) =
                (Measure::of(&split.path, split.size), worker.weights, split.name == TRAIN);
            let loss = if is_train { self.training_loss(weights) } else { self.true_loss(weights, measure) };
            let (quantity, entropy, pairs) = match self.climate.has_pairs {
                true => (Quantity::Preference, 10.0 / loss, pairs(loss)[..done].to_vec()),
                false => (Quantity::CrossEntropy, loss, Vec::new()),
            };
            losses.push(Scored {
                split: split.name.clone(),
                protocol: if is_train { Protocol(measure.size) } else { measure.protocol() },
                text_hash: String::new(),
                context: 1,
                quantity,
                precision: "f32".into(),
                sliced: Sliced { slicing: slicing(), nats: self.nats(weights, entropy)[..done].to_vec(), pairs },
            });
        }
        losses
    }
}
