//! Having the reference model score the pairs that it has not scored yet, before the model under test is loaded.

use anyhow::Result;

use super::loss::Prepared;
use super::reference::Reference;
use super::worker::{emit, progress};
use super::{Predictor, Subject};
use crate::fault::refuse;
use crate::job::{Event, Job};
use crate::record::Stage;
use crate::text::Tokenizer;
use crate::text::windows::Window;

/// It reports this many times on its way through a sample, in case it is stopped.
const STEPS: usize = 16;

/// Gives a model that is ready to score these windows.
pub type Load<'a> = &'a mut dyn FnMut(&Subject, &[&Window]) -> Result<Box<dyn Predictor>>;

/// Takes the reference's scores of each split as far as `stage`. Its model is freed before this returns.
pub fn reach(
    stage: Stage,
    splits: &mut [Prepared],
    reference: &Reference,
    job: &Job,
    tokenizer: &Tokenizer,
    load: Load,
) -> Result<()> {
    let windows: Vec<_> =
        splits.iter().filter(|split| split.lacks_reference(stage)).flat_map(Prepared::windows).collect();
    let mut model = load(reference.model_for(&windows, tokenizer, &job.settings)?, &windows)?;
    let mut progress = progress("referencing");
    for (split, (wanted, _)) in splits.iter_mut().zip(job.losses()) {
        let (end, total) = (split.end_of(stage), split.cuts.total());
        let step = model.tokens_a_read().unwrap_or(total / STEPS);
        while let Some(done) = split.reference().map(|scores| scores.pairs.len()).filter(|&done| done < end) {
            let before = split.cuts.cost(done);
            let next = split.cuts.within((before + step) as f64 / total as f64).clamp(done + 1, end);
            let (after, goal) = (split.cuts.cost(next), split.cuts.cost(end));
            let mut tell = |part, whole| progress(before as u64 + (after - before) as u64 * part / whole, goal as u64);
            let predictions = model.losses(&split.windows_of(done..next), false, &mut tell)?;
            let nats: Vec<_> = predictions.into_iter().flatten().map(|prediction| f64::from(prediction.nats)).collect();
            if !nats.iter().all(|nats| nats.is_finite()) {
                refuse!(
                    Other,
                    "the reference model's loss on {} is not finite",
                    wanted.name,
                    advice = "check `reference`"
                );
            }
            split.take_reference(done..next, &mut nats.into_iter());
            if let Some(scores) = split.reference() {
                emit(Event::Reference(wanted.recipe, scores.clone()));
            }
        }
    }
    Ok(())
}
