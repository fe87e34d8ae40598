//! Evaluating one checkpoint, in a worker process of its own.

mod builtin;
mod forecast;
mod generation;
mod governor;
mod job;
mod loading;
mod loss;
mod packing;
mod pairs;
mod precision;
mod reference;
mod referencing;
mod resources;
mod sampling;
mod scorer;
mod slicing;
mod stages;
mod stall;
mod subject;
mod tasks;
mod texts;
mod trained_config;
pub mod worker;

use std::sync::Mutex;

use anyhow::Result;

pub use builtin::Builtin;
pub use subject::Subject;

use crate::fault::refuse;
use crate::model::Prediction;
use crate::record::Decoding;
use crate::text::Tokenizer;
use crate::text::windows::Window;

/// Told how much of the work is done, and how much there is.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64);

/// Says whether the new tokens so far are all that is needed.
pub type Enough<'a> = Box<dyn Fn(&[u32]) -> bool + Sync + 'a>;

/// What is wanted of a [`Prediction`] besides its loss.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    Loss,
    /// For windows whose targets are their last tokens.
    Likeliest,
    /// If it can be had.
    StandardScore,
}

/// What the model's input must fit.
#[derive(Clone, Copy)]
pub struct Limits {
    pub positions: usize,
    pub vocabulary: usize,
}

impl Limits {
    fn admit(self, ids: &[u32], tokenizer: &Tokenizer) -> Result<()> {
        match ids.iter().find(|&&id| id as usize >= self.vocabulary) {
            None => Ok(()),
            Some(id) => refuse!(
                Unsupported,
                "{} gives token {id}, but the model has only {}",
                tokenizer.origin,
                self.vocabulary,
                advice = "use the tokenizer that it was trained with"
            ),
        }
    }

    fn admit_windows<'a>(self, windows: impl IntoIterator<Item = &'a Window>, tokenizer: &Tokenizer) -> Result<()> {
        windows
            .into_iter()
            .flat_map(|window| [&window.input, &window.targets])
            .try_for_each(|ids| self.admit(ids, tokenizer))
    }
}

/// A prompt to continue.
pub struct Request<'a> {
    pub input: Vec<u32>,
    /// Tokens that end it.
    pub stops: Vec<u32>,
    /// Its own seed, so that it does not depend on the rest of the sheet.
    pub seed: u64,
    /// Only saves time: more tokens may come all the same.
    pub enough: Option<Enough<'a>>,
    /// The new tokens so far. A predictor may go on from them, and keep them up to date.
    pub written: Mutex<Vec<u32>>,
}

impl Request<'_> {
    pub fn new(input: Vec<u32>, stops: Vec<u32>) -> Self {
        Self { input, stops, seed: 0, enough: None, written: Mutex::default() }
    }

    pub fn written(&self) -> std::sync::MutexGuard<'_, Vec<u32>> {
        self.written.lock().expect("no holder panics")
    }
}

/// The forward pass: ours, or a user's program.
pub trait Predictor {
    /// For each window, one for each of its targets.
    fn predict(&mut self, windows: &[Window], detail: Detail, progress: Progress) -> Result<Vec<Vec<Prediction>>>;

    /// `in_bf16` is only ever asked of one that gains by it.
    fn losses(&mut self, windows: &[Window], _in_bf16: bool, progress: Progress) -> Result<Vec<Vec<Prediction>>> {
        self.predict(windows, Detail::Loss, progress)
    }

    fn gains_by_bf16(&self, _tokens: usize) -> bool {
        false
    }

    /// Whether bf16 leaves the loss on these windows all but unchanged.
    fn passes_bf16_trial(&mut self, _: &[Window]) -> Result<bool> {
        Ok(false)
    }

    /// For a streamed model, how many tokens one read of it serves.
    fn tokens_a_read(&self) -> Option<usize> {
        None
    }

    /// Whether so many tokens take too little time to be worth scoring in stages.
    fn is_quick(&self, tokens: usize) -> bool;

    /// For each request, the new tokens, with the stop token if one came; none if the model's output was not finite.
    /// Only ids below `tokens` are chosen.
    fn generate(
        &mut self,
        requests: &[Request],
        decoding: Decoding,
        tokens: usize,
        progress: Progress,
    ) -> Result<Vec<Option<Vec<u32>>>>;
}

pub fn total_nats(predictions: &[Prediction]) -> f64 {
    predictions.iter().map(|prediction| f64::from(prediction.nats)).sum()
}
