//! What a run's losses say, checkpoint by checkpoint. `docs/verdict.md` states the rule.

use crate::config::Thresholds;
use crate::record::State;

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
    /// The point with the lowest finite validation loss so far.
    pub best: Option<usize>,
}

/// The verdict at each point, from that point and those before it. Points are in step order.
/// `paired_error` is the standard error of the difference in validation loss between two of them, where known.
pub fn judge(
    points: &[Point],
    thresholds: &Thresholds,
    rescored_train: bool,
    paired_error: &mut dyn FnMut(usize, usize) -> Option<f64>,
) -> Vec<Verdict> {
    let mut judge = Judge {
        points,
        thresholds,
        rescored_train,
        seen: Vec::new(),
        best: None,
        lowest_train: f64::INFINITY,
        streaks: [0; 3],
        held: State::Unknown,
    };
    let mut verdicts: Vec<Verdict> = Vec::new();
    for index in 0..points.len() {
        let (state, reason) = judge.next(index, paired_error).unwrap_or_else(|| match verdicts.last() {
            Some(last) if !judge.seen.is_empty() => (last.state, last.reason.clone()),
            _ => (State::Unknown, "there is no validation loss".into()),
        });
        verdicts.push(Verdict { state, reason, best: judge.best });
    }
    verdicts
}

struct Judge<'a> {
    points: &'a [Point],
    thresholds: &'a Thresholds,
    rescored_train: bool,
    /// The points so far that have a finite validation loss, with that loss.
    seen: Vec<(usize, f64)>,
    best: Option<usize>,
    lowest_train: f64,
    /// How many times in a row the loss has been above its best, well above it, and blown up.
    streaks: [usize; 3],
    /// The last state that finite losses gave.
    held: State,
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

impl Judge<'_> {
    /// None if the point says nothing new.
    fn next(
        &mut self,
        index: usize,
        paired_error: &mut dyn FnMut(usize, usize) -> Option<f64>,
    ) -> Option<(State, String)> {
        let Point { step, train, val } = self.points[index];
        if let Some(val) = val.filter(|val| val.is_finite()) {
            self.seen.push((index, val));
            if self.best.is_none_or(|best| Some(val) < self.points[best].val) {
                self.best = Some(index);
            }
        }
        for (name, loss) in [("validation", val), ("training", train)] {
            if loss.is_some_and(|loss| !loss.is_finite()) {
                let best = self
                    .best
                    .map_or(String::new(), |best| format!("; the best was at step {}", self.points[best].step));
                return Some((State::Diverged, format!("{name} loss is not finite at step {step}{best}")));
            }
        }
        self.lowest_train = self.lowest_train.min(train.unwrap_or(f64::INFINITY));

        let (val, best_index, limits) = (val?, self.best?, self.thresholds);
        let (best, best_val) = (self.points[best_index], self.points[best_index].val?);
        let beyond_error =
            index == best_index || paired_error(index, best_index).is_none_or(|error| val - best_val > error);
        let rise = if beyond_error { change(best_val, val) } else { 0.0 };
        let train_change = best.train.zip(train).map(|(then, now)| change(then, now));
        let train_blew_up = train.is_some_and(|train| train > 1.5 * self.lowest_train)
            && train_change.is_some_and(|change| change > 0.0);
        for (streak, holds) in self.streaks.iter_mut().zip([
            rise > limits.rise,
            rise > limits.val_rising,
            rise > limits.diverged && train_blew_up,
        ]) {
            *streak = if holds { *streak + 1 } else { 0 };
        }
        let [above, high, blown] = self.streaks;

        let train_fell = train_change.is_some_and(|change| change < -limits.train_fall);
        let state = if blown >= 2 {
            State::Diverged
        } else if train_fell && (above >= 2 || rise > limits.sharp_rise)
            || self.held == State::Overfitting && rise >= limits.rise / 2.0
        {
            State::Overfitting
        } else if high >= 3 || self.held == State::ValRising && rise >= limits.val_rising / 2.0 {
            State::ValRising
        } else if rise > limits.rise {
            State::AboveBest
        } else {
            let (state, reason) = self.trend(index);
            self.held = state;
            return Some((state, reason));
        };
        self.held = state;
        let meanwhile = train_change.map_or(String::new(), |change| format!(", while training loss {}", moved(change)));
        Some((state, format!("validation loss is {} above its best at step {}{meanwhile}", percent(rise), best.step)))
    }

    /// The state of a run that is at or near its best, from the last fifth of its steps and at least three points.
    fn trend(&self, index: usize) -> (State, String) {
        let (count, now) = (self.seen.len(), self.points[index]);
        let val = self.seen[count - 1].1;
        if count < 3 {
            return (
                State::TooEarly,
                format!("validation loss is {val:.4} after {count} of the 3 checkpoints that a trend needs"),
            );
        }
        let first = self.points[self.seen[0].0].step;
        let lately =
            self.seen.partition_point(|&(earlier, _)| self.points[earlier].step < now.step - (now.step - first) / 5);
        let (from, from_val) = self.seen[lately.min(count - 3)];
        let (then, limits) = (self.points[from], self.thresholds);
        let (val_change, train_change) =
            (change(from_val, val), then.train.zip(now.train).map(|(then, now)| change(then, now)));
        let state = if self.rescored_train
            && train_change.is_some_and(|change| change < -limits.train_fall)
            && val_change > -limits.flat
        {
            State::GapWidening
        } else if val_change.abs() < limits.flat && train_change.is_none_or(|change| change.abs() < limits.flat) {
            State::Plateau
        } else {
            State::Improving
        };
        let meanwhile = train_change.map_or(String::new(), |change| format!(", while training loss {}", moved(change)));
        (state, format!("validation loss {} since step {}, to {val:.4}{meanwhile}", moved(val_change), then.step))
    }
}
