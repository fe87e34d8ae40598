//! Which runs stay in memory, and what each says of how it stands. A run that has ended is left to the store.

use super::folder::{Folder, Sight};
use super::keeping::{self, LONG_SILENCE};
use super::run::Run;
use super::{Controller, Effect, Look, Mode, Now, Preparation};
use crate::history::{CheckpointKind, Underway};
use crate::record::RunId;

/// Seconds for which the folder of a run that has ended must be still before the run leaves memory.
const STILLNESS: f64 = 10.0;

/// Seconds between writes of how far a worker has got.
const PROGRESS_INTERVAL: f64 = 3.0;

impl Controller {
    /// Whether anything is under way for it or left to do, that is not waiting for something stuck.
    pub(super) fn is_active(&self, run: &Run) -> bool {
        let is_held_up = run.history.run.conditions.stuck.is_some() && !run.keeping.stuck;
        !is_held_up && !self.has_only_chores(run) || run.keeping.is_active() && !run.keeping.stuck
    }

    fn has_only_chores(&self, run: &Run) -> bool {
        let has_work = run.backlog.all().any(|id| !run.retries.is_given_up(id));
        let is_preparing = run.orders.as_ref().is_some_and(|orders| orders.preparation == Preparation::UnderWay);
        let is_judged = run.orders.is_none() || run.judging.is_fresh();
        is_judged
            && !has_work
            && !is_preparing
            && !run.history.run.forgetting
            && run.working.busy.is_empty()
            && run.history.run.conditions.underway.is_empty()
            && !run.alerting.is_active(&run.history, self.mode)
    }

    pub(super) fn unload_idle(&mut self, now: Now) {
        let is_done = |run: &Run| {
            self.has_only_chores(run)
                && !run.keeping.is_active()
                && !run.keeping.is_held_back()
                && !self.unpublished.contains(&run.id())
                && run.history.is_stored()
        };
        let mut leaving: Vec<RunId> = Vec::new();
        let mut resting = Vec::new();
        for run in self.runs.values() {
            let is_sought = || self.folders.values().any(|folder| folder.is_placing());
            match self.folders.get(run.folder()).filter(|folder| folder.sight != Sight::Resting) {
                Some(folder) if folder.current == Some(run.id()) => {
                    let mut runs_here = self.runs.values().filter(|other| other.folder() == run.folder());
                    if self.mode == Mode::Watch && has_ended(run, folder, now) && runs_here.all(is_done) {
                        resting.push(run.folder().to_owned());
                    }
                }
                Some(folder)
                    if !folder.has_been_placed() || run.sources.trainer_has_any() || !run.has_looked_for_missed => {}
                _ if is_done(run) && !is_sought() => leaving.push(run.id()),
                _ => {}
            }
        }
        for id in leaving {
            let run = self.runs.remove(&id).expect("it is loaded");
            if !run.history.run.displaced && run.history.all().len() == 0 && !self.folders.contains_key(run.folder()) {
                self.dropped.push((id, vec![crate::history::Change::DropRun]));
            }
        }
        for path in resting {
            self.runs.retain(|_, run| run.folder() != path);
            self.folders.get_mut(&path).expect("it is watched").clear(Sight::Resting);
            self.effects.push(Effect::Look(path, Look::Rest));
        }
    }
}

fn has_ended(run: &Run, folder: &Folder, now: Now) -> bool {
    let stillness = now.steady - folder.changed_at;
    let is_gone = folder.identity.is_none() && run.history.last_save().is_some();
    let is_abandoned = stillness > LONG_SILENCE && !keeping::is_training(run, now);
    folder.has_been_placed()
        && folder.arrivals.is_empty()
        && !folder.stuck
        && stillness > STILLNESS
        && (run.history.is_finished() || is_gone || is_abandoned)
}

/// Puts on record what commands cannot find out for themselves. `is_stalled` says that its worker is.
pub fn describe(run: &mut Run, folder: Option<&Folder>, is_stalled: bool) {
    let (id, history) = (run.id(), &mut run.history);
    if folder.is_some_and(Folder::has_been_placed) {
        let best = history.run.best_step.and_then(|step| history.at_step(step));
        history.run.conditions.trainer_has_best = best.is_some_and(|best| match best.kind {
            CheckpointKind::Base => best.read_stamp.is_some(),
            _ => run.sources.trainer_has(best.id),
        });
    }

    let record = &mut history.run;
    let folder = folder.filter(|folder| folder.current == Some(id));
    record.watched = folder.is_some();
    let Some(folder) = folder else {
        record.conditions.stuck = None;
        if record.displaced {
            record.conditions.waiting.clear();
            record.conditions.problem = None;
        }
        return;
    };
    let stuck = if folder.stuck {
        Some(format!("{} is not answering", record.folder.display()))
    } else if folder.orders.preparation == Preparation::Slow {
        Some("its data or its tasks have not been read yet, since a mount or a download is slow to answer".into())
    } else if is_stalled {
        Some("its worker is waiting for a mount or a download".into())
    } else if run.keeping.stuck {
        Some("the folder of its kept copies is not answering".into())
    } else {
        None
    };
    if let Some(stuck) = stuck.as_ref().filter(|_| stuck != record.conditions.stuck) {
        tracing::warn!("{}: {stuck}", record.name);
    }
    record.conditions.stuck = stuck;

    let problem = match &folder.orders.preparation {
        Preparation::Failed(fault) => Some(fault),
        _ => folder.problem.as_ref(),
    };
    if problem != record.conditions.problem.as_ref() {
        if let Some(fault) = problem {
            tracing::error!("{}: {fault}", record.name);
        }
        record.conditions.problem = problem.cloned();
    }
}

/// Other work is put on record at once, and the progress of the same work now and then.
pub fn describe_work(run: &mut Run, underway: Vec<Underway>, now: f64) {
    let recorded = &mut run.history.run.conditions.underway;
    let outline = |all: &[Underway]| -> Vec<_> {
        all.iter().map(|one| (one.step, one.doing.clone(), one.due_at.is_some(), one.slow.clone())).collect()
    };
    if outline(recorded) != outline(&underway) || now - run.working.described_at >= PROGRESS_INTERVAL {
        (*recorded, run.working.described_at) = (underway, now);
    }
}

/// Logs the losses that have just been stored, each with the verdict that it led to.
pub fn log_results(run: &mut Run) {
    let record = &run.history.run;
    let latest = run.judging.latest.and_then(|id| run.history.get(id)).map(|latest| latest.step);
    for (step, figures) in run.working.results.drain(..) {
        let standing = match latest {
            Some(latest) if latest != step => format!("run at step {latest}: {}", record.verdict.name()),
            _ => format!("{}: {}", record.verdict.name(), record.reason),
        };
        tracing::info!("{} step {step}: {figures} | {standing}", record.name);
    }
}
