//! Which copies to make, move and delete. It and `holding` are the only code that decides to delete one.

use bytesize::ByteSize;

use super::backlog::Backlog;
use super::deepening::Doubts;
use super::judging::is_beaten;
use super::pace::Pace;
use super::retries::Retries;
use super::sources::{Original, Sources, has_weights_of, made_for};
use super::{Chore, Condition, CopySource, KeptCopy, Mode, Sharing, Soundness, Space};
use crate::config::Settings;
use crate::history::{CheckpointKind, CheckpointRecord, History};
use crate::record::CheckpointId;

/// A checkpoint up to this size is copied without a second thought.
pub const SMALL_BYTES: u64 = 4 << 20;

/// Copies that could wait are made all the same while they come to less than this rate.
pub const IDLE_BYTES_A_SECOND: f64 = 1e6;

/// Room on the trainer's file system, in checkpoints: what a held copy leaves free, what a copy of the best leaves
/// free, and the least that the trainer can do with.
pub const ROOM_BESIDE_HELD: f64 = 2.0;
const ROOM_BESIDE_BEST: f64 = 1.25;
pub const ROOM_FOR_A_SAVE: f64 = 1.05;

/// What is left free on any file system, for the database and everyone else: a twentieth, up to this much.
const MOST_SPARE_BYTES: u64 = 64 << 20;

/// All that a plan rests on.
pub struct Situation<'a> {
    pub history: &'a History,
    pub sources: &'a Sources,
    pub backlog: &'a Backlog,
    pub retries: &'a Retries,
    pub pace: &'a Pace,
    pub settings: &'a Settings,
    pub mode: Mode,
    pub now: f64,
    /// The best scored checkpoint, and the best one whose weights still exist, an adapter's base aside.
    pub best: Option<CheckpointId>,
    pub keepable: Option<CheckpointId>,
    pub doubts: &'a Doubts,
    /// The best while the trainer's log stands in, if we have not scored it.
    pub best_by_log: Option<CheckpointId>,
    /// Whether those reflect every result.
    pub is_judged: bool,
    /// Whether any checkpoint is still to be scored.
    pub is_scoring: bool,
    /// Whether a hook is waiting for the best to be kept.
    pub is_urgent: bool,
    /// The checkpoints that a worker has, or that have tasks under way.
    pub in_use: &'a dyn Fn(CheckpointId) -> bool,
    pub space: Space,
    pub room: Room,
    pub can_link: bool,
    pub last_copied_at: f64,
}

/// What trainers need of the file system that holds the copies.
#[derive(Clone, Copy, Default)]
pub struct Room {
    /// The largest checkpoint of any run that is saving to it.
    pub for_any_trainer: u64,
    /// Whether this run's own trainer has had too little for its next save, for long enough to be no passing dip.
    pub is_running_out: bool,
    /// Whether, moreover, that save is surely coming.
    pub is_surely_needed: bool,
    /// Whether this run's trainer is part of the way through a save.
    pub is_being_written: bool,
}

#[derive(Debug, PartialEq)]
pub enum BestCopy {
    /// It is in `best`, or there is none to keep.
    Settled,
    Coming,
    /// With the bytes that would have to be free.
    NoRoom(u64),
}

impl Situation<'_> {
    /// The one thing to do next.
    pub fn next_chore(&self) -> Option<Chore> {
        self.make_room()
            .or_else(|| self.label())
            .or_else(|| self.arrange_best())
            .or_else(|| self.discard())
            .or_else(|| self.secure_best())
            .or_else(|| self.secure_best_by_log().filter(|_| self.is_urgent))
            .or_else(|| self.keep_to_the_budget())
            .or_else(|| self.hold())
    }

    pub fn best_copy(&self) -> BestCopy {
        if self.has_best_by_log() {
            return BestCopy::Settled;
        }
        let Some(target) = self.keepable.map(|id| &self.history[id]) else { return BestCopy::Settled };
        let copy = self.sources.copy_of(target);
        if copy.is_some_and(|copy| !copy.is_linked() && (copy.is_best() || self.base_is_best())) {
            return BestCopy::Settled;
        }
        let bytes = match (copy, self.sources.original(target.id)) {
            (Some(copy), _) if !copy.is_linked() => return BestCopy::Coming,
            (Some(copy), _) => copy.bytes,
            (None, Some(original)) if !self.retries.is_hopeless(target.id) => original.model_bytes,
            (None, _) => return BestCopy::Settled,
        };
        let needed = bytes.saturating_add(self.leave_free(ROOM_BESIDE_BEST));
        if self.space.free >= needed { BestCopy::Coming } else { BestCopy::NoRoom(needed) }
    }

    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        if let (BestCopy::NoRoom(needed), Some(target)) = (self.best_copy(), self.keepable) {
            notes.push(format!(
                "Step {} is not kept, since that takes {} of free space; free some, or move keep_dir.",
                self.history[target].step,
                ByteSize(needed)
            ));
        }
        for copy in self.sources.copies().iter().filter(|copy| !copy.is_linked()) {
            let step = made_for(self.history, copy).map_or(copy.step, |checkpoint| checkpoint.step);
            match copy.soundness {
                Soundness::Intact => {}
                Soundness::Edited => notes
                    .push(format!("The copy of step {step} in {} has been edited, so it is never deleted.", copy.name)),
                Soundness::Damaged => {
                    notes.push(format!("The weights in {} are no longer those of step {step}.", copy.name))
                }
            }
        }
        for name in self.sources.stock.iter().flat_map(|stock| &stock.strays) {
            notes.push(format!("Among its copies, {name} is yours or has lost its stepwatch.json, and is left alone."));
        }
        notes
    }

    pub(super) fn leave_free(&self, checkpoints: f64) -> u64 {
        let spare = MOST_SPARE_BYTES.min(self.space.total / 20);
        spare.max((checkpoints * self.room.for_any_trainer as f64) as u64)
    }

    fn base_is_best(&self) -> bool {
        self.best.is_some_and(|best| self.history[best].kind == CheckpointKind::Base)
    }

    /// The copies that hold the weights of a checkpoint that was named best, each with that checkpoint.
    fn titled(&self) -> impl Iterator<Item = (&KeptCopy, &CheckpointRecord)> {
        let pairs = self.sources.copies().iter().filter_map(|copy| Some((copy, made_for(self.history, copy)?)));
        pairs.filter(|(copy, checkpoint)| !checkpoint.titles.is_empty() && has_weights_of(copy, checkpoint))
    }

    pub(super) fn frees_space(&self, copy: &KeptCopy) -> bool {
        match copy.sharing {
            Sharing::Nothing => true,
            Sharing::Cloned => !self.sources.trainer_has(copy.checkpoint),
            Sharing::Linked => false,
        }
    }

    /// Held copies go as soon as room is short. A best goes only for a trainer that could not otherwise save, and its
    /// last copy only if that would be enough.
    pub fn make_room(&self) -> Option<Chore> {
        let discard =
            |copy: &KeptCopy, below| Chore::Discard { copy: copy.name.clone(), condition: Condition::FreeBelow(below) };
        let written = if self.room.is_being_written { 1.0 } else { 0.0 };
        let wanted = self.leave_free(ROOM_BESIDE_HELD - written - 0.25);
        if self.space.free < wanted
            && let Some(copy) = self.first_to_make_way()
        {
            return Some(discard(copy, wanted));
        }
        if !self.room.is_running_out {
            return None;
        }
        let needed = (ROOM_FOR_A_SAVE * self.pace.checkpoint_bytes as f64) as u64;
        let candidates = || self.titled().map(|(copy, _)| copy).filter(|copy| self.frees_space(copy));
        let is_last = |copy: &KeptCopy| !self.sources.trainer_has(copy.checkpoint);
        let first = candidates().min_by_key(|copy| (is_last(copy), copy.is_best()))?;
        let would_suffice = self.space.free + candidates().map(|copy| copy.bytes).sum::<u64>() >= needed;
        (!is_last(first) || would_suffice && self.room.is_surely_needed).then(|| discard(first, needed))
    }

    fn label(&self) -> Option<Chore> {
        let (copy, checkpoint) = self.titled().find(|(copy, _)| copy.content.is_none())?;
        Some(Chore::Label { copy: copy.name.clone(), content: checkpoint.content? })
    }

    /// Puts in `best` the best of the copies that have files of their own.
    fn arrange_best(&self) -> Option<Chore> {
        let incumbent = self.sources.best_copy();
        if !self.is_judged || self.has_best_by_log() || incumbent.is_some_and(|copy| self.awaits_loss(copy.checkpoint))
        {
            return None;
        }
        if self.base_is_best() {
            return incumbent.map(|_| Chore::Demote);
        }
        let rank = |(copy, checkpoint): &(&KeptCopy, &CheckpointRecord)| {
            let loss =
                self.history.deciding_loss(checkpoint.id).filter(|loss| loss.is_finite() && !checkpoint.superseded)?;
            Some((Some(checkpoint.id) != self.keepable, loss, checkpoint.step, !copy.is_best()))
        };
        let own = self.titled().filter(|(copy, _)| copy.is_best() || !copy.is_linked());
        let ranked = own.filter_map(|pair| Some((rank(&pair)?, pair.0)));
        let (_, challenger) = ranked.min_by(|a, b| a.0.partial_cmp(&b.0).expect("the losses are finite"))?;
        (!challenger.is_best()).then(|| Chore::Promote { copy: challenger.name.clone() })
    }

    fn awaits_loss(&self, id: CheckpointId) -> bool {
        self.backlog.lacks_loss(id) && !self.retries.is_given_up(id)
    }

    fn discard(&self) -> Option<Chore> {
        if !self.is_judged {
            return None;
        }
        self.sources.copies().iter().filter(|copy| !copy.is_best() && !(self.in_use)(copy.checkpoint)).find_map(
            |copy| {
                let condition = self.condition_to_discard(copy, made_for(self.history, copy)?)?;
                Some(Chore::Discard { copy: copy.name.clone(), condition })
            },
        )
    }

    /// None for a copy that must stay.
    fn condition_to_discard(&self, copy: &KeptCopy, checkpoint: &CheckpointRecord) -> Option<Condition> {
        let is_true_copy = has_weights_of(copy, checkpoint);
        if checkpoint.titles.is_empty() {
            // With no sign that it has been scored, it may yet turn out to be the best.
            let is_unscored = !checkpoint.superseded
                && self.history.deciding_loss(checkpoint.id).is_none()
                && checkpoint.content.is_none();
            let is_wanted = self.is_wanted(checkpoint) || is_unscored && !self.retries.is_given_up(checkpoint.id);
            return (!(is_true_copy && is_wanted)).then_some(Condition::None);
        }
        let is_twin = self.sources.best_copy().is_some_and(|best| has_weights_of(best, checkpoint));
        if is_true_copy && self.is_wanted(checkpoint) && !is_twin {
            return None;
        }
        if copy.is_linked() {
            let is_beaten = self
                .keepable
                .is_some_and(|best| best != checkpoint.id && is_beaten(self.history, checkpoint, &self.history[best]));
            return (is_beaten || !is_true_copy).then_some(Condition::StillLinked);
        }
        self.condition_once_beaten(copy, checkpoint)
    }

    /// For a former best with files of its own; none unless what is in `best` is better.
    pub(super) fn condition_once_beaten(&self, copy: &KeptCopy, checkpoint: &CheckpointRecord) -> Option<Condition> {
        if !has_weights_of(copy, checkpoint) || copy.soundness != Soundness::Intact || self.awaits_loss(checkpoint.id) {
            return None;
        }
        let (_, kept) = self.titled().find(|(best, _)| best.is_best() && !best.is_linked())?;
        (kept.id == checkpoint.id || is_beaten(self.history, checkpoint, kept)).then_some(Condition::BestIs(kept.id))
    }

    /// A hard link keeps the best safe from rotation for nothing. A copy is put off for as long as a better checkpoint
    /// may make it needless.
    fn secure_best(&self) -> Option<Chore> {
        let target = &self.history[self.keepable?];
        if !self.is_judged || self.best_copy() != BestCopy::Coming {
            return None;
        }
        let leave_free = self.leave_free(ROOM_BESIDE_BEST);
        if let Some(copy) = self.sources.copy_of(target) {
            let is_due = copy.is_linked() && (copy.is_best() || self.is_copy_due(target, copy.bytes));
            return is_due.then(|| Chore::Detach { copy: copy.name.clone(), leave_free });
        }
        let original = self.sources.original(target.id).filter(|original| target.read_stamp == Some(original.stamp))?;
        if self.is_worth_linking(original) {
            return Some(Chore::Link { original: self.source(target, original)? });
        }
        // No later result can come in time for a checkpoint that the very next save deletes.
        let is_in_danger = self.is_next_to_go(target)
            && (self.later_saves(target) == 0
                || self.pace.is_last_moment(self.history, original.model_bytes, self.now));
        let is_due = is_in_danger || self.is_copy_due(target, original.model_bytes);
        is_due.then_some(Chore::Copy { original: self.source(target, original)?, leave_free })
    }

    /// The next step to putting in `best` one that we have not scored, and that a hook is about to name.
    pub fn secure_best_by_log(&self) -> Option<Chore> {
        let target = &self.history[self.best_by_log.filter(|_| self.mode == Mode::Watch)?];
        let Some(copy) = self.sources.copy_of(target) else { return self.hold_one(target, &|_| true) };
        if !copy.is_linked() {
            return (!copy.is_best()).then(|| Chore::Promote { copy: copy.name.clone() });
        }
        let leave_free = self.leave_free(ROOM_BESIDE_BEST);
        let has_room = self.space.free >= copy.bytes.saturating_add(leave_free);
        has_room.then(|| Chore::Detach { copy: copy.name.clone(), leave_free })
    }

    fn has_best_by_log(&self) -> bool {
        self.sources.best_copy().is_some_and(|copy| Some(copy.checkpoint) == self.best_by_log)
    }

    fn is_copy_due(&self, target: &CheckpointRecord, bytes: u64) -> bool {
        let is_affordable =
            bytes <= SMALL_BYTES || bytes as f64 <= IDLE_BYTES_A_SECOND * (self.now - self.last_copied_at);
        let is_over = self.history.run.displaced || self.history.is_finished() || self.pace.has_gone_quiet(self.now);
        let is_first = self.sources.best_copy().is_none() && !self.base_is_best();
        is_affordable || self.is_urgent || !self.is_scoring && (is_over || is_first || self.later_saves(target) > 0)
    }

    pub(super) fn is_worth_linking(&self, original: &Original) -> bool {
        self.can_link && original.written_once && original.model_bytes > SMALL_BYTES
    }

    fn later_saves(&self, checkpoint: &CheckpointRecord) -> usize {
        self.history.from_step(checkpoint.step + 1).len()
    }

    fn is_next_to_go(&self, checkpoint: &CheckpointRecord) -> bool {
        self.pace
            .lifespan(self.history, self.sources)
            .is_some_and(|lifespan| self.later_saves(checkpoint) + 1 >= lifespan)
    }

    pub(super) fn source(&self, checkpoint: &CheckpointRecord, original: &Original) -> Option<Box<CopySource>> {
        Some(Box::new(CopySource {
            checkpoint: checkpoint.id,
            step: checkpoint.step,
            fingerprint: checkpoint.fingerprint?,
            content: checkpoint.content,
            path: original.path.clone(),
            stamp: original.stamp,
            settings: self.settings.clone(),
        }))
    }
}
