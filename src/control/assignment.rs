//! The job for a checkpoint: whatever it lacks, without what has been done already.

use anyhow::{Context, Result};

use super::backlog;
use super::run::Run;
use super::sources::Source;
use super::work::Urgency;
use super::{Mode, Records};
use crate::config::{DeviceChoice, Precision};
use crate::history::{Change, CheckpointKind, CheckpointRecord, CheckpointState, SetRecord};
use crate::job::{BegunLoss, Content, Job, ModelPart, ModelSource, Purpose, Staging, TaskOrder, Work};
use crate::record::{AnyPath, CheckpointId, Continuation, Recipe, ReferenceScores, Stage, TRAIN};

/// A job, with what its results are to be added to.
pub struct Assignment {
    pub job: Job,
    pub urgency: Urgency,
    pub source: Source,
    pub sets: Vec<SetRecord>,
    pub sheet_key: Option<String>,
    /// The generations that are already recorded, by the protocol of their prompt.
    pub written: Vec<(String, Continuation)>,
}

/// Where a worker is to run. The first three are as in [`Purpose::Watch`].
#[derive(Clone, Copy)]
pub struct Seat {
    pub slot: usize,
    pub sharing: usize,
    pub claim: Option<f64>,
    pub mode: Mode,
}

pub fn assign(
    run: &Run,
    id: CheckpointId,
    urgency: Urgency,
    seat: Seat,
    records: &dyn Records,
    now: f64,
) -> Result<Assignment> {
    let (history, checkpoint) = (&run.history, &run.history[id]);
    let orders = run.orders.as_ref().context("the run is not watched")?;
    let wanted = orders.prepared().context("the run's settings are not ready")?;
    let source = source(run, checkpoint).context("the checkpoint is gone")?;
    let mut settings = orders.config.settings.clone();
    if run.retries.get(id).is_some_and(|retry| retry.on_cpu) {
        settings.device = DeviceChoice::Cpu;
    }
    // A run keeps one precision where it can, and f32 can always be kept.
    if history.curves().iter().any(|curve| curve.has_f32()) {
        settings.precision = Precision::F32;
    }

    let splits = wanted.sets.splits(&history.run.facts);
    let (mut work, mut sets, mut written) = (Vec::new(), Vec::new(), Vec::new());
    let mut references = Vec::new();
    for split in &splits {
        let set = SetRecord::from(split);
        let begun = match history.loss(&set.key, id) {
            Some(loss) if loss.part.is_none() => continue,
            Some(loss) => records.slices(id, &set.key)?.map(|sliced| BegunLoss {
                protocol: loss.protocol,
                precision: loss.precision.clone(),
                nats: sliced.nats,
                pairs: sliced.pairs,
            }),
            None => None,
        };
        work.push(Work::Loss { split: split.clone(), sample: records.sample(run.id(), split.sample_key)?, begun });
        references.extend(reference(run, split.recipe, records)?.map(|scores| (split.recipe, scores)));
        sets.push(set);
    }
    let is_for_depth = matches!(urgency, Urgency::Confirm | Urgency::Tie);
    let shows_generations = !checkpoint.superseded && !history.run.displaced && !is_for_depth;
    let sheet_key = wanted.generations_key(&history.run.facts);
    if let Some(mut sheet) = wanted.sheet.clone().filter(|_| shows_generations && checkpoint.sheet_key != sheet_key) {
        if checkpoint.sheet_key.as_ref().is_none_or(|key| wanted.has_model_of(key, &history.run.facts)) {
            written = records.generations(id)?;
        }
        sheet.done = written.iter().map(|(protocol, _)| protocol.clone()).collect();
        sheet.drafts = run.working.drafts.get(&id).cloned().unwrap_or_default();
        work.push(Work::Sheet(sheet));
    }
    if urgency == Urgency::Tasks {
        let begun = run.working.begun.get(&id).cloned().flatten();
        let missing = backlog::missing_tasks(history, wanted, checkpoint);
        for order in missing {
            let order = TaskOrder { key: wanted.sets.task_key(&order.key, &history.run.facts), ..order.clone() };
            work.push(Work::Task { order: order.into(), begun: begun.clone() });
        }
    }

    let origin = if source.copied_from.is_some() { history.run.folder.0.clone() } else { source.path.clone() };
    let model = ModelSource {
        path: AnyPath(source.path.clone()),
        origin: AnyPath(origin),
        stamp: source.stamp,
        part: if checkpoint.kind == CheckpointKind::Base { ModelPart::Base } else { ModelPart::Whole },
        chat_tuned: history.run.facts.chat_tuned,
        quantised_base: history.run.facts.quantised_base.clone(),
    };
    let Seat { slot, sharing, claim, mode } = seat;
    let purpose = Purpose::Watch { content: content(run, checkpoint, &source), slot, sharing, claim };
    let train = splits.into_iter().find(|split| split.name == TRAIN);
    let mut job = Job::new(model, purpose, settings, train, work);
    job.references = references;
    job.staging = (mode == Mode::Watch).then(|| staging(run, id, urgency, claim.is_some(), now));
    Ok(Assignment { job, urgency, source, sets, sheet_key, written })
}

/// What a reference model has scored of the pairs that are filed under this recipe.
fn reference(run: &Run, recipe: Recipe, records: &dyn Records) -> Result<Option<ReferenceScores>> {
    let unstored = run.history.unstored_changes().iter().rev().find_map(|change| match change {
        Change::Reference(of, scores) if *of == recipe => Some(scores.clone()),
        _ => None,
    });
    if unstored.is_some() { Ok(unstored) } else { records.reference(run.id(), recipe) }
}

/// A streamed model needs its files to the end, so its first stage is read from a copy that the trainer cannot delete.
/// If that fails, the trainer's own files say why.
fn source(run: &Run, checkpoint: &CheckpointRecord) -> Option<Source> {
    let is_first_try = checkpoint.state == CheckpointState::Pending
        && !run.working.interrupted.contains(&checkpoint.id)
        && run.retries.get(checkpoint.id).is_none();
    let held = run.sources.copy_as_source(checkpoint).filter(|_| run.speed.is_streamed && is_first_try);
    held.or_else(|| run.sources.source(&run.history, checkpoint))
}

fn content(run: &Run, checkpoint: &CheckpointRecord, source: &Source) -> Content {
    // Weights that were hashed but never loaded are not yet known to be a model.
    let Some(content) = checkpoint.content.filter(|_| checkpoint.state == CheckpointState::Evaluated) else {
        return Content::Unknown;
    };
    let is_base = checkpoint.kind == CheckpointKind::Base;
    let hashed = run.working.hashed.get(&checkpoint.id).filter(|one| is_base || one.stamp == source.original_stamp());
    hashed.map_or(Content::Expected(content), |hashed| Content::Confirmed(content, hashed.fingerprint))
}

fn staging(run: &Run, id: CheckpointId, urgency: Urgency, is_claiming: bool, now: f64) -> Staging {
    let gap = run.pace.gap_while_saving(now);
    let first = if run.history.curves().iter().any(|curve| curve.needs_a_whole_loss()) {
        Stage::WHOLE
    } else if run.history.stage(id).is_some() {
        Stage::SHORTEST
    } else {
        run.speed.first_stage(gap, is_claiming)
    };
    // What follows a first stage must wait for idle cores.
    Staging {
        first,
        stops_at_first: is_claiming && urgency <= Urgency::Loss,
        step_seconds: run.speed.step_seconds(gap),
    }
}
