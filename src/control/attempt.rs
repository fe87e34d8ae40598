//! One attempt at one checkpoint: recording what its worker reports, and how it ends.

use super::run::Run;
use super::sources::Source;
use super::work::{Assignment, Urgency};
use super::{Activity, Ids, Mode, patience};
use crate::fault::{Cause, Fault};
use crate::history::{Change, CheckpointKind, CheckpointRecord, CheckpointState, History, SetRecord};
use crate::job::{Event, Job, Setup, Weights, Work};
use crate::record::{CheckpointId, Continuation, Decoding, Prompt, RunId, Scored, SheetHealth, digest};
use crate::stats;

/// Two losses of one checkpoint on the same tokens are taken for the same number if they are within this share.
const SAME_LOSS: f64 = 1e-5;

pub struct Attempt {
    pub run: RunId,
    pub checkpoint: CheckpointId,
    pub slot: usize,
    /// Whether its worker is waiting for a mount or a download, and using nothing meanwhile.
    pub is_stalled: bool,
    source: Source,
    /// The checkpoint's fingerprint when it began. A record that has no results yet may be given other weights.
    fingerprint: Option<crate::record::Fingerprint>,
    sets: Vec<SetRecord>,
    decoding: Decoding,
    sheet_key: Option<String>,
    written: Vec<(String, Continuation)>,
    has_tasks: bool,
    /// None while it waits in a cluster's queue.
    started: Option<f64>,
    last_heard: f64,
    setup: Setup,
    has_scored: bool,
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
        let Assignment { job, source, sets, sheet_key, written } = assignment;
        let attempt = Self {
            run: run.id(),
            checkpoint,
            slot,
            is_stalled: false,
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

    /// For how long its worker has said nothing. Time in a queue does not count.
    pub fn silence(&self, now: f64) -> f64 {
        self.started.map_or(0.0, |_| now - self.last_heard)
    }

    fn seconds(&self, now: f64) -> f64 {
        self.started.map_or(0.0, |started| now - started)
    }

    /// Tasks give way to all other work. Streamed generation reads the whole model for every token, so it gives way to
    /// a loss that decides something.
    pub fn yields_to(&self, urgency: Urgency) -> bool {
        if self.has_tasks {
            urgency < Urgency::Tasks
        } else {
            urgency == Urgency::Decisive && self.setup.streamed && self.has_scored
        }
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
        if let Event::Stalled(is_stalled) = event {
            self.is_stalled = is_stalled;
            return Sequel::GoOn;
        }
        self.last_heard = now;
        let history = &mut run.history;
        match event {
            Event::Started => self.started = Some(now),
            Event::Weights(weights) => return self.confirm(weights, run, ids),
            Event::Ready(setup) => {
                let device = format!("{}, since {}", setup.device_name(), setup.device_reason);
                if device != run.working.device {
                    tracing::info!("{}: {} on {device}", history.run.name, setup.model);
                    run.working.device = device;
                }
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
            Event::Losses(_) | Event::Generations(_) | Event::Task(_) if history[self.checkpoint].content.is_none() => {
                return Sequel::Stop;
            }
            Event::Losses(losses) => self.record_losses(losses, run, now),
            Event::Generations(entries) => self.record_generations(entries, history, activity),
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
            Event::Progress { .. }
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
        Sequel::GoOn
    }

    fn record_losses(&mut self, losses: Vec<Scored>, run: &mut Run, now: f64) {
        let (id, history) = (self.checkpoint, &mut run.history);
        let is_news = history[id].state != CheckpointState::Evaluated || !losses.is_empty();
        let mut shown = Vec::new();
        for (set, scored) in self.sets.iter().zip(losses) {
            let figures = stats::figures(&scored.units);
            let margin = figures.loss_margin.map_or(String::new(), |margin| format!(" ±{margin:.3}"));
            shown.push(format!("{} {:.4}{margin} ({:.3} bpb)", scored.split, figures.loss, figures.bpb));
            history.add_loss(id, set.clone(), scored, &self.setup);
            if let Some(wanted) = run.orders.as_ref().and_then(|orders| orders.prepared()) {
                carry_over(history, id, set, &wanted.sets);
            }
        }
        history.edit(id, |checkpoint| {
            checkpoint.state = CheckpointState::Evaluated;
            checkpoint.fault = None;
        });
        history.run.conditions.notes.clone_from(&self.setup.notes);
        if !self.sets.is_empty() {
            note_edited_data(history, &self.setup);
        }
        self.has_scored = true;
        if is_news {
            shown.extend(history[id].trainer.val_loss.map(|loss| format!("trainer's val {loss:.4}")));
            let shown = if shown.is_empty() { "read".into() } else { shown.join(", ") };
            run.working.results.push((history[id].step, format!("{shown} in {:.1} s", self.seconds(now))));
        }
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

    pub fn succeed(self, run: &mut Run, activity: &mut Activity, workers: usize, now: f64) {
        self.finish(run);
        activity.failure_streak = 0;
        activity.durations.observe(self.seconds(now));
        if !self.is_current(&run.history) {
            return;
        }
        run.retries.remove(self.checkpoint);
        run.history.edit(self.checkpoint, |checkpoint| checkpoint.fault = None);
        if self.has_scored && !self.sets.is_empty() {
            note_pace(run, self.seconds(now), workers, &self.setup);
        }
    }

    pub fn fail(self, fault: Fault, run: &mut Run, activity: &mut Activity, mode: Mode, now: f64) {
        self.finish(run);
        let (id, label) = (self.checkpoint, self.label(&run.history));
        let source =
            self.is_current(&run.history).then(|| run.sources.source(&run.history, &run.history[id])).flatten();
        if source.as_ref() != Some(&self.source) {
            return;
        }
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

/// When a data file is moved, or a whole project, its losses are filed under a new key. The old ones join them once a
/// result shows that the tokens are the same, and that the settings or the numbers are.
fn carry_over(history: &mut History, id: CheckpointId, set: &SetRecord, recipes: &crate::config::SetRecipes) {
    let Some(new) = history.loss(&set.key, id).cloned() else { return };
    let is_same_measure = |key: &&crate::history::SetKey| {
        let is_same_number = history.loss(key, id).is_some_and(|old| {
            old.protocol == new.protocol
                && (old.figures.loss - new.figures.loss).abs() <= SAME_LOSS * new.figures.loss.abs()
        });
        let is_first_result = || history.loss_count(&set.key) == 1;
        let has_same_settings = || history.samples().keys().any(|&sample| recipes.recipe(sample) == key.recipe);
        **key != set.key && (is_same_number || is_first_result() && has_same_settings())
    };
    for from in history.set_keys().filter(is_same_measure).cloned().collect::<Vec<_>>() {
        history.carry_losses(&from, &set.key, Some(new.protocol));
    }
}

/// Says which data files differ from when their sample was frozen.
fn note_edited_data(history: &mut History, setup: &Setup) {
    let mut notes = Vec::new();
    for set in history.sets() {
        let note = format!(
            "{} has changed since its sample was frozen. The curve stays on the frozen text; to score the new text, give it under another file name.",
            set.path.display()
        );
        let was_noted = history.run.conditions.data_notes.contains(&note);
        let now = setup.source_stamps.iter().find(|(key, _)| *key == set.sample_key).map(|(_, stamp)| *stamp);
        let is_edited = now
            .zip(history.samples().get(&set.sample_key))
            .map_or(was_noted, |(now, frozen)| now != frozen.source_stamp);
        if is_edited && !was_noted {
            tracing::warn!("{}: {note}", history.run.name);
        }
        notes.extend(is_edited.then_some(note));
    }
    history.run.conditions.data_notes = notes;
}

/// Says so when checkpoints arrive faster than they can be scored.
fn note_pace(run: &mut Run, seconds: f64, workers: usize, setup: &Setup) {
    let gap = run.pace.usual_gap().filter(|&gap| gap > 1.0 && seconds > gap * workers as f64);
    let note = gap.map(|gap| {
        let other = if setup.streamed { "raise memory_limit" } else { "raise workers or threads" };
        format!("Checkpoints arrive every {gap:.0} s but take {seconds:.0} s to score; lower sample_bytes or max_new_tokens, or {other}.")
    });
    let record = &mut run.history.run;
    if let Some(note) = note.as_ref().filter(|_| record.conditions.pace_note.is_none()) {
        tracing::warn!("{}: {note}", record.name);
    }
    record.conditions.pace_note = note;
}
