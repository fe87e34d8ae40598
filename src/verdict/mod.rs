//! What a run's losses say, checkpoint by checkpoint. `docs/verdict.md` states the rule and measures it.

mod noise;
#[cfg(test)]
pub(crate) mod tests;

use crate::config::Thresholds;
use crate::record::{Caveat, Objective, Quantity, State};

/// A loss that has blown up counts as diverged after this many checkpoints, even while it falls.
const MAX_SPIKE_LENGTH: usize = 6;

/// A preference loss can come so near zero that a large share of it is nothing. A smaller rise than this does not count.
const LEAST_PREFERENCE_RISE: f64 = 0.01;

/// The losses at one checkpoint. Unknown ones are absent.
#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub step: u64,
    pub train: Option<f64>,
    pub val: Option<f64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub state: State,
    /// One sentence, with the numbers.
    pub reason: String,
    /// The step with the lowest validation loss so far, among those whose losses are all finite.
    pub best_step: Option<u64>,
    /// Whether it would be an alert, or another one, if what has been scored so far held for the rest of the sample.
    pub is_in_doubt: bool,
}

/// What sampling leaves unknown of the difference between two validation losses. Zeros stand for nothing known.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sampling {
    /// Its standard error on the whole sample.
    pub error: f64,
    /// How much of it may go when the rest of the sample has been scored.
    pub doubt: f64,
    /// The change in training loss on the text that both have been scored on, where that is not all of it.
    pub train_change: Option<f64>,
}

/// For the losses at two steps.
pub type SamplingOf<'a> = &'a mut dyn FnMut(u64, u64) -> Sampling;

/// Takes a run's points in step order. Each verdict rests on its point and those before it.
#[derive(Clone)]
pub struct Judge {
    thresholds: Thresholds,
    /// Whether the training loss is measured as the validation loss is, on a fixed sample.
    rescored_train: bool,
    quantity: Quantity,
    is_on_log: bool,
    caveat: Option<Caveat>,
    /// Whether any validation loss has been finite.
    has_had_val: bool,
    /// The points with finite losses and a validation loss, those losses, and the index of the lowest.
    points: Vec<Point>,
    vals: Vec<f64>,
    best: usize,
    lowest_train: f64,
    /// How many times in a row the loss has been above its best, well above it, and blown up.
    streaks: [usize; 3],
    /// The last verdict that finite losses gave.
    last: (State, String),
    is_in_doubt: bool,
    /// What is known of the run from losses that cannot be compared with these: its noise, and how many more it had.
    recalled_noise: f64,
    unseen: usize,
}

/// `now / then − 1`
fn change(then: f64, now: f64) -> f64 {
    if now == then { 0.0 } else { (now - then) / then.abs() }
}

/// A size of change, as in "0.42%", "3.1%" or "22%".
fn percent(change: f64) -> String {
    let size = 100.0 * change.abs();
    format!("{size:.*}%", usize::from(size < 9.95) + usize::from(size < 0.995))
}

fn moved(change: f64) -> String {
    format!("{} {}", if change > 0.0 { "rose" } else { "fell" }, percent(change))
}

fn meanwhile(train_change: Option<f64>) -> String {
    train_change.map_or(String::new(), |change| format!(", while training loss {}", moved(change)))
}

impl Judge {
    pub fn new(thresholds: Thresholds, rescored_train: bool) -> Self {
        Self {
            thresholds,
            rescored_train,
            quantity: Quantity::CrossEntropy,
            is_on_log: false,
            caveat: None,
            has_had_val: false,
            points: Vec::new(),
            vals: Vec::new(),
            best: 0,
            lowest_train: f64::INFINITY,
            streaks: [0; 3],
            last: (State::Unknown, "there is no validation loss".into()),
            is_in_doubt: false,
            recalled_noise: 0.0,
            unseen: 0,
        }
    }

    /// For validation losses of this quantity.
    pub fn of(self, quantity: Quantity) -> Self {
        Self { quantity, is_on_log: quantity == Quantity::Logged, ..self }
    }

    /// For losses that the trainer logged, whatever they are of.
    pub fn on_log(self) -> Self {
        Self { is_on_log: true, ..self }
    }

    /// For a run with this objective, of which the losses may say nothing.
    pub fn under(mut self, objective: &Objective) -> Self {
        self.caveat = objective.caveat(self.quantity);
        if let Some(caveat) = &self.caveat {
            self.last.1.clone_from(&caveat.reason);
        }
        self
    }

    pub fn caveat(&self) -> Option<&Caveat> {
        self.caveat.as_ref()
    }

    /// After a change of settings only a few checkpoints can be scored again, and the lucky best is among them. Their
    /// rise is then held to the bar that the run's earlier `losses` set, of which `unseen` have no point now.
    pub fn recall(&mut self, losses: &[f64], unseen: usize) {
        self.recalled_noise = noise::level(losses);
        self.unseen = unseen;
    }

    pub fn best_step(&self) -> Option<u64> {
        let names_best = self.caveat.as_ref().is_none_or(|caveat| caveat.names_best);
        self.points.get(self.best).filter(|_| names_best).map(|best| best.step)
    }

    fn subject(&self) -> &'static str {
        if self.quantity == Quantity::Preference { "validation preference loss" } else { "validation loss" }
    }

    /// Whether it is the trainer's evaluation that is broken, as by a batch with all its labels masked, and not its
    /// model. The Trainer logs a training loss that is not finite as 0, which only other objectives can truly be.
    fn is_broken_evaluation(&self, point: Point) -> bool {
        let trains = point.train.is_none_or(|loss| loss.is_finite() && (loss != 0.0 || self.caveat.is_some()));
        self.is_on_log && point.val.is_some() && !self.has_had_val && trains
    }

    pub fn next(&mut self, point: Point, sampling: SamplingOf) -> Verdict {
        self.is_in_doubt = false;
        let not_finite = [("validation", point.val), ("training", point.train)]
            .into_iter()
            .find(|(_, loss)| loss.is_some_and(|loss| !loss.is_finite()));
        self.has_had_val |= point.val.is_some_and(f64::is_finite);
        let (state, reason) = if self.is_broken_evaluation(point) {
            if self.caveat.is_none() {
                self.last.1 = "the trainer's validation loss has never been finite, so give --val".into();
            }
            self.last.clone()
        } else if let Some((name, _)) = not_finite {
            let best = self.best_step().map_or(String::new(), |best| format!("; the best was at step {best}"));
            (State::Diverged, format!("{name} loss is not finite at step {}{best}", point.step))
        } else {
            self.lowest_train = self.lowest_train.min(point.train.unwrap_or(f64::INFINITY));
            // A point without a validation loss says nothing new.
            if let Some(val) = point.val {
                self.points.push(point);
                self.vals.push(val);
                self.best = if val < self.vals[self.best] { self.vals.len() - 1 } else { self.best };
                if self.caveat.is_none() {
                    let noise = noise::level(&self.vals).max(self.recalled_noise);
                    self.last = self.rise(point, val, noise, sampling).unwrap_or_else(|| self.trend(point, val, noise));
                }
            }
            self.last.clone()
        };
        Verdict { state, reason, best_step: self.best_step(), is_in_doubt: self.is_in_doubt }
    }

    /// The state of a run that is above its best; none if it is not.
    fn rise(&mut self, now: Point, val: f64, noise: f64, sampling: SamplingOf) -> Option<(State, String)> {
        let (limits, best, best_val) = (self.thresholds, self.points[self.best], self.vals[self.best]);
        let rise = change(best_val, val);
        let sampling = if rise >= limits.rise / 2.0 { sampling(now.step, best.step) } else { Sampling::default() };
        let least = if self.quantity == Quantity::Preference { LEAST_PREFERENCE_RISE } else { 0.0 };
        let counted = if val - best_val > sampling.error.max(least) { rise } else { 0.0 };
        let train_change = sampling.train_change.or(best.train.zip(now.train).map(|(then, now)| change(then, now)));
        let train_blew_up = now.train.is_some_and(|train| train > 1.5 * self.lowest_train)
            && train_change.is_some_and(|change| change > 0.0);
        for (streak, holds) in self.streaks.iter_mut().zip([
            counted > limits.rise,
            counted > limits.val_rising,
            counted > limits.diverged && train_blew_up,
        ]) {
            *streak = if holds { *streak + 1 } else { 0 };
        }
        let [above, high, blown] = self.streaks;

        let stands_out = above > 0 && noise::rise_stands_out(&self.vals, self.best, noise, self.unseen);
        let is_real = stands_out && !noise::rests_on_a_lucky_low(&self.vals, self.best, limits.rise);
        let train_fell_by = |share: f64| train_change.is_some_and(|change| change < -share);
        // A state holds until the rise is under half of what began it. One noisy loss does not end an alert.
        let holds = |state: State, threshold: f64| self.last.0 == state && rise >= threshold / 2.0;
        let is_lasting = || high >= 3 && !noise::is_recovering(&self.vals, self.best);
        let alert_at = |sure: f64| {
            let has_blown_up = blown >= MAX_SPIKE_LENGTH || blown >= 2 && !noise::has_eased(&self.vals, self.best, 1);
            let has_risen = above >= 2 && sure > limits.rise || sure > limits.sharp_rise;
            let stays_high = is_real && sure > limits.val_rising && is_lasting();
            if has_blown_up && sure > limits.diverged || holds(State::Diverged, limits.diverged) {
                Some(State::Diverged)
            } else if is_real && has_risen && train_fell_by(limits.train_fall)
                || stays_high && train_fell_by(limits.train_fall / 3.0)
                || holds(State::Overfitting, limits.rise)
            {
                Some(State::Overfitting)
            } else {
                (stays_high || holds(State::ValRising, limits.val_rising)).then_some(State::ValRising)
            }
        };
        let alert = alert_at(counted - sampling.doubt / best_val.abs().max(f64::MIN_POSITIVE));
        // A few pairs are so noisy that even a sharp rise may not count, or its best may pass for a lucky one.
        let may_be_hidden = self.quantity == Quantity::Preference && alert.is_none() && rise > limits.sharp_rise;
        let is_in_doubt = sampling.doubt > 0.0 && (alert_at(counted) != alert || may_be_hidden);
        // A short run has not shown its noise, and its trend is all in the steep start.
        let has_turned = rise > limits.rise && self.vals.len() <= noise::SHORT_RUN;
        let is_above = stands_out || has_turned || holds(State::AboveBest, limits.rise.max(4.0 * noise));
        self.is_in_doubt = is_in_doubt;
        let state = alert.or(is_above.then_some(State::AboveBest))?;
        let reason = format!(
            "{} is {} above its best at step {}{}",
            self.subject(),
            percent(rise),
            best.step,
            meanwhile(train_change)
        );
        Some((state, reason))
    }

    /// The state of a run that is at or near its best, from the last fifth of its steps and at least three points.
    fn trend(&self, now: Point, val: f64, noise: f64) -> (State, String) {
        let (count, limits) = (self.points.len(), self.thresholds);
        if count < 3 {
            return (
                State::TooEarly,
                format!("{} is {val:.4} after {count} of the 3 checkpoints that a trend needs", self.subject()),
            );
        }
        let lately = now.step - (now.step - self.points[0].step) / 5;
        let from = self.points.partition_point(|point| point.step < lately).min(count - 3);
        let then = self.points[from];
        // With many points, each end is an average of some.
        let ends = (count - from).div_ceil(4);
        let moved_by = |loss: fn(&Point) -> Option<f64>| {
            let sum = |points: &[Point]| points.iter().map(loss).sum::<Option<f64>>();
            Some(change(sum(&self.points[from..from + ends])?, sum(&self.points[count - ends..])?))
        };
        let (val_change, train_change) =
            (moved_by(|point| point.val).unwrap_or_default(), moved_by(|point| point.train));
        // A flat state is left only by twice the change that would have prevented it.
        let slack = if matches!(self.last.0, State::Plateau | State::GapWidening) { 2.0 } else { 1.0 };
        let flat = slack * limits.flat.max(2.0 * noise / (ends as f64).sqrt());
        let train_fall = limits.train_fall / if self.last.0 == State::GapWidening { 2.0 } else { 1.0 };

        let state = if val_change <= -flat {
            State::Improving
        } else if self.rescored_train && train_change.is_some_and(|change| change < -train_fall) {
            State::GapWidening
        } else {
            State::Plateau
        };
        let (rise, best) = (change(self.vals[self.best], val), self.points[self.best].step);
        let above = (rise > limits.rise)
            .then(|| format!("; it is {} above its best at step {best}, which may be noise", percent(rise)));
        (
            state,
            format!(
                "{} {} since step {}, to {val:.4}{}{}",
                self.subject(),
                moved(val_change),
                then.step,
                meanwhile(train_change),
                above.unwrap_or_default()
            ),
        )
    }
}
