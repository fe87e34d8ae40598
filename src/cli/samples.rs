//! `stepwatch samples`

use anyhow::Result;
use serde::Serialize;

use super::options::StateOption;
use super::table;
use super::terminal::{self, Output};
use crate::fault::{fault, refuse};
use crate::record::Continuation;
use crate::status::{self, Run, sheet};
use crate::store::PromptRow;

#[derive(clap::Args)]
pub struct Args {
    /// A run's name or folder [default: the only run]
    run: Option<String>,
    #[command(flatten)]
    state: StateOption,
    /// The steps to show [default: first, best and latest]
    #[arg(long, value_name = "A,B,…", value_delimiter = ',')]
    steps: Vec<u64>,
}

#[derive(Serialize)]
struct Document<'a> {
    run: &'a str,
    steps: Vec<u64>,
    prompts: Vec<Row>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    notes: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    prompt: PromptRow,
    samples: Vec<Cell>,
}

#[derive(Serialize)]
struct Cell {
    step: u64,
    #[serde(flatten)]
    continuation: Continuation,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let store = args.state.open()?;
    let run = Run::whole(&store.history(status::find_run(&store, args.run.as_deref())?.id)?, &store.state);
    let name = &run.summary.name;
    let chosen = |&step: &u64| {
        let nearest = run.checkpoints.iter().map(|checkpoint| checkpoint.step).min_by_key(|other| other.abs_diff(step));
        run.checkpoint(Some(step)).ok_or_else(|| {
            fault!(
                Other,
                "{name} has no step {step}{}",
                nearest.map_or(String::new(), |step| format!("; the nearest is {step}"))
            )
        })
    };
    let columns = if args.steps.is_empty() {
        sheet::default_columns(&run)
    } else {
        args.steps.iter().map(chosen).collect::<Result<_>>()?
    };
    if columns.is_empty() {
        refuse!(Other, "{name} has no generations", advice = "wait for a checkpoint, and leave --prompts on");
    }

    let prompts = store.prompts(run.summary.id)?;
    let mut rows: Vec<_> = prompts.iter().map(|prompt| Row { prompt: prompt.clone(), samples: Vec::new() }).collect();
    for checkpoint in &columns {
        for (row, written) in rows.iter_mut().zip(sheet::column(&store, &prompts, checkpoint.id)?) {
            row.samples.extend(written.map(|continuation| Cell { step: checkpoint.step, continuation }));
        }
    }
    rows.retain(|row| !row.prompt.retired || !row.samples.is_empty());
    let note = |checkpoint: &&status::Checkpoint| {
        Some(format!("At step {}, {}", checkpoint.step, sheet::copied_note(checkpoint.sheet?)?))
    };
    let document = Document {
        run: name,
        steps: columns.iter().map(|checkpoint| checkpoint.step).collect(),
        prompts: rows,
        notes: columns.iter().filter_map(note).collect(),
    };
    output.print(&document, || {
        let title =
            |&step: &u64| format!("step {step}{}", if run.summary.best_step == Some(step) { " (best)" } else { "" });
        let heading = ["prompt".to_owned()].into_iter().chain(document.steps.iter().map(title)).collect();
        let line = |row: &Row| {
            let cell = |step: &u64| {
                row.samples
                    .iter()
                    .find(|cell| cell.step == *step)
                    .map_or(String::new(), |cell| describe(&cell.continuation))
            };
            let prompt =
                format!("{}{}", row.prompt.prompt, if row.prompt.retired { "\n[no longer on the sheet]" } else { "" });
            [prompt].into_iter().chain(document.steps.iter().map(cell)).collect()
        };
        let lines: Vec<_> = [heading].into_iter().chain(document.prompts.iter().map(line)).collect();
        let notes: String = document.notes.iter().map(|note| format!("{note}\n")).collect();
        table::grid(&lines, terminal::width()) + &notes
    })
}

pub fn describe(continuation: &Continuation) -> String {
    if let Some(reason) = &continuation.skipped {
        return format!("[skipped: {reason}]");
    }
    let mark = continuation.passed.map_or("", |passed| if passed { "\n[pass]" } else { "\n[fail]" });
    format!("{}{mark}", continuation.text.trim_start_matches(' '))
}
