//! One job from start to end: read and tokenize all that it needs, load the model, then give each result in turn.

use anyhow::{Context, Result};

use super::loading::{self, Sizes};
use super::scorer::Scorer;
use super::worker::{emit, progress};
use super::{Builtin, Detail, Limits, Predictor, Subject, generation, loss, resources, tasks, texts};
use crate::config::{DeviceChoice, Precision};
use crate::family::Spec;
use crate::fault::refuse;
use crate::job::{Event, Job, Purpose, Setup};
use crate::layout::Stamp;
use crate::model::estimate::Workload;
use crate::record::{BF16, TaskResult};
use crate::text::Tokenizer;
use crate::text::corpus::Corpus;
use crate::weights;

/// The context when the trainer recorded none and the model would allow more.
const DEFAULT_CONTEXT: usize = 2048;

/// The memory allowed for reading configs, tokenizers, templates and data: a fixed part, and a part for the sample.
const READING_BYTES: u64 = 1 << 30;
const BYTES_PER_SAMPLE_BYTE: u64 = 64;

pub fn unchanged(job: &Job) -> Result<()> {
    if Stamp::of_checkpoint(&job.checkpoint).digest != job.stamp {
        refuse!(
            Changed,
            "{} changed while it was being read",
            job.checkpoint.display(),
            advice = "try again once the save has ended"
        );
    }
    Ok(())
}

pub fn run(job: &Job, threads: usize) -> Result<()> {
    let settings = &job.settings;
    let subject = Subject::open(&job.checkpoint, &job.origin, settings, job.base_only)?;
    if let Purpose::Watch { content: recorded, .. } = &job.purpose {
        let content = weights::content_hash(&subject.own_tensors()?)?;
        unchanged(job)?;
        emit(Event::Content(content.clone()));
        let is_empty = job.splits.is_empty() && job.sheet.is_none() && job.tasks.is_empty();
        if recorded.as_ref().is_some_and(|recorded| *recorded != content || is_empty) {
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
    let told = scorer.as_ref().and_then(|scorer| scorer.context);
    let limits = match &spec {
        Some(spec) => Limits { positions: spec.max_positions, vocabulary: spec.vocabulary },
        None => Limits { positions: told.unwrap_or(DEFAULT_CONTEXT), vocabulary: tokenizer.size() },
    };
    let most = spec.as_ref().map_or(Some(limits.positions), Spec::position_limit);
    let context =
        settings.context.unwrap_or(subject.checkpoint.training_length.unwrap_or(DEFAULT_CONTEXT).min(limits.positions));
    if let Some(limit) = most.filter(|&limit| context > limit && spec.is_some()) {
        refuse!(
            Usage,
            "context is {context}, but {} has positions for only {limit} tokens",
            path.display(),
            advice = "lower --context"
        );
    }
    let work = Work::new(job, &subject, &tokenizer, limits, most, context)?;
    drop(cap);

    let sizes = work.sizes();
    let mut setup = Setup {
        tokenizer: tokenizer.origin.clone(),
        context,
        threads,
        notes: subject.notes.clone(),
        chance_loss: (limits.vocabulary as f64).ln(),
        tokens: work.splits.iter().map(|split| (split.name().to_owned(), split.tokens())).collect(),
        prompts: sizes.generated.len(),
        tasks: work.tasks.iter().map(|(task, _)| (task.order.name.clone(), task.count(), task.order.shots)).collect(),
        ..Setup::default()
    };
    let mut model: Box<dyn Predictor> = match (spec, scorer) {
        (Some(spec), _) => {
            let Some(model) = loading::load(job, spec, &sizes, &mut setup)? else { return Ok(()) };
            Box::new(Builtin(model))
        }
        (None, scorer) => {
            [setup.model, setup.device, setup.precision, setup.device_reason] =
                ["the scorer's", "scorer", "unknown", "it is configured"].map(String::from);
            emit(Event::Ready(setup.clone()));
            let mut scorer = scorer.context("there is neither a model nor a scorer")?;
            scorer.tokens = tokenizer.size();
            Box::new(scorer)
        }
    };
    unchanged(job)?;
    if job.purpose == Purpose::Check { Ok(()) } else { work.run(&mut *model, &setup) }
}

/// All that a job asks for, ready for the model.
struct Work<'a> {
    job: &'a Job,
    tokenizer: &'a Tokenizer,
    splits: Vec<loss::Prepared>,
    sheet: Option<generation::Prepared>,
    /// Each with its demand.
    tasks: Vec<(tasks::Prepared<'a>, (usize, usize))>,
    /// Beside a trainer, a task that cannot be run does not hold up the others.
    task_fault: Option<anyhow::Error>,
    texts: Option<texts::Scoring<'a>>,
}

impl<'a> Work<'a> {
    /// `most` is the length beyond which the model cannot run at all.
    fn new(
        job: &'a Job,
        subject: &Subject,
        tokenizer: &'a Tokenizer,
        limits: Limits,
        most: Option<usize>,
        context: usize,
    ) -> Result<Self> {
        let (settings, within) = (&job.settings, |positions| Limits { positions, ..limits });
        let samples = loss::samples(job, tokenizer, &emit, &mut progress("sampling"))?;
        let mut splits = Vec::new();
        for ((split, _), sample) in job.splits.iter().zip(&samples) {
            let prepared = loss::Prepared::new(split, sample, tokenizer, settings, context, subject.base_name())?;
            limits.admit_windows(&prepared.windows, tokenizer)?;
            splits.push(prepared);
        }
        let sheet = job.sheet.as_ref().map(|sheet| {
            // Rotary positions go on past the trained length, as they do in transformers.
            let limits = within(most.unwrap_or(limits.positions.max(DEFAULT_CONTEXT)));
            generation::Prepared::new(
                sheet,
                generation::is_chat_tuned(job, tokenizer),
                tokenizer,
                settings.decoding,
                limits,
            )
        });
        let texts =
            job.texts.as_ref().map(|texts| texts::Scoring { texts, settings, tokenizer, limits: within(context) });
        let mut work = Self { job, tokenizer, splits, sheet, tasks: Vec::new(), task_fault: None, texts };
        for order in &job.tasks {
            let limits = within(settings.context.unwrap_or(limits.positions));
            let prepared = tasks::Prepared::new(order, tokenizer, limits, most);
            match prepared.and_then(|task| task.demand().map(|demand| (task, demand))) {
                Ok(task) => work.tasks.push(task),
                Err(error) => put_off(job, error, &mut work.task_fault)?,
            }
        }
        Ok(work)
    }

    fn sizes(&self) -> Sizes {
        let steps = self.job.settings.decoding.max_new_tokens;
        let requests = self.sheet.iter().flat_map(|sheet| &sheet.requests);
        let generated: Vec<_> = requests.map(|request| request.input.len() + steps).collect();
        let windows = self.splits.iter().flat_map(|split| &split.windows).map(|window| window.input.len()).collect();
        let texts = self.texts.iter().map(|texts| (texts.limits.positions, 0));
        let others = self.tasks.iter().map(|(_, demand)| *demand).chain(texts).collect();
        Sizes { work: Workload { windows, prompts: generated.len(), steps }, generated, others }
    }

    fn run(mut self, model: &mut dyn Predictor, setup: &Setup) -> Result<()> {
        let (job, settings, tokenizer) = (self.job, &self.job.settings, self.tokenizer);
        // A model that is held whole no longer depends on its files. One that is streamed does, to the end.
        let report = |event: Event| if setup.streamed { unchanged(job) } else { Ok(()) }.map(|()| emit(event));
        let corpus = |path| Corpus::open(path, settings.text_field.as_deref(), tokenizer.size());

        let windows: Vec<_> = self.splits.iter().flat_map(|split| split.windows.iter().cloned()).collect();
        let mut progress_of_losses = progress("scoring");
        let quick =
            (settings.precision == Precision::Auto).then(|| model.losses_in_bf16(&windows, &mut progress_of_losses));
        let (predictions, precision) = match quick.transpose()?.flatten() {
            Some(predictions) => (predictions, BF16),
            None => (model.predict(&windows, Detail::Loss, &mut progress_of_losses)?, setup.precision.as_str()),
        };
        let mut predictions = predictions.into_iter();
        let losses: Vec<_> = self.splits.into_iter().map(|split| split.finish(&mut predictions, precision)).collect();
        if setup.adapter.is_some()
            && losses.iter().flat_map(|scored| &scored.units).any(|unit| !unit.nats.is_finite())
            && settings.device == DeviceChoice::Auto
        {
            refuse!(Other, "the loss is not finite, which the CPU must confirm");
        }
        report(Event::Losses(losses))?;

        if let Some(sheet) = self.sheet {
            let train = job.train.as_ref().and_then(|train| corpus(&train.path).ok());
            let written =
                sheet.run(model, tokenizer, settings.decoding, train.as_ref(), &mut progress("generating"))?;
            report(Event::Generations(written))?;
        }
        for (task, _) in self.tasks {
            match task.run(model, job.begun.as_ref(), &report, &mut progress(&task.order.name)) {
                Ok(result) => {
                    let settings = format!("{}, {}", result.settings, setup.precision);
                    report(Event::Task(TaskResult { settings, ..result }))?;
                }
                Err(error) => put_off(job, error, &mut self.task_fault)?,
            }
        }
        if let Some(scoring) = self.texts {
            for (index, path) in scoring.texts.paths.iter().enumerate() {
                let take = |scores| report(Event::Texts(index, scores));
                scoring.run(&corpus(path)?, model, &take, &mut progress("scoring"))?;
            }
        }
        self.task_fault.map_or(Ok(()), Err)
    }
}

/// Only `watch` goes on after a task's error, and keeps the first for the end.
fn put_off(job: &Job, error: anyhow::Error, first: &mut Option<anyhow::Error>) -> Result<()> {
    if !matches!(job.purpose, Purpose::Watch { .. }) {
        return Err(error);
    }
    first.get_or_insert(error);
    Ok(())
}
