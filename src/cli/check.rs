//! `stepwatch check`

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;

use super::options::EvalOptions;
use super::terminal::Output;
use crate::config::{RunConfig, WatchConfig};
use crate::control::Prepared;
use crate::daemon;
use crate::escape::printable;
use crate::fault::{Fault, refuse};
use crate::job::{Event, Purpose, Setup};
use crate::layout::{self, Checkpoint};
use crate::record::TRAIN;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that the trainer saves to, or a glob
    run_dir: Option<PathBuf>,
    /// A watch.yaml; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    options: EvalOptions,
}

#[derive(Default, Serialize)]
struct Findings {
    path: String,
    checkpoints: usize,
    /// The checkpoint that was looked into: the latest that is complete.
    #[serde(skip_serializing_if = "Option::is_none")]
    latest: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    step: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    format: Option<&'static str>,
    sets: Vec<Set>,
    #[serde(flatten)]
    setup: Option<Setup>,
    warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
struct Set {
    name: String,
    path: String,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let config = WatchConfig::load(args.config.as_deref(), &args.options.section(args.run_dir)?)?;
    let (mut runs, mut seen) = (Vec::new(), Vec::new());
    for entry in &config.runs {
        let prepared = daemon::prepare(entry, &config.state)?;
        for dir in daemon::folders_of(&entry.dir, &config.state) {
            if seen.contains(&dir) {
                continue;
            }
            let mut findings = Findings { path: dir.display().to_string(), ..Findings::default() };
            findings.error =
                examine(&dir, entry, &prepared, &mut findings).err().map(|error| Fault::of(&error).to_string());
            runs.push(findings);
            seen.push(dir);
        }
    }
    output.print(&serde_json::json!({"runs": runs}), || runs.iter().map(describe).collect::<Vec<_>>().join("\n"))?;
    match runs.iter().find_map(|run| run.error.as_ref()) {
        Some(error) => refuse!(Other, "{error}"),
        None => config.runs.iter().try_for_each(|entry| daemon::require_folder(&entry.dir)),
    }
}

fn examine(dir: &Path, entry: &RunConfig, prepared: &Prepared, findings: &mut Findings) -> Result<()> {
    let candidates = layout::candidates(dir);
    findings.checkpoints = candidates.len();
    let mut inspected = candidates
        .iter()
        .rev()
        .filter(|candidate| !candidate.is_final)
        .map(|candidate| Checkpoint::inspect(&candidate.path));
    let Some(newest) = inspected.next() else {
        findings.warnings.push(format!(
            "{}; `watch` would wait.",
            if dir.is_dir() { "There is no checkpoint yet" } else { "The folder does not exist yet" }
        ));
        return Ok(());
    };
    let checkpoint = newest.or_else(|error| inspected.find_map(Result::ok).ok_or(error))?;
    (findings.latest, findings.step, findings.format) =
        (Some(checkpoint.path.display().to_string()), checkpoint.step, Some(checkpoint.format.describe()));
    let job = super::eval::job(&checkpoint, &entry.settings, &prepared.tasks, Purpose::Check)?;
    let splits: Vec<_> = job.losses().map(|(split, _)| split.clone()).collect();
    findings.sets =
        splits.iter().map(|split| Set { name: split.name.clone(), path: split.path.display().to_string() }).collect();

    let logs =
        |figure: fn(&crate::record::Logged) -> Option<f64>| checkpoint.logged.iter().any(|row| figure(row).is_some());
    let warnings = &mut findings.warnings;
    if splits.iter().all(|split| split.name == TRAIN) {
        let logged = logs(|row| row.val_loss.or(row.val_bpb));
        warnings.push(format!(
            "With no --val, {}.",
            if logged {
                "the verdict rests on the trainer's logged losses"
            } else {
                "and none logged by the trainer, there is no verdict"
            }
        ));
    } else if splits.iter().all(|split| split.name != TRAIN) {
        let logged = logs(|row| row.train_loss);
        warnings.push(format!(
            "With no --train, {}.",
            if logged {
                "the trainer's logged training loss stands in"
            } else {
                "overfitting cannot be told from other rises"
            }
        ));
    }
    warnings.extend(checkpoint.facts.hides_overfitting.iter().map(|why| format!("Overfitting will not show: {why}.")));
    super::eval::follow(job, |event| {
        match event {
            Event::Frozen { sample_key, sample } => {
                let name = splits.iter().find(|split| split.sample_key == sample_key).map_or("", |split| &split.name);
                warnings.extend(crate::status::overlap_note(
                    name,
                    sample.in_training.map(|count| count as u64),
                    sample.documents.len() as u64,
                ));
            }
            Event::Ready(setup) => findings.setup = Some(*setup),
            _ => {}
        }
        Ok(())
    })
}

fn describe(findings: &Findings) -> String {
    let mut facts = vec![("checkpoints".to_owned(), findings.checkpoints.to_string())];
    let mut add = |name: &str, value: String| facts.push((name.to_owned(), value));
    if let Some((latest, format)) = findings.latest.as_ref().zip(findings.format) {
        add(
            "latest",
            format!("{latest} ({format}{})", findings.step.map_or(String::new(), |step| format!(", step {step}"))),
        );
    }
    if let Some(setup) = &findings.setup {
        add("model", setup.model.clone());
        add("tokenizer", setup.tokenizer.clone());
        for (set, (_, tokens)) in findings.sets.iter().zip(&setup.tokens) {
            add(&set.name, format!("{tokens} tokens of {}, in windows of {}", set.path, setup.context));
        }
        add("prompts", setup.prompts.to_string());
        for (task, items, shots) in &setup.tasks {
            add("task", format!("{task}: {items} items with {shots} shots, in the time that is left over"));
        }
        add("device", format!("{}, since {}", setup.device_name(), setup.device_reason));
        if let Some((seconds, bytes)) = setup.estimated_seconds.zip(setup.memory_bytes) {
            let streamed = if setup.streamed { ", reading a layer at a time" } else { "" };
            add(
                "each one",
                format!(
                    "about {seconds:.1} s on {} threads, in {}{streamed}",
                    setup.threads,
                    bytesize::ByteSize(bytes)
                ),
            );
        }
    }
    let remarks =
        findings.warnings.iter().chain(findings.setup.iter().flat_map(|setup| &setup.notes)).chain(&findings.error);
    let lines = facts
        .iter()
        .map(|(name, value)| format!("  {name:<12} {value}"))
        .chain(remarks.map(|remark| format!("  {remark}")));
    [findings.path.clone()].into_iter().chain(lines).map(|line| printable(&line) + "\n").collect()
}
