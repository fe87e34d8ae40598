//! Scoring a corpus document by document, as a stream.

use anyhow::Result;

use super::{Detail, Limits, Predictor, Progress, total_nats};
use crate::job::Texts;
use crate::model::Prediction;
use crate::record::{Document, TextScore, Unit};
use crate::text::corpus::Corpus;
use crate::text::windows::{Encoded, Window};
use crate::text::{Reading, Tokenizer};

/// Documents are gathered until they have this many tokens, or are this many.
const BATCH_TOKENS: usize = 16 << 10;

pub struct Scoring<'a> {
    pub texts: &'a Texts,
    pub reading: Reading,
    pub tokenizer: &'a Tokenizer,
    /// `positions` is the context.
    pub limits: Limits,
}

/// A document's windows: first those of its loss, then any others that Min-K% needs.
struct Waiting {
    score: TextScore,
    windows: [Vec<Window>; 2],
}

impl Scoring<'_> {
    pub fn run(
        &self,
        corpus: &Corpus,
        model: &mut dyn Predictor,
        take: &dyn Fn(Vec<TextScore>) -> Result<()>,
        progress: Progress,
    ) -> Result<()> {
        let (mut batch, mut tokens, mut index) = (Vec::new(), 0, 0);
        // Min-K% is defined on the tokenizer's own tokens, which for GPT-2 have nothing before them.
        let drops_prefix = self.texts.min_k.is_some() && self.tokenizer.opening()?.is_empty();
        let mut flush = |batch: Vec<Waiting>| {
            let read = corpus.bytes_read.load(std::sync::atomic::Ordering::Relaxed);
            self.score(batch, model, &mut |_, _| progress(read, corpus.bytes())).and_then(take)
        };
        corpus.documents(self.texts.lines, &mut |document| {
            let waiting = self.prepare(index, &document, drops_prefix)?;
            (index, tokens) = (index + 1, tokens + 1 + waiting.score.unit.tokens as usize);
            batch.push(waiting);
            if tokens >= BATCH_TOKENS {
                tokens = 0;
                flush(std::mem::take(&mut batch))?;
            }
            Ok(())
        })?;
        flush(batch)
    }

    fn prepare(&self, index: usize, document: &Document, drops_prefix: bool) -> Result<Waiting> {
        let mut encoded = Encoded::new(document, self.tokenizer, &self.reading)?;
        self.limits.admit(&encoded.tokens, self.tokenizer)?;
        let mut windows = [encoded.windows(self.limits.positions), Vec::new()];
        let tokens = windows[0].iter().map(|window| window.targets.len() as u64).sum();
        let unit = Unit { document: index, nats: 0.0, tokens, bytes: encoded.bytes, characters: encoded.characters };
        if drops_prefix && matches!(document, Document::Text(_)) && tokens > 1 {
            encoded.tokens.remove(0);
            windows[1] = encoded.windows(self.limits.positions);
        }
        Ok(Waiting { score: TextScore { unit, excerpt: document.excerpt(), min_k: None, min_k_plus: None }, windows })
    }

    fn score(&self, batch: Vec<Waiting>, model: &mut dyn Predictor, progress: Progress) -> Result<Vec<TextScore>> {
        let windows: Vec<_> = batch.iter().flat_map(|waiting| waiting.windows.concat()).collect();
        let detail = self.texts.min_k.map_or(Detail::Loss, |_| Detail::StandardScore);
        let mut predictions = model.predict(&windows, detail, progress)?.into_iter();
        let finish = |Waiting { mut score, windows }| {
            let [own, bare]: [Vec<Prediction>; 2] =
                windows.map(|windows| predictions.by_ref().take(windows.len()).flatten().collect());
            score.unit.nats = total_nats(&own);
            let tokens = if bare.is_empty() { own } else { bare };
            let lowest = |of: fn(&Prediction) -> Option<f32>| {
                mean_of_lowest(tokens.iter().map(of).collect::<Option<_>>()?, self.texts.min_k?)
            };
            (score.min_k, score.min_k_plus) = (lowest(|one| Some(-one.nats)), lowest(|one| one.standard_score));
            score
        };
        Ok(batch.into_iter().map(finish).collect())
    }
}

/// It takes at least one value, and is none if there is none or one is not finite.
fn mean_of_lowest(mut values: Vec<f32>, share: f64) -> Option<f64> {
    values.sort_by(f32::total_cmp);
    let lowest = values.get(..((values.len() as f64 * share) as usize).max(1))?;
    let mean = lowest.iter().copied().map(f64::from).sum::<f64>() / lowest.len() as f64;
    values.iter().all(|value| value.is_finite()).then_some(mean)
}
