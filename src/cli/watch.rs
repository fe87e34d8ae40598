//! `stepwatch watch`

use std::path::PathBuf;

use anyhow::Result;

use super::options::{EvalOptions, StateOption};
use super::terminal::{Output, show_progress};
use crate::config::WatchConfig;
use crate::daemon;
use crate::fault::refuse;
use crate::record::AnyPath;
use crate::status::Run;
use crate::store::Store;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that the trainer saves to, or a glob. It need not exist yet
    run_dir: Option<PathBuf>,
    /// A watch.yaml; flags override it, and SIGHUP reads it again
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    state: StateOption,
    /// The address of the page and the metrics [default: 127.0.0.1:8417]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// The share of a machine with no idle core that first verdicts may take; 0 for none [default: 0.05]
    #[arg(long, value_name = "SHARE")]
    cpu_share: Option<f64>,
    /// Evaluate what is complete now, print the status and exit
    #[arg(long)]
    once: bool,
    #[command(flatten)]
    options: EvalOptions,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let mut flags = args.options.section(args.run_dir)?;
    (flags.listen, flags.state) = (args.listen, args.state.state.map(AnyPath));
    flags.cpu_share = args.cpu_share;
    let load = move || WatchConfig::load(args.config.as_deref(), &flags);
    let ending = match args.once {
        true => daemon::once(load()?, Box::new(show_progress))?,
        false => daemon::watch(load, Box::new(show_progress))?,
    };
    if !args.once && !output.json {
        return Ok(());
    }
    let runs = match ending.state.as_deref().map(Store::read).transpose()?.flatten() {
        Some(store) => Run::load_each(&store, &ending.runs, true)?,
        None => Vec::new(),
    };
    super::status::print(&runs, output)?;
    if let Some((name, stuck)) =
        runs.iter().find_map(|run| Some((&run.summary.name, run.summary.stuck.as_ref()?))).filter(|_| args.once)
    {
        refuse!(Other, "{name} was left unfinished: {stuck}");
    }
    if let Some(failure) = ending.failure {
        return Err(failure);
    }
    if let Some((name, error)) =
        runs.iter().find_map(|run| Some((&run.summary.name, run.summary.error.as_ref()?))).filter(|_| args.once)
    {
        refuse!(Other, "{name} failed: {error}");
    }
    let mut errors = runs.iter().flat_map(|run| &run.checkpoints).filter_map(|checkpoint| checkpoint.error.as_ref());
    match errors.next().filter(|_| args.once).map(|first| (first, errors.count())) {
        Some((first, 0)) => refuse!(Other, "a checkpoint failed: {first}"),
        Some((first, more)) => refuse!(Other, "{} checkpoints failed", more + 1, advice = "the first: {first}"),
        None => Ok(()),
    }
}
