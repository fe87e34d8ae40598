//! Scoring and generating with our own forward pass.

use anyhow::Result;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use rayon::prelude::*;

use super::{Detail, Predictor, Progress, Request, packing, precision};
use crate::model::{self, Cache, Model, Pass, Precision, Prediction, runs_within};
use crate::record::Decoding;
use crate::text::windows::Window;

/// Tokens times parameters that two cores get through in a few tenths of a second. In a tiny model, all that is not
/// multiplying costs as much as so many more parameters would.
const QUICK_WORK: f64 = 1e10;
const OTHER_WORK: usize = 200_000;

pub struct Builtin(pub Model);

pub fn is_quick(parameters: usize, tokens: usize) -> bool {
    tokens as f64 * ((parameters + OTHER_WORK) as f64) < QUICK_WORK
}

pub fn predict(
    model: &Model,
    windows: &[Window],
    detail: Detail,
    precision: Precision,
    progress: Progress,
) -> Result<Vec<Vec<Prediction>>> {
    let mut predictions = vec![Vec::new(); windows.len()];
    let packs = packing::pack(windows, model.plan, model.spec.cache_limit());
    let (mut done, total) = (0, (packs.len() * (model.spec.layers.len() + 1)) as u64);
    let mut tick = || {
        done += 1;
        progress(done, total);
    };
    for round in runs_within(packs.iter().map(|pack| pack.tokens), model.plan.round_tokens) {
        let passes: Vec<_> = packs[round.clone()].iter().map(|pack| pack.pass(windows)).collect();
        let mut scored = model.predict(&passes, detail != Detail::Loss, precision, &mut tick)?.into_iter().flatten();
        // The output head counts as one more layer.
        passes.iter().for_each(|_| tick());
        for &(index, _) in packs[round].iter().flat_map(|pack| &pack.members) {
            predictions[index] = scored.by_ref().take(windows[index].targets.len()).collect();
        }
    }
    Ok(predictions)
}

impl Predictor for Builtin {
    fn predict(&mut self, windows: &[Window], detail: Detail, progress: Progress) -> Result<Vec<Vec<Prediction>>> {
        predict(&self.0, windows, detail, Precision::F32, progress)
    }

    fn losses(&mut self, windows: &[Window], in_bf16: bool, progress: Progress) -> Result<Vec<Vec<Prediction>>> {
        let faster = self.0.backend.faster_precision().filter(|_| in_bf16);
        predict(&self.0, windows, Detail::Loss, faster.unwrap_or(Precision::F32), progress)
    }

    fn gains_by_bf16(&self, tokens: usize) -> bool {
        precision::suits_bf16(&self.0.spec, &self.0.backend) && tokens >= precision::LEAST_TOKENS
    }

    fn passes_bf16_trial(&mut self, windows: &[Window]) -> Result<bool> {
        precision::passes_trial(&self.0, windows)
    }

    fn tokens_a_read(&self) -> Option<usize> {
        self.0.plan.tokens_a_read()
    }

    fn is_quick(&self, tokens: usize) -> bool {
        is_quick(self.0.spec.parameters(), tokens)
    }

    fn generate(
        &mut self,
        requests: &[Request],
        decoding: Decoding,
        tokens: usize,
        progress: Progress,
    ) -> Result<Vec<Option<Vec<u32>>>> {
        let limit = self.0.spec.position_limit().unwrap_or(usize::MAX);
        let lengths = requests.iter().map(|request| limit.min(request.input.len() + decoding.max_new_tokens));
        let groups = self.0.plan.generated_together(lengths);
        let (mut written, total) = (Vec::new(), (groups.len() * decoding.max_new_tokens) as u64);
        for (number, group) in groups.into_iter().enumerate() {
            let mut cache = Cache::default();
            let mut drafts: Vec<_> = requests[group].iter().enumerate().map(Draft::new).collect();
            let begun = drafts.iter().filter(|draft| draft.going).map(|draft| draft.written().len()).min();
            for step in 1 + begun.unwrap_or(decoding.max_new_tokens)..=decoding.max_new_tokens {
                let is_due = |draft: &&mut Draft| draft.going && draft.written().len() < step;
                self.step(
                    &mut drafts.iter_mut().filter(is_due).collect::<Vec<_>>(),
                    &mut cache,
                    decoding.temperature,
                    tokens,
                )?;
                progress((number * decoding.max_new_tokens + step) as u64, total);
            }
            written.extend(drafts.into_iter().map(|draft| draft.finite.then(|| draft.written().to_vec())));
        }
        Ok(written)
    }
}

/// A sequence being generated.
struct Draft<'a> {
    request: &'a Request<'a>,
    slot: usize,
    tokens: Vec<u32>,
    /// How many of them are in the cache.
    cached: usize,
    random: Pcg64,
    going: bool,
    finite: bool,
}

impl<'a> Draft<'a> {
    fn new((slot, request): (usize, &'a Request)) -> Self {
        let written = request.written();
        // Each token takes one draw.
        let mut random = Pcg64::seed_from_u64(request.seed);
        written.iter().for_each(|_| _ = random.random::<f64>());
        Self {
            request,
            slot,
            tokens: [&request.input[..], &written].concat(),
            cached: 0,
            random,
            going: written.last().is_none_or(|last| !request.stops.contains(last)),
            finite: true,
        }
    }

    fn written(&self) -> &[u32] {
        &self.tokens[self.request.input.len()..]
    }
}

impl Builtin {
    /// Adds one token to each draft.
    fn step(&self, drafts: &mut [&mut Draft], cache: &mut Cache, temperature: f64, tokens: usize) -> Result<()> {
        let spec = &self.0.spec;
        // Past the limit a sequence is fed whole each time, and with learned positions only its end, as nanoGPT does.
        let (cache_limit, position_limit) = (spec.cache_limit(), spec.position_limit().unwrap_or(usize::MAX));
        let fed = |draft: &Draft| match draft.tokens.len() {
            length if length > cache_limit => (length.saturating_sub(position_limit), 0),
            _ => (0, draft.cached),
        };
        let sizes = drafts.iter().map(|draft| draft.tokens.len() - fed(draft).0 - fed(draft).1);
        for run in runs_within(sizes, self.0.plan.pass_tokens) {
            let mut pass = Pass::default();
            for draft in &drafts[run.clone()] {
                let (first, cached) = fed(draft);
                pass.wanted.push(pass.batch.push(draft.slot, &draft.tokens[first..], cached).end - 1);
            }
            drafts[run].par_iter_mut().zip(self.0.logits(pass, cache)?).for_each(|(draft, logits)| {
                let next = choose(&logits[..tokens.min(logits.len())], temperature, &mut draft.random);
                draft.cached = draft.tokens.len();
                draft.tokens.extend(next);
                draft.finite = next.is_some();
                draft.request.written().extend(next);
                let Request { stops, enough, .. } = draft.request;
                draft.going = next.is_some_and(|token| !stops.contains(&token))
                    && enough.as_ref().is_none_or(|enough| !enough(draft.written()));
            });
        }
        Ok(())
    }
}

/// The likeliest token, the first of equals, or a draw at the temperature. None if a logit is not finite.
fn choose(logits: &[f32], temperature: f64, random: &mut Pcg64) -> Option<u32> {
    let (mut best, largest, finite) = model::largest(logits);
    if finite && temperature > 0.0 {
        let weights: Vec<_> = logits.iter().map(|logit| (f64::from(logit - largest) / temperature).exp()).collect();
        let mut left = random.random::<f64>() * weights.iter().sum::<f64>();
        let drawn = weights.iter().position(|weight| {
            left -= weight;
            left < 0.0
        });
        best = drawn.unwrap_or(best);
    }
    finite.then_some(best as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn draws_follow_the_softmax_at_the_temperature() {
        // At temperature 2 the weights are 1 : 3.
        let (logits, mut random) = ([0.0, 2.0 * 3f32.ln()], Pcg64::seed_from_u64(1));
        let ones = (0..20_000).filter(|_| choose(&logits, 2.0, &mut random) == Some(1)).count();
        assert!((ones as f64 / 20_000.0 - 0.75).abs() < 0.01);
        assert_eq!(choose(&[1.0, 3.0, 3.0], 0.0, &mut random), Some(1));
        assert_eq!(choose(&[1.0, f32::NAN], 0.0, &mut random), None);
    }
}
