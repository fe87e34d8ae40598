//! One attempt at one checkpoint: recording what its worker reports, and deciding what follows a failure.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::process::{Worker, falls_back};
use super::run::{Retry, Run, Urgency};
use crate::config::Split;
use crate::fault::{Cause, Fault};
use crate::job::{Event, Job, Setup};
use crate::layout::Stamp;
use crate::record::{Decoding, Scored};
use crate::status::{self, Board};
use crate::store::{CheckpointRow, Progress, Store};
use crate::{record, stats};

/// Seconds to wait after each failure. After the last, a checkpoint is tried again only if it changes or the daemon restarts.
const BACKOFF: [u64; 4] = [2, 10, 60, 600];

pub struct Attempt {
    pub worker: Worker,
    pub run: i64,
    pub row: i64,
    pub slot: usize,
    step: u64,
    /// The row's stamp, and the path and stamp of what the worker reads.
    stamp: String,
    source: (record::AnyPath, String),
    splits: Vec<Split>,
    decoding: Decoding,
    sheet_key: Option<String>,
    /// None while it waits in a cluster's queue.
    started: Option<Instant>,
    last_heard: Instant,
    setup: Setup,
    scored: bool,
    has_tasks: bool,
    /// What it is doing now, and how far it has got.
    pub progress: Option<(String, u64, u64)>,
}

impl Attempt {
    pub fn new(worker: Worker, run: &Run, row: &CheckpointRow, job: Job, slot: usize, queued: bool) -> Self {
        Self {
            worker,
            run: run.row.id,
            row: row.id,
            slot,
            step: row.step,
            stamp: row.stamp.clone(),
            source: (job.checkpoint, job.stamp),
            splits: job.splits.into_iter().map(|(split, _)| split).collect(),
            decoding: job.settings.decoding,
            sheet_key: run.wanted.sheet_key(),
            started: (!queued).then(Instant::now),
            last_heard: Instant::now(),
            setup: Setup::default(),
            scored: false,
            has_tasks: !job.tasks.is_empty(),
            progress: None,
        }
    }

    pub fn label(&self, run: &Run) -> String {
        format!("{} step {}", run.row.name, self.step)
    }

    /// When silence becomes a hang. Time in a queue never does.
    pub fn deadline(&self, run: &Run) -> Option<Instant> {
        self.last_heard.checked_add(run.wanted.config.timeout).filter(|_| self.started.is_some())
    }

    /// Tasks give way to all other work. Streamed generation reads the whole model for every token, so it gives way to
    /// a newer checkpoint's loss.
    pub fn yields_to(&self, urgency: Urgency) -> bool {
        if self.has_tasks {
            urgency < Urgency::Tasks
        } else {
            urgency == Urgency::NewestLoss && self.setup.streamed && self.scored
        }
    }

    /// Records an event. Returns whether the worker should go on.
    pub fn take(&mut self, event: Event, run: &mut Run, store: &Store, board: &Board) -> Result<bool> {
        self.last_heard = Instant::now();
        let Some(index) = run.rows.iter().position(|row| row.id == self.row && !row.superseded) else {
            return Ok(false);
        };
        let mut go_on = true;
        match event {
            Event::Started => self.started = Some(Instant::now()),
            Event::Progress { stage, done, total } => self.progress = Some((stage, done, total)),
            Event::Ready(setup) => {
                let device = format!("{}, since {}", setup.device_name(), setup.device_reason);
                if device != run.device {
                    tracing::info!("{}: {} on {device}", run.row.name, setup.model);
                    run.device = device;
                }
                self.setup = setup;
            }
            Event::Content(content) => run.update(store, board, |run| {
                let is_first_reading = run.rows[index].content.is_none();
                go_on = run.confirm(store, self.row, &self.stamp, content)?;
                Ok(!(go_on && is_first_reading))
            })?,
            // Another worker may have frozen the file first, and it may have changed between the two.
            Event::Frozen { sample_key, sample } => {
                go_on = store.transaction(|| store.add_sample(run.row.id, &sample_key, &sample))?
            }
            // The row's files were replaced, and it now stands for the new ones.
            Event::Losses(_) | Event::Generations(_) | Event::Task(_) if run.rows[index].content.is_none() => {
                go_on = false
            }
            Event::Losses(losses) => {
                let is_news = run.rows[index].state != Progress::Evaluated || !losses.is_empty();
                run.update(store, board, |run| self.record_losses(run, index, &losses, store).map(|()| true))?;
                self.scored = true;
                if is_news {
                    self.log_losses(run, &run.rows[index], &losses);
                }
            }
            Event::Generations(entries) => run.update(store, board, |run| {
                let row = &mut run.rows[index];
                row.sheet = store.add_generations(self.run, row.id, self.decoding, &entries, &self.setup)?;
                row.sheet_key.clone_from(&self.sheet_key);
                run.activity.generations += entries
                    .iter()
                    .filter_map(|(_, written)| written.as_ref())
                    .filter(|written| written.skipped.is_none())
                    .count() as u64;
                store.save_checkpoint(row).map(|()| true)
            })?,
            Event::Outcomes(next) => match run.begun.entry(self.row).or_default() {
                Some(begun) if begun.protocol == next.protocol && begun.outcomes.len() == next.first => {
                    begun.outcomes.extend(next.outcomes)
                }
                begun => *begun = Some(next).filter(|next| next.first == 0),
            },
            Event::Task(result) => {
                run.update(store, board, |_| store.add_task_result(self.row, &result, &self.setup).map(|()| true))?;
                let figures = stats::tasks::figures(&result);
                tracing::info!("{}: {} {} on {} items", self.label(run), result.name, figures.measures[0], figures.n);
            }
            Event::Texts(..) | Event::Touching(_) | Event::Failed(_) | Event::Done => {}
        }
        Ok(go_on)
    }

    fn record_losses(&self, run: &mut Run, index: usize, losses: &[Scored], store: &Store) -> Result<()> {
        for (split, scored) in self.splits.iter().zip(losses) {
            store.add_loss(self.run, self.row, split, scored, &self.setup)?;
        }
        run.row.conditions.notes.clone_from(&self.setup.notes);
        run.check_data(store)?;
        let row = &mut run.rows[index];
        (row.state, row.fault) = (Progress::Evaluated, None);
        store.save_checkpoint(row)
    }

    fn log_losses(&self, run: &Run, row: &CheckpointRow, losses: &[Scored]) {
        let ours = losses.iter().map(|scored| {
            let figures = stats::figures(&scored.units);
            let margin = figures.loss_margin.map_or(String::new(), |margin| format!(" ±{margin:.3}"));
            format!("{} {:.4}{margin} ({:.3} bpb)", scored.split, figures.loss, figures.bpb)
        });
        let theirs = row.trainer.val_loss.map(|loss| format!("trainer's val {loss:.4}"));
        let figures = ours.chain(theirs).collect::<Vec<_>>().join(", ");
        let newest = run
            .current()
            .rev()
            .find(|other| other.verdict.is_some())
            .map(|other| other.step)
            .filter(|&step| step != row.step);
        let standing = match newest {
            Some(step) => format!("run at step {step}: {}", run.row.verdict.name()),
            None => format!("{}: {}", run.row.verdict.name(), run.row.reason),
        };
        let seconds = self.started.map_or(0.0, |started| started.elapsed().as_secs_f64());
        tracing::info!(
            "{}: {} in {seconds:.1} s | {standing}",
            self.label(run),
            if figures.is_empty() { "read" } else { &figures }
        );
    }

    /// Ends the attempt. Without an outcome, it was called off and does not count.
    pub fn end(self, outcome: Option<Result<(), Fault>>, run: &mut Run, store: &Store, board: &Board) -> Result<()> {
        run.busy.remove(&self.row);
        if self.has_tasks && outcome.is_some() {
            run.begun.remove(&self.row);
        }
        let (label, seconds) = (self.label(run), self.started.map_or(0.0, |started| started.elapsed().as_secs_f64()));
        run.update(store, board, |run| {
            let index = run.rows.iter().position(|row| row.id == self.row && row.stamp == self.stamp);
            match outcome.zip(index) {
                None => {}
                Some((Ok(()), index)) => {
                    run.retries.remove(&self.row);
                    run.activity.failure_streak = 0;
                    run.activity.durations.observe(seconds);
                    if self.scored && !self.splits.is_empty() {
                        note_pace(run, seconds, &self.setup);
                    }
                    if run.rows[index].fault.take().is_some() {
                        store.save_checkpoint(&run.rows[index])?;
                    }
                }
                Some((Err(_), _)) if Stamp::of_checkpoint(&self.source.0).digest != self.source.1 => {
                    run.stock.copies.retain(|_, copy| copy.path != self.source.0.0);
                    run.rescan();
                }
                Some((Err(fault), index)) => fail(run, index, fault, &label, seconds, store)?,
            }
            run.note_missing(store).map(|()| true)
        })
    }
}

pub fn fail(run: &mut Run, index: usize, fault: Fault, label: &str, seconds: f64, store: &Store) -> Result<()> {
    let row = &run.rows[index];
    let (failures, on_cpu) = run.retry(row).map_or((0, false), |retry| (retry.failures, retry.on_cpu));
    let mut retry = Retry { stamp: row.stamp.clone(), failures, after: None, on_cpu };
    let after = |seconds: u64| Some(Instant::now() + Duration::from_secs(seconds));
    if let Some(sighting) =
        run.sightings.get(&row.path.0).filter(|sighting| !run.once && sighting.excuses(&fault, false))
    {
        if run.retry(row).is_none() {
            tracing::info!("{label}: waiting, in case the save has not ended: {fault}");
        }
        retry.after = after(((record::now() - sighting.changed_at) as u64).clamp(1, 60));
        run.retries.insert(row.id, retry);
        return Ok(());
    }

    let activity = &mut run.activity;
    activity.failure_streak += 1;
    activity.durations.observe(seconds);
    *activity.failures.entry(fault.cause.label()).or_default() += 1;
    let row = &mut run.rows[index];
    if falls_back(run.wanted.config.settings.device, &fault) {
        tracing::warn!("{label}: {fault}; trying the CPU");
        (retry.on_cpu, retry.after) = (true, after(0));
    } else {
        let lasting = matches!(fault.cause, Cause::Unsupported | Cause::Usage);
        // `--once` does not wait, but a worker that was killed or pre-empted gets one more try.
        let waits: &[u64] = match fault.cause {
            _ if lasting => &[],
            Cause::Oom | Cause::Other if run.once => &[0],
            _ if run.once => &[],
            _ => &BACKOFF,
        };
        let wait = waits.get(failures).copied();
        tracing::error!(
            "{label} failed: {fault}{}",
            wait.map_or(String::new(), |wait| format!(" (trying again in {wait} s)"))
        );
        (retry.failures, retry.after) = (failures + 1, wait.and_then(after));
        row.state = if row.state == Progress::Evaluated { row.state } else { Progress::Failed };
        row.fault = Some(fault);
    }
    run.retries.insert(row.id, retry);
    store.save_checkpoint(row)
}

/// Says so when checkpoints arrive faster than they can be scored.
fn note_pace(run: &mut Run, seconds: f64, setup: &Setup) {
    // Checkpoints that were already there, or were copied in, say nothing of the trainer's pace.
    let watched: Vec<_> = run.current().rev().take(8).filter(|row| row.saved_at > run.row.watched_since).collect();
    let gap = status::median_gap(&watched).filter(|&gap| gap > 1.0 && seconds > gap * run.workers as f64 && !run.once);
    let note = gap.map(|gap| {
        let other = if setup.streamed { "raise memory_limit" } else { "raise workers or threads" };
        format!("Checkpoints arrive every {gap:.0} s but take {seconds:.0} s to score; lower sample_bytes or max_new_tokens, or {other}.")
    });
    if let Some(note) = note.as_ref().filter(|_| run.row.conditions.pace_note.is_none()) {
        tracing::warn!("{}: {note}", run.row.name);
    }
    run.row.conditions.pace_note = note;
}
