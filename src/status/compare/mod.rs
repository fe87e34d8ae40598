//! Whether one checkpoint, run or recipe is better than another.

pub mod loss;
pub mod preference;
pub mod tasks;

use anyhow::Result;
use serde::Serialize;

use super::{Checkpoint, Named, Run, run_at};
use crate::fault::{fault, refuse};
use crate::history::RunRecord;
use crate::store::Store;

/// What B is, against A.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Better,
    Worse,
    #[default]
    CannotTell,
    /// The difference is no larger than that between seeds of one recipe.
    NotShown,
}

impl Answer {
    /// For a figure of which less is better.
    fn of(difference: f64, margin: Option<f64>, seed_spread: Option<f64>) -> Self {
        match margin {
            _ if seed_spread.is_some_and(|spread| difference.abs() <= spread) => Self::NotShown,
            Some(margin) if difference < -margin => Self::Better,
            Some(margin) if difference > margin => Self::Worse,
            _ => Self::CannotTell,
        }
    }
}

#[derive(Serialize)]
pub struct Comparison {
    /// Absent if only tasks are compared.
    #[serde(flatten)]
    pub loss: Option<loss::Comparison>,
    /// Why there is no `loss`, where one was wanted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub loss_error: Option<String>,
    #[serde(skip_serializing_if = "Named::is_empty")]
    pub tasks: Named<tasks::Compared>,
}

/// On the named tasks alone; with none named, on `split` or the deciding set, and on every task that both sides have.
pub fn compare(
    store: &Store,
    runs: &[&Run],
    sides: [&str; 2],
    split: Option<&str>,
    named: &[String],
) -> Result<Comparison> {
    let tasks = tasks::compare(store, runs, sides, named)?;
    let has_sets =
        |wanted: &str| members(runs, wanted, |_| true).is_ok_and(|all| all.iter().any(|(run, _)| !run.sets.is_empty()));
    let any_compared = tasks.0.iter().any(|(_, task)| matches!(task, tasks::Compared::Found(_)));
    let loss = named.is_empty().then(|| loss::compare(store, runs, sides[0], sides[1], split));
    match (loss.transpose(), tasks.0.iter().find_map(|(_, task)| task.refusal())) {
        (Ok(None), Some(refusal)) => refuse!(Other, "{refusal}"),
        (Ok(loss), _) => Ok(Comparison { loss, loss_error: None, tasks }),
        (Err(error), _) if any_compared && split.is_none() => {
            let loss_error = sides.into_iter().any(has_sets).then(|| format!("{error:#}"));
            Ok(Comparison { loss: None, loss_error, tasks })
        }
        (Err(_), Some(refusal)) if !sides.into_iter().any(has_sets) => refuse!(Other, "{refusal}"),
        (Err(error), _) => Err(error),
    }
}

/// A side as typed on a command line, with each run's folder replaced by its name.
pub fn with_names(store: &Store, side: &str) -> Result<String> {
    let runs = store.runs()?;
    let rename = |part: &str| -> Result<Option<String>> {
        if let Some(run) = run_at(&runs, part)? {
            return Ok(Some(run.name.clone()));
        }
        let Some((folder, step)) = part.rsplit_once('@') else { return Ok(None) };
        Ok(run_at(&runs, folder)?.map(|run| format!("{}@{step}", run.name)))
    };
    if let Some(whole) = rename(side)? {
        return Ok(whole);
    }
    let parts = side.split(',').map(|part| Ok(rename(part)?.unwrap_or(part.to_owned())));
    Ok(parts.collect::<Result<Vec<_>>>()?.join(","))
}

/// The runs that two sides may stand for; all of them if that is none, so that a refusal can list them.
pub fn load_sides(store: &Store, sides: [&str; 2]) -> Result<Vec<Run>> {
    let all = store.runs()?;
    let is_in = |side: &str, run: &RunRecord| {
        side.contains(&run.name) || run.conditions.group.as_ref().is_some_and(|group| side.contains(group))
    };
    let are_known = sides.iter().all(|side| all.iter().any(|run| is_in(side, run)));
    let wanted = all.iter().filter(|run| !are_known || sides.iter().any(|side| is_in(side, run)));
    wanted.map(|run| Ok(Run::whole(&store.history(run.id)?, &store.state))).collect()
}

/// `wanted` is a run, a group or several runs joined by commas, then perhaps `@STEP` or `@best`.
/// Without those, it is the latest checkpoint that `counts`.
fn members<'a>(
    runs: &[&'a Run],
    wanted: &str,
    counts: impl Fn(&Checkpoint) -> bool + Copy,
) -> Result<Vec<(&'a Run, u64)>> {
    let named = |name: &str| {
        let tests: [&dyn Fn(&Run) -> bool; 2] =
            [&|run| run.summary.name == name, &|run| run.summary.group.as_deref() == Some(name)];
        tests
            .iter()
            .map(|test| runs.iter().copied().filter(|run| test(run)).collect::<Vec<_>>())
            .find(|found| !found.is_empty())
    };
    let (name, step) = wanted.rsplit_once('@').filter(|_| named(wanted).is_none()).unwrap_or((wanted, "latest"));
    let Some(found) = named(name) else {
        if wanted.contains(',') {
            return Ok(wanted.split(',').map(|part| members(runs, part, counts)).collect::<Result<Vec<_>>>()?.concat());
        }
        let names: Vec<_> = runs.iter().map(|run| run.summary.name.as_str()).collect();
        refuse!(Other, "there is no run or group named {name}", advice = "there are: {}", names.join(", "));
    };
    let at = |run: &'a Run| {
        let step = match step {
            "latest" => run.checkpoints.iter().rfind(|one| counts(one)).or(run.latest()).map(|one| one.step),
            "best" => run.summary.best_step,
            number => Some(
                number
                    .parse()
                    .map_err(|_| fault!(Usage, "{number} is not a step", advice = "write RUN, RUN@500 or RUN@best"))?,
            ),
        };
        Ok((run, step.ok_or_else(|| fault!(Other, "{} has no scored checkpoint yet", run.summary.name))?))
    };
    found.into_iter().map(at).collect()
}

/// A side with one checkpoint goes by its run and step.
fn name_of<'a>(wanted: &str, checkpoints: impl Iterator<Item = (&'a str, u64)>) -> String {
    if let [(run, step)] = checkpoints.collect::<Vec<_>>()[..] { format!("{run}@{step}") } else { wanted.to_owned() }
}

/// The widest difference between two seeds of one side.
fn spread(sides: [Vec<f64>; 2]) -> Option<f64> {
    let width =
        |side: &Vec<f64>| side.iter().copied().fold(f64::MIN, f64::max) - side.iter().copied().fold(f64::MAX, f64::min);
    sides.iter().filter(|side| side.len() > 1).map(width).reduce(f64::max)
}
