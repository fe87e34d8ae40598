//! Taking a job's losses further, a step at a time, in one precision.

use std::time::Instant;

use anyhow::Result;

use super::loss::Prepared;
use super::{Predictor, Progress};
use crate::config::Precision;
use crate::job::{Setup, Timing};
use crate::record::{BF16, Scored, Stage};
use crate::text::windows::Window;

/// A step has at least this many tokens, or the cores would not be kept busy.
const LEAST_STEP: usize = 256;

/// A model that is held whole reports at least this often on its way through the sample, in case it is stopped.
const LEAST_STEPS: usize = 8;

pub struct Scoring {
    splits: Vec<Prepared>,
    /// The precision that is used where bf16 is not.
    exact: String,
    in_bf16: bool,
    has_passed_trial: bool,
    /// Of the last step.
    tokens_a_second: Option<f64>,
}

impl Scoring {
    pub fn new(splits: Vec<Prepared>, model: &dyn Predictor, precision: Precision, setup: &Setup) -> Self {
        let exact = setup.precision.clone();
        let mut scoring = Self { splits, exact, in_bf16: false, has_passed_trial: false, tokens_a_second: None };
        let begun: Vec<_> = scoring.splits.iter().filter_map(Prepared::begun_in).collect();
        // Some of the splits that made bf16 worth it may be whole by now.
        let tokens = if begun.is_empty() { scoring.tokens() } else { usize::MAX };
        // A preference loss rests on a difference of sums, in which a rounding that the trial passes can be large.
        let has_pairs = scoring.splits.iter().any(|split| split.reference().is_some());
        let may_round = precision == Precision::Auto && !has_pairs && begun.iter().all(|&begun| begun == BF16);
        scoring.use_bf16(may_round && model.gains_by_bf16(tokens));
        scoring
    }

    /// All that go through the model for the whole of every split.
    pub fn tokens(&self) -> usize {
        self.splits.iter().map(|split| split.cuts.total()).sum()
    }

    pub fn is_whole(&self) -> bool {
        self.splits.iter().all(|split| split.done() == split.cuts.each.len())
    }

    /// Those that have got as far as a stage.
    pub fn results(&self) -> Vec<Scored> {
        let all = self.splits.iter().map(|split| split.scored.clone());
        all.filter(|scored| scored.sliced.stage().is_some()).collect()
    }

    pub fn reach(&mut self, stage: Stage, model: &mut dyn Predictor, progress: Progress) -> Result<Timing> {
        let ends: Vec<_> = self.splits.iter().map(|split| split.end_of(stage)).collect();
        self.score(&ends, model, progress)
    }

    /// Goes on for about `seconds`. `progress` is told how far it is to the next stage.
    pub fn step(&mut self, seconds: Option<f64>, model: &mut dyn Predictor, progress: Progress) -> Result<Timing> {
        let most = model.tokens_a_read().unwrap_or(self.tokens() / LEAST_STEPS);
        let least = model.tokens_a_read().map_or(LEAST_STEP, |tokens| tokens / LEAST_STEPS);
        let wanted = match (seconds, self.tokens_a_second) {
            (Some(seconds), Some(rate)) => (seconds * rate) as usize,
            (Some(_), None) => least,
            (None, _) => most,
        };
        let furthest_behind = self.splits.iter().map(Prepared::share_done).fold(1.0, f64::min);
        let share = furthest_behind + wanted.min(most).max(least) as f64 / self.tokens() as f64;
        let end = |split: &Prepared| {
            let at_least = split.done() + usize::from(split.share_done() == furthest_behind);
            split.cuts.within(share).max(at_least).min(split.cuts.each.len())
        };
        let ends: Vec<_> = self.splits.iter().map(end).collect();

        let cost = |end: &dyn Fn(usize, &Prepared) -> usize| {
            self.splits.iter().enumerate().map(|(at, split)| split.cuts.cost(end(at, split)) as u64).sum::<u64>()
        };
        let (before, after) = (cost(&|_, split| split.done()), cost(&|at, _| ends[at]));
        let next_stage = cost(&|at, split| split.end_of_next_stage().max(ends[at]));
        self.score(&ends, model, &mut |done, total| progress(before + (after - before) * done / total, next_stage))
    }

    /// Takes each split to so many slices. bf16 is put on trial before any result in it is whole.
    fn score(&mut self, ends: &[usize], model: &mut dyn Predictor, progress: Progress) -> Result<Timing> {
        let completes = self.splits.iter().zip(ends).any(|(split, &end)| end == split.cuts.each.len());
        if self.in_bf16 && completes && !self.has_passed_trial {
            let all: Vec<_> = self.splits.iter().flat_map(Prepared::windows).cloned().collect();
            self.has_passed_trial = model.passes_bf16_trial(&all)?;
            self.use_bf16(self.has_passed_trial);
        }
        let windows: Vec<Window> = self.splits.iter().zip(ends).flat_map(|(split, &end)| split.wanted(end)).collect();
        let started = Instant::now();
        let predictions = model.losses(&windows, self.in_bf16, progress)?;
        let (seconds, tokens) = (started.elapsed(), windows.iter().map(|window| window.input.len()).sum::<usize>());
        // A loss that is not finite is believed only in f32.
        if self.in_bf16 && predictions.iter().flatten().any(|prediction| !prediction.nats.is_finite()) {
            self.use_bf16(false);
            return self.score(ends, model, progress);
        }
        let mut predictions = predictions.into_iter().flatten().map(|prediction| f64::from(prediction.nats));
        for (split, &end) in self.splits.iter_mut().zip(ends) {
            split.take(end, &mut predictions);
        }
        self.tokens_a_second = (tokens > 0).then(|| tokens as f64 / seconds.as_secs_f64());
        Ok(Timing { seconds: seconds.as_secs_f64(), share: tokens as f64 / self.tokens().max(1) as f64 })
    }

    fn use_bf16(&mut self, in_bf16: bool) {
        self.in_bf16 = in_bf16;
        for split in &mut self.splits {
            split.set_precision(if in_bf16 { BF16 } else { &self.exact });
        }
    }
}
