//! Finding the runs that a command names, and reading them.

use anyhow::{Context, Result};
use rayon::prelude::*;

use super::{Run, kept};
use crate::fault::{fault, refuse};
use crate::history::RunRecord;
use crate::record::{RunId, now};
use crate::store::Store;
use crate::{files, layout};

impl Run {
    /// The runs with these names or folders; with none given, all.
    pub fn load_all(store: &Store, wanted: &[String]) -> Result<Vec<Self>> {
        let named = wanted.iter().map(|name| find_run(store, Some(name)));
        let records = if wanted.is_empty() { store.runs()? } else { named.collect::<Result<_>>()? };
        Self::load_each(store, &records.iter().map(|run| run.id).collect::<Vec<_>>(), Store::is_owned(&store.state))
    }

    /// Each is read in a transaction of its own. Without a daemon, no run is watched, whatever the last one recorded.
    pub fn load_each(store: &Store, runs: &[RunId], has_daemon: bool) -> Result<Vec<Self>> {
        let load = |store: &Store, id: RunId| {
            let mut history = store.history(id)?;
            history.run.watched &= has_daemon;
            kept::drop_what_is_gone(&mut history, &store.state);
            let mut run = Self::whole(&history, &store.state);
            run.summary = run.summary.as_of(now());
            Ok(run)
        };
        if store.is_copy() || runs.len() < 2 {
            return runs.iter().map(|&id| load(store, id)).collect();
        }
        let state = &store.state;
        let load_part = |part: &[RunId]| {
            let store = Store::read(state)?.context("the database is gone")?;
            part.iter().map(|&id| load(&store, id)).collect::<Result<Vec<_>>>()
        };
        let parts = runs.par_chunks(runs.len().div_ceil(rayon::current_num_threads())).map(load_part);
        Ok(parts.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    }
}

/// The run in this folder, else the one with this name; with neither given, the only one that has its folder.
pub fn find_run(store: &Store, wanted: Option<&str>) -> Result<RunRecord> {
    let runs = store.runs()?;
    let names = runs.iter().map(|run| run.name.as_str()).collect::<Vec<_>>().join(", ");
    let Some(wanted) = wanted else {
        let in_use: Vec<_> = runs.iter().filter(|run| !run.displaced || runs.len() == 1).collect();
        return match in_use[..] {
            [only] => Ok(only.clone()),
            _ => refuse!(Usage, "say which run", advice = "{} has: {names}", store.path.display()),
        };
    };
    let found = run_at(&runs, wanted)?.or_else(|| runs.iter().find(|run| run.name == wanted));
    found.cloned().ok_or_else(|| {
        fault!(Other, "there is no run named {wanted}", advice = "{} has: {names}", store.path.display())
    })
}

/// The run in the folder that `typed` leads to from here. It is refused if that is some other run's folder, and a
/// recorded one has `typed` as its name, since that one is surely not what was meant.
pub fn run_at<'a>(runs: &'a [RunRecord], typed: &str) -> Result<Option<&'a RunRecord>> {
    let path = std::path::absolute(typed).unwrap_or_default();
    let Some((folder, exists)) = files::unless_stuck(move || (files::canonical(&path), path.is_dir())) else {
        return Ok(None);
    };
    let namesake = runs.iter().find(|run| run.name == typed);
    if let Some(run) = runs.iter().find(|run| run.folder.0 == folder && !run.displaced) {
        return Ok((exists || namesake.is_none() || run.watched).then_some(run));
    }
    if let Some(namesake) = namesake.filter(|_| exists) {
        let (here, there) = (folder.clone(), namesake.folder.clone());
        if files::unless_stuck(move || there.is_dir() && !layout::candidates(&here).is_empty()) == Some(true) {
            refuse!(
                Other,
                "{} has not been watched, and the run named {typed} is the one in {}",
                folder.display(),
                namesake.folder.display(),
                advice = "give that path if it is the one you mean"
            );
        }
    }
    Ok(None)
}
