//! Sharing the workers among the runs.

use anyhow::Result;

use super::attempt::{Attempt, Sequel};
use super::work::{self, Urgency};
use super::{Activity, AttemptId, Controller, Effect, Look, Records};
use crate::fault::{Cause, Fault};
use crate::job::Event;
use crate::record::{CheckpointId, RunId};

impl Controller {
    pub(super) fn take_event(&mut self, id: AttemptId, event: Event, now: f64) {
        let Some(attempt) = self.attempts.get_mut(&id) else { return };
        let run = self.runs.get_mut(&attempt.run).expect("an attempt's run is loaded");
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
            None => attempt.succeed(run, &mut folder.activity, self.workers.count, now),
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
        loop {
            let is_full = self.attempts.values().filter(|attempt| !attempt.is_stalled).count() >= self.workers.count;
            let yielding = |urgency| {
                let mut all = self.attempts.iter();
                all.find(|(_, attempt)| !attempt.is_stalled && attempt.yields_to(urgency)).map(|(&id, _)| id)
            };
            if is_full && yielding(Urgency::Decisive).is_none() {
                return Ok(());
            }
            let Some((urgency, run, checkpoint)) = self.next_work(now) else { return Ok(()) };
            if is_full {
                let Some(id) = yielding(urgency) else { return Ok(()) };
                self.call_off(id);
            }
            self.start(run, checkpoint, urgency, records, now)?;
        }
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
        let run = self.runs.get_mut(&run).expect("it is loaded");
        let slot = (0..).find(|slot| self.attempts.values().all(|attempt| attempt.slot != *slot)).unwrap_or(0);
        let sharing = if self.workers.are_launched { 1 } else { self.workers.count };
        let assignment = work::assign(run, checkpoint, urgency, records, slot, sharing)?;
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
