//! Which checkpoint a worker is given next, and the job for it.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};

use super::backlog::{self, Need};
use super::run::Run;
use super::sources::Source;
use super::{Records, alerts};
use crate::config::{DeviceChoice, Precision, Split};
use crate::history::{CheckpointKind, CheckpointState, SetRecord};
use crate::job::{Begun, Job, ModelPart, ModelSource, Purpose, Work};
use crate::record::{AnyPath, CheckpointId, Continuation, SampleKey, TRAIN};

/// What workers are doing for one run, and have left half done.
#[derive(Default)]
pub struct Working {
    pub busy: BTreeSet<CheckpointId>,
    /// The checkpoints whose tasks have been started and not finished, with what is done of the task at hand.
    pub begun: BTreeMap<CheckpointId, Option<Begun>>,
    /// A digest of each sample that was frozen since the run was loaded.
    pub frozen: BTreeMap<SampleKey, String>,
    /// When a worker was last started for it, so that runs take turns.
    pub served: Option<u64>,
    /// The device line last logged.
    pub device: String,
    /// Log lines that wait for their verdict, each with its step.
    pub results: Vec<(u64, String)>,
}

impl Working {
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
    Sheet,
    Check,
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
    if let Some(id) = kept.into_iter().chain(unchecked.into_iter().flatten().filter(is_touched)).find(can_start) {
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
    let sheet = with_need(Need::Sheet).map(|id| (Urgency::Sheet, id));
    let check = with_need(Need::Check).map(|id| (Urgency::Check, id));
    let tasks = begun.chain(with_need(Need::Tasks)).map(|id| (Urgency::Tasks, id));
    sheet.chain(check).chain(tasks).find(|(_, id)| can_start(id))
}

/// A job, with what its results are to be added to.
pub struct Assignment {
    pub job: Job,
    pub source: Source,
    pub sets: Vec<SetRecord>,
    pub sheet_key: Option<String>,
    /// The generations that are already recorded, by the protocol of their prompt.
    pub written: Vec<(String, Continuation)>,
}

/// `slot` and `sharing` are as in [`Purpose::Watch`].
pub fn assign(
    run: &Run,
    id: CheckpointId,
    urgency: Urgency,
    records: &dyn Records,
    slot: usize,
    sharing: usize,
) -> Result<Assignment> {
    let (history, checkpoint) = (&run.history, &run.history[id]);
    let orders = run.orders.as_ref().context("the run is not watched")?;
    let wanted = orders.prepared().context("the run's settings are not ready")?;
    let source = run.sources.source(history, checkpoint).context("the checkpoint is gone")?;
    let mut settings = orders.config.settings.clone();
    if run.retries.get(id).is_some_and(|retry| retry.on_cpu) {
        settings.device = DeviceChoice::Cpu;
    }
    // A run keeps one precision where it can, and f32 can always be kept.
    if history.curves().iter().any(|curve| curve.has_f32()) {
        settings.precision = Precision::F32;
    }

    let splits = wanted.sets.splits(&history.run.facts);
    let is_missing = |split: &&Split| history.loss(&SetRecord::from(*split).key, id).is_none();
    let (mut work, mut sets, mut written) = (Vec::new(), Vec::new(), Vec::new());
    for split in splits.iter().filter(is_missing) {
        work.push(Work::Loss { split: split.clone(), sample: records.sample(run.id(), split.sample_key)? });
        sets.push(SetRecord::from(split));
    }
    let shows_generations = !checkpoint.superseded && !history.run.displaced;
    if let Some(mut sheet) =
        wanted.sheet.clone().filter(|_| shows_generations && checkpoint.sheet_key != wanted.sheet_key)
    {
        written = records.generations(id)?;
        sheet.done = written.iter().map(|(protocol, _)| protocol.clone()).collect();
        work.push(Work::Sheet(sheet));
    }
    if urgency == Urgency::Tasks {
        let begun = run.working.begun.get(&id).cloned().flatten();
        let missing = backlog::missing_tasks(history, wanted, checkpoint);
        work.extend(missing.map(|order| Work::Task { order: order.clone().into(), begun: begun.clone() }));
    }

    let origin = if source.copied_from.is_some() { history.run.folder.0.clone() } else { source.path.clone() };
    let model = ModelSource {
        path: AnyPath(source.path.clone()),
        origin: AnyPath(origin),
        stamp: source.stamp,
        part: if checkpoint.kind == CheckpointKind::Base { ModelPart::Base } else { ModelPart::Whole },
        chat_tuned: history.run.facts.chat_tuned,
    };
    // Weights that were hashed but never loaded are not yet known to be a model.
    let content = checkpoint.content.filter(|_| checkpoint.state == CheckpointState::Evaluated);
    let train = splits.into_iter().find(|split| split.name == TRAIN);
    let job = Job::new(model, Purpose::Watch { content, slot, sharing }, settings, train, work);
    Ok(Assignment { job, source, sets, sheet_key: wanted.sheet_key.clone(), written })
}
