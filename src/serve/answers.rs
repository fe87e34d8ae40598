//! The JSON that the page asks for. A report holds the same answers, made in advance.

use anyhow::Result;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::record::Logged;
use crate::status::{Entry, Run, compare, sheet};
use crate::store::{PromptRow, Store};

/// The trainer's log is only drawn faintly, so more points than this would add nothing.
const MAX_LOGGED: usize = 1500;

pub fn runs<'a>(entries: impl Iterator<Item = &'a Entry>) -> Value {
    let summary = |entry: &Entry| {
        let mut summary = json!(entry.run.summary);
        (summary["revision"], summary["watched"]) = (entry.revision.into(), entry.activity.is_some().into());
        summary
    };
    entries.map(summary).collect()
}

#[derive(Serialize)]
pub struct Detail<'a> {
    #[serde(flatten)]
    run: &'a Run,
    revision: f64,
    prompts: Vec<PromptRow>,
    logged: Vec<Logged>,
}

pub fn run<'a>(store: &Store, entry: &'a Entry) -> Result<Detail<'a>> {
    let (id, log) = (entry.run.summary.id, store.trainer_log(entry.run.summary.id)?);
    let logged =
        log.chunks(log.len().div_ceil(MAX_LOGGED).max(1)).map(|rows| Logged::summary(rows[rows.len() - 1].step, rows));
    Ok(Detail { run: &entry.run, revision: entry.revision, prompts: store.prompts(id)?, logged: logged.collect() })
}

/// By the protocol of their prompt.
pub fn generations(store: &Store, prompts: &[PromptRow], checkpoint: i64) -> Result<Value> {
    let written =
        prompts.iter().zip(sheet::column(store, prompts, checkpoint)?).filter_map(|(prompt, continuation)| {
            let mut shown = json!(continuation?);
            shown.as_object_mut()?.remove("token_ids");
            Some((prompt.protocol.clone(), shown))
        });
    Ok(written.collect())
}

/// Every answer for these runs, each under its kind and parameters. Comparisons are those that the page opens on.
pub fn report(store: &Store, runs: Vec<Run>) -> Result<Value> {
    let entries: Vec<_> = runs.into_iter().map(|run| Entry { run, activity: None, revision: 0.0 }).collect();
    let mut answers = Map::from_iter([("runs".to_owned(), self::runs(entries.iter()))]);
    let (mut groups, mut bests) = (Vec::new(), Vec::new());
    for entry in &entries {
        let (name, detail) = (&entry.run.summary.name, run(store, entry)?);
        for checkpoint in &entry.run.checkpoints {
            answers.insert(
                format!("generations\n{name}\n{}", checkpoint.id),
                generations(store, &detail.prompts, checkpoint.id)?,
            );
        }
        answers.insert(format!("run\n{name}"), json!(detail));
        let scored = || {
            entry
                .run
                .checkpoints
                .iter()
                .filter(|checkpoint| !checkpoint.splits.0.is_empty())
                .map(|checkpoint| checkpoint.step)
        };
        let tested = || entry.run.checkpoints.iter().filter(|one| !one.tasks.is_empty()).map(|one| one.step);
        let steps = sheet::default_columns(&entry.run)
            .into_iter()
            .map(|checkpoint| checkpoint.step)
            .chain(scored().next())
            .chain(scored().next_back())
            .chain(tested().next().into_iter().chain(tested().next_back()));
        groups.push(
            steps
                .chain(entry.run.summary.best_step)
                .map(|step| format!("{name}@{step}"))
                .collect::<std::collections::BTreeSet<_>>(),
        );
        bests.extend(entry.run.summary.best_step.map(|step| format!("{name}@{step}")));
    }
    let known: Vec<_> = entries.iter().map(|entry| &entry.run).collect();
    for group in groups.into_iter().chain([bests.into_iter().collect()]) {
        for (a, b) in group.iter().flat_map(|a| group.iter().map(move |b| (a, b))).filter(|(a, b)| a != b) {
            let answer = compare::compare(store, &known, [a, b], None, &[])
                .map_or_else(|error| json!({"error": format!("{error:#}")}), |found| json!(found));
            answers.insert(format!("compare\n{a}\n{b}"), answer);
        }
    }
    Ok(json!({"written": crate::record::now(), "answers": answers}))
}
