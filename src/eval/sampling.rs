//! Freezing the samples that a job needs.

use std::collections::HashSet;

use anyhow::{Context, Result};

use super::Progress;
use crate::config::Split;
use crate::job::{Event, Job};
use crate::record::{Document, Overlap, Sample, TRAIN};
use crate::text::Tokenizer;
use crate::text::corpus::Corpus;
use crate::text::sample;

/// The sample of each of the job's splits, frozen now if it was not before. The training data is read once,
/// both for its own sample and to look for the validation documents in it.
///
/// `trainers_text` is the column that the trainer takes for `text`.
pub fn samples(
    job: &Job,
    trainers_text: Option<&str>,
    tokenizer: &Tokenizer,
    emit: &dyn Fn(Event),
    progress: Progress,
) -> Result<Vec<Sample>> {
    let mut freeze = |split: &Split, see: &mut dyn FnMut(u64)| {
        let corpus = Corpus::open(&split.path, job.settings.text_field.as_deref(), tokenizer.size())?
            .taking_as_text(trainers_text);
        let total = corpus.bytes();
        sample::freeze(split, &corpus, tokenizer, &mut |hash, read| {
            see(hash);
            progress(read.min(total), total);
        })
    };
    let mut fresh = Vec::new();
    for (split, _) in job.losses().filter(|(split, known)| known.is_none() && split.name != TRAIN) {
        fresh.push((split, freeze(split, &mut |_| ())?.0));
    }
    let train_is_new = job.losses().any(|(split, known)| known.is_none() && split.name == TRAIN);
    if let Some(train) = job.train.as_ref().filter(|_| train_is_new || !fresh.is_empty()) {
        let hashes = |document: &Document| sample::hashes_in(train, document);
        let mut unmet: HashSet<_> = fresh.iter().flat_map(|(_, sample)| &sample.documents).flat_map(hashes).collect();
        let (sample, searched) = freeze(train, &mut |hash| _ = unmet.remove(&hash))?;
        for (_, sample) in &mut fresh {
            let met =
                sample.documents.iter().filter(|document| !hashes(document).iter().any(|hash| unmet.contains(hash)));
            sample.in_training = Some(Overlap { documents: met.count() as u64, searched });
        }
        fresh.extend(train_is_new.then_some((train, sample)));
    }
    for (split, sample) in &fresh {
        emit(Event::Frozen { sample_key: split.sample_key, sample: sample.clone() });
    }
    let mut fresh_for =
        |name: &str| fresh.iter().position(|(split, _)| split.name == name).map(|at| fresh.remove(at).1);
    job.losses()
        .map(|(split, known)| known.cloned().or_else(|| fresh_for(&split.name)).context("a split has no sample"))
        .collect()
}
