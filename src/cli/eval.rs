//! `stepwatch eval`

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;

use super::options::EvalOptions;
use super::table;
use super::terminal::{self, Output, show_progress};
use crate::config::{NO_PROMPTS, SetRecipes, Settings, TaskSettings};
use crate::daemon::process::run_job;
use crate::escape::printable;
use crate::job::{Event, Job, ModelPart, ModelSource, Purpose, Setup, TaskOrder, Work};
use crate::layout::{self, Checkpoint, Stamped};
use crate::record::{
    AnyPath, Continuation, Figures, Logged, Objective, Outcome, Question, Scored, SheetHealth, TRAIN, TaskFigures,
};
use crate::stats;
use crate::status::{self, Named};
use crate::text::{sheet, task};

#[derive(clap::Args)]
pub struct Args {
    /// A checkpoint, or a run's folder for its latest
    checkpoint: PathBuf,
    /// Also list every item of each task
    #[arg(long, requires = "task", help_heading = "Tasks")]
    items: bool,
    #[command(flatten)]
    options: EvalOptions,
}

#[derive(Serialize)]
struct Document {
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<u64>,
    path: String,
    device: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    adapter: Option<String>,
    precision: String,
    context: usize,
    splits: Named<Figures>,
    /// What the trainer's own losses are of.
    objective: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    trainer: Option<Logged>,
    samples: Vec<Sample>,
    tasks: Named<TaskFigures>,
    #[serde(skip_serializing_if = "Named::is_empty")]
    items: Named<Vec<Item>>,
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Item {
    #[serde(flatten)]
    question: Question,
    #[serde(flatten)]
    outcome: Outcome,
}

#[derive(Serialize)]
struct Sample {
    id: String,
    prompt: String,
    #[serde(flatten)]
    continuation: Continuation,
}

/// The job of evaluating a checkpoint from nothing.
pub fn job(checkpoint: &Checkpoint, settings: &Settings, tasks: &[TaskOrder], purpose: Purpose) -> Result<Job> {
    let model = ModelSource {
        path: AnyPath(checkpoint.path.clone()),
        origin: AnyPath(checkpoint.path.clone()),
        stamp: Stamped::checkpoint(&checkpoint.path).stamp,
        part: ModelPart::Whole,
        chat_tuned: checkpoint.facts.chat_tuned,
        quantised_base: checkpoint.facts.quantised_base.clone(),
    };
    let splits = SetRecipes::new(settings).splits(&checkpoint.facts);
    let train = splits.iter().find(|split| split.name == TRAIN).cloned();
    let mut work: Vec<_> = splits.into_iter().map(|split| Work::Loss { split, sample: None, begun: None }).collect();
    work.extend(sheet::wanted(settings)?.map(Work::Sheet));
    work.extend(tasks.iter().map(|order| Work::Task { order: order.clone().into(), begun: None }));
    Ok(Job::new(model, purpose, settings.clone(), train, work))
}

/// Runs a job to its end, showing its progress.
pub fn follow(job: Job, mut take: impl FnMut(Event) -> Result<()>) -> Result<()> {
    run_job(job, &mut |event| match event {
        Event::Progress { stage, done, total } => {
            show_progress(Some((stage, done, total)));
            Ok(())
        }
        event => take(event),
    })
}

/// The checkpoint at this path, or the latest of the run there.
pub fn checkpoint(path: &Path) -> Result<Checkpoint> {
    Checkpoint::inspect(&layout::latest(&std::path::absolute(path)?))
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let mut section = args.options.section(None)?;
    // With tasks, the sheet runs only if one is named.
    section.prompts = section.prompts.or(section.tasks.as_ref().map(|_| AnyPath(NO_PROMPTS.into())));
    let (settings, checkpoint) = (Settings::new(&section)?, checkpoint(&args.checkpoint)?);
    let tasks = task::orders(&TaskSettings::new(&section, None)?, &settings)?;
    let (job, mut results) = (job(&checkpoint, &settings, &tasks, Purpose::Eval)?, Vec::new());
    let wanted: Vec<_> = job.losses().map(|(split, _)| split.clone()).collect();
    let (mut setup, mut losses, mut entries, mut overlaps) = (Setup::default(), Vec::new(), Vec::new(), Vec::new());
    follow(job, |event| {
        match event {
            Event::Frozen { sample_key, sample } => {
                overlaps.extend(sample.in_training.map(|overlap| (sample_key, overlap)))
            }
            Event::Ready(ready) => (setup, results) = (*ready, Vec::new()),
            Event::Task(result) => results.push(*result),
            Event::Losses(scored, _) => losses = scored,
            Event::Generations(written) => entries = written,
            _ => {}
        }
        Ok(())
    })?;

    let figures = |scored: &Scored| Some((scored.split.clone(), stats::figures_so_far(&scored.sliced)?));
    let splits = Named(losses.iter().filter_map(figures).collect());
    let at_step: Vec<_> = checkpoint.logged.iter().copied().filter(|row| Some(row.step) == checkpoint.step).collect();
    let trainer = at_step.first().map(|row| Logged::summary(row.step, &at_step));
    let mut notes = setup.notes.clone();
    for (split, (name, figures)) in wanted.iter().zip(&splits.0) {
        notes.extend(status::overlap_note(
            name,
            overlaps.iter().find(|(key, _)| *key == split.sample_key).map(|(_, overlap)| *overlap),
            Some(figures.documents),
        ));
    }
    if let (Some((name, figures)), Some(scored), Some(trainer)) = (splits.0.first(), losses.first(), trainer) {
        let objective = &checkpoint.facts.objective;
        notes.extend(status::cross_check(name, figures, scored.quantity, &trainer, objective, setup.chance_loss));
    }
    if results.is_empty() && splits.0.iter().all(|(name, _)| name == TRAIN) {
        notes.push("There is no validation loss; give --val to have one.".into());
    }
    let written: Vec<_> = entries.iter().filter_map(|(_, written)| written.clone()).collect();
    notes.extend(status::sheet::copied_note(SheetHealth::of(&written)));
    let samples = entries
        .into_iter()
        .filter_map(|(prompt, written)| Some(Sample { id: prompt.id, prompt: prompt.text, continuation: written? }));
    let tasks = results.iter().map(|result| (result.name.clone(), result.baseline, stats::tasks::figures(result)));
    let tasks = status::with_core(tasks.collect());
    let items = results.into_iter().filter(|_| args.items).map(|result| {
        let each = result.questions.into_iter().zip(result.outcomes);
        (result.name, each.map(|(question, outcome)| Item { question, outcome }).collect())
    });
    let document = Document {
        tasks,
        items: Named(items.collect()),
        step: checkpoint.step,
        path: checkpoint.path.display().to_string(),
        device: setup.device.clone(),
        adapter: setup.adapter.clone(),
        precision: losses.first().map_or(&setup.precision, |scored| &scored.precision).clone(),
        context: setup.context,
        splits,
        objective: checkpoint.facts.objective.label(),
        trainer,
        samples: samples.collect(),
        notes,
    };
    output.print(&document, || describe(&document, &setup))
}

fn describe(document: &Document, setup: &Setup) -> String {
    let step = document.step.map_or(String::new(), |step| format!(", step {step}"));
    let how = format!("{}; context {}; {} on {}", setup.model, setup.context, document.precision, setup.device_name());
    let mut parts = vec![format!("{}{step}\n{}\n", printable(&document.path), printable(&how))];
    let row = |(name, figures): &(String, Figures)| {
        let (perplexity, bpc) = (
            table::with_margin(figures.perplexity, figures.perplexity_margin, 2),
            table::with_margin(figures.bpc, figures.bpc_margin, 4),
        );
        vec![
            name.clone(),
            table::loss(figures),
            perplexity,
            table::bpb(figures),
            bpc,
            figures.documents.to_string(),
            figures.tokens.to_string(),
        ]
    };
    if !document.splits.0.is_empty() {
        let heading =
            ["split", "loss", "perplexity", "bits/byte", "bits/char", "documents", "tokens"].map(String::from).to_vec();
        parts.push(table::columns(&[heading].into_iter().chain(document.splits.0.iter().map(row)).collect::<Vec<_>>()));
    }
    let mut preferences = vec![["split"].into_iter().chain(table::PREFERENCE_HEADINGS).map(String::from).collect()];
    for (name, figures) in &document.splits.0 {
        preferences.extend(
            figures.preference.map(|figures| [std::slice::from_ref(name), &table::preference(figures)[..]].concat()),
        );
    }
    if preferences.len() > 1 {
        parts.push(table::columns(&preferences));
    }
    for (task, items) in &document.items.0 {
        let row = |Item { question, outcome }: &Item| {
            let mark = if question.bytes_and_words.is_some() {
                format!("{:.1} nats", outcome.nats)
            } else if outcome.right {
                "[right]".into()
            } else {
                "[wrong]".into()
            };
            vec![
                question.prompt.clone(),
                question.expected.clone(),
                format!("{}\n{mark}", outcome.given).trim_start().into(),
            ]
        };
        let heading = vec![task.clone(), "expected".into(), "given".into()];
        parts.push(table::grid(
            &[heading].into_iter().chain(items.iter().map(row)).collect::<Vec<_>>(),
            terminal::width(),
        ));
    }
    if !document.tasks.is_empty() {
        parts.push(table::tasks(document.tasks.0.iter().map(|(name, figures)| (name.as_str(), None, figures))));
    }
    if !document.samples.is_empty() {
        let rows = document
            .samples
            .iter()
            .map(|sample| vec![sample.prompt.clone(), super::samples::describe(&sample.continuation)]);
        parts.push(table::grid(
            &[vec!["prompt".into(), "continuation".into()]].into_iter().chain(rows).collect::<Vec<_>>(),
            terminal::width(),
        ));
    }
    let logged = document.trainer.unwrap_or_default();
    let loss =
        if document.objective == Objective::CrossEntropy.label() { "loss" } else { "loss, which is not cross-entropy" };
    let theirs = [(logged.val_loss, loss), (logged.val_bpb, "bits per byte")]
        .into_iter()
        .filter_map(|(value, name)| Some(format!("The trainer's own validation {name}: {:.4}.", value?)));
    parts.push(theirs.chain(document.notes.iter().cloned()).map(|note| printable(&note) + "\n").collect());
    parts.join("\n")
}
