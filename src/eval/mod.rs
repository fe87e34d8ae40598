//! Evaluating one checkpoint, in a worker process of its own.

mod builtin;
mod generation;
mod loss;
mod resources;
mod scorer;
mod subject;
pub mod worker;

use anyhow::Result;

pub use builtin::Builtin;
pub use subject::Subject;

use crate::record::Decoding;
use crate::text::windows::Window;

/// Told how much of the work is done, and how much there is.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64);

/// A prompt to continue.
pub struct Request {
    pub input: Vec<u32>,
    /// Tokens that end it.
    pub stops: Vec<u32>,
    /// Its own seed, so that it does not depend on the rest of the sheet.
    pub seed: u64,
}

/// The forward pass: ours, or a user's program.
pub trait Predictor {
    /// For each window, the loss in nats of each of its targets.
    fn nats(&mut self, windows: &[Window], progress: Progress) -> Result<Vec<Vec<f32>>>;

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
