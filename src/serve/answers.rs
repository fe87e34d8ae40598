//! The JSON that the page asks for. A report holds the same answers, made in advance.

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::history::History;
use crate::record::{CheckpointId, Logged};
use crate::status::{Run, Summary, compare, sheet};
use crate::store::{PromptRow, Store};

/// The trainer's log is only drawn faintly, so more points than this would add nothing.
const MAX_LOGGED: usize = 1500;

/// Each with a number that changes whenever the run does.
pub fn runs(summaries: impl Iterator<Item = (Summary, f64)>) -> Value {
    let with_revision = |(summary, revision): (Summary, f64)| {
        let mut summary = json!(summary);
        summary["revision"] = revision.into();
        summary
    };
    summaries.map(with_revision).collect()
}

#[derive(Serialize)]
pub struct Detail<'a> {
    #[serde(flatten)]
    run: &'a Run,
    revision: f64,
    prompts: Vec<PromptRow>,
    logged: Vec<Logged>,
}

pub fn run<'a>(store: &Store, history: &History, run: &'a Run, revision: f64) -> Result<Detail<'a>> {
    let log: Vec<_> = history.log().values().copied().collect();
    let logged =
        log.chunks(log.len().div_ceil(MAX_LOGGED).max(1)).map(|rows| Logged::summary(rows[rows.len() - 1].step, rows));
    Ok(Detail { run, revision, prompts: store.prompts(run.summary.id)?, logged: logged.collect() })
}

/// By the protocol of their prompt.
pub fn generations(store: &Store, prompts: &[PromptRow], checkpoint: CheckpointId) -> Result<Value> {
    let written =
        prompts.iter().zip(sheet::column(store, prompts, checkpoint)?).filter_map(|(prompt, continuation)| {
            let mut shown = json!(continuation?);
            shown.as_object_mut()?.remove("token_ids");
            Some((prompt.protocol.clone(), shown))
        });
    Ok(written.collect())
}

/// Every answer for these runs, each under its kind and parameters. Comparisons are those that the page opens on.
pub fn report(store: &Store, runs: &[Run]) -> Result<Value> {
    let mut answers =
        Map::from_iter([("runs".to_owned(), self::runs(runs.iter().map(|run| (run.summary.clone(), 0.0))))]);
    let (mut groups, mut bests) = (Vec::new(), Vec::new());
    for run in runs {
        let (name, detail) = (&run.summary.name, self::run(store, &store.history(run.summary.id)?, run, 0.0)?);
        for checkpoint in &run.checkpoints {
            answers.insert(
                format!("generations\n{name}\n{}", checkpoint.id.0),
                generations(store, &detail.prompts, checkpoint.id)?,
            );
        }
        answers.insert(format!("run\n{name}"), json!(detail));
        let scored = || {
            run.checkpoints
                .iter()
                .filter(|checkpoint| !checkpoint.splits.0.is_empty())
                .map(|checkpoint| checkpoint.step)
        };
        let tested = || run.checkpoints.iter().filter(|one| !one.tasks.is_empty()).map(|one| one.step);
        let steps = sheet::default_columns(run)
            .into_iter()
            .map(|checkpoint| checkpoint.step)
            .chain(scored().next())
            .chain(scored().next_back())
            .chain(tested().next().into_iter().chain(tested().next_back()));
        groups.push(
            steps
                .chain(run.summary.best_step)
                .map(|step| format!("{name}@{step}"))
                .collect::<std::collections::BTreeSet<_>>(),
        );
        bests.extend(run.summary.best_step.map(|step| format!("{name}@{step}")));
    }
    let known: Vec<_> = runs.iter().collect();
    for group in groups.into_iter().chain([bests.into_iter().collect()]) {
        for (a, b) in group.iter().flat_map(|a| group.iter().map(move |b| (a, b))).filter(|(a, b)| a != b) {
            let answer = compare::compare(store, &known, [a, b], None, &[])
                .map_or_else(|error| json!({"error": format!("{error:#}")}), |found| json!(found));
            answers.insert(format!("compare\n{a}\n{b}"), answer);
        }
    }
    Ok(json!({"written": crate::record::now(), "answers": answers}))
}
