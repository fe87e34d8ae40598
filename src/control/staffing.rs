//! Sharing the workers among the runs.

use anyhow::Result;

use super::assignment::{self, Seat};
use super::attempt::{Attempt, Sequel};
use super::work::{self, Urgency};
use super::{Activity, AttemptId, Controller, Effect, Look, Mode, Records};
use crate::fault::{Cause, Fault};
use crate::job::Event;
use crate::record::{CheckpointId, RunId};

/// Seconds for which any worker may go on, since starting another for what is left of a short job would take longer;
/// and the most that this may be of the time between saves.
const GRACE: f64 = 1.0;
const GRACE_SHARE: f64 = 0.25;

/// A worker that claims a share of busy cores is started afresh if it finds idle ones within this many seconds.
const EARLY: f64 = 3.0;

impl Controller {
    pub(super) fn take_event(&mut self, id: AttemptId, event: Event, now: f64) {
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        let run = self.runs.get_mut(&attempt.run).expect("an attempt's run is loaded");
        if let Event::Starved(is_starved) = event {
            self.is_crowded = is_starved;
        }
        let mut uncounted = Activity::default();
        let activity = self.folders.get_mut(run.folder()).map_or(&mut uncounted, |folder| &mut folder.activity);
        match attempt.take(event, run, activity, &mut self.ids, now) {
            Sequel::GoOn => {}
            Sequel::Stop => self.call_off(id),
            Sequel::Fail(fault) => self.end_attempt(id, Some(fault), now),
        }
    }

    pub(super) fn end_attempt(&mut self, id: AttemptId, fault: Option<Fault>, now: f64) {
        let Some(attempt) = self.attempts.remove(&id) else { return };
        self.effects.push(Effect::Stop(id));
        let run = self.runs.get_mut(&attempt.run).expect("an attempt's run is loaded");
        self.unpublished.insert(attempt.run);
        let Some(folder) = self.folders.get_mut(run.folder()) else { return attempt.call_off(run) };
        match fault {
            None => attempt.succeed(run, &mut folder.activity, now),
            Some(fault) => {
                if fault.cause == Cause::Changed {
                    self.effects.push(Effect::Look(run.folder().to_owned(), Look::Again));
                    run.keeping.take_stock_now();
                }
                attempt.fail(fault, run, &mut folder.activity, self.mode, now);
            }
        }
    }

    fn call_off(&mut self, id: AttemptId) {
        let Some(attempt) = self.attempts.remove(&id) else { return };
        self.effects.push(Effect::Stop(id));
        attempt.call_off(self.runs.get_mut(&attempt.run).expect("an attempt's run is loaded"));
    }

    fn make_give_way(&mut self, id: AttemptId, now: f64) {
        let Some(attempt) = self.attempts.remove(&id) else { return };
        self.effects.push(Effect::Stop(id));
        self.unpublished.insert(attempt.run);
        let run = self.runs.get_mut(&attempt.run).expect("an attempt's run is loaded");
        let mut uncounted = Activity::default();
        let activity = self.folders.get_mut(run.folder()).map_or(&mut uncounted, |folder| &mut folder.activity);
        attempt.give_way(run, activity, now);
    }

    pub(super) fn call_off_attempts(&mut self, run: RunId) {
        let of_the_run: Vec<_> =
            self.attempts.iter().filter(|(_, attempt)| attempt.run == run).map(|(&id, _)| id).collect();
        for id in of_the_run {
            self.call_off(id);
        }
    }

    /// Ends the attempts that have hung, and those whose results are no longer wanted.
    pub(super) fn supervise_attempts(&mut self, now: f64) {
        for id in self.attempts.keys().copied().collect::<Vec<_>>() {
            let (attempt, run) = (&self.attempts[&id], &self.runs[&self.attempts[&id].run]);
            let folder = self.folders.get(run.folder()).filter(|_| !run.history.run.forgetting);
            let Some(folder) = folder.filter(|_| attempt.is_current(&run.history)) else {
                self.call_off(id);
                continue;
            };
            let seconds = folder.orders.config.timeout.as_secs_f64();
            if attempt.silence(now) >= seconds {
                let fault = Fault::new(Cause::Timeout, format!("the worker made no progress for {seconds} s"));
                self.end_attempt(id, Some(fault.advise("if it is only slow, raise timeout_seconds")), now);
            }
        }
    }

    /// A worker that is stalled keeps its own run waiting, and no other.
    pub(super) fn start_workers(&mut self, records: &dyn Records, now: f64) -> Result<()> {
        for id in self.attempts.keys().copied().collect::<Vec<_>>() {
            if self.is_misplaced(id, now) {
                self.make_give_way(id, now);
            }
        }
        loop {
            let is_full = self.attempts.values().filter(|attempt| !attempt.is_stalled).count() >= self.workers.count;
            let each = self.attempts.iter().filter(|(_, attempt)| !attempt.is_stalled);
            let least_urgent = each.filter_map(|(&id, attempt)| Some((self.urgencies(attempt)?[0], id))).max();
            if is_full && least_urgent.is_none() {
                return Ok(());
            }
            let Some((urgency, run, checkpoint)) = self.next_work(now) else { return Ok(()) };
            if let Some((theirs, id)) = least_urgent.filter(|_| is_full) {
                if urgency >= theirs || !self.must_give_way(id, now) {
                    return Ok(());
                }
                self.make_give_way(id, now);
            }
            self.start(run, checkpoint, urgency, records, now)?;
        }
    }

    /// As [`work::urgencies`]; none for an attempt that does not give way. `--once` is in no hurry, but for tasks.
    fn urgencies(&self, attempt: &Attempt) -> Option<[Urgency; 2]> {
        let run = &self.runs[&attempt.run];
        let urgencies = work::urgencies(run, attempt.checkpoint, attempt.pursuit(&run.history)?);
        (self.mode == Mode::Watch || urgencies[0] == Urgency::Tasks).then_some(urgencies)
    }

    /// For one that more urgent work is waiting for. If the last before it came to nothing, it gets the time between two
    /// saves to come to something, or work that cannot be cut smaller than the spare time would never be done.
    fn must_give_way(&mut self, id: AttemptId, now: f64) -> bool {
        let attempt = self.attempts.get_mut(&id).expect("it is under way");
        let run = &self.runs[&attempt.run];
        let gap = run.pace.gap_while_saving(now);
        let waited = now - *attempt.outranked_since.get_or_insert(now);
        let is_spared = run.working.was_fruitless && !attempt.has_borne_fruit && !attempt.is_starved;
        attempt.age(now) >= gap.map_or(GRACE, |gap| GRACE.min(GRACE_SHARE * gap))
            && (!is_spared || waited >= gap.unwrap_or(0.0))
    }

    /// Whether another worker should take its place on the same checkpoint: for more urgent work, or on other terms.
    fn is_misplaced(&mut self, id: AttemptId, now: f64) -> bool {
        let attempt = &self.attempts[&id];
        let urgencies = self.urgencies(attempt);
        let urgency = urgencies.map(|[own, _]| own).or(attempt.is_on_first_stage().then_some(Urgency::Loss));
        let Some(urgency) = urgency else { return false };
        let should_claim = self.claim(attempt.run, urgency).is_some();
        let is_on_other_terms = if attempt.is_claiming {
            urgency > Urgency::Confirm || !should_claim && attempt.age(now) < EARLY
        } else {
            should_claim && attempt.is_starved
        };
        is_on_other_terms || urgencies.is_some_and(|[own, most]| most < own) && self.must_give_way(id, now)
    }

    /// The share of busy cores that this work may take, if there are no idle ones.
    fn claim(&self, run: RunId, urgency: Urgency) -> Option<f64> {
        let share = self.runs[&run].orders.as_ref()?.config.cpu_share / self.workers.count as f64;
        let is_local = self.mode == Mode::Watch && !self.workers.are_launched;
        (self.is_crowded && is_local && urgency <= Urgency::Confirm && share > 0.0).then_some(share)
    }

    fn next_work(&self, now: f64) -> Option<(Urgency, RunId, CheckpointId)> {
        let mut wanted = Vec::new();
        for run in self.runs.values().filter(|run| !run.history.run.forgetting) {
            let folder = self.folders.get(run.folder()).filter(|folder| folder.has_been_placed() && !folder.stuck);
            let is_stalled = self.attempts.values().any(|attempt| attempt.run == run.id() && attempt.is_stalled);
            // Its kept best may be the first thing to score.
            let knows_its_copies = run.sources.stock.is_some() || run.keeping.stuck;
            if let Some(folder) = folder.filter(|_| knows_its_copies && !is_stalled) {
                let next =
                    work::next(run, &|id| run.retries.may_start(id, now) && !folder.is_rewriting(&run.history[id]));
                wanted.extend(next.map(|(urgency, checkpoint)| (urgency, run.working.served, run.id(), checkpoint)));
            }
        }
        wanted.into_iter().min().map(|(urgency, _, run, checkpoint)| (urgency, run, checkpoint))
    }

    fn start(
        &mut self,
        run: RunId,
        checkpoint: CheckpointId,
        urgency: Urgency,
        records: &dyn Records,
        now: f64,
    ) -> Result<()> {
        let claim = self.claim(run, urgency);
        let run = self.runs.get_mut(&run).expect("it is loaded");
        let slot = (0..).find(|slot| self.attempts.values().all(|attempt| attempt.slot != *slot)).unwrap_or(0);
        let sharing = if self.workers.are_launched { 1 } else { self.workers.count };
        let assignment =
            assignment::assign(run, checkpoint, urgency, Seat { slot, sharing, claim, mode: self.mode }, records, now)?;
        let started = (!self.workers.are_launched).then_some(now);
        let (attempt, job) = Attempt::new(run, checkpoint, assignment, slot, started, now);
        let id = self.ids.attempt();
        run.working.busy.insert(checkpoint);
        run.working.served = Some(id.0);
        if urgency == Urgency::Tasks {
            run.working.begun.entry(checkpoint).or_default();
        }
        self.attempts.insert(id, attempt);
        self.effects.push(Effect::Start(id, job.into()));
        Ok(())
    }
}
