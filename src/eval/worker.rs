//! The worker process: reads one job, does it, and reports each result as soon as it has it.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::generation::{self, Limits};
use super::scorer::Scorer;
use super::{Builtin, Predictor, Subject, loss, resources};
use crate::config::DeviceChoice;
use crate::family::Spec;
use crate::fault::{Cause, Fault, refuse};
use crate::job::{Event, Job, Purpose, Setup};
use crate::layout::Stamp;
use crate::model::estimate::{self, Workload};
use crate::model::{Demand, Model, Plan, device};
use crate::record::{AnyPath, Document};
use crate::text::Tokenizer;
use crate::text::corpus::Corpus;
use crate::weights;

/// The context when the trainer recorded none and the model would allow more.
const DEFAULT_CONTEXT: usize = 2048;

/// The memory allowed for reading configs, tokenizers, templates and data: a fixed part, and a part for the sample.
const READING_BYTES: u64 = 1 << 30;
const BYTES_PER_SAMPLE_BYTE: u64 = 64;

fn emit(event: Event) {
    let mut line = serde_json::to_vec(&event).expect("plain data serialises");
    line.push(b'\n');
    if std::io::stdout().lock().write_all(&line).is_err() {
        quit();
    }
}

/// Ends the worker and any scorer at once. No one is left to report to, or all has been said.
fn quit() -> ! {
    // SAFETY: plain system calls. The group is signalled only if this process leads it.
    unsafe {
        if libc::getpgrp() == libc::getpid() {
            libc::kill(0, libc::SIGKILL);
        }
        libc::_exit(1)
    }
}

fn fail(fault: Fault) -> ! {
    emit(Event::Failed(fault));
    quit()
}

/// Reports a stage's progress, a few times a second at most.
fn progress(stage: &'static str) -> impl FnMut(u64, u64) {
    let mut last = Instant::now();
    move |done, total| {
        if last.elapsed() > Duration::from_millis(200) {
            last = Instant::now();
            emit(Event::Progress { stage: stage.into(), done, total });
        }
    }
}

pub fn main() -> Result<()> {
    let mut line = String::new();
    std::io::stdin().read_line(&mut line)?;
    let job: Job =
        serde_json::from_str(&line).context("the worker was given no job; it is started by other commands")?;
    let threads = match job.purpose {
        Purpose::Watch { sharing, .. } => {
            crate::priority::lower_process();
            job.settings
                .threads
                .unwrap_or_else(|| resources::idle_cores().min(resources::all_cores().div_ceil(sharing)))
        }
        _ => job.settings.threads.unwrap_or_else(resources::all_cores),
    };
    // Whoever started the worker holds its input open, also through a cluster's launcher.
    std::thread::spawn(|| {
        let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
        quit()
    });
    // burn reports a GPU's errors by panicking, on threads of its own.
    std::panic::set_hook(Box::new(|panic| {
        let message = panic.to_string().replace('\n', " ");
        let cause =
            if message.to_lowercase().replace(' ', "").contains("outofmemory") { Cause::Oom } else { Cause::Other };
        fail(Fault::new(cause, format!("the worker {message}")))
    }));
    emit(Event::Started);

    rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(16 << 20).build_global()?;
    // Inside the pool, parallel work starts without a hand-over between threads.
    match rayon::scope(|_| run(&job, threads)) {
        Ok(()) => emit(Event::Done),
        // Any error may come of reading files while they changed.
        Err(error) => emit(Event::Failed(Fault::of(&unchanged(&job).err().unwrap_or(error)))),
    }
    // SAFETY: all is written. Freeing the weights and closing a GPU driver would only take time, or crash.
    unsafe { libc::_exit(0) }
}

fn unchanged(job: &Job) -> Result<()> {
    if Stamp::of_checkpoint(&job.checkpoint).digest != job.stamp {
        refuse!(
            Changed,
            "{} changed while it was being read; try again once the save has ended",
            job.checkpoint.display()
        );
    }
    Ok(())
}

fn run(job: &Job, threads: usize) -> Result<()> {
    let settings = &job.settings;
    let subject = Subject::open(&job.checkpoint, &job.origin, settings, job.base_only)?;
    if let Purpose::Watch { content: recorded, .. } = &job.purpose {
        let content = weights::content_hash(&subject.own_tensors()?)?;
        unchanged(job)?;
        emit(Event::Content(content.clone()));
        if recorded
            .as_ref()
            .is_some_and(|recorded| *recorded != content || job.splits.is_empty() && job.sheet.is_none())
        {
            return Ok(());
        }
    }

    let (path, base) = subject.paths();
    let scorer = settings.scorer.as_ref().map(|command| Scorer::start(command, path, base)).transpose()?;
    let cap = resources::MemoryCap::new(
        READING_BYTES + BYTES_PER_SAMPLE_BYTE * job.splits.iter().map(|(split, _)| split.size.at_most()).sum::<u64>(),
    );
    let spec = scorer.is_none().then(|| subject.spec()).transpose()?;
    let tokenizer = subject.tokenizer(settings)?;
    let limits = match &spec {
        Some(spec) => Limits { positions: spec.max_positions, vocabulary: spec.vocabulary },
        None => Limits {
            positions: scorer.as_ref().and_then(|scorer| scorer.context).unwrap_or(DEFAULT_CONTEXT),
            vocabulary: tokenizer.size(),
        },
    };
    let context =
        settings.context.unwrap_or(subject.checkpoint.training_length.unwrap_or(DEFAULT_CONTEXT).min(limits.positions));
    if let Some(limit) = spec.as_ref().and_then(Spec::position_limit).filter(|&limit| context > limit) {
        refuse!(
            Usage,
            "context is {context}, but {} has positions for only {limit} tokens; lower --context",
            path.display()
        );
    }

    let samples = loss::samples(job, &tokenizer, &emit, &mut progress("sampling"))?;
    let mut splits = Vec::new();
    for ((split, _), sample) in job.splits.iter().zip(&samples) {
        let prepared = loss::Prepared::new(split, sample, &tokenizer, settings, context, subject.base_name())?;
        let mut ids = prepared.windows.iter().flat_map(|window| window.input.iter().chain(&window.targets));
        if let Some(id) = ids.find(|&&id| id as usize >= limits.vocabulary) {
            refuse!(
                Unsupported,
                "{} gives token {id}, but the model has only {}; use the tokenizer that it was trained with",
                tokenizer.origin,
                limits.vocabulary
            );
        }
        splits.push(prepared);
    }
    // Rotary positions go on past the trained length, as they do in transformers.
    let rotary = spec.as_ref().is_some_and(|spec| spec.position_limit().is_none());
    let limits = Limits { positions: limits.positions.max(if rotary { DEFAULT_CONTEXT } else { 0 }), ..limits };
    let chat_tuned = is_chat_tuned(job, &tokenizer);
    let sheet = job
        .sheet
        .as_ref()
        .map(|sheet| generation::Prepared::new(sheet, chat_tuned, &tokenizer, settings.decoding, limits));

    drop(cap);

    let windows: Vec<_> = splits.iter().flat_map(|split| split.windows.iter().cloned()).collect();
    let lengths: Vec<_> = sheet
        .iter()
        .flat_map(|sheet| &sheet.requests)
        .map(|request| request.input.len() + settings.decoding.max_new_tokens)
        .collect();
    let mut setup = Setup {
        tokenizer: tokenizer.origin.clone(),
        context,
        threads,
        notes: subject.notes.clone(),
        chance_loss: (limits.vocabulary as f64).ln(),
        tokens: splits.iter().map(|split| (split.name().to_owned(), split.tokens())).collect(),
        prompts: lengths.len(),
        ..Setup::default()
    };
    let mut model: Box<dyn Predictor> = match (spec, scorer) {
        (Some(spec), _) => {
            let work = Workload {
                windows: windows.iter().map(|window| window.input.len()).collect(),
                prompts: lengths.len(),
                steps: settings.decoding.max_new_tokens,
            };
            let Some(model) = load(job, spec, &work, &lengths, &mut setup)? else { return Ok(()) };
            Box::new(Builtin(model))
        }
        (None, scorer) => {
            [setup.model, setup.device, setup.precision, setup.device_reason] =
                ["the scorer's", "scorer", "unknown", "it is configured"].map(String::from);
            emit(Event::Ready(setup.clone()));
            Box::new(scorer.context("there is neither a model nor a scorer")?)
        }
    };
    unchanged(job)?;
    if job.purpose == Purpose::Check {
        return Ok(());
    }

    // A model that is held whole no longer depends on its files. One that is streamed does, to the end.
    let still_valid = || if setup.streamed { unchanged(job) } else { Ok(()) };
    let mut nats = model.nats(&windows, &mut progress("scoring"))?.into_iter();
    let losses: Vec<_> = splits.into_iter().map(|split| split.finish(&mut nats)).collect();
    if setup.adapter.is_some()
        && losses.iter().flat_map(|scored| &scored.units).any(|unit| !unit.nats.is_finite())
        && settings.device == DeviceChoice::Auto
    {
        refuse!(Other, "the loss is not finite, which the CPU must confirm");
    }
    still_valid()?;
    emit(Event::Losses(losses));
    if let Some(sheet) = sheet {
        let train = job
            .train
            .as_ref()
            .and_then(|train| Corpus::open(&train.path, settings.text_field.as_deref(), tokenizer.size()).ok());
        let written =
            sheet.run(&mut *model, &tokenizer, settings.decoding, train.as_ref(), &mut progress("generating"))?;
        still_valid()?;
        emit(Event::Generations(written));
    }
    Ok(())
}

/// Base models often ship a template too, so that alone says nothing. Tuning shows in the trainer's stage,
/// in the run's data, or in a model that is set to stop at the end of a turn.
fn is_chat_tuned(job: &Job, tokenizer: &Tokenizer) -> bool {
    let Some(chat) = &tokenizer.chat else { return false };
    let holds_chat = |path: &AnyPath| {
        let first =
            Corpus::open(path, job.settings.text_field.as_deref(), tokenizer.size()).and_then(|corpus| corpus.first());
        matches!(first, Ok(Some(Document::Chat(_) | Document::Completion(..))))
    };
    let ends_texts = |id: u32| {
        ["</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>"].iter().any(|token| tokenizer.id(token) == Some(id))
    };
    job.chat_tuned
        || job.settings.val.iter().map(|(_, path)| path).take(1).chain(&job.settings.train).any(holds_chat)
        || chat.end_of_turn(tokenizer).is_some_and(|id| tokenizer.stops.contains(&id) && !ends_texts(id))
}

/// Picks the device and the memory plan, reports them, and loads the model unless this is only a check.
fn load(job: &Job, spec: Spec, work: &Workload, generated: &[usize], setup: &mut Setup) -> Result<Option<Model>> {
    let (beside_trainer, slot, sharing) = match job.purpose {
        Purpose::Watch { slot, sharing, .. } => (true, slot, sharing as u64),
        Purpose::Check => (true, 0, 1),
        Purpose::Eval => (false, 0, 1),
    };
    if job.settings.device != DeviceChoice::Cpu {
        emit(Event::Touching(Some("the Vulkan driver".into())));
    }
    let mut chosen = device::choose(job.settings.device, beside_trainer, slot)?;
    emit(Event::Touching(chosen.adapter.clone()));

    // Beside a trainer, half of what is free is left for it to grow into.
    let free = chosen.free_bytes.unwrap_or_else(resources::free_memory);
    let own_budget = if beside_trainer { free / 2 / sharing } else { free / 10 * 9 };
    let held = |length: &usize| *length.min(&spec.position_limit().unwrap_or(usize::MAX));
    let demand = Demand {
        longest_sequence: work.windows.iter().chain(generated).map(held).max().unwrap_or(1),
        generated_tokens: generated.iter().map(held).sum(),
        budget: job.settings.memory_limit.map_or(own_budget, |limit| limit.0),
    };
    let plan =
        Plan::new(&spec, chosen.adapter.is_none(), demand).with_context(|| job.checkpoint.display().to_string())?;
    setup.model = format!("{}, {} parameters in {} layers", spec.family, count(spec.parameters()), spec.layers.len());
    setup.device = if chosen.adapter.is_some() { "gpu" } else { "cpu" }.into();
    (setup.adapter, setup.device_reason, setup.precision) =
        (chosen.adapter.clone(), chosen.reason.clone(), "f32".into());
    (setup.streamed, setup.memory_bytes) = (plan.streamed, Some(plan.bytes as u64));
    if job.purpose == Purpose::Check {
        setup.estimated_seconds = Some(estimate::seconds(&spec, &chosen.engine, work, plan.streamed)?);
    }
    emit(Event::Ready(setup.clone()));
    if job.purpose == Purpose::Check {
        return Ok(None);
    }
    chosen.watch_for_others(|| fail(Fault::new(Cause::Other, "another process has started to use the GPU")));
    Model::load(spec, chosen.engine, plan).map(Some)
}

fn count(number: usize) -> String {
    let (unit, suffix) =
        [(1e9, "B"), (1e6, "M")].into_iter().find(|(unit, _)| number as f64 >= *unit).unwrap_or((1e3, "k"));
    format!("{:.1}{suffix}", number as f64 / unit)
}
