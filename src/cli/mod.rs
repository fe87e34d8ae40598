//! The command line: arguments in, tables or JSON out.

mod check;
mod compare;
mod eval;
mod forget;
mod init;
mod options;
mod report;
mod samples;
mod score;
mod spreadsheet;
mod status;
mod table;
mod terminal;
mod verdict;
mod watch;

use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::daemon::process::WORKER_COMMAND;
use crate::escape::printable;
use crate::fault::{Cause, Fault};
use terminal::Output;

/// Watches a language-model training run, scores every checkpoint and says when it overfits.
#[derive(Parser)]
#[command(name = "stepwatch", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON document on stdout; logs go to stderr
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Score each checkpoint of a run as it is saved, and serve the page and the metrics
    Watch(watch::Args),
    /// Score one checkpoint now, and store nothing
    Eval(eval::Args),
    /// Score each document of a file: to find leaks, new data and anomalies
    Score(score::Args),
    /// Say what is found in a run, what would be done with it and what that would cost
    Check(check::Args),
    /// Show each run's verdict and losses
    Status(status::Args),
    /// Show a run's generations: prompts down, steps across
    Samples(samples::Args),
    /// Say whether one checkpoint, run or recipe is better than another
    Compare(compare::Args),
    /// Judge a run from its trainer's own log, with no model
    Verdict(verdict::Args),
    /// Write the page as one file, to mail or archive
    Report(report::Args),
    /// Drop a run's results and its kept copies
    Forget(forget::Args),
    /// Write a commented watch.yaml for a run
    Init(init::Args),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    #[command(name = WORKER_COMMAND, hide = true)]
    Worker,
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let Err(error) = run(cli.command, &Output { json: cli.json }) else { return ExitCode::SUCCESS };
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    let fault = Fault::of(&error);
    terminal::say(&format!("error: {}", printable(&fault.to_string())));
    ExitCode::from(if fault.cause == Cause::Usage { 2 } else { 1 })
}

fn run(command: Command, output: &Output) -> Result<()> {
    if !matches!(command, Command::Worker) {
        terminal::start_logging();
    }
    match command {
        Command::Watch(args) => watch::run(args, output),
        Command::Eval(args) => eval::run(args, output),
        Command::Score(args) => score::run(args, output),
        Command::Check(args) => check::run(args, output),
        Command::Status(args) => status::run(args, output),
        Command::Samples(args) => samples::run(args, output),
        Command::Compare(args) => compare::run(args, output),
        Command::Verdict(args) => verdict::run(args, output),
        Command::Report(args) => report::run(args, output),
        Command::Forget(args) => forget::run(args, output),
        Command::Init(args) => init::run(args, output),
        Command::Completions { shell } => {
            // The generators list hidden commands too.
            let all = Cli::command();
            let public = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
            let mut public = clap::Command::new("stepwatch").args(all.get_arguments()).subcommands(public);
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut public, "stepwatch", &mut script);
            let script = String::from_utf8(script)?;
            output.print(&serde_json::json!({"script": script}), || script.clone())
        }
        Command::Worker => crate::eval::worker::main(),
    }
}
