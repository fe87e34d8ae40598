//! Running a prompt sheet, and marking what each continuation shows.

use std::time::{Duration, Instant};

use anyhow::Result;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::{Limits, Predictor, Progress, Request};
use crate::fault::{fault, refuse};
use crate::job::{Drafts, Job, Sheet};
use crate::record::{AnyPath, Continuation, Decoding, Message, Prompt};
use crate::text::corpus::Corpus;
use crate::text::spans::{self, Patience};
use crate::text::{Tokenizer, answer, recall, sheet};

const DRAFT_INTERVAL: Duration = Duration::from_millis(200);

/// The search for copied text holds up the rest of a checkpoint's work, and is repeated for each.
const SEARCH_SECONDS: f64 = 10.0;
const LEAST_SEARCHED_BYTES: usize = 64 << 20;

/// A sheet, ready for the model.
pub struct Prepared {
    /// Each prompt, with its continuation once it has one.
    entries: Vec<(Prompt, Option<Continuation>)>,
    pub requests: Vec<Request<'static>>,
    /// For each request, the index of its entry.
    entry_of: Vec<usize>,
}

impl Prepared {
    /// A prompt that cannot be run is skipped with its reason.
    pub fn new(sheet: &Sheet, job: &Job, tokenizer: &Tokenizer, limits: Limits) -> Self {
        let decoding = job.settings.decoding;
        let mut prepared = Self { entries: Vec::new(), requests: Vec::new(), entry_of: Vec::new() };
        for prompt in prompts(sheet, job, tokenizer) {
            let mut skipped = None;
            if !sheet.done.contains(&decoding.protocol(&prompt)) {
                match request(&prompt, tokenizer, decoding, limits) {
                    Ok(request) => {
                        request.written().extend(sheet.drafts.get(&decoding.protocol(&prompt)).into_iter().flatten());
                        prepared.requests.push(request);
                        prepared.entry_of.push(prepared.entries.len());
                    }
                    Err(error) => skipped = Some(skip(format!("{error:#}"))),
                }
            }
            prepared.entries.push((prompt, skipped));
        }
        prepared
    }

    /// `save` is given the drafts now and then, for another worker to go on from if this one is stopped.
    pub fn run(
        mut self,
        model: &mut dyn Predictor,
        tokenizer: &Tokenizer,
        job: &Job,
        progress: Progress,
        save: &dyn Fn(Drafts),
    ) -> Result<Vec<(Prompt, Option<Continuation>)>> {
        let decoding = job.settings.decoding;
        let mut saved_at = Instant::now();
        let written = model.generate(&self.requests, decoding, tokenizer.size(), &mut |done, total| {
            progress(done, total);
            if saved_at.elapsed() > DRAFT_INTERVAL {
                saved_at = Instant::now();
                let prompts = self.entry_of.iter().map(|&entry| decoding.protocol(&self.entries[entry].0));
                save(prompts.zip(self.requests.iter().map(|request| request.written().clone())).collect());
            }
        })?;
        for ((request, &entry), ids) in self.requests.iter().zip(&self.entry_of).zip(written) {
            let (prompt, slot) = &mut self.entries[entry];
            *slot = Some(ids.map_or_else(
                || Ok(skip("the model's output is not finite".into())),
                |ids| describe(prompt, request, ids, tokenizer),
            )?);
        }
        if job.train.is_some() {
            self.mark_copied(job, tokenizer, progress);
        }
        Ok(self.entries)
    }

    /// Trouble with the training file must not cost the generations; its loss reports that trouble.
    fn mark_copied(&mut self, job: &Job, tokenizer: &Tokenizer, progress: Progress) {
        let ran = self.entries.iter_mut().filter_map(|(prompt, continuation)| {
            let continuation = continuation.as_mut().filter(|one| one.skipped.is_none())?;
            let is_reply = prompt.messages.is_some() || continuation.stopped;
            Some((continuation, is_reply))
        });
        // A search that outlasted the time between saves would be stopped, and begun again, for ever.
        let seconds = job.staging.and_then(|staging| staging.step_seconds).unwrap_or(SEARCH_SECONDS);
        let time = Duration::from_secs_f64(seconds.clamp(0.0, SEARCH_SECONDS));
        let patience = Patience { time, least_bytes: LEAST_SEARCHED_BYTES };
        spans::mark_copied(ran.collect(), training_data(job, tokenizer).as_ref(), tokenizer, patience, progress);
    }
}

fn training_data(job: &Job, tokenizer: &Tokenizer) -> Option<Corpus> {
    Corpus::open(&job.train.as_ref()?.path, job.settings.text_field.as_deref(), tokenizer.size()).ok()
}

/// The sheet as this model is to be asked it.
fn prompts(sheet: &Sheet, job: &Job, tokenizer: &Tokenizer) -> Vec<Prompt> {
    let chat_tuned = is_chat_tuned(job, tokenizer);
    let mut prompts = sheet.prompts.clone().unwrap_or_else(|| {
        let recalled = training_data(job, tokenizer).and_then(|train| recall::prompts(&train).ok());
        [sheet::built_in(chat_tuned), recalled.unwrap_or_default()].concat()
    });
    if chat_tuned {
        // A prompt that spells out the end of a turn has been through the template already.
        let end = tokenizer.chat.as_ref().and_then(|chat| tokenizer.decode(&[chat.end_of_turn(tokenizer)?]).ok());
        let is_rendered = |prompt: &Prompt| end.as_ref().is_some_and(|end| prompt.text.contains(end));
        for prompt in prompts.iter_mut().filter(|prompt| !prompt.raw && !is_rendered(prompt)) {
            prompt.messages.get_or_insert_with(|| vec![Message::new("user", &prompt.text)]);
        }
    }
    prompts
}

fn skip(reason: String) -> Continuation {
    Continuation { skipped: Some(reason), ..Continuation::default() }
}

fn request(prompt: &Prompt, tokenizer: &Tokenizer, decoding: Decoding, limits: Limits) -> Result<Request<'static>> {
    let mut stops = tokenizer.stops.clone();
    let input = match &prompt.messages {
        None => tokenizer.encode_document(&prompt.text)?,
        Some(messages) => {
            let chat =
                tokenizer.chat.as_ref().ok_or_else(|| fault!(Unsupported, "the tokenizer has no chat template"))?;
            stops.extend(chat.end_of_turn(tokenizer));
            chat.prompt(tokenizer, messages)?
        }
    };
    if !(1..=limits.positions).contains(&input.len()) {
        refuse!(Unsupported, "it has {} tokens, and the model takes 1 to {}", input.len(), limits.positions);
    }
    limits.admit(&input, tokenizer)?;
    stops.retain(|_| !decoding.ignore_eos);
    Ok(Request { seed: xxh3_64_with_seed(prompt.text.as_bytes(), decoding.seed), ..Request::new(input, stops) })
}

fn describe(
    prompt: &Prompt,
    request: &Request,
    mut token_ids: Vec<u32>,
    tokenizer: &Tokenizer,
) -> Result<Continuation> {
    let stopped = token_ids.pop_if(|last| request.stops.contains(last)).is_some();
    let text = tokenizer.decode(&token_ids)?;
    let joined = tokenizer.decode(&[&request.input[..], &token_ids].concat())?;
    let lost = joined.strip_prefix(&tokenizer.decode(&request.input)?).and_then(|added| added.strip_suffix(&text));
    Ok(Continuation {
        space_before: lost == Some(" "),
        passed: prompt.expected.as_ref().map(|expected| answer::holds(&text, expected, false)),
        repeated: spans::repeated(&text),
        text,
        token_ids,
        stopped,
        ..Continuation::default()
    })
}

/// Base models often ship a template too, so that alone says nothing. Tuning shows in the trainer's stage,
/// in the run's data, or in a model that is set to stop at the end of a turn.
fn is_chat_tuned(job: &Job, tokenizer: &Tokenizer) -> bool {
    let Some(chat) = &tokenizer.chat else { return false };
    let holds_chat = |path: &AnyPath| {
        let first =
            Corpus::open(path, job.settings.text_field.as_deref(), tokenizer.size()).and_then(|corpus| corpus.first());
        matches!(first, Ok(Some(document)) if document.is_conversation())
    };
    let ends_texts = |id: u32| {
        ["</s>", "<eos>", "<|endoftext|>", "<|end_of_text|>"].iter().any(|token| tokenizer.id(token) == Some(id))
    };
    job.model.chat_tuned
        || job.settings.val.iter().map(|(_, path)| path).take(1).chain(&job.settings.train).any(holds_chat)
        || chat.end_of_turn(tokenizer).is_some_and(|id| tokenizer.stops.contains(&id) && !ends_texts(id))
}
