//! The promises, checked against what is true in the world and never against what the controller believes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use stepwatch::config::DEFAULT_CPU_SHARE;
use stepwatch::control::{BEST, Delivery, Records, Soundness};
use stepwatch::history::{CheckpointRecord, CheckpointState, History, Notice};
use stepwatch::job::{Job, Purpose};
use stepwatch::record::{RunId, Stage, State};

use crate::disk::Copy;
use crate::trainer::{INTERVAL, Measure, Style, Weights};
use crate::world::{Outcome, World};

macro_rules! promise {
    ($holds:expr, $($breach:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err(format!($($breach)+));
        }
    };
}

fn weights_of(checkpoint: &CheckpointRecord) -> Option<Weights> {
    checkpoint.fingerprint.map(Weights::of)
}

fn measure_of(history: &History) -> Option<Measure> {
    history.deciding_curve()?.protocol.map(Measure::from_protocol)
}

/// Where no content could have told: what a trainer with no log leaves, and what no one was there to see.
impl World {
    fn has_recorded(&self, weights: Weights) -> bool {
        self.database.with_runs(|runs| {
            runs.values().flat_map(|stored| &stored.checkpoints).any(|one| weights_of(one) == Some(weights))
        })
    }

    /// Bare weights are told apart only by replacing recorded ones, which takes a daemon that saw the first of both.
    pub fn note_experiment_that_may_pass_for_another(&mut self) {
        let first = Weights { experiment: self.experiments.len() - 1, branch: 0, step: INTERVAL };
        let may_be_unseen = !self.has_recorded(first) || self.climate.crash_chance > 0.0 || self.climate.user_acts > 1;
        self.may_mix |= self.climate.style == Style::Bare && (may_be_unseen || self.daemon.is_none());
        self.note_move_that_may_leave_no_trace();
    }

    pub fn note_restore_that_may_pass_for_another(&mut self) {
        self.may_mix |= self.climate.style != Style::Logged && self.experiments.len() > 1;
        self.may_split |= self.climate.style != Style::Logged;
    }

    /// Without a log, a run is known again only by weights that were recorded and are still there.
    pub fn note_move_that_may_leave_no_trace(&mut self) {
        let is_watched_throughout =
            self.daemon.is_some() && self.climate.crash_chance == 0.0 && self.climate.user_acts == 1;
        let keeps_enough = self.climate.limit.is_none_or(|limit| limit > 1);
        self.may_split |= self.climate.style != Style::Logged && !(is_watched_throughout && keeps_enough);
    }

    /// A resume does not say what it resumed from.
    pub fn note_resume_that_may_pass_for_another(&mut self, from: Weights) {
        self.may_mix |= self.climate.style == Style::OneFile && from.experiment > 0 && !self.has_recorded(from);
    }

    pub fn may_fire_again(&mut self, experiment: usize) {
        self.firings.entry(experiment).or_default().1 += 1;
        // With no log, a resume that was not seen to start may look like anything.
        let may_be_unseen = self.daemon.is_none() || self.climate.crash_chance > 0.0 || self.climate.user_acts > 1;
        self.may_split |= self.climate.style == Style::Bare && (may_be_unseen || self.climate.limit == Some(1));
    }
}

impl World {
    /// Promise 1, at the moment when a copy is deleted.
    pub fn check_deletion(&mut self, owner: &str, copy: &Copy) -> Outcome {
        let weights = copy.weights();
        let Some(named_on) =
            self.named_best.get(&(owner.to_owned(), weights)).filter(|_| copy.soundness != Soundness::Damaged)
        else {
            return Ok(());
        };
        let others = || self.disk.own_copies().filter(|other| other.name != copy.name || other.inode != copy.inode);
        if self.disk.trainer_has(weights) || others().any(|other| other.weights() == weights) {
            return Ok(());
        }
        let beats_it_on = |other: Weights, measure: Measure| {
            other.experiment == weights.experiment && self.true_loss(other, measure) < self.true_loss(weights, measure)
        };
        if named_on.iter().all(|&measure| others().any(|other| beats_it_on(other.weights(), measure))) {
            self.tally.count("last copy of a beaten best deleted");
            return Ok(());
        }
        // Content could not tell that the one which beat it was another experiment's.
        if self.may_mix && others().any(|other| other.weights().experiment != weights.experiment) {
            self.tally.count("best deleted for an experiment that nothing told from its own");
            return Ok(());
        }
        let is_running_out = self.climate.shares_disk && (self.free() as f64) < 1.05 * self.disk_bytes() as f64;
        promise!(is_running_out, "promise 1: the last copy of {weights:?}, once named best, was deleted");
        self.tally.count("best given up for room");
        Ok(())
    }

    pub fn check_forgetting(&self, owner: &str) -> Outcome {
        promise!(self.forgotten.contains(owner), "promise 1: all of a run's copies were deleted, and no one had asked");
        Ok(())
    }

    pub fn check_place_of_copies(&self, place: &Path) -> Outcome {
        promise!(
            self.user.watched.iter().all(|run| !place.starts_with(run)),
            "promise 2: {place:?} is inside a run folder"
        );
        Ok(())
    }

    /// Promises 1 and 2, after every step.
    pub fn check_the_disk(&mut self) -> Outcome {
        self.tally.raise_to("most copies at once", self.disk.unlinked_copies() as u64);
        for best in self.disk.copies().filter(|copy| copy.name == BEST) {
            promise!(!self.disk.is_linked(best), "promise 2: `best` shares its files with the trainer");
        }
        // Left in peace, the daemon has no excuse for letting the trainer delete a best that it has put off copying.
        for &(_, weights) in self.named_best.keys().filter(|_| self.is_calm) {
            let loss = |weights| self.true_loss(weights, self.user.measure);
            let existing =
                self.disk.files().map(|file| file.weights()).chain(self.disk.own_copies().map(Copy::weights));
            promise!(
                existing.into_iter().any(|other| loss(other) <= loss(weights)),
                "promise 1: the trainer deleted {weights:?}, the best"
            );
        }
        Ok(())
    }

    pub fn check_that_nothing_is_redone(&self, weights: Weights, done: &[usize]) -> Outcome {
        let before = self.slices_done.get(&weights).copied().unwrap_or(0);
        // The last report of a worker that is being stopped may come too late.
        let is_redone = done.iter().any(|&done| done + 2 < before || done == 0 && before > 0);
        promise!(!is_redone || !self.is_calm, "{weights:?} had {before} slices, and goes on from {done:?}");
        Ok(())
    }

    pub fn check_the_claim(&self, job: &Job) -> Outcome {
        let Purpose::Watch { claim: Some(claim), .. } = job.purpose else { return Ok(()) };
        promise!(self.climate.is_crowded, "a worker claims busy cores on a machine that has idle ones");
        promise!(claim * self.climate.workers as f64 <= DEFAULT_CPU_SHARE, "a worker claims {claim} of the machine");
        Ok(())
    }

    /// Promise 3, and that no number is wrong, whenever a run changes.
    pub fn check_what_is_shown(&mut self) -> Outcome {
        let mut daemon = self.daemon.take().unwrap();
        let mut outcome = Ok(());
        daemon.controller.publish(|_, shown| {
            if let Some(shown) = shown.filter(|_| outcome.is_ok()) {
                outcome = self.check_history(shown.history);
            }
        });
        self.daemon = Some(daemon);
        outcome
    }

    /// Promise 4: scoring that never catches up must not put the hook off. A worker may go further while a gap
    /// is being closed or looked for, but not over and over.
    fn check_that_the_hook_is_in_time(&mut self, history: &History) -> Outcome {
        let alerts = || history.on_curve().filter(|one| one.verdict == Some(State::Overfitting)).map(|one| one.step);
        let is_silent = history.run.conditions.alerts.fired == 0 && !history.is_finished();
        let Some(latest) = alerts().next_back().filter(|_| self.is_calm && is_silent && !self.is_settling) else {
            return Ok(());
        };
        let first = *self.first_alert.get_or_insert(latest);
        let later = alerts().filter(|&step| step > first).count();
        promise!(
            later < 3 * self.climate.workers - 1,
            "promise 4: {later} results after step {first} are overfitting too, and the hook has not fired"
        );
        Ok(())
    }

    fn check_history(&mut self, history: &History) -> Outcome {
        self.check_that_the_hook_is_in_time(history)?;
        let name = &history.run.name;
        self.tell(|| {
            let each = |one: &CheckpointRecord| {
                format!("{}{}{}", one.step, &one.state.name()[..1], if one.superseded { "-" } else { "" })
            };
            let all: Vec<_> = history.all().map(each).collect();
            let kept: Vec<_> =
                history.run.conditions.keeping.copies.iter().map(|copy| (copy.step, copy.role)).collect();
            format!(
                "    {:?} {name}: {:?}, best {:?}; {} {kept:?}",
                history.run.id,
                history.run.verdict,
                history.run.best_step,
                all.join(" ")
            )
        });
        let mut all = history.all().filter_map(weights_of);
        let first = all.next().map(|weights| weights.experiment);
        promise!(
            self.may_mix || all.all(|weights| Some(weights.experiment) == first),
            "promise 3: {name} mixes two experiments"
        );

        let (Some(curve), Some(measure)) = (history.deciding_curve(), measure_of(history)) else { return Ok(()) };
        // A part may be off by what its text is harder than the whole, but only while all that it is set beside is too.
        let losses = || history.all().filter_map(|one| Some((one, curve.get(one.id)?)));
        let has_whole = losses().any(|(_, loss)| loss.figures.share == 1.0);
        let mut scale = has_whole.then_some(1.0);
        for (checkpoint, loss) in losses().filter(|(_, loss)| loss.figures.share == 1.0 || self.climate.luck == 0.0) {
            let (shown, right) = (loss.deciding(), self.true_loss(weights_of(checkpoint).unwrap(), measure));
            let factor = if self.climate.has_pairs { (shown - right).exp() } else { shown / right };
            let is_right = (factor / *scale.get_or_insert(factor) - 1.0).abs() < 1e-12;
            promise!(is_right, "step {} of {name} shows {shown} for {right}", checkpoint.step);
        }
        let best = history.run.best_step.and_then(|step| history.at_step(step)).filter(|best| {
            curve.get(best.id).is_some_and(|loss| loss.figures.share == 1.0 || self.climate.luck == 0.0)
        });
        if let Some(weights) = best.and_then(weights_of) {
            self.named_best.entry((history.run.conditions.keeping.owner.clone(), weights)).or_default().insert(measure);
        }
        Ok(())
    }

    /// Promise 4, at the moment when something is first sent or started.
    pub fn check_notice(&mut self, run: RunId, delivery: Delivery, notice: &Notice) -> Outcome {
        let history = History::from(self.database.load(run).unwrap().unwrap());
        let is_stored = history.run.conditions.alerts.outbox.iter().any(|stored| stored.id == notice.id);
        promise!(is_stored, "promise 4: a notice went out before it was stored");
        if delivery == Delivery::Command {
            promise!(
                !history.run.displaced && !history.is_finished(),
                "promise 4: the command ran for a run that is over"
            );
        }
        if self.notices.contains_key(&notice.id) {
            return Ok(());
        }
        self.notices.insert(notice.id.clone(), self.lives);
        // A crash may have come between storing it and now, and anything may have happened since.
        let judged = history.at_step(notice.step).and_then(weights_of);
        let (Some(judged), Some(measure), false) = (judged, measure_of(&history), self.may_mix) else { return Ok(()) };
        let (fired, excuses) = self.firings.entry(judged.experiment).or_default();
        *fired += 1;
        promise!(
            self.may_split || *fired <= 1 + *excuses,
            "promise 4: the hook fired {fired} times for one experiment"
        );
        let turn = self.experiments[judged.experiment].turn;
        promise!(
            judged.step / INTERVAL >= turn,
            "promise 4: the hook fired at step {}, before the run had turned",
            judged.step
        );
        if history.from_step(notice.step + 1).any(|later| later.state == CheckpointState::Pending) {
            self.tally.count("command while behind");
        }
        if history.run.reason != notice.reason
            || self.climate.crash_chance > 0.0 && self.lives > 1 && history.run.displaced
        {
            return Ok(());
        }

        let loss_at = |step: u64| {
            self.true_loss(history.at_step(step).and_then(weights_of).unwrap_or(Weights { step, ..judged }), measure)
        };
        let best_step = notice.best_step.unwrap();
        let best = history.at_step(best_step).and_then(weights_of);
        let is_from_the_log = notice.reason.contains("by the trainer's log");
        for rival in history.below_step(notice.step).filter(|_| !is_from_the_log) {
            let can_be_known = history.deciding_loss(rival.id).is_some()
                || weights_of(rival).is_some_and(|weights| self.is_in_reach(&history, weights));
            promise!(
                !can_be_known || loss_at(best_step) <= loss_at(rival.step),
                "promise 4: the hook names step {best_step}, and step {} is better",
                rival.step
            );
        }
        let may_lack_room = self.tally.get("full disk") > 0;
        if let Some(best) = best.filter(|&best| self.is_in_reach(&history, best) && !may_lack_room && !self.has_meddled)
        {
            let path = stepwatch::status::path_of_step(&history, &self.user.state, best_step);
            let kept = self.disk.kept.get(&history.run.conditions.keeping.owner);
            let is_kept = kept.is_some_and(|kept| {
                Some(kept.path.join(BEST)) == path
                    && kept.copies.iter().any(|copy| copy.name == BEST && copy.weights() == best)
            });
            promise!(
                is_kept || self.lives > 1 && self.tally.get("move") > 0,
                "promise 4: the hook names {path:?}, which is no lasting copy of {best:?}"
            );
        }
        Ok(())
    }

    /// Whether the weights are in the run's folder or among its copies, and have been for long enough to be seen.
    fn is_in_reach(&self, history: &History, weights: Weights) -> bool {
        let files = self.disk.folders.get(&history.run.folder.0).into_iter().flat_map(|folder| folder.files.values());
        let copies =
            self.disk.kept.get(&history.run.conditions.keeping.owner).into_iter().flat_map(|kept| &kept.copies);
        files.into_iter().any(|file| file.is_whole && file.weights() == weights)
            || copies.into_iter().any(|copy| copy.weights() == weights && copy.soundness == Soundness::Intact)
    }

    fn histories(&self) -> Vec<History> {
        let ids: Vec<_> = self.database.with_runs(|runs| runs.keys().copied().collect());
        ids.into_iter().map(|id| self.database.load(id).unwrap().unwrap().into()).collect()
    }

    /// What must have come about, once the daemon has had time.
    pub fn check_the_end(&mut self) -> Outcome {
        let histories = self.histories();
        let names: BTreeSet<_> = histories.iter().map(|history| &history.run.name).collect();
        promise!(names.len() == histories.len(), "promise 3: two runs have one name");
        let mut runs_of = BTreeMap::<usize, usize>::new();
        for history in &histories {
            promise!(!history.run.forgetting, "{} was never forgotten", history.run.name);
            history
                .all()
                .find_map(weights_of)
                .into_iter()
                .for_each(|weights| *runs_of.entry(weights.experiment).or_default() += 1);
        }
        // A backup that is put back while its original is elsewhere is a copy, and a run of its own.
        let has_copies = self.tally.get("restore") > 0 && self.disk.folders.len() > 1;
        let is_whole = runs_of.values().all(|&runs| runs == 1);
        promise!(
            is_whole || self.may_split || self.may_mix || has_copies,
            "promise 3: an experiment is split over several runs"
        );

        for folder in self.user.watched.clone() {
            let here: Vec<_> =
                histories.iter().filter(|history| history.run.folder.0 == folder && !history.run.displaced).collect();
            promise!(here.len() == 1, "{folder:?} has {} runs", here.len());
            self.check_the_end_of(here[0])?;
        }
        // A command that a crash has put off waits until its run is seen to be there, and still to overfit.
        let is_empty = |history: &History| {
            self.disk.folders.get(&history.run.folder.0).is_none_or(|folder| folder.files.is_empty())
        };
        for history in histories.iter().filter(|history| self.user.watched.contains(&history.run.folder.0)) {
            promise!(
                history
                    .run
                    .conditions
                    .alerts
                    .outbox
                    .iter()
                    .all(|notice| !notice.webhook_due && (is_empty(history) || !history.run.verdict.alerts())),
                "promise 4: a notice of {} is still waiting",
                history.run.name
            );
        }
        let is_any_dropped = !self.forgotten.is_empty()
            || histories.iter().any(|history| !history.run.conditions.alerts.outbox.is_empty());
        promise!(
            is_any_dropped || self.notices.keys().all(|id| self.webhooks.contains(id)),
            "promise 4: a webhook was never delivered"
        );
        Ok(())
    }

    fn check_the_end_of(&self, history: &History) -> Outcome {
        let name = &history.run.name;
        let files: Vec<_> =
            self.disk.folders.get(&history.run.folder.0).into_iter().flat_map(|folder| folder.files.values()).collect();
        let Some(latest) = files.iter().max_by_key(|file| file.stamp & 0xffff_ffff) else { return Ok(()) };
        let is_plain = !self.may_mix && !self.may_split && self.forgotten.is_empty();
        if is_plain && self.tally.get("restore") == 0 {
            let curve: Vec<_> = history.on_curve().filter_map(weights_of).collect();
            // A resumed trainer that was stopped while it wrote over the last save leaves an earlier one as the latest.
            let goes_on = |last: &Weights| last.experiment == latest.weights().experiment && *last >= latest.weights();
            promise!(
                curve.contains(&latest.weights()) && curve.last().is_some_and(goes_on),
                "promise 3: the curve of {name} ends at {:?}, not at {:?}",
                curve.last(),
                latest.weights()
            );
            let mut through_latest = curve.iter().filter(|weights| weights.step <= latest.weights().step);
            let is_lineage =
                self.climate.style != Style::Logged || through_latest.all(|weights| latest.lineage.contains(weights));
            promise!(is_lineage, "promise 3: the curve of {name} has checkpoints that a resume undid");
        }

        let in_reach =
            history.on_curve().filter(|one| weights_of(one).is_some_and(|weights| self.is_in_reach(history, weights)));
        let mut best = None::<(f64, Weights)>;
        for checkpoint in in_reach {
            let loss = history
                .deciding_loss(checkpoint.id)
                .ok_or_else(|| format!("step {} of {name} was never scored", checkpoint.step))?;
            promise!(history.stage(checkpoint.id) == Some(Stage::WHOLE), "step {} stays part scored", checkpoint.step);
            best = best.filter(|(lowest, _)| *lowest <= loss).or(Some((loss, weights_of(checkpoint).unwrap())));
        }
        if let Some((loss, weights)) = best {
            let kept = self
                .disk
                .kept
                .get(&history.run.conditions.keeping.owner)
                .and_then(|kept| kept.copies.iter().find(|copy| copy.name == BEST));
            let is_kept = kept.is_some_and(|kept| {
                kept.weights() == weights
                    || kept.soundness == Soundness::Edited
                        && self.true_loss(kept.weights(), self.user.measure) <= loss + 1e-12
            });
            promise!(is_kept, "promise 1: `best` of {name} is {:?}, not {weights:?}", kept.map(Copy::weights));
            let loss = |weights: Weights| self.true_loss(weights, self.user.measure);
            let is_the_true_best = latest.lineage.iter().all(|&other| loss(weights) <= loss(other));
            promise!(is_the_true_best || self.climate.room.is_none(), "with little room, {weights:?} is kept");
        }
        if history.run.verdict == State::Overfitting
            && !history.is_finished()
            && files.iter().any(|file| history.with_fingerprint(file.weights().fingerprint()).next().is_some())
        {
            let alerts = &history.run.conditions.alerts;
            let may_be_no_jobs = !self.forgotten.is_empty() || self.tally.get("restore") > 0 || self.climate.dust > 0.0;
            promise!(
                alerts.acted.is_some() || alerts.is_withheld && may_be_no_jobs,
                "promise 4: {name} overfits, and the hook is silent"
            );
        }

        if self.is_calm {
            let true_best = latest.lineage.iter().min_by(|a, b| {
                self.true_loss(**a, self.user.measure).total_cmp(&self.true_loss(**b, self.user.measure))
            });
            promise!(
                history.run.best_step == true_best.map(|best| best.step),
                "the best is {:?}, not {true_best:?}",
                history.run.best_step
            );
            promise!(history.on_curve().all(|one| one.state == CheckpointState::Evaluated), "a checkpoint was missed");
            promise!(self.disk.copies().count() == 1, "{} copies are left", self.disk.copies().count());
            let expected = usize::from(self.climate.overfits);
            promise!(
                self.commands.len() == expected || self.climate.finishes && self.commands.is_empty(),
                "promise 4: {} commands ran",
                self.commands.len()
            );
        }
        Ok(())
    }

    /// Whatever the daemon concluded bit by bit, it concludes from the records alone.
    pub fn check_that_a_restart_changes_nothing(&mut self) -> Outcome {
        let standing = |world: &Self| {
            let each = |history: History| {
                let checkpoints: Vec<_> =
                    history.all().map(|one| (one.step, one.state, one.superseded, one.verdict)).collect();
                (history.run.name, history.run.displaced, history.run.reason, history.run.best_step, checkpoints)
            };
            let copies: BTreeSet<_> = world.disk.copies().map(|copy| (copy.weights(), copy.name == BEST)).collect();
            (world.histories().into_iter().map(each).collect::<Vec<_>>(), copies, world.commands.len())
        };
        let before = standing(self);
        self.daemon = None;
        self.start_daemon()?;
        self.settle(1.0)?;
        let after = standing(self);
        let differing = before.0.iter().zip(&after.0).find(|(before, after)| before != after);
        // Putting back one of two experiments that were found mixed may leave a step for a fresh look to sort out.
        if self.may_mix && self.tally.get("restore") > 0 {
            return Ok(());
        }
        promise!(differing.is_none(), "a restart changed a run: {differing:?}");
        // The copies of an experiment that has ended are looked at again only then.
        promise!(
            before == after || self.has_meddled,
            "a restart changed the copies or ran a command: {:?} to {:?}",
            before.1,
            after.1
        );
        Ok(())
    }
}
