//! `stepwatch status`

use anyhow::Result;
use bytesize::ByteSize;
use serde::Serialize;

use super::options::StateOption;
use super::table;
use super::terminal::Output;
use crate::escape::printable;
use crate::history::{CheckpointState, CopyRole, Underway};
use crate::record::{TRAIN, now, percent_scored};
use crate::status::{Checkpoint, Kept, Run};

/// With several runs on show, each lists only its best checkpoint and this many of its last.
const BRIEF_ROWS: usize = 5;

/// More held copies than this are only counted.
const LISTED_HELD: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// A run's name or folder [default: all runs]
    run: Option<String>,
    #[command(flatten)]
    state: StateOption,
    /// Print every checkpoint as CSV
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let store = args.state.open()?;
    let runs = Run::load_all(&store, args.run.as_slice())?;
    if args.csv {
        let table = super::spreadsheet::csv(&runs)?;
        return output.print(&(), || table);
    }
    print(&runs, output)
}

pub fn print(runs: &[Run], output: &Output) -> Result<()> {
    #[derive(Serialize)]
    struct Document<'a> {
        runs: &'a [Run],
    }
    output.print(&Document { runs }, || {
        runs.iter().map(|run| describe(run, runs.len() == 1)).collect::<Vec<_>>().join("\n")
    })
}

fn describe(run: &Run, in_full: bool) -> String {
    let summary = &run.summary;
    let standing =
        [(summary.finished, "finished"), (!summary.watched, "not watched"), (summary.stuck.is_some(), "stuck")];
    let standing: Vec<_> = standing.into_iter().filter(|(holds, _)| *holds).map(|(_, word)| word).collect();
    let standing = if standing.is_empty() { String::new() } else { format!(" ({})", standing.join(", ")) };
    let mut lines = vec![
        format!("{}: {}{standing}", summary.name, summary.verdict.name()),
        format!("  {}", summary.reason),
        format!("  folder: {}", summary.path),
    ];
    let is_at_best_path = |copy: &&Kept| summary.best_path.as_ref() == Some(&copy.path);
    if let Some(step) = summary.best_step {
        let size = summary
            .kept
            .iter()
            .find(is_at_best_path)
            .map_or(String::new(), |copy| format!(" ({})", ByteSize(copy.bytes)));
        lines.push(format!(
            "  best: step {step}, {}{size}",
            summary.best_path.as_deref().unwrap_or("no longer on disk")
        ));
    }
    let others = summary.kept.iter().filter(|copy| !is_at_best_path(copy));
    let (held, mut listed): (Vec<_>, Vec<_>) = others.partition(|copy| copy.role == CopyRole::Held);
    listed.extend(held.iter().filter(|_| held.len() <= LISTED_HELD));
    for copy in listed {
        let role = match copy.role {
            CopyRole::Best => "kept",
            CopyRole::FormerBest => "former best",
            CopyRole::Held => "held",
        };
        lines.push(format!("  {role}: step {}, {} ({})", copy.step, copy.path, ByteSize(copy.bytes)));
    }
    if held.len() > LISTED_HELD {
        let bytes = ByteSize(held.iter().map(|copy| copy.bytes).sum());
        lines.push(format!("  held: {} checkpoints, until their work is done ({bytes})", held.len()));
    }
    lines.extend(summary.underway.iter().map(|work| format!("  now: {}", describe_work(work, now()))));
    let from = if in_full { 0 } else { run.checkpoints.len().saturating_sub(BRIEF_ROWS) };
    let shown: Vec<_> = run
        .checkpoints
        .iter()
        .enumerate()
        .filter(|(index, one)| *index >= from || Some(one.step) == summary.best_step)
        .map(|(_, one)| one)
        .collect();
    let mut text: String = lines.iter().map(|line| printable(line) + "\n").collect();
    if !shown.is_empty() {
        text += &format!("\n{}", losses(run, &shown));
    }
    let tasks = run.latest_tasks();
    if !tasks.is_empty() {
        text +=
            &format!("\n{}", table::tasks(tasks.into_iter().map(|(name, step, figures)| (name, Some(step), figures))));
    }
    let errors =
        shown.iter().filter_map(|checkpoint| Some(format!("Step {}: {}", checkpoint.step, checkpoint.error.as_ref()?)));
    let remarks: String = errors
        .chain(summary.error.clone())
        .chain(summary.notes.iter().cloned())
        .map(|remark| format!("  {}\n", printable(&remark)))
        .collect();
    if remarks.is_empty() { text } else { text + "\n" + &remarks }
}

fn describe_work(work: &Underway, now: f64) -> String {
    let mut text = format!("step {}, {}", work.step, work.doing);
    if let Some(progress) = work.progress {
        text += &format!(", {:.0}% of the way to its next result", 100.0 * progress);
    }
    if let Some(due) = work.due_at.filter(|&due| due > now) {
        text += &format!(", due in {}", table::duration(due - now));
    }
    work.slow.iter().fold(text, |text, why| format!("{text}; {}", why.describe()))
}

type Column<'a> = (String, Box<dyn Fn(&Checkpoint) -> Option<String> + 'a>);

fn losses(run: &Run, shown: &[&Checkpoint]) -> String {
    let mut columns: Vec<Column> = vec![("step".into(), Box::new(|one| Some(one.step.to_string())))];
    for name in run.sets.iter().map(|set| &set.name) {
        for (index, heading) in table::PREFERENCE_HEADINGS.iter().enumerate() {
            let cell =
                move |one: &Checkpoint| Some(table::preference(one.splits.get(name)?.preference?)[index].clone());
            columns.push((if index == 0 { format!("{name} {heading}") } else { heading.to_string() }, Box::new(cell)));
        }
        columns.push((format!("{name} loss"), Box::new(|one| one.splits.get(name).map(table::loss))));
        if name != TRAIN {
            columns.push((format!("{name} bpb"), Box::new(|one| one.splits.get(name).map(table::bpb))));
        }
        let share = |one: &Checkpoint| one.splits.get(name).map(|figures| figures.share);
        if shown.iter().any(|one| share(one).is_some_and(|share| share < 1.0)) {
            columns.push(("share".into(), Box::new(move |one| share(one).map(percent_scored))));
        }
    }
    let number = |value: f64| format!("{value:.4}");
    if run.sets.iter().all(|set| set.name != TRAIN) {
        columns.push(("trainer's train".into(), Box::new(move |one| one.trainer?.train_loss.map(number))));
    }
    columns.push(("trainer's val".into(), Box::new(move |one| one.trainer?.val_loss.map(number))));
    columns.push(("trainer's bpb".into(), Box::new(move |one| one.trainer?.val_bpb.map(number))));
    let standing = |one: &Checkpoint| {
        let state = one
            .verdict
            .filter(|_| one.state == CheckpointState::Evaluated)
            .map_or(one.state.name(), |verdict| verdict.name());
        Some(format!("{state}{}", if Some(one.step) == run.summary.best_step { ", best" } else { "" }))
    };
    columns.push(("verdict".into(), Box::new(standing)));
    columns.retain(|(_, cell)| shown.iter().any(|one| cell(one).is_some()));
    let heading = columns.iter().map(|(name, _)| name.clone()).collect();
    let rows = shown.iter().map(|one| columns.iter().map(|(_, cell)| cell(one).unwrap_or_default()).collect());
    table::columns(&[heading].into_iter().chain(rows).collect::<Vec<_>>())
}
