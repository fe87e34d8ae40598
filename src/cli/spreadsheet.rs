//! Runs as CSV: one row a checkpoint, and a group of columns for each set and task.

use anyhow::Result;

use crate::escape::cell;
use crate::record::{Figures, Preference};
use crate::status::{Checkpoint, Run};

type Field<T> = (&'static str, fn(&T) -> Option<f64>);

const FIGURES: [Field<Figures>; 8] = [
    ("loss", |figures| Some(figures.loss)),
    ("loss_margin", |figures| figures.loss_margin),
    ("perplexity", |figures| Some(figures.perplexity)),
    ("bpb", |figures| Some(figures.bpb)),
    ("bpb_margin", |figures| figures.bpb_margin),
    ("bpc", |figures| Some(figures.bpc)),
    ("tokens", |figures| Some(figures.tokens as f64)),
    ("bytes", |figures| Some(figures.bytes as f64)),
];

const OTHERS: [Field<Checkpoint>; 6] = [
    ("trainer_train_loss", |one| one.trainer?.train_loss),
    ("trainer_val_loss", |one| one.trainer?.val_loss),
    ("repetition", |one| one.sheet?.repetition),
    ("copied", |one| one.sheet?.copied),
    ("pass_rate", |one| one.sheet?.pass_rate),
    ("copied_searched", |one| one.sheet?.searched()),
];

const TASK_PARTS: [&str; 4] = ["", "_margin", "_n", "_shots"];

/// An unknown number is an empty cell, and one that is not finite is `NaN` or `inf`.
pub fn csv(runs: &[Run]) -> Result<String> {
    let mut sets: Vec<&str> = Vec::new();
    for set in runs.iter().flat_map(|run| &run.sets) {
        sets.extend((!sets.contains(&set.name.as_str())).then_some(set.name.as_str()));
    }
    let has_pairs = |set: &&str| {
        let mut all = runs.iter().flat_map(|run| &run.checkpoints);
        all.any(|one| one.splits.get(set).is_some_and(|figures| figures.preference.is_some()))
    };
    let paired: Vec<_> = sets.iter().copied().filter(has_pairs).collect();
    let mut measures = Vec::new();
    for (task, _, figures) in runs.iter().flat_map(Run::latest_tasks) {
        for named in figures.measures.iter().map(|measure| (task, measure.name.as_str())) {
            measures.extend((!measures.contains(&named)).then_some(named));
        }
    }
    let task_names =
        measures.iter().flat_map(|(task, name)| TASK_PARTS.map(|part| cell(&format!("{task}_{name}{part}"))));
    let mut writer = csv::Writer::from_writer(Vec::new());
    let figure_names = sets.iter().flat_map(|set| FIGURES.map(|(name, _)| cell(&format!("{set}_{name}"))));
    writer.write_record(
        ["run", "step", "state", "verdict"]
            .map(String::from)
            .into_iter()
            .chain(figure_names)
            .chain(OTHERS.map(|(name, _)| name.into()))
            .chain(task_names)
            .chain(sets.iter().map(|set| cell(&format!("{set}_share"))))
            .chain(paired.iter().flat_map(|set| Preference::NAMES.map(|name| cell(&format!("{set}_{name}"))))),
    )?;
    for (run, one) in runs.iter().flat_map(|run| run.checkpoints.iter().map(move |one| (run, one))) {
        let labels = [
            cell(&run.summary.name),
            one.step.to_string(),
            one.state.name().into(),
            one.verdict.map_or("", |verdict| verdict.name()).into(),
        ];
        let figures = sets.iter().flat_map(|set| FIGURES.map(|(_, field)| one.splits.get(set).and_then(field)));
        let scores = measures.iter().flat_map(|&(task, name)| {
            let found = one
                .tasks
                .get(task)
                .and_then(|figures| Some((figures, figures.measures.iter().find(|one| one.name == name)?)));
            found.map_or([None; 4], |(figures, measure)| {
                [Some(measure.value), measure.margin, Some(figures.n as f64), figures.shots.map(|shots| shots as f64)]
            })
        });
        let preferences = paired.iter().flat_map(|set| {
            let preference = one.splits.get(set).and_then(|figures| figures.preference);
            preference.map_or([None; 3], |preference| preference.named().map(|(_, value)| Some(value)))
        });
        let numbers = figures
            .chain(OTHERS.map(|(_, field)| field(one)))
            .chain(scores)
            .chain(sets.iter().map(|set| one.splits.get(set).map(|figures| figures.share)))
            .chain(preferences)
            .map(|value| value.map_or(String::new(), |value| value.to_string()));
        writer.write_record(labels.into_iter().chain(numbers))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}
