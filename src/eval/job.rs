//! One job from start to end: read and tokenize all that it needs, load the model, then give each result in turn.

use std::cell::Cell;
use std::time::Instant;

use anyhow::{Context, Result};

use super::forecast::Forecast;
use super::loading::{self, Sizes};
use super::reference::Reference;
use super::referencing::{self, Load};
use super::scorer::Scorer;
use super::stages::Scoring;
use super::worker::{emit, fail, progress};
use super::{Builtin, Limits, Predictor, Subject, builtin, generation, loss, resources, sampling, stall, tasks, texts};
use crate::config::DeviceChoice;
use crate::family::Spec;
use crate::fault::{Cause, Fault, refuse};
use crate::job::{Begun, Content, Estimate, Event, Job, ModelPart, Purpose, Setup, Staging, Timing, Weights, Work};
use crate::layout::Stamped;
use crate::model::{Backend, Model, Plan};
use crate::record::{AnyPath, SampleKey, Stage, Stamp, TaskResult};
use crate::text::corpus::Corpus;
use crate::text::windows::Encoded;
use crate::text::{Reading, Tokenizer};
use crate::weights;

/// The context when the trainer recorded none and the model would allow more.
const DEFAULT_CONTEXT: usize = 2048;

/// The memory allowed for reading configs, tokenizers, templates and data: a fixed part, and a part for the sample.
const READING_BYTES: u64 = 1 << 30;
const BYTES_PER_SAMPLE_BYTE: u64 = 64;

pub fn unchanged(job: &Job) -> Result<()> {
    if Stamped::checkpoint(&job.model.path).stamp != job.model.stamp {
        refuse!(
            Changed,
            "{} changed while it was being read",
            job.model.path.display(),
            advice = "try again once the save has ended"
        );
    }
    Ok(())
}

/// An adapter only leads to its base, and may be deleted once that has been found.
fn still_readable(job: &Job) -> Result<()> {
    if job.model.part == ModelPart::Base { Ok(()) } else { unchanged(job) }
}

pub fn run(job: &Job, threads: usize) -> Result<()> {
    let (settings, started) = (&job.settings, Instant::now());
    let subject = Subject::open(&job.model.path, &job.model.origin, settings, job.model.part)?.in_run_of(&job.model);
    let (path, base) = subject.paths();
    if let Purpose::Watch { content: known, .. } = job.purpose {
        let tensors = subject.own_tensors()?;
        let fingerprint = weights::fingerprint(&tensors)?;
        let content = match known {
            Content::Confirmed(content, then) if then == fingerprint => content,
            _ => weights::content_hash(&tensors)?,
        };
        still_readable(job)?;
        emit(Event::Weights(Weights { path: AnyPath(std::path::absolute(path)?), fingerprint, content }));
        let is_other = matches!(known, Content::Expected(then) | Content::Confirmed(then, _) if then != content);
        if is_other || known != Content::Unknown && job.work.is_empty() {
            return Ok(());
        }
    }

    if settings.scorer.is_some() {
        stall::expect_waits();
    }
    let scorer = settings.scorer.as_ref().map(|command| Scorer::start(command, path, base)).transpose()?;
    let cap = resources::MemoryCap::new(
        READING_BYTES + BYTES_PER_SAMPLE_BYTE * job.losses().map(|(split, _)| split.size.at_most()).sum::<u64>(),
    );
    let spec = scorer.is_none().then(|| subject.spec()).transpose()?;
    let tokenizer = subject.tokenizer(settings)?;
    let told = scorer.as_ref().and_then(|scorer| scorer.context);
    let limits = match &spec {
        Some(spec) if subject.lacks_tokenizer(settings) => {
            Limits { positions: spec.max_positions, vocabulary: tokenizer.size() }
        }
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
    let mut work = Prepared::new(job, &subject, &tokenizer, limits, most, context)?;
    drop(cap);

    let sizes = work.sizes();
    let mut setup = Setup {
        tokenizer: tokenizer.origin.clone(),
        context,
        threads,
        notes: work.notes.clone(),
        row: work.row.clone(),
        source_stamps: source_stamps(job),
        chance_loss: (limits.vocabulary as f64).ln(),
        tokens: work.splits.iter().map(|split| (split.name().to_owned(), split.tokens())).collect(),
        prompts: sizes.generated.len(),
        tasks: work
            .tasks
            .iter()
            .map(|ReadyTask { task, .. }| (task.order.name.clone(), task.count(), task.order.shots))
            .collect(),
        ..Setup::default()
    };
    let mut model: Box<dyn Predictor> = match (spec, scorer) {
        (Some(spec), _) => {
            let (mut chosen, plan) = loading::settle(job, &spec, &sizes, &mut setup)?;
            if job.purpose == Purpose::Check {
                let preparing = started.elapsed().as_secs_f64();
                work.forecast(spec, chosen.backend, plan, preparing, subject.is_adapter(settings), &mut setup)?;
                emit(Event::Ready(setup.into()));
                return Ok(());
            }
            emit(Event::Ready(setup.clone().into()));
            chosen.watch_for_others(|| fail(Fault::new(Cause::Other, "another process has started to use the GPU")));
            work.put_first_verdict_first(|tokens| builtin::is_quick(spec.parameters(), tokens));
            work.consult_reference(&subject, &setup, &mut |reference, windows| {
                let loaded = loading::load_reference(job, reference.spec()?, windows, &tokenizer, &chosen);
                Ok(Box::new(Builtin(
                    loaded.with_context(|| format!("the reference {}", reference.paths().0.display()))?,
                )))
            })?;
            Box::new(Builtin(Model::load(spec, chosen.backend, plan)?))
        }
        (None, mut scorer) => {
            [setup.model, setup.device, setup.precision, setup.device_reason] =
                ["the scorer's", "scorer", "unknown", "it is configured"].map(String::from);
            emit(Event::Ready(setup.clone().into()));
            let command = settings.scorer.as_ref().context("there is neither a model nor a scorer")?;
            work.put_first_verdict_first(|_| false);
            work.consult_reference(&subject, &setup, &mut |reference, _| {
                // Its program makes way for that of the reference.
                scorer = None;
                let (path, base) = reference.paths();
                Ok(Box::new(Scorer::start(command, path, base)?))
            })?;
            let mut scorer = scorer.map_or_else(|| Scorer::start(command, path, base), Ok)?;
            scorer.tokens = tokenizer.size();
            Box::new(scorer)
        }
    };
    still_readable(job)?;
    // A model that is held whole no longer depends on its files. One that is streamed does, to the end.
    let report = |event: Event| if setup.streamed { still_readable(job) } else { Ok(()) }.map(|()| emit(event));
    if job.purpose == Purpose::Check { Ok(()) } else { work.run(&mut *model, &setup, &report) }
}

/// So that the daemon can say when a file has been edited since its sample was frozen.
fn source_stamps(job: &Job) -> Vec<(SampleKey, Stamp)> {
    let frozen = job.losses().filter(|(_, sample)| sample.is_some());
    frozen.filter_map(|(split, _)| Some((split.sample_key, Corpus::open(&split.path, None, 0).ok()?.stamp()))).collect()
}

struct ReadyTask<'a> {
    task: tasks::Prepared<'a>,
    demand: (usize, usize),
    begun: Option<&'a Begun>,
}

/// All that a job asks for, ready for the model.
struct Prepared<'a> {
    job: &'a Job,
    tokenizer: &'a Tokenizer,
    splits: Vec<loss::Prepared>,
    staging: Option<Staging>,
    /// If any split has a preference loss.
    reference: Option<Reference>,
    notes: Vec<String>,
    row: Vec<(String, bool)>,
    sheet: Option<generation::Prepared>,
    tasks: Vec<ReadyTask<'a>>,
    /// Beside a trainer, a task that cannot be run does not hold up the others.
    task_fault: Option<anyhow::Error>,
    texts: Option<texts::Scoring<'a>>,
}

impl<'a> Prepared<'a> {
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
        let text_field = subject.checkpoint.rows.text_field.as_deref();
        let mut samples = sampling::samples(job, text_field, tokenizer, &emit, &mut progress("sampling"))?;
        let reading = Reading::new(settings, &subject.checkpoint.rows);
        let (mut splits, mut notes, mut row) = (Vec::new(), subject.notes.clone(), Vec::new());
        notes.extend(subject.base_note(settings));
        for ((split, _), sample) in job.losses().zip(&mut samples) {
            notes.extend(reading.unpair(&split.name, &mut sample.documents));
        }
        let has_pairs = samples.iter().any(|sample| loss::pairs_in(sample).is_ok_and(|pairs| !pairs.is_empty()));
        let reference = if has_pairs { Reference::find(job, subject, &mut notes)? } else { None };
        for ((split, _), sample) in job.losses().zip(&samples) {
            let (reference, base) = (reference.as_ref(), &subject.base_identity());
            let mut prepared = loss::Prepared::new(split, sample, tokenizer, &reading, context, reference, base)?;
            if let Some(pairs) = &mut prepared.pairs {
                pairs.go_on_from(&job.references);
                notes.extend(pairs.note(&split.name));
            }
            limits.admit_windows(prepared.windows(), tokenizer)?;
            splits.push(prepared);
            notes.extend(reading.notes(&split.name, &sample.documents));
            if job.purpose == Purpose::Check && row.is_empty() {
                row = Encoded::new(&sample.documents[0], tokenizer, &reading)?.marked(tokenizer)?;
            }
        }
        let mut ready = Self {
            job,
            tokenizer,
            splits,
            staging: job.staging,
            reference,
            notes,
            row,
            sheet: None,
            tasks: Vec::new(),
            task_fault: None,
            texts: None,
        };
        for work in &job.work {
            match work {
                Work::Loss { split, begun, .. } => {
                    let prepared = ready.splits.iter_mut().find(|prepared| prepared.name() == split.name);
                    prepared.zip(begun.as_ref()).into_iter().for_each(|(prepared, begun)| prepared.go_on_from(begun));
                }
                Work::Sheet(sheet) => {
                    // Rotary positions go on past the trained length, as they do in transformers.
                    let limits = within(most.unwrap_or(limits.positions.max(DEFAULT_CONTEXT)));
                    ready.sheet = Some(generation::Prepared::new(sheet, job, tokenizer, limits));
                }
                Work::Task { order, begun } => {
                    let limits = within(settings.context.unwrap_or(limits.positions));
                    let task = tasks::Prepared::new(order, tokenizer, limits, most);
                    match task.and_then(|task| Ok(ReadyTask { demand: task.demand()?, task, begun: begun.as_ref() })) {
                        Ok(task) => ready.tasks.push(task),
                        Err(error) => put_off(job, error, &mut ready.task_fault)?,
                    }
                }
                Work::Texts(texts) => {
                    ready.texts = Some(texts::Scoring {
                        texts,
                        reading: reading.clone().uncut(),
                        tokenizer,
                        limits: within(context),
                    });
                }
            }
        }
        Ok(ready)
    }

    fn sizes(&self) -> Sizes {
        let steps = self.job.settings.decoding.max_new_tokens;
        let requests = self.sheet.iter().flat_map(|sheet| &sheet.requests);
        let generated: Vec<_> = requests.map(|request| request.input.len() + steps).collect();
        let windows = self.splits.iter().flat_map(loss::Prepared::windows).map(|window| window.input.len()).collect();
        let texts = self.texts.iter().map(|texts| (texts.limits.positions, 0));
        let others = self.tasks.iter().map(|task| task.demand).chain(texts).collect();
        Sizes { windows, generated, others }
    }

    /// A first verdict does not wait for the reference to score the whole sample. That is left to a later job.
    fn put_first_verdict_first(&mut self, is_quick: impl Fn(usize) -> bool) {
        let would_wait = |split: &loss::Prepared| {
            split.done() == 0 && split.lacks_reference(Stage::WHOLE) && !is_quick(split.cuts.total())
        };
        if let Some(staging) = &mut self.staging {
            staging.stops_at_first |= self.splits.iter().any(would_wait);
        }
    }

    /// Has the reference score whatever it lacks of the pairs that this job will get to.
    fn consult_reference(&mut self, subject: &Subject, setup: &Setup, load: Load) -> Result<()> {
        let Some(reference) = self.reference.as_ref().filter(|_| self.job.purpose != Purpose::Check) else {
            return Ok(());
        };
        let stage = self.staging.filter(|staging| staging.stops_at_first).map_or(Stage::WHOLE, |staging| staging.first);
        if self.splits.iter().any(|split| split.lacks_reference(stage)) {
            referencing::reach(stage, &mut self.splits, reference, self.job, self.tokenizer, load)?;
        }
        if reference.is_under_test(self.job, subject)? {
            self.splits.iter_mut().for_each(|split| split.take_reference_as_own(&setup.precision));
        }
        Ok(())
    }

    /// Goes through the job without the model, and notes in `setup` how long it would have taken, and in what precision.
    fn forecast(
        mut self,
        spec: Spec,
        backend: Backend,
        plan: Plan,
        preparing: f64,
        is_adapter: bool,
        setup: &mut Setup,
    ) -> Result<()> {
        // The reference is scored once, and so is no part of what a checkpoint takes.
        for split in &mut self.splits {
            split.take_reference(0..split.end_of(Stage::WHOLE), &mut std::iter::repeat(0.0));
        }
        let seconds = Cell::new(0.0);
        let mut model = Forecast::new(spec, backend, plan, &seconds)?;
        let hashing = if is_adapter { 0.0 } else { model.pace.reading };
        let starting_seconds = preparing + hashing + model.pace.loading;
        seconds.set(starting_seconds);

        let (first_verdict, before_tasks, precision) = (Cell::new(None), Cell::new(0.0), Cell::new(None));
        self.run(&mut model, setup, &|event| {
            if let Event::Losses(losses, _) = &event {
                first_verdict.update(|earlier| earlier.or(Some(seconds.get())));
                precision.set(losses.first().map(|scored| scored.precision.clone()));
            }
            if !matches!(event, Event::Outcomes(_) | Event::Task(_)) {
                before_tasks.set(seconds.get());
            }
            Ok(())
        })?;
        setup.estimate = Some(Estimate {
            starting_seconds,
            first_verdict_seconds: first_verdict.get().unwrap_or(starting_seconds),
            estimated_seconds: seconds.get(),
            task_seconds: seconds.get() - before_tasks.get(),
        });
        if let Some(precision) = precision.take() {
            setup.precision = precision;
        }
        Ok(())
    }

    fn run(mut self, model: &mut dyn Predictor, setup: &Setup, report: &dyn Fn(Event) -> Result<()>) -> Result<()> {
        let (job, settings, tokenizer) = (self.job, &self.job.settings, self.tokenizer);
        let corpus = |path| Corpus::open(path, settings.text_field.as_deref(), tokenizer.size());

        let report_losses = |scoring: &Scoring, timing: Timing| {
            let losses = scoring.results();
            let is_finite = losses.iter().flat_map(|scored| &scored.sliced.nats).all(|nats| nats.is_finite());
            if setup.adapter.is_some() && !is_finite && settings.device == DeviceChoice::Auto {
                refuse!(Other, "the loss is not finite, which the CPU must confirm");
            }
            report(Event::Losses(losses, timing))
        };

        let mut scoring = Scoring::new(self.splits, model, settings.precision, setup);
        let staging = self.staging.filter(|staging| staging.stops_at_first || !model.is_quick(scoring.tokens()));
        let first = staging.map_or(Stage::WHOLE, |staging| staging.first);
        let timing = scoring.reach(first, model, &mut progress("scoring"))?;
        report_losses(&scoring, timing)?;
        if self.staging.is_some_and(|staging| staging.stops_at_first) {
            return Ok(());
        }

        if let Some(sheet) = self.sheet {
            let save = |drafts| _ = report(Event::Drafts(drafts));
            let written = sheet.run(model, tokenizer, job, &mut progress("generating"), &save)?;
            report(Event::Generations(written))?;
        }
        let mut progress_of_deepening = progress("deepening");
        while !scoring.is_whole() {
            let seconds = staging.and_then(|staging| staging.step_seconds);
            let timing = scoring.step(seconds, model, &mut progress_of_deepening)?;
            report_losses(&scoring, timing)?;
        }
        for ReadyTask { task, begun, .. } in self.tasks {
            match task.run(model, begun, report, &mut progress(&task.order.name)) {
                Ok(result) => {
                    let settings = format!("{}, {}", result.settings, setup.precision);
                    report(Event::Task(TaskResult { settings, ..result }.into()))?;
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
