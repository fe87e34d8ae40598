//! Which checkpoints are held beyond the trainer's rotation, within a budget of bytes.

use super::backlog::Need;
use super::copies::{IDLE_BYTES_A_SECOND, ROOM_BESIDE_HELD, SMALL_BYTES, Situation};
use super::pace::LONGEST_ROTATION;
use super::sources::made_for;
use super::{Chore, Condition, KeptCopy, Mode};
use crate::history::CheckpointRecord;
use crate::record::{CheckpointId, Stage};

/// Small checkpoints are held if they are among this many of the latest.
const NEWEST_HELD: usize = 3;

/// Held checkpoints may take this share of what is free, or the room of two.
const HELD_SHARE: u64 = 10;

/// One that is larger than this, and out of the running for best, is not worth the trainer's disk bandwidth.
const WORTH_COPYING_BYTES: u64 = 256 << 20;

/// A change of settings may be a slip. What it leaves part scored, within this share of the best, stays for their return.
const MAY_BE_BEST: f64 = 0.05;

/// Why a checkpoint is worth holding; the least goes first.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Claim {
    /// It would only complete the curve or the sheet.
    Unfinished,
    /// It is unscored, or may yet be the best.
    Open,
    PreferredByTheLog,
}

/// Then by how far its loss is thought to be below the best's, and then by its step.
type Worth = (Claim, f64, u64);

impl Situation<'_> {
    /// Whether there is still a use for its weights.
    pub(super) fn is_wanted(&self, checkpoint: &CheckpointRecord) -> bool {
        let (id, need) = (checkpoint.id, self.backlog.need(checkpoint.id));
        // Its need is not known until the run's settings have been read.
        let is_part_scored = self.history.stage(id).is_some_and(|stage| stage < Stage::WHOLE)
            && !checkpoint.superseded
            && !self.history.run.displaced;
        let has_work =
            is_part_scored || matches!(need, Some(Need::Loss | Need::FormerLoss | Need::Sheet | Need::Deeper));
        has_work && !self.retries.is_given_up(id) || self.may_be_best(checkpoint) || self.best_by_log == Some(id)
    }

    fn may_be_best(&self, checkpoint: &CheckpointRecord) -> bool {
        self.doubts.is_contender(checkpoint.id)
            || !checkpoint.superseded && self.history.was_left_near_the_best(checkpoint.id, MAY_BE_BEST)
    }

    /// Keeps checkpoints that the trainer may delete before their work is done.
    pub(super) fn hold(&self) -> Option<Chore> {
        if self.mode == Mode::Once || self.backlog.all().next().is_none() {
            return None;
        }
        let lifespan = self.pace.lifespan(self.history, self.sources);
        let newest =
            self.history.on_curve().rev().take(LONGEST_ROTATION.min(NEWEST_HELD.max(lifespan.unwrap_or(0) + 1)));
        let mut candidates: Vec<_> = newest.enumerate().collect();
        candidates.sort_by_key(|(age, checkpoint)| (!(self.in_use)(checkpoint.id), std::cmp::Reverse(*age)));
        candidates.into_iter().find_map(|(age, checkpoint)| {
            let is_next_to_go = lifespan.is_some_and(|lifespan| age + 1 >= lifespan);
            self.hold_one(checkpoint, &|bytes| is_next_to_go && self.pace.is_last_moment(self.history, bytes, self.now))
        })
    }

    /// `is_due` says whether a copy of this size can be put off no longer.
    pub(super) fn hold_one(&self, checkpoint: &CheckpointRecord, is_due: &dyn Fn(u64) -> bool) -> Option<Chore> {
        let has_tasks_begun = self.backlog.need(checkpoint.id) == Some(Need::Tasks) && (self.in_use)(checkpoint.id);
        if !(self.is_wanted(checkpoint) || has_tasks_begun) || self.sources.copy_of(checkpoint).is_some() {
            return None;
        }
        let original = self.sources.original(checkpoint.id).filter(|original| original.stamp == checkpoint.stamp)?;
        let is_unconfirmed = checkpoint.content.is_some() && checkpoint.read_stamp != Some(original.stamp);
        let (bytes, leave_free) = (original.model_bytes, self.leave_free(ROOM_BESIDE_HELD));
        if is_unconfirmed || self.space.free < bytes.saturating_add(leave_free) && self.taking_room().next().is_none() {
            return None;
        }
        // A link takes no room until the trainer deletes its own files.
        if self.is_worth_linking(original) {
            return Some(Chore::Link { original: self.source(checkpoint, original)? });
        }
        if bytes > SMALL_BYTES && !is_due(bytes) {
            return None;
        }
        let is_cheap =
            bytes <= WORTH_COPYING_BYTES || bytes as f64 <= IDLE_BYTES_A_SECOND * self.pace.usual_gap().unwrap_or(0.0);
        let worth = self.worth(checkpoint, self.lowest_logged(Some(checkpoint)));
        if worth.0 == Claim::Unfinished && !is_cheap && !has_tasks_begun {
            return None;
        }
        if self.is_within_budget(bytes, bytes) && self.space.free >= bytes.saturating_add(leave_free) {
            return Some(Chore::Copy { original: self.source(checkpoint, original)?, leave_free });
        }
        let (least, copy, condition) = self.least_worth(Some(checkpoint))?;
        (least < worth).then(|| Chore::Discard { copy: copy.name.clone(), condition })
    }

    /// Gives up the copy of least worth, while they take more than their budget.
    pub(super) fn keep_to_the_budget(&self) -> Option<Chore> {
        let largest = self.taking_room().map(|copy| copy.bytes).max()?;
        if !self.is_judged || self.is_within_budget(0, largest) {
            return None;
        }
        let (_, copy, condition) = self.least_worth(None)?;
        Some(Chore::Discard { copy: copy.name.clone(), condition })
    }

    /// The held copy to give up first when the trainer's room is short.
    pub(super) fn first_to_make_way(&self) -> Option<&KeptCopy> {
        let in_use = || self.taking_room().find(|copy| self.condition_to_give_up(copy).is_some());
        self.least_worth(None).map(|(_, copy, _)| copy).or_else(in_use)
    }

    /// Copies of checkpoints that were never named best on the whole sample, and that take room of their own. One
    /// that is not known to be this run's is not among them.
    fn taking_room(&self) -> impl Iterator<Item = &KeptCopy> {
        self.sources.copies().iter().filter(|copy| {
            let is_held = made_for(self.history, copy).is_some_and(|checkpoint| !checkpoint.has_full_title());
            is_held && !copy.is_best() && self.frees_space(copy)
        })
    }

    fn is_within_budget(&self, more: u64, size_of_one: u64) -> bool {
        let held: u64 = self.taking_room().map(|copy| copy.bytes).sum();
        // A copy is a little larger than its weights.
        held + more <= (5 * size_of_one / 2).max((self.space.free + held) / HELD_SHARE)
    }

    /// One that was ever named best goes only once `best` is better, as far as both have been scored.
    fn condition_to_give_up(&self, copy: &KeptCopy) -> Option<Condition> {
        let checkpoint = made_for(self.history, copy)?;
        if checkpoint.titles.is_empty() { Some(Condition::None) } else { self.condition_once_beaten(copy, checkpoint) }
    }

    fn least_worth(&self, newcomer: Option<&CheckpointRecord>) -> Option<(Worth, &KeptCopy, Condition)> {
        let lowest_logged = self.lowest_logged(newcomer);
        let each = self.taking_room().filter(|copy| !(self.in_use)(copy.checkpoint)).filter_map(|copy| {
            Some((self.worth(&self.history[copy.checkpoint], lowest_logged), copy, self.condition_to_give_up(copy)?))
        });
        each.min_by(|a, b| a.0.partial_cmp(&b.0).expect("no worth is NaN"))
    }

    fn logged(&self, id: CheckpointId) -> Option<f64> {
        let checkpoint = self.history.get(id).filter(|checkpoint| !checkpoint.superseded)?;
        self.history.logged_up_to(checkpoint.step).validation().filter(|loss| loss.is_finite() && *loss > 0.0)
    }

    /// The trainer's lowest validation loss for anything that there is a copy of, or for `newcomer`.
    fn lowest_logged(&self, newcomer: Option<&CheckpointRecord>) -> Option<f64> {
        let all = self.sources.copies().iter().map(|copy| copy.checkpoint).chain(newcomer.map(|one| one.id));
        all.filter_map(|id| self.logged(id)).reduce(f64::min)
    }

    fn worth(&self, checkpoint: &CheckpointRecord, lowest_logged: Option<f64>) -> Worth {
        let (id, history) = (checkpoint.id, self.history);
        let claim = if self.logged(id).is_some() && self.logged(id) == lowest_logged {
            Claim::PreferredByTheLog
        } else if history.stage(id).is_none() || self.may_be_best(checkpoint) || self.keepable == Some(id) {
            Claim::Open
        } else {
            Claim::Unfinished
        };
        let by_our_loss = |id| Some(history.deciding_loss(id)? / history.deciding_loss(self.best?)?);
        let by_the_log = || Some(self.logged(id)? / self.best.and_then(|best| self.logged(best)).or(lowest_logged)?);
        let by_the_one_before =
            || history.below_step(checkpoint.step).rev().find_map(|earlier| by_our_loss(earlier.id));
        let ratio = by_our_loss(id).or_else(by_the_log).or_else(by_the_one_before).unwrap_or(1.0);
        (claim, if ratio.is_nan() { f64::NEG_INFINITY } else { -ratio }, checkpoint.step)
    }
}
