//! Entering what was found in a folder into the history of the run that it belongs to.

use super::folder::Arrival;
use super::kinship::{self, LogEvidence};
use super::run::Run;
use super::sources::Original;
use super::{Contents, Ids, Sighting, alerts};
use crate::history::{CheckpointKind, CheckpointRecord, CheckpointState, FinalModel, History};
use crate::record::{AnyPath, CheckpointId, Stamp, Start};

/// How a checkpoint that is not recorded joins a run.
#[derive(Clone, Copy)]
pub struct Joining {
    /// The lowest step whose checkpoint it undoes.
    pub rewinds_to: Option<u64>,
    pub doubted: bool,
    /// The lowest id among the checkpoints that were found together with it.
    pub found_with: CheckpointId,
}

/// For weights that are already recorded. Returns false if their log shows that they were given to the wrong run.
pub fn welcome_back(run: &mut Run, id: CheckpointId, arrival: &Arrival, contents: &Contents) -> bool {
    let (history, sighting) = (&mut run.history, &arrival.sighting);
    let is_rewritten = history[id].stamp != sighting.stamp;
    if history[id].superseded {
        restore(run, id, contents);
    } else if is_rewritten && !run.sources.trainer_has(id) && !take_own_log(history, id, contents) {
        return false;
    }
    if is_rewritten && !run.sources.trainer_has(id) && run.pace.note_repeat(&run.history[id], sighting.saved_at) {
        alerts::note_rerun(run, id);
    }
    if !run.sources.trainer_has(id) {
        run.history.edit(id, |checkpoint| {
            checkpoint.path = AnyPath(sighting.path.clone());
            checkpoint.stamp = sighting.stamp;
            checkpoint.fingerprint = Some(contents.fingerprint);
            if contents.content.is_some() && contents.content == checkpoint.content {
                checkpoint.read_stamp = Some(sighting.stamp);
            }
            if is_rewritten {
                checkpoint.fault = None;
            }
            if is_rewritten && checkpoint.state == CheckpointState::Failed {
                checkpoint.state = CheckpointState::Pending;
            }
        });
    }
    add_original(run, id, arrival);
    learn(run, id, sighting, contents);
    true
}

/// A checkpoint may be found before its log is written, or beside the log of the one that it overwrote.
fn take_own_log(history: &mut History, id: CheckpointId, contents: &Contents) -> bool {
    let is_consistent = |evidence| matches!(evidence, LogEvidence::Agrees | LogEvidence::Silent);
    if !is_consistent(kinship::compare_logs(history, contents)) {
        history.clear_log(id);
        match kinship::compare_logs(history, contents) {
            LogEvidence::Contradicts => {
                history.switch_branch(&[id], &[]);
                return false;
            }
            LogEvidence::PartsAt(step) | LogEvidence::MayPartAt(step) => {
                let undone: Vec<_> =
                    history.from_step(step).map(|other| other.id).filter(|&other| other < id).collect();
                history.switch_branch(&undone, &[]);
            }
            LogEvidence::Agrees | LogEvidence::Silent => {}
        }
    }
    history.add_log(id, &contents.log);
    true
}

/// Puts a superseded checkpoint back on the curve if its branch of the run is the one in use again.
fn restore(run: &mut Run, id: CheckpointId, contents: &Contents) {
    let history = &run.history;
    let step = history[id].step;
    if history[id].kind != CheckpointKind::Numbered {
        return;
    }
    let parting = match kinship::compare_logs(history, contents) {
        LogEvidence::PartsAt(step) | LogEvidence::MayPartAt(step) => Some(step),
        LogEvidence::Agrees | LogEvidence::Silent => None,
        LogEvidence::Contradicts => return,
    };
    let overwrote_its_rival = history[id].was_overwritten() && history.at_step(step).is_some();
    let extends_the_curve = || history.last_save().is_some_and(|last| last.step < step && last.id < id);
    if overwrote_its_rival {
        rewind(run, parting.unwrap_or(step), step, contents);
        run.has_changed_branch = true;
    } else if parting.is_some() || !extends_the_curve() {
        return;
    }
    run.history.switch_branch(&[], &[id]);
    run.history.add_log(id, &contents.log);
}

/// Takes off the curve what was saved from `parting` up, and puts back what the checkpoint at `step` descends from.
fn rewind(run: &mut Run, parting: u64, step: u64, contents: &Contents) {
    let history = &mut run.history;
    let undone: Vec<_> = history.from_step(parting).map(|checkpoint| checkpoint.id).collect();
    let is_ancestor = |old: &&CheckpointRecord| {
        let own_entry = |entry: &crate::record::Logged| {
            let at = contents.log.binary_search_by_key(&entry.step, |own| own.step).ok()?;
            kinship::agree(entry, &contents.log[at])
        };
        let logged = history.log_of(old.id);
        let agrees = logged.last().is_some_and(|last| last.step >= parting)
            && logged.iter().all(|entry| own_entry(entry) == Some(true));
        old.kind == CheckpointKind::Numbered && old.step < step && agrees
    };
    let ancestors: Vec<_> = history.superseded().rev().filter(is_ancestor).map(|checkpoint| checkpoint.id).collect();
    if !undone.is_empty() {
        let (name, count) = (&history.run.name, undone.len());
        tracing::info!("{name}: training went back to before step {parting}; {count} checkpoints leave the curve");
    }
    run.never_scored += undone.iter().filter(|&&id| history[id].state == CheckpointState::Pending).count();
    history.switch_branch(&undone, &ancestors);
}

/// Records one of the trainer's saves.
pub fn add_save(
    run: &mut Run,
    arrival: &Arrival,
    contents: &Contents,
    joining: Joining,
    ids: &mut Ids,
) -> CheckpointId {
    let sighting = &arrival.sighting;
    let highest = run.history.last_save().map(|last| last.step);
    let (step, kind) = match contents.step {
        Some(step) => (step, CheckpointKind::Numbered),
        None => (highest.map_or(1, |step| step + 1), CheckpointKind::Counted),
    };
    // Had it been saved after a lower checkpoint of another branch, the trainer would have overwritten that on its way.
    let is_leftover = joining.rewinds_to.is_some_and(|parting| {
        let mut contradicted = run.history.from_step(parting).take_while(|other| other.step < step);
        contradicted.any(|other| other.id >= joining.found_with)
    });
    if !is_leftover {
        if let Some(parting) = joining.rewinds_to {
            rewind(run, parting, step, contents);
        }
        if run.history.last_save().is_none_or(|last| last.step < step) {
            go_on_past_the_end(&mut run.history, step);
        }
    }

    let history = &mut run.history;
    let unread = history.at_step(step).filter(|_| !is_leftover).map(|other| (other.id, other.content.is_none()));
    let id = if let Some((id, true)) = unread { id } else { ids.checkpoint() };
    let mut record =
        CheckpointRecord::new(id, step, kind, AnyPath(sighting.path.clone()), sighting.stamp, sighting.saved_at);
    record.fingerprint = Some(contents.fingerprint);
    record.superseded = is_leftover;
    match unread {
        Some((_, true)) => {
            history.edit(id, |checkpoint| *checkpoint = CheckpointRecord { trainer: checkpoint.trainer, ..record })
        }
        Some((other, false)) => {
            history.switch_branch(&[other], &[]);
            history.add_checkpoint(record);
        }
        None => history.add_checkpoint(record),
    }
    let carries_over = kinship::compare_logs(history, contents) == LogEvidence::Agrees;
    history.add_log(id, &contents.log);

    let sets = history.sets().to_vec();
    let lineage = &mut history.run.conditions.lineage;
    lineage.log_carries_over |= carries_over;
    lineage.sets_at_last_save = sets;
    if joining.doubted {
        lineage.doubted.push(id);
    }
    add_original(run, id, arrival);
    learn(run, id, sighting, contents);
    id
}

/// A run that saves again after its final model had not ended there.
fn go_on_past_the_end(history: &mut History, step: u64) {
    if let Some(model) = &mut history.run.conditions.lineage.final_model {
        model.ends_the_run = false;
    }
    let finals = history.from_step(step).filter(|other| other.kind == CheckpointKind::Final);
    history.switch_branch(&finals.map(|other| other.id).collect::<Vec<_>>(), &[]);
}

/// Takes what a checkpoint says of its run, if it is the latest.
fn learn(run: &mut Run, id: CheckpointId, sighting: &Sighting, contents: &Contents) {
    let history = &mut run.history;
    if let Start::Fresh(settings) = contents.start {
        history.run.conditions.lineage.settings.get_or_insert(settings);
    }
    if history.last_save().is_some_and(|last| last.id == id) {
        history.run.conditions.lineage.architecture = Some(contents.architecture);
        history.run.facts.clone_from(&contents.facts);
        run.pace.checkpoint_bytes = sighting.disk_bytes;
        run.pace.spared_step = contents.spared_step;
    }
}

/// Records the model that a trainer saves at its end, unless that is one of its checkpoints again, as when it has
/// loaded its best. `is_older` says that the checkpoints beside it were saved after it.
pub fn add_final(
    run: &mut Run,
    arrival: &Arrival,
    contents: &Contents,
    is_older: bool,
    ids: &mut Ids,
) -> Option<CheckpointId> {
    let history = &mut run.history;
    let last_save = history.last_save()?;
    let repeats_last_save = last_save.fingerprint == Some(contents.fingerprint);
    let step = contents.step.or(history.run.facts.last_step).unwrap_or(last_save.step + 1);
    let is_news = step > last_save.step
        && history.with_fingerprint(contents.fingerprint).next().is_none()
        && history.run.conditions.lineage.architecture.is_none_or(|known| known == contents.architecture);
    let ends_the_run = repeats_last_save || !is_older;
    history.run.conditions.lineage.final_model =
        Some(FinalModel { fingerprint: Some(contents.fingerprint), ends_the_run });
    if !(is_news && ends_the_run) {
        return None;
    }
    history.switch_branch(&Vec::from_iter(history.at_step(step).map(|earlier| earlier.id)), &[]);
    let (id, sighting) = (ids.checkpoint(), &arrival.sighting);
    let path = AnyPath(sighting.path.clone());
    let record = CheckpointRecord::new(id, step, CheckpointKind::Final, path, sighting.stamp, sighting.saved_at);
    history.add_checkpoint(CheckpointRecord { fingerprint: Some(contents.fingerprint), ..record });
    history.add_log(id, &contents.log);
    add_original(run, id, arrival);
    Some(id)
}

/// Records files that cannot be read at the step in their name, where a worker will fail on them in the same way.
/// None if that step has weights already.
pub fn add_unreadable(run: &mut Run, arrival: &Arrival, step: u64, ids: &mut Ids) -> Option<CheckpointId> {
    let (history, sighting) = (&mut run.history, &arrival.sighting);
    let path = AnyPath(sighting.path.clone());
    let id = match history.at_step(step) {
        Some(known) if known.content.is_some() || run.sources.trainer_has(known.id) => return None,
        Some(known) if known.stamp == sighting.stamp && known.fingerprint.is_none() => known.id,
        Some(known) => {
            let id = known.id;
            let record = CheckpointRecord::new(id, step, known.kind, path, sighting.stamp, sighting.saved_at);
            history.edit(id, |checkpoint| *checkpoint = CheckpointRecord { trainer: checkpoint.trainer, ..record });
            id
        }
        None => {
            let id = ids.checkpoint();
            history.add_checkpoint(CheckpointRecord::new(
                id,
                step,
                CheckpointKind::Numbered,
                path,
                sighting.stamp,
                sighting.saved_at,
            ));
            id
        }
    };
    add_original(run, id, arrival);
    Some(id)
}

/// An adapter's base is scored once, as step 0, through any of the run's adapters.
pub fn add_base(history: &mut History, ids: &mut Ids) {
    let Some(first) = history.on_curve().next().filter(|first| history.run.facts.adapter && first.step > 0) else {
        return;
    };
    let folder = history.run.folder.clone();
    let base =
        CheckpointRecord::new(ids.checkpoint(), 0, CheckpointKind::Base, folder, Stamp::default(), first.saved_at);
    history.add_checkpoint(base);
}

fn add_original(run: &mut Run, id: CheckpointId, arrival: &Arrival) {
    let sighting = &arrival.sighting;
    let original = Original {
        path: sighting.path.clone(),
        stamp: sighting.stamp,
        series: sighting.series,
        completion: sighting.completion,
        changed_at: arrival.changed_at,
        written_once: sighting.named_step.is_some(),
        model_bytes: sighting.contents.as_ref().map_or(0, |contents| contents.model_bytes),
    };
    run.sources.add_original(id, original);
    let step = run.history[id].step;
    let is_overwritten =
        |other: &&CheckpointRecord| other.id != id && other.step == step && !run.sources.trainer_has(other.id);
    for other in run.history.superseded().filter(is_overwritten).map(|other| other.id).collect::<Vec<_>>() {
        run.history.edit(other, |other| other.stamp = Stamp::default());
    }
    run.history.touch(id);
}
