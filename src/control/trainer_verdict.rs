//! The verdict's rule on the trainer's own log, and when that stands in for our losses.

use std::ops::Bound::{Excluded, Included, Unbounded};

use crate::config::Thresholds;
use crate::history::{CheckpointKind, CheckpointRecord, CheckpointState, History};
use crate::record::{CheckpointId, Quantity, State};
use crate::verdict::{Judge, Point, Sampling, Verdict};

/// Seconds for which our losses must be behind before the log stands in, so that it does not at every save.
const LAG_PATIENCE: f64 = 5.0;

#[derive(Clone)]
pub struct LogJudge {
    judge: Judge,
    /// The last step that it has taken.
    through: Option<u64>,
    /// Since the last evaluation.
    train_sum: f64,
    train_count: u32,
    /// The verdict on the last evaluation, with its step.
    pub last: Option<(u64, Verdict)>,
}

impl LogJudge {
    /// For a log whose losses are of this quantity.
    pub fn new(thresholds: Thresholds, quantity: Quantity) -> Self {
        Self {
            judge: Judge::new(thresholds, false).of(quantity).on_log(),
            through: None,
            train_sum: 0.0,
            train_count: 0,
            last: None,
        }
    }

    pub fn advance(&mut self, history: &History, step: u64) {
        for (_, entry) in history.log().range((self.through.map_or(Unbounded, Excluded), Included(step))) {
            if let Some(loss) = entry.train_loss {
                self.train_sum += loss;
                self.train_count += 1;
            }
            if entry.validation().is_some() {
                let train = (self.train_count > 0).then(|| self.train_sum / f64::from(self.train_count));
                let point = Point { step: entry.step, train, val: entry.validation() };
                self.last = Some((entry.step, self.judge.next(point, &mut |_, _| Sampling::default())));
                (self.train_sum, self.train_count) = (0.0, 0);
            }
        }
        self.through = Some(step);
    }
}

/// Since when our losses have been behind the trainer's saves.
#[derive(Default)]
pub struct Lag(Option<f64>);

impl Lag {
    /// They are behind if there are none, if two later saves have none, or if the last save will get none.
    pub fn is_long(&mut self, history: &History, now: f64) -> bool {
        let is_behind = history.deciding_curve().is_some_and(|curve| {
            let mut unscored = history.on_curve().rev().take_while(|one| curve.get(one.id).is_none());
            unscored.next().is_some_and(|newest| {
                newest.state != CheckpointState::Pending || unscored.next().is_some() || history.on_curve().len() == 1
            })
        });
        self.0 = is_behind.then(|| self.0.unwrap_or(now));
        self.0.is_some_and(|since| history.run.conditions.log_stands_in || now - since >= LAG_PATIENCE)
    }
}

/// The log's verdict on the newest checkpoint.
pub struct StandIn {
    pub newest: CheckpointId,
    pub verdict: Verdict,
    /// The log's best, if we have no loss for it.
    pub unscored_best: Option<CheckpointId>,
}

/// `theirs` has taken the log as far as `ours`, our latest verdict. The log stands in only if it knows more, and never
/// against an alert of ours or against our word on steps that both have judged.
pub fn stand_in(history: &History, mut theirs: LogJudge, ours: Option<&Verdict>) -> Option<StandIn> {
    let before = theirs.last.take();
    let is_decided = ours.is_some_and(|ours| ours.state != State::TooEarly && ours.state != State::Unknown);
    if ours.is_some_and(|ours| ours.state.alerts()) || is_decided && before.is_some_and(|(_, then)| then.state.alerts())
    {
        return None;
    }
    let newest = history.on_curve().next_back()?;
    theirs.advance(history, newest.step);
    let (step, mut verdict) = theirs.last.filter(|(_, verdict)| verdict.state != State::Unknown)?;
    verdict.reason = format!("by the trainer's log, until step {step} has been scored, {}", verdict.reason);
    let best = verdict.best_step.and_then(|step| nearest_save(history, step));
    let unscored_best = best.filter(|best| history.deciding_loss(best.id).is_none());
    verdict.best_step = unscored_best.map(|best| best.step).or(ours.and_then(|ours| ours.best_step));
    Some(StandIn { newest: newest.id, verdict, unscored_best: unscored_best.map(|best| best.id) })
}

/// A trainer may evaluate at other steps than it saves at.
fn nearest_save(history: &History, step: u64) -> Option<&CheckpointRecord> {
    let around = [history.below_step(step).next_back(), history.from_step(step).next()].into_iter().flatten();
    around.filter(|one| one.kind != CheckpointKind::Base).min_by_key(|one| one.step.abs_diff(step))
}
