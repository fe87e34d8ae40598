//! `stepwatch forget`

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Result;
use bytesize::ByteSize;
use serde::Serialize;

use super::options::StateOption;
use super::terminal::{self, Output};
use crate::daemon;
use crate::escape::printable;
use crate::fault::refuse;
use crate::record::RunId;
use crate::status::{Kept, Run};
use crate::store::Store;

/// How long a running daemon is given to do it.
const DAEMON_PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Args {
    /// Names or folders of runs. The trainer's own files are never touched
    #[arg(value_name = "RUN", required = true)]
    runs: Vec<String>,
    #[command(flatten)]
    state: StateOption,
    /// Only say what would go
    #[arg(long)]
    dry_run: bool,
    /// Do not ask first, as is done on a terminal
    #[arg(long, short)]
    yes: bool,
}

#[derive(Serialize)]
struct Loss<'a> {
    name: &'a str,
    path: &'a str,
    checkpoints: usize,
    kept: &'a [Kept],
    watched: bool,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let store = args.state.open()?;
    let mut runs = Run::load_all(&store, &args.runs)?;
    runs.sort_by_key(|run| run.summary.id);
    runs.dedup_by_key(|run| run.summary.id);
    let losses: Vec<_> = runs.iter().map(Loss::of).collect();
    let lines: Vec<_> = losses.iter().flat_map(Loss::describe).map(|line| printable(&line)).collect();
    let document = serde_json::json!({"runs": losses, "forgotten": !args.dry_run});
    if args.dry_run {
        return output.print(&document, || lines.join("\n"));
    }

    if output.json {
        lines.iter().for_each(|line| terminal::say(line));
    } else {
        output.print(&(), || lines.join("\n"))?;
    }
    if !args.yes && std::io::stdin().is_terminal() && !is_confirmed()? {
        refuse!(Other, "nothing was forgotten");
    }
    let state = store.state.clone();
    drop(store);
    for run in &runs {
        daemon::remove_events(&daemon::events_folder(&state, &run.summary.name));
    }
    carry_out(&state, &runs)?;
    output.print(&document, || "Forgotten.".into())
}

impl<'a> Loss<'a> {
    fn of(run: &'a Run) -> Self {
        let summary = &run.summary;
        Self {
            name: &summary.name,
            path: &summary.path,
            checkpoints: run.checkpoints.len(),
            kept: &summary.kept,
            watched: summary.watched,
        }
    }

    fn describe(&self) -> Vec<String> {
        let mut lines = vec![
            format!("Forgetting {}, the run in {}, deletes", self.name, self.path),
            format!("  the results of {} checkpoints", self.checkpoints),
        ];
        for copy in self.kept {
            lines.push(format!("  the copy of step {} in {} ({})", copy.step, copy.path, ByteSize(copy.bytes)));
        }
        if self.watched {
            lines.push("  Its folder is being watched, so whatever is there will be scored afresh.".into());
        }
        lines
    }
}

fn is_confirmed() -> Result<bool> {
    terminal::say("This cannot be undone. Go on? [y/N]");
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()))
}

/// Whoever owns the store does it: a running daemon, else this process.
fn carry_out(state: &std::path::Path, runs: &[Run]) -> Result<()> {
    let ids: Vec<RunId> = runs.iter().map(|run| run.summary.id).collect();
    let deadline = Instant::now() + DAEMON_PATIENCE;
    if Store::is_owned(state) {
        Store::ask_to_forget(state, &ids)?;
    } else {
        daemon::forget(state, &ids)?;
    }
    for run in runs {
        let name = &run.summary.name;
        while let Some(record) = Store::read(state)?.map(|store| store.run(run.summary.id)).transpose()?.flatten() {
            if record.watched_since != run.summary.watched_since {
                break;
            } else if !record.forgetting {
                refuse!(Other, "{name} was not forgotten. {}", record.conditions.keeping.notes.join(" "));
            } else if Instant::now() >= deadline || !Store::is_owned(state) {
                refuse!(Other, "{name} has not been forgotten yet", advice = "the daemon will finish that when it can");
            }
            std::thread::sleep(Duration::from_millis(100));
        }
    }
    Ok(())
}
