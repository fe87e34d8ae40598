//! One attempt at one checkpoint: recording what its worker reports, and how it ends.

use super::assignment::Assignment;
use super::meter::Meter;
use super::run::Run;
use super::sources::Source;
use super::work::{Hashed, Urgency};
use super::{Activity, Ids, Mode, Now, losses, patience};
use crate::fault::{Cause, Fault};
use crate::history::{
    Change, CheckpointKind, CheckpointRecord, CheckpointState, History, SetRecord, Slowness, Underway,
};
use crate::job::{Event, Job, Purpose, Setup, Timing, Weights, Work};
use crate::record::{CheckpointId, Continuation, Decoding, Prompt, RunId, SheetHealth, Stage, digest};

pub struct Attempt {
    pub run: RunId,
    pub checkpoint: CheckpointId,
    pub slot: usize,
    /// Whether its worker is waiting for a mount or a download, and using nothing meanwhile.
    pub is_stalled: bool,
    /// Whether the machine has no core to spare for it, and whether it claims a share of the busy ones.
    pub is_starved: bool,
    pub is_claiming: bool,
    /// Whether work in spare time has yet come to anything that would outlast the worker.
    pub has_borne_fruit: bool,
    pub outranked_since: Option<f64>,
    /// What it was started for.
    urgency: Urgency,
    source: Source,
    /// The checkpoint's fingerprint when it began. A record that has no results yet may be given other weights.
    fingerprint: Option<crate::record::Fingerprint>,
    sets: Vec<SetRecord>,
    decoding: Decoding,
    sheet_key: Option<String>,
    written: Vec<(String, Continuation)>,
    is_to_generate: bool,
    has_tasks: bool,
    created: f64,
    /// None while it waits in a cluster's queue.
    started: Option<f64>,
    last_heard: f64,
    setup: Setup,
    has_scored: bool,
    meter: Meter,
}

/// What a worker is at, once its checkpoint has a loss.
#[derive(Clone, Copy, PartialEq)]
pub enum Pursuit {
    Sheet,
    Depth,
    Tasks,
}

/// What is to become of a worker after one of its events.
#[derive(PartialEq)]
pub enum Sequel {
    GoOn,
    Stop,
    /// The files are not what they were taken for.
    Fail(Fault),
}

impl Attempt {
    pub fn new(
        run: &Run,
        checkpoint: CheckpointId,
        assignment: Assignment,
        slot: usize,
        started: Option<f64>,
        now: f64,
    ) -> (Self, Job) {
        let Assignment { job, urgency, source, sets, sheet_key, written } = assignment;
        let attempt = Self {
            run: run.id(),
            checkpoint,
            slot,
            is_stalled: false,
            is_starved: false,
            is_claiming: matches!(job.purpose, Purpose::Watch { claim: Some(_), .. }),
            has_borne_fruit: false,
            outranked_since: None,
            urgency,
            is_to_generate: job.work.iter().any(|work| matches!(work, Work::Sheet(_))),
            created: now,
            meter: Meter::new(if started.is_some() { "loading" } else { "queued" }),
            source,
            fingerprint: run.history[checkpoint].fingerprint,
            sets,
            decoding: job.settings.decoding,
            sheet_key,
            written,
            has_tasks: job.work.iter().any(|work| matches!(work, Work::Task { .. })),
            started,
            last_heard: now,
            setup: Setup::default(),
            has_scored: false,
        };
        (attempt, job)
    }

    pub fn label(&self, history: &History) -> String {
        format!("{} step {}", history.run.name, history.get(self.checkpoint).map_or(0, |checkpoint| checkpoint.step))
    }

    /// For how long its worker has said nothing. Time in a queue does not count, nor a wait for an idle core.
    pub fn silence(&self, now: f64) -> f64 {
        self.started.filter(|_| !self.is_starved || self.is_claiming).map_or(0.0, |_| now - self.last_heard)
    }

    /// With any time in a queue.
    pub fn age(&self, now: f64) -> f64 {
        now - self.created
    }

    fn seconds(&self, now: f64) -> f64 {
        self.started.map_or(0.0, |started| now - started)
    }

    pub fn is_on_first_stage(&self) -> bool {
        self.urgency <= Urgency::Loss && !self.has_scored
    }

    /// None for work that never gives way: a first stage, a check, and the last moments of any job.
    pub fn pursuit(&self, history: &History) -> Option<Pursuit> {
        // One that has claimed its share for a first stage ends there, once it has waited out its last burst.
        if self.is_on_first_stage() || self.is_claiming && self.urgency <= Urgency::Loss {
            None
        } else if self.is_to_generate {
            Some(Pursuit::Sheet)
        } else if !self.sets.is_empty() && history.stage(self.checkpoint) < Some(Stage::WHOLE) {
            Some(Pursuit::Depth)
        } else {
            self.has_tasks.then_some(Pursuit::Tasks)
        }
    }

    /// None for one that has only just begun, which is not worth a write to the store.
    pub fn underway(&self, history: &History, now: Now) -> Option<Underway> {
        let step = history.get(self.checkpoint).filter(|_| self.age(now.steady) >= 1.0)?.step;
        let applies = [self.is_starved, self.setup.streamed, self.setup.gpu_is_taken];
        let slow = Slowness::ALL.into_iter().zip(applies).filter(|(_, applies)| *applies).map(|(why, _)| why);
        Some(self.meter.read(step, slow.collect(), now))
    }

    /// Whether its results are still wanted.
    pub fn is_current(&self, history: &History) -> bool {
        history.get(self.checkpoint).is_some_and(|checkpoint| {
            checkpoint.fingerprint == self.fingerprint && (!checkpoint.superseded || !checkpoint.titles.is_empty())
        })
    }

    pub fn take(&mut self, event: Event, run: &mut Run, activity: &mut Activity, ids: &mut Ids, now: f64) -> Sequel {
        if !self.is_current(&run.history) {
            return Sequel::Stop;
        }
        match event {
            Event::Stalled(is_stalled) => self.is_stalled = is_stalled,
            Event::Starved(is_starved) => (self.is_starved, self.last_heard) = (is_starved, now),
            _ => self.last_heard = now,
        }
        self.has_borne_fruit |= match &event {
            Event::Losses(_, timing) => timing.share > 0.0 && !self.is_on_first_stage(),
            Event::Reference(..) => !self.is_on_first_stage(),
            event => matches!(event, Event::Drafts(_) | Event::Generations(_) | Event::Outcomes(_)),
        };
        let history = &mut run.history;
        match event {
            Event::Started => (self.started, self.meter) = (Some(now), Meter::new("loading")),
            Event::Progress { stage, done, total } => self.meter.note(&stage, done, total, now),
            Event::Weights(weights) => return self.confirm(weights, run, ids),
            Event::Ready(setup) => {
                let device = format!("{}, since {}", setup.device_name(), setup.device_reason);
                if device != run.working.device {
                    tracing::info!("{}: {} on {device}", history.run.name, setup.model);
                    run.working.device = device;
                }
                run.speed.is_streamed = setup.streamed;
                self.setup = *setup;
            }
            Event::Frozen { sample_key, sample } => {
                let documents = digest(&sample.documents);
                if !history.samples().contains_key(&sample_key) {
                    run.working.frozen.insert(sample_key, documents);
                    history.add_sample(sample_key, sample);
                } else if run.working.frozen.get(&sample_key) != Some(&documents) {
                    // Another worker froze the file first, and it changed between the two.
                    return Sequel::Stop;
                }
            }
            Event::Losses(..) | Event::Generations(_) | Event::Task(_)
                if history[self.checkpoint].content.is_none() =>
            {
                return Sequel::Stop;
            }
            Event::Losses(scored, timing) => {
                losses::record(run, self.checkpoint, &self.sets, scored, &self.setup, self.seconds(now));
                self.note_timing(timing, run, now);
                self.has_scored = true;
            }
            Event::Reference(recipe, scores) => history.record(Change::Reference(recipe, scores)),
            Event::Drafts(drafts) => _ = run.working.drafts.insert(self.checkpoint, drafts),
            Event::Generations(entries) => {
                self.record_generations(entries, history, activity);
                self.is_to_generate = false;
                run.working.drafts.remove(&self.checkpoint);
            }
            Event::Outcomes(next) => match run.working.begun.entry(self.checkpoint).or_default() {
                Some(begun) if begun.protocol == next.protocol && begun.outcomes.len() == next.first => {
                    begun.outcomes.extend(next.outcomes)
                }
                begun => *begun = Some(next).filter(|next| next.first == 0),
            },
            Event::Task(result) => {
                let score = history.add_task_result(self.checkpoint, *result, &self.setup);
                let (name, figures) = (score.task.name, score.figures);
                tracing::info!("{}: {name} {} on {} items", self.label(history), figures.measures[0], figures.n);
            }
            Event::Starved(_)
            | Event::Stalled(_)
            | Event::Texts(..)
            | Event::Touching(_)
            | Event::Failed(_)
            | Event::Done => {}
        }
        Sequel::GoOn
    }

    /// Takes what the worker found the weights to be.
    fn confirm(&mut self, weights: Weights, run: &mut Run, ids: &mut Ids) -> Sequel {
        let (id, history) = (self.checkpoint, &mut run.history);
        let checkpoint = &history[id];
        let is_base = checkpoint.kind == CheckpointKind::Base;
        let has_results = checkpoint.state == CheckpointState::Evaluated;
        let is_other_content = has_results && checkpoint.content != Some(weights.content);
        let is_other_model = !is_base && checkpoint.fingerprint.is_some_and(|known| known != weights.fingerprint);
        if is_other_model || is_other_content && !is_base && self.source.copied_from.is_some() {
            let message =
                format!("{} no longer holds the weights of step {}", self.source.path.display(), checkpoint.step);
            return Sequel::Fail(Fault::new(Cause::Changed, message));
        }
        if is_other_content {
            replace(run, id, ids);
            return Sequel::Stop;
        }
        // A final model may be an earlier checkpoint again, which format 1 left no fingerprint to tell.
        if checkpoint.kind == CheckpointKind::Final
            && history.all().any(|other| other.id != id && other.content == Some(weights.content))
        {
            history.switch_branch(&[id], &[]);
            return Sequel::Stop;
        }
        history.edit(id, |checkpoint| {
            checkpoint.content = Some(weights.content);
            if is_base {
                checkpoint.path = weights.path;
                checkpoint.read_stamp = Some(checkpoint.stamp);
                return;
            }
            checkpoint.fingerprint = Some(weights.fingerprint);
            match self.source.copied_from {
                None => checkpoint.read_stamp = Some(self.source.stamp),
                Some(stamp) if !has_results => checkpoint.read_stamp = Some(stamp),
                Some(_) => {}
            }
        });
        self.fingerprint = history[id].fingerprint;
        let hashed = Hashed { stamp: self.source.original_stamp(), fingerprint: weights.fingerprint };
        run.working.hashed.insert(id, hashed);
        Sequel::GoOn
    }

    /// Says so when even first stages take longer than the trainer does to save.
    fn note_timing(&self, timing: Timing, run: &mut Run, now: f64) {
        run.speed.note_step(timing);
        if !self.is_on_first_stage() || timing.share == 0.0 {
            return;
        }
        let seconds = self.seconds(now);
        run.speed.note_first_stage(timing, seconds, self.is_claiming);
        run.working.interrupted.remove(&self.checkpoint);
        let note = run.pace.usual_gap().filter(|&gap| gap > 1.0 && seconds > gap).map(|gap| {
            let advice = match () {
                _ if self.is_starved => "no core is idle, so leave one free or raise cpu_share",
                _ if self.setup.streamed => "the model is read from disk each time, so raise memory_limit if you can",
                _ => "lower sample_bytes, or give workers another machine with a launcher",
            };
            format!("Checkpoints arrive every {gap:.0} s, and a first verdict takes {seconds:.0} s; {advice}.")
        });
        let record = &mut run.history.run;
        if let Some(note) = note.as_ref().filter(|_| record.conditions.pace_note.is_none()) {
            tracing::warn!("{}: {note}", record.name);
        }
        record.conditions.pace_note = note;
    }

    fn record_generations(
        &mut self,
        entries: Vec<(Prompt, Option<Continuation>)>,
        history: &mut History,
        activity: &mut Activity,
    ) {
        let mut sheet = Vec::new();
        for (prompt, fresh) in &entries {
            let protocol = self.decoding.protocol(prompt);
            let earlier =
                self.written.iter().find(|(written, _)| *written == protocol).map(|(_, continuation)| continuation);
            sheet.extend(earlier.or(fresh.as_ref()).cloned());
            activity.generations += u64::from(fresh.as_ref().is_some_and(|fresh| fresh.skipped.is_none()));
        }
        let computed = (&self.setup).into();
        history.record(Change::Generations { checkpoint: self.checkpoint, decoding: self.decoding, entries, computed });
        history.edit(self.checkpoint, |checkpoint| {
            checkpoint.sheet = SheetHealth::of(&sheet);
            checkpoint.sheet_key.clone_from(&self.sheet_key);
        });
    }

    /// For an attempt that was stopped, and does not count.
    pub fn call_off(&self, run: &mut Run) {
        run.working.busy.remove(&self.checkpoint);
        run.history.touch(self.checkpoint);
    }

    /// For one that was stopped for more urgent work. What it has reported stands.
    pub fn give_way(&self, run: &mut Run, activity: &mut Activity, now: f64) {
        self.call_off(run);
        if self.urgency <= Urgency::Loss && self.has_scored {
            activity.failure_streak = 0;
            activity.durations.observe(self.seconds(now));
        } else {
            run.working.was_fruitless = !self.has_borne_fruit;
        }
    }

    pub fn succeed(self, run: &mut Run, activity: &mut Activity, now: f64) {
        self.finish(run);
        activity.failure_streak = 0;
        activity.durations.observe(self.seconds(now));
        if !self.is_current(&run.history) {
            return;
        }
        run.retries.remove(self.checkpoint);
        run.history.edit(self.checkpoint, |checkpoint| checkpoint.fault = None);
        run.working.was_fruitless &= !self.has_borne_fruit;
    }

    pub fn fail(self, fault: Fault, run: &mut Run, activity: &mut Activity, mode: Mode, now: f64) {
        self.finish(run);
        let (id, label) = (self.checkpoint, self.label(&run.history));
        let source =
            self.is_current(&run.history).then(|| run.sources.source(&run.history, &run.history[id])).flatten();
        if source.as_ref() != Some(&self.source) {
            run.working.interrupted.extend(self.is_on_first_stage().then_some(id));
            return;
        }
        run.working.interrupted.remove(&id);
        let is_first = run.retries.get(id).is_none();
        let retry = run.retries.entry(id, self.source.stamp);
        if fault.cause == Cause::Changed && retry.await_look(now) {
            return;
        }
        if let Some(original) = run.sources.original(id).filter(|_| mode == Mode::Watch) {
            let quiet = now - original.changed_at;
            if quiet < patience::with_fault(&fault, original.completion, mode) {
                if is_first {
                    tracing::info!("{label}: waiting, in case the save has not ended: {fault}");
                }
                return retry.put_off(now + quiet.clamp(1.0, 60.0));
            }
        }

        activity.failure_streak += 1;
        activity.durations.observe(self.seconds(now));
        *activity.failures.entry(fault.cause.label()).or_default() += 1;
        if run.orders.as_ref().is_some_and(|orders| orders.config.settings.device.falls_back(&fault)) && !retry.on_cpu {
            tracing::warn!("{label}: {fault}; trying the CPU");
            retry.on_cpu = true;
            return retry.put_off(now);
        }
        let again = retry.fail(&fault, mode, now).map_or(String::new(), |wait| format!(" (trying again in {wait} s)"));
        tracing::error!("{label} failed: {fault}{again}");
        run.history.edit(id, |checkpoint| {
            if checkpoint.state != CheckpointState::Evaluated {
                checkpoint.state = CheckpointState::Failed;
            }
            checkpoint.fault = Some(fault);
        });
    }

    fn finish(&self, run: &mut Run) {
        self.call_off(run);
        if self.has_tasks {
            run.working.begun.remove(&self.checkpoint);
        }
    }
}

/// For files that have the fingerprint of a scored checkpoint and not all of its values, as a file has that was still
/// being filled. The results stay with the weights that gave them.
fn replace(run: &mut Run, id: CheckpointId, ids: &mut Ids) {
    let (old, log) = (run.history[id].clone(), run.history.log_of(id).to_vec());
    run.history.switch_branch(&[id], &[]);
    let mut new = CheckpointRecord::new(ids.checkpoint(), old.step, old.kind, old.path, old.stamp, old.saved_at);
    new.fingerprint = old.fingerprint;
    new.superseded = old.superseded;
    let new_id = new.id;
    run.history.add_checkpoint(new);
    run.history.add_log(new_id, &log);
    for original in run.sources.take_originals(id) {
        run.sources.add_original(new_id, original);
    }
}
