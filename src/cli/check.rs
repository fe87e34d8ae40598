//! `stepwatch check`

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;

use super::options::EvalOptions;
use super::table::duration;
use super::terminal::Output;
use crate::config::{Section, SetRecipes, Settings, TaskSettings, WATCHED_ITEMS, WatchConfig, cpu_share};
use crate::escape::printable;
use crate::fault::{Fault, fault, refuse};
use crate::job::{Estimate, Event, Job, ModelPart, Purpose, Setup, Staging, TaskOrder, Work};
use crate::layout::{self, Checkpoint};
use crate::record::{AnyPath, Document, Facts, Sample, Stage, Stamp, TRAIN};
use crate::text::sample::PIECE_BYTES;
use crate::text::task;
use crate::{daemon, hub};

/// Stands for text that has not been named. Tokenizers make a token of about 4.5 bytes of it, as of most English.
const FILLER: &str = "The trainer saves a checkpoint every few minutes, and each is scored on the same held-out text. ";

#[derive(clap::Args)]
pub struct Args {
    /// The folder that the trainer saves to, or a glob. Before training, --base or --model-config is enough
    run_dir: Option<PathBuf>,
    /// A watch.yaml; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// As for watch [default: 0.05]
    #[arg(long, value_name = "SHARE")]
    cpu_share: Option<f64>,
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
    /// If the trainer leaves no core idle.
    #[serde(skip_serializing_if = "Option::is_none")]
    starved_first_verdict_seconds: Option<f64>,
    warnings: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
struct Set {
    name: String,
    path: String,
}

/// What a run is checked with.
struct Wanted<'a> {
    settings: &'a Settings,
    tasks: &'a [TaskOrder],
    cpu_share: f64,
}

pub fn run(args: Args, output: &Output) -> Result<()> {
    let section = Section { cpu_share: args.cpu_share, ..args.options.section(args.run_dir)? };
    let model = section.base.as_ref().or(section.model_config.as_ref());
    let (mut runs, mut expected_folders) = (Vec::new(), Vec::new());
    if let Some(model) = model.filter(|_| section.dir.is_none() && args.config.is_none()) {
        let settings = Settings::new(&section)?;
        let tasks = task::orders(&TaskSettings::new(&section, Some(WATCHED_ITEMS))?, &settings)?;
        runs.push(findings(
            model,
            None,
            &Wanted { settings: &settings, tasks: &tasks, cpu_share: cpu_share(&section)? },
        ));
    } else {
        let config = WatchConfig::load(args.config.as_deref(), &section)?;
        for entry in &config.runs {
            let prepared = match daemon::prepare(entry, &config.state) {
                Err(error) if config.runs.len() > 1 => {
                    let (path, error) = (entry.dir.display().to_string(), Some(Fault::of(&error).to_string()));
                    runs.push(Findings { path, error, ..Findings::default() });
                    continue;
                }
                prepared => prepared?,
            };
            let wanted = Wanted { settings: &entry.settings, tasks: &prepared.tasks, cpu_share: entry.cpu_share };
            let mut folders = daemon::folders_of(&entry.dir, &config.state);
            if entry.settings.base.is_none() && entry.settings.model_config.is_none() {
                expected_folders.push(entry.dir.to_path_buf());
            } else if folders.is_empty() {
                folders.push(entry.dir.to_path_buf());
            }
            for dir in folders {
                if runs.iter().all(|run| run.path != dir.display().to_string()) {
                    runs.push(findings(&dir, Some(&dir), &wanted));
                }
            }
        }
    }
    output.print(&serde_json::json!({"runs": runs}), || runs.iter().map(describe).collect::<Vec<_>>().join("\n"))?;
    match runs.iter().find_map(|run| run.error.as_ref()) {
        Some(error) => refuse!(Other, "{error}"),
        None => expected_folders.iter().try_for_each(|dir| daemon::require_folder(dir)),
    }
}

fn findings(title: &Path, dir: Option<&Path>, wanted: &Wanted) -> Findings {
    let mut findings = Findings { path: title.display().to_string(), ..Findings::default() };
    findings.error = examine(dir, wanted, &mut findings).err().map(|error| Fault::of(&error).to_string());
    findings
}

fn examine(dir: Option<&Path>, wanted: &Wanted, findings: &mut Findings) -> Result<()> {
    let mut candidates = dir.map_or(Vec::new(), layout::candidates);
    candidates.retain(|candidate| !candidate.is_empty);
    findings.checkpoints = candidates.len();
    let mut inspected = candidates
        .iter()
        .rev()
        .filter(|candidate| !candidate.is_final)
        .map(|candidate| Checkpoint::inspect(&candidate.path));
    if let Some(newest) = inspected.next() {
        let checkpoint = newest.or_else(|error| inspected.find_map(Result::ok).ok_or(error))?;
        (findings.latest, findings.step, findings.format) =
            (Some(checkpoint.path.display().to_string()), checkpoint.step, Some(checkpoint.format.describe()));
        let job = super::eval::job(&checkpoint, wanted.settings, wanted.tasks, Purpose::Check)?;
        findings.warnings = about_the_verdict(&checkpoint, &job);
        return forecast(job, wanted, findings);
    }
    if let Some(dir) = dir {
        let lack = if dir.is_dir() { "There is no checkpoint yet" } else { "The folder does not exist yet" };
        findings.warnings.push(format!("{lack}; `watch` would wait."));
    }
    let Some(model) = planned_model(wanted.settings)? else {
        findings.warnings.push("For the time that it will take, give --base or --model-config.".into());
        return Ok(());
    };
    let mut job = super::eval::job(&model, wanted.settings, wanted.tasks, Purpose::Check)?;
    job.model.part = ModelPart::Planned;
    if job.losses().next().is_none() {
        findings.warnings.push("With no --val, the times are for samples of plain text.".into());
        job.work.extend(imagined_losses(wanted.settings));
    }
    forecast(job, wanted, findings)
}

fn planned_model(settings: &Settings) -> Result<Option<Checkpoint>> {
    let Some(name) = settings.base.as_ref().or(settings.model_config.as_ref()) else { return Ok(None) };
    let path = Some(name.to_path_buf()).filter(|path| path.exists()).or_else(|| hub::cached(name, None));
    let path = path.ok_or_else(|| {
        fault!(
            Unreadable,
            "{} is neither on disk nor in the hub cache",
            name.display(),
            advice = "give the model's folder, or its config.json as --model-config"
        )
    })?;
    Checkpoint::planned(&path).map(Some)
}

fn imagined_losses(settings: &Settings) -> Vec<Work> {
    let text = Some(AnyPath("imagined text".into()));
    let facts = Facts { own_val: text.clone(), own_train: text, ..Facts::default() };
    let mut losses = Vec::new();
    for split in SetRecipes::new(settings).splits(&facts) {
        let piece = PIECE_BYTES.min(split.size.at_most() as usize);
        let document = |number| Document::Text(format!("{number} {}", FILLER.repeat(piece / FILLER.len())));
        let documents = (0..split.size.at_most() as usize / piece).map(document).collect();
        let sample = Sample { documents, source_stamp: Stamp::default(), in_training: None };
        losses.push(Work::Loss { split, sample: Some(sample), begun: None });
    }
    losses
}

fn about_the_verdict(checkpoint: &Checkpoint, job: &Job) -> Vec<String> {
    let splits: Vec<_> = job.losses().map(|(split, _)| split).collect();
    let logs =
        |figure: fn(&crate::record::Logged) -> Option<f64>| checkpoint.logged.iter().any(|row| figure(row).is_some());
    let mut warnings = Vec::new();
    let lacks_val = splits.iter().all(|split| split.name == TRAIN);
    // Whether the rows are pairs is not known yet, so this allows that they are.
    let quantity = if lacks_val { crate::record::Quantity::Logged } else { crate::record::Quantity::Preference };
    if let Some(caveat) = checkpoint.facts.objective.caveat(quantity) {
        return vec![format!("There will be no verdict: {}.", caveat.reason)];
    }
    if lacks_val {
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
    warnings
}

fn forecast(mut job: Job, wanted: &Wanted, findings: &mut Findings) -> Result<()> {
    job.staging = Some(Staging { first: Stage::LONGEST_FIRST, stops_at_first: false, step_seconds: None });
    let splits: Vec<_> = job.losses().map(|(split, _)| split.clone()).collect();
    findings.sets =
        splits.iter().map(|split| Set { name: split.name.clone(), path: split.path.display().to_string() }).collect();
    super::eval::follow(job, |event| {
        match event {
            Event::Frozen { sample_key, sample } => {
                let name = splits.iter().find(|split| split.sample_key == sample_key).map_or("", |split| &split.name);
                findings.warnings.extend(crate::status::overlap_note(
                    name,
                    sample.in_training,
                    Some(sample.documents.len() as u64),
                ));
            }
            Event::Ready(setup) => findings.setup = Some(*setup),
            _ => {}
        }
        Ok(())
    })?;
    let Some(setup) = &findings.setup else { return Ok(()) };
    if let Some(asked) = wanted.settings.threads.filter(|&asked| asked > setup.threads) {
        findings.warnings.push(format!("threads is {asked}, but there are only {} cores to use.", setup.threads));
    }
    let estimate = setup.estimate.filter(|_| wanted.cpu_share > 0.0 && setup.adapter.is_none());
    findings.starved_first_verdict_seconds =
        estimate.map(|Estimate { starting_seconds, first_verdict_seconds, .. }| {
            let shortened = Stage::SHORTEST.share() / Stage::LONGEST_FIRST.share();
            (starting_seconds + shortened * (first_verdict_seconds - starting_seconds)) / wanted.cpu_share
        });
    Ok(())
}

/// Scored text is in double brackets. The middle of a long run is left out.
fn marked(row: &[(String, bool)]) -> String {
    const SHOWN: usize = 150;
    let run = |(text, is_scored): &(String, bool)| {
        let characters: Vec<_> = text.chars().collect();
        let text = match characters.len().checked_sub(2 * SHOWN + 40) {
            Some(_) => {
                let (start, end) = (&characters[..SHOWN], &characters[characters.len() - SHOWN..]);
                let left_out = characters.len() - 2 * SHOWN;
                format!("{} … {left_out} more characters … {}", String::from_iter(start), String::from_iter(end))
            }
            None => text.clone(),
        };
        if *is_scored { format!("⟦{text}⟧") } else { text }
    };
    row.iter().map(run).collect::<String>() + "  (⟦scored⟧)"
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
        if !setup.row.is_empty() {
            add("a row", marked(&setup.row));
        }
        add("prompts", setup.prompts.to_string());
        for (task, items, shots) in &setup.tasks {
            add("task", format!("{task}: {items} items with {shots} shots, in the time that is left over"));
        }
        add("device", format!("{}, since {}", setup.device_name(), setup.device_reason));
        if let Some((estimate, bytes)) = setup.estimate.zip(setup.memory_bytes) {
            let streamed = if setup.streamed { ", reading a layer at a time" } else { "" };
            let (threads, plural) = (setup.threads, if setup.threads == 1 { "" } else { "s" });
            let memory = bytesize::ByteSize(bytes);
            add("means", format!("{} on {threads} thread{plural}, in {memory}{streamed}", setup.precision));
            if !findings.sets.is_empty() {
                let starved = findings.starved_first_verdict_seconds.map_or(String::new(), |seconds| {
                    format!("; {} or more if the trainer leaves no core idle", duration(seconds))
                });
                add("first verdict", format!("about {}{starved}", duration(estimate.first_verdict_seconds)));
            }
            let tasks = Some(estimate.task_seconds).filter(|&seconds| seconds > 0.0);
            let tasks = tasks.map_or(String::new(), |seconds| format!(", of which tasks take {}", duration(seconds)));
            add("whole result", format!("about {}{tasks}", duration(estimate.estimated_seconds)));
        }
    }
    let remarks =
        findings.warnings.iter().chain(findings.setup.iter().flat_map(|setup| &setup.notes)).chain(&findings.error);
    let lines = facts
        .iter()
        .map(|(name, value)| format!("  {name:<13} {value}"))
        .chain(remarks.map(|remark| format!("  {remark}")));
    [findings.path.clone()].into_iter().chain(lines).map(|line| printable(&line) + "\n").collect()
}
