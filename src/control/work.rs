//! Which checkpoint a worker is given next.

use std::collections::{BTreeMap, BTreeSet};

use super::attempt::Pursuit;
use super::backlog::Need;
use super::run::Run;
use super::{alerts, deepening};
use crate::history::CheckpointState;
use crate::job::{Begun, Drafts};
use crate::record::{CheckpointId, Fingerprint, SampleKey, Stage, Stamp};

/// What workers are doing for one run, and have left half done.
#[derive(Default)]
pub struct Working {
    pub busy: BTreeSet<CheckpointId>,
    /// The checkpoints whose tasks have been started and not finished, with what is done of the task at hand.
    pub begun: BTreeMap<CheckpointId, Option<Begun>>,
    pub drafts: BTreeMap<CheckpointId, Drafts>,
    /// The checkpoints that have work left and have been read through for their hash.
    pub hashed: BTreeMap<CheckpointId, Hashed>,
    /// Those whose files went while their first stage was being read from them.
    pub interrupted: BTreeSet<CheckpointId>,
    /// Whether the last work in spare time had to give way before it came to anything.
    pub was_fruitless: bool,
    /// When what is under way was last put on record.
    pub described_at: f64,
    /// A digest of each sample that was frozen since the run was loaded.
    pub frozen: BTreeMap<SampleKey, String>,
    /// When a worker was last started for it, so that runs take turns.
    pub served: Option<u64>,
    /// The device line last logged.
    pub device: String,
    /// Log lines that wait for their verdict, each with its step.
    pub results: Vec<(u64, String)>,
}

pub struct Hashed {
    pub stamp: Stamp,
    pub fingerprint: Fingerprint,
}

impl Working {
    /// For a checkpoint that has nothing left to do.
    pub fn forget(&mut self, id: CheckpointId) {
        self.drafts.remove(&id);
        self.hashed.remove(&id);
        self.interrupted.remove(&id);
    }

    pub fn is_using(&self, id: CheckpointId) -> bool {
        self.busy.contains(&id) || self.begun.contains_key(&id)
    }
}

/// How soon a piece of work is wanted; the least comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// The run's verdict or its best hangs on it.
    Decisive,
    Loss,
    /// More of the sample, for an alert that is about to act.
    Confirm,
    /// The sheet of the newest checkpoint or of the best.
    Reading,
    /// More of the sample, to tell which is the best.
    Tie,
    Check,
    /// Every other sheet, and the rest of every sample.
    Rest,
    Tasks,
}

/// `may_try` says whether a checkpoint's failures allow an attempt.
pub fn next(run: &Run, may_try: &dyn Fn(CheckpointId) -> bool) -> Option<(Urgency, CheckpointId)> {
    let (history, backlog) = (&run.history, &run.backlog);
    let can_start = |id: &CheckpointId| !run.working.busy.contains(id) && may_try(*id);
    let decisive = |id| (Urgency::Decisive, id);

    // After a change of settings the kept best goes first, so that no other is named best in its absence.
    let kept = run.sources.best_copy().map(|copy| copy.checkpoint).filter(|&id| backlog.lacks_loss(id));
    let is_touched = |&id: &CheckpointId| {
        backlog.need(id).is_some()
            && run.sources.original(id).is_some_and(|original| history[id].read_stamp != Some(original.stamp))
    };
    let awaited = alerts::awaited_through(run);
    let unchecked = [run.keeping.keepable, run.judging.latest.filter(|_| awaited.is_some())];
    // Its copy cannot be taken away, and a newer checkpoint's files might go in the same way.
    let interrupted = run.working.interrupted.iter().copied().filter(|&id| backlog.lacks_loss(id));
    if let Some(id) =
        kept.into_iter().chain(interrupted).chain(unchecked.into_iter().flatten().filter(is_touched)).find(can_start)
    {
        return Some(decisive(id));
    }

    let judged = run.judging.latest.and_then(|id| history.get(id)).map(|latest| latest.step);
    let newest_up_to = |limit: u64| {
        let lacking = backlog.in_step_order(Need::Loss).rev().skip_while(|&(step, _)| step > limit);
        let mut unjudged = lacking.take_while(|&(step, _)| Some(step) > judged).map(|(_, id)| id);
        // With a newer one under way, an older one would only fill a gap.
        let newest = unjudged.find(|id| run.working.busy.contains(id) || may_try(*id))?;
        let has_later_result = history.from_step(history[newest].step + 1).any(|later| {
            later.state == CheckpointState::Evaluated
                && backlog.need(later.id) != Some(Need::Loss)
                && history.deciding_loss(later.id).is_some()
        });
        Some(newest).filter(|id| can_start(id) && !has_later_result)
    };
    if let Some(limit) = awaited {
        let gap = || backlog.spread_out(Need::Loss).filter(|&id| history[id].step <= limit).find(can_start);
        // A spare worker that took the newest would open new gaps for the hook to wait on.
        let next_in_order = || backlog.in_step_order(Need::Loss).map(|(_, id)| id).find(can_start);
        if let Some(id) = newest_up_to(limit).or_else(gap).or_else(next_in_order) {
            return Some(decisive(id));
        }
    }
    if let Some(id) = newest_up_to(u64::MAX) {
        return Some(decisive(id));
    }
    if let Some(id) = backlog.spread_out(Need::Loss).chain(backlog.spread_out(Need::FormerLoss)).find(can_start) {
        return Some((Urgency::Loss, id));
    }

    // Tasks that were begun go on, or a run that saves often would never finish any.
    let begun = run.working.begun.keys().rev().copied().filter(|&id| backlog.need(id) == Some(Need::Tasks));
    let newest = history.on_curve().next_back().map(|newest| newest.id);
    let with_need =
        |need| newest.filter(|&id| backlog.need(id) == Some(need)).into_iter().chain(backlog.spread_out(need));
    let check = with_need(Need::Check).map(|id| (Urgency::Check, id));
    // Every part-scored loss is shown by way of a deeper best.
    let rest = run.judging.best.filter(|&id| can_deepen(run, id)).into_iter().chain(backlog.spread_out(Need::Sheet));
    let rest = rest.chain(backlog.spread_out(Need::Deeper)).map(|id| (Urgency::Rest, id));
    let tasks = begun.chain(with_need(Need::Tasks)).map(|id| (Urgency::Tasks, id));
    pressing(run).into_iter().chain(check).chain(rest).chain(tasks).find(|(_, id)| can_start(id))
}

/// The work in spare time that comes before the rest, most urgent first.
pub fn pressing(run: &Run) -> Vec<(Urgency, CheckpointId)> {
    let (history, judging) = (&run.history, &run.judging);
    let mut all = Vec::new();
    all.extend(judging.doubts.alert.iter().flat_map(|&id| against_the_best(run, id)).map(|id| (Urgency::Confirm, id)));
    if run.alerting.awaits_depth() {
        all.extend(worth_waiting_for(run).into_iter().map(|id| (Urgency::Confirm, id)));
    }

    // A sheet that was begun goes on, or a run that saves often would never finish any.
    let newest = history.on_curve().rfind(|one| one.state == CheckpointState::Evaluated).map(|newest| newest.id);
    let to_read = run.working.drafts.keys().copied().chain(newest).chain(judging.best);
    all.extend(to_read.filter(|&id| run.backlog.need(id) == Some(Need::Sheet)).map(|id| (Urgency::Reading, id)));

    all.extend(judging.doubts.ties.iter().flat_map(|&id| against_the_best(run, id)).map(|id| (Urgency::Tie, id)));
    all
}

/// The checkpoints whose deepening may change what a hook would say. Where there is time, that is any of its figures.
pub fn worth_waiting_for(run: &Run) -> Vec<CheckpointId> {
    let judging = &run.judging;
    let mut all: Vec<_> = judging.doubts.ties.iter().flat_map(|&id| against_the_best(run, id)).collect();
    if run.speed.keeps_up(run.pace.usual_gap()) {
        all.extend([judging.latest, judging.best].into_iter().flatten().filter(|&id| can_deepen(run, id)));
    }
    all
}

fn against_the_best(run: &Run, id: CheckpointId) -> Vec<CheckpointId> {
    let pair = run.judging.best.map(|best| [id, best]);
    pair.map_or(Vec::new(), |pair| deepening::to_tell_apart(&run.history, pair, &|id| can_deepen(run, id)))
}

fn can_deepen(run: &Run, id: CheckpointId) -> bool {
    run.backlog.need(id).is_some()
        && !run.retries.is_hopeless(id)
        && run.history.stage(id).is_some_and(|stage| stage < Stage::WHOLE)
}

/// How urgent a worker's present pursuit is by now, and the most urgent thing that its checkpoint needs.
pub fn urgencies(run: &Run, id: CheckpointId, pursuit: Pursuit) -> [Urgency; 2] {
    let needs: Vec<_> =
        pressing(run).into_iter().filter(|&(_, other)| other == id).map(|(urgency, _)| urgency).collect();
    let own = needs.iter().copied().find(|&urgency| (urgency == Urgency::Reading) == (pursuit == Pursuit::Sheet));
    let own = if pursuit == Pursuit::Tasks { Urgency::Tasks } else { own.unwrap_or(Urgency::Rest) };
    [own, needs.first().map_or(own, |&most| most.min(own))]
}
