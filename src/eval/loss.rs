//! From a frozen sample to its windows, and from their losses to a result.

use std::collections::HashSet;

use anyhow::{Context, Result};

use super::{Progress, total_nats};
use crate::config::{Settings, Split};
use crate::fault::refuse;
use crate::job::{Event, Job};
use crate::model::Prediction;
use crate::record::{Protocol, Sample, Scored, TRAIN, Unit, digest};
use crate::text::Tokenizer;
use crate::text::corpus::Corpus;
use crate::text::sample::{self, PIECE_BYTES, content_hash};
use crate::text::windows::{Encoded, Window, measure};

/// Raise it when a change to scoring would move a loss.
const SCORING_VERSION: u32 = 1;

const FEW_DOCUMENTS: usize = 8;

/// The sample of each of the job's splits, frozen now if it was not before. The training data is read once,
/// both for its own sample and to look for the validation documents in it.
pub fn samples(job: &Job, tokenizer: &Tokenizer, emit: &dyn Fn(Event), progress: Progress) -> Result<Vec<Sample>> {
    let mut freeze = |split: &Split, see: &mut dyn FnMut(u64)| {
        let corpus = Corpus::open(&split.path, job.settings.text_field.as_deref(), tokenizer.size())?;
        let total = corpus.bytes();
        sample::freeze(split, &corpus, tokenizer, &mut |hash, read| {
            see(hash);
            progress(read.min(total), total);
        })
    };
    let mut fresh = Vec::new();
    for (split, _) in job.losses().filter(|(split, known)| known.is_none() && split.name != TRAIN) {
        fresh.push((split, freeze(split, &mut |_| ())?));
    }
    let train_is_new = job.losses().any(|(split, known)| known.is_none() && split.name == TRAIN);
    if let Some(train) = job.train.as_ref().filter(|_| train_is_new || !fresh.is_empty()) {
        let mut unmet: HashSet<_> = fresh.iter().flat_map(|(_, sample)| &sample.documents).map(content_hash).collect();
        let sample = freeze(train, &mut |hash| _ = unmet.remove(&hash))?;
        for (_, sample) in &mut fresh {
            sample.in_training =
                Some(sample.documents.iter().filter(|document| !unmet.contains(&content_hash(document))).count());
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

/// A split, ready for the model.
pub struct Prepared {
    pub windows: Vec<Window>,
    /// For each window, the index of its unit.
    unit_of: Vec<usize>,
    /// With all but the nats and their precision filled in.
    scored: Scored,
}

impl Prepared {
    /// `also` is whatever else must be the same for two losses to share a curve.
    pub fn new(
        split: &Split,
        sample: &Sample,
        tokenizer: &Tokenizer,
        settings: &Settings,
        context: usize,
        also: &impl serde::Serialize,
    ) -> Result<Self> {
        let (mut windows, mut unit_of, mut units) = (Vec::new(), Vec::new(), Vec::new());
        for (document, content) in sample.documents.iter().enumerate() {
            let encoded =
                Encoded::new(content, tokenizer, settings.turns).with_context(|| split.path.display().to_string())?;
            let own = encoded.windows(context);
            // Margins need several units, so a long document, or one of only a few, gives one for each window.
            let by_window = encoded.bytes > PIECE_BYTES as u64 || sample.documents.len() < FEW_DOCUMENTS;
            let mut left = (encoded.bytes, encoded.characters);
            let groups: Vec<_> = own.chunks(if by_window { 1 } else { own.len().max(1) }).collect();
            for (index, group) in groups.iter().enumerate() {
                // A token may end inside a character, so the last unit takes what remains and the totals stay exact.
                let size =
                    if index + 1 < groups.len() { measure(&tokenizer.bytes(&group[0].targets, false)?) } else { left };
                let (bytes, characters) = (size.0.min(left.0), size.1.min(left.1));
                left = (left.0 - bytes, left.1 - characters);
                unit_of.extend(group.iter().map(|_| units.len()));
                units.push(Unit {
                    document,
                    nats: 0.0,
                    tokens: group.iter().map(|window| window.targets.len() as u64).sum(),
                    bytes,
                    characters,
                });
            }
            windows.extend(own);
        }
        if windows.is_empty() {
            refuse!(
                Unsupported,
                "{} has no tokens to score",
                split.path.display(),
                advice = "conversations need an assistant's turn, or `turns: all`"
            );
        }
        let text_hash = digest(&(&sample.documents, settings.turns));
        let protocol = Protocol::of(&(SCORING_VERSION, &text_hash, &windows, also));
        Ok(Self {
            windows,
            unit_of,
            scored: Scored { split: split.name.clone(), protocol, text_hash, context, precision: String::new(), units },
        })
    }

    pub fn name(&self) -> &str {
        &self.scored.split
    }

    pub fn tokens(&self) -> usize {
        self.windows.iter().map(|window| window.targets.len()).sum()
    }

    /// Takes the losses of its windows from `predictions`.
    pub fn finish(mut self, predictions: &mut impl Iterator<Item = Vec<Prediction>>, precision: &str) -> Scored {
        for (&unit, window) in self.unit_of.iter().zip(predictions) {
            self.scored.units[unit].nats += total_nats(&window);
        }
        Scored { precision: precision.into(), ..self.scored }
    }
}
