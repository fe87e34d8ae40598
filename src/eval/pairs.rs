//! A sample of preference pairs as units, and what turns their tokens' losses into a preference loss.

use anyhow::Result;

use super::reference::Reference;
use crate::record::{DpoLoss, Pair, PairNats, PairScore, Protocol, Recipe, ReferenceScores, Slice};
use crate::stats::preference::{self, Lengths};
use crate::text::windows::{Encoded, Window};
use crate::text::{Reading, Tokenizer};

/// Raise it when a change to scoring would move a preference loss.
const PREFERENCE_VERSION: u32 = 1;

/// One pair for each unit.
pub struct Pairs {
    settings: DpoLoss,
    /// How many of the unit's scored tokens, from the first, are of the chosen reply.
    chosen_tokens: Vec<usize>,
    reply_lengths: Vec<[usize; 2]>,
    mean_chosen: f64,
    /// How many have a reply that takes more than one window.
    overlong: usize,
    pub reference: ReferenceScores,
}

impl Pairs {
    /// Also gives each unit's windows, the chosen reply's first, and the size of that reply. A pair that the trainer
    /// drops is no unit.
    pub fn new(
        pairs: &[&Pair],
        reference: &Reference,
        tokenizer: &Tokenizer,
        reading: &Reading,
        context: usize,
    ) -> Result<(Self, Vec<Vec<Window>>, Vec<Slice>)> {
        let (mut units, mut sizes, mut reply_lengths, mut overlong) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for (document, pair) in pairs.iter().enumerate() {
            let replies = Encoded::pair(pair, tokenizer, reading)?;
            let windows = replies.each_ref().map(|reply| reply.windows(context));
            if windows.iter().all(Vec::is_empty) {
                continue;
            }
            let tokens = windows[0].iter().map(|window| window.targets.len() as u64).sum();
            let Encoded { bytes, characters, .. } = replies[0];
            sizes.push(Slice { unit: units.len(), document, tokens, bytes, characters });
            reply_lengths.push(replies.each_ref().map(length));
            overlong += usize::from(replies.iter().any(|reply| reply.tokens.len() > context + 1));
            units.push(windows.concat());
        }
        let chosen_tokens: Vec<_> = sizes.iter().map(|size| size.tokens as usize).collect();
        let mean_chosen = chosen_tokens.iter().sum::<usize>() as f64 / units.len() as f64;
        let settings = reference.loss.clone();
        let tokens = Protocol::of(&(PREFERENCE_VERSION, &units, &chosen_tokens, settings.tail_weight));
        let reference = reference.no_scores_yet(tokens);
        Ok((Self { settings, chosen_tokens, reply_lengths, mean_chosen, overlong, reference }, units, sizes))
    }

    /// All that must be the same for two preference losses to share a curve.
    pub fn protocol(&self) -> Protocol {
        Protocol::of(&(self.reference.tokens, self.reference.model, &self.settings))
    }

    /// Takes over what the same reference has scored of the same tokens.
    pub fn go_on_from(&mut self, kept: &[(Recipe, ReferenceScores)]) {
        let own = (self.reference.tokens, self.reference.model);
        let same = kept.iter().map(|(_, scores)| scores).filter(|scores| (scores.tokens, scores.model) == own);
        if let Some(furthest) = same.max_by_key(|scores| scores.pairs.len()) {
            self.reference.pairs.clone_from(&furthest.pairs);
        }
    }

    pub fn note(&self, set: &str) -> Option<String> {
        (self.overlong > 0).then(|| format!("{} pairs of {set} are longer than the context and are scored in rolling windows, unlike the trainer's; raise `context` to match it.", self.overlong))
    }

    /// From the loss of each of a unit's scored tokens.
    pub fn nats(&self, unit: usize, nats: &[f64]) -> PairNats {
        preference::pair_nats(nats.split_at(self.chosen_tokens[unit]).into(), self.settings.tail_weight)
    }

    /// For the unit at this place in the order of scoring, which the reference must have reached.
    pub fn score(&self, unit: usize, place: usize, own: PairNats) -> PairScore {
        let lengths = Lengths { replies: self.reply_lengths[unit], mean_chosen: self.mean_chosen };
        preference::score(&self.settings, own, self.reference.pairs[place], lengths)
    }
}

fn length(reply: &Encoded) -> usize {
    reply.mask.as_ref().map_or(reply.tokens.len(), |mask| mask.iter().filter(|&&counts| counts).count())
}
